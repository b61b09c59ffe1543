//! Assembles one host's changes into a turn, with its guards, drain, gates and undo. A stamp is sealed only after every
//! gate of the turn has passed.

use super::duty::{self, Duties, Duty};
use crate::components::runtime;
use crate::names::HostName;
use crate::plan::diff::change::{Change, Handover, Impact, stamp, stepper};
use crate::plan::diff::{disruption, units};
use crate::plan::operations::reboot::START_TIMEOUT;
use crate::plan::{
    Action, ApiAction, ClusterView, Drain, Eviction, Gate, Guard, HostAction, Part, Recovery, Step, TargetHost, Turn,
    Verb, network_pods,
};
use crate::playbook::{Ensure, Origin, Phase, Playbook, Service};
use crate::probe::cluster::Cordon;
use crate::probe::health::Check;
use crate::probe::stamp::Stamp;

/// The turn for a change that needs no budget, and so is in no batch.
pub fn alone(cluster: &ClusterView<'_>, target: &TargetHost<'_>, change: &Change) -> Turn {
    let changes = std::slice::from_ref(change);
    // A reload stops nothing, but a failed one is undone so that the next restart does not find the bad file.
    let reloads = change.good.is_some()
        && !change.touched.is_empty()
        && change.touched.iter().all(|(verb, _)| *verb == Verb::Reload);
    let on_failure =
        if reloads || change.risks_login { Recovery::Undo(undo(cluster, target, changes)) } else { Recovery::None };
    Turn {
        host: Some(target.member.name.clone()),
        parts: vec![Part { steps: work(changes), on_failure }, Part::plain(change.seal.clone())],
        disrupts: change.impact != Impact::None || change.reboots(),
        ..Turn::default()
    }
}

/// Whether the node must be drained first, because a playbook says so, because its runtime or kubelet is
/// replaced, or because restarting its runtime ends the pods, as with Docker.
pub fn needs_drain(changes: &[Change]) -> bool {
    // A runtime that is new to the host stops nothing itself, but the kubelet moves over to it.
    let is_runtime = |playbook: &Playbook| playbook.phase == Phase::Runtime && !playbook.units.is_empty();
    let new_runtime =
        changes.iter().any(|change| is_runtime(&change.playbook) && change.good.is_none() && !change.swaps.is_empty());
    changes.iter().any(|change| {
        let replaced = new_runtime
            || change.retires
            || change.disruption.is_some()
            || !change.swaps.is_empty()
            || runtime::all().any(|it| it.restart_ends_pods(&change.playbook.name));
        change.duties.contains(&Duty::Node) && change.stops && replaced
    })
}

/// Whether the changes end even the pods that a drain leaves, such as the network's.
fn ends_pods(changes: &[Change]) -> bool {
    changes.iter().any(|change| match change.retires {
        _ if change.reboots() => true,
        true => runtime::holds_containers(&change.playbook),
        false => change.stops && runtime::all().any(|it| it.restart_ends_pods(&change.playbook.name)),
    })
}

/// The turn for all of a serving host's changes in one rollout. The host must end up doing the duties in `gated`.
/// `why_no_undo` is the reason, if there is one, why the changes cannot be undone.
pub fn rolled(
    cluster: &ClusterView<'_>,
    drain: Drain,
    target: &TargetHost<'_>,
    changes: &[Change],
    guards: Vec<Step>,
    gated: &Duties,
    why_no_undo: Option<String>,
) -> Turn {
    let name = &target.member.name;
    let lead = &changes.iter().max_by_key(|change| (change.impact, !change.retires)).unwrap_or(&changes[0]).playbook;
    let api = |action: ApiAction, reason: &str| stepper(lead)((action, reason.to_owned()));
    let of_node = changes.iter().any(|change| change.duties.contains(&Duty::Node));
    let node = cluster.node(name).filter(|_| of_node);

    let mut before = guards.clone();
    let mut cordoned = node.is_some_and(|node| node.cordon == Some(Cordon::Kpush));
    // A node that is not Ready is not drained, since its pods would never finish terminating.
    if let (Drain::Evict(eviction), Some(node)) = (drain, node.filter(|node| node.ready && needs_drain(changes))) {
        if node.cordon.is_none() {
            before.push(api(ApiAction::Cordon(name.clone()), "no new pods during its turn"));
            cordoned = true;
        }
        let is_asked = changes.iter().any(|change| change.disruption.is_some());
        let why =
            if is_asked { "the playbook's change needs it" } else { "what its pods run on is about to be replaced" };
        before.push(api(drain_action(cluster, name, eviction), why));
        // Repeat the masters' guards: the drain may have taken long, and another master may have failed since.
        before.extend(guards.into_iter().filter(|step| matches!(step.action, Action::Guard(Guard::Masters { .. }))));
    }
    let uncordon = Vec::from_iter(cordoned.then(|| api(ApiAction::Uncordon(name.clone()), "kpush cordoned it")));

    let mut steps = work(changes);
    let mut back = undo(cluster, target, changes);
    steps.extend(last_gate(cluster, target, changes, gated, lead));
    back.extend(api_after_undo(cluster, target, changes));
    if of_node && target.is_node() {
        back.extend(reconnect(cluster, target, changes, lead));
    }
    back.extend(uncordon.clone());
    // Undo only if there is a working state to return to, since undoing the repair of a broken host would break it
    // again. A new release that fails is taken back even from a broken host.
    let was_good = changes.iter().any(|change| {
        let users_first = change.first && change.playbook.origin == Origin::User;
        let serving = change.impact == Impact::Serving && (change.stops || change.writes);
        change.risks_login
            || (users_first && serving)
            || (change.good.is_some() && (serving || change.resumes || !change.swaps.is_empty()))
    });
    let on_failure = match why_no_undo {
        Some(why) => Recovery::Unsafe(why),
        None if was_good => Recovery::Undo(back),
        None => Recovery::None,
    };

    let retreat = if changes.iter().any(|change| change.resumes) || uncordon.is_empty() {
        Recovery::None
    } else {
        Recovery::Undo(uncordon.clone())
    };
    let networked = network_pods::gate(cluster).filter(|_| node.is_some() && ends_pods(changes));
    let after = changes.iter().flat_map(|change| change.seal.clone()).chain(networked).chain(uncordon);
    Turn {
        host: Some(name.clone()),
        parts: vec![
            Part { steps: before, on_failure: retreat },
            Part { steps, on_failure },
            Part::plain(after.collect()),
        ],
        disrupts: changes.iter().any(|change| change.impact != Impact::None || change.reboots()),
        ..Turn::default()
    }
}

/// The turn's final gate, which checks the duties in `gated` themselves, since a playbook's `[gate]` need not cover
/// them. None if there are no such duties, or if the changes' own gates check them already.
fn last_gate(
    cluster: &ClusterView<'_>,
    target: &TargetHost<'_>,
    changes: &[Change],
    gated: &Duties,
    lead: &Playbook,
) -> Option<Step> {
    let gates = || changes.iter().filter_map(|change| change.gate.as_ref());
    let mut whole = Gate {
        units: gates().flat_map(|gate| gate.units.clone()).collect(),
        checks: gates().flat_map(|gate| gate.checks.clone()).collect(),
        node: gated.contains(&Duty::Node).then(|| cluster.node_at(target)),
        timeout: units::timeout(cluster.inventory, lead),
        hold: cluster.inventory.rollout.hold,
    };
    let checks: Vec<Check> = gated.iter().filter_map(|duty| duty.check(&cluster.release)).collect();
    let commanded = changes.iter().any(|change| !change.exposed.is_empty() || change.reboots());
    if changes.iter().any(Change::reboots) {
        whole.timeout = whole.timeout.max(START_TIMEOUT);
    }
    if gated.is_empty() || (!commanded && whole.node.is_none() && checks.iter().all(|one| whole.checks.contains(one))) {
        return None;
    }
    whole.checks.extend(checks);
    // A command may have restarted any unit behind the gated duties, so the gate checks all of those units.
    for playbook in target
        .playbooks
        .iter()
        .filter(|it| commanded && it.disrupts.is_none() && !duty::of(it, target).is_disjoint(gated))
    {
        let Some(good) = target.state.stamps.get(&playbook.name).and_then(Stamp::good) else { continue };
        for unit in playbook.units.iter().filter(|unit| good.units.contains_key(&unit.name)) {
            whole.units.entry(unit.name.clone()).or_default();
        }
        whole.checks.extend(Check::of_gate(&playbook.gate, &cluster.release));
        whole.timeout = whole.timeout.max(units::timeout(cluster.inventory, playbook));
    }
    let what = if whole.node.is_some() { "the node is Ready" } else { "the master is healthy" };
    let reason = format!("{what} and stays so for {}", humantime::format_duration(whole.hold));
    Some(stepper(lead)((Action::Gate(whole), reason)))
}

/// The steps that bring back the host's API server after an undo of its etcd, with which it went down. It has one
/// connection to etcd for each kind of object, and those may back off for long after /readyz passes; so it is restarted.
fn api_after_undo(cluster: &ClusterView<'_>, target: &TargetHost<'_>, changes: &[Change]) -> Vec<Step> {
    let stops_etcd =
        |it: &Change| it.duties.contains(&Duty::Etcd) && it.stops && it.good.is_some() && it.adopted.is_empty();
    let is_due = changes.iter().any(stops_etcd) && Duty::ApiServer.is_served(cluster, target);
    let server = target.playbooks.iter().find(|playbook| playbook.gate.check == Some(Service::ApiServer));
    let Some(server) = server.filter(|_| is_due) else { return Vec::new() };
    // Files that have not passed their gate must not be started here, and a server of this turn has its own undo.
    let has_own_undo = changes.iter().any(|change| change.playbook.name == server.name && change.stops);
    let settled = target.state.stamps.get(&server.name).filter(|stamp| !stamp.pending && !has_own_undo);
    let mut gate = units::undo_gate(cluster, target, server);
    let mut actions: Vec<Action> = Vec::new();
    for unit in settled.iter().flat_map(|stamp| stamp.owns.units.keys()) {
        actions.push(HostAction::Unit(Verb::Restart, unit.clone()).into());
        gate.units.insert(unit.clone(), None);
    }
    actions.push(Action::Gate(gate));
    actions.into_iter().map(|action| stepper(server)((action, "undo".to_owned()))).collect()
}

/// The last steps of an undo on a node. A kubelet whose runtime was away for long backs off, and may turn NotReady only
/// after the runtime is back; so it is restarted, and must then stay Ready.
fn reconnect(cluster: &ClusterView<'_>, target: &TargetHost<'_>, changes: &[Change], lead: &Playbook) -> Vec<Step> {
    const KUBELET: &str = "kubelet.service";
    let restarted = changes.iter().flat_map(|change| &change.touched).any(|(_, unit)| unit == KUBELET);
    let runtime = changes.iter().any(|change| change.playbook.phase == Phase::Runtime);
    let restart = (runtime && !restarted).then(|| HostAction::Unit(Verb::Restart, KUBELET.to_owned()).into());
    // Check the kubelet's own health too, as the Node may still show what the previous kubelet process reported.
    let kubelet = target.playbooks.iter().find(|playbook| playbook.ensures(Ensure::Node)).map_or(lead, |it| it);
    let (node, hold) = (Some(cluster.node_at(target)), cluster.inventory.rollout.hold);
    let mut gate = Gate { node, hold, ..units::undo_gate(cluster, target, kubelet) };
    gate.units.insert(KUBELET.to_owned(), None);
    restart.into_iter().chain([Action::Gate(gate)]).map(|action| stepper(lead)((action, "undo".to_owned()))).collect()
}

pub fn drain_action(cluster: &ClusterView<'_>, node: &HostName, eviction: Eviction) -> ApiAction {
    let flags = [
        eviction.unmanaged_pods.then_some("--force"),
        eviction.empty_dirs.then_some(cluster.release.drain_empty_dir_flag),
    ];
    ApiAction::Drain {
        node: node.clone(),
        flags: flags.into_iter().flatten().collect(),
        override_budgets: eviction.stuck_budgets,
        timeout: cluster.inventory.rollout.drain_timeout,
    }
}

/// The steps of `changes`: first every change's `begin`, and then each change's work and gate.
fn work(changes: &[Change]) -> Vec<Step> {
    let mut steps: Vec<Step> = changes.iter().flat_map(|change| change.begin.clone()).collect();
    for change in changes {
        steps.extend(change.work.iter().cloned());
        steps.extend(change.gate.iter().map(|gate| {
            let reason = if change.touched.is_empty() && change.seal.is_empty() {
                "it is not healthy"
            } else {
                "it must come up healthy"
            };
            stepper(&change.playbook)((Action::Gate(gate.clone()), reason.to_owned()))
        }));
    }
    steps.shrink_to_fit();
    steps
}

/// The steps that undo `changes`. They remove what is new, put back what was kept, start it, and only then restore the
/// stamps, so that the next run still sees that a restart is owed if this one stops halfway.
fn undo(cluster: &ClusterView<'_>, target: &TargetHost<'_>, changes: &[Change]) -> Vec<Step> {
    let changes: Vec<&Change> = changes.iter().filter(|change| !change.begin.is_empty() || change.resumes).collect();
    let step = |change: &Change, action: Action| stepper(&change.playbook)((action, "undo".to_owned()));
    // The first stamp says that a reboot is owed, as it is again until the undo has made its own.
    let is_stamp = |step: &&Step| matches!(step.action, Action::Host(HostAction::Stamp { .. }));
    let rebooting = Vec::from_iter(changes.iter().filter(|change| change.reboots()));
    let mut steps = Vec::from_iter(rebooting.iter().flat_map(|change| &change.begin).filter(is_stamp).cloned());
    for change in changes.iter().rev() {
        let playbook = change.playbook.name.clone();
        if change.good.is_none() && runtime::holds_containers(&change.playbook) {
            steps.push(step(change, HostAction::Purge(playbook.clone()).into()));
        }
        steps.extend(change.adopted.iter().filter_map(Handover::stop).map(|stop| step(change, stop.into())));
        steps.push(step(change, HostAction::Restore { playbook, blocks: change.blocks.clone() }.into()));
    }
    steps.extend(changes.first().map(|change| step(change, HostAction::DaemonReload.into())));
    for change in changes.iter().rev() {
        steps.extend(change.adopted.iter().map(|handover| step(change, handover.give_back().into())));
        steps.extend(change.undo_early.iter().map(|action| step(change, action.clone().into())));
    }
    steps.extend(rebooting.first().into_iter().flat_map(|it| disruption::reboot_steps(cluster, target, &it.playbook)));

    // Retired playbooks were stopped in reverse order, so reverse them again to start them in their normal order.
    let (retired, stayed): (Vec<&Change>, Vec<&Change>) = changes.iter().partition(|change| change.retires);
    for change in retired.into_iter().rev().chain(stayed) {
        let mut gate = units::undo_gate(cluster, target, &change.playbook);
        for unit in change.good.iter().flat_map(|good| good.units.keys()) {
            let verbs: &[Verb] = match change.touched.iter().find(|(_, touched)| touched == unit) {
                Some((Verb::Stop, _)) => &[Verb::Enable, Verb::Start],
                Some((Verb::Reload, _)) if !change.resumes => &[Verb::Reload],
                None if !change.resumes => &[],
                _ => &[Verb::Restart],
            };
            steps.extend(verbs.iter().map(|verb| step(change, HostAction::Unit(*verb, unit.clone()).into())));
            gate.units.insert(unit.clone(), None);
        }
        if !gate.units.is_empty() {
            steps.push(step(change, Action::Gate(gate)));
        }
    }
    for change in changes.iter().rev() {
        steps.extend(change.undo_late.iter().map(|action| step(change, action.clone().into())));
    }
    steps.extend(changes.iter().map(|change| {
        // A command cannot be undone, so its stamp stays pending and the next run begins with this host's gates.
        let owed = || Some(Stamp::pending(change.good.clone().unwrap_or_default(), change.good.clone()));
        let left = if change.exposed.is_empty() { change.good.clone().map(Stamp::proven) } else { owed() };
        stepper(&change.playbook)(stamp(&change.playbook, left, "undo"))
    }));
    steps
}
