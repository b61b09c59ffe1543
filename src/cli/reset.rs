//! `kpush reset`

use super::{Global, Outcome, connect, up};
use crate::converge::{Errand, Options, Project};
use crate::error::Result;
use crate::ui::Ui;

pub async fn run(project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
    let options = Options { errand: Errand::Reset, ..Options::default() };
    Ok(up::converge(project, &connect(project, ui).await, &options, &global.terms(), ui).await?)
}
