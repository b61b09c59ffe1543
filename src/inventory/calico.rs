//! `[network.calico]`: where Calico keeps its state, and how it carries packets between nodes.

use std::path::PathBuf;

use serde::Serialize;

use super::hosts::ListedHost;
use super::keys::{Keys, section};
use super::model::{Datastore, Encapsulation, Role};
use super::parsers::{self, Checked};
use super::reader::Table;
use super::report::Problem;
use super::rules::{choice, list, text};

const DATASTORES: &[(&str, Datastore)] = &[("kubernetes", Datastore::Kubernetes), ("etcd", Datastore::Etcd)];
const ENCAPSULATIONS: &[(&str, Encapsulation)] = &[
    ("vxlan", Encapsulation::Vxlan),
    ("vxlan-cross-subnet", Encapsulation::VxlanCrossSubnet),
    ("ipip", Encapsulation::Ipip),
    ("ipip-cross-subnet", Encapsulation::IpipCrossSubnet),
    ("none", Encapsulation::None),
];

section! {
    /// The PEM files are on the operator's machine, and their paths are as written in the inventory.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Calico {
        datastore: Datastore = choice("Where Calico keeps its state", DATASTORES).or_else(default_datastore),
        etcd_endpoints: Vec<String> = list("Each as https://HOST:PORT; never the cluster's own etcd", endpoint),
        etcd_ca: Option<PathBuf> = text("A PEM file", parsers::path).optional(),
        etcd_cert: Option<PathBuf> = text("A PEM file", parsers::path).optional(),
        etcd_key: Option<PathBuf> = text("A PEM file", parsers::path).optional(),
        encapsulation: Encapsulation =
            choice("How packets cross between nodes", ENCAPSULATIONS).or(Encapsulation::Vxlan),
    }
}

fn default_datastore(table: &Table, _key: &str) -> Option<Datastore> {
    Some(if Calico::etcd_endpoints().node(table).is_some() { Datastore::Etcd } else { Datastore::Kubernetes })
}

/// Checks that the etcd keys agree with the datastore, with each other and with the cluster's hosts.
pub(super) fn check(table: &Table, hosts: &[ListedHost]) {
    for item in Calico::etcd_endpoints().node(table).into_iter().flat_map(|node| node.items()) {
        item.parse(|text| check_not_own_etcd(&endpoint(text)?, hosts));
    }
    if Calico::datastore().read(table) == Some(Datastore::Kubernetes) {
        for node in Calico::names().iter().filter(|key| key.starts_with("etcd_")).filter_map(|key| table.get(key)) {
            node.refuse("the Kubernetes datastore uses no etcd", "remove it, or set datastore = \"etcd\"");
        }
        return;
    }
    let example = "[\"https://198.51.100.5:2379\"]";
    if let Some(node) = table.require(Calico::etcd_endpoints().name, example).filter(|node| node.items().is_empty()) {
        node.refuse("the list is empty", format!("write {example}"));
    }
    let (cert, key) = (Calico::etcd_cert(), Calico::etcd_key());
    if cert.node(table).or(key.node(table)).is_some() {
        table.require(cert.name, "\"PATH\"");
        table.require(key.name, "\"PATH\"");
    }
}

/// The URL of an etcd member, which must include its port.
fn endpoint(text: &str) -> Checked<String> {
    let url = parsers::origin(text)?.to_ascii_lowercase();
    host_and_port(&url)?;
    Ok(url)
}

fn host_and_port(url: &str) -> Checked<(&str, u16)> {
    let parts = url.split_once("://").and_then(|(_, rest)| rest.rsplit_once(':'));
    match parts.filter(|(host, _)| parsers::dns_name(host).is_ok() || parsers::ip(host).is_ok()) {
        Some((host, port)) => Ok((host, parsers::port(port)?)),
        None => Err(Problem::new("not an etcd endpoint", "write it as \"https://HOST:PORT\"")),
    }
}

/// Every node gets full access to Calico's etcd, so that must not be the etcd which holds the cluster's Secrets.
fn check_not_own_etcd(url: &str, hosts: &[ListedHost]) -> Checked<()> {
    let (host, port) = host_and_port(url)?;
    let host = parsers::ip(host).map_or(host.to_owned(), |address| address.to_string());
    let is_master = hosts.iter().map(|listed| &listed.host).filter(|own| own.role == Role::Master).any(|own| {
        own.address == host
            || own.name.as_ref().is_some_and(|name| name.as_str() == host)
            || own.node_ips.is_some_and(|own| own.iter().any(|address| address.to_string() == host))
    });
    if port == 2379 && (is_master || ["localhost", "127.0.0.1", "::1"].contains(&&*host)) {
        return Err(Problem::new(
            format!("{url} is the cluster's own etcd, whose Secrets every node could then read and change"),
            "give Calico an etcd of its own, or use datastore = \"kubernetes\"",
        ));
    }
    Ok(())
}
