//! `cluster.api_vip`: refuses a floating address that the inventory itself gives to something else.

use std::net::IpAddr;

use ipnet::IpNet;

use super::hosts::ListedHost;
use super::parsers::{self, Checked, not_a};
use super::reader::Node;
use super::{Addons, Network};
use crate::family::Family;

const HELP: &str = "use a free address of a network that all masters are on";

pub(super) fn address(text: &str) -> Checked<IpAddr> {
    if let Some((bare, _)) = text.split_once('/').filter(|(bare, _)| parsers::ip(bare).is_ok()) {
        return Err(not_a(text, "one address", format!("write it without the prefix length: \"{bare}\"")));
    }
    let address = parsers::ip(text)?;
    if parsers::is_of_one_host(address) { Ok(address) } else { Err(not_a(text, "an address that can float", HELP)) }
}

/// Checks the address at `node` against those of the other tables that were valid.
pub(super) fn check(
    node: &Node,
    vip: IpAddr,
    network: Option<&Network>,
    hosts: &[ListedHost],
    addons: Option<&Addons>,
) {
    if let Some(network) = network {
        let (family, families) = (Family::of(vip), network.families());
        if !families.has(family) {
            node.refuse(format!("{vip} is {family}, and the cluster has {}", families.in_words()), HELP);
        }
        for (key, ranges) in [("pods", network.pods), ("services", network.services)] {
            if let Some(range) = ranges.iter().find(|range| range.contains(&vip)) {
                node.refuse(format!("{vip} is inside network.{key} ({range})"), HELP);
            }
        }
    }
    for ListedHost { host, .. } in hosts {
        if host.address.parse() == Ok(vip) {
            let help = format!("list each host by an address of its own, and {HELP}");
            node.refuse(format!("{vip} is the address of the host {}", host.label()), help);
        } else if host.node_ips.is_some_and(|own| own.iter().any(|address| address == vip)) {
            node.refuse(format!("{vip} is the node_ip of {}", host.label()), HELP);
        }
    }
    let handed_out = addons.iter().flat_map(|addons| addons.built_in.values()).flat_map(|addon| &addon.addresses);
    for range in handed_out.filter(|range| includes(range, vip)) {
        let help = format!("take it out of those, or {HELP}");
        node.refuse(format!("{vip} is among the addresses of addons.load-balancer ({range})"), help);
    }
}

/// Whether the address is in a range that is written as FIRST-LAST, or with a prefix length.
fn includes(range: &str, address: IpAddr) -> bool {
    match range.split_once('-').map(|(first, last)| (first.parse::<IpAddr>(), last.parse())) {
        Some((Ok(first), Ok(last))) => (first..=last).contains(&address),
        _ => range.parse().is_ok_and(|range: IpNet| range.contains(&address)),
    }
}
