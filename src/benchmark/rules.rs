//! The tests that controls make of one host. Each quotes only the setting that it judges, since others may be secret.

use serde_json::Value;

use super::{Verdict, some_of};
use crate::probe::PKI_FOLDER;
use crate::probe::security::{ADMIN_KUBECONFIG, KUBELET_KEYS, OTHER_KEYS, Permissions, Process, Program, Running};

const NO_LIVE_CONFIGURATION: &str = "the kubelet's live configuration could not be read through the API";

/// What a setting must be. Only `Unset`, `OrUnset` and `Lacks` are met by one that is absent.
pub enum Want {
    Set,
    Unset,
    Is(&'static str),
    /// This value, which is also the program's default.
    OrUnset(&'static str),
    AtLeast(i64),
    Has(&'static str),
    Lacks(&'static str),
    /// A list of nothing but these.
    Among(&'static [&'static str]),
}

impl Want {
    /// Judges a setting that was given these values. Lists add up, and otherwise the last value counts.
    fn judge(&self, name: &str, values: &[String]) -> (bool, String) {
        let items =
            Vec::from_iter(values.iter().flat_map(|it| it.split(',')).map(str::trim).filter(|it| !it.is_empty()));
        let last = values.last().map(String::as_str).filter(|value| !value.is_empty());
        let is_met = match self {
            Self::Set => last.is_some(),
            Self::Unset => last.is_none(),
            Self::Is(wanted) => last.is_some_and(|value| means(value, wanted)),
            Self::OrUnset(wanted) => last.is_none_or(|value| means(value, wanted)),
            Self::AtLeast(least) => last.and_then(|value| value.parse::<i64>().ok()).is_some_and(|it| it >= *least),
            Self::Has(item) => items.contains(item),
            Self::Lacks(item) => !items.iter().any(|it| it.eq_ignore_ascii_case(item)),
            Self::Among(allowed) => !items.is_empty() && items.iter().all(|item| allowed.contains(item)),
        };
        let seen = match (self, last) {
            (Self::Among(allowed), Some(_)) if !is_met => {
                format!("{name} has {}", some_of(items.iter().filter(|item| !allowed.contains(item))))
            }
            (Self::Has(_) | Self::Lacks(_) | Self::Among(_), _) if !items.is_empty() => {
                format!("{name}={}", items.join(","))
            }
            (_, Some(value)) => format!("{name}={value}"),
            (_, None) => format!("{name} is not set"),
        };
        (is_met, seen)
    }
}

/// Whether a value is the wanted one, in any of the ways in which Go spells a switch.
fn means(value: &str, wanted: &str) -> bool {
    match wanted {
        "true" => ["1", "t", "true"].contains(&&*value.to_lowercase()),
        "false" => ["0", "f", "false"].contains(&&*value.to_lowercase()),
        _ => value == wanted,
    }
}

/// Met if all are. What is shown is those that are not, if there are any.
fn all(results: impl IntoIterator<Item = (bool, String)>) -> (bool, String) {
    let (met, unmet): (Vec<_>, Vec<_>) = results.into_iter().partition(|(is_met, _)| *is_met);
    (unmet.is_empty(), some_of(if unmet.is_empty() { met } else { unmet }.into_iter().map(|(_, seen)| seen)))
}

pub fn flags(process: &Process, names: &[&str], want: &Want) -> Verdict {
    let values = |name: &str| process.flags.get(name).map_or(&[][..], Vec::as_slice);
    Ok(all(names.iter().map(|name| want.judge(&format!("--{name}"), values(name)))))
}

pub fn live(running: &Running, keys: &[&str], want: &Want) -> Verdict {
    let configuration = running.kubelet.as_ref().ok_or(NO_LIVE_CONFIGURATION)?;
    let value = |key: &str| key.split('.').fold(configuration, |value, part| &value[part]);
    Ok(all(keys.iter().map(|key| want.judge(key, &words(value(key))))))
}

/// A configuration's value as a flag would have it.
pub fn words(value: &Value) -> Vec<String> {
    match value {
        Value::Null => Vec::new(),
        Value::String(text) => vec![text.clone()],
        Value::Array(items) => items.iter().flat_map(words).collect(),
        other => vec![other.to_string()],
    }
}

/// The files that a control is about.
pub enum Files {
    /// The unit, which takes the place of the benchmark's static pod.
    Unit,
    Flag(&'static str),
    Kubeconfig,
    Admin,
    KubeletAuthority,
    Networks,
    /// The folder of keys, and all in it.
    Pki,
    Certificates,
    /// Those in that folder, the kubelet's own, and the masters' other files of keys and tokens.
    PrivateKeys,
}

impl Files {
    pub fn of(&self, running: &Running, program: Program, process: &Process) -> Result<Vec<String>, String> {
        let under = |folder: &'static str| running.permissions.iter().filter(move |(path, _)| path.starts_with(folder));
        let paths = |files: &mut dyn Iterator<Item = (&String, &Permissions)>| files.map(|it| it.0.clone()).collect();
        let named = |path: Option<&str>| Vec::from_iter(path.map(str::to_owned));
        let pki_is_listed = running.permissions.contains_key(PKI_FOLDER);
        Ok(match self {
            Self::Unit if process.unit_files.is_empty() => return Err("systemd names no file for the unit".to_owned()),
            Self::Unit => process.unit_files.clone(),
            Self::Flag(name) => named(process.flag(name)),
            Self::Kubeconfig => named(Some(running.kubeconfig(program).ok_or("its kubeconfig was not found")?)),
            Self::Admin => paths(&mut under(ADMIN_KUBECONFIG)),
            Self::KubeletAuthority if running.kubelet.is_none() => return Err(NO_LIVE_CONFIGURATION.to_owned()),
            Self::KubeletAuthority => named(running.kubelet_authority()),
            Self::Networks => paths(&mut under("/etc/cni/net.d/").filter(|(_, it)| !it.is_folder)),
            Self::Pki | Self::Certificates | Self::PrivateKeys if !pki_is_listed => {
                return Err(format!("{PKI_FOLDER} was not found"));
            }
            Self::Pki => paths(&mut under(PKI_FOLDER)),
            Self::Certificates => paths(&mut under(PKI_FOLDER).filter(|(path, _)| path.ends_with(".crt"))),
            Self::PrivateKeys => {
                let own = under(PKI_FOLDER).filter(|(path, _)| path.ends_with(".key"));
                let kubelets = under(KUBELET_KEYS).filter(|(path, _)| path.ends_with(".key") || path.ends_with(".pem"));
                paths(&mut own.chain(kubelets).chain(OTHER_KEYS.into_iter().flat_map(under)))
            }
        })
    }
}

fn each_file(
    running: &Running,
    paths: Result<Vec<String>, String>,
    test: impl Fn(&str, &Permissions) -> (bool, String),
) -> Verdict {
    let judge = |path: &String| match running.permissions.get(path) {
        Some(permissions) => Ok(test(path, permissions)),
        None => Err(format!("{path} was not found")),
    };
    let results = paths?.iter().map(judge).collect::<Result<Vec<_>, _>>()?;
    Ok(if results.is_empty() { (true, "there is no such file".to_owned()) } else { all(results) })
}

pub fn mode(running: &Running, paths: Result<Vec<String>, String>, most: u32) -> Verdict {
    each_file(running, paths, |path, it| (it.mode & !most == 0, format!("{path} has mode {:04o}", it.mode)))
}

pub fn owner(running: &Running, paths: Result<Vec<String>, String>, wanted: &str) -> Verdict {
    // An etcd that has a user of its own must read its keys. It never needs its authority's.
    let is_for_etcd = |path: &str| {
        let rest = path.strip_prefix(PKI_FOLDER).unwrap_or_default();
        rest == "/etcd" || (rest.starts_with("/etcd/") && rest != "/etcd/ca.key")
    };
    each_file(running, paths, |path, Permissions { owner, .. }| {
        let is_etcds = is_for_etcd(path) && owner.split(':').all(|name| ["root", "etcd"].contains(&name));
        (owner == wanted || is_etcds, format!("{path} belongs to {owner}"))
    })
}

/// A file that the process read as it started. One that has changed since says nothing of what runs.
pub fn as_started<'a>(running: &'a Running, process: &Process, path: &str) -> Result<&'a Value, String> {
    match running.documents.get(path) {
        Some(Some(document)) if document.modified <= process.started => Ok(&document.content),
        Some(Some(_)) => Err(format!("{path} has changed since the process started")),
        _ => Err(format!("{path} could not be read")),
    }
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn authorizers(running: &Running, process: &Process, want: &Want) -> Verdict {
    let Some(path) = process.flag("authorization-config") else {
        let default = vec!["AlwaysAllow".to_owned()];
        return Ok(want.judge("--authorization-mode", process.flags.get("authorization-mode").unwrap_or(&default)));
    };
    let listed = items(&as_started(running, process, path)?["authorizers"]);
    Ok(want.judge("authorizers", &Vec::from_iter(listed.iter().flat_map(|it| words(&it["type"])))))
}

/// Only the first provider of the first entry that covers Secrets is used for writing.
pub fn encrypts_secrets(running: &Running, process: &Process) -> Verdict {
    let Some(path) = process.flag("encryption-provider-config") else {
        return Ok((false, "--encryption-provider-config is not set".to_owned()));
    };
    let covers = |entry: &&Value| words(&entry["resources"]).iter().any(|it| ["secrets", "*.", "*.*"].contains(&&**it));
    let entry = items(&as_started(running, process, path)?["resources"]).iter().find(covers);
    let is_first = |name: &&str| entry.is_some_and(|entry| !entry["providers"][0][*name].is_null());
    Ok(match ["secretbox", "kms", "aescbc", "aesgcm"].into_iter().find(is_first) {
        Some(provider) => (provider != "aesgcm", format!("Secrets are written with {provider}")),
        None => (false, "Secrets are written in the clear".to_owned()),
    })
}

/// A setting of a program that ignores the flag once it has a configuration file.
fn configured(running: &Running, process: &Process, key: &str, flag: &str) -> Result<(String, Vec<String>), String> {
    Ok(match process.flag("config") {
        Some(path) => (key.to_owned(), words(&as_started(running, process, path)?[key])),
        None => (format!("--{flag}"), Vec::from_iter(process.flag(flag).map(str::to_owned))),
    })
}

pub fn scheduler_profiling(running: &Running, process: &Process) -> Verdict {
    let (name, values) = configured(running, process, "enableProfiling", "profiling")?;
    Ok(Want::Is("false").judge(&name, &values))
}

pub fn proxy_metrics(running: &Running, process: &Process) -> Verdict {
    let (name, values) = configured(running, process, "metricsBindAddress", "metrics-bind-address")?;
    let is_local = |it: &String| ["", "::1"].contains(&&**it) || it.starts_with("127.") || it.starts_with("[::1]");
    Ok((values.iter().all(is_local), Want::Set.judge(&name, &values).1))
}

pub fn own_etcd_authority(running: &Running, etcd: &Process) -> Verdict {
    let api_server = running.process(Program::ApiServer).ok_or("kube-apiserver is not running")?;
    Ok(match etcd.flag("trusted-ca-file") {
        Some(path) if api_server.flag("client-ca-file") == Some(path) => {
            (false, format!("etcd and the API server both trust {path}"))
        }
        path => Want::Set.judge("--trusted-ca-file", &Vec::from_iter(path.map(str::to_owned))),
    })
}

/// The flags of etcd's TLS towards one `side`, clients or peers. They do nothing for a listener that has no TLS.
pub fn over_tls(etcd: &Process, side: &str, names: &[&str], want: &Want) -> Verdict {
    let main = etcd.flag(&format!("listen-{side}-urls")).unwrap_or("http://localhost");
    let urls =
        main.split(',').chain(etcd.flag(&format!("listen-{side}-http-urls")).into_iter().flat_map(|it| it.split(',')));
    let plain = some_of(urls.map(str::trim).filter(|url| !url.starts_with("https://") && !url.starts_with("unixs:")));
    if plain.is_empty() {
        flags(etcd, names, want)
    } else {
        Ok((false, format!("etcd listens without TLS at {plain}")))
    }
}

pub fn audit_log(_: &Running, process: &Process) -> Verdict {
    let (is_set, seen) = flags(process, &["audit-log-path"], &Want::Set)?;
    Ok((is_set && process.flag("audit-log-path") != Some("/dev/null"), seen))
}

/// A request gets the level of the first rule that it matches, so no rule counts after one that matches all.
pub fn audit_policy(running: &Running, process: &Process) -> Verdict {
    let Some(path) = process.flag("audit-policy-file") else {
        return flags(process, &["audit-policy-file"], &Want::Set);
    };
    let selects = |rule: &Value| {
        let selectors = ["users", "userGroups", "verbs", "resources", "namespaces", "nonResourceURLs"];
        selectors.iter().any(|key| !items(&rule[key]).is_empty())
    };
    let first =
        items(&as_started(running, process, path)?["rules"]).iter().find(|it| it["level"] != "None" || !selects(it));
    Ok(match first.is_some_and(|rule| rule["level"] != "None") {
        true => (true, format!("--audit-policy-file={path}")),
        false => (false, format!("{path} records no request")),
    })
}
