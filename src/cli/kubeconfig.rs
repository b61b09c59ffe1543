//! `kpush kubeconfig`: issues a kubeconfig, and prints it or merges it into a file.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsFd as _;
use std::os::unix::fs::PermissionsExt as _;
use std::path::PathBuf;
use std::time::SystemTime;

use clap::Args;
use serde_json::json;
use time::{Duration, OffsetDateTime};

use super::{Outcome, connect};
use crate::commands::kubeconfig::{self, merge};
use crate::error::{Error, Result};
use crate::pki::kubeconfig::Holder;
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
pub struct Kubeconfig {
    /// The API's URL; by default api_endpoint, or else a healthy master's SSH address
    #[arg(long, value_name = "URL", value_parser = https)]
    server: Option<String>,
    /// For this user, who has only the rights that you bind, and not for an administrator
    #[arg(long, value_name = "NAME", value_parser = name)]
    user: Option<String>,
    /// The user's group
    #[arg(long, value_name = "NAME", value_parser = name, requires = "user")]
    group: Option<String>,
    /// How long it is valid; by default 24h with --user, and otherwise a year
    #[arg(long, value_name = "DURATION", value_parser = life)]
    ttl: Option<Duration>,
    /// Add it to this kubeconfig, or to the one that kubectl would choose from a list, and print no key
    #[arg(long, value_name = "FILE")]
    merge: Option<PathBuf>,
}

fn name(text: &str) -> Result<String, String> {
    if text.is_empty() || text.trim() != text || text.contains(char::is_control) {
        return Err("a name is not empty, and has no control character and no space at either end".to_owned());
    }
    Ok(text.to_owned())
}

/// Parses `--ttl`. A certificate cannot be revoked, so none is issued for more than a year.
fn life(text: &str) -> Result<Duration, String> {
    let life = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::try_from(life).ok().filter(|life| (Duration::MINUTE..=Duration::days(366)).contains(life));
    allowed.ok_or_else(|| "choose from a minute to a year".to_owned())
}

fn https(text: &str) -> Result<String, String> {
    match text.strip_prefix("https://") {
        Some(rest) if !rest.is_empty() => Ok(text.to_owned()),
        _ => Err("write it as https://HOST:PORT".to_owned()),
    }
}

/// Sets mode 0600 on standard output if it is a file. The shell's `>FILE` usually makes one that everyone can read.
fn keep_output_private() -> io::Result<()> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let metadata = output.metadata()?;
    if metadata.is_file() && metadata.permissions().mode() & 0o077 != 0 {
        output.set_permissions(Permissions::from_mode(0o600))?;
    }
    Ok(())
}

impl Kubeconfig {
    pub async fn run(self, project: &Project, ui: &Ui) -> Result<Outcome> {
        if self.merge.is_none() {
            keep_output_private().map_err(|error| {
                Error::failed(format!("cannot give the file on standard output mode 0600: {error}"))
                    .help("redirect to a file of your own, or use --merge FILE")
            })?;
        }
        let fleet = connect(project, ui).await;
        let (holder, now) = (Holder { user: self.user, group: self.group, life: self.ttl }, OffsetDateTime::now_utc());
        let kubeconfig::Issued { kubeconfig, context, lineage } =
            kubeconfig::kubeconfig(project, &fleet, &holder, self.server, now, &ui.events).await?;
        let expires = humantime::format_rfc3339_seconds(SystemTime::from(now + holder.life())).to_string();
        let mut summary = json!({ "context": context, "expires": expires });
        match self.merge.as_deref().map(merge::file_among) {
            Some(file) => {
                merge::into_file(&file, &kubeconfig, &lineage)?;
                summary["merged"] = file.display().to_string().into();
                ui.result(&summary, || {
                    format!("{} has the context {context}, valid until {expires}.\n", file.display())
                })?;
            }
            None => {
                summary["kubeconfig"] = kubeconfig.as_str().into();
                ui.result(&summary, || kubeconfig)?;
            }
        }
        Ok(Outcome::Done)
    }
}
