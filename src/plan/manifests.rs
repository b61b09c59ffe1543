//! kpush's objects in the cluster: what to apply, await and prune, and in which order.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;
use similar::TextDiff;

use super::change::stepper;
use super::graph::Graph;
use super::step::{Action, ApiAction, Part, Turn};
use super::{Restarts, Scene, units};
use crate::compile::{Manifest, shown};
use crate::inventory::Engine;
use crate::observe::objects::{CRD, NAMESPACE, Object, ObjectName, Objects};
use crate::playbook::{Origin, Phase, Playbook, Service};

const ADDON_TIMEOUT: Duration = Duration::from_mins(5);

/// Plans the playbooks that `chosen` accepts. Each waits for the network, and an add-on for all before it.
pub fn add(scene: &Scene<'_>, graph: &mut Graph, manifests: &[Manifest], chosen: impl Fn(Phase) -> bool) {
    let control_plane =
        scene.library.playbooks.iter().filter(|playbook| playbook.gate.check == Some(Service::ApiServer));
    let mut servers: BTreeSet<usize> = control_plane
        .flat_map(|playbook| scene.masters().filter_map(|site| graph.turn_of(&site.member.name, &playbook.name)))
        .collect();
    // The record has every kind before an object of it exists.
    servers.extend(&graph.groundwork);
    // Pods should find every node there, so that replicas spread; but a node that failed does not hold them up.
    let nodes: BTreeSet<usize> = (0..graph.plan.turns.len()).collect();
    let nothing = Objects::new();
    let live = scene.cluster.api.as_ref().map_or(&nothing, |api| &api.objects);
    let names = manifests.iter().flat_map(|manifest| &manifest.objects).map(ObjectName::of);
    let wanted: BTreeSet<ObjectName> = names.flat_map(|name| name.in_cluster()).collect();

    let gone = gone(scene, live);
    let known = scene.library.playbooks.iter().filter(|playbook| playbook.is_of_cluster());
    let mut earlier = BTreeSet::new();
    for playbook in gone.iter().chain(known) {
        if !chosen(playbook.phase) || !scene.scope.has_cluster_playbook(playbook) {
            continue;
        }
        let manifest = manifests.iter().find(|manifest| manifest.playbook.name == playbook.name);
        let mut actions = manifest.map(|manifest| apply(scene, graph, manifest, live)).unwrap_or_default();
        let has_pods = actions.iter().any(|(action, _)| matches!(action, Action::Await { .. }));
        let stale = prune(scene, playbook, live, &wanted);
        let disrupts = !stale.is_empty();
        actions.extend(stale);

        let mut turn = BTreeSet::new();
        if !actions.is_empty() {
            let mut needs = &servers | &graph.network;
            needs.extend(earlier.iter().filter(|_| playbook.origin == Origin::Addon));
            let steps = actions.into_iter().map(|(action, reason)| stepper(playbook)((action, reason.to_owned())));
            turn.insert(graph.plan.push(Turn {
                needs,
                follows: if has_pods { nodes.clone() } else { BTreeSet::new() },
                disrupts,
                parts: vec![Part::plain(steps.collect())],
                ..Turn::default()
            }));
        }
        earlier.extend(&turn);
        if playbook.phase == Phase::Network {
            graph.network.extend(&turn);
        }
        if let (Some(ledger), Some(artifact)) = (&mut graph.ledger, manifest.and(playbook.fetched.as_ref())) {
            ledger.commit(scene, &mut graph.plan, artifact, turn);
        }
    }
}

/// The add-ons that have objects in the cluster and have left the inventory.
fn gone(scene: &Scene<'_>, live: &Objects) -> Vec<Playbook> {
    let names: BTreeSet<&String> = live.values().map(|object| &object.playbook).collect();
    let unknown = names.into_iter().filter(|name| scene.library.get(name).is_none_or(|known| !known.is_of_cluster()));
    unknown
        .map(|name| Playbook { name: name.clone(), origin: Origin::Addon, phase: Phase::Addons, ..Playbook::default() })
        .collect()
}

fn apply(scene: &Scene<'_>, graph: &mut Graph, manifest: &Manifest, live: &Objects) -> Vec<(Action, &'static str)> {
    let playbook = &manifest.playbook;
    let found = |object: &Value| ObjectName::of(object).find(live);
    let is_due = |object: &&Value| found(object).is_none_or(|live| !live.is(object));
    let due: Vec<&Value> = manifest.objects.iter().filter(is_due).collect();
    let changes = due.iter().any(|object| found(object).is_some());
    // CoreDNS follows the number of nodes. The others' pods would restart for a change of their own.
    let restarts = changes && (playbook.origin == Origin::Addon || playbook.phase == Phase::Network);
    if restarts && scene.restarts == Restarts::Deferred {
        graph.note(format!(
            "{} has a change that may restart pods; `kpush up` or --converge-all applies it",
            playbook.name
        ));
        return Vec::new();
    }

    let timeout = match playbook.origin {
        Origin::Addon => playbook.gate.timeout.or(scene.inventory.rollout.gate_timeout).unwrap_or(ADDON_TIMEOUT),
        _ => units::timeout(scene, playbook),
    };
    let awaited = |accepts: &dyn Fn(&ObjectName) -> bool, reason: &'static str| {
        // An add-on that was broken before must not fail a run that is about other things.
        let owed = |live: &Object| live.down && scene.restarts == Restarts::Allowed;
        let unproven = |object: &&Value| is_due(object) || found(object).is_some_and(owed);
        let names = manifest.objects.iter().filter(unproven).map(ObjectName::of);
        let objects: Vec<ObjectName> = names.filter(|name| accepts(name)).collect();
        (!objects.is_empty()).then_some((Action::Await { objects, timeout }, reason))
    };
    let applied = |objects: Vec<&Value>| {
        let reason = match scene.cluster.api {
            Some(_) if objects.iter().any(|object| found(object).is_some()) => "the manifest has changed",
            None if scene.settled.is_some_and(|settled| settled.record.founded) => "the API could not be read",
            _ => "the cluster does not have it",
        };
        let diff: String = objects.iter().filter_map(|object| Some(diff(found(object)?, object))).collect();
        let action = ApiAction::Apply {
            objects: objects.iter().copied().cloned().collect(),
            server_side: scene.release.server_side_apply,
            diff: (!diff.is_empty()).then(|| diff.into()),
        };
        (!objects.is_empty()).then(|| (action.into(), reason))
    };

    let (first, rest) = due.iter().partition(|object| [NAMESPACE, CRD].contains(&&*ObjectName::of(object).kind));
    let pods_can_run = scene.inventory.network.engine != Engine::None || scene.has_ready_node();
    let steps = [
        applied(first),
        awaited(&|name| name.kind == CRD, "the API must serve it"),
        applied(rest),
        awaited(&|name| name.needs_pods() && pods_can_run, "its pods must become available"),
    ];
    steps.into_iter().flatten().collect()
}

fn prune(
    scene: &Scene<'_>,
    playbook: &Playbook,
    live: &Objects,
    wanted: &BTreeSet<ObjectName>,
) -> Vec<(Action, &'static str)> {
    if scene.restarts == Restarts::Deferred {
        return Vec::new();
    }
    let own = live.iter().filter(|(_, object)| object.playbook == playbook.name).map(|(name, _)| name);
    let mut stale: Vec<&ObjectName> = own.filter(|name| !wanted.contains(name) && !name.holds_data()).collect();
    // Custom resources go while their controller may still act, and pods after what calls on them.
    stale.sort_by_key(|name| (!name.is_custom(), !name.kind.ends_with("registration.k8s.io"), !name.runs_pods()));
    stale.into_iter().map(|name| (ApiAction::Prune(name.clone()).into(), "the inventory no longer has it")).collect()
}

/// Of the fields that the manifest sets: the API adds many others.
fn diff(live: &Object, wanted: &Value) -> String {
    let name = ObjectName::of(wanted).to_string();
    let (old, new) = (shown(&shaped_like(&live.body, wanted)), shown(wanted));
    let text = TextDiff::from_lines(&old, &new).unified_diff().header(&name, &name).to_string();
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

fn shaped_like(live: &Value, wanted: &Value) -> Value {
    match (live, wanted) {
        (Value::Object(live), Value::Object(wanted)) => {
            wanted.iter().filter_map(|(key, value)| Some((key.clone(), shaped_like(live.get(key)?, value)))).collect()
        }
        (Value::Array(live), Value::Array(wanted)) => {
            live.iter().enumerate().map(|(place, item)| shaped_like(item, wanted.get(place).unwrap_or(item))).collect()
        }
        _ => live.clone(),
    }
}
