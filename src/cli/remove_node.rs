//! `kpush remove-node`

use clap::Args;

use super::flags::Bystanders;
use super::{Global, Outcome, connect, up};
use crate::converge::Project;
use crate::converge::membership::{self, Silence};
use crate::error::Result;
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
    bystanders: Bystanders,
}

impl RemoveNode {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let fleet = connect(project, ui).await;
        let silence = if self.dead { Silence::Dead } else { Silence::Refuse };
        let (shrunk, names) = membership::leaving(project, &fleet, &self.hosts, silence, &ui.events).await?;
        let mut options = self.bystanders.options();
        options.consent.leaving = names;
        Ok(up::converge(&shrunk, &fleet, &options, &global.terms(), ui).await?)
    }
}
