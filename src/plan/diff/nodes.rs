//! Converges each Node through the API: waits for its network, and sets its labels, taints and cordon. What others have
//! set on a Node is left alone.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::change::stepper;
use super::units;
use crate::components::kubelet::registration;
use crate::components::network;
use crate::inventory::Taint;
use crate::plan::graph::Graph;
use crate::plan::rollout::duty::{self, Duty};
use crate::plan::rollout::taints;
use crate::plan::{
    Action, ApiAction, ClusterView, Gate, HostAction, Part, RunOptions, Scope, Step, TargetHost, Turn, hooks,
    network_pods,
};
use crate::playbook::{Ensure, Origin, Phase, Playbook};
use crate::probe::KUBELET_JOINING_PATH;
use crate::probe::cluster::{Cordon, JOINING_TAINT, Node, OWNED_ANNOTATION, Owned, Readiness};
use crate::probe::health::NodeAt;
use crate::render::{Content, Visibility};

/// Whether the two taints have the same key and effect, whatever their values.
fn same_slot(live: &Value, taint: &Taint) -> bool {
    live["key"] == taint.key && live["effect"] == taint.effect
}

pub fn is_taint(live: &Value, taint: &Taint) -> bool {
    same_slot(live, taint) && live["value"].as_str().unwrap_or_default() == taint.value
}

pub fn wanted(target: &TargetHost<'_>) -> Owned {
    Owned { labels: target.member.host.labels.clone(), taints: target.member.host.taints.clone() }
}

/// The merge patch that gives `node` the wanted labels and taints, or None if it has them.
pub fn node_patch(node: &Node, wanted: &Owned) -> Option<Value> {
    let ours = |live: &Value| {
        live["key"] == JOINING_TAINT
            || node.owned.taints.iter().chain(&wanted.taints).any(|taint| same_slot(live, taint))
    };
    let mut taints = node.taints.clone();
    taints.retain(|live| !ours(live) || wanted.taints.iter().any(|taint| is_taint(live, taint)));
    let missing: Vec<Value> = wanted
        .taints
        .iter()
        .filter(|taint| !taints.iter().any(|live| is_taint(live, taint)))
        .map(|taint| json!(taint))
        .collect();
    taints.extend(missing);

    let dropped =
        node.owned.labels.keys().filter(|key| !wanted.labels.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let set = wanted
        .labels
        .iter()
        .filter(|(key, value)| node.labels.get(*key) != Some(value))
        .map(|(key, value)| (key.clone(), json!(value)));
    let labels: serde_json::Map<String, Value> = dropped.chain(set).collect();
    (!labels.is_empty() || taints != node.taints || node.owned != *wanted).then(|| {
        // The whole list of taints is replaced, so the patch must fail if another writer got in first.
        json!({
            "metadata": { "resourceVersion": node.resource_version, "labels": labels, "annotations": { OWNED_ANNOTATION: json!(wanted).to_string() } },
            "spec": { "taints": taints },
        })
    })
}

/// The action that makes a new kubelet register with a taint that keeps pods off until its peers can reach it. None
/// unless the playbook is the kubelet's and the host is joining a running cluster.
pub fn joining(
    cluster: &ClusterView<'_>,
    target: &TargetHost<'_>,
    playbook: &Playbook,
) -> Option<(HostAction, String)> {
    let running = cluster.decided.is_some_and(|decided| decided.record.founded);
    (running && playbook.ensures(Ensure::Node) && !target.is_node()).then(|| {
        let taint = Taint { key: JOINING_TAINT.to_owned(), value: String::new(), effect: "NoSchedule".to_owned() };
        let text = format!("KPUSH_REGISTRATION={}\n", registration(target.member.host, &[taint]).join(" "));
        let action = HostAction::write_without_diff(
            KUBELET_JOINING_PATH,
            Content { text: text.into(), visibility: Visibility::Shown },
        );
        (action, "the node takes no pods until its peers can reach it".to_owned())
    })
}

/// The steps that uncordon a node that an earlier run left cordoned. Empty for any other node.
pub fn uncordon(cluster: &ClusterView<'_>, target: &TargetHost<'_>) -> Vec<Step> {
    let name = &target.member.name;
    let cordoned = cluster.node(name).is_some_and(|node| node.cordon == Some(Cordon::Kpush));
    let mut playbooks = target.desired.iter().map(|desired| &desired.playbook);
    let Some(playbook) = playbooks.find(|playbook| cordoned && duty::of(playbook, target).contains(&Duty::Node)) else {
        return Vec::new();
    };
    let gate = Gate {
        node: Some(cluster.node_at(target)),
        timeout: units::timeout(cluster.inventory, playbook),
        ..Gate::default()
    };
    let actions = [
        (Action::Gate(gate), "the node is Ready"),
        (ApiAction::Uncordon(name.clone()).into(), "an earlier run left it cordoned"),
    ];
    let steps = actions.map(|(action, reason)| stepper(playbook)((action, reason.to_owned())));
    network_pods::gate(cluster).into_iter().chain(steps).collect()
}

/// The turns after which every peer that answered has a route to this node's pods, or None if this run leaves a peer
/// without one.
fn routes_to(cluster: &ClusterView<'_>, graph: &Graph, target: &TargetHost<'_>) -> Option<BTreeSet<usize>> {
    let ranges = cluster.decided?.after_removals.hosts.get(&target.member.name)?.pod_ranges;
    let peers = cluster.targets.iter().filter(|peer| peer.member.id != target.member.id);
    let lacking =
        peers.filter(|peer| ranges.iter().any(|range| peer.state.facts.routes.iter().all(|route| route.to != range)));
    let playbooks = lacking
        .filter_map(|peer| Some((peer, peer.playbooks.iter().find(|playbook| playbook.ensures(Ensure::PodRoutes))?)));
    let turns: Option<BTreeSet<usize>> =
        playbooks.map(|(peer, playbook)| graph.turn_of(&peer.member.name, &playbook.name)).collect();
    // A node that joins waits for its own turn anyway. With that, all that join together wait for the same turns.
    let own = target.playbooks.iter().filter(|playbook| playbook.ensures(Ensure::PodRoutes));
    Some(turns?.into_iter().chain(own.filter_map(|it| graph.turn_of(&target.member.name, &it.name))).collect())
}

/// The gate that waits for the network's pod on this node. None if that pod is up, or the network does not use pods.
fn await_network(cluster: &ClusterView<'_>, scope: &Scope, target: &TargetHost<'_>) -> Option<Step> {
    let is_network = |playbook: &&Playbook| {
        playbook.phase == Phase::Network
            && playbook.is_of_cluster()
            && playbook.on.matches(cluster.inventory, target.member.host)
    };
    let network = cluster.library.playbooks.iter().find(is_network)?;
    let live = cluster.observed.api.iter().flat_map(|api| api.objects.values());
    let applied = scope.has_cluster_playbook(network) || live.into_iter().any(|object| object.playbook == network.name);
    let is_node = target.desired.iter().any(|desired| desired.playbook.ensures(Ensure::Node));
    let is_up = cluster.node(&target.member.name).is_some_and(|node| node.lack(Readiness::Networked).is_none());
    (applied && is_node && !is_up).then(|| {
        let node = Some(NodeAt { wanted: Readiness::Networked, ..cluster.node_at(target) });
        let gate = Gate { node, timeout: units::timeout(cluster.inventory, network), ..Gate::default() };
        stepper(network)((Action::Gate(gate), "the network's pod must come up on it".to_owned()))
    })
}

/// One of the user's playbooks that the host has never passed, and that this run leaves out.
fn left_out<'a>(graph: &Graph, target: &TargetHost<'a>) -> Option<&'a Playbook> {
    target.playbooks.iter().map(AsRef::<Playbook>::as_ref).filter(|playbook| playbook.origin == Origin::User).find(
        |playbook| {
            let has_passed = target.state.stamps.get(&playbook.name).is_some_and(|stamp| stamp.good().is_some());
            let is_planned = target.desired.iter().any(|desired| desired.playbook.name == playbook.name)
                && !graph.deferred.contains(&(target.member.name.clone(), playbook.name.clone()));
            !has_passed && !is_planned
        },
    )
}

/// Adds the turn that waits for the node's network, sets its labels and taints, runs its `after_ready` hooks and
/// uncordons it, as far as needed.
pub fn add_node(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &mut Graph, target: &TargetHost<'_>) {
    let name = &target.member.name;
    let node = cluster.node(name);
    let playbooks: Vec<_> = target
        .desired
        .iter()
        .map(|desired| &desired.playbook)
        .chain(target.retiring.iter().filter(|playbook| playbook.origin == Origin::User))
        .filter(|playbook| duty::of(playbook, target).contains(&Duty::Node))
        .collect();
    let mut needs: BTreeSet<usize> =
        playbooks.iter().filter_map(|playbook| graph.turn_of(name, &playbook.name)).collect();
    let mut steps = Vec::from_iter(await_network(cluster, run.scope, target));
    needs.extend(graph.network.iter().filter(|_| !steps.is_empty()));

    let wanted = wanted(target);
    let joins =
        playbooks.iter().any(|playbook| joining(cluster, target, playbook).is_some()) || cluster.is_joining(name);
    let rolls = needs.iter().any(|id| graph.plan.turns[*id].batch.is_some());
    let needs_routes = joins && network::of(cluster.inventory.network.engine).is_routed_by_kpush();
    let routed = if needs_routes { routes_to(cluster, graph, target) } else { Some(BTreeSet::new()) };
    needs.extend(graph.needs_for(routed.clone().unwrap_or_default()));
    needs.extend(target.playbooks.iter().filter(|_| joins).filter_map(|playbook| graph.turn_of(name, &playbook.name)));
    let reason = match node {
        _ if let Some(playbook) = joins.then(|| left_out(graph, target)).flatten() => {
            graph.note(format!("{name} takes no pods until `kpush up` has given it the playbook {}", playbook.name));
            None
        }
        _ if routed.is_none() => {
            graph.note(format!(
                "{name} takes no pods until a run without --limit has given its peers their routes to it"
            ));
            None
        }
        _ if !taints::evicting(cluster, target).is_empty() => None,
        _ if joins => Some("its peers can reach it now, so it may take pods"),
        Some(node) => node_patch(node, &wanted).map(|_| "its labels or taints are not the inventory's"),
        None => (wanted != Owned::default()).then_some("it gets the inventory's labels and taints"),
    };
    if let Some((playbook, reason)) = playbooks.iter().find(|playbook| playbook.ensures(Ensure::Node)).zip(reason) {
        steps.push(stepper(playbook)((ApiAction::Node { name: name.clone(), wanted }, reason.to_owned())));
    }

    if !rolls && !graph.uncordoned.contains(name) && !graph.kept_out.contains(name) {
        let uncordon = uncordon(cluster, target);
        needs.extend(graph.network.iter().filter(|_| !uncordon.is_empty()));
        steps.extend(uncordon);
    }
    let stays_tainted = joins && reason.is_none();
    if !stays_tainted && hooks::add_at_the_end(cluster, run, graph, target, &mut steps) {
        needs.extend(&graph.network);
        needs.extend(target.playbooks.iter().filter_map(|playbook| graph.turn_of(name, &playbook.name)));
    }
    if !steps.is_empty() {
        let follows = if joins { graph.earlier_stages.for_next(&mut graph.plan) } else { BTreeSet::new() };
        graph.plan.push(Turn {
            host: Some(name.clone()),
            needs,
            follows,
            parts: vec![Part::plain(steps)],
            ..Turn::default()
        });
    }
}
