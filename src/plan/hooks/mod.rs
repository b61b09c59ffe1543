//! Puts the operator's hooks into turns: `before_drain` between the cordon and the drain, and `after_ready` before the
//! uncordon. A Node is owed `after_ready` unless its mark says that it has passed. So a new Node is owed it with nothing
//! written, and no run that stops can forget one that it has taken out.

mod node;

pub use node::HookRun;
use node::NodeHooks;

use super::graph::Graph;
use super::rollout::duty::{self, Duty};
use super::rollout::{Work, turn};
use super::{
    Action, ApiAction, ClusterView, Guard, Intent, Part, Recovery, Removal, RunOptions, Step, TargetHost, Turn,
};
use crate::names::HostName;
use crate::probe::cluster::{Cordon, Readiness};
use crate::state::Member;

/// What stands in the place of a playbook's name in hooks' steps.
pub const LABEL: &str = "hooks";

/// Adds hooks to a rollout's turn, whose parts are the drain, the work and the uncordon. They go with the need for a
/// drain, and so also run for a node that is not Ready, and with `--no-drain`.
pub fn add_to_rolled(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    graph: &mut Graph,
    Work { target, changes }: &Work<'_>,
    turn: &mut Turn,
) {
    let (hooks, name) = (NodeHooks::of(cluster, target.member), &target.member.name);
    let of_node = target.is_node() && changes.iter().any(|change| change.duties.contains(&Duty::Node));
    let [before, work, after] = &mut turn.parts[..] else { return };
    if hooks.is_empty() || !of_node || graph.kept_out.contains(name) || is_restoring(cluster) {
        return;
    }
    if turn::needs_drain(changes) && can_mark(cluster, graph, name) {
        let is_whole = !changes.iter().any(|change| change.resumes);
        take_out(cluster, &hooks, before, is_whole);
        graph.owed_hooks.insert(name.clone(), true);
    }
    // Where no node is Ready and pods bring the network, this one may be Ready only after a later turn.
    let gets_ready = cluster.node_at(target).wanted == Readiness::Ready || cluster.has_ready_node();
    if gets_ready && cluster.node(name).is_some() && may_serve(cluster, name) && is_owed(cluster, run, graph, &hooks) {
        if let Recovery::Undo(steps) = &mut work.on_failure {
            put_back(steps, hooks.back());
        }
        put_back(&mut after.steps, hooks.back());
        graph.owed_hooks.insert(name.clone(), false);
    }
}

/// Adds `before_drain` to the first part of a host's turn in `kpush reboot`. `is_whole` says that no earlier run has
/// begun with the host.
pub fn before_reboot(
    cluster: &ClusterView<'_>,
    graph: &mut Graph,
    member: &Member<'_>,
    part: &mut Part,
    is_whole: bool,
) {
    let hooks = NodeHooks::of(cluster, member);
    if !hooks.is_empty() && can_mark(cluster, graph, &member.name) {
        take_out(cluster, &hooks, part, is_whole);
    }
}

/// Adds `after_ready` to the last part of that turn.
pub fn after_reboot(cluster: &ClusterView<'_>, member: &Member<'_>, part: &mut Part) {
    if may_serve(cluster, &member.name) && cluster.pods_can_run() {
        put_back(&mut part.steps, NodeHooks::of(cluster, member).back());
    }
}

/// Adds `before_drain` to the turn that takes a node out for maintenance or for a move to another pool.
pub fn add_to_leave(cluster: &ClusterView<'_>, graph: &mut Graph, member: &Member<'_>, turn: &mut Turn) {
    let hooks = NodeHooks::of(cluster, member);
    note_skipped(graph, &hooks);
    let is_cordoned = cluster.node(&member.name).is_some_and(|node| node.cordon == Some(Cordon::Kpush));
    take_out(cluster, &hooks, &mut turn.parts[0], !is_cordoned && !hooks.was_taken_out());
}

/// Adds `after_ready` to the steps that end such an absence.
pub fn add_to_return(cluster: &ClusterView<'_>, member: &Member<'_>, steps: &mut Vec<Step>) {
    let hooks = NodeHooks::listed(cluster, member);
    if hooks.is_empty() {
        // The mark must not go on naming the old pool, whose hooks the next move would then run.
        put_back(steps, Vec::from_iter((!NodeHooks::of(cluster, member).is_empty()).then(|| hooks.marking())));
    } else if cluster.pods_can_run() && !cluster.is_joining(&member.name) {
        put_back(steps, hooks.back());
    }
}

/// Adds `before_drain` to the part that drains the leaving nodes, also for those that it cannot drain.
pub fn add_to_removal(cluster: &ClusterView<'_>, graph: &mut Graph, removals: &[Removal<'_>], part: &mut Part) {
    let fresh = removals.iter().filter(|removal| !removal.begun);
    for hooks in fresh.filter_map(|removal| NodeHooks::leaving(cluster, removal)) {
        note_skipped(graph, &hooks);
        take_out(cluster, &hooks, part, !hooks.was_taken_out());
    }
}

/// Adds `after_ready`, if it is owed, to the steps that bring a node back before a rollout takes another one out.
pub fn add_if_left_out(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    graph: &Graph,
    target: &TargetHost<'_>,
    steps: &mut Vec<Step>,
) {
    let hooks = NodeHooks::of(cluster, target.member);
    if is_owed(cluster, run, graph, &hooks) && is_in_scope(target) && may_serve(cluster, hooks.name) {
        put_back(steps, hooks.back());
    }
}

/// Adds `after_ready`, if it is still owed, to the run's last steps on a Node. Returns whether it added any.
pub fn add_at_the_end(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    graph: &mut Graph,
    target: &TargetHost<'_>,
    steps: &mut Vec<Step>,
) -> bool {
    let (hooks, name) = (NodeHooks::of(cluster, target.member), &target.member.name);
    if hooks.is_empty() || !is_in_scope(target) || is_kept_away(cluster, name) {
        return false;
    }
    if is_restoring(cluster) {
        // The backup's marks say nothing of where the nodes are today.
        steps.push(hooks.owing());
        graph.note("a restore runs no hooks; the next `kpush up` runs after_ready for every node".to_owned());
        return true;
    }
    // With no API to ask, only a host that is new, or whose cluster is, is known to have no mark.
    let is_known = cluster.observed.api.is_some() || !target.is_node() || !cluster.has_past();
    // A host that is installed anew may find its old Node, with a mark.
    if !is_known || (target.is_node() && !is_owed(cluster, run, graph, &hooks)) {
        return false;
    }
    let is_ready = cluster.node(name).is_some_and(|node| node.ready);
    let gets_ready = !steps.is_empty() || graph.is_mended(Duty::Node, name) || !cluster.has_past();
    if !(is_ready || (gets_ready && cluster.pods_can_run())) {
        graph.note(format!("{name} is not Ready, so its after_ready hooks are left for a later `kpush up`"));
        return false;
    }
    put_back(steps, hooks.back());
    true
}

/// Whether the node is owed `after_ready` once the turns so far have run. A renewal of certificates must not be held up
/// by what an earlier run left.
fn is_owed(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &Graph, hooks: &NodeHooks<'_>) -> bool {
    let found = || hooks.lacks_mark() && run.intent != Intent::Renew && !is_restoring(cluster);
    !graph.kept_out.contains(hooks.name) && graph.owed_hooks.get(hooks.name).copied().unwrap_or_else(found)
}

/// A restore runs no hooks: it may be a rehearsal, whose hosts must not get into production's balancer.
fn is_restoring(cluster: &ClusterView<'_>) -> bool {
    cluster.decided.is_some_and(|decided| decided.record.restoring.is_some())
}

fn is_in_scope(target: &TargetHost<'_>) -> bool {
    target.desired.iter().any(|desired| duty::of(&desired.playbook, target).contains(&Duty::Node))
}

fn is_kept_away(cluster: &ClusterView<'_>, name: &HostName) -> bool {
    cluster.decided.is_some_and(|it| it.record.leaving.contains(name) || it.record.maintenance.contains(name))
}

fn may_serve(cluster: &ClusterView<'_>, name: &HostName) -> bool {
    !is_kept_away(cluster, name) && !cluster.is_joining(name)
}

/// Whether the API is there to note that `after_ready` is owed. Without it, the node is not taken out at all.
fn can_mark(cluster: &ClusterView<'_>, graph: &mut Graph, name: &HostName) -> bool {
    if cluster.observed.api.is_none() {
        graph.note(format!("no API server answers, so the before_drain hooks of {name} do not run"));
    }
    cluster.observed.api.is_some()
}

fn note_skipped(graph: &mut Graph, hooks: &NodeHooks<'_>) {
    if hooks.skips_any() {
        graph.note(format!("{} does not answer, so only its local before_drain hooks run", hooks.name));
    }
}

/// Puts `before_drain` ahead of the part's first drain, or else at its end. If the part fails, a node that `is_whole`
/// and was serving gets `after_ready` at once. Any other is left for a later run.
fn take_out(cluster: &ClusterView<'_>, hooks: &NodeHooks<'_>, part: &mut Part, is_whole: bool) {
    let mut out = hooks.out();
    if out.is_empty() {
        return;
    }
    let drain = part.steps.iter().position(|step| matches!(step.action, Action::Api(ApiAction::Drain { .. })));
    if drain.is_none() {
        // A hook may take as long as a drain, so the masters' guards are repeated as they are after one.
        out.extend(part.steps.iter().filter(|it| matches!(it.action, Action::Guard(Guard::Masters { .. }))).cloned());
    }
    let place = drain.unwrap_or(part.steps.len());
    part.steps.splice(place..place, out);

    let is_ready = hooks.answers && cluster.node(hooks.name).is_some_and(|node| node.ready);
    if is_whole && is_ready && may_serve(cluster, hooks.name) {
        let mut undo = if let Recovery::Undo(steps) = &part.on_failure { steps.clone() } else { Vec::new() };
        put_back(&mut undo, hooks.back());
        part.on_failure = Recovery::Undo(undo);
    }
}

/// Puts `back` ahead of the first uncordon, or else at the end. A node whose hook fails so stays cordoned, and goes on
/// counting against its pool's budget.
fn put_back(steps: &mut Vec<Step>, back: Vec<Step>) {
    let uncordon = steps.iter().position(|step| matches!(step.action, Action::Api(ApiAction::Uncordon(_))));
    let place = uncordon.unwrap_or(steps.len());
    steps.splice(place..place, back);
}
