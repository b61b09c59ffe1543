//! `kpush etcd`: looks after etcd, with an ordinary plan.

use clap::{Args, Subcommand};

use super::{Global, Outcome, connect, up};
use crate::error::Result;
use crate::pipeline::{Operation, Options};
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
pub struct Etcd {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Compact etcd, defragment its members in turn, and clear a space alarm
    Defrag,
}

impl Etcd {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let Action::Defrag = self.action;
        let options = Options { operation: Operation::Defrag, ..Options::default() };
        Ok(up::converge(project, &connect(project, ui).await, &options, &global.terms(), ui).await?)
    }
}
