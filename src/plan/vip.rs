//! Plans what the floating address needs beyond its playbook. A master's keepalived starts only once all others have it
//! as a peer, since one that hears no holder takes the address too. And a master hands the address over before its way
//! to the API is interrupted.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use super::diff::change::Change;
use super::diff::units;
use super::graph::Graph;
use super::{
    Action, ApiAction, ClusterView, Gate, Guard, HostAction, Plan, Recovery, Restarts, RunOptions, SpaceAction, Step,
    TargetHost, Verb,
};
use crate::components::vip::url;
use crate::family::Family;
use crate::inventory::Inventory;
use crate::names::HostName;
use crate::pki::leaf::{RENAMED, names_in};
use crate::playbook::release::Generation;
use crate::playbook::{Phase, Service};
use crate::probe::HostState;
use crate::probe::health::Check;
use crate::probe::vip::{CONFIG_PATH, PLAYBOOK, UNIT, peers_in};
use crate::render::Desired;

const CERTIFICATE: &str = "/etc/kubernetes/pki/apiserver.crt";
/// How long a master may take to serve at the address. An API server that cannot watch its certificate's file reads it once
/// a minute.
const SERVE_TIMEOUT: Duration = Duration::from_secs(90);

fn step(action: impl Into<Action>, reason: &str) -> Step {
    Step::new(PLAYBOOK, Phase::ControlPlane, action, reason)
}

fn is_own(change: &Change) -> bool {
    change.playbook.name == PLAYBOOK && !change.retires
}

/// Whether the change is to a keepalived that runs for the inventory's address already. Such changes go ahead of all
/// others, so that the masters know a new peer before its API server makes it fit to hold the address.
pub fn goes_first(cluster: &ClusterView<'_>, target: &TargetHost<'_>, change: &Change) -> bool {
    is_own(change) && target.state.running_vip() == cluster.inventory.cluster.api_vip
}

/// Whether this run leaves the host's API server with the certificate that the inventory asks for.
fn converges_api_server(graph: &Graph, target: &TargetHost<'_>) -> bool {
    let mut playbooks = target.desired.iter().map(|desired| &desired.playbook);
    playbooks.any(|playbook| {
        playbook.gate.check == Some(Service::ApiServer)
            && !graph.deferred.contains(&(target.member.name.clone(), playbook.name.clone()))
    })
}

/// Whether the API server needs no restart for the `changed` files, because its certificate only gains or loses a
/// floating address. Current Kubernetes serves a new certificate as soon as the file is there, so a kubeconfig that names
/// this master works throughout. If the run is killed before the stamp is sealed, the next one restarts the server.
pub fn takes_certificate_live(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    (target, desired): (&TargetHost<'_>, &Desired),
    changed: &BTreeSet<String>,
) -> bool {
    let (state, playbook) = (target.state, &desired.playbook);
    let place = desired.files.iter().position(|file| file.path == CERTIFICATE && file.renewed == Some(RENAMED));
    let Some((place, old)) = place.zip(state.text(CERTIFICATE)) else { return false };
    let names = names_in(old.as_bytes()).zip(names_in(desired.files[place].content.text.as_bytes()));
    let Some((old_names, new_names)) = names else { return false };
    // An address may go only in a run that also stops keepalived for it, which the operator has to agree to.
    let mut in_scope = target.desired.iter().map(|desired| &desired.playbook).chain(&target.retiring);
    let may_lose = run.restarts == Restarts::Allowed && in_scope.any(|playbook| playbook.name == PLAYBOOK);
    let is_gained = |name: &String| name.parse().ok().is_some_and(|it| cluster.inventory.cluster.api_vip == Some(it));
    let is_lost = |name: &String| may_lose && name.parse().is_ok_and(|address| state.floats(address));

    let mut before = desired.clone();
    before.files[place].content.text = old.into();
    before.fingerprint();
    let stamp = state.stamps.get(&playbook.name).filter(|stamp| !stamp.pending);
    // A pod has the file mounted by itself, and so never sees the one that replaces it.
    cluster.release.generation == Generation::Current
        && playbook.pod().is_none()
        && changed.iter().all(|path| path == CERTIFICATE)
        && stamp.is_some_and(|stamp| stamp.owns.units == before.contents().units)
        && units::is_well(&cluster.release, target, playbook)
        && new_names.difference(&old_names).all(is_gained)
        && old_names.difference(&new_names).all(is_lost)
}

/// Drops from `changes` the first start of each keepalived that another master would not hear, with a note.
pub fn hold_back(cluster: &ClusterView<'_>, graph: &mut Graph, changes: &mut [Vec<Change>]) {
    let (Some(vip), Some(decided)) = (cluster.inventory.cluster.api_vip, cluster.decided) else { return };
    let has_joined = |target: &TargetHost<'_>| {
        target.state.installed_vip() == Some(vip)
            && target.state.stamps.get(PLAYBOOK).is_some_and(|stamp| stamp.good().is_some())
    };
    let is_established = cluster.masters().any(has_joined);
    let changing = cluster.masters().zip(&*changes).filter(|(_, changes)| changes.iter().any(is_own));
    let changing = BTreeSet::from_iter(changing.map(|(target, _)| &target.member.name));
    for (joiner, changes) in cluster.masters().zip(changes).filter(|(target, _)| !has_joined(target)) {
        let (name, address) = (&joiner.member.name, joiner.member.node_ips.of(Family::of(vip)));
        let is_deaf = |other: &&HostName| match cluster.masters().find(|target| target.member.name == **other) {
            None => is_established,
            Some(target) if !target.state.floats(vip) || changing.contains(other) => false,
            Some(target) => peers_in(target.state.text(CONFIG_PATH).unwrap_or_default()).all(|it| Some(it) != address),
        };
        let others = decided.after_removals.masters().map(|(other, _)| other).filter(|other| *other != name);
        let deaf = Vec::from_iter(others.filter(is_deaf).map(HostName::as_str)).join(", ");
        let lacks_certificate = graph.deferred.contains(&(name.clone(), "kube-apiserver".to_owned()));
        if (deaf.is_empty() && !lacks_certificate) || changes.extract_if(.., |change| is_own(change)).count() == 0 {
            continue;
        }
        graph.note(match deaf.as_str() {
            "" => format!("{name} cannot hold {vip} until `kpush up` has restarted its API server"),
            _ => {
                format!("{name} cannot hold {vip} until a `kpush up` reaches {deaf} too, which must know it as a peer")
            }
        });
    }
}

/// Makes each turn that starts a keepalived wait for the turns `first`, and prove that one master serves at the address.
/// If that fails, the keepalived is stopped again, so that no two masters are left with it.
pub fn prove_starts(cluster: &ClusterView<'_>, graph: &mut Graph, first: &BTreeSet<usize>) {
    let Some(vip) = cluster.inventory.cluster.api_vip else { return };
    let starts = |step: &Step| matches!(&step.action, Action::Host(HostAction::Unit(Verb::Start | Verb::Restart, unit)) if unit == UNIT);
    let masters = Vec::from_iter(cluster.masters().map(|target| target.member.name.clone()));
    for target in cluster.masters() {
        let Some(id) = graph.turn_of(&target.member.name, PLAYBOOK) else { continue };
        // A master that returns from maintenance stays unfit until the end of the run.
        let is_resting = cluster.decided.is_some_and(|it| it.record.maintenance.contains(&target.member.name));
        let serves = (converges_api_server(graph, target) && !is_resting).then(|| {
            let timeout = cluster.inventory.rollout.gate_timeout.unwrap_or(SERVE_TIMEOUT);
            let gate = Gate { checks: [Check::Serves(url(vip))].into(), timeout, ..Gate::default() };
            step(Action::Gate(gate), "the API must answer at the floating address")
        });
        let turn = &mut graph.plan.turns[id];
        let Some(part) = turn.parts.iter_mut().find(|part| part.steps.iter().any(starts)) else { continue };
        let guard = Guard::OneHolder { masters: masters.clone(), address: vip };
        part.steps.extend(serves);
        part.steps.extend((masters.len() > 1).then(|| step(Action::Guard(guard), "the masters must hear each other")));
        if matches!(part.on_failure, Recovery::None) {
            part.on_failure = Recovery::Undo(vec![step(HostAction::Unit(Verb::Stop, UNIT.to_owned()), "undo")]);
        }
        turn.needs.extend(first.iter().filter(|earlier| **earlier < id && !first.contains(&id)));
    }
}

/// The floating addresses that hosts have, and that the plan takes from them or from their certificates.
pub fn ended<'a>(inventory: &Inventory, states: impl Iterator<Item = &'a HostState>, plan: &Plan) -> BTreeSet<IpAddr> {
    let ends_it = plan.steps().any(|step| match &step.action {
        Action::Host(HostAction::Write { path, .. }) => path == CERTIFICATE || step.playbook == PLAYBOOK,
        Action::Host(HostAction::Unit(Verb::Stop | Verb::Restart, unit)) => unit == UNIT,
        _ => false,
    });
    let old = states.flat_map(|state| [state.running_vip(), state.installed_vip()]);
    old.filter(|address| ends_it && *address != inventory.cluster.api_vip).flatten().collect()
}

/// A note for each floating address that the plan ends.
pub fn notes(cluster: &ClusterView<'_>, plan: &Plan) -> Vec<String> {
    let note = |address| {
        format!(
            "the inventory does not have the floating address {address}, so each kubeconfig that names {} stops working; \
             `kpush kubeconfig` issues another",
            url(address)
        )
    };
    ended(cluster.inventory, cluster.masters().map(|target| target.state), plan).into_iter().map(note).collect()
}

/// The step by which the master lets another take the address, or None if it has none, or no other could. Plans have it
/// for every master, since the holder may change at any time.
pub fn hand_over(cluster: &ClusterView<'_>, target: &TargetHost<'_>) -> Option<Step> {
    let reason = "if it holds the floating address, another master takes that first";
    shared_address(cluster, target).map(|vip| step(HostAction::HandOver(vip), reason))
}

fn shared_address(cluster: &ClusterView<'_>, target: &TargetHost<'_>) -> Option<IpAddr> {
    let mut others = cluster.masters().filter(|other| other.member.id != target.member.id);
    target.state.running_vip().filter(|vip| others.any(|other| other.state.running_vip() == Some(*vip)))
}

/// Whether the host's API server stops answering with this step, for a while or for good.
fn interrupts(step: &Step) -> bool {
    match &step.action {
        Action::Host(HostAction::Unit(Verb::Restart | Verb::Stop, unit)) => {
            matches!(unit.as_str(), "kube-apiserver.service" | "etcd.service" | "kube-apiserver.pod" | "etcd.pod")
        }
        Action::Host(HostAction::Halt | HostAction::Space(SpaceAction::Defragment))
        | Action::Api(ApiAction::RemoveMember { .. })
        | Action::Reboot { .. } => true,
        _ => false,
    }
}

/// Puts a hand-over right before each master's interruption, in undos too. One that stays then stands by again, so that
/// it can take the address from the next. If the run is killed in between, the hand-over ends by itself.
pub fn add_hand_overs(cluster: &ClusterView<'_>, run: &RunOptions<'_>, plan: &mut Plan) {
    let leaving = run.removals.iter().filter_map(|removal| removal.target.as_ref()).map(|target| (target, false));
    for (target, stays) in cluster.masters().map(|target| (target, true)).chain(leaving) {
        let Some((vip, hand_over)) = shared_address(cluster, target).zip(hand_over(cluster, target)) else { continue };
        let surround = |steps: &mut Vec<Step>| {
            let Some(place) = steps.iter().position(interrupts) else { return };
            steps.insert(place, hand_over.clone());
            steps.extend(stays.then(|| step(HostAction::StandBy(vip), "it may hold the floating address again")));
        };
        let turns = plan.turns.iter_mut().filter(|turn| turn.host.as_ref() == Some(&target.member.name));
        for part in turns.flat_map(|turn| &mut turn.parts) {
            surround(&mut part.steps);
            if let Recovery::Undo(steps) = &mut part.on_failure {
                surround(steps);
            }
        }
    }
}
