//! The API server, with the controller manager and the scheduler beside it: their certificates, the flags that kpush
//! depends on, and the address at which hosts reach the API.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::certificates::{Certificates, Subject};
use crate::family::{bracketed, nth_address, respelled};
use crate::inventory::{Cluster, Endpoint, Inventory};
use crate::names::is_dns_label;
use crate::pki::leaf::{Leaf, Life};
use crate::state::record::{Record, RecordedHost};

pub const API_PORT: u16 = 6443;

/// The flags and configuration keys that an inventory may not set, each with its component. Gates, certificates or
/// membership depend on them.
pub const PROTECTED: &[(&str, &str)] = &[
    ("kube-apiserver", "secure-port"),
    ("kube-apiserver", "etcd-servers"),
    ("kube-apiserver", "etcd-prefix"),
    ("kube-apiserver", "service-cluster-ip-range"),
    ("kube-controller-manager", "secure-port"),
    ("kube-scheduler", "secure-port"),
    ("kube-scheduler", "config"),
];

/// Where a host's services reach the API.
pub fn endpoint(inventory: &Inventory) -> Endpoint {
    inventory.cluster.api_endpoint.clone().unwrap_or_else(|| Endpoint { host: "127.0.0.1".to_owned(), port: 6444 })
}

/// The URL at which a host's services reach the API.
pub fn url(inventory: &Inventory) -> String {
    let Endpoint { host, port } = endpoint(inventory);
    format!("https://{}:{port}", bracketed(host))
}

/// A warning if the operator's list of admission plugins, which replaces kpush's, lacks the one that confines kubelets.
pub fn unrestricted_nodes(inventory: &Inventory) -> Option<String> {
    const FLAG: &str = "enable-admission-plugins";
    let mut lists = inventory.hosts.iter().filter_map(|host| host.components.get("kube-apiserver")?.flags.get(FLAG));
    lists.any(|list| !list.contains("NodeRestriction")).then(|| {
        format!(
            "kube-apiserver's `{FLAG}` replaces kpush's list, and without NodeRestriction a kubelet can change any node"
        )
    })
}

pub fn certificates<'a>(subject: &Subject<'a>) -> Certificates<'a> {
    let client = |user: &str, group| subject.client(&subject.keys.kubernetes, user, group);
    let names = &subject.local_names() | &api_names(subject.record, subject.cluster, subject.host);
    // An adopted cluster gets kpush's binding for this user only after its hosts.
    let kubelets_group = subject.record.has_kubeadm_hosts().then_some("system:masters");
    vec![
        ("apiserver", subject.server(&subject.keys.kubernetes, "kube-apiserver", names)),
        ("apiserver-kubelet-client", client("kube-apiserver-kubelet-client", kubelets_group)),
        ("controller-manager", client("system:kube-controller-manager", None)),
        ("scheduler", client("system:kube-scheduler", None)),
        // People copy admin.conf, so its certificate expires. kpush has one of its own, which never leaves the master.
        ("admin", Leaf { life: Life::Year, ..client("kpush", Some("system:masters")) }),
        ("kpush", client("kpush", Some("system:masters"))),
        ("front-proxy-client", subject.client(&subject.keys.front_proxy, "front-proxy-client", None)),
    ]
}

/// The names under which the cluster's own clients reach the API, whichever master answers.
fn service_names(record: &Record, cluster: &Cluster) -> Vec<String> {
    let mut names = vec![
        "kubernetes".to_owned(),
        "kubernetes.default".to_owned(),
        "kubernetes.default.svc".to_owned(),
        format!("kubernetes.default.svc.{}", cluster.domain),
    ];
    names.extend(
        record.settings.services.iter().filter_map(|range| nth_address(range, 1)).map(|first| first.to_string()),
    );
    names.extend(cluster.api_endpoint.iter().map(|endpoint| endpoint.host.clone()));
    names.extend(cluster.api_vip.map(|address| address.to_string()));
    names
}

/// The names under which clients reach the API, including each master's addresses. A worker's certificate must not pass
/// for one of them.
pub fn reserved_names(record: &Record, cluster: &Cluster) -> BTreeSet<String> {
    let masters = record
        .masters()
        .flat_map(|(_, master)| [&master.address, &master.dialled].map(|name| respelled(&name.to_lowercase())));
    let local = ["localhost", "127.0.0.1"].map(str::to_owned);
    masters.chain(local).chain(service_names(record, cluster)).collect()
}

fn api_names(record: &Record, cluster: &Cluster, host: &RecordedHost) -> BTreeSet<String> {
    let mut names = service_names(record, cluster);
    names.extend([host.address.to_lowercase(), host.dialled.to_lowercase()]);
    names.extend(cluster.cert_sans.iter().cloned());
    // An SSH alias need not be a DNS name. Addresses get the spelling that a parsed certificate has.
    let usable = names.into_iter().filter_map(|name| match name.parse::<IpAddr>() {
        Ok(address) => Some(address.to_string()),
        Err(_) => name.trim_start_matches("*.").split('.').all(is_dns_label).then_some(name),
    });
    usable.collect()
}
