//! Waits for the cluster's DNS after a step has evicted its pods and they may have had nowhere to go.

use std::time::Duration;

use super::{Action, ApiAction, ClusterView, Log, Part, Plan, Step, TargetHost, Turn};
use crate::playbook::Phase;
use crate::probe::cluster::Cordon;

const PLAYBOOK: &str = "coredns";
const TIMEOUT: Duration = Duration::from_mins(5);

/// What to do about a CoreDNS that is down before the run begins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfDown {
    /// It is no fault of kpush's, and must not fail the run.
    Ignore,
    /// An earlier run evicted it.
    Wait,
}

/// The wait for CoreDNS, or None if the cluster has none. It is always due if kpush has left every node cordoned.
pub fn action(cluster: &ClusterView<'_>, target: &TargetHost<'_>, timeout: Duration, down: IfDown) -> Option<Action> {
    cluster.library.get(PLAYBOOK).filter(|dns| dns.on.matches(cluster.inventory, target.member.host))?;
    let api = cluster.observed.api.as_ref()?;
    let evicted = down == IfDown::Wait || api.nodes.values().all(|node| node.cordon == Some(Cordon::Kpush));
    let live = api.objects.iter().filter(|(name, object)| object.playbook == PLAYBOOK && name.runs_pods());
    let objects = Vec::from_iter(live.filter(|(_, object)| evicted || !object.down).map(|(name, _)| name.clone()));
    (!objects.is_empty()).then_some(Action::Await { objects, timeout, log: Log::Shown })
}

/// That wait as the step after an uncordon, if the cluster has only one node, and the operator has not cordoned it.
pub fn on_only_node(cluster: &ClusterView<'_>, down: IfDown) -> Option<Step> {
    let ([_], [target]) = (cluster.members, cluster.targets) else { return None };
    cluster.node(&target.member.name).filter(|node| node.cordon != Some(Cordon::Operator))?;
    let timeout = cluster.inventory.rollout.gate_timeout.unwrap_or_default().max(TIMEOUT);
    let wait = action(cluster, target, timeout, down)?;
    Some(Step::new(PLAYBOOK, Phase::Node, wait, "its pods had no other node to run on"))
}

/// Ends the plan with that wait if it uncordons the only node. A step in between may be what mends DNS.
pub fn after_uncordon(cluster: &ClusterView<'_>, plan: &mut Plan) {
    let uncordons = |step: &Step| matches!(step.action, Action::Api(ApiAction::Uncordon(_)));
    if let Some(step) = on_only_node(cluster, IfDown::Ignore).filter(|_| plan.steps().any(uncordons)) {
        let needs = (0..plan.turns.len()).collect();
        plan.push(Turn { needs, parts: vec![Part::plain(vec![step])], ..Turn::default() });
    }
}

/// The warning for a plan that drains the cluster's only node.
pub fn warning(cluster: &ClusterView<'_>, plan: &Plan) -> Option<String> {
    let [only] = cluster.members else { return None };
    let (name, node) = (&only.name, cluster.node(&only.name)?);
    plan.steps().find(|step| matches!(&step.action, Action::Api(ApiAction::Drain { node, .. }) if node == name))?;
    let until = match node.cordon {
        Some(Cordon::Operator) => format!("you run `kubectl uncordon {name}`, as kpush did not cordon it"),
        _ => "it is uncordoned".to_owned(),
    };
    Some(format!("{name} is the only node, so its pods and the cluster's DNS are down from its drain until {until}"))
}
