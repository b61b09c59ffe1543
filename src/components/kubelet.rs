//! The kubelet, with kube-proxy beside it: their certificates, the flags that kpush depends on, and how a Node
//! registers.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde_json::json;

use super::apiserver;
use super::certificates::{Certificates, Subject};
use crate::inventory::{Host, Inventory, Role, Taint};
use crate::pki::expiry;
use crate::pki::leaf::{Leaf, Life};
use crate::playbook::File;
use crate::probe::{Facts, TWO_GIGABYTES};

const USUAL_PORT: u16 = 10250;

/// The packages of kubeadm have a drop-in of this name, which starts their own kubelet. One in /etc hides theirs.
pub const KUBEADM_DROP_IN: &str = "/etc/systemd/system/kubelet.service.d/10-kubeadm.conf";

/// The file that hides that drop-in on an adopted host, whatever becomes of the packages.
pub fn kubeadm_mask() -> File {
    let content = "# kpush runs the kubelet here. This file hides the one of the same name in kubeadm's package.\n";
    File { path: KUBEADM_DROP_IN.to_owned(), content: Some(content.to_owned()), ..File::default() }
}

pub const WIPE_SH: &str = concat!(include_str!("proxy.sh"), include_str!("kubelet.sh"));

/// The flags and configuration keys that an inventory may not set, each with its component. Gates, certificates or
/// membership depend on them.
pub const PROTECTED: &[(&str, &str)] = &[
    ("kubelet", "cert-dir"),
    ("kubelet", "config"),
    ("kubelet", "hostname-override"),
    ("kubelet", "node-ip"),
    ("kubelet", "healthz-port"),
    ("kubelet", "healthzPort"),
    ("kube-proxy", "config"),
    ("kube-proxy", "hostname-override"),
    ("kube-proxy", "hostnameOverride"),
];

pub fn certificates<'a>(subject: &Subject<'a>) -> Certificates<'a> {
    let Subject { keys, record, cluster, name, host, state } = *subject;
    let mut serving = subject.own_names();
    if host.role == Role::Worker {
        // A worker can choose its own hostname and addresses, and must not get a certificate that passes for the API's.
        let dialled =
            state.facts.dialled_addresses.iter().map(ToString::to_string).chain([host.address.to_lowercase()]);
        let reserved = &apiserver::reserved_names(record, cluster) - &dialled.collect();
        serving.retain(|name| !reserved.contains(name));
    }
    serving.extend(record.restored_epoch().map(|epoch| restored_name(epoch, host.node_ip())));
    let node = subject.client(&keys.kubernetes, &format!("system:node:{name}"), Some("system:nodes"));
    vec![
        ("kubelet", subject.server(&keys.kubernetes, name.as_str(), serving)),
        ("kubelet-client", Leaf { life: Life::Rotated(expiry::rotated(state)), ..node }),
        ("kube-proxy", subject.client(&keys.kubernetes, "system:kube-proxy", None)),
    ]
}

/// A DNS name for the kubelet's certificate, by which the authority attests that the restore of this epoch has taken
/// over the host at this address. A master's check-epoch.sh looks for it. It cannot be forged: no host can have a name
/// with an underscore, and a kubelet's signing request can have no names.
fn restored_name(epoch: u64, node_ip: IpAddr) -> String {
    format!("{epoch}.{node_ip}._restored.invalid").replace(':', "-")
}

/// What the operator has chosen for a setting whose flag has the same name. The flag wins, as it does in the kubelet.
fn chosen(host: &Host, key: &str) -> Option<String> {
    let flag = host.components.get("kubelet")?.flags.get(key).cloned();
    flag.or_else(|| host.kubelet_setting(key).map(|it| it.as_str().map_or_else(|| it.to_string(), str::to_owned)))
}

fn port(host: &Host) -> u16 {
    chosen(host, "port").and_then(|port| port.parse().ok()).filter(|port| *port != 0).unwrap_or(USUAL_PORT)
}

/// Where the host's kubelet serves.
pub fn endpoint(host: &Host, node_ip: IpAddr) -> SocketAddr {
    let address = chosen(host, "address").and_then(|address| address.parse::<IpAddr>().ok());
    SocketAddr::new(address.filter(|address| !address.is_unspecified()).unwrap_or(node_ip), port(host))
}

/// The ports on which to look for the kubelet of a host that the inventory lacks: the usual one, and any listed host's.
pub fn likely_ports(inventory: &Inventory) -> BTreeSet<u16> {
    inventory.hosts.iter().map(port).chain([USUAL_PORT]).collect()
}

/// Whether kpush turns swap off on the host. It does unless the operator has set `failSwapOn` to false.
pub fn swap_off(host: &Host) -> bool {
    host.kubelet_setting("failSwapOn") != Some(&json!(false))
}

/// The CPU and RAM that the kubelet reserves for services outside pods. None on a small host, or if the operator has
/// set any reservation, and so decides all of it.
pub fn reserved(inventory: &Inventory, host: &Host, facts: &Facts) -> Option<serde_json::Value> {
    const SETTINGS: [&str; 4] = ["kubeReserved", "systemReserved", "reservedMemory", "reservedSystemCPUs"];
    const FLAGS: [&str; 4] = ["kube-reserved", "system-reserved", "reserved-memory", "reserved-cpus"];
    let has_flag = |flag: &&str| host.components.get("kubelet").is_some_and(|own| own.flags.contains_key(*flag));
    let is_chosen = SETTINGS.iter().any(|key| host.kubelet_setting(key).is_some()) || FLAGS.iter().any(has_flag);
    let is_small = facts.memory.is_some_and(|memory| memory < TWO_GIGABYTES);
    (!is_chosen && !is_small).then(|| match host.role {
        // Static pods share the room that is left for pods, so a reservation for them would only limit them.
        Role::Master if !super::pods::are_wanted(inventory) => json!({ "cpu": "250m", "memory": "1Gi" }),
        _ => json!({ "cpu": "100m", "memory": "384Mi" }),
    })
}

/// The flags that give a Node its labels and taints from its first moment.
pub fn registration(host: &Host, more_taints: &[Taint]) -> Vec<String> {
    // NodeRestriction forbids a kubelet to set labels with Kubernetes' own prefixes, so those go through the API.
    let reserved = |key: &str| {
        key.split_once('/').is_some_and(|(prefix, _)| prefix.ends_with("kubernetes.io") || prefix.ends_with("k8s.io"))
    };
    let labels: Vec<String> =
        host.labels.iter().filter(|(key, _)| !reserved(key)).map(|(key, value)| format!("{key}={value}")).collect();
    let taints: Vec<String> = host
        .taints
        .iter()
        .chain(more_taints)
        .map(|taint| format!("{}={}:{}", taint.key, taint.value, taint.effect))
        .collect();
    let flags = [("--node-labels", labels), ("--register-with-taints", taints)];
    flags
        .into_iter()
        .filter(|(_, list)| !list.is_empty())
        .map(|(flag, list)| format!("{flag}={}", list.join(",")))
        .collect()
}
