//! `kpush backup`: chooses the encryption and the destination, and takes a backup.

use std::io::{self, IsTerminal as _};
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;
use time::OffsetDateTime;

use super::{Global, Outcome, connect};
use crate::backup::cipher::{Cipher, Passphrases, Recipient};
use crate::backup::output::BackupOutput;
use crate::commands::backup::{self, Taken};
use crate::commands::lock_wait::LockWait;
use crate::error::{Error, Result};
use crate::host::Remote;
use crate::project::Project;
use crate::ssh::keys_in_agent;
use crate::ui::Ui;

#[derive(Args)]
pub struct Backup {
    /// The file to write, which must not exist, or `-` for standard output
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Encrypt to this age or SSH public key, or to a file of them, and not to the inventory's `backup.recipients`.
    /// With no recipient, a passphrase comes from KPUSH_BACKUP_PASSPHRASE or the terminal
    #[arg(long, value_name = "KEY")]
    recipient: Vec<String>,
    /// Write all of the cluster's secrets in the clear
    #[arg(long, conflicts_with = "recipient")]
    unencrypted: bool,
}

impl Backup {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        if self.streams() && (global.json || io::stdout().is_terminal()) {
            return Err(Error::input("`--out -` needs standard output for the backup alone")
                .help("send it to a pipe or a file, and leave out --json"));
        }
        // Try the output first, so that nobody types a passphrase for a file that cannot be written.
        self.draft()?;
        let cipher = self.cipher(project, ui)?;
        let (fleet, mut lock_wait) = (connect(project, ui).await, LockWait::new(global.lock_timeout));
        check_openable(&cipher, &fleet, ui).await?;
        let Taken { manifest, snapshot_bytes, master, quorum, unheard } = loop {
            match backup::take(project, &fleet, (self.draft()?, &cipher), OffsetDateTime::now_utc(), &ui.events).await {
                Err(error) if lock_wait.waits_out(&error, &ui.events).await => {}
                outcome => break outcome?,
            }
        };
        if !quorum {
            ui.events.warn(format!("etcd has no quorum, so the snapshot from {master} may lack the last writes"));
        }
        if !unheard.is_empty() {
            let names = unheard.join(", ");
            ui.events.warn(format!("{master} does not know {names}, which did not answer; it may be on an old disk"));
        }
        let quorum = quorum && unheard.is_empty();
        let (recipients, opens) = match &cipher {
            Cipher::Recipients(all) => {
                let keys = Vec::from_iter(all.iter().map(|recipient| recipient.text.as_str()));
                let opens = format!("It opens with the private key of:\n  {}", keys.join("\n  "));
                (keys, opens)
            }
            Cipher::Passphrase(_) => (Vec::new(), "It opens with its passphrase.".to_owned()),
            Cipher::Unencrypted => (Vec::new(), "It holds all of the cluster's secrets, in the clear.".to_owned()),
        };
        let out = self.out.display().to_string();
        let size = format!("with {:.1} MB from {master}", snapshot_bytes as f64 / 1e6);
        let summary = json!({
            "out": out,
            "cluster": manifest.cluster,
            "taken": manifest.taken,
            "master": master,
            "quorum": quorum,
            "snapshot_bytes": snapshot_bytes,
            "encrypted": !self.unencrypted,
            "recipients": recipients,
        });
        if self.streams() {
            ui.tell(&format!("Wrote a backup to standard output, {size}. {opens}"));
        } else {
            ui.result(&summary, || format!("Wrote and verified {out}, {size}. {opens}\n"))?;
        }
        Ok(if quorum { Outcome::Done } else { Outcome::Degraded })
    }

    fn streams(&self) -> bool {
        self.out.as_os_str() == "-"
    }

    fn draft(&self) -> Result<BackupOutput> {
        if self.streams() { Ok(BackupOutput::Stream(Box::new(io::stdout()))) } else { BackupOutput::create(&self.out) }
    }

    fn cipher(&self, project: &Project, ui: &Ui) -> Result<Cipher> {
        let (given, base, place) = match self.recipient.is_empty() {
            true => (&project.inventory.backup.recipients, project.folder.as_path(), "backup.recipients"),
            false => (&self.recipient, Path::new(""), "--recipient"),
        };
        if self.unencrypted {
            Ok(Cipher::Unencrypted)
        } else if given.is_empty() {
            Passphrases::new(ui.prompter())?.choose().map(Cipher::Passphrase)
        } else {
            let read = given.iter().map(|one| Recipient::read(one, base).map_err(|error| error.at(place)));
            Ok(Cipher::Recipients(Error::gather(read)?.into_iter().flatten().collect()))
        }
    }
}

/// Fails if no recipient could decrypt the backup because their SSH keys are only in agents. It asks the agents that
/// the hosts were dialled with, and looks for key files where SSH keeps them.
async fn check_openable(cipher: &Cipher, fleet: &Remote, ui: &Ui) -> Result<()> {
    if !matches!(cipher, Cipher::Recipients(all) if all.iter().any(|key| key.text.starts_with("ssh-"))) {
        return Ok(());
    }
    let (mut agents, mut files) = fleet.key_places();
    agents.extend(std::env::var_os("SSH_AUTH_SOCK").map(PathBuf::from));
    let usual = std::env::home_dir().and_then(|home| home.join(".ssh").read_dir().ok());
    files.extend(usual.into_iter().flatten().flatten().map(|entry| entry.path()));
    let mut in_agents = Vec::new();
    for socket in &agents {
        in_agents.extend(keys_in_agent(socket).await);
    }
    cipher.check_openable(&in_agents, &Vec::from_iter(files))?.iter().for_each(|warning| ui.events.warn(warning));
    Ok(())
}
