//! `kpush restore`

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use super::{Global, Outcome, connect, up};
use crate::converge::archive::Backup;
use crate::converge::{Project, recovery};
use crate::error::Result;
use crate::names::HostName;
use crate::ui::Ui;

#[derive(Args)]
pub struct Restore {
    /// A file that `kpush backup` wrote
    #[arg(value_name = "FILE")]
    backup: PathBuf,
    /// Remove from the hosts a playbook that is no longer in playbooks/
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    drop_playbook: Vec<String>,
    /// Take back a host that was removed
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    readmit: Vec<HostName>,
}

impl Restore {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        ui.events.status("checking the backup");
        let mut options = recovery::options(Arc::new(Backup::open(&self.backup)?));
        options.consent.dropped_playbooks.extend(self.drop_playbook);
        options.consent.readmitted.extend(self.readmit);
        Ok(up::converge(project, &connect(project, ui).await, &options, &global.terms(), ui).await?)
    }
}
