//! Takes hosts out of the cluster. Each step is harmless when done twice, and the record notes a
//! removal before its first step that cannot be undone, so that running it again finishes it.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::components::etcd::peer_url;
use crate::error::{Error, Result};
use crate::plan::diff::change::{Change, is_sshd};
use crate::plan::graph::Graph;
use crate::plan::rollout::duty::{self, Duty};
use crate::plan::rollout::turn;
use crate::plan::{
    Action, ApiAction, ClusterView, Drain, Flag, Guard, HostAction, Loss, Part, Recovery, Remains, Removal, RunOptions,
    Step, TargetHost, Turn, etcd, hooks,
};
use crate::playbook::{Ensure, Origin, Phase, Playbook};
use crate::probe::cluster::EtcdMember;
use crate::probe::health::Check;
use crate::probe::stamp::Stamp;
use crate::probe::{KEYS_PATH, STAMPS_FOLDER};
use crate::state::approval;
use crate::state::record::Record;

fn step(phase: Phase, action: impl Into<Action>, reason: &str) -> Step {
    Step::new("removal", phase, action, reason)
}

fn member<'a>(cluster: &ClusterView<'a>, removal: &Removal<'_>) -> Option<&'a EtcdMember> {
    etcd::member_at(cluster, removal.recorded?.node_ip())
}

fn is_healthy(removal: &Removal<'_>) -> bool {
    removal.target.as_ref().is_some_and(|target| target.state.health.passes(&Check::Etcd))
}

/// Refuses a removal that would lose etcd's quorum, or that cannot be finished because etcd or the API is down.
pub fn check(cluster: &ClusterView<'_>, removals: &[Removal<'_>]) -> Result<()> {
    if removals.iter().all(|removal| removal.recorded.is_none()) {
        return Ok(());
    }
    if cluster.observed.etcd.is_none() || cluster.observed.api.is_none() {
        return Err(Error::failed("no host can be removed while etcd or the API does not answer")
            .help("see `kpush status`, and mend the masters first"));
    }
    let staying: Vec<&EtcdMember> = etcd::remaining(cluster, removals).filter(|member| !member.learner).collect();
    let is_up = |member: &&&EtcdMember| {
        cluster.masters().any(|target| {
            peer_url(target.member.node_ip()) == member.peer_url && target.state.health.passes(&Check::Etcd)
        })
    };
    let (healthy, need) = (staying.iter().filter(is_up).count(), staying.len() / 2 + 1);
    if healthy < need {
        let down: Vec<String> = staying.iter().filter(|member| !is_up(member)).map(|member| member.label()).collect();
        return Err(Error::failed(format!("this removal would lose etcd's quorum: of the {} members that stay it takes {need}, and {healthy} would be healthy", staying.len()))
            .evidence(if down.is_empty() { String::new() } else { format!("down: {}", down.join(", ")) })
            .help("bring the masters that are down back, or remove them first with --dead"));
    }
    Ok(())
}

/// Adds the turn that runs the leaving nodes' hooks and drains them. If it fails, they are put back.
pub fn drain(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &mut Graph) {
    let mut part = evictions(cluster, run);
    hooks::add_to_removal(cluster, graph, run.removals, &mut part);
    if !part.steps.is_empty() {
        let turn = Turn { needs: graph.prerequisites.clone(), parts: vec![part], disrupts: true, ..Turn::default() };
        graph.prerequisites = BTreeSet::from([graph.plan.push(turn)]);
    }
}

/// The steps that cordon and drain the leaving nodes, with the undo that uncordons them.
fn evictions(cluster: &ClusterView<'_>, run: &RunOptions<'_>) -> Part {
    let Drain::Evict(eviction) = run.drain else { return Part::default() };
    // A node that is not Ready is not drained, since its pods would never finish terminating. They go with its Node.
    let live = run.removals.iter().filter(|removal| removal.target.is_some() && !removal.begun);
    let nodes: Vec<_> =
        live.map(|removal| removal.name).filter(|name| cluster.node(name).is_some_and(|node| node.ready)).collect();
    if nodes.is_empty() {
        return Part::default();
    }
    // Cordon every node first, so that no pod moves to a node that is about to leave too.
    let cordons =
        nodes.iter().map(|name| step(Phase::Node, ApiAction::Cordon((*name).clone()), "it takes no new pods"));
    let drains = nodes
        .iter()
        .map(|name| step(Phase::Node, turn::drain_action(cluster, name, eviction), "it is leaving the cluster"));
    let undo = nodes.iter().map(|name| step(Phase::Node, ApiAction::Uncordon((*name).clone()), "undo"));
    Part { steps: cordons.chain(drains).collect(), on_failure: Recovery::Undo(undo.collect()) }
}

/// Adds the turns that take each host out of etcd, delete its Node and wipe it, one host after another. Hosts without a
/// healthy etcd go first, since they add nothing to the quorum.
pub fn remove(cluster: &ClusterView<'_>, removals: &[Removal<'_>], graph: &mut Graph) {
    let mut ordered = Vec::from_iter(removals);
    ordered.sort_by_key(|removal| is_healthy(removal));
    let follows: BTreeSet<usize> = (0..graph.plan.turns.len()).collect();
    for removal in ordered {
        let name = removal.name;
        if let Some(place) = cluster.decided.and_then(|decided| decided.record.snapshot_on(name)) {
            graph.note(format!("the etcd snapshot {place} goes with its host; copy it first if you want it"));
        }
        let mut steps = Vec::new();
        if let Some(member) = member(cluster, removal) {
            let need = etcd::remaining(cluster, removals).filter(|member| !member.learner).count() / 2 + 1;
            let others = cluster.masters().map(|target| target.member.name.clone()).collect();
            steps.push(step(
                Phase::Etcd,
                Action::Guard(Guard::Masters { others, check: Check::Etcd, need }),
                &format!("{need} of them must be healthy"),
            ));
            steps.push(step(
                Phase::Etcd,
                ApiAction::RemoveMember { name: member.label(), id: member.id },
                "its master is leaving",
            ));
        }
        if cluster.node(name).is_some() {
            steps.push(step(Phase::Node, ApiAction::DeleteNode(name.clone()), "it is leaving the cluster"));
        }
        let record = cluster.decided.map(|decided| &decided.record);
        steps.extend(removal.target.iter().flat_map(|target| wipe(cluster, target, record)));
        if !steps.is_empty() {
            let turn = Turn {
                host: removal.target.is_some().then(|| name.clone()),
                needs: graph.prerequisites.clone(),
                follows: follows.clone(),
                parts: vec![Part::plain(steps)],
                batch: None,
                disrupts: true,
            };
            graph.prerequisites = BTreeSet::from([graph.plan.push(turn)]);
        }
    }
}

/// The steps that remove what the host's stamps own, and what their services made. The keys go early, before steps that
/// may keep failing. What kpush's login depends on and the stamps go last, so that a wipe that stops can be finished.
pub fn wipe(cluster: &ClusterView<'_>, target: &TargetHost<'_>, record: Option<&Record>) -> Vec<Step> {
    let state = target.state;
    // A host with nothing of kpush's has been wiped already, or reinstalled for another job.
    let has_files = [STAMPS_FOLDER, KEYS_PATH, approval::PATH].into_iter().any(|path| target.has(path));
    if state.stamps.is_empty() && state.store.is_empty() && !has_files {
        return Vec::new();
    }
    let stamped: Vec<(&Arc<Playbook>, &Stamp)> = target
        .retiring
        .iter()
        .rev()
        .filter_map(|playbook| Some((playbook, state.stamps.get(&playbook.name)?)))
        .collect();
    let had = |wanted: fn(&Playbook) -> bool| stamped.iter().any(|(playbook, _)| wanted(playbook));
    let mut steps = Vec::new();
    if stamped.iter().any(|(playbook, _)| duty::of(playbook, target).contains(&Duty::ApiServer)) {
        steps.push(step(Phase::Host, HostAction::Halt, "its clients must not wait for a server that has no etcd"));
    }
    let (mut users, mut login_access, mut accounts) = (Vec::new(), Vec::new(), Vec::new());
    for (playbook, stamp) in &stamped {
        let Change { mut work, seal, .. } = Change::retire(cluster, target, playbook, stamp);
        accounts.extend(seal.into_iter().filter(|step| !step.action.is_bookkeeping()));
        login_access.extend(work.extract_if(.., |step| is_way_in(step)));
        if playbook.origin == Origin::User { &mut users } else { &mut steps }.extend(work);
    }

    // Prefer the record's network, as the inventory may have been edited since the install. There may be no record if
    // the host only ever got a user's playbook.
    let network = &cluster.inventory.network;
    let (engine, pods) =
        record.map_or((network.engine, network.pods), |record| (record.settings.engine, record.settings.pods));
    let node = had(|playbook| playbook.ensures(Ensure::Node));
    let remains = [
        target.has(KEYS_PATH).then_some((Remains::Keys, "they must go while kpush can still log in")),
        node.then_some((Remains::Pods, "kpush's kubelet and kube-proxy made them")),
        (node || had(|playbook| playbook.phase == Phase::Network && playbook.origin != Origin::User))
            .then_some((Remains::Network { engine, pods }, "its interfaces, routes and rules, if kpush installed it")),
        had(|playbook| playbook.ensures(Ensure::EtcdMember)).then_some((Remains::Etcd, "it is no member any more")),
    ];
    let name = &target.member.name;
    let loss = Loss::new(Flag::Command, name, format!("all that the cluster has on {name}"));
    let wipe = |(remains, reason)| step(Phase::Host, HostAction::Wipe(remains), reason).losing([loss.clone()]);
    steps.extend(remains.into_iter().flatten().map(wipe));
    steps.extend(users);
    let (units, files): (Vec<Step>, Vec<Step>) =
        login_access.into_iter().partition(|step| matches!(step.action, Action::Host(HostAction::GiveBack(..))));
    steps.extend(files);
    steps.extend(units.first().map(|_| step(Phase::Host, HostAction::DaemonReload, "sshd's unit may have changed")));
    steps.extend(units);
    steps.extend(accounts);
    steps.push(wipe((Remains::State, "nothing else of kpush's is left")));
    steps
}

/// Whether the step takes away something that kpush's own login may depend on.
fn is_way_in(step: &Step) -> bool {
    const PARTS: [&str; 7] = ["/ssh", "/.ssh/", "authorized_keys", "/sudo", "/pam.d/", "/etc/security/", "/sssd/"];
    match &step.action {
        Action::Host(HostAction::Remove(path) | HostAction::Block { path, .. }) => {
            PARTS.iter().any(|part| path.contains(part))
        }
        Action::Host(HostAction::GiveBack(_, unit)) => is_sshd(unit),
        _ => false,
    }
}
