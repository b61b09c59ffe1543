//! Renders a playbook's Kubernetes objects, each marked as kpush's so that it can be found and pruned. No object
//! belongs to two playbooks.

use std::collections::BTreeMap;

use serde_json::Value;

use super::context::Context;
use super::{Inputs, secret};
use crate::components::network;
use crate::error::{Error, Result};
use crate::inventory::overlay;
use crate::playbook::{Origin, Playbook, shown_name};
use crate::probe::objects::{self, NAMESPACE, ObjectName};

#[derive(Clone, Debug)]
pub struct Manifest {
    pub playbook: Playbook,
    /// The objects, in the order in which they were written.
    pub objects: Vec<Value>,
}

/// Renders each playbook's manifests. A playbook whose manifest has not been fetched, as when offline, is left out.
pub fn render(inputs: &Inputs<'_>, playbooks: &[&Playbook], context: &Context) -> Result<Vec<Manifest>> {
    let at_hand = |playbook: &&&Playbook| playbook.fetched.iter().all(|name| inputs.documents.contains_key(name));
    let (mut manifests, mut errors) = (Vec::new(), Vec::new());
    for playbook in playbooks.iter().filter(at_hand) {
        match read(inputs, playbook, context) {
            Ok(objects) => manifests.push(Manifest { playbook: (*playbook).clone(), objects }),
            Err(error) => errors.push(error),
        }
    }
    errors.extend(give_each_one_owner(&mut manifests));
    Error::all(errors)?;
    for Manifest { playbook, objects } in &mut manifests {
        objects.iter_mut().for_each(|object| objects::mark(object, &playbook.name));
    }
    Ok(manifests)
}

fn read(inputs: &Inputs<'_>, playbook: &Playbook, context: &Context) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for name in playbook.manifests.iter().chain(&playbook.fetched) {
        let parsed = match inputs.documents.get(name) {
            Some(text) => parse(text),
            None => parse(&inputs.templates.render(name, context)?),
        };
        let place = if playbook.fetched.as_ref() == Some(name) { name.clone() } else { shown_name(name) };
        objects.extend(parsed.map_err(|error| error.at(place))?);
    }
    network::of(inputs.inventory.network.engine).patch(
        &playbook.name,
        &mut objects,
        inputs.inventory,
        inputs.documents,
    )?;
    // An empty download or template would otherwise prune all that the add-on has.
    if objects.is_empty() && playbook.origin == Origin::Addon {
        return Err(Error::input(format!("the add-on {} has no objects", playbook.name))
            .help("check its source, or take it out of [addons] to remove it"));
    }
    Ok(objects)
}

/// Reads YAML as kubectl does, where `0400` is octal and `on` is true.
fn parse(text: &str) -> Result<Vec<Value>> {
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        // The lines around a mistake may be a Secret's.
        with_snippet: false,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! { max_documents: 10_000, max_nodes: 4_000_000, max_events: 8_000_000 },
    };
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let invalid = Error::input("it is not valid YAML");
        if !secret::is_in(text) {
            return invalid.evidence(error.to_string());
        }
        let place = error.location().map(|at| format!("at line {}, column {}", at.line(), at.column()));
        invalid
            .evidence(place.unwrap_or_default())
            .help("the parser's words are not shown, as they may quote a Secret; see that its values are in quotes")
    })?;
    let mut objects = Vec::new();
    for document in documents.into_iter().filter(|document| !document.is_null()) {
        match &document["items"] {
            Value::Array(items) if document["kind"].as_str().is_some_and(|kind| kind.ends_with("List")) => {
                objects.extend(items.iter().cloned());
            }
            _ => objects.push(document),
        }
    }
    for (place, object) in objects.iter().enumerate() {
        let lacks = |pointer: &&str| object.pointer(pointer).and_then(Value::as_str).is_none_or(str::is_empty);
        if let Some(pointer) = ["/apiVersion", "/kind", "/metadata/name"].into_iter().find(lacks) {
            return Err(Error::input(format!("object {} has no {}", place + 1, pointer[1..].replace('/', ".")))
                .help("give plain Kubernetes objects; build a chart or a kustomization first"));
        }
        let maps = ["labels", "annotations"].map(|key| &object["metadata"][key]);
        if maps.iter().any(|map| !map.is_null() && !map.is_object()) {
            return Err(Error::input(format!("the labels or annotations of {} are no map", ObjectName::of(object))));
        }
        secret::check(object)?;
    }
    Ok(objects)
}

/// Returns an error for each object that appears twice. A Namespace may: it goes to the first manifest that has it,
/// with the labels of all.
fn give_each_one_owner(manifests: &mut [Manifest]) -> Vec<Error> {
    let mut first: BTreeMap<ObjectName, (usize, usize)> = BTreeMap::new();
    let mut errors = Vec::new();
    for index in 0..manifests.len() {
        for object in std::mem::take(&mut manifests[index].objects) {
            let name = ObjectName::of(&object);
            let key = ObjectName { namespace: name.namespace.clone().or(Some("default".to_owned())), ..name.clone() };
            match first.get(&key) {
                Some((owner, place)) if name.kind == NAMESPACE => {
                    overlay(&mut manifests[*owner].objects[*place], object);
                }
                Some((owner, _)) => errors.push(
                    Error::input(format!(
                        "{name} is in {} and again in {}",
                        manifests[*owner].playbook.name, manifests[index].playbook.name
                    ))
                    .help("remove one of the two"),
                ),
                None => {
                    first.insert(key, (index, manifests[index].objects.len()));
                    manifests[index].objects.push(object);
                }
            }
        }
    }
    errors
}

/// One object as YAML for a person to read, with a placeholder for each value of a Secret.
pub fn shown(object: &Value) -> String {
    let mut object = objects::unmarked(object.clone());
    secret::mask(&mut object);
    serde_saphyr::to_string(&object).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn yaml_reads_as_it_does_for_kubectl() {
        let text = "apiVersion: v1\nkind: List\nitems:\n- apiVersion: v1\n  kind: Pod\n  metadata: { name: a }\n  \
                    spec: { mode: 0400, zero: 0, flag: yes, word: 'yes', version: '1.10' }\n---\n# nothing\n";
        let spec = json!({ "mode": 256, "zero": 0, "flag": true, "word": "yes", "version": "1.10" });
        assert_eq!(parse(text).unwrap()[0]["spec"], spec);
    }
}
