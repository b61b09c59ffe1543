//! Gives each add-on, and each other playbook of objects in the cluster, its turn. A step that would
//! lose data or overwrite someone else's object carries that loss, and so needs a flag.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::dns::{self, DnsChange};
use super::overwrite::SecretLoss;
use super::prune::{self, Removals};
use super::releases::{Planner, Steps, Surveys};
use super::{apply, units};
use crate::plan::graph::Graph;
use crate::plan::{Action, AllowedLosses, ClusterView, Loss, Part, RunOptions, Step, Turn};
use crate::playbook::{HELM_PLAYBOOK, Origin, Phase, Playbook, Service};
use crate::probe::cluster::Api;
use crate::probe::objects::ObjectName;
use crate::render::Manifest;

const ADDON_TIMEOUT: Duration = Duration::from_mins(5);

/// The manifests within the scope, with the losses that applying them may cause and those that the operator allows.
pub struct Manifests<'a> {
    pub all: &'a [Manifest],
    /// The Secrets that would lose a value, by their names in the manifests.
    pub secrets: &'a BTreeMap<ObjectName, SecretLoss>,
    /// The releases that may have to change.
    pub surveys: &'a Surveys,
    pub allowed: &'a AllowedLosses,
    pub without_flag: WithoutFlag,
}

/// What becomes of a change to an add-on or a token that needs a flag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WithoutFlag {
    /// The change is planned, and the plan is refused without the flag.
    #[default]
    Refused,
    /// The command is about something else and takes no such flag, so the change is only reported.
    LeftOut,
}

/// How applying an object treats an existing object of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applying {
    /// The manifest's fields win, and the fields that others have set stay.
    Merge,
    /// Like `Merge`, but the planner could not read the object, so the step first checks that applying loses nothing.
    LookFirst,
    /// Like `LookFirst`, but a change to the running CoreDNS is left for a run that can plan its gate and its undo.
    LookFirstAtDns,
    /// The object is replaced, so only the manifest's fields are left.
    Replace,
    /// Like `Merge`, but under Helm's name, since the object is part of a release.
    AsHelm,
}

/// How long the playbook's objects may take to become ready, or to go.
pub fn timeout(cluster: &ClusterView<'_>, playbook: &Playbook) -> Duration {
    match playbook.origin {
        Origin::Addon => playbook.gate.timeout.or(cluster.inventory.rollout.gate_timeout).unwrap_or(ADDON_TIMEOUT),
        _ => units::timeout(cluster.inventory, playbook),
    }
}

/// The flags that `steps` need, if the command takes none and must leave the steps out.
fn missing_flags(manifests: &Manifests<'_>, steps: &[&[Step]]) -> Option<String> {
    let losses = steps.iter().copied().flatten().flat_map(|step| &step.losses);
    let flags = BTreeSet::from_iter(losses.filter_map(Loss::advice));
    (manifests.without_flag == WithoutFlag::LeftOut && !flags.is_empty()).then(|| Vec::from_iter(flags).join(" "))
}

/// Adds a turn for each playbook of cluster objects whose phase `chosen` accepts. Each turn waits for the API servers
/// and the network, and an add-on's turn also waits for the playbooks before it.
pub fn add(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    graph: &mut Graph,
    manifests: &Manifests<'_>,
    chosen: impl Fn(Phase) -> bool,
) {
    let on_masters =
        |playbook: &Playbook| playbook.gate.check == Some(Service::ApiServer) || playbook.name == HELM_PLAYBOOK;
    let mut servers: BTreeSet<usize> = (cluster.library.playbooks.iter().filter(|playbook| on_masters(playbook)))
        .flat_map(|playbook| cluster.masters().filter_map(|target| graph.turn_of(&target.member.name, &playbook.name)))
        .collect();
    // Wait for the record too. It must list a kind before an object of that kind exists, and have the digest of a
    // Secret's value before that value is replaced.
    servers.extend(&graph.prerequisites);
    // Pods wait until every node's turn has ended, so that replicas spread, but a failed node does not hold them up.
    let nodes: BTreeSet<usize> = (0..graph.plan.turns.len()).collect();
    let nothing = Api::default();
    let api = cluster.observed.api.as_ref().unwrap_or(&nothing);
    let removals = Removals::new(cluster, run, manifests, api);

    let gone = prune::gone(cluster.library, api, manifests.surveys);
    let known = cluster.library.playbooks.iter().filter(|playbook| playbook.is_of_cluster());
    let (mut planned, mut early) = (Vec::new(), Vec::new());
    for playbook in gone.iter().chain(known).filter(|it| chosen(it.phase) && run.scope.has_cluster_playbook(it)) {
        if let Some(policy) = api.around.against_dns.first().filter(|_| playbook.name == dns::PLAYBOOK) {
            graph.note(format!("coredns is left as it is, as {policy} would block its new port; see `kpush plan`"));
            continue;
        }
        // Data from before an adoption has kubeadm's CoreDNS, which only `up --adopt` takes over.
        let is_kubeadms = run.takeover.is_none() && cluster.decided.is_some_and(|it| it.record.has_kubeadm_hosts());
        if is_kubeadms && playbook.name == dns::PLAYBOOK {
            continue;
        }
        let manifest = manifests.all.iter().find(|manifest| manifest.playbook.name == playbook.name);
        let planner = Planner { cluster, manifests, playbook, timeout: timeout(cluster, playbook) };
        let dns = manifest.filter(|_| playbook.name == dns::PLAYBOOK);
        let dns = dns.map(|manifest| DnsChange::new(&planner, run.restarts, manifest, api));
        let Steps { steps, disrupts, note } = match manifest {
            _ if let Some(dns) = &dns => dns.steps(),
            Some(Manifest { chart: Some(chart), .. }) => planner.install(chart, run.restarts),
            Some(manifest) => apply::steps(cluster, run.restarts, manifests, manifest, api, planner.timeout),
            None => Steps::default(),
        };
        note.into_iter().for_each(|note| graph.note(note));
        let removal = removals.of(graph, &planner);
        if !removal.after.is_empty() && playbook.name == "network.policy" {
            graph.note("each node keeps its last rules for NetworkPolicy until `kpush reboot`".to_owned());
        }
        if let Some(flags) = missing_flags(manifests, &[&removal.early, &removal.before, &steps, &removal.after]) {
            graph.note(format!("{} is left as it is, as its change needs `kpush up {flags}`", playbook.name));
            continue;
        }
        early.extend(removal.early);
        let disrupts = disrupts || !removal.before.is_empty() || !removal.after.is_empty();
        let gated = dns.and_then(|dns| dns.gated(&removal.after));
        let parts = gated.unwrap_or_else(|| vec![Part::plain([removal.before, steps, removal.after].concat())]);
        planned.push((playbook, manifest, parts, disrupts));
    }

    let mut earlier = BTreeSet::new();
    if !early.is_empty() {
        let (needs, parts) = (&servers | &graph.network, vec![Part::plain(early)]);
        servers.insert(graph.plan.push(Turn { needs, parts, disrupts: true, ..Turn::default() }));
    }
    for (playbook, manifest, parts, disrupts) in planned {
        let steps = || parts.iter().flat_map(|part| &part.steps);
        let has_pods = steps().any(|step| matches!(step.action, Action::Await { .. } | Action::Helm(_)));
        let mut turn = BTreeSet::new();
        if steps().next().is_some() {
            let mut needs = &servers | &graph.network;
            needs.extend(earlier.iter().filter(|_| playbook.origin == Origin::Addon));
            turn.insert(graph.plan.push(Turn {
                needs,
                follows: if has_pods { nodes.clone() } else { BTreeSet::new() },
                disrupts,
                parts,
                ..Turn::default()
            }));
        }
        earlier.extend(&turn);
        if playbook.phase == Phase::Network {
            graph.network.extend(&turn);
        }
        if let Some(record_writer) = graph.record_writer.as_mut().filter(|_| playbook.name == dns::PLAYBOOK) {
            record_writer.dns_passed(cluster, &mut graph.plan, turn.clone());
        }
        if let (Some(record_writer), Some(artifact)) =
            (&mut graph.record_writer, manifest.and(playbook.fetched.as_ref()))
        {
            record_writer.commit(cluster, run, &mut graph.plan, artifact, turn);
        }
    }
}
