//! Plays a case on any fleet, and notes after each step what the planner and the executor could see of the host.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::case::{Case, Outcome, Step};
use crate::error::{Error, Kind};
use crate::host::fleet::Claim;
use crate::host::{Fleet, HostReader};
use crate::inventory::HostId;
use crate::names::{Blob, Digest};
use crate::plan::operations::backups;
use crate::plan::{DataAction, HostAction, Verb};
use crate::probe::health::HealthRequest;
use crate::probe::{HostState, Lease, Request};

pub struct Observation {
    pub outcome: Outcome,
    /// The error's own words. They are shown but not compared, since the simulator does not imitate programs' messages.
    said: String,
    /// A line for each thing that the probe found.
    host: BTreeSet<String>,
}

impl Observation {
    pub fn ending(&self) -> String {
        format!("{:?} {}", self.outcome, self.said)
    }

    /// The lines in which this observation of the simulator differs from one of the real host, if there are any.
    pub fn against(&self, real: &Self) -> Option<String> {
        let only = |side: &str, one: &Self, other: &Self| {
            let ending = (one.outcome != other.outcome).then(|| one.ending());
            let lines = ending.iter().chain(one.host.difference(&other.host));
            String::from_iter(lines.map(|line| format!("  {side} {line}\n")))
        };
        Some(only("simulator:", self, real) + &only("host:     ", real, self)).filter(|lines| !lines.is_empty())
    }
}

/// Plays every step, whatever the earlier ones gave. `settle` waits until the host's units have finished starting.
pub async fn play(fleet: &impl Fleet, host: HostId, case: &Case, settle: impl AsyncFn()) -> Vec<Observation> {
    let (mut request, mut starts, mut observations) = (Request::default(), Starts::default(), Vec::new());
    for (number, (step, _)) in case.steps.iter().enumerate() {
        watch(&mut request, step);
        let result = perform(fleet, host, step).await;
        if step.actions().iter().any(returns_early) {
            settle().await;
        }
        // The first step only takes the lease, which the next probe shows as well.
        let state = if number == 0 { None } else { Some(fleet.probe(host, &request).await.unwrap()) };
        let said = result.as_ref().err().map(|(_, error)| format!("{} {:?}", error.message, error.evidence));
        observations.push(Observation {
            outcome: result.map_err(|(index, error)| (index, error.kind)),
            said: said.unwrap_or_default(),
            host: state.map(|state| describe(&state, &mut starts)).unwrap_or_default(),
        });
    }
    observations
}

/// Whether a unit may still be starting or stopping when the action has returned.
fn returns_early(action: &HostAction) -> bool {
    use HostAction::{GiveBack, Halt, Reboot, Unit};
    matches!(action, Unit(Verb::Start | Verb::Restart, _) | GiveBack(..) | Halt | Reboot)
}

async fn perform(fleet: &impl Fleet, host: HostId, step: &Step) -> Result<(), (usize, Error)> {
    let lease = |run: &str| Lease { id: run.to_owned(), holder: format!("the {run} run"), live: true };
    let result = match step {
        Step::Change(actions) => return fleet.change(host, &Vec::from_iter(actions)).await,
        Step::Reboot => return reboot(fleet, host).await,
        Step::Stage(content) => {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, content).unwrap();
            let blob = Blob { digest: Digest::of(content), size: content.len() as u64 };
            fleet.stage(host, file.path(), &blob, &|_| ()).await
        }
        Step::Take { run, seen } => fleet.lease(host, Claim::Take { run: &lease(run), seen: *seen }).await,
        Step::Renew(run) => fleet.lease(host, Claim::Renew(&lease(run))).await,
        Step::Release(run) => fleet.lease(host, Claim::Release(&lease(run))).await,
        Step::Break => fleet.lease(host, Claim::Break).await,
    };
    result.map_err(|error| (0, error))
}

async fn boot_id(fleet: &impl HostReader, host: HostId) -> Option<String> {
    fleet.health(host, &HealthRequest::default()).await.ok().map(|health| health.boot).filter(|id| !id.is_empty())
}

async fn reboot(fleet: &impl Fleet, host: HostId) -> Result<(), (usize, Error)> {
    let before = boot_id(fleet, host).await.unwrap();
    // The connection may end before the answer arrives, which the executor allows for too.
    match fleet.change(host, &[&HostAction::Reboot]).await {
        Err(failure) if failure.1.kind != Kind::Unreachable => return Err(failure),
        _ => {}
    }
    let deadline = tokio::time::Instant::now() + Duration::from_secs(120);
    while boot_id(fleet, host).await.is_none_or(|id| id == before) {
        assert!(tokio::time::Instant::now() < deadline, "the host did not come back");
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

/// Adds all that the step's actions name to the probe, for the rest of the case.
fn watch(request: &mut Request, step: &Step) {
    for action in step.actions() {
        match action {
            HostAction::Write { path, .. } | HostAction::Chmod { path, .. } | HostAction::Remove(path) => {
                request.files.insert(path.clone());
            }
            HostAction::Link { path, .. } | HostAction::Delete(path) | HostAction::Directory(path, _) => {
                request.files.insert(path.clone());
            }
            HostAction::User { name, .. } => request.users.extend([name.clone()]),
            HostAction::Record { path, .. } => request.files.extend([(*path).to_owned()]),
            HostAction::Keep { paths, .. } | HostAction::Preserve(paths) => request.files.extend(paths.clone()),
            HostAction::Block { path, playbook, .. } => {
                request.files.insert(path.clone());
                request.blocks.insert((path.clone(), playbook.clone()));
                request.digested = Some((path.clone(), playbook.clone()));
            }
            HostAction::Install { path, .. } => {
                request.files.insert(path.clone());
                request.programs.insert(path.clone());
            }
            HostAction::Unit(_, unit) | HostAction::GiveBack(_, unit) => request.health.units.extend([unit.clone()]),
            HostAction::LoadUnits(units) => request.health.units.extend(units.clone()),
            HostAction::Purge(daemon) => request.health.units.extend([format!("{daemon}.service")]),
            HostAction::Sysctl { key, .. } => request.sysctls.extend([key.clone()]),
            HostAction::Data(DataAction::Keep(name) | DataAction::Refresh(name) | DataAction::Adopt(name)) => {
                request.files.extend([backups::path(name, backups::SNAPSHOT), backups::INDEX_PATH.to_owned()]);
            }
            _ => {}
        }
    }
    // No step may leave a temporary file behind, even if it fails.
    let beside = request.files.iter().filter(|path| !path.ends_with(".kpush-new"));
    let beside = beside.filter_map(|path| path.rsplit_once('/'));
    request.files.extend(Vec::from_iter(beside.map(|(folder, name)| format!("{folder}/.{name}.kpush-new"))));
}

/// The invocation ids that each unit has had. The ids differ between the sides, but their number shows each restart.
type Starts = BTreeMap<String, BTreeSet<String>>;

fn describe(state: &HostState, starts: &mut Starts) -> BTreeSet<String> {
    let mut lines = BTreeSet::from([format!("lease {:?}", state.lease), format!("swap {}", state.swap_on)]);
    for (path, file) in &state.files {
        // Folders have no content. Only one is compared, since the simulator knows others only by the files in them.
        let text = file.content.as_deref().map(String::from_utf8_lossy);
        lines.extend(text.map(|text| format!("file {path} {:04o} {} {text:?}", file.mode, file.owner)));
    }
    let made = state.directories.iter().filter(|path| *path == "/srv/contract/d");
    lines.extend(made.map(|path| format!("directory {path} {:?}", state.files[path])));
    lines.extend(state.links.iter().map(|(path, target)| format!("link {path} {target}")));
    lines.extend(state.users.iter().map(|(name, account)| format!("user {name} {account:?}")));
    for (name, unit) in &state.health.units {
        let starts = starts.entry(name.clone()).or_default();
        starts.extend((!unit.is_down()).then(|| unit.invocation.clone()));
        let (count, disabled, masked) = (starts.len(), unit.disabled, unit.masked);
        let process = format!("starts={count} restarts={} running={:?}", unit.restarts, unit.running);
        lines.insert(format!("unit {name} {}/{} disabled={disabled} masked={masked} {process}", unit.active, unit.sub));
    }
    lines.extend(state.blocks.iter().map(|((path, playbook), text)| format!("block {path} {playbook} {:?}", &**text)));
    // A folder cannot be hashed, and the simulator knows it only by the files in it.
    let digest = state.block_digest.iter().filter(|digest| **digest != crate::names::Digest::of("\n"));
    lines.extend(digest.map(|digest| format!("block's digest {digest}")));
    lines.extend(state.programs.iter().map(|(path, (digest, mode))| format!("program {path} {digest} {mode:04o}")));
    lines.extend(state.store.iter().map(|digest| format!("stored {digest}")));
    lines.extend(state.stamps.iter().map(|(playbook, stamp)| format!("stamp {playbook} {stamp:?}")));
    lines.extend(state.sysctls.iter().map(|(key, value)| format!("sysctl {key} {value:?}")));
    // Only a lab host has routes to its own network, so only those to the cases' ranges are compared.
    let is_of_cases = |to: String| to.starts_with("10.") || to.starts_with("fd00:");
    let routes = state.facts.routes.iter().filter(|route| is_of_cases(route.to.to_string()));
    lines.extend(routes.map(|route| format!("route {} {:?}", route.to, route.via)));
    lines
}
