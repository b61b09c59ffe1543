//! Refuses plans that would break a host or the cluster. Every check here is made before the plan's first step runs.

use std::collections::BTreeSet;

use super::diff::change::Change;
use super::rollout::duty::{self, Duty};
use super::{Action, ApiAction, ClusterView, Edit, Eviction, HostAction, Plan, RunOptions, TargetHost, etcd};
use crate::components::versions::{KUBERNETES, changes_stored_data};
use crate::error::{Code, Error, Result};
use crate::inventory::Role;
use crate::names::{Digest, HostName};
use crate::playbook::{Ensure, Phase};
use crate::probe::workloads::Workloads;

/// An error for each way in which this run's changes would break the host. Preflight checks the host itself.
pub fn host(target: &TargetHost<'_>, changes: &[Change]) -> Vec<Error> {
    let mut errors = Vec::new();
    let loses_runtime = changes.iter().any(|change| change.retires && change.playbook.phase == Phase::Runtime);
    if loses_runtime && target.desired.len() < target.playbooks.len() {
        errors.push(
            Error::failed("its runtime changes, which the kubelet must follow in the same turn")
                .help("run without --only"),
        );
    }
    if changes.iter().any(Change::retires_balancer) && target.desired.len() < target.playbooks.len() {
        errors.push(Error::failed("its balancer goes, which its services must leave first").help("run without --only"));
    }
    errors.into_iter().map(|error| error.at(&target.member.name)).collect()
}

/// Refuses changes that would break the cluster as a whole: an upgrade with no canary, founding only a part of etcd, or
/// too much skew between Kubernetes versions.
pub fn cluster(cluster: &ClusterView<'_>, edit: Option<&Edit>, changes: &[Vec<Change>]) -> Result<()> {
    if let Some(Edit::Version(name)) = edit {
        let mut programs =
            cluster.targets.iter().flat_map(|target| target.desired).flat_map(|desired| &desired.programs);
        if programs.all(|program| program.artifact != *name) {
            return Err(Error::failed(format!(
                "no host that answered, within any --limit, gets {name} from kpush, so there is no canary"
            )));
        }
    }
    let Some(decided) = cluster.decided else {
        return Ok(());
    };
    let work = || {
        cluster
            .targets
            .iter()
            .zip(changes)
            .flat_map(|(target, changes)| changes.iter().map(move |change| (target, change)))
    };
    let members = work().filter(|(_, change)| change.playbook.ensures(Ensure::EtcdMember)).count();
    let needs_etcd = work()
        .any(|(_, change)| change.playbook.ensures(Ensure::EtcdMember) || !change.playbook.after_masters.is_empty());
    if !decided.record.founded && needs_etcd && !etcd::has_quorum(cluster) && members < decided.record.masters().count()
    {
        return Err(Error::failed("etcd has not been founded yet, and this run leaves part of it out")
            .help("run the first `up` without --limit and --only"));
    }

    let Some(component) = decided.record.components.get(KUBERNETES) else {
        return Ok(());
    };
    let moving = decided.moves.iter().find(|step| step.name == KUBERNETES);
    let wanted = moving.map_or(&component.current, |step| &step.to);
    let behind = |digest: &Digest| {
        component
            .build_with(digest)
            .is_some_and(|build| build.version < wanted.version && changes_stored_data(KUBERNETES, build, wanted))
    };
    let is_api_server =
        |target: &TargetHost<'_>, change: &Change| duty::of(&change.playbook, target).contains(&Duty::ApiServer);
    let masters: BTreeSet<&HostName> = decided.record.masters().map(|(name, _)| name).collect();
    // An API server that did not answer cannot be shown to have the new release.
    let lagging = cluster.members.iter().filter(|member| masters.contains(&member.name)).find(|member| {
        let old = match member.state {
            Some(state) => {
                let of_pod = state.health.unit("kube-apiserver.pod").version().zip(wanted.version.as_ref());
                state.health.unit("kube-apiserver.service").running.as_ref().is_some_and(behind)
                    || of_pod.is_some_and(|(running, wanted)| running.minor < wanted.minor)
            }
            None => moving.is_some_and(|step| step.changes_stored_data()),
        };
        old && !work().any(|(target, change)| target.member.id == member.id && is_api_server(target, change))
    });
    let overtakes = work().find(|(target, change)| {
        let held = cluster.inventory.held(target.member.host);
        let stays_behind = held.zip(wanted.version.as_ref()).is_some_and(|(held, wanted)| held.minor < wanted.minor);
        change.swaps.contains(KUBERNETES)
            && !change.playbook.units.is_empty()
            && !is_api_server(target, change)
            && !stays_behind
    });
    if let Some((master, (target, change))) = lagging.zip(overtakes) {
        return Err(Error::failed(format!(
            "{}: {} {} must not reach the older API server on {}",
            target.member.name,
            change.playbook.name,
            wanted.label(),
            master.name
        ))
        .help("upgrade every API server first: all masters must answer and be within --limit and --only"));
    }
    if let Some((step, previous)) = moving.filter(|step| step.changes_stored_data()).zip(component.previous.as_ref()) {
        // A worker that was held there is not left over from an upgrade that stopped.
        let was_held = component.held.iter().any(|build| build.version == previous.version);
        let mut unheld = cluster.members.iter().filter(|member| !was_held || member.host.role == Role::Master);
        let unfinished = unheld.find(|member| {
            member
                .state
                .is_some_and(|state| state.programs.values().any(|(digest, _)| previous.has(digest) && behind(digest)))
        });
        if let Some(member) = unfinished.filter(|_| changes_stored_data(KUBERNETES, previous, &step.from)) {
            return Err(Error::failed(format!("{} still has Kubernetes {}", member.name, previous.label()))
                .help(format!("finish the upgrade to {} first", step.from.label())));
        }
    }
    Ok(())
}

/// Refuses to change anything unless a majority of the masters answered. Otherwise two runs that each reach a minority
/// could both take the lease and revise the record.
pub fn majority(cluster: &ClusterView<'_>, run: &RunOptions<'_>, plan: &Plan) -> Result<()> {
    let Some(decided) = cluster.decided.filter(|_| !plan.is_empty()) else {
        return Ok(());
    };
    let (answered, all) = (cluster.masters().count(), decided.after_removals.masters().count());
    // If the masters that answered were put back on old disks, listed masters that their record lacks may have a later
    // record and a quorum of their own. So the run is also refused if most listed masters are unknown.
    let listed = cluster.inventory.hosts.iter().filter(|host| host.role == Role::Master).count();
    let unknown =
        listed.saturating_sub(cluster.members.iter().filter(|member| member.host.role == Role::Master).count());
    // The hosts of a source or a provider leave with no edit of the inventory.
    let sourced = cluster.inventory.hosts.iter().filter(|host| host.source.is_some());
    let removes = matches!(run.edit, Some(Edit::HostsRemoved | Edit::Count))
        || sourced.filter_map(|host| host.name.as_ref()).any(|name| run.removals.iter().any(|it| it.name == name));
    let outnumbered = unknown * 2 > listed && !removes;
    if answered * 2 > all && !outnumbered {
        return Ok(());
    }
    let all = if outnumbered { listed } else { all };
    Err(Error::failed(format!("a change needs a majority of the masters, and only {answered} of {all} answered"))
        .code(Code::NoMajority)
        .help("bring the others back; one that is gone for good is taken out with `kpush remove-node --dead`"))
}

impl Plan {
    /// The nodes that lose their pods in this plan, by a drain or by a purge of the runtime's containers.
    pub fn drained(&self) -> BTreeSet<&str> {
        let steps = self.turns.iter().flat_map(|turn| turn.steps().map(move |step| (turn, step)));
        let nodes = steps.filter_map(|(turn, step)| match &step.action {
            Action::Api(ApiAction::Drain { node, .. }) => Some(node.as_str()),
            Action::Host(HostAction::Purge(_)) => turn.host.as_ref().map(HostName::as_str),
            _ => None,
        });
        nodes.collect()
    }
}

/// Refuses to drain `nodes` if the drain would block for ever or destroy something that `eviction` does not allow. The
/// error names every such budget and pod.
pub fn drains(nodes: &BTreeSet<&str>, workloads: &Workloads, eviction: Eviction) -> Result<()> {
    let pods = || workloads.pods.iter().filter(|pod| nodes.contains(pod.node.as_str()));
    let refusal = |allowed: bool, message: &str, lines: Vec<String>, help: &str| {
        (!allowed && !lines.is_empty()).then(|| Error::failed(message).evidence(lines.join("\n")).help(help))
    };
    let stuck = workloads
        .budgets
        .iter()
        .filter(|budget| budget.is_stuck() && pods().any(|pod| pod.budgets.contains(&budget.name)));
    let refusals = [
        refusal(
            eviction.stuck_budgets,
            "a disruption budget can never allow a drain",
            stuck
                .map(|budget| format!("{} needs {} of its {} pods", budget.name, budget.required, budget.expected))
                .collect(),
            "add a replica or relax the budget; to delete its pods regardless, pass --override-budgets",
        ),
        refusal(
            eviction.unmanaged_pods,
            "a drain would destroy pods that nothing would make again",
            pods().filter(|pod| !pod.managed).map(|pod| format!("{} on {}", pod.name, pod.node)).collect(),
            "move them, or pass --delete-unmanaged-pods",
        ),
        refusal(
            eviction.empty_dirs,
            "a drain would destroy data in emptyDir volumes",
            pods().filter(|pod| pod.empty_dir).map(|pod| format!("{} on {}", pod.name, pod.node)).collect(),
            "save the data, then pass --delete-emptydir-data",
        ),
    ];
    Error::all(refusals.into_iter().flatten())
}
