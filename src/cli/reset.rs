//! `kpush reset`: wipes the cluster's hosts, as an ordinary plan.

use super::{Global, Outcome, connect, up};
use crate::error::Result;
use crate::pipeline::{Operation, Options};
use crate::project::Project;
use crate::ui::Ui;

pub async fn run(project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
    let options = Options { operation: Operation::Reset, ..Options::default() };
    Ok(up::converge(project, &connect(project, ui).await, &options, &global.terms(), ui).await?)
}
