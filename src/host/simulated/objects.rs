//! The simulated API's objects. Deleting one can delete those that it owns, as the garbage collector does.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::World;
use crate::error::{Error, Result};
use crate::plan::Dependents;
use crate::probe::objects::{Object, ObjectName, Objects};
use crate::probe::search::{Search, is_owned_by, uid};

impl World {
    /// Makes or replaces an object. Its uid is its name as a person reads it, such as `Secret shop/safe`.
    pub fn put_object(&mut self, object: &Value) {
        let (name, mut object) = (ObjectName::of(object), object.clone());
        object["metadata"]["uid"] = json!(name.to_string());
        self.api.objects.insert(name, Object { unready: None, down: false, ..Object::from_json(&object) });
    }

    pub(super) fn delete_object(&mut self, name: &ObjectName, dependents: &Dependents) {
        let Some(gone) = self.api.objects.remove(name).filter(|_| *dependents == Dependents::Deleted) else { return };
        let owned = self.api.objects.iter().filter(|(_, object)| is_owned_by(&object.body, &uid(&gone.body)));
        for name in Vec::from_iter(owned.map(|(name, _)| name.clone())) {
            self.delete_object(&name, dependents);
        }
    }

    pub(super) fn own_objects(&self, kinds: &BTreeSet<String>) -> Result<Objects> {
        let mut objects = self.search(&Search::Owners(kinds.clone()))?;
        objects.retain(|_, object| object.is_own());
        Ok(objects)
    }

    pub(super) fn search(&self, search: &Search) -> Result<Objects> {
        let kinds: BTreeSet<&String> = match search {
            Search::Named(names) => names.iter().map(|name| &name.kind).collect(),
            Search::Owners(kinds) => kinds.iter().collect(),
        };
        if self.faults.unreadable_kind.iter().any(|kind| kinds.contains(kind)) {
            return Err(Error::failed("exit status 1").evidence("the conversion webhook failed"));
        }
        let mut objects = self.api.objects.clone();
        objects.retain(|name, _| match search {
            Search::Named(names) => names.contains(name),
            Search::Owners(kinds) => kinds.contains(&name.kind),
        });
        Ok(objects)
    }
}
