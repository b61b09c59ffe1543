//! Reads the API objects that the planner compares the manifests with. A kind that cannot be read is noted as unknown,
//! and does not stop the run: the run may be the one that mends the webhook or the node that the kind depends on.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::host::ClusterReader;
use crate::inventory::HostId;
use crate::probe::cluster::Api;
use crate::probe::objects::{CRD, NAMESPACE, ObjectName, Objects};
use crate::probe::search::Search;
use crate::render::Manifest;

/// The built-in kinds to search before pruning: those that hold data, and those through which an object may own some.
/// Pods are not among them: a claim that a pod owns is meant to end with it.
const DEPENDENTS: [&str; 11] = [
    "PersistentVolumeClaim",
    "PersistentVolume",
    "Secret",
    "StatefulSet.apps",
    "Namespace",
    CRD,
    "Deployment.apps",
    "ReplicaSet.apps",
    "Job.batch",
    "ConfigMap",
    "Service",
];

/// Adds kpush's objects of these kinds to `api`. If one request for all fails, each kind is tried alone.
pub async fn list(fleet: &impl ClusterReader, master: HostId, kinds: &BTreeSet<String>, api: &mut Api) {
    if let Ok(objects) = fleet.objects(master, kinds).await {
        return api.objects.extend(objects);
    }
    for kind in kinds {
        match fleet.objects(master, &BTreeSet::from([kind.clone()])).await {
            Ok(objects) => api.objects.extend(objects),
            Err(_) => drop(api.around.unread.insert(kind.clone())),
        }
    }
}

/// Looks up by name each manifest object that `api` lacks, to find others' objects that applying would overwrite.
pub async fn find_namesakes(fleet: &impl ClusterReader, master: HostId, manifests: &[Manifest], api: &mut Api) {
    let names = manifests.iter().flat_map(|manifest| &manifest.objects).map(ObjectName::of);
    let missing: BTreeSet<ObjectName> =
        names.filter(|name| name.find(&api.objects).is_none() && !api.around.unread.contains(&name.kind)).collect();
    if missing.is_empty() {
        return;
    }
    let Ok(found) = fleet.search(master, &Search::Named(missing.clone())).await else {
        return api.around.unread.extend(missing.into_iter().map(|name| name.kind));
    };
    for (name, object) in found {
        if object.is_own() { &mut api.objects } else { &mut api.around.same_named }.insert(name, object);
    }
}

/// The objects that might be deleted along with the `stale` ones. `kinds` are those that add-ons have had.
pub async fn dependents(
    fleet: &impl ClusterReader,
    master: HostId,
    stale: &Objects,
    kinds: &BTreeSet<String>,
) -> Result<Objects> {
    let search = async |kinds| {
        let found = fleet.search(master, &Search::Owners(kinds)).await;
        found.map_err(|error| error.at("listing what the objects to prune may own"))
    };
    let mut found = search(DEPENDENTS.into_iter().map(str::to_owned).chain(kinds.iter().cloned()).collect()).await?;
    // A namespace may have objects of any kind in it. kubectl takes a CRD's name for its kind.
    let any_kind = stale.keys().any(|name| name.kind == NAMESPACE);
    let crds = found.keys().filter(|name| name.kind == CRD && (any_kind || stale.contains_key(name)));
    let custom: BTreeSet<String> = crds.map(|crd| crd.name.clone()).collect();
    if !custom.is_empty() {
        found.extend(search(custom).await?);
    }
    Ok(found)
}

/// A note for the plan that names the kinds that could not be read, if there are any.
pub fn note(api: &Api) -> Option<String> {
    let unread = Vec::from_iter(api.around.unread.iter().map(String::as_str));
    let first = unread.first()?;
    Some(format!("the API did not list {}, so nothing is pruned; see `kubectl get {first} -A`", unread.join(", ")))
}
