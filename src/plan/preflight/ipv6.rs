//! Finds what would keep IPv6 from a host's pods. An IPv4 cluster has none of these findings.

use std::net::IpAddr;

use super::{CheckedHost, Finding, Preflight};
use crate::components::network;
use crate::error::Error;
use crate::family::{Family, IPV6_LEAST_MTU};
use crate::inventory::Concern;
use crate::playbook::Ensure;
use crate::probe::Resolver;
use crate::probe::conditions::Ipv6;

/// How many name servers the kubelet passes on to a pod.
const PODS_NAME_SERVERS: usize = 3;

pub(super) fn findings(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Vec<Finding> {
    if !preflight.inventory.network.families().has(Family::V6) {
        return Vec::new();
    }
    let mut all = Vec::from_iter([switched_off(checked), firewall(checked)].into_iter().flatten());
    if checked.gets(Ensure::Node) {
        let errors = [mtu(preflight, checked), two_interfaces(preflight, checked), name_servers(preflight, checked)];
        all.extend(errors.into_iter().flatten().map(|error| checked.finding(checked.weight(), error)));
    }
    all
}

fn switched_off(checked: &CheckedHost<'_>) -> Option<Finding> {
    let error = match checked.state.conditions.ipv6 {
        Ipv6::On => return None,
        Ipv6::OffByDefault => Error::failed("IPv6 is off for its new interfaces, so its pods would have none")
            .help("set net.ipv6.conf.default.disable_ipv6 to 0, now and in the file under /etc/sysctl.d that sets it"),
        Ipv6::NotInKernel => Error::failed("its kernel has no IPv6")
            .help("remove `ipv6.disable=1` from its command line or from /etc/modprobe.d, and reboot it"),
    };
    checked.concern(Concern::Kernel, checked.weight(), error)
}

fn firewall(checked: &CheckedHost<'_>) -> Option<Finding> {
    let error = Error::failed("ufw is on without IPv6, and so drops all of it")
        .help("set IPV6=yes in its /etc/default/ufw, run `ufw reload`, and repeat the rules that IPv6 needs too");
    checked.concern(Concern::Firewall, checked.weight(), error).filter(|_| checked.state.conditions.firewall_drops_ipv6)
}

/// `network.mtu` cannot mend this, since the interface and the tunnel must carry the packets too.
fn mtu(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Option<Error> {
    let settings = &preflight.inventory.network;
    let needed = u32::from(IPV6_LEAST_MTU) + network::of(settings.engine).ipv6_overhead(settings);
    let mtu = checked.state.facts.mtu_at(checked.member?.node_ips).filter(|mtu| *mtu < needed)?;
    let error = Error::failed(format!("its node address has an MTU of {mtu}, and pods' IPv6 needs {needed} there"));
    Some(error.help("raise the MTU, or set `nodes` under [network] to a network with a larger one"))
}

fn two_interfaces(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Option<Error> {
    let (engine, own) = (preflight.inventory.network.engine, checked.member?.node_ips);
    // Only the route to an attached network tells which interface has an address.
    let place = |family| {
        let address = own.of(family)?;
        Some((address, &checked.state.facts.route_to(address).filter(|route| route.via.is_none())?.interface))
    };
    let ((four, first), (six, second)) = (place(Family::V4)?, place(Family::V6)?);
    (network::of(engine).needs_one_interface() && first != second).then(|| {
        Error::failed(format!(
            "it has {four} on {first} and {six} on {second}, and {} needs both on one",
            engine.name()
        ))
        .help("set `nodes` under [network] to the two ranges of one network")
    })
}

/// CoreDNS asks the node's name servers from a pod, which has only the cluster's families and is not on the node's link.
fn name_servers(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Option<Error> {
    let inventory = preflight.inventory;
    let is_asked = inventory.addons.coredns && inventory.dns.asks_the_node();
    let Resolver::Usable(path) = checked.state.facts.resolver else { return None };
    let servers = Vec::from_iter(checked.state.conditions.name_servers.get(path)?.iter().take(PODS_NAME_SERVERS));
    let is_reachable = |server: &&IpAddr| match server {
        IpAddr::V4(_) => inventory.network.families().has(Family::V4),
        IpAddr::V6(server) => !server.is_unicast_link_local(),
    };
    if !is_asked || checked.host.kubelet_setting("resolvConf").is_some() || servers.iter().any(is_reachable) {
        return None;
    }
    let reason = |server: &&IpAddr| match server {
        IpAddr::V4(_) => format!("{server} is IPv4, which pods do not have"),
        IpAddr::V6(_) => format!("{server} is link-local"),
    };
    let error = Error::failed(format!("pods can reach none of the name servers in its {path}"))
        .evidence(Vec::from_iter(servers.iter().map(reason)).join("\n"))
        .help("list servers that they can reach as `upstreams` under [dns]");
    (!servers.is_empty()).then_some(error)
}
