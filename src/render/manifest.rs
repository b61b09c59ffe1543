//! Renders a playbook's Kubernetes objects, each marked as kpush's so that it can be found and pruned. No object
//! belongs to two playbooks.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::chart::Chart;
use super::context::{self, Context};
use super::placeholder::{self, Secrets};
use super::{Inputs, fields, limits, secret, transient, yaml};
use crate::components::network;
use crate::error::{Error, Result};
use crate::inventory::{self, Addon, Values, overlay};
use crate::playbook::{Origin, Playbook, outside_name, shown_name};
use crate::probe::objects::{self, NAMESPACE, ObjectName};

/// The annotation that makes an object one of Helm's hooks. It lists the events at which Helm makes the object.
pub const HOOK_ANNOTATION: &str = "helm.sh/hook";

#[derive(Clone, Debug)]
pub struct Manifest {
    pub playbook: Playbook,
    /// The objects, in the order in which they were written. A chart has none here, since only Helm can tell them.
    pub objects: Vec<Value>,
    pub chart: Option<Chart>,
}

impl Manifest {
    /// Puts the secrets in the place of their placeholders, and notes in each object which of its fields they are in.
    pub fn reveal(&mut self, secrets: Secrets) {
        for object in &mut self.objects {
            let hidden = placeholder::fields(object);
            if !hidden.is_empty() {
                *object = objects::without_marks(object.take());
                placeholder::fill(object, &secrets);
                secret::note_fields(object, &hidden);
                objects::mark(object, &self.playbook.name);
            }
        }
        if let Some(chart) = &mut self.chart {
            chart.secrets = secrets;
        }
    }

    /// All of it that may have a placeholder.
    pub fn texts(&self) -> impl Iterator<Item = &Value> {
        self.objects.iter().chain(self.chart.iter().map(|chart| &chart.public_values))
    }
}

/// Renders each playbook's manifests. A playbook whose manifest has not been fetched, as when offline, is left out.
pub fn render(inputs: &Inputs<'_>, playbooks: &[&Playbook], shared: &Context) -> Result<Vec<Manifest>> {
    let at_hand = |playbook: &&&Playbook| playbook.fetched.iter().all(|name| inputs.documents.contains_key(name));
    let corefile = inputs.inventory.dns.corefile.as_ref().and_then(|path| inputs.documents.get(&outside_name(path)));
    let corefile = corefile.map(|text| ("corefile", text.as_str()));
    let context = &context::for_manifests(shared, inputs.inventory, corefile.as_slice());
    let (mut manifests, mut errors) = (Vec::new(), Vec::new());
    for playbook in playbooks.iter().filter(at_hand) {
        match read(inputs, playbook, context) {
            Ok(manifest) => manifests.push(manifest),
            Err(error) => errors.push(error),
        }
    }
    errors.extend(give_each_one_owner(&mut manifests));
    Error::all(errors)?;
    for Manifest { playbook, objects, .. } in &mut manifests {
        objects.extend(transient::ledger(&playbook.name, objects));
        objects.iter_mut().for_each(|object| objects::mark(object, &playbook.name));
    }
    Ok(manifests)
}

fn read(inputs: &Inputs<'_>, playbook: &Playbook, context: &Context) -> Result<Manifest> {
    let addon = inputs.inventory.addons.get(&playbook.name).filter(|_| playbook.origin == Origin::Addon);
    let mut manifest = Manifest { playbook: playbook.clone(), objects: Vec::new(), chart: None };
    match addon.and_then(|addon| Some((addon, addon.chart()?))) {
        Some((addon, chart)) => manifest.chart = Some(Chart::new(addon, values(inputs, chart, context)?)),
        None => manifest.objects = read_objects(inputs, playbook, addon, context)?,
    }
    let is_named_by_one = |object: &Value| {
        ["name", "namespace", "labels"].iter().any(|key| placeholder::is_in(&object["metadata"][key].to_string()))
    };
    let is_damaged = |value: &Value| placeholder::is_damaged(value, inputs.inventory.secrets.keys());
    let with_secrets = Vec::from_iter(manifest.texts().filter(|value| placeholder::is_in(&value.to_string())));
    if with_secrets.into_iter().any(|value| is_damaged(value) || is_named_by_one(value)) {
        return Err(Error::input(format!("{}: a secret is used where its value cannot go", playbook.name))
            .help("use a secret in a value, with no filter but `json`, and never in a key, a name or a label"));
    }
    Ok(manifest)
}

/// The objects of a proof's template, each in `namespace`.
pub fn proof(inputs: &Inputs<'_>, template: &str, namespace: &str) -> Result<Vec<Value>> {
    let context = context::for_manifests(&context::shared(inputs), inputs.inventory, &[("proof_id", namespace)]);
    let mut objects = objects(&limits::with_room(|| inputs.templates.render(template, &context))??)?;
    objects.iter_mut().for_each(|object| place_in(object, namespace));
    Ok(objects)
}

/// The text of a plain file, or of a template once it is rendered.
fn text(inputs: &Inputs<'_>, name: &str, context: &Context) -> Result<String> {
    match inputs.documents.get(name) {
        // Otherwise a downloaded manifest could ask for the operator's secrets.
        Some(text) if placeholder::is_in(text) => Err(secret_in_plain_text().at(name.trim_start_matches("../"))),
        Some(text)
            if let Some((_, secret)) =
                placeholder::named(text).find(|(_, it)| inputs.inventory.secrets.contains_key(*it)) =>
        {
            let error = Error::input(format!("it has {{{{ secrets.{secret} }}}}, and is no template"));
            Err(error.at(name.trim_start_matches("../")).help("add .j2 to the file's name"))
        }
        Some(text) => Ok(text.clone()),
        None => Ok(inputs.templates.render(name, context)?.to_string()),
    }
}

fn secret_in_plain_text() -> Error {
    Error::input("it has a secret's placeholder, and is no template").help("write {{ secrets.NAME }} in a .j2 file")
}

fn read_objects(
    inputs: &Inputs<'_>,
    playbook: &Playbook,
    addon: Option<&Addon>,
    context: &Context,
) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for name in playbook.fetched.iter().chain(&playbook.manifests) {
        let place = if playbook.fetched.as_ref() == Some(name) { name.clone() } else { shown_name(name) };
        let parsed = parse(&text(inputs, name, context)?).map_err(|error| error.at(&place))?;
        // YAML's escapes can spell a placeholder that is not in the text.
        if inputs.documents.contains_key(name) && parsed.iter().any(|object| placeholder::is_in(&object.to_string())) {
            return Err(secret_in_plain_text().at(place));
        }
        objects.extend(parsed);
    }
    let Inputs { inventory, documents, .. } = inputs;
    network::of(inventory.network.engine).patch(&playbook.name, &mut objects, inventory, documents)?;
    let Some(addon) = addon else { return Ok(objects) };
    // An empty download or template would otherwise prune all that the add-on has.
    if objects.is_empty() {
        return Err(Error::input(format!("the add-on {} has no objects", playbook.name))
            .help("check its source, or take it out of [addons] to remove it"));
    }
    // The output of `helm template` has the hooks for tests, rollbacks and removal too, which no install may run.
    objects.retain(|object| {
        let events = object["metadata"]["annotations"][HOOK_ANNOTATION].as_str();
        events.is_none_or(|events| events.contains("install") || events.contains("upgrade"))
    });
    if let Some(namespace) = &addon.namespace {
        objects.iter_mut().for_each(|object| place_in(object, namespace));
        objects.insert(0, json!({ "apiVersion": "v1", "kind": NAMESPACE, "metadata": { "name": namespace } }));
    }
    Ok(objects)
}

/// Puts an object that names no namespace into this one. Of a custom kind, only the API knows whether it takes one.
pub fn place_in(object: &mut Value, namespace: &str) {
    let name = ObjectName::of(object);
    if name.namespace.is_none() && !name.is_cluster_wide() {
        object["metadata"]["namespace"] = namespace.into();
    }
}

/// Each of the chart's tables and files of values.
fn values(inputs: &Inputs<'_>, chart: &inventory::Chart, context: &Context) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for values in &chart.values {
        match values {
            Values::Table(table) => all.push(with_placeholders(inputs, Value::Object(table.clone()))?),
            Values::File(path) => {
                let found = documents(&text(inputs, &outside_name(path), context)?, |_| true);
                let found = found.map_err(|error| error.at(path.display()))?;
                if !found.iter().all(Value::is_object) {
                    return Err(Error::input(format!("{}: a chart's values are a map of keys", path.display())));
                }
                all.extend(found);
            }
        }
    }
    Ok(all)
}

/// A table is no template, since charts have their own use for `{{ }}`. Only `{{ secrets.NAME }}` is replaced in it.
fn with_placeholders(inputs: &Inputs<'_>, mut table: Value) -> Result<Value> {
    let (known, mut errors) = (&inputs.inventory.secrets, Vec::new());
    fields::each_leaf(&mut table, &mut |leaf| {
        let Some(written) = leaf.as_str().map(str::to_owned) else { return };
        let mut text = written.clone();
        for (inside, name) in placeholder::named(&written) {
            match known.contains_key(name) {
                true => text = text.replace(&["{{", inside, "}}"].concat(), &placeholder::of(name)),
                false => errors.push(Error::unknown("secret", name, known.keys().map(String::as_str))),
            }
        }
        *leaf = text.into();
    });
    Error::all(errors).map(|()| table)
}

/// Reads YAML as kubectl does. If `may_be_secret` accepts the text, an error leaves out the parser's words.
fn documents(text: &str, may_be_secret: fn(&str) -> bool) -> Result<Vec<Value>> {
    let documents = yaml::documents(text).map_err(|yaml::Invalid { line, column, cause }| {
        let invalid = Error::input("it is not valid YAML").evidence(format!("at line {line}, column {column}"));
        match may_be_secret(text) {
            true => invalid
                .help("the parser's words are not shown, as they may quote a secret; see that values are in quotes"),
            false => invalid.evidence(cause),
        }
    })?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

/// The objects in a text, with each list replaced by its items.
pub fn objects(text: &str) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for mut document in documents(text, secret::is_in)? {
        match document["kind"].as_str().is_some_and(|kind| kind.ends_with("List")) {
            true if document["items"].is_array() => objects.append(document["items"].as_array_mut().expect("a list")),
            true if document["items"].is_null() && document["metadata"]["name"].is_null() => {}
            _ => objects.push(document),
        }
    }
    for (place, object) in objects.iter_mut().enumerate() {
        transient::name_after_content(object);
        let lacks = |pointer: &&str| object.pointer(pointer).and_then(Value::as_str).is_none_or(str::is_empty);
        if let Some(pointer) = ["/apiVersion", "/kind", "/metadata/name"].into_iter().find(lacks) {
            return Err(Error::input(format!("object {} has no {}", place + 1, pointer[1..].replace('/', "."))).help(
                "give plain Kubernetes objects; a chart goes under `chart`, and a kustomization under `kustomize`",
            ));
        }
        let maps = ["labels", "annotations"].map(|key| &object["metadata"][key]);
        if maps.iter().any(|map| !map.is_null() && !map.is_object()) {
            return Err(Error::input(format!("the labels or annotations of {} are no map", ObjectName::of(object))));
        }
    }
    Ok(objects)
}

fn parse(text: &str) -> Result<Vec<Value>> {
    let objects = objects(text)?;
    objects.iter().try_for_each(secret::check).map(|()| objects)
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
