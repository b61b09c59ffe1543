//! Reads `[network]`: the ranges, the engine and the engine's own settings.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::calico::{self, Calico};
use super::hosts::ListedHost;
use super::keys::{Keys, Section, section};
use super::model::Backend;
use super::parsers::{self, Checked, not_a};
use super::reader::Table;
use super::rules::{Rule, boolean, choice, integer, list, table_or_defaults, text};

const PODS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16);
const SERVICES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Routes,
    Flannel,
    Calico,
    /// The user brings a CNI.
    None,
}

const ENGINES: &[(&str, Engine)] =
    &[("routes", Engine::Routes), ("flannel", Engine::Flannel), ("calico", Engine::Calico), ("none", Engine::None)];

impl Engine {
    pub fn name(self) -> &'static str {
        ENGINES.iter().find(|(_, engine)| *engine == self).expect("every engine is listed").0
    }
}

impl Network {
    /// Whether the engine by itself ignores NetworkPolicy, and the operator has not said to leave it at that.
    pub fn wants_policy(&self) -> bool {
        !matches!(self.engine, Engine::Calico | Engine::None) && self.policy != Some(false)
    }
}

const BACKENDS: &[(&str, Backend)] =
    &[("vxlan", Backend::Vxlan), ("host-gw", Backend::HostGw), ("wireguard", Backend::Wireguard)];

section! {
    #[derive(Clone, Debug, PartialEq, Serialize)]
    pub struct Network {
        engine: Engine = choice("How pods reach each other", ENGINES).required("\"flannel\""),
        /// The range is at least a /24, which is what each node gets.
        pods: Ipv4Net = range_or("The pods' range; \"10.244.0.0/16\" by default", PODS),
        services: Ipv4Net = range_or("The Services' range; \"10.96.0.0/12\" by default", SERVICES),
        nodes: Option<Ipv4Net> = text("The range that picks each host's node_ip", parsers::range).optional(),
        /// When this is unset, the engine works out the MTU.
        mtu: Option<u16> = integer("Of pods' interfaces", mtu).optional(),
        kube_proxy: bool = boolean("False only with the engine none").or(true),
        #[serde(skip_serializing_if = "Vec::is_empty")]
        cni_plugins: Vec<String> = list("More of the standard CNI plugins, such as \"macvlan\"", cni_plugin),
        /// When this is unset, a new cluster enforces NetworkPolicy and an existing one stays as it is.
        #[serde(skip_serializing_if = "Option::is_none")]
        policy: Option<bool> =
            boolean("With flannel or routes: enforce NetworkPolicy; a new cluster does by default").optional(),
        /// Present exactly when the engine is flannel.
        flannel: Option<Flannel> = table_or_defaults("With the engine flannel").optional(),
        /// Present exactly when the engine is Calico.
        calico: Option<Calico> = table_or_defaults("With the engine calico").optional(),
    }
}

section! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Flannel {
        backend: Backend = choice("How packets cross between nodes", BACKENDS).or(Backend::Vxlan),
    }
}

/// An invalid range does not fall back to `default`, which would lead to errors about overlaps that do not exist.
fn range_or(description: &str, default: Ipv4Net) -> Rule<Ipv4Net> {
    text(description, parsers::range).or_else(move |table, name| table.get(name).is_none().then_some(default))
}

pub(super) fn read(table: &Table, hosts: &[ListedHost]) -> Option<Network> {
    let network = Network::read(table);
    check_ranges(table, hosts);
    calico::check(&Calico::under(table, Network::calico()), hosts);
    check_engine(table, Network::engine().read(table)?);
    let mut network = network?;
    network.flannel.take_if(|_| network.engine != Engine::Flannel);
    network.calico.take_if(|_| network.engine != Engine::Calico);
    Some(network)
}

/// Refuses the keys that `engine` would ignore or cannot work with.
fn check_engine(table: &Table, engine: Engine) {
    let has_kube_proxy = Network::kube_proxy().read(table) == Some(true);
    let has_policy = Network::policy().read(table).flatten() == Some(true);
    let conflicts = [
        (Network::flannel().node(table), engine != Engine::Flannel),
        (Network::calico().node(table), engine != Engine::Calico),
        (Network::mtu().node(table), engine == Engine::None),
        (Network::kube_proxy().node(table), engine != Engine::None && !has_kube_proxy),
        (Network::policy().node(table), engine == Engine::Calico || (engine == Engine::None && has_policy)),
    ];
    for node in conflicts.into_iter().filter_map(|(node, conflicts)| node.filter(|_| conflicts)) {
        node.refuse(
            format!("does not go with the engine \"{}\"", engine.name()),
            "remove it, or change network.engine",
        );
    }
}

fn check_ranges(table: &Table, hosts: &[ListedHost]) {
    let (pods, services) = (Network::pods().read(table), Network::services().read(table));
    if let Some(pods) = pods {
        // Calico needs no /24 for each host, since it hands out smaller blocks as nodes need them.
        check_room(table, pods, if Network::engine().read(table) == Some(Engine::Calico) { &[] } else { hosts });
    }
    if let (Some(node), Some(services)) = (Network::services().node(table), services)
        && !(12..=28).contains(&services.prefix_len())
    {
        let help = format!("use a /12 to a /28, such as \"{SERVICES}\"");
        node.refuse(format!("{services} is not a size that the API server takes"), help);
    }
    let ranges = [("pods", pods), ("services", services), ("nodes", Network::nodes().read(table).flatten())];
    let ranges: Vec<_> = ranges.into_iter().filter_map(|(key, range)| Some((key, range?))).collect();
    check_overlaps(table, &ranges);
    check_node_ips(hosts, &ranges);
}

fn cni_plugin(text: &str) -> Checked<String> {
    const STANDARD: &str = "bandwidth bridge dhcp dummy firewall host-device host-local ipvlan loopback macvlan portmap \
                            ptp sbr static tap tuning vlan vrf";
    parsers::one_of(text, &Vec::from_iter(STANDARD.split(' ')))
}

fn mtu(text: &str) -> Checked<u16> {
    let mtu = text.parse().ok().filter(|mtu| *mtu >= 576);
    mtu.ok_or_else(|| not_a(text, "an MTU", "use a number from 576 to 65535, such as 1450"))
}

fn check_room(table: &Table, pods: Ipv4Net, hosts: &[ListedHost]) {
    let room = 24u8.checked_sub(pods.prefix_len()).map_or(0, |bits| 1usize << bits);
    let needed = hosts.len().max(1);
    let place = Network::pods().node(table).or(hosts.get(room).map(|listed| &listed.node));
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

fn check_node_ips(hosts: &[ListedHost], ranges: &[(&str, Ipv4Net)]) {
    for ListedHost { host, node } in hosts {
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
