//! The simulated API's objects. Deleting one can delete those that it owns, as the garbage collector does.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::World;
use crate::error::{Error, Result};
use crate::plan::Dependents;
use crate::probe::objects::{BINDING, Object, ObjectName, Objects};
use crate::probe::pod_makers;
use crate::probe::search::{Search, is_owned_by, uid};
use crate::render::secret;

impl World {
    /// Makes or replaces an object. Its uid is its name as a person reads it, such as `Secret shop/safe`.
    pub fn put_object(&mut self, object: &Value) {
        let (name, mut object) = (ObjectName::of(object), object.clone());
        object["metadata"]["uid"] = json!(name.to_string());
        self.api.objects.insert(name, Object { unready: None, down: false, ..Object::from_json(&object) });
    }

    /// Stores an object under a manager that owns no field, so that any other value in it counts as an edit.
    pub(super) fn apply_object(&mut self, object: &Value, manager: &str) {
        let mut object = secret::as_stored(object);
        object["metadata"]["managedFields"] = json!([{ "manager": manager, "fieldsV1": {} }]);
        self.put_object(&object);
    }

    /// Why the API would not apply this object over the one that it has. Only a few of the immutable fields are known here.
    pub(super) fn refusal_of(&self, object: &Value) -> Option<String> {
        let live = &self.api.objects.get(&ObjectName::of(object))?.body;
        let field = if object["kind"] == "Job" { "template" } else { "selector" };
        let is_fixed = object["kind"] != "Service" && object["kind"] != "PodDisruptionBudget";
        (is_fixed && live["spec"][field] != object["spec"][field]).then(|| format!("spec.{field} is immutable"))
    }

    /// An object with a finalizer only gets a mark, and goes when a test removes it.
    pub(super) fn delete_object(&mut self, name: &ObjectName, dependents: &Dependents) {
        if let Some(object) = self.api.objects.get_mut(name).filter(|it| it.body["metadata"]["finalizers"].is_array()) {
            object.body["metadata"]["deletionTimestamp"] = json!("now");
            return;
        }
        let Some(gone) = self.api.objects.remove(name).filter(|_| *dependents == Dependents::Deleted) else { return };
        let owned = self.api.objects.iter().filter(|(_, object)| is_owned_by(&object.body, &uid(&gone.body)));
        for name in Vec::from_iter(owned.map(|(name, _)| name.clone())) {
            self.delete_object(&name, dependents);
        }
    }

    /// Replaces a pod with a new one, unless its name says that a budget forbids that. The successor of one whose name
    /// has `stuck` is never Ready.
    pub(super) fn evict(&mut self, pod: &ObjectName) -> Result<()> {
        if pod.name.contains("guarded") {
            return Err(Error::unreachable("Cannot evict pod as it would violate the pod's disruption budget"));
        }
        let Some(Object { mut body, .. }) = self.api.objects.remove(pod) else { return Ok(()) };
        body["metadata"]["name"] = json!(format!("{}-new", pod.name));
        body["facts"]["created"] = json!("2099-01-01T00:00:00Z");
        body["facts"]["ready"] = if pod.name.contains("stuck") { Value::Null } else { json!("") };
        self.put_object(&body);
        Ok(())
    }

    pub(super) fn own_objects(&self, kinds: &BTreeSet<String>) -> Result<Objects> {
        let mut objects = self.search(&Search::Owners(kinds.clone()))?;
        objects.retain(|_, object| object.is_own());
        Ok(objects)
    }

    pub(super) fn search(&self, search: &Search) -> Result<Objects> {
        let kinds: BTreeSet<&String> = match search {
            Search::Named(names) | Search::WithWriters(names) => names.iter().map(|name| &name.kind).collect(),
            Search::Owners(kinds) => kinds.iter().collect(),
            Search::TokenHolders
            | Search::Bindings
            | Search::PodMakers
            | Search::AuthorityCopies
            | Search::AuthorityReaders(_) => BTreeSet::new(),
        };
        if self.faults.unreadable_kind.iter().any(|kind| kinds.contains(kind)) {
            return Err(Error::failed("exit status 1").evidence("the conversion webhook failed"));
        }
        let mut objects = self.api.objects.clone();
        objects.retain(|name, _| match search {
            Search::Named(names) | Search::WithWriters(names) => names.contains(name),
            Search::Owners(kinds) => kinds.contains(&name.kind),
            Search::TokenHolders => name.kind == "Pod" || name.kind == "Secret",
            Search::AuthorityCopies => name.name == "kube-root-ca.crt" || name.name.contains("-token-"),
            Search::AuthorityReaders(place) => name.kind == "Pod" && (place.is_none() || *place == name.namespace),
            Search::PodMakers => pod_makers::KINDS.contains(&name.kind.as_str()),
            Search::Bindings => name.kind == BINDING,
        });
        Ok(objects)
    }
}
