//! The ranges of `[network]`: their defaults, their families and sizes, and what may lie in which.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Serializer;

use super::hosts::ListedHost;
use super::network::{Engine, Network};
use super::parsers;
use super::reader::{Node, Table};
use super::rules::{Rule, per_family};
use crate::family::{Family, PerFamily, nth_address, serialize_as_two_keys};

pub type Ranges = PerFamily<IpNet>;

/// The default ranges of a key, in IPv4 and IPv6.
pub(super) struct Defaults {
    ipv4: &'static str,
    ipv6: &'static str,
    /// The key whose families this one takes when it is not set.
    follows: &'static str,
}

pub(super) const PODS: Defaults = Defaults { ipv4: "10.244.0.0/16", ipv6: "fd00:10:244::/56", follows: "services" };
pub(super) const SERVICES: Defaults = Defaults { ipv4: "10.96.0.0/12", ipv6: "fd00:10:96::/112", follows: "pods" };

/// The controller manager does not cut an IPv6 range into more than 65,536 nodes' ranges.
const WIDEST_IPV6_PODS: u8 = 48;

impl Defaults {
    fn of(&self, family: Family) -> IpNet {
        let text = if family == Family::V4 { self.ipv4 } else { self.ipv6 };
        text.parse().expect("the default ranges are valid")
    }
}

impl Network {
    /// The cluster's families, the primary one first.
    pub fn families(&self) -> PerFamily<Family> {
        self.pods.families()
    }

    /// The address of the Service `kubernetes`, which has only the primary family.
    pub fn api_address(&self) -> Option<IpAddr> {
        nth_address(self.services.primary(), 1)
    }

    /// The addresses of the Service through which pods ask for names. Pods are given the first.
    pub fn dns_addresses(&self) -> Option<PerFamily<IpAddr>> {
        self.services.try_map(|range| nth_address(range, 10).ok_or(())).ok()
    }
}

pub(super) fn serialize_pods<S: Serializer>(ranges: &Ranges, to: S) -> Result<S::Ok, S::Error> {
    #[derive(serde::Serialize)]
    struct Shown {
        pods: IpNet,
        pod_networks: Vec<IpNet>,
        families: Vec<Family>,
    }
    let shown = Shown { pods: ranges.primary(), pod_networks: ranges.to_vec(), families: ranges.families().to_vec() };
    serde::Serialize::serialize(&shown, to)
}

pub(super) fn serialize_services<S: Serializer>(ranges: &Ranges, to: S) -> Result<S::Ok, S::Error> {
    serialize_as_two_keys(Some(*ranges), ["services", "service_networks"], to)
}

pub(super) fn serialize_nodes<S: Serializer>(ranges: &Option<Ranges>, to: S) -> Result<S::Ok, S::Error> {
    serialize_as_two_keys(*ranges, ["nodes", "node_networks"], to)
}

pub(super) fn ranges(description: &str) -> Rule<Ranges> {
    per_family(description, read)
}

fn read(node: &Node) -> Option<Ranges> {
    let values = node.comma_separated(parsers::range)?;
    node.check(parsers::one_of_each_family(values, "[\"10.244.0.0/16\", \"fd00:10:244::/56\"]"))
}

/// An invalid range does not fall back to the default, which would lead to errors about overlaps that do not exist.
pub(super) fn ranges_or(description: &str, defaults: &'static Defaults) -> Rule<Ranges> {
    ranges(description).or_else(move |table, name| {
        let families = table.get(defaults.follows).and_then(read).map_or(Family::V4.into(), PerFamily::families);
        table.get(name).is_none().then(|| families.map(|family| defaults.of(family)))
    })
}

pub(super) fn check(table: &Table, hosts: &[ListedHost]) {
    let (pods, services) = (Network::pods().read(table), Network::services().read(table));
    let nodes = Network::nodes().read(table).flatten();
    let is_calico = Network::engine().read(table) == Some(Engine::Calico);
    let is_operators = Network::engine().read(table) == Some(Engine::None) && sets_node_ranges(hosts);
    for pods in pods.into_iter().flat_map(PerFamily::iter).filter(|_| !is_operators) {
        check_room(table, pods, hosts, is_calico);
    }
    if let (Some(node), Some(services)) = (Network::services().node(table), services) {
        services.iter().for_each(|services| check_service_size(node, services));
        if let Some(pods) = pods.filter(|pods| pods.families() != services.families()) {
            let example = quoted(pods.families().map(|family| services.of(family).unwrap_or(SERVICES.of(family))));
            node.refuse(
                format!(
                    "it has {}, and network.pods has {}",
                    services.families().in_words(),
                    pods.families().in_words()
                ),
                format!("give both the same families in the same order, as in services = {example}"),
            );
        }
    }
    if let Some(families) = pods.map(PerFamily::families) {
        if let Some((node, nodes)) = Network::nodes().node(table).zip(nodes) {
            check_families(node, &nodes.to_string(), nodes.families(), families);
        }
        for (node, ips) in hosts.iter().filter_map(|listed| Some((&listed.node, listed.host.node_ips?))) {
            check_families(node, &format!("the node_ip {ips}"), ips.families(), families);
        }
    }
    let keys = [("pods", pods), ("services", services), ("nodes", nodes)];
    let each =
        |(key, ranges): (_, Option<Ranges>)| ranges.into_iter().flat_map(PerFamily::iter).map(move |it| (key, it));
    let ranges: Vec<_> = keys.into_iter().flat_map(each).collect();
    check_overlaps(table, &ranges);
    check_node_ips(hosts, &ranges);
}

fn quoted(ranges: Ranges) -> String {
    match ranges.to_vec()[..] {
        [first, second] => format!("[\"{first}\", \"{second}\"]"),
        _ => format!("\"{ranges}\""),
    }
}

/// `nodes` and `node_ip` may leave out one of the cluster's families, whose address kpush then picks.
fn check_families(node: &Node, what: &str, own: PerFamily<Family>, cluster: PerFamily<Family>) {
    if let Some(family) = own.iter().find(|family| !cluster.has(*family)) {
        node.refuse(
            format!("{what} has {family}, and network.pods has {}", cluster.in_words()),
            format!("correct it, or for a new cluster with {family} set pods = {}", quoted(own.map(|it| PODS.of(it)))),
        );
    } else if own.iter().count() > 1 && own != cluster {
        node.refuse(
            format!("{what} has {} first, and network.pods has {}", own.primary(), cluster.primary()),
            "the first is the primary family, so list them in the same order",
        );
    }
}

fn check_service_size(node: &Node, services: IpNet) {
    let (widest, narrowest) = (services.max_prefix_len() - 20, services.max_prefix_len() - 4);
    if !(widest..=narrowest).contains(&services.prefix_len()) {
        let help = format!("use a /{widest} to a /{narrowest}, such as \"{}\"", SERVICES.of(Family::of(services)));
        node.refuse(format!("{services} is not a size that the API server takes"), help);
    }
}

/// Whether the operator's flags decide how large a node's range is, or that nodes get none.
fn sets_node_ranges(hosts: &[ListedHost]) -> bool {
    let own = hosts.first().and_then(|listed| listed.host.components.get("kube-controller-manager"));
    let mut flags = own.into_iter().flat_map(|own| own.flags.keys());
    flags.any(|flag| flag == "allocate-node-cidrs" || flag.starts_with("node-cidr-mask-size"))
}

fn check_room(table: &Table, pods: IpNet, hosts: &[ListedHost], is_calico: bool) {
    let family = Family::of(pods);
    // Calico hands out small blocks as nodes need them, so room for 256 pods will do.
    let (each, hosts) = if is_calico { (pods.max_prefix_len() - 8, &[][..]) } else { (family.node_prefix(), hosts) };
    let room = each.checked_sub(pods.prefix_len()).map_or(0, |bits| 2usize.saturating_pow(bits.into()));
    let needed = hosts.len().max(1);
    let place = Network::pods().node(table).or(hosts.get(room).map(|listed| &listed.node));
    let Some(node) = place else { return };
    if needed > room {
        let prefix = u32::from(each) - needed.next_power_of_two().ilog2();
        node.refuse(
            format!("each host needs a /{each} for its pods, and {pods} has {room} for {needed}"),
            format!("set network.pods to a /{prefix} or a wider range"),
        );
    } else if family == Family::V6 && !is_calico && pods.prefix_len() < WIDEST_IPV6_PODS {
        node.refuse(
            format!("{pods} is wider than Kubernetes can divide among nodes"),
            format!("use a /{WIDEST_IPV6_PODS} to a /{each}, such as \"{}\"", PODS.ipv6),
        );
    }
}

fn check_overlaps(table: &Table, ranges: &[(&str, IpNet)]) {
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

fn check_node_ips(hosts: &[ListedHost], ranges: &[(&str, IpNet)]) {
    for ListedHost { host, node } in hosts {
        for ip in host.node_ips.into_iter().flat_map(PerFamily::iter) {
            if !parsers::is_of_one_host(ip) {
                let cause = format!("other hosts cannot reach the node_ip {ip}");
                node.refuse(cause, "use the host's address on the network that the nodes share");
                continue;
            }
            for (key, range) in ranges.iter().filter(|(_, range)| Family::of(*range) == Family::of(ip)) {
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
}
