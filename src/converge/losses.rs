//! The losses that only the cluster's workloads can show: what a drain deletes, and what goes with a Node.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::execute::Fleet;
use crate::names::HostName;
use crate::observe::cluster::{Api, ClusterState};
use crate::observe::workloads::{Wanted, Workloads};
use crate::plan::{Action, ApiAction, Drain, Flag, HostAction, Loss, Plan, safety};

/// So many nodes' pods are asked for at a time, which keeps each answer small however large the cluster is.
const NODES_AT_ONCE: usize = 20;

/// Adds those losses to the plan's steps. It refuses a plan whose drains would be stuck, or lack their flags.
pub async fn add(
    fleet: &impl Fleet,
    cluster: &ClusterState,
    plan: &mut Plan,
    drain: Drain,
    leaving: &BTreeSet<HostName>,
) -> Result<()> {
    // The planner refuses a drain or a removal where the API could not be read.
    let (Some(api), Some(master)) = (&cluster.api, cluster.master) else { return Ok(()) };
    let mut workloads = Workloads::default();
    if let Drain::Evict(eviction) = drain {
        let drained = plan.drained();
        for nodes in Vec::from_iter(drained.iter().copied()).chunks(NODES_AT_ONCE) {
            let part =
                fleet.workloads(master, Wanted::PodsOn(nodes)).await.map_err(|error| error.at("listing pods"))?;
            workloads.pods.extend(part.pods);
            workloads.budgets = part.budgets;
        }
        safety::drains(&drained, &workloads, eviction)?;
    }
    if leaving.iter().any(|name| api.nodes.contains_key(name.as_str())) {
        let listed = fleet.workloads(master, Wanted::Volumes).await.map_err(|error| error.at("listing volumes"))?;
        workloads.volumes = listed.volumes;
    }
    for turn in &mut plan.turns {
        for step in turn.parts.iter_mut().flat_map(|part| &mut part.steps) {
            let losses = match (&step.action, &turn.host) {
                (Action::Api(ApiAction::Drain { node, .. }), _) | (Action::Host(HostAction::Purge(_)), Some(node)) => {
                    of_drain(&workloads, node)
                }
                (Action::Api(ApiAction::DeleteNode(node)), host) if leaving.contains(node) => {
                    let unreached = host.is_none().then(|| of_unreached(api, node)).flatten();
                    unreached.into_iter().chain(of_volumes(api, &workloads, node, leaving)).collect()
                }
                _ => Vec::new(),
            };
            step.losses.extend(losses);
        }
    }
    Ok(())
}

/// Pods come and go, so only the kinds of loss are named: the plan's digest must not follow them.
fn of_drain(workloads: &Workloads, node: &HostName) -> Vec<Loss> {
    let pods = || workloads.pods.iter().filter(|pod| pod.node == node.as_str());
    let kinds = [
        (pods().any(|pod| !pod.managed), Flag::UnmanagedPods, "pods that nothing would make again"),
        (pods().any(|pod| pod.empty_dir), Flag::EmptyDirData, "the data in emptyDir volumes"),
    ];
    let lost = kinds.into_iter().filter(|(is_lost, ..)| *is_lost);
    lost.map(|(_, flag, what)| Loss { flag, names: Vec::new(), what: format!("{what}, on {node}") }).collect()
}

/// A host that does not answer SSH is not dead while its Node is Ready.
fn of_unreached(api: &Api, node: &HostName) -> Option<Loss> {
    let what = format!(
        "the pods on {node}, which is not dead: its Node is Ready, and they would run on outside the cluster. \
         If it has only just been switched off, wait a minute"
    );
    api.nodes.get(node.as_str()).filter(|live| live.ready).map(|_| Loss::new(Flag::Untrusted, node, what))
}

fn of_volumes(api: &Api, workloads: &Workloads, node: &HostName, leaving: &BTreeSet<HostName>) -> Vec<Loss> {
    let stranded = workloads.volumes.iter().filter(|volume| {
        let mut nodes = api.nodes.iter().filter(|(name, live)| volume.is_usable_on(name, &live.labels));
        nodes.clone().any(|(name, _)| name == node.as_str())
            && nodes.all(|(name, _)| leaving.iter().any(|leaving| leaving.as_str() == name))
    });
    let loss = |name: &String, claim: &String| Loss {
        flag: Flag::DeleteData,
        names: vec![format!("PersistentVolume/{name}"), format!("pv/{name}")],
        what: format!("the PersistentVolume {name} of the claim {claim}, which no node that stays can use"),
    };
    stranded.map(|volume| loss(&volume.name, &volume.claim)).collect()
}
