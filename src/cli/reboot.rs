//! `kpush reboot`: runs a rolling reboot as an ordinary plan.

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::flags::{Draining, Limit};
use super::{Global, Outcome, connect, up};
use crate::error::Result;
use crate::pipeline::{Operation, Options};
use crate::plan::operations::reboot::{Request, When};
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
pub struct Reboot {
    /// Reboot only the hosts whose updates call for it, as they stand after any --run
    #[arg(long)]
    if_required: bool,
    /// A shell command for each host, run as root once it is drained
    #[arg(long, value_parser = NonEmptyStringValueParser::new(), value_name = "COMMAND")]
    run: Option<String>,
    #[command(flatten)]
    limit: Limit,
    #[command(flatten)]
    draining: Draining,
}

impl Reboot {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let when = if self.if_required { When::Required } else { When::Always };
        let operation = Operation::Reboot(Request { command: self.run, when });
        let options =
            Options { operation, scope: self.limit.scope(), drain: self.draining.drain(), ..Options::default() };
        Ok(up::converge(project, &connect(project, ui).await, &options, &global.terms(), ui).await?)
    }
}
