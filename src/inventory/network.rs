//! Reads `[network]`: the ranges, the engine and the engine's own settings.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use super::forms::{self, Checked, not_a};
use super::hosts::Listed;
use super::model::{Backend, Calico, Datastore, Encapsulation, Engine, Flannel, Network, Role};
use super::reader::Table;
use super::report::Problem;

const PODS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16);
const SERVICES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12);

const ENGINES: &[(&str, Engine)] =
    &[("routes", Engine::Routes), ("flannel", Engine::Flannel), ("calico", Engine::Calico), ("none", Engine::None)];
const BACKENDS: &[(&str, Backend)] =
    &[("vxlan", Backend::Vxlan), ("host-gw", Backend::HostGw), ("wireguard", Backend::Wireguard)];
const DATASTORES: &[(&str, Datastore)] = &[("kubernetes", Datastore::Kubernetes), ("etcd", Datastore::Etcd)];
const ENCAPSULATIONS: &[(&str, Encapsulation)] = &[
    ("vxlan", Encapsulation::Vxlan),
    ("vxlan-cross-subnet", Encapsulation::VxlanCrossSubnet),
    ("ipip", Encapsulation::Ipip),
    ("ipip-cross-subnet", Encapsulation::IpipCrossSubnet),
    ("none", Encapsulation::None),
];

pub(super) fn read(root: &Table, hosts: &[Listed]) -> Option<Network> {
    let keys = ["engine", "pods", "services", "nodes", "mtu", "kube_proxy", "policy", "flannel", "calico"];
    let table = root.section("network", &keys);
    let engine =
        table.require("engine", "\"flannel\"").and_then(|node| node.parse(|text| forms::choice(text, ENGINES)));
    // A faulty range stays unknown: checking against the default would report overlaps that are not there.
    let range = |key, default| table.get(key).map_or(default, |node| node.parse(forms::range));
    let pods = range("pods", Some(PODS));
    let services = range("services", Some(SERVICES));
    let nodes = range("nodes", None);

    if let Some(pods) = pods {
        // Calico hands out smaller blocks, as nodes need them.
        check_room(&table, pods, if engine == Some(Engine::Calico) { &[] } else { hosts });
    }
    if let (Some(node), Some(services)) = (table.get("services"), services)
        && !(12..=28).contains(&services.prefix_len())
    {
        let help = format!("use a /12 to a /28, such as \"{SERVICES}\"");
        node.refuse(format!("{services} is not a size that the API server takes"), help);
    }
    let ranges = [("pods", pods), ("services", services), ("nodes", nodes)];
    let ranges: Vec<_> = ranges.into_iter().filter_map(|(key, range)| Some((key, range?))).collect();
    check_overlaps(&table, &ranges);
    check_node_ips(hosts, &ranges);

    let (mtu, kube_proxy) = (table.parse("mtu", mtu), table.parse("kube_proxy", forms::boolean).unwrap_or(true));
    let backend = table.section("flannel", &["backend"]).parse("backend", |text| forms::choice(text, BACKENDS));
    let (calico, policy) = (calico(&table, hosts), table.parse("policy", forms::boolean));
    let engine = engine?;
    let misfits = [
        ("flannel", engine != Engine::Flannel),
        ("calico", engine != Engine::Calico),
        ("mtu", engine == Engine::None),
        ("kube_proxy", engine != Engine::None && !kube_proxy),
        ("policy", engine == Engine::Calico || (engine == Engine::None && policy == Some(true))),
    ];
    for node in misfits.into_iter().filter(|(_, misfit)| *misfit).filter_map(|(key, _)| table.get(key)) {
        node.refuse(
            format!("does not go with the engine \"{}\"", engine.name()),
            "remove it, or change network.engine",
        );
    }
    Some(Network {
        engine,
        pods: pods?,
        services: services?,
        nodes,
        mtu,
        kube_proxy,
        policy,
        flannel: (engine == Engine::Flannel).then(|| Flannel { backend: backend.unwrap_or(Backend::Vxlan) }),
        calico: (engine == Engine::Calico).then_some(calico),
    })
}

fn mtu(text: &str) -> Checked<u16> {
    let mtu = text.parse().ok().filter(|mtu| *mtu >= 576);
    mtu.ok_or_else(|| not_a(text, "an MTU", "use a number from 576 to 65535, such as 1450"))
}

fn calico(network: &Table, hosts: &[Listed]) -> Calico {
    let keys = ["datastore", "etcd_endpoints", "etcd_ca", "etcd_cert", "etcd_key", "encapsulation"];
    let table = network.section("calico", &keys);
    let implied = if table.get("etcd_endpoints").is_some() { Datastore::Etcd } else { Datastore::Kubernetes };
    let encapsulation = table.parse("encapsulation", |text| forms::choice(text, ENCAPSULATIONS));
    let calico = Calico {
        datastore: table.parse("datastore", |text| forms::choice(text, DATASTORES)).unwrap_or(implied),
        etcd_endpoints: table.list("etcd_endpoints", |text| endpoint(text, hosts)),
        etcd_ca: table.parse("etcd_ca", forms::path),
        etcd_cert: table.parse("etcd_cert", forms::path),
        etcd_key: table.parse("etcd_key", forms::path),
        encapsulation: encapsulation.unwrap_or(Encapsulation::Vxlan),
    };
    if calico.datastore == Datastore::Kubernetes {
        for node in keys.iter().filter(|key| key.starts_with("etcd_")).filter_map(|key| table.get(key)) {
            node.refuse("the Kubernetes datastore uses no etcd", "remove it, or set datastore = \"etcd\"");
        }
        return calico;
    }
    let example = "[\"https://198.51.100.5:2379\"]";
    if let Some(node) = table.require("etcd_endpoints", example).filter(|node| node.items().is_empty()) {
        node.refuse("the list is empty", format!("write {example}"));
    }
    for (given, partner) in [("etcd_cert", "etcd_key"), ("etcd_key", "etcd_cert")] {
        if table.get(given).is_some() {
            table.require(partner, "\"PATH\"");
        }
    }
    calico
}

/// The URL of an etcd member, with its port. Every node gets access to it, so it is never the cluster's own.
fn endpoint(text: &str, hosts: &[Listed]) -> Checked<String> {
    let url = forms::origin(text)?.to_ascii_lowercase();
    let place = url.split_once("://").and_then(|(_, rest)| rest.rsplit_once(':'));
    let Some((host, port)) = place.filter(|(host, _)| forms::dns_name(host).is_ok() || forms::ipv4(host).is_ok())
    else {
        return Err(Problem::new("not an etcd endpoint", "write it as \"https://HOST:PORT\""));
    };
    let is_master = hosts.iter().map(|listed| &listed.host).filter(|own| own.role == Role::Master).any(|own| {
        own.address == host
            || own.name.as_ref().is_some_and(|name| name.as_str() == host)
            || own.node_ip.is_some_and(|address| address.to_string() == host)
    });
    if forms::port(port)? == 2379 && (is_master || host == "localhost" || host == "127.0.0.1") {
        return Err(Problem::new(
            format!("{url} is the cluster's own etcd, whose Secrets every node could then read and change"),
            "give Calico an etcd of its own, or use datastore = \"kubernetes\"",
        ));
    }
    Ok(url)
}

fn check_room(table: &Table, pods: Ipv4Net, hosts: &[Listed]) {
    let room = 24u8.checked_sub(pods.prefix_len()).map_or(0, |bits| 1usize << bits);
    let needed = hosts.len().max(1);
    let place = table.get("pods").or(hosts.get(room).map(|listed| &listed.node));
    if let Some(node) = place.filter(|_| needed > room) {
        let prefix = 24 - needed.next_power_of_two().ilog2();
        node.refuse(
            format!("each host needs a /24 for its pods, and {pods} has {room} for {needed}"),
            format!("set network.pods to a /{prefix} or a wider range"),
        );
    }
}

fn check_overlaps(table: &Table, ranges: &[(&str, Ipv4Net)]) {
    for (index, (key, range)) in ranges.iter().enumerate() {
        for (other_key, other) in &ranges[..index] {
            let place = table.get(key).or(table.get(other_key));
            if let Some(node) = place.filter(|_| range.contains(other) || other.contains(range)) {
                node.refuse(
                    format!("{other_key} ({other}) and {key} ({range}) overlap"),
                    format!("set network.{other_key} to a range that nothing else uses"),
                );
            }
        }
    }
}

fn check_node_ips(hosts: &[Listed], ranges: &[(&str, Ipv4Net)]) {
    for Listed { host, node } in hosts {
        let Some(ip) = host.node_ip else { continue };
        if ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() || ip.is_broadcast() {
            let cause = format!("other hosts cannot reach the node_ip {ip}");
            node.refuse(cause, "use the host's address on the network that the nodes share");
            continue;
        }
        for (key, range) in ranges {
            let side = match (*key, range.contains(&ip)) {
                ("nodes", false) => "outside",
                ("pods" | "services", true) => "inside",
                _ => continue,
            };
            node.refuse(
                format!("the node_ip {ip} is {side} network.{key} ({range})"),
                format!("correct the node_ip, or change network.{key}"),
            );
        }
    }
}
