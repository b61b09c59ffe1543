//! Plans which of a manifest's objects to apply, in which order, and what to wait for.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use super::manifests::{Applying, Manifests};
use super::releases::Steps;
use super::{dns, edits, overwrite, owners, prune};
use crate::plan::{Action, ApiAction, ClusterView, Flag, Log, Loss, Restarts, Step};
use crate::playbook::{Origin, Phase, Playbook};
use crate::probe::cluster::Api;
use crate::probe::objects::{CRD, NAMESPACE, Object, ObjectName};
use crate::probe::releases::ReleaseName;
use crate::probe::search::FIELD_MANAGER;
use crate::render::{Manifest, transient};

/// An object that must be applied.
struct Due<'a> {
    name: ObjectName,
    wanted: &'a Value,
    live: Option<&'a Object>,
    why: Why,
    leaves_release: bool,
}

/// Why an object must be applied. A step that applies several objects shows the reason that comes first here.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Why {
    Foreign,
    Changed,
    Reconfigured,
    Moved,
    Edited,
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
            Self::Reconfigured => "its pods must start on the new configuration",
            Self::Moved => "it has been part of a chart",
            Self::Edited => "it has been edited",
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

/// The objects of `manifest` that exist in another form than it wants, each as it would be applied.
pub fn changed(manifest: &Manifest, api: &Api) -> Vec<Value> {
    let changed = manifest.objects.iter().filter_map(|wanted| {
        let name = ObjectName::of(wanted);
        let live = api.live(&name)?;
        let is_due = !live.is_own() || !live.is(wanted) || owners::leaves_release(api, live, wanted);
        is_due.then(|| edits::without_filled(&live.body, wanted, FIELD_MANAGER))
    });
    changed.collect()
}

/// Whether `wanted` is a Job that deletes itself, and has been applied as it is now. If its namespace has gone, so has
/// whatever it made, and it runs again.
pub fn has_run(manifest: &Manifest, api: &Api, wanted: &Value) -> bool {
    let is_ledger = |object: &&Value| transient::is_ledger(&ObjectName::of(object));
    let Some(ledger) = manifest.objects.last().filter(is_ledger).filter(|_| transient::is_transient(wanted)) else {
        return false;
    };
    let is_its_lost_namespace = |name: ObjectName| {
        name.kind == NAMESPACE && wanted["metadata"]["namespace"] == name.name && api.live(&name).is_none()
    };
    let entry = |ledger: &Value| ledger["data"][transient::entry(wanted)].clone();
    ObjectName::of(ledger).find(&api.objects).is_some_and(|live| entry(&live.body) == entry(ledger))
        && !manifest.objects.iter().map(ObjectName::of).any(is_its_lost_namespace)
}

/// The object `wanted` with the reason to apply it, or None if the cluster's copy needs no change.
fn due<'a>(
    cluster: &ClusterView<'_>,
    restarts: Restarts,
    api: &'a Api,
    manifest: &Manifest,
    wanted: &'a Value,
) -> Option<Due<'a>> {
    let name = ObjectName::of(wanted);
    let (own, foreign) = (name.find(&api.objects), name.find(&api.around.same_named));
    let unread = cluster.observed.api.is_none() || api.around.unread.contains(&name.kind);
    let reconciles = cluster.inventory.addons.reconciles(&manifest.playbook.name);
    let live = own.or(foreign);
    let leaves_release = live.is_some_and(|live| owners::leaves_release(api, live, wanted));
    let why = match own {
        Some(own) if !own.is(wanted) => Why::Changed,
        Some(_) if leaves_release => Why::Moved,
        Some(own) if reconciles && !edits::edited(&own.body, wanted, FIELD_MANAGER).is_empty() => Why::Edited,
        Some(own) if own.is_stopped_dns(wanted) => Why::Stopped,
        Some(own) if own.is_broken_dns() && cluster.has_ready_node() && restarts == Restarts::Allowed => Why::Broken,
        Some(own) if dns::is_reconfigured(own, wanted) => Why::Reconfigured,
        Some(_) => return None,
        None if leaves_release => Why::Moved,
        None if foreign.is_some() => Why::Foreign,
        None if has_run(manifest, api, wanted) => return None,
        None if unread && cluster.has_past() => Why::Unseen,
        None => Why::Missing,
    };
    Some(Due { name, wanted, live, why, leaves_release })
}

/// What applying the object would lose: a Secret's values, someone else's object or edits, or a StatefulSet's claims.
fn losses(cluster: &ClusterView<'_>, manifests: &Manifests<'_>, playbook: &Playbook, due: &Due<'_>) -> Vec<Loss> {
    let (Due { name, wanted, .. }, library) = (due, cluster.library);
    let mut losses = manifests.secrets.get(name).map(|lost| lost.losses(name)).unwrap_or_default();
    let Some(live) = due.live else { return losses };
    let whose = match due.why {
        // A chart's object is kpush's own work, but the chart may have drawn its values.
        _ if let Some(release) = ReleaseName::of(&live.body).filter(|_| due.leaves_release) => {
            name.holds_data().then(|| format!("is of the release {release}"))
        }
        Why::Foreign => Some("kpush did not make".to_owned()),
        Why::Changed if live.is_edited_corefile() && cluster.inventory.dns.corefile.is_some() => {
            Some("has been edited by hand (to keep the edit, put it in the file that dns.corefile names)".to_owned())
        }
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
    losses.extend(overwrite::edited_secret(live, wanted).filter(|_| due.why == Why::Edited));
    losses.extend(overwrite::shrinking(live, wanted));
    losses
}

/// The steps that apply a manifest's due objects, namespaces and CRDs first, and wait for them to be ready.
pub fn steps(
    cluster: &ClusterView<'_>,
    restarts: Restarts,
    manifests: &Manifests<'_>,
    manifest: &Manifest,
    api: &Api,
    timeout: Duration,
) -> Steps {
    let playbook = &manifest.playbook;
    let due = Vec::from_iter(manifest.objects.iter().filter_map(|it| due(cluster, restarts, api, manifest, it)));
    let changes = due.iter().any(|due| matches!(due.why, Why::Changed | Why::Foreign | Why::Moved));
    // CoreDNS is never deferred, since it must follow the number of nodes. A change to an add-on or the network may
    // restart its pods.
    let restarts_pods = changes && (playbook.addon().is_some() || playbook.phase == Phase::Network);
    if restarts_pods && restarts == Restarts::Deferred {
        let note =
            format!("{} has a change that may restart pods; `kpush up` or --converge-all applies it", playbook.name);
        return Steps { note: Some(note), ..Steps::default() };
    }

    let step = |action: Action, reason: &str| Step::new(&playbook.name, playbook.phase, action, reason);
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
    let sent = |due: &Due<'_>| match due.live.filter(|_| !api.around.immutable.contains_key(&due.name)) {
        Some(live) => edits::without_filled(&live.body, due.wanted, FIELD_MANAGER),
        None => due.wanted.clone(),
    };
    let is_restoring = cluster.decided.is_some_and(|decided| decided.record.restoring.is_some());
    let applied = |objects: Vec<&Due<'_>>| {
        let in_one_way = |how: Applying| {
            let objects = || objects.iter().filter(|due| due.why.applying() == how);
            let reason = objects().map(|due| due.why).min()?.reason();
            let shown = objects().filter(|due| !transient::is_ledger(&due.name));
            let diff: String = shown.filter_map(|due| Some(overwrite::diff(due.live?, &sent(due)))).collect();
            // After a restore no pod is left that a change could break, so it may overwrite CoreDNS too.
            let spares = how == Applying::LookFirst && playbook.name == dns::PLAYBOOK && !is_restoring;
            let action = ApiAction::Apply {
                objects: objects()
                    .map(|due| if due.leaves_release { ReleaseName::unmarked(sent(due)) } else { sent(due) })
                    .collect(),
                server_side: cluster.release.server_side_apply,
                how: if spares { Applying::LookFirstAtDns } else { how },
                diff: (!diff.is_empty()).then(|| diff.into()),
                timeout,
            };
            let losses = objects().flat_map(|due| losses(cluster, manifests, playbook, due));
            Some(step(action.into(), reason).losing(losses))
        };
        Vec::from_iter([Applying::Merge, Applying::Replace, Applying::LookFirst].into_iter().filter_map(in_one_way))
    };
    // What cannot be changed in place is deleted first, and what is being deleted must have gone before it is made again.
    let cleared = |objects: &[&Due<'_>]| {
        let replaced = objects.iter().filter_map(|due| due.live.zip(api.around.immutable.get(&due.name)));
        let mut steps = Vec::from_iter(replaced.map(|(live, why)| {
            let (dependents, loss) = prune::replacement(&api.around, live);
            let deletion = ApiAction::Prune(ObjectName::of(&live.body), dependents);
            step(deletion.into(), &format!("it cannot be changed in place: {why}")).losing(loss)
        }));
        let goes =
            |name: &ObjectName| api.around.immutable.contains_key(name) || name.find(&api.around.leaving).is_some();
        let objects = Vec::from_iter(objects.iter().map(|due| due.name.clone()).filter(goes));
        steps.extend((!objects.is_empty()).then(|| step(Action::AwaitGone { objects, timeout }, "it is made again")));
        steps
    };

    let (ledger, objects): (Vec<_>, Vec<_>) = due.iter().partition(|due| transient::is_ledger(&due.name));
    let (first, rest): (Vec<_>, Vec<_>) =
        objects.into_iter().partition(|due| [NAMESPACE, CRD].contains(&due.name.kind.as_str()));
    // Remove a Secret's dropped keys explicitly: applying leaves a key that another field manager shares, or that was
    // once applied as `stringData`.
    let in_place = due.iter().filter(|due| due.live.is_some() && !api.around.immutable.contains_key(&due.name));
    let drops = in_place.filter_map(|due| {
        let keys = manifests.secrets.get(&due.name).map(|lost| &lost.dropped).filter(|keys| !keys.is_empty())?;
        Some(step(ApiAction::DropKeys(due.name.clone(), keys.clone()).into(), "the manifest no longer has them"))
    });
    let steps = [
        cleared(&first),
        applied(first),
        awaited(&|name| name.kind == CRD, "the API must serve it"),
        drops.collect(),
        cleared(&rest),
        applied(rest),
        applied(ledger),
        awaited(&|name| name.needs_pods() && cluster.pods_can_run(), "its pods must become available"),
    ];
    let disrupts = due.iter().any(|due| api.around.immutable.contains_key(&due.name));
    Steps { steps: steps.into_iter().flatten().collect(), disrupts, note: None }
}
