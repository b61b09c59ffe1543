//! Takes hosts out of the cluster. Each step is harmless when done twice, and the record notes a
//! removal before its first step that cannot be undone, so that running it again finishes it.

use std::collections::BTreeSet;

use super::change::Change;
use super::graph::Graph;
use super::step::{Action, ApiAction, Guard, HostAction, Part, Recovery, Step, Turn};
use super::{Departure, Drain, Scene, etcd, turn};
use crate::error::{Error, Result};
use crate::observe::cluster::EtcdMember;
use crate::observe::health::Check;
use crate::observe::{KEYS_PATH, MEMBERSHIP_PATH};
use crate::playbook::Phase;

fn step(phase: Phase, action: impl Into<Action>, reason: &str) -> Step {
    Step { playbook: "removal".to_owned(), phase, action: action.into(), reason: reason.to_owned() }
}

fn member<'a>(scene: &Scene<'a>, departure: &Departure<'_>) -> Option<&'a EtcdMember> {
    etcd::member_at(scene, departure.recorded?.node_ip)
}

fn is_healthy(departure: &Departure<'_>) -> bool {
    departure.site.as_ref().is_some_and(|site| site.state.health.passes(&Check::Etcd))
}

/// Refuses a removal that would cost the quorum, or that cannot be seen through.
pub fn check(scene: &Scene<'_>) -> Result<()> {
    if scene.departures.iter().all(|departure| departure.recorded.is_none()) {
        return Ok(());
    }
    if scene.cluster.etcd.is_none() || scene.cluster.api.is_none() {
        return Err(Error::failed("no host can be removed while etcd or the API does not answer")
            .help("see `kpush status`, and mend the masters first"));
    }
    let staying: Vec<&EtcdMember> = etcd::remaining(scene).filter(|member| !member.learner).collect();
    let is_up = |member: &&&EtcdMember| {
        scene.masters().any(|site| {
            etcd::peer_url(site.member.node_ip) == member.peer_url && site.state.health.passes(&Check::Etcd)
        })
    };
    let (healthy, need) = (staying.iter().filter(is_up).count(), staying.len() / 2 + 1);
    if healthy < need {
        let down: Vec<String> = staying.iter().filter(|member| !is_up(member)).map(|member| member.label()).collect();
        return Err(Error::failed(format!("this removal would lose etcd's quorum: of the {} members that stay it takes {need}, and {healthy} would be healthy", staying.len()))
            .evidence(if down.is_empty() { String::new() } else { format!("down: {}", down.join(", ")) })
            .help("bring the masters that are down back, or remove them first with --dead"));
    }
    Ok(())
}

/// Moves the pods off. If that fails, the nodes are as they were.
pub fn drain(scene: &Scene<'_>, graph: &mut Graph) {
    let Drain::Evict(eviction) = scene.drain else { return };
    // Pods never finish leaving a node that is not Ready; they go with its Node.
    let live = scene.departures.iter().filter(|departure| departure.site.is_some() && !departure.begun);
    let nodes: Vec<_> =
        live.map(|departure| departure.name).filter(|name| scene.node(name).is_some_and(|node| node.ready)).collect();
    if nodes.is_empty() {
        return;
    }
    // All are cordoned first, so that no pod moves to a node that is about to go too.
    let cordons =
        nodes.iter().map(|name| step(Phase::Node, ApiAction::Cordon((*name).clone()), "it takes no new pods"));
    let drains =
        nodes.iter().map(|name| step(Phase::Node, turn::drain(scene, name, eviction), "it is leaving the cluster"));
    let undo = nodes.iter().map(|name| step(Phase::Node, ApiAction::Uncordon((*name).clone()), "undo"));
    let part = Part { steps: cordons.chain(drains).collect(), on_failure: Recovery::Undo(undo.collect()) };
    let id =
        graph.plan.push(Turn { needs: graph.groundwork.clone(), parts: vec![part], disrupts: true, ..Turn::default() });
    graph.groundwork = BTreeSet::from([id]);
}

/// One host after another, those that are down first, since they add nothing to the quorum.
pub fn remove(scene: &Scene<'_>, graph: &mut Graph) {
    let mut departures: Vec<&Departure<'_>> = scene.departures.iter().collect();
    departures.sort_by_key(|departure| is_healthy(departure));
    let follows: BTreeSet<usize> = (0..graph.plan.turns.len()).collect();
    for departure in departures {
        let name = departure.name;
        if let Some(place) = scene.settled.and_then(|settled| settled.record.snapshot_on(name)) {
            graph.note(format!("the etcd snapshot {place} goes with its host; copy it first if you want it"));
        }
        let mut steps = Vec::new();
        if let Some(member) = member(scene, departure) {
            let need = etcd::remaining(scene).filter(|member| !member.learner).count() / 2 + 1;
            let others = scene.masters().map(|site| site.member.name.clone()).collect();
            steps.push(step(
                Phase::Etcd,
                Action::Guard(Guard::Masters { others, check: Check::Etcd, need }),
                &format!("{need} of them must be healthy"),
            ));
            steps.push(step(
                Phase::Etcd,
                ApiAction::RemoveMember { name: member.label(), id: member.id },
                "its master is leaving",
            ));
        }
        if scene.node(name).is_some() {
            steps.push(step(Phase::Node, ApiAction::DeleteNode(name.clone()), "it is leaving the cluster"));
        }
        // A host with nothing of kpush's on it has been wiped already, or reinstalled for another job.
        let installed = departure
            .site
            .as_ref()
            .filter(|site| !site.state.stamps.is_empty() || site.has(MEMBERSHIP_PATH) || site.has(KEYS_PATH));
        if let Some(site) = installed {
            steps.push(step(Phase::Host, HostAction::Halt, "its clients must not wait for a server that has no etcd"));
            let stamped = site
                .retiring
                .iter()
                .rev()
                .filter_map(|playbook| Some((playbook, site.state.stamps.get(&playbook.name)?)));
            steps.extend(stamped.flat_map(|(playbook, stamp)| Change::retire(scene, site, playbook, stamp).work));
            steps.push(step(
                Phase::Host,
                HostAction::Wipe { pods: scene.inventory.network.pods },
                "its data, its pods' network and kpush's own state",
            ));
        }
        if !steps.is_empty() {
            let turn = Turn {
                host: departure.site.is_some().then(|| name.clone()),
                needs: graph.groundwork.clone(),
                follows: follows.clone(),
                parts: vec![Part::plain(steps)],
                batch: None,
                disrupts: true,
            };
            graph.groundwork = BTreeSet::from([graph.plan.push(turn)]);
        }
    }
}
