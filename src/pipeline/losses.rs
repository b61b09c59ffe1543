//! Finds the losses that depend on the cluster's workloads: what a drain or a taint deletes, and what is lost with a
//! Node. It only reads the cluster, and attaches each loss to the step that causes it.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::Result;
use crate::host::ClusterReader;
use crate::inventory::Taint;
use crate::names::HostName;
use crate::plan::rollout::taints;
use crate::plan::{Action, ApiAction, Drain, Flag, HostAction, Loss, MachineAction, Plan, safety};
use crate::probe::cluster::{Api, ClusterState};
use crate::probe::workloads::{Pod, Volume, Wanted, Workloads};

/// How many nodes' pods one request lists, which keeps each answer small however large the cluster is.
const NODES_AT_ONCE: usize = 10;
/// For more than one node in this many, a pass through all pods costs less than a list for each node.
const ONE_PASS_SHARE: usize = 4;

/// Adds the workloads' losses to the plan's steps. A drain that would be stuck, or that lacks a flag, blocks the plan.
pub async fn add(
    fleet: &impl ClusterReader,
    cluster: &ClusterState,
    plan: &mut Plan,
    drain: Drain,
    leaving: &BTreeSet<HostName>,
) -> Result<()> {
    // The planner refuses a drain or a removal where the API could not be read.
    let (Some(api), Some(master)) = (&cluster.api, cluster.master) else { return Ok(()) };
    let mut workloads = Workloads::default();
    let drained = if matches!(drain, Drain::Evict(_)) { plan.drained() } else { BTreeSet::new() };
    let tainted = plan.steps().filter_map(|step| Some(evicting(api, &step.action)?.0.as_str()));
    let nodes = Vec::from_iter(BTreeSet::from_iter(tainted.chain(drained.clone())));
    let requests = match nodes.len() > NODES_AT_ONCE.max(api.nodes.len() / ONE_PASS_SHARE) {
        true => vec![Wanted::PodsOnMany(&nodes)],
        false => nodes.chunks(NODES_AT_ONCE).map(Wanted::PodsOn).collect(),
    };
    for wanted in requests {
        let part = fleet.workloads(master, wanted).await.map_err(|error| error.at("listing pods"))?;
        workloads.pods.extend(part.pods);
        workloads.budgets = part.budgets;
    }
    if let Drain::Evict(eviction) = drain {
        let refusal = safety::drains(&drained, &workloads, eviction).err();
        plan.blockers.extend(refusal);
    }
    let is_drained = matches!(drain, Drain::Evict(_));
    let deletes = plan.machine_actions().any(|action| matches!(action, MachineAction::Delete(_)));
    if deletes || leaving.iter().any(|name| api.nodes.contains_key(name.as_str())) {
        let listed = fleet.workloads(master, Wanted::Volumes).await.map_err(|error| error.at("listing volumes"))?;
        (workloads.volumes, workloads.retained) = (listed.volumes, listed.retained);
    }
    for turn in &mut plan.turns {
        for step in turn.parts.iter_mut().flat_map(|part| &mut part.steps) {
            let losses = match (&step.action, &turn.host) {
                (Action::Api(ApiAction::Drain { node, .. }), _) | (Action::Host(HostAction::Purge(_)), Some(node)) => {
                    of_eviction(&workloads, node, |_| is_drained)
                }
                (Action::Api(ApiAction::DeleteNode(node)), host) if leaving.contains(node) => {
                    let unreached =
                        host.is_none().then(|| of_unreached(api, node, !cluster.alarms.is_empty())).flatten();
                    unreached.into_iter().chain(of_volumes(api, &workloads, node, leaving)).collect()
                }
                (Action::Machine(MachineAction::Delete(machine)), _) => of_disk(api, &workloads, &machine.name),
                (action, _) => evicting(api, action).map_or_else(Vec::new, |(node, taints)| {
                    of_eviction(&workloads, node, |pod| !taints.iter().all(|taint| pod.outlasts(taint)))
                }),
            };
            step.losses.extend(losses);
        }
    }
    Ok(())
}

/// The node, and its new taints that evict pods, if the action gives it any.
fn evicting<'a>(api: &Api, action: &'a Action) -> Option<(&'a HostName, Vec<&'a Taint>)> {
    let Action::Api(ApiAction::Node { name, wanted }) = action else { return None };
    let node = api.nodes.get(name.as_str())?;
    let taints = Vec::from_iter(wanted.taints.iter().filter(|taint| taints::evicts(taint, Some(node))));
    (!taints.is_empty()).then_some((name, taints))
}

/// The losses from evicting the pods on `node` that `goes` accepts. No pod is named, since pods come and go and the
/// plan's digest must not change with them.
fn of_eviction(workloads: &Workloads, node: &HostName, goes: impl Fn(&Pod) -> bool) -> Vec<Loss> {
    let pods = || workloads.pods.iter().filter(|pod| pod.node == node.as_str() && goes(pod));
    let kinds = [
        (pods().any(|pod| !pod.managed), Flag::UnmanagedPods, "pods that nothing would make again"),
        (pods().any(|pod| pod.empty_dir), Flag::EmptyDirData, "the data in emptyDir volumes"),
    ];
    let lost = kinds.into_iter().filter(|(is_lost, ..)| *is_lost);
    lost.map(|(_, flag, what)| Loss { flag, names: Vec::new(), what: format!("{what}, on {node}") }).collect()
}

/// The loss from removing a host that does not answer SSH while its Node is Ready, which shows that it is not dead.
pub fn of_unreached(api: &Api, node: &HostName, has_alarm: bool) -> Option<Loss> {
    let doubt = match has_alarm {
        true => "etcd takes no writes, so that may be out of date: try `kpush etcd defrag` first",
        false => "If it has only just been switched off, wait a minute",
    };
    let what = format!(
        "the pods on {node}, which is not dead: its Node is Ready, and they would run on outside the cluster. {doubt}"
    );
    api.nodes.get(node.as_str()).filter(|live| live.ready).map(|_| Loss::new(Flag::Untrusted, node, what))
}

fn of_volumes(api: &Api, workloads: &Workloads, node: &HostName, leaving: &BTreeSet<HostName>) -> Vec<Loss> {
    let stranded = workloads.volumes.iter().filter(|volume| {
        let mut nodes = api.nodes.iter().filter(|(name, live)| volume.is_usable_on(name, &live.labels));
        nodes.clone().any(|(name, _)| name == node.as_str())
            && nodes.all(|(name, _)| leaving.iter().any(|leaving| leaving.as_str() == name))
    });
    stranded.map(of_volume).collect()
}

/// The volumes with data that only this machine can use, whether or not it still has a Node.
fn of_disk(api: &Api, workloads: &Workloads, machine: &HostName) -> Vec<Loss> {
    let bare = BTreeMap::from([("kubernetes.io/hostname".to_owned(), machine.to_string())]);
    let labels = api.nodes.get(machine.as_str()).map_or(&bare, |node| &node.labels);
    let is_local = |volume: &&Volume| {
        let mut others = api.nodes.iter().filter(|(name, _)| *name != machine.as_str());
        volume.is_usable_on(machine.as_str(), labels) && !others.any(|(name, it)| volume.is_usable_on(name, &it.labels))
    };
    let retained = workloads.retained.iter().filter(is_local).map(|volume| Loss {
        what: format!("the PersistentVolume {}, which has no claim now and retains its data", volume.name),
        ..of_volume(volume)
    });
    workloads.volumes.iter().filter(is_local).map(of_volume).chain(retained).collect()
}

fn of_volume(Volume { name, claim, .. }: &Volume) -> Loss {
    Loss {
        flag: Flag::DeleteData,
        names: vec![format!("PersistentVolume/{name}"), format!("pv/{name}")],
        what: format!("the PersistentVolume {name} of the claim {claim}, which no node that stays can use"),
    }
}
