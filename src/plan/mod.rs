//! From what hosts have and what they should have, makes the plan: a graph of turns, each a list
//! of steps with their reasons. Every decision of a run is taken here; the executor invents none.

mod barriers;
pub mod diff;
mod dns_wait;
pub mod etcd;
pub mod graph;
pub mod hooks;
pub mod inputs;
pub mod model;
pub mod network_check;
pub mod network_pods;
pub mod operations;
pub mod pods;
pub mod preflight;
pub mod readdress;
pub mod record;
pub mod rollout;
pub mod safety;
pub mod sharing;
pub mod vip;

use std::collections::{BTreeMap, BTreeSet};

use barriers::Followed;
use diff::change::{Change, Impact};
pub use diff::dns::{DnsGate, Resolver, is_rescaled};
pub use diff::manifests::{Applying, Manifests, WithoutFlag};
pub use diff::nodes::node_patch;
pub use diff::overwrite::{SecretLoss, deletes_claims, differs};
pub use diff::prune::Dependents;
pub use diff::releases::{HelmAction, Install, Survey, Surveys};
use diff::{files, manifests, nodes, store, verify};
use graph::Graph;
pub use hooks::HookRun;
use inputs::Stage;
pub use inputs::{ClusterView, Drain, Edit, Eviction, Intent, Removal, Restarts, RunOptions, TargetHost};
#[cfg(test)]
pub use model::effect::Effect;
pub use model::effect::{AllowedLosses, Flag, Loss};
pub use model::scope::Scope;
pub use model::step::*;
pub use model::view::{PlanView, StepView};
pub use network_check::{Depth, Names, NetworkCheck, Policies, Prober};
pub use operations::defrag::SpaceAction;
pub use operations::machines::MachineAction;
pub use operations::restore::{DataAction, RestoreSource, SnapshotReader, Source};
use operations::{adoption, backups, credentials, maintenance, removal, restore};
use record::RecordWriter;
use rollout::pool_change::{self, Moves};
use rollout::{Work, taints};
pub use sharing::Sharing;

use crate::error::{Error, Result};
use crate::inventory::Role;
use crate::playbook::{Ensure, NODE_ROLLOUT, Origin, Phase, Service};
use crate::probe::drop_ins::DropIn;
use crate::probe::health::Check;

/// Plans a run that converges the cluster, with any restore or removals. What makes it unsafe now is in its `blockers`.
pub fn plan(cluster: &ClusterView<'_>, run: &RunOptions<'_>, manifests: &Manifests<'_>) -> Result<Plan> {
    let mut graph = Graph::default();
    removal::check(cluster, run.removals)?;
    let mut changes = compare(cluster, run)?;
    if run.restarts == Restarts::Deferred {
        defer(cluster, run, &mut graph, &mut changes);
    }
    vip::hold_back(cluster, &mut graph, &mut changes);
    let held = cluster.members.iter().filter(|member| cluster.inventory.held(member.host).is_some());
    graph.held.extend(held.map(|member| member.name.clone()));
    graph.kept_out.extend(cluster.decided.iter().flat_map(|decided| decided.record.maintenance.clone()));
    let moves = Moves::sort(cluster, run, &mut graph, &mut changes);
    graph.unless_blocked(safety::cluster(cluster, run.edit, &changes));
    for (target, changes) in cluster.masters().zip(&mut changes) {
        graph.unless_blocked(pods::check(cluster, target, changes));
        pods::pull_while_staging(cluster, target, changes);
    }

    verify::relabelled(cluster, &mut graph)?;
    if run.edit == Some(&Edit::HostsAdded) {
        let checked = graph.prerequisites.clone();
        graph.prerequisites.insert(record::save(&mut graph.plan, checked, "the new hosts have been checked"));
    }
    restore::unpack(cluster, run, &mut graph, &changes);
    run.takeover.iter().for_each(|takeover| adoption::save_files(cluster, takeover, &mut graph));
    if let Some(decided) = cluster.decided {
        let record_writer = RecordWriter::open(cluster, run, decided, &mut graph.plan, &graph.prerequisites)?;
        graph.prerequisites.extend(&record_writer.latest);
        graph.record_writer = Some(record_writer);
    }
    for (target, changes) in cluster.targets.iter().zip(&changes) {
        graph.stage(cluster, target, changes);
        store::tidy(cluster, &mut graph, target, changes);
    }

    if let Some(takeover) = run.takeover {
        adoption::take_hosts(cluster, run, takeover, &mut graph, &mut changes)?;
    }
    if !run.removals.is_empty() {
        backups::hand_over(cluster, run.removals, &mut graph);
        removal::drain(cluster, run, &mut graph);
        graph.revise(|record, plan, needs| record.begin_removal(cluster, run.removals, plan, needs));
        // A leaving master is taken out of every balancer before it leaves etcd, so that no client is sent to it.
        add_rollouts(cluster, run, &mut graph, &mut changes, |_, change| {
            change.playbook.gate.check == Some(Service::Balancer) && !change.retires
        })?;
        removal::remove(cluster, run.removals, &mut graph);
        graph.revise(|record, plan, needs| record.end_removal(cluster, plan, needs));
    }
    let peers_known = tell_peers(cluster, run, &mut graph, &mut changes)?;
    change_pools(cluster, run, &mut graph, &mut changes, &moves.begun)?;
    for stage in [Stage::Newcomers, Stage::Masters, Stage::Pools] {
        pods::start_kubelets(cluster, run, &mut graph, &mut changes, |target| run.stage_of(cluster, target) == stage)?;
        add_rollouts(cluster, run, &mut graph, &mut changes, |target, change| {
            run.stage_of(cluster, target) == stage && !change.retires_balancer() && !moves.has(target)
        })?;
        graph.earlier_stages = Followed::new(0..graph.plan.turns.len());
    }
    change_pools(cluster, run, &mut graph, &mut changes, &moves.fresh)?;
    // A balancer is retired last, once nothing on its host reaches the API through it.
    add_rollouts(cluster, run, &mut graph, &mut changes, |_, change| change.retires_balancer())?;
    vip::prove_starts(cluster, &mut graph, &peers_known);
    credentials::enforce(cluster, run, &mut graph);
    manifests::add(cluster, run, &mut graph, manifests, |phase| phase == Phase::Network);
    readdress::add(cluster, run, &mut graph);
    for target in cluster.targets {
        if !graph.changing_pool.contains(&target.member.name) {
            nodes::add_node(cluster, run, &mut graph, target);
        }
    }
    taints::add(cluster, run, &mut graph)?;
    manifests::add(cluster, run, &mut graph, manifests, |phase| phase != Phase::Network);
    network_check::add(cluster, run, &mut graph);
    moves.close(cluster, &mut graph);
    maintenance::end(cluster, run, &mut graph);
    adoption::advance(cluster, run, &mut graph);
    // A running cluster whose API cannot be read may well have its CNI.
    if cluster.decided.is_some() && !cluster.pods_can_run() && (cluster.observed.api.is_some() || !cluster.has_past()) {
        let pods = cluster.inventory.network.pods;
        graph.note(format!(
            "the nodes stay NotReady until they have a CNI: install one for {pods}, then run `kpush check`"
        ));
    }
    for target in cluster.targets {
        for DropIn { unit, path, .. } in target.state.foreign_drop_ins(target.playbooks) {
            graph.note(format!("{}: {path} changes {unit}, and kpush did not write it", target.member.name));
        }
    }
    graph.unless_blocked(safety::majority(cluster, run, &graph.plan));
    let mut plan = finish(cluster, run, graph);
    // A restore brings back other objects than those that the probe saw.
    if run.restore.is_none() {
        dns_wait::after_uncordon(cluster, &mut plan);
    }
    plan.notes.extend(vip::notes(cluster, &plan));
    graph::keep_clear_of_reboots(&mut plan);
    Ok(plan)
}

/// Drops from `changes` each host's rollouts that would stop something running, and lists them in the plan's notes.
fn defer(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &mut Graph, changes: &mut [Vec<Change>]) {
    let mut deferred: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (target, changes) in cluster.targets.iter().zip(changes) {
        // A newcomer's kubelet that has no Node in this cluster runs none of its pods, so restarting it is harmless.
        let is_no_node = cluster.observed.api.is_some() && cluster.node(&target.member.name).is_none();
        // Nor does a worker that is still joining have any pods, and it gets none until the user's playbooks have passed.
        let is_joining = target.member.host.role == Role::Worker && cluster.is_joining(&target.member.name);
        let is_idle = |change: &Change| {
            (is_no_node && change.playbook.rollout() == NODE_ROLLOUT && run.newcomers.contains(&target.member.id))
                || (is_joining && change.playbook.origin == Origin::User)
        };
        let disruptive = changes.iter().filter(|change| change.impact != Impact::None && !is_idle(change));
        let rollouts: BTreeSet<String> = disruptive.map(|change| change.playbook.rollout().to_owned()).collect();
        for change in changes.extract_if(.., |change| rollouts.contains(change.playbook.rollout())) {
            graph.deferred.insert((target.member.name.clone(), change.playbook.name.clone()));
            deferred.entry(change.playbook.name.clone()).or_default().push(target.member.name.as_str());
        }
    }
    for (playbook, hosts) in deferred {
        let hosts = hosts.join(", ");
        graph.note(match playbook == crate::probe::vip::PLAYBOOK && cluster.inventory.cluster.api_vip.is_none() {
            true => format!("the inventory has no `api_vip`, so `kpush up` would take the floating address from {hosts}"),
            false => format!(
                "{playbook} on {hosts} has a change that needs a restart or a command; `kpush up` or --converge-all applies it"
            ),
        });
    }
}

/// Plans the changes to the keepaliveds that run, ahead of all others, and returns their turns.
fn tell_peers(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    graph: &mut Graph,
    changes: &mut [Vec<Change>],
) -> Result<BTreeSet<usize>> {
    let before = graph.plan.turns.len();
    if cluster.masters().any(|target| target.state.running_vip().is_some()) {
        add_rollouts(cluster, run, graph, changes, |target, change| vip::goes_first(cluster, target, change))?;
    }
    let turns = BTreeSet::from_iter(before..graph.plan.turns.len());
    graph.earlier_stages = Followed::new(turns.iter().copied());
    Ok(turns)
}

/// Plans the move of each of `targets` to its new pool, with its changes.
fn change_pools(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    graph: &mut Graph,
    changes: &mut [Vec<Change>],
    targets: &[&TargetHost<'_>],
) -> Result<()> {
    targets.iter().try_for_each(|moved| {
        let own = |target: &TargetHost<'_>, it: &Change| target.member.id == moved.member.id && !it.retires_balancer();
        pool_change::add(cluster, run, graph, moved, |graph| add_rollouts(cluster, run, graph, changes, own))
    })
}

/// Takes the changes that `now` accepts out of `changes`, and plans them in the playbooks' order.
fn add_rollouts(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    graph: &mut Graph,
    changes: &mut [Vec<Change>],
    now: impl Fn(&TargetHost<'_>, &Change) -> bool,
) -> Result<()> {
    let mut rollouts: Vec<&str> = cluster.library.playbooks.iter().map(|playbook| playbook.rollout()).collect();
    rollouts.dedup();
    // A dropped playbook is not in the library. It is retired first, before anything that may replace it.
    let dropped: BTreeSet<&str> = cluster
        .targets
        .iter()
        .flat_map(|target| &target.retiring)
        .map(|playbook| playbook.rollout())
        .filter(|name| !rollouts.contains(name))
        .collect();
    for name in dropped.into_iter().chain(rollouts) {
        let work = cluster.targets.iter().zip(&mut *changes).map(|(target, changes)| Work {
            target,
            changes: changes
                .extract_if(.., |change| change.playbook.rollout() == name && now(target, change))
                .collect(),
        });
        rollout::add(cluster, run, graph, work.filter(|work| !work.changes.is_empty()).collect())?;
        found(cluster, graph, name);
    }
    Ok(())
}

/// The changes of each target host, in the order of `cluster.targets`. A host's retiring playbooks come first, in
/// reverse order, and then the playbooks that it should have.
fn compare(cluster: &ClusterView<'_>, run: &RunOptions<'_>) -> Result<Vec<Vec<Change>>> {
    let (mut all, mut errors, mut diffs) = (Vec::new(), Vec::new(), files::Diffs::default());
    let mut stamps = BTreeMap::new();
    for target in cluster.targets {
        let stamped =
            target.retiring.iter().filter_map(|playbook| Some((playbook, target.state.stamps.get(&playbook.name)?)));
        let mut changes: Vec<Change> =
            stamped.rev().map(|(playbook, stamp)| Change::retire(cluster, target, playbook, stamp)).collect();
        for desired in target.desired {
            match Change::converge(cluster, run, target, desired, &mut diffs) {
                Ok(change) => changes.extend(change),
                Err(error) => errors.push(error.at(&target.member.name)),
            }
        }
        errors.extend(safety::host(target, &changes));
        changes.iter_mut().for_each(|change| change.share_stamps(&mut stamps));
        changes.shrink_to_fit();
        all.push(changes);
    }
    Error::all(errors).map(|()| all)
}

/// If `rollout` is etcd's and the cluster is new, plans to record etcd's first quorum. Every API server waits for that.
fn found(cluster: &ClusterView<'_>, graph: &mut Graph, rollout: &str) {
    let Some(playbook) = cluster
        .library
        .playbooks
        .iter()
        .find(|playbook| playbook.ensures(Ensure::EtcdMember) && playbook.rollout() == rollout)
    else {
        return;
    };
    let members: BTreeSet<usize> =
        cluster.masters().filter_map(|target| graph.turn_of(&target.member.name, &playbook.name)).collect();
    if let Some(record_writer) = graph
        .record_writer
        .as_mut()
        .filter(|record_writer| !record_writer.record.founded && (!members.is_empty() || etcd::has_quorum(cluster)))
    {
        record_writer.found(cluster, &mut graph.plan, members);
        graph.founding = record_writer.latest.clone();
    }
}

/// Adds the last revisions of the record, saves an inventory edit that is still unsaved, and fills in what the executor
/// needs to know about the hosts.
fn finish(cluster: &ClusterView<'_>, run: &RunOptions<'_>, mut graph: Graph) -> Plan {
    if let Some(record_writer) = &mut graph.record_writer {
        record_writer.close(cluster, run, &mut graph.plan);
    }
    let mut plan = graph.plan;
    vip::add_hand_overs(cluster, run, &mut plan);
    if run.edit.is_some() && !plan.steps().any(|step| matches!(step.action, Action::SaveInventory)) {
        let everything = (0..plan.turns.len()).collect();
        record::save(&mut plan, everything, "the cluster now matches it");
    }
    plan.notes.extend(dns_wait::warning(cluster, &plan));
    let api_server = Check::api_server(&cluster.release);
    let mut masters: Vec<&TargetHost<'_>> = cluster.masters().collect();
    masters.sort_by_key(|target| !target.state.health.passes(&api_server));
    plan.masters = masters.iter().map(|target| target.member.name.clone()).collect();
    let leaving = run.removals.iter().filter_map(|removal| Some(removal.target.as_ref()?.member));
    plan.host_ids = cluster.members.iter().chain(leaving).map(|member| (member.name.clone(), member.id)).collect();
    let recorded = cluster
        .decided
        .filter(|decided| decided.record.founded)
        .into_iter()
        .flat_map(|it| it.after_removals.hosts.keys());
    plan.unlisted = recorded.filter(|name| !plan.host_ids.contains_key(*name)).cloned().collect();
    let is_new = cluster.decided.is_some_and(|it| !it.record.founded && it.record.restoring.is_none());
    plan.is_first = is_new && run.scope.is_whole();
    plan.interrupts_api |= run.restore.is_some();
    plan.gate_timeout = cluster.inventory.rollout.gate_timeout;
    plan.sharing = sharing::of(cluster, &plan);
    plan
}
