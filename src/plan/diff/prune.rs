//! Plans the deletion of kpush's objects that no manifest has any more. An object that holds or owns data is deleted
//! only when a flag names it, and what it owns stays, except for its pods.

use std::collections::BTreeSet;

use serde_json::Value;

use super::manifests::Manifests;
use super::overwrite;
use crate::plan::graph::Graph;
use crate::plan::{AllowedLosses, ApiAction, ClusterView, Flag, Loss, Restarts, Scope, Step};
use crate::playbook::release::Release;
use crate::playbook::{Library, Origin, Phase, Playbook};
use crate::probe::cluster::Api;
use crate::probe::objects::{CRD, NAMESPACE, Object, ObjectName, Objects};
use crate::probe::search;
use crate::render::Manifest;
use crate::render::secret::LAST_APPLIED;

/// What becomes of the objects that a deleted one owns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dependents {
    /// Kubernetes' garbage collector deletes the dependents.
    Deleted,
    /// The dependents stay, except for the pods, which are found by the uid `owner`.
    Kept { owner: String },
}

/// The add-ons that have objects in the cluster and have left the inventory.
pub fn gone(library: &Library, live: &Objects) -> Vec<Playbook> {
    let names: BTreeSet<&String> = live.values().map(|object| &object.playbook).collect();
    names.into_iter().filter(|name| is_gone(library, name)).map(|name| stand_in(name)).collect()
}

pub fn is_gone(library: &Library, playbook: &str) -> bool {
    library.get(playbook).is_none_or(|known| !known.is_of_cluster())
}

/// A placeholder playbook for an add-on that has left the inventory.
fn stand_in(name: &str) -> Playbook {
    Playbook { name: name.to_owned(), origin: Origin::Addon, phase: Phase::Addons, ..Playbook::default() }
}

fn wanted(manifests: &[Manifest]) -> BTreeSet<ObjectName> {
    let names = manifests.iter().flat_map(|manifest| &manifest.objects).map(ObjectName::of);
    names.flat_map(|name| name.in_cluster()).collect()
}

/// kpush's objects that a run within `scope` would delete. Namespaces, CRDs, volumes and claims outlive their manifest,
/// and are included only if `--delete-data` names them.
pub fn stale(
    library: &Library,
    scope: &Scope,
    allowed: &AllowedLosses,
    manifests: &[Manifest],
    live: &Objects,
) -> Objects {
    let wanted = wanted(manifests);
    let in_scope = |playbook: &str| match library.get(playbook).filter(|known| known.is_of_cluster()) {
        Some(known) => scope.has_cluster_playbook(known),
        None => scope.has_cluster_playbook(&stand_in(playbook)),
    };
    let goes = |name: &ObjectName| !name.outlives_its_manifest() || allowed.allow(&data_loss(name, String::new()));
    let stale = live.iter().filter(|(name, object)| !wanted.contains(name) && goes(name) && in_scope(&object.playbook));
    stale.map(|(name, object)| (name.clone(), object.clone())).collect()
}

pub fn data_loss(name: &ObjectName, what: String) -> Loss {
    Loss { flag: Flag::DeleteData, names: name.spellings(), what }
}

/// The steps that delete this playbook's share of `stale`.
pub fn steps(
    cluster: &ClusterView<'_>,
    restarts: Restarts,
    graph: &mut Graph,
    manifests: &Manifests<'_>,
    playbook: &Playbook,
    stale: &Objects,
) -> Vec<Step> {
    let mut own = Vec::from_iter(stale.iter().filter(|(_, object)| object.playbook == playbook.name));
    let Some(api) = cluster.observed.api.as_ref().filter(|_| !own.is_empty()) else { return Vec::new() };
    // Prune nothing if a kind could not be read, or a controller might go before a custom object that was missed.
    if restarts == Restarts::Deferred || !api.around.unread.is_empty() {
        graph.note(format!(
            "{} has objects that the inventory no longer has; they are left for a later `kpush up`",
            playbook.name
        ));
        return Vec::new();
    }
    // Delete custom resources first, while their controller can still act. Webhooks and API services go before the pods
    // that serve them, and namespaces go last.
    own.sort_by_key(|(name, _)| {
        let is_hook = name.kind.ends_with("registration.k8s.io");
        (!name.is_custom(), !is_hook, !name.runs_pods(), name.outlives_its_manifest(), name.kind == NAMESPACE)
    });

    let step = |name: &ObjectName, object: &Object, reason: &str| {
        let loss = loss_of(&cluster.release, api, name, object);
        let dependents =
            if loss.is_some() { Dependents::Kept { owner: search::uid(&object.body) } } else { Dependents::Deleted };
        Step::new(&playbook.name, playbook.phase, ApiAction::Prune(name.clone(), dependents), reason).losing(loss)
    };
    let whole = is_gone(cluster.library, &playbook.name).then(|| {
        Loss::new(
            Flag::DropAddon,
            &playbook.name,
            format!("the add-on {}, which is not in the inventory", playbook.name),
        )
    });
    let mut steps = Vec::new();
    for (name, object) in own {
        let contains = |inner: &ObjectName| contains(name, &object.body, inner);
        if let Some(needed) = [NAMESPACE, CRD]
            .contains(&name.kind.as_str())
            .then(|| wanted(manifests.all).into_iter().find(contains))
            .flatten()
        {
            graph.note(format!("{name} stays, as the inventory still has {needed}"));
            continue;
        }
        // Kubernetes would delete the contents of a namespace or CRD with it, and all that they own. So each one that
        // holds data gets its own step first.
        let inside = api.around.dependents.iter().filter(|(inner, _)| contains(inner) && inner.holds_data());
        let others = inside.filter(|(inner, _)| stale.get(inner).is_none_or(|other| other.playbook != playbook.name));
        steps.extend(others.map(|(inner, object)| step(inner, object, &format!("it cannot outlive {name}"))));
        let whole = whole.clone().filter(|_| !name.outlives_its_manifest());
        steps.push(step(name, object, "the inventory no longer has it").losing(whole));
    }
    steps
}

/// Whether `inner` is in the namespace `name`, or is of the kind that the CRD `name` defines.
fn contains(name: &ObjectName, body: &Value, inner: &ObjectName) -> bool {
    match (name.kind.as_str(), body["spec"]["names"]["kind"].as_str(), body["spec"]["group"].as_str()) {
        (NAMESPACE, ..) => inner.namespace.as_ref() == Some(&name.name),
        (CRD, Some(kind), Some(group)) => inner.kind == format!("{kind}.{group}"),
        _ => false,
    }
}

/// The data that deleting the object puts at stake, or None if it neither holds nor owns any.
fn loss_of(release: &Release, api: &Api, name: &ObjectName, object: &Object) -> Option<Loss> {
    let owned = Vec::from_iter(api.around.data_of(object).into_iter().map(ToString::to_string));
    let what = match owned.as_slice() {
        [] if has_others_keys(release, api, name, object) => format!("{name}, to which others have written"),
        [] if !name.holds_data() => return None,
        [] if name.kind == NAMESPACE => format!("{name}, with all that is in it"),
        [] => name.to_string(),
        owned => format!("{name}; what it owns stays: {}", owned.join(", ")),
    };
    Some(data_loss(name, what))
}

/// Whether the object is a ConfigMap to which someone other than kpush has written. Legacy Kubernetes does not track
/// who wrote a field, so there the object is compared with its last-applied annotation.
fn has_others_keys(release: &Release, api: &Api, name: &ObjectName, object: &Object) -> bool {
    if name.kind != "ConfigMap" {
        return false;
    }
    if release.server_side_apply {
        return api.around.others_wrote_to(name);
    }
    let applied =
        serde_json::from_str(object.body["metadata"]["annotations"][LAST_APPLIED].as_str().unwrap_or_default());
    applied.is_ok_and(|applied| overwrite::has_more_data(&object.body, &applied))
}
