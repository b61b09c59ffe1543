//! `kpush watch`: polls the folder and the hosts, and converges when `commands::watch` says so. It destroys nothing
//! but the dead workers of the pools that `--replace` names.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use clap::Args;
use time::OffsetDateTime;

use super::flags::ConvergeFlags;
use super::up::{self, Approval, Finished, Terms};
use super::{Global, Outcome, connect, machines};
use crate::commands::machines::failures::Healer;
use crate::commands::watch::{Observation, Watcher};
use crate::error::{Code, Error, Result};
use crate::event::Events;
use crate::host::{Provision as _, Remote};
use crate::inventory::{Host, MASTERS};
use crate::pipeline::{self, Options};
use crate::plan::{Drain, Eviction, Scope};
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
pub struct Watch {
    /// How often to look at the hosts and the inventory's folder
    #[arg(long, default_value = "5s", value_parser = interval, value_name = "DURATION")]
    interval: Duration,
    /// Replace this pool's machines when they die, one at a time
    #[arg(long, value_delimiter = ',', value_name = "POOL")]
    replace: Vec<String>,
    /// How long a worker must have been NotReady for that
    #[arg(long, default_value = "10m", value_parser = interval, requires = "replace", value_name = "DURATION")]
    replace_after: Duration,
    #[command(flatten)]
    converge_flags: ConvergeFlags,
}

/// Nobody is there to ask, so disruption is approved. A plan that would destroy something is still refused.
const UNATTENDED: Terms = Terms { approval: Approval::Given, expect: None, lock_timeout: Duration::ZERO };

/// The project and its connections, for a command that keeps its own as machines come and go.
async fn copy(project: &Project, fleet: &Remote) -> Result<(Project, Remote)> {
    Ok((project.unedited()?, fleet.dial(&project.inventory, &BTreeSet::new()).await))
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if interval < Duration::from_secs(1) { Err("use a second or more".to_owned()) } else { Ok(interval) }
}

fn destination(host: &Host) -> String {
    format!("{}:{}", host.address, host.ssh.port.unwrap_or_default())
}

/// Whether a plan for the reconciled add-ons alone has anything to do.
async fn has_drift(project: &Project, fleet: &Remote, options: &Options) -> bool {
    let reconciled = project.library.names().filter(|name| project.inventory.addons.reconciles(name));
    let scope = Scope { only: reconciled.map(str::to_owned).collect(), ..options.scope.clone() };
    if scope.only.is_empty() {
        return false;
    }
    let options = Options { scope, ..options.clone() };
    let prepared = pipeline::prepare(project, fleet, &options, OffsetDateTime::now_utc(), &Events::discard()).await;
    // A plan that fails is left for the run to report.
    !prepared.is_ok_and(|prepared| prepared.plan.is_empty())
}

impl Watch {
    /// Watches until a signal stops it. A failed run is retried, and is an error only if the signal cut it short.
    pub async fn run(mut self, project: Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        if let Drain::Evict(Eviction { unmanaged_pods: true, .. } | Eviction { empty_dirs: true, .. }) =
            self.converge_flags.options().drain
        {
            return Err(Error::input(
                "`watch` destroys nothing, so it takes neither --delete-unmanaged-pods nor --delete-emptydir-data",
            )
            .help("leave them out, and give them to `kpush up` when a drain needs them"));
        }
        self.replace.iter_mut().for_each(|pool| *pool = pool.trim().to_lowercase());
        let pools = || project.inventory.machines.keys().map(String::as_str).filter(|group| *group != MASTERS);
        let strays = self.replace.iter().filter(|pool| pools().all(|known| known != *pool));
        Error::all(strays.map(|pool| Error::unknown("pool with machines", pool, pools()).at("--replace")))?;
        let mut fleet = connect(&project, ui).await;
        let (mut watcher, mut healer) = (Watcher::default(), Healer::default());
        let mut complaint: Option<Error> = None;
        ui.tell(&format!("Watching {} and its hosts.", global.inventory.display()));
        loop {
            match global.project().await {
                Ok(project) => {
                    complaint = None;
                    fleet.redial(&project.inventory).await;
                    // After a replacement the hosts are others, so the next look must come first.
                    if !self.heal(&project, &fleet, &mut healer, ui).await? {
                        self.react(&project, &fleet, &mut watcher, ui).await?;
                    }
                    if ui.events.interrupt.is_requested() {
                        return Ok(Outcome::Done);
                    }
                }
                // An editor may be halfway through saving, so report once and keep polling. The last good copy is out
                // of date, so nothing runs from it.
                Err(error) if complaint.as_ref() != Some(&error) => ui.error(complaint.insert(error)),
                Err(_) => {}
            }
            tokio::time::sleep(self.interval).await;
        }
    }

    /// Replaces a dead worker, if one is due. Returns whether it tried to.
    async fn heal(&self, project: &Project, fleet: &Remote, healer: &mut Healer, ui: &Ui) -> Result<bool> {
        let (name, refusals) = healer.look(project, fleet, (&self.replace, self.replace_after), Instant::now()).await;
        refusals.iter().for_each(|why| ui.events.warn(why));
        let Some(name) = name else { return Ok(false) };
        ui.tell(&format!(
            "Replacing {name} at {}.",
            humantime::format_rfc3339_seconds(OffsetDateTime::now_utc().into())
        ));
        let (hosts, options) = (copy(project, fleet).await?, self.converge_flags.options());
        match machines::run(hosts, options, &UNATTENDED, ui, async |run| run.replace(name.as_str()).await).await {
            Ok(_) => {}
            Err(error) if ui.events.interrupt.is_requested() => return Err(error),
            Err(mut error) => {
                if error.code == Code::NeedsFlag {
                    error = error.help(format!("`watch` takes no such flag; run `kpush replace {name}` yourself"));
                }
                ui.error(&error);
                healer.put_off(name, Instant::now());
            }
        }
        Ok(true)
    }

    async fn react(&self, project: &Project, fleet: &Remote, watcher: &mut Watcher, ui: &Ui) -> Result<()> {
        let hosts = &project.inventory.hosts;
        let boot_ids = fleet.boot_ids().await;
        let boots = boot_ids.of(hosts).map(|(host, boot)| (destination(host), boot.clone()));
        let look = Observation { folder: project.digest.clone(), boots: boots.collect() };
        let mut options = self.converge_flags.options();
        let booted = match watcher.see(&look, Instant::now()) {
            Some(booted) => booted,
            None if watcher.is_time_to_reconcile(Instant::now()) && has_drift(project, fleet, &options).await => {
                BTreeSet::new()
            }
            None => return Ok(()),
        };
        options.newcomers = hosts.iter().filter(|host| booted.contains(&destination(host))).map(Host::id).collect();
        ui.tell(&format!("Converging at {}.", humantime::format_rfc3339_seconds(OffsetDateTime::now_utc().into())));
        let finished = match project.inventory.machines.is_empty() {
            true => up::finish(project, fleet, &options, &UNATTENDED, ui).await.map_err(Error::from),
            false => {
                machines::run(copy(project, fleet).await?, options, &UNATTENDED, ui, async |run| run.follow().await)
                    .await
            }
        };
        match finished {
            Ok(Finished { has_unfit: false, .. }) => {
                watcher.succeeded(look);
                return Ok(());
            }
            // No poll would notice that such a host has been mended, so the run is repeated as if it had failed.
            Ok(Finished { has_unfit: true, .. }) => {}
            Err(error) if ui.events.interrupt.is_requested() => return Err(error),
            Err(error) => ui.error(&error),
        }
        let backoff = watcher.failed(look, Instant::now());
        ui.tell(&format!("Trying again in {}, or when something changes.", humantime::format_duration(backoff)));
        Ok(())
    }
}
