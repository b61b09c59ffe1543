//! Reads `[network]`: the ranges, the engine and the engine's own settings.

use serde::{Deserialize, Serialize};

use super::calico::{self, Calico};
use super::hosts::ListedHost;
use super::keys::{Keys, Section, section};
use super::model::Backend;
use super::parsers::{self, Checked, not_a};
use super::ranges::{self, Ranges, ranges_or};
use super::reader::Table;
use super::rules::{boolean, choice, integer, list, table_or_defaults};
use crate::family::{Family, IPV6_LEAST_MTU};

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
        /// Each range has room for every node's own. Their families are the cluster's.
        #[serde(flatten, serialize_with = "ranges::serialize_pods")]
        pods: Ranges = ranges_or("The pods' range, or one of each family; \"10.244.0.0/16\" by default", &ranges::PODS),
        #[serde(flatten, serialize_with = "ranges::serialize_services")]
        services: Ranges =
            ranges_or("The Services' range, or one of each family; \"10.96.0.0/12\" by default", &ranges::SERVICES),
        #[serde(flatten, serialize_with = "ranges::serialize_nodes")]
        nodes: Option<Ranges> = ranges::ranges("The range that picks each host's node_ip, or one of each family").optional(),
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

pub(super) fn read(table: &Table, hosts: &[ListedHost]) -> Option<Network> {
    let network = Network::read(table);
    ranges::check(table, hosts);
    calico::check(&Calico::under(table, Network::calico()), hosts);
    check_engine(table, Network::engine().read(table)?);
    let mut network = network?;
    check_mtu(table, &network);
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

fn check_mtu(table: &Table, network: &Network) {
    let is_too_small = network.families().has(Family::V6) && network.mtu.is_some_and(|mtu| mtu < IPV6_LEAST_MTU);
    if let Some(node) = Network::mtu().node(table).filter(|_| is_too_small) {
        node.refuse("is too small for IPv6, which network.pods has", format!("use {IPV6_LEAST_MTU} or more"));
    }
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
