//! Moves nodes between pools, one at a time. Their pods chose them by the old pool's labels and may use what its
//! playbooks provide, so a node is drained before it loses either, and takes pods again only with all of the new pool's.

use std::collections::BTreeSet;

use super::absence;
use super::duty::Duty;
use crate::components::versions::KUBERNETES;
use crate::error::Result;
use crate::names::HostName;
use crate::plan::diff::change::Change;
use crate::plan::diff::nodes;
use crate::plan::graph::Graph;
use crate::plan::{ApiAction, ClusterView, Part, Restarts, RunOptions, Step, TargetHost, Turn, hooks};
use crate::playbook::{Origin, Phase};
use crate::probe::cluster::Cordon;

const LABEL: &str = "pool";

/// The nodes that this run moves.
#[derive(Default)]
pub struct Moves<'a> {
    /// Those that a stopped run left drained. They go first, as other hosts may need the room that they take.
    pub begun: Vec<&'a TargetHost<'a>>,
    pub fresh: Vec<&'a TargetHost<'a>>,
    /// Those that have no pods to lose, and so are converged like any host.
    idle: Vec<&'a HostName>,
}

impl<'a> Moves<'a> {
    /// Sorts the hosts that change their pool. Where this run cannot drain one, the user's playbooks on it are taken
    /// out of `changes`.
    pub fn sort(
        cluster: &ClusterView<'a>,
        run: &RunOptions<'_>,
        graph: &mut Graph,
        changes: &mut [Vec<Change>],
    ) -> Self {
        let can_drain = run.restarts == Restarts::Allowed && run.restore.is_none() && cluster.observed.api.is_some();
        let mut moves = Self::default();
        for (target, changes) in cluster.targets.iter().zip(changes) {
            let (name, node) = (&target.member.name, cluster.node(&target.member.name));
            if !run.changing_pool.contains(name) {
                continue;
            }
            let is_due = can_drain && run.scope.only.is_empty() && run.scope.has_host(target.member.host, Some(name));
            if !target.is_node() || cluster.is_joining(name) || (node.is_none() && cluster.observed.api.is_some()) {
                moves.idle.extend(is_due.then_some(name));
                continue;
            }
            let has_begun = node.is_some_and(|node| node.cordon == Some(Cordon::Kpush));
            graph.changing_pool.insert(name.clone());
            graph.kept_out.extend((is_due || has_begun).then(|| name.clone()));
            if !is_due {
                changes.retain(|change| change.playbook.origin != Origin::User);
                graph.note(format!("{name} changes its pool, which needs a drain; a plain `kpush up` does that"));
            } else if has_begun && changes.iter().all(|change| !change.swaps.contains(KUBERNETES)) {
                moves.begun.push(target);
            } else {
                moves.fresh.push(target);
            }
        }
        moves
    }

    /// Whether the host's changes are planned by `add`, and not with those of the other hosts.
    pub fn has(&self, target: &TargetHost<'_>) -> bool {
        self.begun.iter().chain(&self.fresh).any(|own| own.member.id == target.member.id)
    }

    /// Records the moves that needed no drain, after all else.
    pub fn close(&self, cluster: &ClusterView<'_>, graph: &mut Graph) {
        let Some(record_writer) = &mut graph.record_writer else { return };
        for name in &self.idle {
            let everything = (0..graph.plan.turns.len()).collect();
            record_writer.changed_pool(cluster, &mut graph.plan, everything, name);
        }
    }
}

/// Adds the turns of one move. `converge` adds those of the host's playbooks, which run while it is drained.
pub fn add(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    graph: &mut Graph,
    target: &TargetHost<'_>,
    converge: impl FnOnce(&mut Graph) -> Result<()>,
) -> Result<()> {
    let name = &target.member.name;
    let mending = graph.mended(Duty::Node).chain(&graph.uncordoned).collect();
    let guard = absence::pool_guard(cluster, target.member, &mending, &format!("move {name} into it"));
    let guards = Vec::from_iter(graph.unless_blocked(guard).flatten());
    let mut leave = absence::leave(cluster, run.drain, name, guards, (LABEL, "it changes its pool"));
    hooks::add_to_leave(cluster, graph, target.member, &mut leave);
    leave.needs = &graph.rolled | &graph.prerequisites;
    leave.needs.extend(graph.staged.get(name).into_iter().flatten());
    // The evicted pods need somewhere to go, so the drain waits for all earlier turns, which may bring nodes up.
    leave.follows = (0..graph.plan.turns.len()).collect();
    let left = graph.plan.push(leave);

    graph.prerequisites.insert(left);
    converge(graph)?;
    graph.prerequisites.remove(&left);

    let mut steps = absence::gates(cluster, target, LABEL);
    let labels = ApiAction::Node { name: name.clone(), wanted: nodes::wanted(target) };
    steps.push(Step::new(LABEL, Phase::Node, labels, "it gets the labels and taints of its new pool"));
    if run.returning != Some(name) {
        steps.push(absence::uncordon(name, LABEL));
        hooks::add_to_return(cluster, target.member, &mut steps);
    }
    let (host, needs) = (Some(name.clone()), (left..graph.plan.turns.len()).collect());
    let back = graph.plan.push(Turn { host, needs, parts: vec![Part::plain(steps)], ..Turn::default() });
    graph.rolled = BTreeSet::from([back]);
    graph.uncordoned.insert(name.clone());
    if let Some(record_writer) = &mut graph.record_writer {
        record_writer.changed_pool(cluster, &mut graph.plan, BTreeSet::from([back]), name);
    }
    Ok(())
}
