//! `kpush status`: shows what runs where, and exits as degraded unless the cluster is healthy.

use clap::Args;
use time::OffsetDateTime;

use super::flags::Selection;
use super::{Outcome, connect};
use crate::commands::status::status;
use crate::error::Result;
use crate::project::Project;
use crate::ui::{self, Ui};

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    selection: Selection,
}

impl Status {
    pub async fn run(self, project: &Project, ui: &Ui) -> Result<Outcome> {
        let fleet = connect(project, ui).await;
        let status = status(project, &fleet, &self.selection.scope(), OffsetDateTime::now_utc(), &ui.events).await?;
        ui.result(&status, || ui::status::text(&status))?;
        Ok(if status.healthy { Outcome::Done } else { Outcome::Degraded })
    }
}
