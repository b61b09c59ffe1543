//! `kpush credentials`: lists administrators' credentials, or revokes some with an ordinary plan.

use clap::{Args, Subcommand};
use time::OffsetDateTime;

use super::{Global, Outcome, connect, up};
use crate::commands::credentials::{self, State};
use crate::error::Result;
use crate::project::Project;
use crate::state::credentials::SHARED;
use crate::ui::{self, Ui};

#[derive(Args)]
pub struct Credentials {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Take administrators' rights away for good
    Revoke {
        /// A credential's id, or a user's name for all of theirs
        #[arg(value_name = "ID|USER", required_unless_present = "shared")]
        words: Vec<String>,
        /// All credentials in the group kpush:admins, which the first release issued
        #[arg(long)]
        shared: bool,
    },
}

impl Credentials {
    pub fn has_plan(&self) -> bool {
        self.action.is_some()
    }

    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let fleet = connect(project, ui).await;
        if let Some(Action::Revoke { mut words, shared }) = self.action {
            words.extend(shared.then(|| SHARED.to_owned()));
            return Ok(up::converge(project, &fleet, &credentials::revocation(words), &global.terms(), ui).await?);
        }
        let listing = credentials::list(project, &fleet, OffsetDateTime::now_utc(), &ui.events).await?;
        let unfinished = Vec::from_iter(listing.credentials.iter().filter(|listed| listed.state == State::Revoking));
        for listed in &unfinished {
            let label = listed.credential.label();
            ui.events.warn(format!("{label} has been revoked and still has its binding; `kpush up` deletes that"));
        }
        ui.result(&listing, || ui::status::credentials(&listing, ui::Fit::of(&std::io::stdout())))?;
        Ok(if unfinished.is_empty() { Outcome::Done } else { Outcome::Degraded })
    }
}
