//! Plans new `NoExecute` taints. Such a taint evicts pods, so it reaches nodes in batches within their pool's budget.

use std::collections::{BTreeMap, BTreeSet};

use super::batches::{self, Candidate};
use super::duty::Duty;
use crate::error::Result;
use crate::inventory::Taint;
use crate::names::HostName;
use crate::plan::diff::change::stepper;
use crate::plan::diff::{nodes, units};
use crate::plan::graph::Graph;
use crate::plan::{
    Action, ApiAction, ClusterView, Gate, Intent, Part, Recovery, Restarts, RunOptions, Step, TargetHost, Turn,
    dns_wait, rollout,
};
use crate::playbook::{Ensure, Playbook};
use crate::probe::cluster::Node;

/// A node that is to get taints that evict pods.
struct Job<'a> {
    target: &'a TargetHost<'a>,
    kubelet: &'a Playbook,
    /// The new taints, as the inventory spells them.
    taints: String,
}

/// The inventory's taints that would evict pods from this node. Where the API could not be read, all of them may.
pub fn evicting<'a>(cluster: &ClusterView<'_>, target: &TargetHost<'a>) -> Vec<&'a Taint> {
    let node = cluster.node(&target.member.name);
    // A Node that is yet to register has no pods, and registers with its taints.
    let may_have_pods = node.is_some() || (cluster.observed.api.is_none() && target.is_node());
    target.member.host.taints.iter().filter(|taint| may_have_pods && evicts(taint, node)).collect()
}

/// Whether giving a node this taint evicts pods.
pub fn evicts(taint: &Taint, node: Option<&Node>) -> bool {
    taint.effect == "NoExecute" && node.is_none_or(|node| !node.taints.iter().any(|live| nodes::is_taint(live, taint)))
}

fn job<'a>(cluster: &ClusterView<'_>, target: &'a TargetHost<'a>) -> Option<Job<'a>> {
    let kubelet = target.desired.iter().map(|desired| &desired.playbook).find(|own| own.ensures(Ensure::Node))?;
    let spell = |taint: &Taint| match taint.value.as_str() {
        "" => format!("{}:NoExecute", taint.key),
        value => format!("{}={value}:NoExecute", taint.key),
    };
    let taints = Vec::from_iter(evicting(cluster, target).into_iter().map(spell)).join(", ");
    (!taints.is_empty()).then_some(Job { target, kubelet, taints })
}

/// Adds a rollout of the new `NoExecute` taints, or only notes them if this run may not evict pods.
pub fn add(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &mut Graph) -> Result<()> {
    let staying = cluster.targets.iter().filter(|target| !graph.changing_pool.contains(&target.member.name));
    let jobs: Vec<Job<'_>> = staying.filter_map(|target| job(cluster, target)).collect();
    if run.restarts == Restarts::Deferred || run.intent == Intent::Renew {
        for Job { target, taints, .. } in &jobs {
            let name = &target.member.name;
            graph.note(format!("{taints} would evict pods from {name}; `kpush up` or --converge-all applies it"));
        }
        return Ok(());
    }
    if jobs.is_empty() {
        return Ok(());
    }
    if cluster.observed.api.is_none() {
        let why =
            "the API could not be read, so nodes with a NoExecute taint keep the labels and taints that they have";
        graph.note(format!("{why}; the next `kpush up` compares them"));
        return Ok(());
    }
    let mended: BTreeSet<HostName> = graph.mended(Duty::Node).chain(&graph.uncordoned).cloned().collect();
    let (mending, mut room) = (mended.iter().collect(), BTreeMap::new());
    for pool in BTreeSet::from_iter(jobs.iter().filter_map(|job| job.target.member.host.rolls_with())) {
        let is_out = |name: &HostName| cluster.is_out(name);
        let left = rollout::room_in(cluster, pool, &mending, is_out, "add a taint that evicts pods");
        room.extend(graph.unless_blocked(left).map(|left| (pool.clone(), left)));
    }
    let candidate = |job: &Job<'_>| Candidate {
        out: false,
        name: job.target.member.name.clone(),
        pool: job.target.member.host.rolls_with().cloned(),
        broken: false,
        last: false,
    };
    // Evicted pods need somewhere to go, so the canary waits for all earlier turns, which may bring nodes up.
    let earlier: BTreeSet<usize> = (0..graph.plan.turns.len()).collect();
    let (first, mut pools) = (&graph.rolled | &graph.prerequisites, rollout::Pools::default());
    graph.rolled =
        batches::schedule(graph, &Vec::from_iter(jobs.iter().map(candidate)), &room, first, |graph, slot| {
            let job = &jobs[slot.candidate];
            let guard = job.target.member.host.rolls_with().map(|pool| pools.guard(cluster, pool, slot.batch));
            let guard = guard.map(|(guard, reason)| stepper(job.kubelet)((Action::Guard(guard), reason)));
            Ok(BTreeSet::from([graph.plan.push(Turn {
                host: Some(job.target.member.name.clone()),
                needs: slot.needs,
                follows: if slot.is_canary { earlier.clone() } else { BTreeSet::new() },
                parts: vec![Part::plain(Vec::from_iter(guard)), taint(cluster, job)],
                batch: Some(slot.label),
                disrupts: true,
            })]))
        })?;
    Ok(())
}

/// The steps that taint the node and wait for it and for the cluster's DNS. A failure puts the old taints back.
fn taint(cluster: &ClusterView<'_>, Job { target, kubelet, taints }: &Job<'_>) -> Part {
    let (name, timeout) = (&target.member.name, units::timeout(cluster.inventory, kubelet));
    let step = |action: Action, reason: &str| -> Step { stepper(kubelet)((action, reason.to_owned())) };
    let patch = |wanted| Action::Api(ApiAction::Node { name: name.clone(), wanted });
    let gate =
        Gate { node: Some(cluster.node_at(target)), hold: cluster.inventory.rollout.hold, timeout, ..Gate::default() };
    let mut steps = vec![
        step(patch(nodes::wanted(target)), &format!("{taints} evicts every pod that does not tolerate it")),
        step(Action::Gate(gate), "the evicted pods get time to start elsewhere"),
    ];
    let dns = dns_wait::action(cluster, target, timeout, dns_wait::IfDown::Ignore);
    steps.extend(dns.map(|wait| step(wait, "the cluster's DNS must have somewhere to run")));
    let undo = cluster.node(name).map(|node| Recovery::Undo(vec![step(patch(node.owned.clone()), "undo")]));
    Part { steps, on_failure: undo.unwrap_or_default() }
}
