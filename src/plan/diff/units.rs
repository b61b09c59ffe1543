//! Works out which units must start, restart or reload, what that disturbs, and which gate shows that it worked. A
//! running unit is never restarted without a reason that the plan can show.

use std::collections::BTreeSet;
use std::time::Duration;

use super::change::Impact;
use crate::components::network::routes;
use crate::components::runtime::holds_containers;
use crate::inventory::Inventory;
use crate::plan::rollout::duty::{Duties, Duty};
use crate::plan::{ClusterView, Gate, TargetHost, Verb};
use crate::playbook::release::Release;
use crate::playbook::{Ensure, Origin, Phase, Playbook, pods};
use crate::probe::health::Check;
use crate::render::{Desired, DesiredUnit};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a gate must hold by default: long enough to notice a unit that dies right after it starts.
const DEFAULT_HOLD: Duration = Duration::from_secs(2);

/// Something that must be done to a unit, with the reason.
pub struct Owed {
    pub verb: Verb,
    pub unit: String,
    pub reason: String,
    /// Whether the unit's process runs a different program from the desired one.
    pub stale_program: bool,
}

/// What the playbook's units need in order to be enabled and to run on the desired files. `changed` has the paths that
/// are about to change.
pub fn compare(
    cluster: &ClusterView<'_>,
    target: &TargetHost<'_>,
    desired: &Desired,
    changed: &BTreeSet<String>,
) -> Vec<Owed> {
    let mut all = Vec::new();
    for unit in &desired.units {
        let live = target.state.health.unit(&unit.name);
        let stale_program = live.running.is_some() && unit.program.is_some() && live.running != unit.program;
        let enable = live.disabled.then(|| (Verb::Enable, "it must start at boot".to_owned()));
        let run = if live.is_down() {
            Some((Verb::Start, if live.active == "failed" { "it has failed" } else { "it is not running" }.to_owned()))
        } else {
            refresh(cluster, target, desired, unit, changed, stale_program)
        };
        all.extend(enable.into_iter().chain(run).map(|(verb, reason)| Owed {
            verb,
            unit: unit.name.clone(),
            reason,
            stale_program,
        }));
    }
    all
}

/// Enables and starts every unit whatever its present state, as a new etcd member needs.
pub fn afresh(desired: &Desired) -> Vec<Owed> {
    let verbs = [(Verb::Enable, "it must start at boot"), (Verb::Start, "it is a new member")];
    let owed = |unit: &DesiredUnit| {
        verbs.map(|(verb, reason)| Owed {
            verb,
            unit: unit.name.clone(),
            reason: reason.to_owned(),
            stale_program: false,
        })
    };
    desired.units.iter().flat_map(owed).collect()
}

/// The restart or reload that a running unit needs, with its reason, or None if it is up to date.
fn refresh(
    cluster: &ClusterView<'_>,
    target: &TargetHost<'_>,
    desired: &Desired,
    unit: &DesiredUnit,
    changed: &BTreeSet<String>,
    stale_program: bool,
) -> Option<(Verb, String)> {
    let playbook = &desired.playbook;
    let stamp = target.state.stamps.get(&playbook.name);
    let started_on = stamp.and_then(|stamp| stamp.owns.units.get(&unit.name));
    // A unit that was running before kpush, and that depends on none of kpush's files, needs no restart.
    if started_on.is_none() && unit.restarts_for.is_empty() && unit.reloads_for.is_empty() {
        return None;
    }
    let started_on = started_on.cloned().unwrap_or_default();
    let because = |inputs: &BTreeSet<String>| {
        let names: Vec<&str> = inputs.intersection(changed).filter_map(|path| path.rsplit('/').next()).collect();
        (!names.is_empty()).then(|| format!("for the new {}", names.join(", ")))
    };
    let unregistered = playbook.ensures(Ensure::Node)
        && stamp.is_some_and(|stamp| !stamp.pending)
        && cluster.observed.api.is_some()
        && cluster.node(&target.member.name).is_none();
    let purged = playbook.ensures(Ensure::Node) && target.retiring.iter().any(|it| holds_containers(it));
    let never_worked = playbook.phase == Phase::Runtime
        && stamp.is_some_and(|stamp| stamp.good().is_none())
        && !is_well(&cluster.release, target, playbook);
    let live = target.state.health.unit(&unit.name);
    let backs_off = pods::is_pod(&unit.name) && !live.is_active();
    let restart = because(&unit.restarts_for)
        .or_else(|| stale_program.then(|| "it is running another program".to_owned()))
        .or_else(|| {
            (started_on.restart != unit.fingerprints.restart)
                .then(|| "it was not started on its present files".to_owned())
        })
        .or_else(|| live.stale.then(|| "the kubelet's manifest, or what runs, is not the one from kpush".to_owned()))
        .or_else(|| backs_off.then(|| "it is not running, and the kubelet may wait minutes to try again".to_owned()))
        .or_else(|| never_worked.then(|| "it has not worked yet, and a drop-in may have been mended since".to_owned()))
        .or_else(|| purged.then(|| "it is stopped while the old runtime is emptied".to_owned()))
        .or_else(|| unregistered.then(|| "its Node is gone, and it registers only when it starts".to_owned()));
    let reload = because(&unit.reloads_for)
        .or_else(|| {
            (started_on.reload != unit.fingerprints.reload).then(|| "it has not read its present files".to_owned())
        })
        .or_else(|| routes::missing(playbook, &cluster.decided?.after_removals, &target.member.name, target.state));
    match (restart, reload) {
        (Some(reason), _) => Some((Verb::Restart, reason)),
        (None, Some(reason)) if live.is_active() => Some((Verb::Reload, reason)),
        // systemd refuses to reload a unit that is not active, as between two automatic restarts, so restart it.
        (None, reason) => reason.map(|reason| (Verb::Restart, reason)),
    }
}

/// Whether the checks of the playbook's gate passed at the probe.
pub fn is_well(release: &Release, target: &TargetHost<'_>, playbook: &Playbook) -> bool {
    Check::of_gate(&playbook.gate, release).iter().all(|check| target.state.health.passes(check))
}

/// What applying the verbs in `touched` would interrupt on the host.
pub fn impact(
    cluster: &ClusterView<'_>,
    target: &TargetHost<'_>,
    playbook: &Playbook,
    duties: &Duties,
    touched: &[(Verb, String)],
) -> Impact {
    let health = &target.state.health;
    // The units of a playbook that is gone were not probed, and count as running.
    let runs = |unit: &String| health.units.get(unit).is_none_or(|live| live.is_active());
    // Neither etcd nor the API server can reload, so a reload of their units must really be a restart.
    let of_masters = duties.iter().any(|duty| *duty != Duty::Node);
    let stopping = |verb: &Verb| matches!(verb, Verb::Restart | Verb::Stop) || (*verb == Verb::Reload && of_masters);
    let stops = touched.iter().any(|(verb, unit)| stopping(verb) && runs(unit));
    let stamp = target.state.stamps.get(&playbook.name);
    let never_passed = stamp.is_some_and(|stamp| stamp.good().is_none());
    // A distribution's own containerd or Docker serves no pods before the host is a node.
    let idle =
        playbook.phase == Phase::Runtime && !target.is_node() && !Duty::Node.is_served(cluster, target) && !of_masters;
    // A user's `[gate]` that fails does not prove that the cluster can spare the unit, so its duties count too.
    let built_in = playbook.origin == Origin::BuiltIn;
    let serves = |duty: &Duty| (*duty != Duty::Node || !built_in) && duty.is_served(cluster, target);
    match (stops && !idle, is_well(&cluster.release, target, playbook) || duties.iter().any(serves)) {
        (false, _) => Impact::None,
        (true, true) if !never_passed || !built_in || duties.contains(&Duty::Etcd) => Impact::Serving,
        (true, _) if never_passed => Impact::None,
        (true, _) => Impact::Broken,
    }
}

/// The gate after a change, or for a service that has nothing to change but is unhealthy. None if there is nothing to
/// wait for.
pub fn gate(
    cluster: &ClusterView<'_>,
    target: &TargetHost<'_>,
    desired: &Desired,
    touched: &[(Verb, String)],
    impact: Impact,
    pending: bool,
) -> Option<Gate> {
    let playbook = &desired.playbook;
    let mut gate = base_gate(cluster, target, playbook);
    gate.units = desired.units.iter().map(|unit| (unit.name.clone(), unit.program.clone())).collect();
    if gate.units.is_empty() && gate.checks.is_empty() {
        return None;
    }
    let active = gate.units.keys().all(|unit| target.state.health.unit(unit).is_active());
    let ready =
        gate.node.as_ref().is_none_or(|at| cluster.node(&at.name).is_some_and(|node| node.lack(at.wanted).is_none()));
    if touched.is_empty() && !pending && active && ready && is_well(&cluster.release, target, playbook) {
        return None;
    }
    // A built-in service that interrupted nothing, as on a first start, only has to pass its check once.
    if impact != Impact::None || gate.checks.is_empty() || playbook.origin == Origin::User {
        gate.hold = playbook.gate.hold.unwrap_or(DEFAULT_HOLD);
    }
    Some(gate)
}

/// A playbook's gate, without its units and its hold.
pub fn base_gate(cluster: &ClusterView<'_>, target: &TargetHost<'_>, playbook: &Playbook) -> Gate {
    Gate {
        checks: Check::of_gate(&playbook.gate, &cluster.release).into_iter().collect(),
        node: playbook.ensures(Ensure::Node).then(|| cluster.node_at(target)),
        timeout: timeout(cluster.inventory, playbook),
        ..Gate::default()
    }
}

/// The gate after an undo. A short `gate_timeout` is meant to give up early on a bad change, so it does not shorten the
/// wait for the undo.
pub fn undo_gate(cluster: &ClusterView<'_>, target: &TargetHost<'_>, playbook: &Playbook) -> Gate {
    let gate = base_gate(cluster, target, playbook);
    Gate { timeout: gate.timeout.max(playbook.gate.timeout.unwrap_or(DEFAULT_TIMEOUT)), ..gate }
}

/// How long the playbook's gate may take. The inventory's `gate_timeout` does not apply to the user's playbooks.
pub fn timeout(inventory: &Inventory, playbook: &Playbook) -> Duration {
    let chosen = inventory.rollout.gate_timeout.filter(|_| playbook.origin != Origin::User);
    chosen.or(playbook.gate.timeout).unwrap_or(DEFAULT_TIMEOUT)
}
