//! Carries over the flags of etcd and the control plane that differ from kubeadm's own, and reports the rest of what
//! their manifests have. An inventory has one set of flags for all masters, which is the first master's.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::cluster::Basics;
use super::files::Copier;
use super::report::Report;
use super::values::{self, entries};
use super::{Draft, Found, Member};
use crate::components::files::AUDIT_POLICY;
use crate::components::{apiserver, etcd};
use crate::family::bracketed;
use crate::kubeadm::host::Pod;
use crate::kubeadm::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER};
use crate::probe::cluster::{items, text};
use crate::state::encryption;

const USUAL_FLAGS: &str = include_str!("usual-flags.txt");
/// The starts of the names that kubeadm gives its own volumes.
const USUAL_VOLUMES: [&str; 9] = [
    "ca-certs",
    "etc-ca-certificates",
    "etc-pki",
    "etcd-",
    "flexvolume-dir",
    "k8s-certs",
    "kubeconfig",
    "usr-local-share-ca-certificates",
    "usr-share-ca-certificates",
];
const ISSUER: &str = "service-account-issuer";
const AUDIT_LOG: &str = "audit-log-path";
const ENCRYPTION: &str = "encryption-provider-config";

pub fn read(found: &Found<'_>, basics: &Basics, draft: &mut Draft) {
    let first = found.first();
    for (component, pod) in &first.host.pods {
        let own = settings(first, (component, pod), basics, draft);
        for master in found.masters().skip(1) {
            let Some(pod) = master.host.pods.get(component) else { continue };
            let mut theirs =
                Draft { folder: draft.folder.clone(), report: std::mem::take(&mut draft.report), ..Draft::default() };
            let other = settings(master, (component, pod), basics, &mut theirs);
            (draft.report, draft.consulted) = (theirs.report, &draft.consulted | &theirs.consulted);
            let files =
                theirs.files.iter().filter(|(name, it)| draft.files.get(*name).is_some_and(|own| own.text != it.text));
            let mut differing = BTreeSet::from_iter(files.filter_map(|(name, _)| name.rsplit('/').next()));
            for part in ["flags", "files", "config"] {
                let keys = entries(&own[part]).chain(entries(&other[part])).map(|(key, _)| key.as_str());
                differing.extend(keys.filter(|key| own[part][key] != other[part][key]));
            }
            for name in differing {
                let text = format!("{component}'s `{name}` differs from {}'s, and all masters get that", first.name);
                draft.report.changes.add_on(master.name, text);
            }
        }
        let names = ["flags", "files", "config"].into_iter().flat_map(|part| entries(&own[part]));
        let names = Vec::from_iter(names.map(|(name, _)| name.as_str()));
        if !names.is_empty() {
            draft.report.keeps.add(format!("{component}'s {}", names.join(", ")));
            draft.inventory["components"][component] = own;
        }
    }
    let issuer = first.host.pods.get(API_SERVER).and_then(|pod| pod.flags.get(ISSUER)?.first());
    issuer.into_iter().for_each(|issuer| draft.report.keeps.add(format!("the tokens' issuer {issuer}")));
    if first.flag(API_SERVER, ENCRYPTION).is_some() {
        draft.report.keeps.add("the keys that Secrets are encrypted with, which stay on the masters");
        draft
            .report
            .changes
            .add(format!("the keys for Secrets move to {}, where you go on rotating them by hand", encryption::PATH));
    } else {
        draft.report.changes.add("Secrets are encrypted at rest, once the last host is done");
    }
}

/// One master's table for a component.
fn settings(master: &Member<'_>, (component, pod): (&str, &Pod), basics: &Basics, draft: &mut Draft) -> Value {
    let place = (master.name, component);
    let mut flags = json!({});
    for (name, given) in &pod.flags {
        let name = if component == ETCD { name.clone() } else { name.replace('_', "-") };
        let (usual, is_fixed) = usual(master, (component, &name), basics);
        if given.iter().all(|value| usual.as_ref().is_some_and(|usual| usual == "*" || usual == value)) {
            continue;
        }
        if is_fixed || [etcd::PROTECTED, apiserver::PROTECTED].concat().contains(&(component, &name)) {
            let text = format!("{component}'s --{name}={}: kpush depends on its own value", given.join(" and "));
            draft.report.cannot_carry_over.add_on(master.name, text);
            continue;
        }
        let value = values::one_value(&name, given, place, &mut draft.report);
        flags[&name] =
            json!(value.and_then(|value| for_any_master(master, (component, &name), value, &mut draft.report)));
    }
    add_implied(&mut flags, component, pod);
    values::drop_secrets(&mut flags, place, &mut draft.report);

    let mut copier = Copier::new(master, (component, pod), draft);
    let config = (component == SCHEDULER).then(|| scheduler_config(pod, &mut flags, &mut copier));
    let named =
        entries(&flags).filter_map(|(name, value)| Some((name.clone(), json!(copier.flag(name, value.as_str()?)?))));
    let flags = Value::Object(named.collect());
    let (files, mut used) = copier.finish();
    used.extend(pod.flag(ENCRYPTION).map(str::to_owned));
    report_the_pod(place, pod, &used, &mut draft.report);
    values::without_empty(json!({ "flags": flags, "files": files, "config": config }))
}

/// The value that kubeadm gives a flag on this master, and whether kpush takes no other.
fn usual(master: &Member<'_>, (component, name): (&str, &str), basics: &Basics) -> (Option<String>, bool) {
    let start = format!("{component} {name} ");
    let Some(rest) = USUAL_FLAGS.lines().find_map(|line| line.strip_prefix(&start)) else { return (None, false) };
    let address = master.advertised();
    let value = (rest.trim_end_matches(" fixed"))
        .replace("{url-host}", &address.map(bracketed).unwrap_or_default())
        .replace("{loopback}", if address.is_some_and(|it| it.is_ipv6()) { "[::1]" } else { "127.0.0.1" })
        .replace("{pods}", &basics.pods.to_string())
        .replace("{domain}", &basics.domain)
        .replace("{cluster}", &basics.name);
    (Some(value), rest.ends_with(" fixed"))
}

/// Makes an address to listen on suit every master, and kpush's gates, which ask on loopback.
fn for_any_master(
    master: &Member<'_>,
    (component, name): (&str, &str),
    value: String,
    report: &mut Report,
) -> Option<String> {
    if !(name == "bind-address" || name.starts_with("listen-")) {
        return Some(value);
    }
    let own = Vec::from_iter(master.host.state.facts.addresses.iter().copied());
    let is_own = own.iter().any(|own| value == own.to_string() || value.contains(&format!("//{}:", bracketed(own))));
    let has_loopback =
        |port: u16| ["127.0.0.1", "0.0.0.0", "[::]"].iter().any(|it| value.contains(&format!("//{it}:{port}")));
    let everywhere = match (component, name) {
        (ETCD, "listen-metrics-urls") if is_own => "http://0.0.0.0:2381",
        (ETCD, "listen-metrics-urls") if !has_loopback(2381) => return Some(format!("{value},http://127.0.0.1:2381")),
        (CONTROLLER_MANAGER | SCHEDULER, "bind-address") if is_own => "0.0.0.0",
        _ if is_own || (name == "listen-client-urls" && !has_loopback(2379)) => {
            let text = format!("{component}'s --{name}, which names the master's own address; kpush's default applies");
            report.cannot_carry_over.add_on(master.name, text);
            return None;
        }
        _ => return Some(value),
    };
    let text = format!("{component}'s --{name} becomes {everywhere}, since all masters share one value");
    report.changes.add_on(master.name, text);
    Some(everywhere.to_owned())
}

/// States the defaults that the cluster goes by and that kpush would otherwise replace.
fn add_implied(flags: &mut Value, component: &str, pod: &Pod) {
    let implied = match component {
        // Without the first two, kpush would delete old audit logs.
        API_SERVER => {
            let logs = (pod.flag(AUDIT_POLICY).and(pod.flag(AUDIT_LOG))).map(|_| "0");
            vec![("audit-log-maxage", logs), ("audit-log-maxbackup", logs)]
        }
        CONTROLLER_MANAGER => vec![("allocate-node-cidrs", Some("false")), ("cluster-cidr", Some(""))],
        _ => Vec::new(),
    };
    for (name, value) in implied.into_iter().filter(|(name, _)| pod.flag(name).is_none()) {
        flags[name] = json!(value);
    }
}

/// kpush gives the scheduler a file, beside which it ignores some flags. So those go into the file.
fn scheduler_config(pod: &Pod, flags: &mut Value, copier: &mut Copier<'_>) -> Value {
    let moved = [
        ("kube-api-burst", ["clientConnection", "burst"].as_slice()),
        ("kube-api-qps", &["clientConnection", "qps"]),
        ("profiling", &["enableProfiling"]),
        ("contention-profiling", &["enableContentionProfiling"]),
    ];
    let mut config = json!({});
    for (flag, path) in moved {
        if let Some(value) = values::take(flags, &[flag]).and_then(|it| serde_json::from_str(it.as_str()?).ok()) {
            *path.iter().fold(&mut config, |table, key| &mut table[key]) = value;
        }
    }
    if let Some(path) = pod.flag("config") {
        config = copier.document("config", path);
        for own in [["apiVersion"].as_slice(), &["kind"], &["clientConnection", "kubeconfig"]] {
            values::take(&mut config, own);
        }
    }
    config
}

/// Reports what a manifest has beyond its flags, since kpush writes its own. `used` has the paths that are seen to.
fn report_the_pod((host, component): (&str, &str), pod: &Pod, used: &BTreeSet<String>, report: &mut Report) {
    let spec = &pod.manifest["spec"];
    let container = &spec["containers"][0];
    let mut lose = |what: String| report.cannot_carry_over.add_on(host, format!("{component}'s {what}"));
    for mount in items(&container["volumeMounts"]) {
        let (name, path) = (text(&mount["name"]), text(&mount["mountPath"]));
        if !USUAL_VOLUMES.iter().any(|usual| name.starts_with(usual)) && !used.iter().any(|it| it.starts_with(&path)) {
            lose(format!("volume at {path}"));
        }
    }
    items(&container["env"]).iter().for_each(|variable| lose(format!("variable {}", text(&variable["name"]))));
    for other in items(&spec["containers"]).iter().skip(1).chain(items(&spec["initContainers"])) {
        lose(format!("further container {}", text(&other["name"])));
    }
    let others = [
        ("resource limits", &container["resources"]["limits"]),
        ("`hostAliases`", &spec["hostAliases"]),
        ("`dnsConfig`", &spec["dnsConfig"]),
        ("`dnsPolicy`", &spec["dnsPolicy"]),
        ("`runAsUser`, as it runs as root under kpush", &spec["securityContext"]["runAsUser"]),
    ];
    others.into_iter().filter(|(_, value)| !values::is_empty(value)).for_each(|(what, _)| lose(what.to_owned()));
}
