//! Carries over one kubelet's settings and flags, and states the defaults that it goes by where kpush has others.

use serde_json::{Value, json};

use super::Member;
use super::cluster::Basics;
use super::report::Report;
use super::values::{self, entries};
use crate::components::kubelet::PROTECTED;
use crate::kubeadm::KUBELET_EXTRA_PATHS;
use crate::names::is_word;

const NAME: &str = "kubelet";
/// The settings, each with its flag, that kpush makes itself to the same effect.
const REPLACED: [(&str, &str); 11] = [
    ("apiVersion", "bootstrap-kubeconfig"),
    ("kind", "kubeconfig"),
    ("", "config"),
    ("", "hostname-override"),
    ("", "node-ip"),
    ("", "node-labels"),
    ("", "pod-infra-container-image"),
    ("containerRuntimeEndpoint", "container-runtime-endpoint"),
    ("registerWithTaints", "register-with-taints"),
    ("rotateCertificates", "rotate-certificates"),
    ("serverTLSBootstrap", "rotate-server-certificates"),
];
/// The settings on which kpush depends, each with its flag and the value that loses nothing.
const FIXED: [(&str, &str, &str); 6] = [
    ("", "cert-dir", "/var/lib/kubelet/pki"),
    ("healthzBindAddress", "healthz-bind-address", "127.0.0.1"),
    ("healthzPort", "healthz-port", "10248"),
    ("staticPodPath", "pod-manifest-path", "/etc/kubernetes/manifests"),
    ("tlsCertFile", "tls-cert-file", ""),
    ("tlsPrivateKeyFile", "tls-private-key-file", ""),
];
/// The settings that kpush reads or writes, each with its flag and the kubelet's default.
const STATED: [(&str, &str, &str); 4] = [
    ("address", "address", "0.0.0.0"),
    ("cgroupDriver", "cgroup-driver", "cgroupfs"),
    ("clusterDomain", "cluster-domain", ""),
    ("resolvConf", "resolv-conf", "/etc/resolv.conf"),
];

/// The cgroup driver that the kubelet's own settings name.
pub fn cgroup_driver<'a>(member: &'a Member<'_>) -> &'a str {
    member.host.kubelet_setting("cgroup-driver", "cgroupDriver").filter(|it| !it.is_empty()).unwrap_or("cgroupfs")
}

/// The host's `[components.kubelet]`.
pub fn read(member: &Member<'_>, basics: &Basics, report: &mut Report) -> Value {
    let (host, place) = (&member.host, (member.name, NAME));
    let (mut config, mut flags) = (host.kubelet_config.clone(), json!({}));
    for (name, given) in &host.kubelet_flags {
        let name = name.replace('_', "-");
        flags[&name] = json!(values::one_value(&name, given, place, report));
    }
    if config["serverTLSBootstrap"] == true || flags["rotate-server-certificates"] == "true" {
        report.changes.add_on(member.name, "the kubelet serves with a certificate from kpush, and requests none");
    }
    let mut take = |key: &str, flag: &str| {
        let (set, flagged) = (values::take(&mut config, &[key]), values::take(&mut flags, &[flag]));
        let value = flagged.filter(|it| !it.is_null()).or(set).filter(|it| !it.is_null())?;
        Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    };
    REPLACED.into_iter().for_each(|(key, flag)| drop(take(key, flag)));
    for (key, flag, usual) in FIXED {
        if let Some(value) = take(key, flag).filter(|value| value.trim_end_matches('/') != usual && !value.is_empty()) {
            let name = if host.kubelet_flags.contains_key(flag) { format!("--{flag}") } else { key.to_owned() };
            let text = format!("the kubelet's {name} {value}: kpush depends on its own value");
            report.cannot_carry_over.add_on(member.name, text);
        }
    }
    let stated = STATED.map(|(key, flag, default)| (key, take(key, flag).unwrap_or_else(|| default.to_owned())));
    let keeps_swap = take("failSwapOn", "fail-swap-on").is_some_and(|value| value == "false");
    stated.into_iter().for_each(|(key, value)| config[key] = json!(value));
    config["failSwapOn"] = json!(keeps_swap.then_some(false));
    if config["clusterDNS"].is_null() {
        config["clusterDNS"] = json!([]);
    }

    // kubeadm writes a duration that is not set as 0s, which the kubelet reads as its default.
    values::prune(&mut config, &mut |key, value| {
        (*value == "0s" && !key.contains('.')) || (key == "vmodule" && *value == json!([]))
    });
    let mut config = values::beyond(&config, &kpushs(member, basics));
    // An empty list of thresholds means none, where a missing one means the default.
    config
        .as_object_mut()
        .into_iter()
        .for_each(|all| all.retain(|key, it| key == "evictionHard" || !values::is_empty(it)));
    PROTECTED
        .iter()
        .filter(|(component, _)| *component == NAME)
        .for_each(|(_, key)| drop(values::take(&mut flags, &[key])));
    values::drop_secrets(&mut config, place, report);
    values::drop_secrets(&mut flags, place, report);

    for (name, path) in entries(&flags).filter(|(name, _)| name.contains("config") || name.ends_with("bin-dir")) {
        let text = format!("the kubelet's --{name}={path}, which stays on the host; one that joins later needs it too");
        report.keeps.add_on(member.name, text);
    }
    for path in KUBELET_EXTRA_PATHS {
        let names = host.state.lines(path).filter_map(|line| Some(line.split_once('=')?.0.trim()));
        for name in names.filter(|name| is_word(name, "_") && *name != "KUBELET_EXTRA_ARGS") {
            report.cannot_carry_over.add_on(member.name, format!("the kubelet's variable {name}, from {path}"));
        }
    }
    let drop_ins = host.state.drop_ins.iter().filter(|it| it.changes_start && it.path.contains("/kubelet.service.d/"));
    for drop_in in drop_ins.filter(|it| !it.path.ends_with("/10-kubeadm.conf")) {
        let text = format!("any flags or variables that {} gives the kubelet, which were not read", drop_in.path);
        report.cannot_carry_over.add_on(member.name, text);
    }
    let names = Vec::from_iter(entries(&config).chain(entries(&flags)).map(|(name, _)| name.as_str()));
    if !names.is_empty() {
        report.keeps.add_on(member.name, format!("the kubelet's {}", names.join(", ")));
    }
    values::without_empty(json!({ "config": config, "flags": flags }))
}

/// What the host would get without a line in the inventory.
fn kpushs(member: &Member<'_>, basics: &Basics) -> Value {
    let buffer = json!({ "infoBufferSize": "0" });
    json!({
        "authentication": {
            "anonymous": { "enabled": false },
            "webhook": { "enabled": true },
            "x509": { "clientCAFile": "/etc/kubernetes/pki/ca.crt" },
        },
        "authorization": { "mode": "Webhook" },
        "cgroupDriver": "systemd",
        "clusterDNS": [basics.dns],
        "clusterDomain": basics.domain,
        "logging": { "flushFrequency": 0, "options": { "json": buffer, "text": buffer }, "verbosity": 0 },
        "readOnlyPort": 0,
        "resolvConf": member.host.state.facts.resolver.path(),
    })
}
