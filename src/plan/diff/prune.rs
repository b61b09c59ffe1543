//! Plans the deletion of kpush's objects that no manifest has any more. An object that holds or owns data is deleted
//! only when a flag names it, and what it owns stays, except for its pods.

use std::collections::BTreeSet;

use serde_json::Value;

use super::manifests::Manifests;
use super::releases::{self, Planner, Survey, Surveys};
use super::{dns, dns_undo, overwrite};
use crate::inventory::Inventory;
use crate::plan::graph::Graph;
use crate::plan::{Action, AllowedLosses, ApiAction, ClusterView, Flag, Loss, Restarts, RunOptions, Scope, Step};
use crate::playbook::{Library, Origin, Phase, Playbook};
use crate::probe::cluster::Api;
use crate::probe::objects::{CRD, NAMESPACE, Object, ObjectName, Objects};
use crate::probe::releases::ReleaseName;
use crate::probe::search::{self, RelatedObjects};
use crate::render::Manifest;
use crate::render::secret::LAST_APPLIED;
use crate::state::credentials;

/// What becomes of the objects that a deleted one owns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dependents {
    /// Kubernetes' garbage collector deletes the dependents.
    Deleted,
    /// The dependents stay, except for the pods, which are found by the uid `owner`.
    Kept { owner: String },
}

/// The add-ons that have objects or a release in the cluster and have left the inventory.
pub fn gone(library: &Library, api: &Api, surveys: &Surveys) -> Vec<Playbook> {
    let of_objects = api.objects.values().chain(api.around.leaving.values()).map(|object| &object.playbook);
    let names: BTreeSet<&String> = of_objects.chain(surveys.keys().map(|release| &release.name)).collect();
    names.into_iter().filter(|name| is_gone(library, name)).map(|name| stand_in(name)).collect()
}

pub fn is_gone(library: &Library, playbook: &str) -> bool {
    library.get(playbook).is_none_or(|known| !known.is_of_cluster())
}

/// A placeholder playbook for an add-on that has left the inventory.
fn stand_in(name: &str) -> Playbook {
    Playbook { name: name.to_owned(), origin: Origin::Addon, phase: Phase::Addons, ..Playbook::default() }
}

/// Whether a run within `scope` covers the add-on of this name, which may have left the inventory.
fn is_in_scope(library: &Library, scope: &Scope, playbook: &str) -> bool {
    match library.get(playbook).filter(|known| known.is_of_cluster()) {
        Some(known) => scope.has_cluster_playbook(known),
        None => scope.has_cluster_playbook(&stand_in(playbook)),
    }
}

fn is_listed(inventory: &Inventory, release: &ReleaseName) -> bool {
    inventory.addons.charts().any(|(addon, _)| ReleaseName::of_addon(addon) == *release)
}

/// kpush's releases that a run within `scope` would remove.
pub fn stale_releases(inventory: &Inventory, library: &Library, scope: &Scope, api: &Api) -> Vec<ReleaseName> {
    let own = api.releases.iter().flatten().filter(|(_, history)| history.is_own()).map(|(release, _)| release);
    own.filter(|it| !is_listed(inventory, it) && is_in_scope(library, scope, &it.name)).cloned().collect()
}

fn wanted(manifests: &[Manifest]) -> BTreeSet<ObjectName> {
    let names = manifests.iter().flat_map(|manifest| &manifest.objects).map(ObjectName::of);
    names.flat_map(|name| name.in_cluster()).collect()
}

/// kpush's objects that a run within `scope` would delete. Namespaces, CRDs, volumes and claims outlive their manifest,
/// and are included only if `--delete-data` names them.
pub fn stale(
    inventory: &Inventory,
    library: &Library,
    scope: &Scope,
    allowed: &AllowedLosses,
    manifests: &[Manifest],
    live: &Objects,
) -> Objects {
    let mut wanted = wanted(manifests);
    // The copy for CoreDNS's undo is in no manifest, and goes when its change has ended.
    wanted.extend(manifests.iter().any(|it| it.playbook.name == dns::PLAYBOOK).then(dns_undo::name));
    let goes = |name: &ObjectName| !name.outlives_its_manifest() || allowed.allow(&data_loss(name, String::new()));
    let stale = live.iter().filter(|(name, object)| {
        // An object keeps kpush's marks when a chart takes it over.
        let has_moved = ReleaseName::of(&object.body).is_some_and(|release| is_listed(inventory, &release));
        let stays = wanted.contains(name) || credentials::is_shared(name);
        !stays && goes(name) && !has_moved && is_in_scope(library, scope, &object.playbook)
    });
    stale.map(|(name, object)| (name.clone(), object.clone())).collect()
}

pub fn data_loss(name: &ObjectName, what: String) -> Loss {
    Loss { flag: Flag::DeleteData, names: name.spellings(), what }
}

/// All that a run deletes because the inventory no longer has it.
pub struct Removals<'a> {
    api: &'a Api,
    restarts: Restarts,
    stale: Objects,
    releases: Vec<(&'a ReleaseName, &'a Survey)>,
}

/// One playbook's share of the removals.
#[derive(Default)]
pub struct Removal {
    /// The deletion of its custom objects, if a controller goes in the same run. This comes before every playbook's turn,
    /// since any of those controllers may have to clear a finalizer.
    pub early: Vec<Step>,
    /// The steps before and after those that apply the playbook's objects.
    pub before: Vec<Step>,
    pub after: Vec<Step>,
}

impl<'a> Removals<'a> {
    pub fn new(cluster: &ClusterView<'_>, run: &RunOptions<'_>, manifests: &'a Manifests<'_>, api: &'a Api) -> Self {
        let ClusterView { inventory, library, .. } = cluster;
        let mut stale = stale(inventory, library, run.scope, manifests.allowed, manifests.all, &api.objects);
        let of_charts = manifests.surveys.values().flat_map(Survey::wanted).map(ObjectName::of);
        of_charts.flat_map(|name| name.in_cluster()).for_each(|name| drop(stale.remove(&name)));
        let releases = manifests.surveys.iter().filter(|(release, _)| !is_listed(inventory, release)).collect();
        Self { api, restarts: run.restarts, stale, releases }
    }

    pub fn of(&self, graph: &mut Graph, planner: &Planner<'_>) -> Removal {
        let Planner { manifests, playbook, timeout, .. } = planner;
        let own = Vec::from_iter(self.stale.iter().filter(|(_, object)| object.playbook == playbook.name));
        let releases = Vec::from_iter(self.releases.iter().filter(|(release, _)| release.name == playbook.name));
        let loses_controller = !self.releases.is_empty() || self.stale.keys().any(ObjectName::runs_pods);
        // An earlier run may have deleted custom objects, and have stopped before they had gone.
        let leaving =
            self.api.around.leaving.iter().filter(|(name, it)| name.is_custom() && it.playbook == playbook.name);
        let leaving = Vec::from_iter(leaving.map(|(name, _)| name).filter(|_| loses_controller));
        if own.is_empty() && releases.is_empty() && leaving.is_empty() {
            return Removal::default();
        }
        // A chart whose objects are not known yet may be about to take over those of the manifests that it replaces.
        let chart =
            manifests.all.iter().filter(|it| it.playbook.name == playbook.name).find_map(|it| it.chart.as_ref());
        let is_unseen = chart.is_some_and(|chart| {
            let history = self.api.releases.as_ref().and_then(|all| all.get(&chart.release));
            !history.is_some_and(|history| history.is(&chart.digest()))
                && manifests.surveys.get(&chart.release).is_none_or(|survey| survey.rendered.is_none())
        });
        // Prune nothing if a kind could not be read, or a controller might go before a custom object that was missed.
        if self.restarts == Restarts::Deferred || !self.api.around.unread.is_empty() || (is_unseen && !own.is_empty()) {
            graph.note(format!(
                "{} has objects that the inventory no longer has; they are left for a later `kpush up`",
                playbook.name
            ));
            return Removal::default();
        }

        let is_custom =
            |step: &Step| matches!(&step.action, Action::Api(ApiAction::Prune(name, _)) if name.is_custom());
        let (mut custom, rest): (Vec<_>, Vec<_>) = self.pruned(graph, planner, own).into_iter().partition(is_custom);
        let mut before = Vec::new();
        for (release, survey) in releases {
            for (name, object) in survey.deleted().iter().filter(|(name, _)| name.is_custom()) {
                let (dependents, loss) = deletion(&survey.around, name, object, false);
                let step = Step::new(
                    &playbook.name,
                    playbook.phase,
                    ApiAction::Prune(name.clone(), dependents),
                    "its release is removed",
                );
                custom.push(step.losing(loss).losing([releases::dropping(release)]));
            }
            before.extend(planner.uninstall(release, survey));
        }
        if !loses_controller {
            return Removal { early: Vec::new(), before, after: [custom, rest].concat() };
        }
        let deleted = custom.iter().filter_map(|step| match &step.action {
            Action::Api(ApiAction::Prune(name, _)) => Some(name),
            _ => None,
        });
        let objects = Vec::from_iter(deleted.chain(leaving).cloned());
        if !objects.is_empty() {
            let gone = Action::AwaitGone { objects, timeout: *timeout };
            custom.push(Step::new(
                &playbook.name,
                playbook.phase,
                gone,
                "a controller may have to clear its finalizers",
            ));
        }
        Removal { early: custom, before, after: rest }
    }

    /// The steps that delete `own`, which is one playbook's share of the stale objects.
    fn pruned(&self, graph: &mut Graph, planner: &Planner<'_>, mut own: Vec<(&ObjectName, &Object)>) -> Vec<Step> {
        let (Planner { cluster, manifests, playbook, .. }, around) = (planner, &self.api.around);
        own.sort_by_key(|(name, _)| place_in_removal(name));
        let step = |name: &ObjectName, object: &Object, reason: &str| {
            let is_shared = has_others_keys(cluster.release.server_side_apply, around, name, object);
            let (dependents, loss) = deletion(around, name, object, is_shared);
            Step::new(&playbook.name, playbook.phase, ApiAction::Prune(name.clone(), dependents), reason).losing(loss)
        };
        let whole = is_gone(cluster.library, &playbook.name).then(|| {
            let what = format!("the add-on {}, which is not in the inventory", playbook.name);
            Loss::new(Flag::DropAddon, &playbook.name, what)
        });
        let mut steps = Vec::new();
        for (name, object) in own {
            let contains = |inner: &ObjectName| contains(name, &object.body, inner);
            let is_container = [NAMESPACE, CRD].contains(&name.kind.as_str());
            if let Some(needed) = is_container.then(|| wanted(manifests.all).into_iter().find(contains)).flatten() {
                graph.note(format!("{name} stays, as the inventory still has {needed}"));
                continue;
            }
            // Kubernetes would delete the contents of a namespace or CRD with it, and all that they own. So each one that
            // holds data gets its own step first.
            let inside = around.dependents.iter().filter(|(inner, _)| contains(inner) && inner.holds_data());
            let others =
                inside.filter(|(inner, _)| self.stale.get(inner).is_none_or(|it| it.playbook != playbook.name));
            steps.extend(others.map(|(inner, object)| step(inner, object, &format!("it cannot outlive {name}"))));
            let whole = whole.clone().filter(|_| !name.outlives_its_manifest());
            steps.push(step(name, object, "the inventory no longer has it").losing(whole));
        }
        steps
    }
}

/// A key to sort deletions by. Webhooks and API services go before the pods that serve them, and namespaces go last.
pub fn place_in_removal(name: &ObjectName) -> [bool; 4] {
    let is_hook = name.kind.ends_with("registration.k8s.io");
    [!is_hook, !name.runs_pods(), name.outlives_its_manifest(), name.kind == NAMESPACE]
}

/// How to delete an object that is about to be made again, and what that loses.
pub fn replacement(around: &RelatedObjects, live: &Object) -> (Dependents, Option<Loss>) {
    let name = ObjectName::of(&live.body);
    deletion(around, &name, live, name.kind == "ConfigMap" && around.others_wrote_to(&name))
}

/// What is lost if Helm deletes the object. Unlike kpush, it also deletes all that the object owns or contains.
pub fn cascade(around: &RelatedObjects, name: &ObjectName, object: &Object) -> Vec<Loss> {
    let inside = around.dependents.keys().filter(|inner| contains(name, &object.body, inner) && inner.holds_data());
    let with_it = BTreeSet::from_iter(inside.chain(around.data_of(object)));
    let own = (name.holds_data() || (name.kind == "ConfigMap" && around.others_wrote_to(name)))
        .then(|| data_loss(name, name.to_string()));
    own.into_iter()
        .chain(with_it.into_iter().map(|it| data_loss(it, format!("{it}, which goes with {name}"))))
        .collect()
}

/// Whether `inner` is in the namespace `name`, or is of the kind that the CRD `name` defines.
pub fn contains(name: &ObjectName, body: &Value, inner: &ObjectName) -> bool {
    match (name.kind.as_str(), body["spec"]["names"]["kind"].as_str(), body["spec"]["group"].as_str()) {
        (NAMESPACE, ..) => inner.namespace.as_ref() == Some(&name.name),
        (CRD, Some(kind), Some(group)) => inner.kind == format!("{kind}.{group}"),
        _ => false,
    }
}

/// What becomes of the dependents of a deleted object, and the data at stake. `is_shared` says that others have written to it.
fn deletion(
    around: &RelatedObjects,
    name: &ObjectName,
    object: &Object,
    is_shared: bool,
) -> (Dependents, Option<Loss>) {
    let owned = Vec::from_iter(around.data_of(object).into_iter().map(ToString::to_string));
    let what = match owned.as_slice() {
        [] if is_shared => format!("{name}, to which others have written"),
        [] if !name.holds_data() => return (Dependents::Deleted, None),
        [] if name.kind == NAMESPACE => format!("{name}, with all that is in it"),
        [] => name.to_string(),
        owned => format!("{name}; what it owns stays: {}", owned.join(", ")),
    };
    (Dependents::Kept { owner: search::uid(&object.body) }, Some(data_loss(name, what)))
}

/// Whether the object is a ConfigMap to which someone other than kpush has written. Legacy Kubernetes does not track
/// who wrote a field, so there the object is compared with its last-applied annotation.
fn has_others_keys(tracks_writers: bool, around: &RelatedObjects, name: &ObjectName, object: &Object) -> bool {
    if name.kind != "ConfigMap" {
        return false;
    }
    if tracks_writers {
        return around.others_wrote_to(name);
    }
    let applied =
        serde_json::from_str(object.body["metadata"]["annotations"][LAST_APPLIED].as_str().unwrap_or_default());
    applied.is_ok_and(|applied| overwrite::has_more_data(&object.body, &applied))
}
