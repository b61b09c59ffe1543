//! `kpush kubeconfig`: issues a kubeconfig, and prints it or merges it into a file.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsFd as _;
use std::os::unix::fs::PermissionsExt as _;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use time::{Duration, OffsetDateTime};

use super::{Global, Outcome, connect};
use crate::commands::kubeconfig::{self, Issued, Order, merge};
use crate::commands::lock_wait::LockWait;
use crate::error::{Error, Result};
use crate::execute::run_log;
use crate::host::Remote;
use crate::pipeline::{lock, runs};
use crate::pki::kubeconfig::{ADMINS, Holder, MASTERS};
use crate::project::Project;
use crate::state::credentials::{PREFIX, timestamp};
use crate::ui::Ui;

#[derive(Args)]
pub struct Kubeconfig {
    /// The API's URL; by default api_endpoint, or api_vip, or else a healthy master's SSH address
    #[arg(long, value_name = "URL", value_parser = https)]
    server: Option<String>,
    /// For this user, who has only the rights that you bind, and not for an administrator
    #[arg(long, value_name = "NAME", value_parser = name)]
    user: Option<String>,
    /// A group of the user's, and it may be repeated; kpush:admins makes them an administrator
    #[arg(long, value_name = "NAME", value_parser = group, requires = "user")]
    group: Vec<String>,
    /// For when the API is down: an administrator's that lasts an hour, and cannot be revoked
    #[arg(long, conflicts_with_all = ["user", "group", "ttl"])]
    break_glass: bool,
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

fn group(text: &str) -> Result<String, String> {
    if text.starts_with(PREFIX) {
        return Err("that group is another credential's; kpush:admins gives this one a group of its own".to_owned());
    }
    name(text)
}

/// Parses `--ttl`. A certificate cannot be revoked, so none is issued for more than a year.
fn life(text: &str) -> Result<Duration, String> {
    let life = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::try_from(life).ok().filter(|life| (Duration::MINUTE..=Duration::days(366)).contains(life));
    allowed.ok_or_else(|| "choose from a minute to a year".to_owned())
}

fn https(text: &str) -> Result<String, String> {
    match text.starts_with("https://") && reqwest::Url::parse(text).is_ok() {
        true => Ok(text.to_owned()),
        false => Err("write it as https://HOST:PORT, or as https://[ADDRESS]:PORT in IPv6".to_owned()),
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

/// A warning for each of the holder's names that has rights without any binding of the operator's.
fn warnings(holder: &Holder, expires: &str) -> Vec<String> {
    let names = [&holder.user].into_iter().chain(&holder.groups).filter(|name| name.starts_with("system:"));
    let warning = |name: &String| match name == MASTERS && holder.is_in(MASTERS) {
        true => format!(
            "{MASTERS} may do anything until {expires}, and cannot be revoked; a plain `kpush kubeconfig` can be"
        ),
        false => format!("{name} is one of Kubernetes' own names, and has any rights of that name until {expires}"),
    };
    let strays = holder.groups.iter().filter(|group| group.starts_with("kpush:") && *group != ADMINS);
    let strays = strays.map(|group| format!("kpush gives {group} no rights; administrators are in {ADMINS}"));
    names.map(warning).chain(strays).collect()
}

impl Kubeconfig {
    fn holder(&self, operator: &str) -> Holder {
        let mut holder = match &self.user {
            Some(user) => Holder::named(user, &self.group),
            None if self.break_glass => Holder::break_glass(operator),
            None => Holder::admin(operator),
        };
        holder.life = self.ttl.unwrap_or(holder.life);
        holder
    }

    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        if self.merge.is_none() {
            keep_output_private().map_err(|error| {
                Error::failed(format!("cannot give the file on standard output mode 0600: {error}"))
                    .help("redirect to a file of your own, or use --merge FILE")
            })?;
        }
        let fleet = connect(project, ui).await;
        let work = self.issue(project, &fleet, global, ui);
        runs::without_lock(&project.inventory, &fleet, &ui.events, work, run_log::ending).await
    }

    async fn issue(&self, project: &Project, fleet: &Remote, global: &Global, ui: &Ui) -> Result<Outcome> {
        let (operator, now) = (lock::operator(), OffsetDateTime::now_utc());
        let order = Order { holder: self.holder(&operator), server: self.server.clone(), operator };
        let mut lock_wait = LockWait::new(global.lock_timeout);
        let issued = loop {
            match kubeconfig::kubeconfig(project, fleet, &order, now, &ui.events).await {
                Err(error) if lock_wait.waits_out(&error, &ui.events).await => {}
                outcome => break outcome?,
            }
        };
        let delivered = self.deliver(&issued, &order.holder, &timestamp(now + order.holder.life), ui);
        if let Some(bound) = issued.bound.filter(|_| delivered.is_err())
            && bound.withdraw(fleet).await.is_err()
        {
            ui.events.warn(format!("the unused credential {} is left in `kpush credentials`", bound.credential.id));
        }
        delivered.map(|()| Outcome::Done)
    }

    fn deliver(&self, issued: &Issued, holder: &Holder, expires: &str, ui: &Ui) -> Result<()> {
        let (Issued { kubeconfig, context, bound, lineage }, user) = (issued, &holder.user);
        let id = bound.as_ref().map(|bound| &bound.credential.id);
        let mut summary = json!({ "context": context, "expires": expires, "user": user, "id": id });
        warnings(holder, expires).iter().for_each(|warning| ui.events.warn(warning));
        let Some(file) = self.merge.as_deref().map(merge::file_among) else {
            summary["kubeconfig"] = kubeconfig.as_str().into();
            return ui.result(&summary, || kubeconfig.clone());
        };
        merge::into_file(&file, kubeconfig, lineage)?;
        // The credential that a merge replaces may have copies elsewhere, so only the operator can decide to end it.
        if let Some(count) = bound.as_ref().map(|bound| bound.earlier.len()).filter(|count| *count > 0) {
            ui.events.warn(format!("{user}'s earlier credentials stay valid, {count} in all; see `kpush credentials`"));
        }
        summary["merged"] = file.display().to_string().into();
        let whose = id.map(|id| format!(" with the credential {id} of {user}")).unwrap_or_default();
        ui.result(&summary, || format!("{} has the context {context}{whose}, valid until {expires}.\n", file.display()))
    }
}
