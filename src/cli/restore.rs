//! `kpush restore`: opens a backup, from a file or from the masters, and converges from it.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use super::{Global, Outcome, connect, up};
use crate::backup::archive::Backup;
use crate::backup::cipher::{Keyring, Passphrases};
use crate::commands::restore;
use crate::error::Result;
use crate::names::HostName;
use crate::plan::Flag;
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
pub struct Restore {
    /// A file that `kpush backup` wrote
    #[arg(value_name = "FILE", required_unless_present = "from_master")]
    backup: Option<PathBuf>,
    /// An age identity file or an SSH private key that opens FILE. A passphrase comes from
    /// KPUSH_BACKUP_PASSPHRASE or the terminal
    #[arg(long, value_name = "FILE")]
    identity: Vec<PathBuf>,
    /// Restore the backup of this name, which a master took on its schedule, or before a restore or an upgrade
    #[arg(long, value_name = "NAME", conflicts_with_all = ["backup", "identity"])]
    from_master: Option<String>,
    /// Remove from the hosts a playbook that is no longer in playbooks/
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    drop_playbook: Vec<String>,
    /// Take back a host that was removed
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    readmit: Vec<HostName>,
    /// Restore a backup from before a rotation, which brings the old keys back
    #[arg(long)]
    old_keys: bool,
}

impl Restore {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        ui.events.status("checking the backup");
        let keyring = Keyring { identities: self.identity, passphrases: Passphrases::new(ui.prompter())? };
        // A file is checked whole before any host is dialled.
        let opened = self.backup.map(|file| Backup::open(&file, &keyring)).transpose()?;
        let fleet = connect(project, ui).await;
        let backup = match opened {
            Some(backup) => backup,
            None => restore::open(project, &fleet, &self.from_master.unwrap_or_default(), &ui.events).await?,
        };
        let mut options = restore::options(Arc::new(backup));
        options.overrides.dropped_playbooks.extend(self.drop_playbook);
        options.overrides.readmitted.extend(self.readmit);
        options.allowed.grant(Flag::OldKeys, self.old_keys.then_some(""));
        Ok(up::converge(project, &fleet, &options, &global.terms(), ui).await?)
    }
}
