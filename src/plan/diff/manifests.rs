//! Plans what to apply, await and prune among kpush's objects in the cluster, and in which order. A step that would
//! lose data or overwrite someone else's object carries that loss, and so needs a flag.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::Value;

use super::overwrite::{self, SecretLoss};
use super::{prune, units};
use crate::inventory::Engine;
use crate::plan::graph::Graph;
use crate::plan::{
    Action, AllowedLosses, ApiAction, ClusterView, Flag, Log, Loss, Part, Restarts, RunOptions, Step, Turn,
};
use crate::playbook::{Library, Origin, Phase, Playbook, Service};
use crate::probe::cluster::Api;
use crate::probe::objects::{CRD, NAMESPACE, Object, ObjectName};
use crate::render::Manifest;

const ADDON_TIMEOUT: Duration = Duration::from_mins(5);

/// The manifests within the scope, with the losses that applying them may cause and those that the operator allows.
pub struct Manifests<'a> {
    pub all: &'a [Manifest],
    /// The Secrets that would lose a value, by their names in the manifests.
    pub secrets: &'a BTreeMap<ObjectName, SecretLoss>,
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
    /// The object is replaced, so only the manifest's fields are left.
    Replace,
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
    let control_plane =
        cluster.library.playbooks.iter().filter(|playbook| playbook.gate.check == Some(Service::ApiServer));
    let mut servers: BTreeSet<usize> = control_plane
        .flat_map(|playbook| cluster.masters().filter_map(|target| graph.turn_of(&target.member.name, &playbook.name)))
        .collect();
    // Wait for the record too. It must list a kind before an object of that kind exists, and have the digest of a
    // Secret's value before that value is replaced.
    servers.extend(&graph.prerequisites);
    // Pods wait until every node's turn has ended, so that replicas spread, but a failed node does not hold them up.
    let nodes: BTreeSet<usize> = (0..graph.plan.turns.len()).collect();
    let nothing = Api::default();
    let api = cluster.observed.api.as_ref().unwrap_or(&nothing);
    let stale = prune::stale(cluster.library, run.scope, manifests.allowed, manifests.all, &api.objects);

    let gone = prune::gone(cluster.library, &api.objects);
    let known = cluster.library.playbooks.iter().filter(|playbook| playbook.is_of_cluster());
    let mut earlier = BTreeSet::new();
    for playbook in gone.iter().chain(known) {
        if !chosen(playbook.phase) || !run.scope.has_cluster_playbook(playbook) {
            continue;
        }
        if let Some(policy) = api.around.against_dns.first().filter(|_| playbook.name == "coredns") {
            graph.note(format!("coredns is left as it is, as {policy} would block its new port; see `kpush plan`"));
            continue;
        }
        let manifest = manifests.all.iter().find(|manifest| manifest.playbook.name == playbook.name);
        let mut steps =
            manifest.map(|manifest| apply(cluster, run.restarts, graph, manifests, manifest, api)).unwrap_or_default();
        let has_pods = steps.iter().any(|step| matches!(step.action, Action::Await { .. }));
        let pruning = prune::steps(cluster, run.restarts, graph, manifests, playbook, &stale);
        let disrupts = !pruning.is_empty();
        steps.extend(pruning);
        if disrupts && playbook.name == "network.policy" {
            graph.note("each node keeps its last rules for NetworkPolicy until `kpush reboot`".to_owned());
        }

        let flags: BTreeSet<String> = steps.iter().flat_map(|step| &step.losses).filter_map(Loss::advice).collect();
        if manifests.without_flag == WithoutFlag::LeftOut && !flags.is_empty() {
            let flags = Vec::from_iter(flags).join(" ");
            graph.note(format!("{} is left as it is, as its change needs `kpush up {flags}`", playbook.name));
            continue;
        }
        let mut turn = BTreeSet::new();
        if !steps.is_empty() {
            let mut needs = &servers | &graph.network;
            needs.extend(earlier.iter().filter(|_| playbook.origin == Origin::Addon));
            turn.insert(graph.plan.push(Turn {
                needs,
                follows: if has_pods { nodes.clone() } else { BTreeSet::new() },
                disrupts,
                parts: vec![Part::plain(steps)],
                ..Turn::default()
            }));
        }
        earlier.extend(&turn);
        if playbook.phase == Phase::Network {
            graph.network.extend(&turn);
        }
        if let (Some(record_writer), Some(artifact)) =
            (&mut graph.record_writer, manifest.and(playbook.fetched.as_ref()))
        {
            record_writer.commit(cluster, run, &mut graph.plan, artifact, turn);
        }
    }
}

/// An object that must be applied.
struct Due<'a> {
    name: ObjectName,
    wanted: &'a Value,
    live: Option<&'a Object>,
    why: Why,
}

/// Why an object must be applied. A step that applies several objects shows the reason that comes first here.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Why {
    Foreign,
    Changed,
    Stopped,
    Broken,
    Unseen,
    Missing,
}

impl Why {
    fn reason(self) -> &'static str {
        match self {
            Self::Foreign => "the cluster has one that kpush did not make",
            Self::Changed => "the manifest has changed",
            Self::Stopped => "it has been scaled to no pods",
            Self::Broken => "it has no pod, so any edit to it is undone",
            Self::Unseen => "the API could not be read",
            Self::Missing => "the cluster does not have it",
        }
    }

    fn applying(self) -> Applying {
        match self {
            Self::Unseen => Applying::LookFirst,
            Self::Broken => Applying::Replace,
            _ => Applying::Merge,
        }
    }
}

/// The object `wanted` with the reason to apply it, or None if the cluster's copy needs no change.
fn due<'a>(cluster: &ClusterView<'_>, restarts: Restarts, api: &'a Api, wanted: &'a Value) -> Option<Due<'a>> {
    let name = ObjectName::of(wanted);
    let (own, foreign) = (name.find(&api.objects), name.find(&api.around.same_named));
    // If the API could not be read, only a cluster that this run founds is known not to have the object.
    let has_past = cluster.decided.is_some_and(|decided| decided.record.founded || decided.record.restoring.is_some());
    let unread = cluster.observed.api.is_none() || api.around.unread.contains(&name.kind);
    let why = match own {
        Some(own) if !own.is(wanted) => Why::Changed,
        Some(own) if own.is_stopped_dns(wanted) => Why::Stopped,
        Some(own) if own.is_broken_dns() && cluster.has_ready_node() && restarts == Restarts::Allowed => Why::Broken,
        Some(_) => return None,
        None if foreign.is_some() => Why::Foreign,
        None if unread && has_past => Why::Unseen,
        None => Why::Missing,
    };
    Some(Due { name, wanted, live: own.or(foreign), why })
}

/// What applying the object would lose: a Secret's values, someone else's object or edits, or a StatefulSet's claims.
fn losses(library: &Library, manifests: &Manifests<'_>, playbook: &Playbook, due: &Due<'_>) -> Vec<Loss> {
    let Due { name, wanted, .. } = due;
    let mut losses = manifests.secrets.get(name).map(|lost| lost.losses(name)).unwrap_or_default();
    let Some(live) = due.live else { return losses };
    let whose = match due.why {
        Why::Foreign => Some("kpush did not make".to_owned()),
        // The built-in manifest changes only with a new kpush, which must not overwrite an edited Corefile unasked.
        Why::Changed if live.is_edited_corefile() && !library.replacements.iter().any(|it| it.contains("coredns")) => {
            Some("has been edited by hand (to keep the edit, put it in templates/coredns.yaml.j2)".to_owned())
        }
        // The add-on that owns the object may have been renamed, or may be a colleague's that this checkout lacks.
        _ if name.holds_data() && prune::is_gone(library, &live.playbook) => {
            Some(format!("is of the add-on {}", live.playbook))
        }
        _ => None,
    };
    if let Some(whose) = whose.filter(|_| overwrite::differs(live, wanted)) {
        let names = [name.spellings(), vec![name.name.clone(), playbook.name.clone()]].concat();
        let what = format!("{name}, which {whose}, and differs from the one in {}", playbook.name);
        losses.push(Loss { flag: Flag::TakeOver, names, what });
    }
    if overwrite::deletes_claims(live, wanted) {
        losses.push(prune::data_loss(name, format!("the claims that {name} deletes as it shrinks")));
    }
    losses
}

/// The steps that apply a manifest's due objects, namespaces and CRDs first, and wait for them to be ready.
fn apply(
    cluster: &ClusterView<'_>,
    restarts: Restarts,
    graph: &mut Graph,
    manifests: &Manifests<'_>,
    manifest: &Manifest,
    api: &Api,
) -> Vec<Step> {
    let playbook = &manifest.playbook;
    let due: Vec<Due<'_>> = manifest.objects.iter().filter_map(|object| due(cluster, restarts, api, object)).collect();
    let changes = due.iter().any(|due| due.why == Why::Changed || due.why == Why::Foreign);
    // CoreDNS is never deferred, since it must follow the number of nodes. A change to an add-on or the network may
    // restart its pods.
    let restarts_pods = changes && (playbook.origin == Origin::Addon || playbook.phase == Phase::Network);
    if restarts_pods && restarts == Restarts::Deferred {
        graph.note(format!(
            "{} has a change that may restart pods; `kpush up` or --converge-all applies it",
            playbook.name
        ));
        return Vec::new();
    }

    let step = |action: Action, reason: &str| Step::new(&playbook.name, playbook.phase, action, reason);
    let timeout = match playbook.origin {
        Origin::Addon => playbook.gate.timeout.or(cluster.inventory.rollout.gate_timeout).unwrap_or(ADDON_TIMEOUT),
        _ => units::timeout(cluster.inventory, playbook),
    };
    let log = if playbook.origin == Origin::Addon { Log::Withheld } else { Log::Shown };
    let due_names: BTreeSet<&ObjectName> = due.iter().map(|due| &due.name).collect();
    let awaited = |accepts: &dyn Fn(&ObjectName) -> bool, reason: &str| {
        // A run that defers restarts has another purpose, and must not fail on an add-on that was down already.
        let owed = |live: &Object| live.down && restarts == Restarts::Allowed;
        let unproven = |name: &ObjectName| due_names.contains(name) || name.find(&api.objects).is_some_and(owed);
        let names = manifest.objects.iter().map(ObjectName::of);
        let objects: Vec<ObjectName> = names.filter(|name| unproven(name) && accepts(name)).collect();
        Vec::from_iter((!objects.is_empty()).then(|| step(Action::Await { objects, timeout, log }, reason)))
    };
    let applied = |objects: Vec<&Due<'_>>| {
        let in_one_way = |how: Applying| {
            let objects = || objects.iter().filter(|due| due.why.applying() == how);
            let reason = objects().map(|due| due.why).min()?.reason();
            let diff: String = objects().filter_map(|due| Some(overwrite::diff(due.live?, due.wanted))).collect();
            let action = ApiAction::Apply {
                objects: objects().map(|due| due.wanted.clone()).collect(),
                server_side: cluster.release.server_side_apply,
                how,
                diff: (!diff.is_empty()).then(|| diff.into()),
            };
            Some(
                step(action.into(), reason)
                    .losing(objects().flat_map(|due| losses(cluster.library, manifests, playbook, due))),
            )
        };
        Vec::from_iter([Applying::Merge, Applying::Replace, Applying::LookFirst].into_iter().filter_map(in_one_way))
    };

    let (first, rest) = due.iter().partition(|due| [NAMESPACE, CRD].contains(&due.name.kind.as_str()));
    let pods_can_run = cluster.inventory.network.engine != Engine::None || cluster.has_ready_node();
    // Remove a Secret's dropped keys explicitly: applying leaves a key that another field manager shares, or that was
    // once applied as `stringData`.
    let drops = due.iter().filter(|due| due.live.is_some()).filter_map(|due| {
        let keys = manifests.secrets.get(&due.name).map(|lost| &lost.dropped).filter(|keys| !keys.is_empty())?;
        Some(step(ApiAction::DropKeys(due.name.clone(), keys.clone()).into(), "the manifest no longer has them"))
    });
    let steps = [
        applied(first),
        awaited(&|name| name.kind == CRD, "the API must serve it"),
        drops.collect(),
        applied(rest),
        awaited(&|name| name.needs_pods() && pods_can_run, "its pods must become available"),
    ];
    steps.into_iter().flatten().collect()
}
