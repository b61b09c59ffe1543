//! Waits for the cluster's DNS after a step has evicted its pods and they may have had nowhere to go.

use std::time::Duration;

use super::diff::dns::PLAYBOOK;
use super::{Action, ApiAction, ClusterView, Log, Part, Plan, Step, TargetHost, Turn};
use crate::playbook::Phase;
use crate::probe::cluster::Cordon;

const TIMEOUT: Duration = Duration::from_mins(5);

/// The wait for CoreDNS, or None if the cluster has none. One that was down already is not waited for, unless that is
/// because an earlier run left the only node cordoned.
pub fn action(cluster: &ClusterView<'_>, target: &TargetHost<'_>, timeout: Duration) -> Option<Action> {
    cluster.library.get(PLAYBOOK).filter(|dns| dns.on.matches(cluster.inventory, target.member.host))?;
    let api = cluster.observed.api.as_ref()?;
    let has_no_node = api.nodes.values().all(|node| node.cordon == Some(Cordon::Kpush));
    let live = api.objects.iter().filter(|(name, object)| object.playbook == PLAYBOOK && name.runs_pods());
    let objects = Vec::from_iter(live.filter(|(_, object)| has_no_node || !object.down).map(|(name, _)| name.clone()));
    (!objects.is_empty()).then_some(Action::Await { objects, timeout, log: Log::Shown })
}

/// Ends the plan with that wait if it uncordons the cluster's only node, since DNS can start only then.
pub fn after_uncordon(cluster: &ClusterView<'_>, plan: &mut Plan) {
    let ([_], [target]) = (cluster.members, cluster.targets) else { return };
    let uncordons = |step: &Step| matches!(step.action, Action::Api(ApiAction::Uncordon(_)));
    let stays_out = cluster.node(&target.member.name).is_none_or(|node| node.cordon == Some(Cordon::Operator));
    if stays_out || !plan.turns.iter().flat_map(Turn::steps).any(uncordons) {
        return;
    }
    let timeout = cluster.inventory.rollout.gate_timeout.unwrap_or_default().max(TIMEOUT);
    let Some(wait) = action(cluster, target, timeout) else { return };
    let step = Step::new(PLAYBOOK, Phase::Node, wait, "its pods had no other node to run on");
    let needs = (0..plan.turns.len()).collect();
    plan.push(Turn { needs, parts: vec![Part::plain(vec![step])], ..Turn::default() });
}
