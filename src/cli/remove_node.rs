//! `kpush remove-node`: works out which hosts are meant, and converges with them leaving.

use clap::Args;

use super::flags::{ConvergeFlags, Removing};
use super::{Global, Outcome, connect, up};
use crate::error::Result;
use crate::pipeline::membership::{self, IfUnreachable};
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
pub struct RemoveNode {
    /// The hosts to remove, by name or address
    #[arg(required = true, value_name = "NAME")]
    hosts: Vec<String>,
    /// Remove them even if they do not answer, and so cannot be drained or wiped
    #[arg(long)]
    dead: bool,
    #[command(flatten)]
    removing: Removing,
    #[command(flatten)]
    converge_flags: ConvergeFlags,
}

impl RemoveNode {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let mut fleet = connect(project, ui).await;
        let silence =
            if self.dead || !self.removing.untrusted.is_empty() { IfUnreachable::Dead } else { IfUnreachable::Refuse };
        let (shrunk, names) = membership::leaving(project, &fleet, &self.hosts, silence, &ui.events).await?;
        fleet.redial(&shrunk.inventory).await;
        membership::check_unlisted(&project.inventory, &shrunk, &fleet, &ui.events).await?;
        let mut options = self.removing.add_to(self.converge_flags.options());
        options.overrides.leaving = names;
        Ok(up::converge(&shrunk, &fleet, &options, &global.terms(), ui).await?)
    }
}
