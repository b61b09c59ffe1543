//! From what hosts have and what they should have, makes the plan: a graph of turns, each a list
//! of steps with their reasons. Every decision of a run is taken here; the executor invents none.

mod api;
pub mod backups;
mod batches;
mod change;
mod departure;
mod duty;
mod effect;
mod etcd;
mod files;
mod graph;
mod ledger;
mod manifests;
mod overwrite;
pub mod preflight;
mod prune;
pub mod reboot;
mod recovery;
pub mod reset;
mod rollout;
pub mod safety;
mod scene;
mod scope;
mod sharing;
mod step;
mod store;
mod system;
mod taints;
mod trial;
mod turn;
mod units;
mod verify;
mod view;

use std::collections::{BTreeMap, BTreeSet};

pub use api::node_patch;
pub use effect::{Effect, Flag, Loss, Permits};
pub use manifests::{Applying, Manifests, Unasked};
pub use overwrite::{SecretLoss, deletes_claims, differs};
pub use prune::{Dependents, stale};
pub use recovery::{DataAction, Seed, Source, Stretch};
pub use scene::{Departure, Drain, Edit, Eviction, Intent, Restarts, Scene, Site};
pub use scope::Scope;
pub use sharing::Sharing;
pub use step::*;
pub use taints::evicts;
pub use trial::{Depth, Policies, Prober, Trial};
pub use view::{PlanView, StepView};

use crate::error::{Error, Result};
use crate::inventory::Engine;
use crate::observe::drop_ins::DropIn;
use crate::observe::health::Check;
use crate::playbook::{Ensure, NODE_ROLLOUT, Phase, Service};
use change::{Change, Impact};
use graph::Graph;
use ledger::Ledger;
use rollout::Work;
use scene::Stage;

pub fn plan(scene: &Scene<'_>, manifests: &Manifests<'_>) -> Result<Plan> {
    let mut graph = Graph::default();
    departure::check(scene)?;
    let mut changes = compare(scene)?;
    if scene.restarts == Restarts::Deferred {
        defer(scene, &mut graph, &mut changes);
    }
    safety::cluster(scene, &changes)?;

    verify::relabelled(scene, &mut graph)?;
    if scene.edit == Some(&Edit::HostsAdded) {
        let checked = graph.groundwork.clone();
        graph.groundwork.insert(ledger::save(&mut graph.plan, checked, "the new hosts have been checked"));
    }
    recovery::unpack(scene, &mut graph, &changes);
    if let Some(settled) = scene.settled {
        let ledger = Ledger::open(scene, settled, &mut graph.plan, &graph.groundwork)?;
        graph.groundwork.extend(&ledger.latest);
        graph.ledger = Some(ledger);
    }
    for (site, changes) in scene.sites.iter().zip(&changes) {
        graph.stage(scene, site, changes);
        store::tidy(scene, &mut graph, site, changes);
    }

    if !scene.departures.is_empty() {
        backups::hand_over(scene, &mut graph);
        departure::drain(scene, &mut graph);
        graph.revise(scene, Ledger::begin_removal);
        // A master leaves every balancer before it leaves etcd.
        add_rollouts(scene, &mut graph, &mut changes, |_, change| {
            change.playbook.gate.check == Some(Service::Balancer) && !change.retires
        })?;
        departure::remove(scene, &mut graph);
        graph.revise(scene, Ledger::end_removal);
    }
    for stage in [Stage::Newcomers, Stage::Masters, Stage::Pools] {
        add_rollouts(scene, &mut graph, &mut changes, |site, change| {
            scene.stage_of(site) == stage && !change.retires_balancer()
        })?;
        graph.earlier_stages = (0..graph.plan.turns.len()).collect();
    }
    // A balancer goes last of all, once nothing on its host reaches the API through it.
    add_rollouts(scene, &mut graph, &mut changes, |_, change| change.retires_balancer())?;
    manifests::add(scene, &mut graph, manifests, |phase| phase == Phase::Network);
    for site in scene.sites {
        api::add_node(scene, &mut graph, site);
    }
    taints::add(scene, &mut graph)?;
    manifests::add(scene, &mut graph, manifests, |phase| phase != Phase::Network);
    trial::add(scene, &mut graph);
    if scene.settled.is_some() && scene.inventory.network.engine == Engine::None && !scene.has_ready_node() {
        let pods = scene.inventory.network.pods;
        graph.note(format!(
            "the nodes stay NotReady until they have a CNI: install one for {pods}, then run `kpush check`"
        ));
    }
    for site in scene.sites {
        for DropIn { unit, path, .. } in site.state.foreign_drop_ins(site.playbooks) {
            graph.note(format!("{}: {path} changes {unit}, and kpush did not write it", site.member.name));
        }
    }
    safety::majority(scene, &graph.plan)?;
    Ok(finish(scene, graph))
}

/// Leaves out each host's rollouts that would stop something that runs, and says so.
fn defer(scene: &Scene<'_>, graph: &mut Graph, changes: &mut [Vec<Change>]) {
    let mut deferred: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (site, changes) in scene.sites.iter().zip(changes) {
        // A kubelet that has no Node in this cluster serves none of its pods.
        let is_no_node = scene.cluster.api.is_some() && scene.node(&site.member.name).is_none();
        let is_idle = |change: &Change| {
            is_no_node && change.playbook.rollout() == NODE_ROLLOUT && scene.newcomers.contains(&site.member.index)
        };
        let disruptive = changes.iter().filter(|change| change.impact != Impact::None && !is_idle(change));
        let rollouts: BTreeSet<String> = disruptive.map(|change| change.playbook.rollout().to_owned()).collect();
        for change in changes.extract_if(.., |change| rollouts.contains(change.playbook.rollout())) {
            deferred.entry(change.playbook.name).or_default().push(site.member.name.as_str());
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
    now: impl Fn(&Site<'_>, &Change) -> bool,
) -> Result<()> {
    let mut rollouts: Vec<&str> = scene.library.playbooks.iter().map(|playbook| playbook.rollout()).collect();
    rollouts.dedup();
    // A dropped playbook is in no library, and goes before anything that may take its place.
    let dropped: BTreeSet<&str> = scene
        .sites
        .iter()
        .flat_map(|site| &site.retiring)
        .map(|playbook| playbook.rollout())
        .filter(|name| !rollouts.contains(name))
        .collect();
    for name in dropped.into_iter().chain(rollouts) {
        let work = scene.sites.iter().zip(&mut *changes).map(|(site, changes)| Work {
            site,
            changes: changes.extract_if(.., |change| change.playbook.rollout() == name && now(site, change)).collect(),
        });
        rollout::add(scene, graph, work.filter(|work| !work.changes.is_empty()).collect())?;
        found(scene, graph, name);
    }
    Ok(())
}

/// Each site's changes: what retires, last to first, and then what it should have.
fn compare(scene: &Scene<'_>) -> Result<Vec<Vec<Change>>> {
    let (mut all, mut errors, mut diffs) = (Vec::new(), Vec::new(), files::Diffs::default());
    for site in scene.sites {
        let stamped =
            site.retiring.iter().filter_map(|playbook| Some((playbook, site.state.stamps.get(&playbook.name)?)));
        let mut changes: Vec<Change> =
            stamped.rev().map(|(playbook, stamp)| Change::retire(scene, site, playbook, stamp)).collect();
        for desired in site.desired {
            match Change::converge(scene, site, desired, &mut diffs) {
                Ok(change) => changes.extend(change),
                Err(error) => errors.push(error.at(&site.member.name)),
            }
        }
        errors.extend(safety::host(site, &changes));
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
        scene.masters().filter_map(|site| graph.turn_of(&site.member.name, &playbook.name)).collect();
    if let Some(ledger) = graph
        .ledger
        .as_mut()
        .filter(|ledger| !ledger.record.founded && (!members.is_empty() || etcd::has_quorum(scene)))
    {
        ledger.found(scene, &mut graph.plan, members);
        graph.founding = ledger.latest.clone();
    }
}

fn finish(scene: &Scene<'_>, mut graph: Graph) -> Plan {
    if let Some(ledger) = &mut graph.ledger {
        ledger.close(scene, &mut graph.plan);
    }
    let mut plan = graph.plan;
    if scene.edit.is_some() && !plan.steps().any(|step| matches!(step.action, Action::SaveInventory)) {
        let everything = (0..plan.turns.len()).collect();
        ledger::save(&mut plan, everything, "the cluster now matches it");
    }
    let api_server = Check::api_server(&scene.release);
    let mut masters: Vec<&Site<'_>> = scene.masters().collect();
    masters.sort_by_key(|site| !site.state.health.passes(&api_server));
    plan.masters = masters.iter().map(|site| site.member.name.clone()).collect();
    let leaving = scene.departures.iter().filter_map(|departure| Some(departure.site.as_ref()?.member));
    plan.places = scene.members.iter().chain(leaving).map(|member| (member.name.clone(), member.index)).collect();
    let recorded =
        scene.settled.filter(|settled| settled.record.founded).into_iter().flat_map(|it| it.target.hosts.keys());
    plan.unlisted = recorded.filter(|name| !plan.places.contains_key(*name)).cloned().collect();
    let is_new = scene.settled.is_some_and(|it| !it.record.founded && it.record.restoring.is_none());
    plan.is_first = is_new && scene.scope.is_whole();
    plan.gate_timeout = scene.inventory.rollout.gate_timeout;
    plan.sharing = sharing::of(scene, &plan);
    plan
}
