//! `kpush reboot`

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::flags::Draining;
use super::{Global, Outcome, connect, up};
use crate::converge::{Errand, Options, Project};
use crate::error::Result;
use crate::plan::reboot::{Request, When};
use crate::ui::Ui;

#[derive(Args)]
pub struct Reboot {
    /// Reboot only the hosts whose updates call for it, as they stand after any --run
    #[arg(long)]
    if_required: bool,
    /// A shell command for each host, run as root once it is drained
    #[arg(long, value_parser = NonEmptyStringValueParser::new(), value_name = "COMMAND")]
    run: Option<String>,
    /// Only these hosts or pools; `masters` names all masters
    #[arg(long, value_delimiter = ',', value_name = "HOST-OR-POOL")]
    limit: Vec<String>,
    #[command(flatten)]
    draining: Draining,
}

impl Reboot {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let when = if self.if_required { When::Required } else { When::Always };
        let errand = Errand::Reboot(Request { command: self.run, when });
        let mut options = Options { errand, drain: self.draining.drain(), ..Options::default() };
        options.scope.limit = self.limit.iter().map(|word| word.trim().to_lowercase()).collect();
        Ok(up::converge(project, &connect(project, ui).await, &options, &global.terms(), ui).await?)
    }
}
