//! From what hosts have and what they should have, makes the plan: a graph of turns, each a list
//! of steps with their reasons. Every decision of a run is taken here; the executor invents none.

pub mod diff;
pub mod etcd;
pub mod graph;
pub mod inputs;
pub mod model;
pub mod network_check;
pub mod operations;
pub mod preflight;
pub mod record;
pub mod rollout;
pub mod safety;
pub mod sharing;

use std::collections::{BTreeMap, BTreeSet};

use diff::change::{Change, Impact};
pub use diff::manifests::{Applying, Manifests, WithoutFlag};
pub use diff::nodes::node_patch;
pub use diff::overwrite::{SecretLoss, deletes_claims, differs};
pub use diff::prune::Dependents;
use diff::{files, manifests, nodes, store, verify};
use graph::Graph;
use inputs::Stage;
pub use inputs::{Drain, Edit, Eviction, Intent, Removal, Restarts, Scene, TargetHost};
pub use model::effect::{AllowedLosses, Effect, Flag, Loss};
pub use model::scope::Scope;
pub use model::step::*;
pub use model::view::{PlanView, StepView};
pub use network_check::{Depth, NetworkCheck, Policies, Prober};
pub use operations::restore::{DataAction, RestoreSource, Source, Stretch};
use operations::{backups, removal, restore};
use record::RecordWriter;
use rollout::{Work, taints};
pub use sharing::Sharing;

use crate::error::{Error, Result};
use crate::inventory::Engine;
use crate::playbook::{Ensure, NODE_ROLLOUT, Phase, Service};
use crate::probe::drop_ins::DropIn;
use crate::probe::health::Check;

pub fn plan(scene: &Scene<'_>, manifests: &Manifests<'_>) -> Result<Plan> {
    let mut graph = Graph::default();
    removal::check(scene)?;
    let mut changes = compare(scene)?;
    if scene.restarts == Restarts::Deferred {
        defer(scene, &mut graph, &mut changes);
    }
    safety::cluster(scene, &changes)?;

    verify::relabelled(scene, &mut graph)?;
    if scene.edit == Some(&Edit::HostsAdded) {
        let checked = graph.prerequisites.clone();
        graph.prerequisites.insert(record::save(&mut graph.plan, checked, "the new hosts have been checked"));
    }
    restore::unpack(scene, &mut graph, &changes);
    if let Some(decided) = scene.decided {
        let record_writer = RecordWriter::open(scene, decided, &mut graph.plan, &graph.prerequisites)?;
        graph.prerequisites.extend(&record_writer.latest);
        graph.record_writer = Some(record_writer);
    }
    for (target, changes) in scene.targets.iter().zip(&changes) {
        graph.stage(scene, target, changes);
        store::tidy(scene, &mut graph, target, changes);
    }

    if !scene.removals.is_empty() {
        backups::hand_over(scene, &mut graph);
        removal::drain(scene, &mut graph);
        graph.revise(scene, RecordWriter::begin_removal);
        // A master leaves every balancer before it leaves etcd.
        add_rollouts(scene, &mut graph, &mut changes, |_, change| {
            change.playbook.gate.check == Some(Service::Balancer) && !change.retires
        })?;
        removal::remove(scene, &mut graph);
        graph.revise(scene, RecordWriter::end_removal);
    }
    for stage in [Stage::Newcomers, Stage::Masters, Stage::Pools] {
        add_rollouts(scene, &mut graph, &mut changes, |target, change| {
            scene.stage_of(target) == stage && !change.retires_balancer()
        })?;
        graph.earlier_stages = (0..graph.plan.turns.len()).collect();
    }
    // A balancer goes last of all, once nothing on its host reaches the API through it.
    add_rollouts(scene, &mut graph, &mut changes, |_, change| change.retires_balancer())?;
    manifests::add(scene, &mut graph, manifests, |phase| phase == Phase::Network);
    for target in scene.targets {
        nodes::add_node(scene, &mut graph, target);
    }
    taints::add(scene, &mut graph)?;
    manifests::add(scene, &mut graph, manifests, |phase| phase != Phase::Network);
    network_check::add(scene, &mut graph);
    if scene.decided.is_some() && scene.inventory.network.engine == Engine::None && !scene.has_ready_node() {
        let pods = scene.inventory.network.pods;
        graph.note(format!(
            "the nodes stay NotReady until they have a CNI: install one for {pods}, then run `kpush check`"
        ));
    }
    for target in scene.targets {
        for DropIn { unit, path, .. } in target.state.foreign_drop_ins(target.playbooks) {
            graph.note(format!("{}: {path} changes {unit}, and kpush did not write it", target.member.name));
        }
    }
    safety::majority(scene, &graph.plan)?;
    Ok(finish(scene, graph))
}

/// Leaves out each host's rollouts that would stop something that runs, and says so.
fn defer(scene: &Scene<'_>, graph: &mut Graph, changes: &mut [Vec<Change>]) {
    let mut deferred: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (target, changes) in scene.targets.iter().zip(changes) {
        // A kubelet that has no Node in this cluster serves none of its pods.
        let is_no_node = scene.cluster.api.is_some() && scene.node(&target.member.name).is_none();
        let is_idle = |change: &Change| {
            is_no_node && change.playbook.rollout() == NODE_ROLLOUT && scene.newcomers.contains(&target.member.id)
        };
        let disruptive = changes.iter().filter(|change| change.impact != Impact::None && !is_idle(change));
        let rollouts: BTreeSet<String> = disruptive.map(|change| change.playbook.rollout().to_owned()).collect();
        for change in changes.extract_if(.., |change| rollouts.contains(change.playbook.rollout())) {
            deferred.entry(change.playbook.name).or_default().push(target.member.name.as_str());
        }
    }
    for (playbook, hosts) in deferred {
        graph.note(format!(
            "{playbook} on {} has a change that needs a restart or a command; `kpush up` or --converge-all applies it",
            hosts.join(", ")
        ));
    }
}

/// Takes the changes that `now` accepts out of `changes`, and plans them in the playbooks' order.
fn add_rollouts(
    scene: &Scene<'_>,
    graph: &mut Graph,
    changes: &mut [Vec<Change>],
    now: impl Fn(&TargetHost<'_>, &Change) -> bool,
) -> Result<()> {
    let mut rollouts: Vec<&str> = scene.library.playbooks.iter().map(|playbook| playbook.rollout()).collect();
    rollouts.dedup();
    // A dropped playbook is in no library, and goes before anything that may take its place.
    let dropped: BTreeSet<&str> = scene
        .targets
        .iter()
        .flat_map(|target| &target.retiring)
        .map(|playbook| playbook.rollout())
        .filter(|name| !rollouts.contains(name))
        .collect();
    for name in dropped.into_iter().chain(rollouts) {
        let work = scene.targets.iter().zip(&mut *changes).map(|(target, changes)| Work {
            target,
            changes: changes
                .extract_if(.., |change| change.playbook.rollout() == name && now(target, change))
                .collect(),
        });
        rollout::add(scene, graph, work.filter(|work| !work.changes.is_empty()).collect())?;
        found(scene, graph, name);
    }
    Ok(())
}

/// Each site's changes: what retires, last to first, and then what it should have.
fn compare(scene: &Scene<'_>) -> Result<Vec<Vec<Change>>> {
    let (mut all, mut errors, mut diffs) = (Vec::new(), Vec::new(), files::Diffs::default());
    for target in scene.targets {
        let stamped =
            target.retiring.iter().filter_map(|playbook| Some((playbook, target.state.stamps.get(&playbook.name)?)));
        let mut changes: Vec<Change> =
            stamped.rev().map(|(playbook, stamp)| Change::retire(scene, target, playbook, stamp)).collect();
        for desired in target.desired {
            match Change::converge(scene, target, desired, &mut diffs) {
                Ok(change) => changes.extend(change),
                Err(error) => errors.push(error.at(&target.member.name)),
            }
        }
        errors.extend(safety::host(target, &changes));
        all.push(changes);
    }
    Error::all(errors).map(|()| all)
}

/// After etcd's rollout, notes its first quorum, which every API server then waits for.
fn found(scene: &Scene<'_>, graph: &mut Graph, rollout: &str) {
    let Some(playbook) = scene
        .library
        .playbooks
        .iter()
        .find(|playbook| playbook.ensures(Ensure::EtcdMember) && playbook.rollout() == rollout)
    else {
        return;
    };
    let members: BTreeSet<usize> =
        scene.masters().filter_map(|target| graph.turn_of(&target.member.name, &playbook.name)).collect();
    if let Some(record_writer) = graph
        .record_writer
        .as_mut()
        .filter(|record_writer| !record_writer.record.founded && (!members.is_empty() || etcd::has_quorum(scene)))
    {
        record_writer.found(scene, &mut graph.plan, members);
        graph.founding = record_writer.latest.clone();
    }
}

fn finish(scene: &Scene<'_>, mut graph: Graph) -> Plan {
    if let Some(record_writer) = &mut graph.record_writer {
        record_writer.close(scene, &mut graph.plan);
    }
    let mut plan = graph.plan;
    if scene.edit.is_some() && !plan.steps().any(|step| matches!(step.action, Action::SaveInventory)) {
        let everything = (0..plan.turns.len()).collect();
        record::save(&mut plan, everything, "the cluster now matches it");
    }
    let api_server = Check::api_server(&scene.release);
    let mut masters: Vec<&TargetHost<'_>> = scene.masters().collect();
    masters.sort_by_key(|target| !target.state.health.passes(&api_server));
    plan.masters = masters.iter().map(|target| target.member.name.clone()).collect();
    let leaving = scene.removals.iter().filter_map(|removal| Some(removal.target.as_ref()?.member));
    plan.host_ids = scene.members.iter().chain(leaving).map(|member| (member.name.clone(), member.id)).collect();
    let recorded = scene
        .decided
        .filter(|decided| decided.record.founded)
        .into_iter()
        .flat_map(|it| it.after_removals.hosts.keys());
    plan.unlisted = recorded.filter(|name| !plan.host_ids.contains_key(*name)).cloned().collect();
    let is_new = scene.decided.is_some_and(|it| !it.record.founded && it.record.restoring.is_none());
    plan.is_first = is_new && scene.scope.is_whole();
    plan.gate_timeout = scene.inventory.rollout.gate_timeout;
    plan.sharing = sharing::of(scene, &plan);
    plan
}
