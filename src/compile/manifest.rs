//! A playbook's Kubernetes objects, each marked as kpush's so that it can be found and pruned.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::context::Context;
use super::templates::Templates;
use crate::error::{Error, Result};
use crate::names::Digest;
use crate::observe::cluster::{DIGEST_ANNOTATION, KINDS, ObjectName, PLAYBOOK_LABEL};
use crate::playbook::Playbook;

#[derive(Clone, Debug)]
pub struct Manifest {
    pub playbook: Playbook,
    /// In the order written.
    pub objects: Vec<Value>,
    /// Each template's name, with what it rendered to.
    pub texts: BTreeMap<String, String>,
}

impl Manifest {
    pub(super) fn new(templates: &Templates, playbook: &Playbook, context: &Context) -> Result<Self> {
        let (mut objects, mut texts) = (Vec::new(), BTreeMap::new());
        for name in &playbook.manifests {
            let text = templates.render(name, context)?;
            let fault = |what: String| Error::input(format!("templates/{name}: {what}"));
            let documents: Vec<Value> = serde_saphyr::from_multiple(&text)
                .map_err(|error| fault("the result is not YAML".into()).evidence(error.to_string()))?;
            for mut object in documents.into_iter().filter(|document| !document.is_null()) {
                let ObjectName { kind, name, .. } = ObjectName::of(&object);
                let maps = ["labels", "annotations"].map(|key| &object["metadata"][key]);
                if name.is_empty() || maps.iter().any(|map| !map.is_null() && !map.is_object()) {
                    return Err(fault("an object has no name, or odd labels or annotations".into()));
                }
                if !KINDS.contains(&kind.as_str()) {
                    return Err(fault(format!("kpush cannot apply the kind {kind:?}"))
                        .help(format!("choose from {}", KINDS.join(", "))));
                }
                let digest = Digest::of(object.to_string());
                object["metadata"]["labels"][PLAYBOOK_LABEL] = json!(playbook.name);
                object["metadata"]["annotations"][DIGEST_ANNOTATION] = json!(digest);
                objects.push(object);
            }
            texts.insert(name.clone(), text);
        }
        Ok(Self { playbook: playbook.clone(), objects, texts })
    }
}
