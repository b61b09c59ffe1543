//! The tables that hold for the whole cluster. Every default of theirs is filled in here.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::Ipv4Net;

use super::address;
use super::forms::{self, Checked};
use super::hosts::Listed;
use super::model::{Addons, Cluster, Engine, Images, Network, Rollout, Runtime};
use super::reader::{Node, Table, slip};
use super::report::Problem;

const PODS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16);
const SERVICES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12);

pub(super) fn cluster(root: &Table) -> Option<Cluster> {
    let keys = ["name", "kubernetes", "domain", "cloud_provider", "api_endpoint", "cert_sans", "namespaces"];
    let table = root.section("cluster", &keys);
    let name = table.require("name", "\"prod\"").and_then(|node| node.parse(forms::name));
    let kubernetes = table.require("kubernetes", "\"1.34.3\"").and_then(|node| node.parse(forms::version));
    let domain = table.parse("domain", forms::dns_name);
    let cloud_provider = table.parse("cloud_provider", forms::dns_label);
    let api_endpoint = table.parse("api_endpoint", address::endpoint);
    let cert_sans = distinct(table.list("cert_sans", forms::certificate_name));
    let namespaces = distinct(table.list("namespaces", forms::dns_label));
    Some(Cluster {
        name: name?,
        kubernetes: kubernetes?,
        domain: domain.unwrap_or_else(|| "cluster.local".to_owned()),
        cloud_provider,
        api_endpoint,
        cert_sans,
        namespaces,
    })
}

fn distinct(mut items: Vec<String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}

pub(super) fn network(root: &Table, hosts: &[Listed]) -> Option<Network> {
    let table = root.section("network", &["engine", "pods", "services", "nodes", "flannel", "calico"]);
    table.unsupported("flannel");
    table.unsupported("calico");
    let engine = table.require("engine", "\"routes\"").and_then(|node| node.parse(engine));
    // A faulty range stays unknown: checking against the default would report overlaps that are not there.
    let range = |key, default| table.get(key).map_or(default, |node| node.parse(forms::range));
    let pods = range("pods", Some(PODS));
    let services = range("services", Some(SERVICES));
    let nodes = range("nodes", None);

    if let Some(pods) = pods {
        check_room(&table, pods, hosts);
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
    Some(Network { engine: engine?, pods: pods?, services: services?, nodes })
}

fn engine(text: &str) -> Checked<Engine> {
    match forms::one_of(text, &["routes", "flannel", "calico", "none"])?.as_str() {
        "routes" => Ok(Engine::Routes),
        other => Err(Problem::new(
            format!("\"{other}\" is not supported by this version of kpush"),
            "use \"routes\", which needs all hosts on one layer-2 segment",
        )),
    }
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

pub(super) fn addons(root: &Table, hosts: &mut [Listed]) -> Addons {
    let mut addons = Addons { coredns: true, virtlet: false };
    for (name, node) in root.named("addons", forms::name) {
        match name.as_str() {
            "coredns" => addons.coredns = node.parse(forms::boolean).unwrap_or(true),
            "virtlet" => {
                addons.virtlet = node.parse(forms::boolean).unwrap_or(false);
                if addons.virtlet {
                    place_virtlet(&node, hosts);
                }
            }
            _ => node.unsupported(match slip(&name, &["coredns", "virtlet"]) {
                Some(meant) => format!("did you mean `{meant}`?"),
                None => "remove it and apply it with kubectl; the add-ons are coredns and virtlet".to_owned(),
            }),
        }
    }
    addons
}

fn place_virtlet(node: &Node, hosts: &mut [Listed]) {
    let hosts = hosts.iter_mut().map(|listed| &mut listed.host);
    let mut hosts = hosts.filter(|host| host.runtime == Runtime::Criproxy).peekable();
    if hosts.peek().is_none() {
        node.refuse("no host can run virtlet", "set runtime = \"criproxy\" on a pool");
    }
    for host in hosts {
        host.labels.insert("extraRuntime".to_owned(), "virtlet".to_owned());
        let backend = host.criproxy_backends.entry("virtlet.cloud".to_owned());
        backend.or_insert_with(|| "/run/virtlet.sock".to_owned());
    }
}

pub(super) fn images(root: &Table) -> Images {
    let table = root.section("images", &["pause", "coredns", "virtlet", "preload", "mirrors", "check"]);
    table.unsupported("check");
    let mirrors = table.named("mirrors", address::registry).into_iter();
    Images {
        pause: table.parse("pause", forms::image),
        coredns: table.parse("coredns", forms::image),
        virtlet: table.parse("virtlet", forms::image),
        preload: table.list("preload", forms::path),
        mirrors: mirrors.filter_map(|(registry, node)| Some((registry, node.parse(forms::origin)?))).collect(),
    }
}

pub(super) fn rollout(root: &Table) -> Rollout {
    let table = root.section("rollout", &["gate_timeout", "hold", "drain_timeout"]);
    Rollout {
        gate_timeout: table.parse("gate_timeout", forms::timeout),
        hold: table.parse("hold", forms::duration).unwrap_or(Duration::from_secs(10)),
        drain_timeout: table.parse("drain_timeout", forms::timeout).unwrap_or(Duration::from_mins(5)),
    }
}
