//! A new `NoExecute` taint evicts pods, so it reaches serving nodes as a rollout does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::batches;
use super::batches::Candidate;
use super::duty::Duty;
use crate::error::Result;
use crate::inventory::Taint;
use crate::names::HostName;
use crate::plan::diff::change::stepper;
use crate::plan::diff::{nodes, units};
use crate::plan::graph::Graph;
use crate::plan::{
    Action, ApiAction, Gate, Intent, Log, Part, Recovery, Restarts, Scene, Step, TargetHost, Turn, rollout,
};
use crate::playbook::{Ensure, Playbook};
use crate::probe::cluster::Node;

struct Job<'a> {
    target: &'a TargetHost<'a>,
    kubelet: &'a Playbook,
    /// The new taints, as the inventory spells them.
    taints: String,
}

/// The inventory's taints that would evict pods from this node. Where the API could not be read, all of them may.
pub fn evicting<'a>(scene: &Scene<'_>, target: &TargetHost<'a>) -> Vec<&'a Taint> {
    let node = scene.node(&target.member.name);
    // A Node that is yet to register has no pods, and registers with its taints.
    let may_have_pods = node.is_some() || (scene.cluster.api.is_none() && target.is_node());
    target.member.host.taints.iter().filter(|taint| may_have_pods && evicts(taint, node)).collect()
}

/// Whether giving a node this taint evicts pods.
pub fn evicts(taint: &Taint, node: Option<&Node>) -> bool {
    taint.effect == "NoExecute" && node.is_none_or(|node| !node.taints.iter().any(|live| nodes::is_taint(live, taint)))
}

fn job<'a>(scene: &Scene<'_>, target: &'a TargetHost<'a>) -> Option<Job<'a>> {
    let kubelet = target.desired.iter().map(|desired| &desired.playbook).find(|own| own.ensures(Ensure::Node))?;
    let spell = |taint: &Taint| match taint.value.as_str() {
        "" => format!("{}:NoExecute", taint.key),
        value => format!("{}={value}:NoExecute", taint.key),
    };
    let taints = Vec::from_iter(evicting(scene, target).into_iter().map(spell)).join(", ");
    (!taints.is_empty()).then_some(Job { target, kubelet, taints })
}

pub fn add(scene: &Scene<'_>, graph: &mut Graph) -> Result<()> {
    let jobs: Vec<Job<'_>> = scene.targets.iter().filter_map(|target| job(scene, target)).collect();
    if scene.restarts == Restarts::Deferred || scene.intent == Intent::Renew {
        for Job { target, taints, .. } in &jobs {
            let name = &target.member.name;
            graph.note(format!("{taints} would evict pods from {name}; `kpush up` or --converge-all applies it"));
        }
        return Ok(());
    }
    if jobs.is_empty() {
        return Ok(());
    }
    if scene.cluster.api.is_none() {
        let why =
            "the API could not be read, so nodes with a NoExecute taint keep the labels and taints that they have";
        graph.note(format!("{why}; the next `kpush up` compares them"));
        return Ok(());
    }
    let mended: BTreeSet<HostName> = graph.mended(Duty::Node).chain(&graph.uncordoned).cloned().collect();
    let (mending, mut room) = (mended.iter().collect(), BTreeMap::new());
    for pool in BTreeSet::from_iter(jobs.iter().filter_map(|job| job.target.member.host.rolls_with())) {
        let is_out = |name: &HostName| scene.is_out(name);
        room.insert(pool.clone(), rollout::room_in(scene, pool, &mending, is_out, "add a taint that evicts pods")?);
    }
    let candidate =
        |job: &Job<'_>| Candidate { pool: job.target.member.host.rolls_with().cloned(), broken: false, last: false };
    // Evicted pods need somewhere to go, so all that brings nodes up comes first.
    let earlier: BTreeSet<usize> = (0..graph.plan.turns.len()).collect();
    let (mut barrier, mut pools) = (&graph.rolled | &graph.prerequisites, rollout::Pools::default());
    for (number, lanes) in batches::stages(&Vec::from_iter(jobs.iter().map(candidate)), &room).into_iter().enumerate() {
        let mut ends = BTreeSet::new();
        for lane in lanes {
            let mut previous = barrier.clone();
            for (count, batch) in lane.iter().enumerate() {
                let peers = Arc::new(batch.iter().map(|index| jobs[*index].target.member.name.clone()).collect());
                let needs = std::mem::take(&mut previous);
                for job in batch.iter().map(|index| &jobs[*index]) {
                    let pool = job.target.member.host.rolls_with();
                    let guard = pool.map(|pool| pools.guard(scene, pool, &peers));
                    let guard = guard.map(|(guard, reason)| stepper(job.kubelet)((Action::Guard(guard), reason)));
                    previous.insert(graph.plan.push(Turn {
                        host: Some(job.target.member.name.clone()),
                        needs: needs.clone(),
                        follows: if number == 0 { earlier.clone() } else { BTreeSet::new() },
                        parts: vec![Part::plain(Vec::from_iter(guard)), taint(scene, job)],
                        batch: Some(batches::label(number, pool, count, lane.len())),
                        disrupts: true,
                    }));
                }
            }
            ends.extend(previous);
        }
        barrier = ends;
    }
    graph.rolled = barrier;
    Ok(())
}

fn taint(scene: &Scene<'_>, Job { target, kubelet, taints }: &Job<'_>) -> Part {
    let (name, timeout) = (&target.member.name, units::timeout(scene, kubelet));
    let step = |action: Action, reason: &str| -> Step { stepper(kubelet)((action, reason.to_owned())) };
    let patch = |wanted| Action::Api(ApiAction::Node { name: name.clone(), wanted });
    let gate =
        Gate { node: Some(scene.node_at(target)), hold: scene.inventory.rollout.hold, timeout, ..Gate::default() };
    let mut steps = vec![
        step(patch(nodes::wanted(target)), &format!("{taints} evicts every pod that does not tolerate it")),
        step(Action::Gate(gate), "the evicted pods get time to start elsewhere"),
    ];
    let has_dns = scene.library.get("coredns").is_some_and(|dns| dns.on.matches(scene.inventory, target.member.host));
    let live = scene.cluster.api.iter().flat_map(|api| &api.objects);
    let dns = live.filter(|(name, object)| has_dns && object.playbook == "coredns" && name.runs_pods() && !object.down);
    let objects: Vec<_> = dns.map(|(name, _)| name.clone()).collect();
    if !objects.is_empty() {
        steps.push(step(
            Action::Await { objects, timeout, log: Log::Shown },
            "the cluster's DNS must have somewhere to run",
        ));
    }
    let undo = scene.node(name).map(|node| Recovery::Undo(vec![step(patch(node.owned.clone()), "undo")]));
    Part { steps, on_failure: undo.unwrap_or_default() }
}
