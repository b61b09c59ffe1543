//! Copies the files that a component's flags name, and those that such files name in turn. The cluster's own keys never
//! leave the masters.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::values::{self, entries};
use super::{CopiedFile, Draft, Member};
use crate::components::files;
use crate::kubeadm::KEY_PATHS;
use crate::kubeadm::host::Pod;
use crate::names::is_word;
use crate::probe::cluster::items;
use crate::render::component_files::has_private_key;

/// The keys under which admission, authorization and egress files and kubeconfigs name other files.
const REFERENCES: [&str; 10] = [
    "caBundle",
    "certificate-authority",
    "client-certificate",
    "client-key",
    "clientCert",
    "clientKey",
    "kubeConfigFile",
    "kubeconfig",
    "path",
    "tokenFile",
];
/// The longest real chain goes from the admission file, by a plugin's file and a kubeconfig, to a key.
const DEEPEST: usize = 4;
/// The files under /etc/kubernetes, without their endings, that kpush keeps current at the paths that kubeadm gave them.
const KPUSHS_OWN: [&str; 16] = [
    "admin",
    "controller-manager",
    "kubelet",
    "pki/apiserver",
    "pki/apiserver-etcd-client",
    "pki/apiserver-kubelet-client",
    "pki/ca",
    "pki/etcd/ca",
    "pki/etcd/healthcheck-client",
    "pki/etcd/peer",
    "pki/etcd/server",
    "pki/front-proxy-ca",
    "pki/front-proxy-client",
    "pki/sa",
    "scheduler",
    "super-admin",
];

/// Collects one component's files from one master.
pub struct Copier<'a> {
    master: &'a Member<'a>,
    component: &'a str,
    pod: &'a Pod,
    draft: &'a mut Draft,
    /// The component's `files` table.
    listed: Value,
    /// The paths in the container that have been seen to.
    used: BTreeSet<String>,
    /// Each companion's new path, by its old one.
    companions: BTreeMap<String, String>,
}

impl<'a> Copier<'a> {
    pub fn new(master: &'a Member<'a>, (component, pod): (&'a str, &'a Pod), draft: &'a mut Draft) -> Self {
        Self { master, component, pod, draft, listed: json!({}), used: BTreeSet::new(), companions: BTreeMap::new() }
    }

    pub fn finish(self) -> (Value, BTreeSet<String>) {
        (self.listed, self.used)
    }

    /// What stays of a flag's value: nothing if it has become one of the component's files, or cannot be carried over.
    pub fn flag(&mut self, name: &str, value: &str) -> Option<String> {
        if !value.starts_with('/') || name.ends_with("-prefix") || is_kpushs(value) {
            return Some(value.to_owned());
        }
        // A folder or a log stays on the host, and kpush's pod mounts it at the path that it has there.
        if name.ends_with("-dir") || name == "audit-log-path" {
            self.used.insert(value.to_owned());
            return self.pod.on_host(value).or_else(|| Some(value.to_owned()));
        }
        if name == "tls-sni-cert-key" {
            let (paths, names) = value.split_at(value.find(':').unwrap_or(value.len()));
            let moved = paths.split(',').map(|path| self.companion(path, 0).or_else(|| self.lose(name, path)));
            return Some(moved.collect::<Option<Vec<_>>>()?.join(",") + names);
        }
        let Some(mut file) = self.copy(value, 0) else { return self.lose(name, value) };
        file.secret |= files::holds_credentials(name);
        let ending = value.rsplit_once('.').map(|(_, ending)| ending);
        let ending = ending.filter(|it| ["yaml", "yml", "json", "csv", "crt", "pem", "conf"].contains(it));
        let local = ending.map_or_else(|| name.to_owned(), |ending| format!("{name}.{ending}"));
        if name.contains('.') || name.starts_with('_') {
            return self.lose(name, value);
        }
        let (secret, path) = (file.secret, self.draft.add_file(format!("{}/{local}", self.component), file));
        self.listed[name] = if secret { json!({ "path": path, "secret": true }) } else { json!(path) };
        None
    }

    /// The settings in the file that a flag names.
    pub fn document(&mut self, name: &str, path: &str) -> Value {
        let parsed = self.read(path).and_then(|file| serde_saphyr::from_str(&file.text).ok()).filter(Value::is_object);
        let mut document = parsed.or_else(|| self.lose(name, path)).unwrap_or_else(|| json!({}));
        // A key that is pasted in, such as an extender's `keyData`, has no place in an inventory.
        if document.to_string().contains("\"keyData\"") {
            self.lose::<()>(name, path);
            return json!({});
        }
        values::drop_secrets(&mut document, (self.master.name, self.component), &mut self.draft.report);
        document
    }

    fn lose<T>(&mut self, name: &str, path: &str) -> Option<T> {
        let component = self.component;
        let text =
            format!("{component}'s `{name}`: {path} is no text file on the host, or holds keys that must stay there");
        self.draft.report.cannot_carry_over.add_on(self.master.name, text);
        None
    }

    /// The file at this path in the container, if it is text that may be copied.
    fn read(&mut self, path: &str) -> Option<CopiedFile> {
        let is_plain = |it: &String| {
            is_word(it, "/._-+@") && !["/dev/", "/proc/", "/sys/"].iter().any(|root| it.starts_with(root))
        };
        let (state, on_host) = (self.master.host.state, self.pod.on_host(path).filter(is_plain)?);
        self.draft.consulted.insert(on_host.clone());
        let text = state.text(&on_host).filter(|text| !text.trim().is_empty())?;
        let keys = KEY_PATHS.iter().filter(|path| path.ends_with(".key")).filter_map(|path| state.text(path));
        if text.contains("EncryptionConfig") || keys.map(str::trim).any(|key| !key.is_empty() && text.contains(key)) {
            return None;
        }
        self.used.insert(path.to_owned());
        let has_login = ["token:", "\"token\"", "password"].iter().any(|word| text.contains(word));
        let is_closed = state.files[&on_host].mode & 0o004 == 0;
        Some(CopiedFile { text: text.to_owned(), secret: has_login || is_closed || has_private_key(text) })
    }

    /// Like `read`, with the files that it names copied too, and named by their new paths.
    fn copy(&mut self, path: &str, depth: usize) -> Option<CopiedFile> {
        let mut file = self.read(path)?;
        let (mut named, mut moved) = (BTreeSet::new(), BTreeMap::new());
        references(&serde_saphyr::from_str(&file.text).unwrap_or_default(), &mut named);
        let folder = path.rsplit_once('/').map_or("", |(folder, _)| folder);
        for (key, name) in named.into_iter().filter(|_| depth < DEEPEST) {
            let whole = if name.starts_with('/') { name.clone() } else { format!("{folder}/{name}") };
            // A `path` may as well be a URL's.
            let new = self.companion(&whole, depth + 1).or_else(|| (key != "path").then(|| self.lose(&key, &whole))?);
            moved.extend(new.map(|new| (name, new)));
        }
        let is_gap = |c: char| c.is_whitespace() || "\"',{}[]".contains(c);
        let words = file.text.split_inclusive(is_gap).map(|piece| {
            let word = piece.trim_end_matches(is_gap);
            moved.get(word).map_or_else(|| piece.to_owned(), |new| format!("{new}{}", &piece[word.len()..]))
        });
        file.text = words.collect();
        Some(file)
    }

    /// Copies a file that has no flag of its own, and returns the path that it will have.
    fn companion(&mut self, path: &str, depth: usize) -> Option<String> {
        if let Some(new) = self.companions.get(path).map(String::as_str).or(is_kpushs(path).then_some(path)) {
            return Some(new.to_owned());
        }
        let file = self.copy(path, depth)?;
        // The number keeps it apart from a flag's file and from a namesake, and no ending may make it a template.
        let name = path.rsplit('/').next()?.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let key =
            format!("{}-{}", entries(&self.listed).count() + 1, name[..name.len().min(100)].replace(".j2", "-j2"));
        let (secret, local) = (file.secret, self.draft.add_file(format!("{}/{key}", self.component), file));
        self.listed[&key] = json!({ "path": local, "flag": false, "secret": secret.then_some(true) });
        self.companions.insert(path.to_owned(), files::path(self.component, &key));
        self.companions.get(path).cloned()
    }
}

fn is_kpushs(path: &str) -> bool {
    let parts = path.strip_prefix("/etc/kubernetes/").and_then(|rest| rest.rsplit_once('.'));
    parts.is_some_and(|(stem, ending)| KPUSHS_OWN.contains(&stem) && ["conf", "crt", "key", "pub"].contains(&ending))
}

fn references(value: &Value, found: &mut BTreeSet<(String, String)>) {
    for (key, inner) in entries(value) {
        let path = inner.as_str().filter(|path| REFERENCES.contains(&key.as_str()) && is_word(path, "/._-+@"));
        found.extend(path.map(|path| (key.clone(), path.to_owned())));
        references(inner, found);
    }
    items(value).iter().for_each(|item| references(item, found));
}
