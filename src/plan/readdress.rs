//! Finishes the move of a host to a new node address. Its files and certificates follow the record as in any run, but
//! etcd's member list and the network's pods keep the old address until they are told.

use std::collections::BTreeSet;

use super::graph::Graph;
use super::{ApiAction, ClusterView, Part, Restarts, RunOptions, Step, TargetHost, Turn, network_pods};
use crate::components::etcd::peer_url;
use crate::inventory::Role;
use crate::playbook::Phase;

/// Adds the last turn of each host that has moved, and the revision of the record that ends its move. The record keeps
/// the move open until then, so a run that stops, or that leaves out part of the work, is finished by the next.
pub fn add(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &mut Graph) {
    let Some(decided) = cluster.decided else { return };
    for target in cluster.targets.iter().filter(|target| decided.record.readdressed.contains(&target.member.name)) {
        let name = &target.member.name;
        if !run.scope.is_whole() || run.restarts == Restarts::Deferred {
            graph.note(format!("{name} has a new node address; a plain `kpush up` finishes its move"));
            continue;
        }
        if target.member.host.role == Role::Master {
            graph.note(format!("{name} has a new node address; replace each kubeconfig that names the old one"));
        }
        let own = graph.plan.turns.iter().enumerate().filter(|(_, turn)| turn.host.as_ref() == Some(name));
        let mut needs: BTreeSet<usize> = own.map(|(id, _)| id).chain(graph.network.iter().copied()).collect();
        let steps = steps(cluster, target);
        if !steps.is_empty() {
            let disrupts = !network_pods::of(cluster).is_empty();
            let turn =
                Turn { host: Some(name.clone()), needs, parts: vec![Part::plain(steps)], disrupts, ..Turn::default() };
            needs = BTreeSet::from([graph.plan.push(turn)]);
        }
        if let Some(record_writer) = &mut graph.record_writer {
            record_writer.readdressed(cluster, &mut graph.plan, needs, name);
        }
    }
}

fn steps(cluster: &ClusterView<'_>, target: &TargetHost<'_>) -> Vec<Step> {
    let (name, mut steps) = (&target.member.name, Vec::new());
    if target.member.host.role == Role::Master {
        let action = ApiAction::ReaddressMember { name: name.clone(), peer_url: peer_url(target.member.node_ip()) };
        steps.push(Step::new("etcd", Phase::Etcd, action, "a master that joins would look for it at the old address"));
    }
    for pod in network_pods::of(cluster) {
        let action = ApiAction::RestartPod { node: name.clone(), daemon_set: pod.daemon_set };
        steps.push(Step::new("network", Phase::Network, action, "it reads the node's address only when it starts"));
    }
    steps.extend(network_pods::gate(cluster));
    steps
}
