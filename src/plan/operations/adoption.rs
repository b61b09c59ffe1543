//! Plans the takeover of kubeadm's cluster. All that only saves or adds comes first, on every host. Each host then has
//! one turn with one undo, so that it is either kubeadm's or kpush's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::{Value, json};

use super::backups;
use crate::error::Result;
use crate::inventory::Role;
use crate::kubeadm::takeover::{
    ARCHIVE_PATH, BACKUP, KUBELET, PROXY, PROXY_LABEL, Proxy, REPLACING, Takeover, is_untaken, is_untouched,
    saved_paths,
};
use crate::names::HostName;
use crate::plan::diff::change::Change;
use crate::plan::graph::Graph;
use crate::plan::rollout::{self, Work};
use crate::plan::{
    Action, ApiAction, ClusterView, Dependents, Drain, Gate, HostAction, Intent, Part, Recovery, Restarts, RunOptions,
    Step, TargetHost, Turn, add_rollouts,
};
use crate::playbook::Phase;
use crate::probe::authority::{Awaited, Reader};
use crate::probe::health::Check;
use crate::probe::objects::ObjectName;
use crate::render::{Content, Visibility};
use crate::state::Member;
use crate::state::encryption;
use crate::state::record::Adoption;

/// The playbooks that replace nothing of kubeadm's, and that those which do depend on.
const ADDING: [&str; 7] = ["host", "host.forwarding", "pki", "kubectl", "cni", "images", "haproxy"];
/// Long enough for a controller manager that has just restarted to become the leader, and to delete a pod.
const POD_TIMEOUT: Duration = Duration::from_mins(3);

fn step(action: impl Into<Action>, reason: &str) -> Step {
    Step::new("adoption", Phase::Pki, action, reason)
}

fn push(graph: &mut Graph, host: Option<&HostName>, needs: BTreeSet<usize>, steps: Vec<Step>) -> usize {
    graph.plan.push(Turn { host: host.cloned(), needs, parts: vec![Part::plain(steps)], ..Turn::default() })
}

/// The turns to wait for in order to follow all so far. They are those that no other waits for.
fn everything(graph: &Graph) -> BTreeSet<usize> {
    let awaited = BTreeSet::from_iter(graph.plan.turns.iter().flat_map(|turn| &turn.needs));
    (0..graph.plan.turns.len()).filter(|id| !awaited.contains(id)).collect()
}

/// Plans to save kubeadm's files on each host, before anything else is written there.
pub fn save_files(cluster: &ClusterView<'_>, takeover: &Takeover, graph: &mut Graph) {
    let is_unsaved = |target: &&TargetHost<'_>| takeover.untouched.contains_key(&target.member.id);
    for target in cluster.targets.iter().filter(is_unsaved) {
        let save = step(
            HostAction::Archive { to: ARCHIVE_PATH, paths: saved_paths() },
            "kubeadm's files, unless an earlier run has saved them",
        );
        let turn = push(graph, Some(&target.member.name), BTreeSet::new(), vec![save]);
        graph.prerequisites.insert(turn);
    }
}

/// Takes out of `changes` those that the takeover is made of, and plans them.
pub fn take_hosts(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    takeover: &Takeover,
    graph: &mut Graph,
    changes: &mut [Vec<Change>],
) -> Result<()> {
    prepare(cluster, takeover, graph);
    graph.prerequisites = everything(graph);
    // All that follows needs the API, which may be down until a master that an earlier run left halfway is finished.
    let is_halfway = |target: &TargetHost<'_>| {
        target.member.host.role == Role::Master && is_untaken(target.state) && !is_untouched(target.state)
    };
    add_turns(cluster, run, takeover, graph, changes, is_halfway)?;
    add_rollouts(cluster, run, graph, changes, |_, change| ADDING.contains(&change.playbook.name.as_str()))?;
    confine_proxy(cluster, takeover, graph);
    spread_dns(cluster, takeover, graph, changes);
    graph.prerequisites = everything(graph);
    add_turns(cluster, run, takeover, graph, changes, |_| true)
}

/// Plans the turn of each host that `now` accepts. All later turns wait for these.
fn add_turns(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    takeover: &Takeover,
    graph: &mut Graph,
    changes: &mut [Vec<Change>],
    now: impl Fn(&TargetHost<'_>) -> bool,
) -> Result<()> {
    let mut all = Vec::new();
    for (target, changes) in cluster.targets.iter().zip(changes).filter(|(target, _)| now(target)) {
        let place = |change: &Change| REPLACING.iter().position(|name| *name == change.playbook.name);
        let mut own = Vec::from_iter(changes.extract_if(.., |change| place(change).is_some()));
        own.sort_by_key(place);
        for proxy in own.iter_mut().filter(|it| it.playbook.name == PROXY && takeover.proxy != Proxy::NotTaken) {
            let gate = Gate { checks: [Check::NoPod(PROXY)].into(), timeout: POD_TIMEOUT, ..Gate::default() };
            let leaves = label(&target.member.name, Value::Null, "kubeadm's kube-proxy leaves it; its rules stay");
            proxy.work.splice(0..0, [leaves, step(Action::Gate(gate), "two must not run at once")]);
        }
        all.extend((!own.is_empty()).then_some(Work { target, changes: own }));
    }
    let first = graph.plan.turns.len();
    // The new kubelet is of the same minor and has the same settings, so it finds the pods and leaves them running.
    rollout::add(cluster, &RunOptions { drain: Drain::Skip, ..*run }, graph, all)?;
    let by_name = BTreeMap::from_iter(cluster.targets.iter().map(|target| (&target.member.name, target)));
    for Turn { host, parts, .. } in &mut graph.plan.turns[first..] {
        let Some(target) = host.as_ref().and_then(|name| by_name.get(name)) else { continue };
        // The pod that `spread_dns` moves may be on a host whose turn comes before this one, or after it.
        if let Some(wait) = await_dns(takeover).filter(|_| takeover.dns.iter().any(|pod| is_on(pod, target))) {
            parts.insert(0, Part::plain(vec![wait.clone()]));
            parts.push(Part::plain(vec![wait]));
        }
        for part in parts {
            ask_for_node_last(&mut part.steps);
            if let Recovery::Undo(steps) = &mut part.on_failure {
                ask_for_node_last(steps);
                bring_proxy_back(steps, target, takeover);
            }
        }
    }
    graph.prerequisites = everything(graph);
    Ok(())
}

/// Plans the files that an undo needs, and the backup of etcd.
fn prepare(cluster: &ClusterView<'_>, takeover: &Takeover, graph: &mut Graph) {
    for target in cluster.targets {
        let Some(files) = takeover.untouched.get(&target.member.id) else { continue };
        let mut steps = Vec::from_iter(files.iter().map(|file| {
            let content = Content { text: file.text.as_str().into(), visibility: Visibility::Generated };
            let (path, owner) = (file.path.clone(), "root:root".to_owned());
            step(HostAction::Write { path, content, mode: 0o600, owner, diff: None }, file.reason)
        }));
        let mut programs = target.desired.iter().flat_map(|desired| &desired.programs);
        if let Some(etcdctl) = programs.find(|program| takeover.is_beginning && program.path.ends_with("/etcdctl")) {
            let install = HostAction::Install { path: etcdctl.path.clone(), digest: etcdctl.blob.digest.clone() };
            steps.extend([step(install, "it takes the snapshot"), backups::keep(BACKUP, "nothing has changed yet")]);
        }
        let name = &target.member.name;
        let staged = graph.staged.get(name).into_iter().flatten();
        let needs = graph.prerequisites.iter().chain(staged).copied().collect();
        push(graph, Some(name), needs, steps);
    }
}

fn label(node: &HostName, value: Value, reason: &str) -> Step {
    let node = ObjectName { kind: "Node".to_owned(), namespace: None, name: node.to_string() };
    step(ApiAction::Patch(node, json!({ "metadata": { "labels": { PROXY_LABEL: value } } })), reason)
}

/// Whether kpush's own kube-proxy has ever passed its gate on the host.
fn has_own_proxy(member: &Member<'_>) -> bool {
    let good = member.state.and_then(|state| state.stamps.get(PROXY)?.good());
    good.is_some_and(|good| !good.units.is_empty())
}

/// Plans to tie kubeadm's DaemonSet to a label, so that it can leave one node at a time. None of its pods restarts.
fn confine_proxy(cluster: &ClusterView<'_>, takeover: &Takeover, graph: &mut Graph) {
    if takeover.proxy != Proxy::OnEveryNode {
        return;
    }
    let served = cluster.members.iter().filter(|member| !has_own_proxy(member));
    let mut steps =
        Vec::from_iter(served.map(|it| label(&it.name, json!("yes"), "it has kubeadm's kube-proxy until its turn")));
    let patch = json!({ "spec": {
        "updateStrategy": { "type": "OnDelete", "rollingUpdate": null },
        "template": { "spec": { "nodeSelector": { PROXY_LABEL: "yes" } } },
    } });
    steps.push(step(ApiAction::Patch(Proxy::name(), patch), "it runs only on nodes with that label"));
    push(graph, None, everything(graph), steps);
}

fn is_on(pod: &Reader, target: &TargetHost<'_>) -> bool {
    pod.node == target.member.name.as_str()
}

/// The step that waits until CoreDNS has as many Ready pods as now, or None if it has no pod to spare.
fn await_dns(takeover: &Takeover) -> Option<Step> {
    let [pod, _, ..] = &takeover.dns[..] else { return None };
    let (_, owner) = pod.owner.clone()?;
    let count = takeover.dns.iter().filter(|it| it.owner == pod.owner).count();
    let awaited = Awaited::Ready { owner, count, like: pod.name.clone() };
    Some(step(Action::Until { awaited, timeout: POD_TIMEOUT }, "a kubelet's start takes its pods out of the Service"))
}

/// Plans to move one pod of CoreDNS if all are on a host that has its turn in this run, as kubeadm leaves them on the
/// first master. A kubelet that starts marks its pods as not Ready until it has probed them again.
fn spread_dns(cluster: &ClusterView<'_>, takeover: &Takeover, graph: &mut Graph, changes: &[Vec<Change>]) {
    let (Some(pod), Some(wait)) = (takeover.dns.last(), await_dns(takeover)) else { return };
    let has_all = |(target, changes): (&TargetHost<'_>, &Vec<Change>)| {
        changes.iter().any(|change| change.playbook.name == KUBELET) && takeover.dns.iter().all(|it| is_on(it, target))
    };
    if cluster.members.len() > 1 && cluster.targets.iter().zip(changes).any(has_all) {
        let (version, timeout) = (cluster.release.eviction_version, POD_TIMEOUT);
        let evict = ApiAction::Evict { pod: pod.name.clone(), uid: pod.uid.clone(), version, timeout };
        let steps = vec![step(evict, &format!("all of CoreDNS is on {}", pod.node)), wait];
        push(graph, None, everything(graph), steps);
    }
}

/// Leaves the Node to the last gate that asks for it, as the API server comes after the kubelet in a turn and its undo.
fn ask_for_node_last(steps: &mut [Step]) {
    let nodes = steps.iter_mut().filter_map(|step| match &mut step.action {
        Action::Gate(Gate { node: node @ Some(_), .. }) => Some(node),
        _ => None,
    });
    nodes.rev().skip(1).for_each(|node| *node = None);
}

/// Makes a turn's undo give the node kubeadm's kube-proxy again.
fn bring_proxy_back(steps: &mut Vec<Step>, target: &TargetHost<'_>, takeover: &Takeover) {
    let stamps = steps.iter().position(|step| matches!(step.action, Action::Host(HostAction::Stamp { .. })));
    if let Some(place) = stamps.filter(|_| takeover.proxy != Proxy::NotTaken && !has_own_proxy(target.member)) {
        steps.insert(place, label(&target.member.name, json!("yes"), "undo"));
    }
}

/// Plans the end of the present stage, if this run leaves none of its work undone. Otherwise notes what is left.
pub fn advance(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &mut Graph) {
    let Some((decided, stage)) = cluster.decided.and_then(|decided| Some((decided, decided.record.adoption?))) else {
        return;
    };
    let is_up = run.intent == Intent::Converge && run.restarts == Restarts::Allowed && !run.only_keys;
    let answered = BTreeSet::from_iter(cluster.targets.iter().map(|target| &target.member.name));
    let mut needed =
        decided.after_removals.hosts.iter().filter(|(_, host)| stage == Adoption::Hosts || host.role == Role::Master);
    let is_complete = is_up && run.scope.is_whole() && needed.all(|(name, _)| answered.contains(name));
    let (mut steps, next) = (Vec::new(), (stage == Adoption::Hosts).then_some(Adoption::Closing));
    match (stage, run.takeover) {
        (Adoption::Hosts, Some(takeover)) if is_complete => {
            let prune = ApiAction::Prune(Proxy::name(), Dependents::Deleted);
            steps.extend((takeover.proxy != Proxy::NotTaken).then(|| step(prune, "every node has kpush's kube-proxy")));
            // A restore can bring the label back to a node that has had its turn.
            let is_labelled =
                |it: &&Member<'_>| cluster.node(&it.name).is_some_and(|node| node.labels.contains_key(PROXY_LABEL));
            let labelled = cluster.members.iter().filter(is_labelled).filter(|member| has_own_proxy(member));
            steps.extend(labelled.map(|member| label(&member.name, Value::Null, "nothing selects the label any more")));
            let outage = if cluster.masters().count() == 1 { ", and so takes the API away once more" } else { "" };
            graph.note(format!(
                "a second plan follows, for what needs every host: encrypted Secrets and verified kubelets. \
                 It restarts each API server{outage}"
            ));
        }
        (Adoption::Closing, _) if is_complete => {
            let own = encryption::own_file(&decided.keys);
            let mut files = cluster.masters().flat_map(|target| target.desired).flat_map(|desired| &desired.files);
            let rewrite = ApiAction::RewriteSecrets { prefix: encryption::stored_prefix(&decided.keys) };
            let is_own = files.any(|file| file.path == encryption::PATH && *file.content.text == own);
            steps.extend(is_own.then(|| step(rewrite, "those from before the adoption are not encrypted")));
        }
        _ => return graph.note(format!("{}; {}, with every host", Adoption::UNFINISHED, Adoption::ADVICE)),
    }
    if !steps.is_empty() {
        push(graph, None, everything(graph), steps);
    }
    graph.prerequisites = everything(graph);
    graph.revise(|record, plan, needs| record.adopted(cluster, plan, needs, next));
    graph.plan.has_sequel = next.is_some();
}
