//! The pods that give each node its network, and the gate that waits for them. After a reboot a Node is Ready as soon
//! as its kubelet finds the old CNI file, and the API still shows the pods' old state, so the host itself is asked.

use std::time::Duration;

use super::{Action, ClusterView, Gate, Step};
use crate::components::network::{self, NetworkPod, POLICY_POD};
use crate::playbook::Phase;
use crate::probe::health::Check;

/// How long the pods may take by default, which allows for a pull of their images.
const TIMEOUT: Duration = Duration::from_mins(5);

/// The network's pods that every node runs. Those that the API is known to lack are left out, as nothing starts them.
pub fn of(cluster: &ClusterView<'_>) -> Vec<NetworkPod> {
    let of_engine = network::of(cluster.inventory.network.engine).pod(&cluster.release);
    let has_policy = cluster.decided.is_some_and(|decided| decided.record.images.policy.is_some());
    let exists = |pod: &NetworkPod| {
        let api = cluster.observed.api.as_ref();
        api.is_none_or(|api| api.objects.keys().any(|object| object.runs_pods() && object.name == pod.daemon_set))
    };
    of_engine.into_iter().chain(has_policy.then_some(POLICY_POD)).filter(exists).collect()
}

/// The step that waits until the network's pods work on the turn's host, or None if the network has no pods.
pub fn gate(cluster: &ClusterView<'_>) -> Option<Step> {
    let checks = of(cluster).into_iter().map(|pod| Check::NetworkPod { name: pod.daemon_set, test: pod.test });
    let timeout = cluster.inventory.rollout.gate_timeout.unwrap_or_default().max(TIMEOUT);
    let gate =
        Some(Gate { checks: checks.collect(), timeout, ..Gate::default() }).filter(|gate| !gate.checks.is_empty())?;
    Some(Step::new("network", Phase::Network, Action::Gate(gate), "a Node can be Ready without its network"))
}
