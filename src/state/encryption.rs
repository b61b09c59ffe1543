//! Decides the API servers' `encryption.yaml`. kpush cannot tell which of the operator's keys the stored data needs, so
//! it drops only its own, once a rotation or a restore has given them up.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::backup_secrets::BackupSecrets;
use crate::error::{Error, Result};
use crate::names::{Digest, HostName};
use crate::pki::keys::Keys;
use crate::pki::rotation::KeyName;
use crate::probe::to_stored;

/// The file's name among those that kpush generates, and its path on a master.
pub const FILE: &str = "encryption.yaml";
pub const PATH: &str = "/etc/kubernetes/encryption.yaml";

/// The name of one of kpush's keys. A restore can make a generation come twice, so later names depend on the key too.
fn name_of(generation: u32, secret: &str) -> String {
    if generation == 1 { "key1".to_owned() } else { format!("key{generation}-{}", Digest::of(secret).short()) }
}

/// How a value begins in etcd if the key in use has encrypted it.
pub fn stored_prefix(keys: &Keys) -> String {
    format!("k8s:enc:secretbox:v1:{}:", name_of(keys.generation(KeyName::EncryptionKey), &keys.encryption))
}

/// kpush's own file, which encrypts Secrets with the key in use, and also decrypts with a spare one.
pub fn own_file(keys: &Keys) -> String {
    file_of([secretbox(keys), json!({ "identity": {} })])
}

/// A file that decrypts as `own_file` does and encrypts nothing, for as long as some API servers lack the keys.
pub fn reading_file(keys: &Keys) -> String {
    file_of([json!({ "identity": {} }), secretbox(keys)])
}

fn secretbox(keys: &Keys) -> Value {
    let entry = |(generation, secret)| json!({ "name": name_of(generation, secret), "secret": secret });
    let accepted = Vec::from_iter(keys.accepted(KeyName::EncryptionKey).into_iter().map(entry));
    json!({ "secretbox": { "keys": accepted } })
}

fn file_of(providers: [Value; 2]) -> String {
    to_stored(&json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{
            "resources": ["secrets"],
            "providers": providers,
        }],
    }))
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Config {
    #[serde(flatten)]
    rest: Map<String, Value>,
    resources: Vec<Entry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    resources: Vec<String>,
    providers: Vec<Map<String, Value>>,
}

/// One key that can decrypt one kind of resource. It has no `Debug`, so that it cannot end up in a message.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    resource: String,
    provider: String,
    name: String,
    /// The key itself, which is empty for a KMS provider, since that holds its own.
    secret: String,
}

fn keys_of(resource: &str, provider: &Map<String, Value>) -> BTreeSet<Key> {
    let mut keys = BTreeSet::new();
    for (kind, settings) in provider.iter().filter(|(kind, _)| *kind != "identity") {
        for key in settings["keys"].as_array().map_or(std::slice::from_ref(settings), Vec::as_slice) {
            let [name, secret] = ["name", "secret"].map(|field| match &key[field] {
                Value::String(text) => text.clone(),
                Value::Null => String::new(),
                other => other.to_string(),
            });
            keys.insert(Key { resource: resource.to_owned(), provider: kind.clone(), name, secret });
        }
    }
    keys
}

impl Entry {
    fn keys_for(&self, resource: &str) -> BTreeSet<Key> {
        self.providers.iter().flat_map(|provider| keys_of(resource, provider)).collect()
    }

    fn covers(&self, resource: &str) -> bool {
        let group = format!("*.{}", resource.split_once('.').map_or("", |(_, group)| group));
        self.resources.iter().any(|own| own == resource || own == "*.*" || *own == group)
    }
}

impl Config {
    /// Parses the file, or returns None. The parser's own message is dropped, since it may quote a key.
    fn parse(text: &str) -> Option<Self> {
        serde_json::from_value(serde_saphyr::from_str(text).ok()?).ok()
    }

    fn keys(&self) -> BTreeSet<Key> {
        let entries = self.resources.iter();
        entries.flat_map(|entry| entry.resources.iter().flat_map(|resource| entry.keys_for(resource))).collect()
    }

    /// Adds the providers of `other` that this file lacks. They go last, so the provider that encrypts stays the same.
    fn learn(&mut self, other: &Self) {
        for theirs in &other.resources {
            for resource in &theirs.resources {
                let Some(own) = self.resources.iter_mut().find(|own| own.covers(resource)) else {
                    self.resources.push(Entry { resources: vec![resource.clone()], ..theirs.clone() });
                    continue;
                };
                for provider in &theirs.providers {
                    if !keys_of(resource, provider).is_subset(&own.keys_for(resource)) {
                        own.providers.push(provider.clone());
                    }
                }
            }
        }
    }

    /// Adds the `identity` provider where it is missing, so that objects stored before encryption stay readable.
    fn read_clear_text(&mut self) {
        for entry in &mut self.resources {
            if entry.providers.iter().all(|provider| !provider.contains_key("identity")) {
                entry.providers.push(Map::from_iter([("identity".to_owned(), json!({}))]));
            }
        }
    }
}

/// Merges files into one that decrypts all that any of them does, and encrypts as the first does. Returns the first
/// text unchanged if it needs nothing added, or None if no text can be parsed.
pub fn merge<'a>(texts: impl Iterator<Item = &'a str>) -> Option<String> {
    let mut configs = texts.filter_map(|text| Some((text, Config::parse(text)?)));
    let (text, first) = configs.next()?;
    let mut merged = first.clone();
    for (_, other) in configs.filter(|(_, other)| *other != first) {
        merged.learn(&other);
        merged.read_clear_text();
    }
    Some(if merged == first { text.to_owned() } else { to_stored(&merged) })
}

/// Whether the file has nothing but kpush's keys for Secrets: those that it accepts, and those that it has given up.
pub fn is_own(text: &str, keys: &Keys) -> bool {
    let known = Config::parse(&own_file(keys)).map(|config| config.keys()).unwrap_or_default();
    let given_up = &keys.rotated.retired | &keys.rotated.displaced;
    let is_given_up = |key: &Key| {
        key.resource == "secrets" && key.provider == "secretbox" && given_up.contains(&Digest::of(&key.secret))
    };
    Config::parse(text).is_some_and(|config| config.keys().iter().all(|key| known.contains(key) || is_given_up(key)))
}

/// The digests of all keys in the file.
pub fn digests(text: &str) -> BTreeSet<Digest> {
    Config::parse(text).iter().flat_map(Config::keys).map(|key| Digest::of(key.secret)).collect()
}

pub fn is_readable(text: &str) -> bool {
    Config::parse(text).is_some()
}

/// Whether a file that cannot be parsed has a word that could be a key, and is not one of `known`.
fn may_hold_a_key(text: &str, known: &BTreeSet<Key>) -> bool {
    let words = text.split(|next: char| !next.is_ascii_alphanumeric() && !"+/=".contains(next));
    let mut unknown = words.filter(|word| known.iter().all(|key| key.secret != *word));
    unknown.any(|word| word == "kms" || STANDARD.decode(word).is_ok_and(|key| [16, 24, 32].contains(&key.len())))
}

/// The file that `master` should have. `found` has the masters' present
/// ones. A file to which the operator has added keys is kept. Outside a restore, masters whose keys differ are an
/// error.
pub fn decide(
    master: &HostName,
    keys: &Keys,
    found: &BTreeMap<&HostName, &str>,
    restored: Option<&BackupSecrets>,
) -> Result<String> {
    let keys_in = |text: &str| Config::parse(text).map(|config| config.keys()).unwrap_or_default();
    let own = &own_file(keys);
    let known = keys_in(own);
    let is_edited = |text: &&str| is_readable(text) && !is_own(text, keys);
    if let Some(restored) = restored {
        let saved = restored.encryption.as_deref().unwrap_or(own);
        let texts = found.values().copied().filter(is_edited).chain([if is_edited(&saved) { saved } else { own }]);
        return Ok(merge(texts).unwrap_or_else(|| own.to_owned()));
    }

    let all: BTreeSet<Key> = found.values().flat_map(|text| keys_in(text)).collect();
    if let Some((host, _)) = found.iter().find(|(_, text)| !is_readable(text) && may_hold_a_key(text, &(&all | &known)))
    {
        return Err(Error::failed(format!("{PATH} cannot be read, and may hold a key that stored data needs"))
            .help("mend its syntax, or move it aside if none of its keys was ever used; then run the command again")
            .at(host));
    }
    let Some(edited) = found.values().copied().find(is_edited) else { return Ok(own.to_owned()) };
    let mut lacking = BTreeSet::new();
    for (host, keys) in found.iter().map(|(host, text)| (host, keys_in(text))).filter(|(_, keys)| !keys.is_empty()) {
        let line = |key: &Key| format!("{host} lacks the {} key {:?} for {}", key.provider, key.name, key.resource);
        lacking.extend(all.difference(&keys).map(line));
    }
    if lacking.is_empty() {
        return Ok(found.get(master).copied().filter(is_edited).unwrap_or(edited).to_owned());
    }
    let error = Error::failed(format!("the masters have different keys in {PATH}, and stored data may need each"));
    Err(lacking.iter().fold(error, Error::evidence).help(
        "give every master a file with all of these keys, and run `kpush up`: it keeps that file, and restarts the API servers in turn",
    ))
}
