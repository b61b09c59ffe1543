//! The operator's files for a component: where each is on a host, and what it does to the component's flags.
//!
//! Such a file joins the component's own playbook. So a host gets it only in that host's turn of the rollout, even if
//! the daemon would reload it at once, and an undo puts it back together with the unit.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{Error, Result};
use crate::inventory::{Component, Host, Inventory};
use crate::playbook::release::{Generation, Release};
use crate::playbook::{File, Playbook, outside_name};

const FOLDER: &str = "/etc/kubernetes/files";

pub const API_SERVER: &str = "kube-apiserver";
pub const AUDIT_POLICY: &str = "audit-policy-file";
pub const AUTHENTICATION: &str = "authentication-config";
pub const AUTHORIZATION: &str = "authorization-config";

/// Each file's flag, with the start of the flags beside which the API server refuses it.
const CONFLICTS: [(&str, &str); 3] =
    [(AUTHORIZATION, "authorization-mode"), (AUTHORIZATION, "authorization-webhook-"), (AUTHENTICATION, "oidc-")];

/// The endings of the flags whose files hold credentials, and so are secret without being marked.
const CREDENTIALS: [&str; 5] =
    ["cloud-config", "encryption-provider-config", "kubeconfig", "token-auth-file", "webhook-config-file"];

/// A policy records nothing without a log or a webhook.
const AUDIT_LOG: (&str, &str) = ("audit-log-path", "/var/log/kubernetes/audit.log");
/// Without these the API server may keep every old log. With them all logs take at most 1.1 GB.
const AUDIT_ROTATION: [(&str, &str); 3] =
    [("audit-log-maxage", "30"), ("audit-log-maxbackup", "10"), ("audit-log-maxsize", "100")];

pub fn holds_credentials(flag: &str) -> bool {
    CREDENTIALS.iter().any(|ending| flag.ends_with(ending))
}

pub fn path(component: &str, key: &str) -> String {
    format!("{FOLDER}/{component}/{key}")
}

/// The component and the key of the file at this path on a host, if the inventory can list one there.
pub fn listed_at(path: &str) -> Option<(&str, &str)> {
    path.strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('/')
}

/// Where each of the host's files is, by component and key.
pub fn paths(host: &Host) -> BTreeMap<&String, BTreeMap<&String, String>> {
    let components = host.components.iter();
    components.map(|(name, own)| (name, own.files.keys().map(|key| (key, path(name, key))).collect())).collect()
}

/// Adds to a component's playbook the files that the host has for it. Only the project knows what they hold.
pub fn add(playbook: &mut Playbook, host: &Host) {
    for (key, file) in host.components.get(&playbook.name).into_iter().flat_map(|own| &own.files) {
        playbook.files.push(File {
            path: path(&playbook.name, key),
            template: file.is_template().then(|| outside_name(&file.path)),
            source: (!file.is_template()).then(|| file.path.display().to_string()),
            secret: file.secret || holds_credentials(key),
            is_components: true,
            ..File::default()
        });
    }
}

/// The operator's flags for a component, with those that its files bring.
pub fn flags(name: &str, component: &Component) -> BTreeMap<String, String> {
    let mut flags = component.flags.clone();
    flags.extend(component.file_flags().map(|key| (key.clone(), path(name, key))));
    if name == API_SERVER && component.has_file(AUDIT_POLICY) {
        let has_log = flags.contains_key(AUDIT_LOG.0) || !flags.contains_key("audit-webhook-config-file");
        for (flag, value) in AUDIT_ROTATION.into_iter().chain([AUDIT_LOG]).filter(|_| has_log) {
            flags.entry(flag.to_owned()).or_insert_with(|| value.to_owned());
        }
    }
    flags
}

/// Whether kpush must drop this flag of its own, because one of the `users` flags names a file that conflicts with it.
pub fn displaces(users: &BTreeMap<String, String>, flag: &str) -> bool {
    let is_listed = |key: &str| users.get(key).and_then(|path| listed_at(path)) == Some((API_SERVER, key));
    CONFLICTS.iter().any(|(key, start)| flag.starts_with(start) && is_listed(key))
}

/// Refuses a file that the API server would not start with, or that would switch off a part of the inventory.
pub fn check(inventory: &Inventory) -> Result<()> {
    let version = &inventory.cluster.kubernetes;
    let mut faults = BTreeSet::new();
    for own in inventory.hosts.iter().filter_map(|host| host.components.get(API_SERVER)) {
        for (key, start) in CONFLICTS.into_iter().filter(|(key, _)| own.has_file(key)) {
            let others = own.flags.keys().chain(own.file_flags()).filter(|flag| flag.starts_with(start));
            let help = "remove that flag, and say the same in the file";
            faults.extend(others.map(|flag| (key, format!("the API server refuses it beside `{flag}`"), help)));
            if Release::of(version).generation == Generation::Legacy {
                faults.insert((key, format!("Kubernetes {version} has no such flag"), "use `flags` for this"));
            }
        }
        if own.has_file("token-auth-file") && !inventory.tokens.is_empty() {
            let help = "keep all static tokens in one of the two";
            faults.insert(("token-auth-file", "it would replace the tokens of [tokens]".to_owned(), help));
        }
    }
    Error::all(faults.into_iter().map(|(key, cause, help)| {
        let key = format!("components.{API_SERVER}.files.{key}");
        Error::input(format!("{key}: {cause}")).about(key).help(help)
    }))
}
