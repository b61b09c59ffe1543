//! `kpush remove-node`: works out which hosts are meant, and converges with them leaving.

use clap::Args;

use super::flags::Bystanders;
use super::{Global, Outcome, connect, up};
use crate::error::Result;
use crate::names::HostName;
use crate::pipeline::membership::{self, Silence};
use crate::plan::Flag;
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
    /// Remove this host as with --dead, although its Node is Ready and its pods run on
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    untrusted: Vec<HostName>,
    /// Give up this volume, which no node that stays can use
    #[arg(long, value_delimiter = ',', value_name = "KIND/NAME")]
    delete_data: Vec<String>,
    #[command(flatten)]
    bystanders: Bystanders,
}

impl RemoveNode {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let mut fleet = connect(project, ui).await;
        let silence = if self.dead || !self.untrusted.is_empty() { Silence::Dead } else { Silence::Refuse };
        let (shrunk, names) = membership::leaving(project, &fleet, &self.hosts, silence, &ui.events).await?;
        fleet.redial(&shrunk.inventory).await;
        membership::check_guests(&project.inventory, &shrunk, &fleet, &ui.events).await?;
        let mut options = self.bystanders.options();
        options.allowed.grant(Flag::DeleteData, &self.delete_data);
        options.allowed.grant(Flag::Untrusted, &self.untrusted);
        options.overrides.leaving = names;
        Ok(up::converge(&shrunk, &fleet, &options, &global.terms(), ui).await?)
    }
}
