//! Finds the routes, resolver settings and firewall rules of a host that would break pods' networking. They are only
//! reported, never changed.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::{CheckedHost, Finding, Preflight, Weight, ports};
use crate::components::network;
use crate::error::Error;
use crate::inventory::Concern;
use crate::playbook::Ensure;
use crate::probe::conditions::Firewall;
use crate::probe::{Resolver, Route};
use crate::state::Member;

pub(super) fn findings(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Vec<Finding> {
    let network = &preflight.inventory.network;
    // Once kpush has set the host up, routes within the pod range are the cluster's own, whatever the engine.
    let begun = checked.state.stamps.contains_key("host") || checked.state.is_node();
    let routes = checked.state.facts.routes.iter();
    let routes: Vec<&Route> = routes.filter(|route| !begun || !network.pods.contains(&route.to)).collect();
    [
        network.pods.iter().find_map(|range| overlap(checked, &routes, "pods", range)),
        network.services.iter().find_map(|range| overlap(checked, &routes, "services", range)),
        checked.member.and_then(Member::lost_address).map(|error| checked.finding(checked.weight(), error)),
        router(preflight, checked, &routes),
        resolver(preflight, checked),
        firewall(preflight, checked),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// A finding if one of the host's routes overlaps `range`. A wider route through a gateway does not count, since like
/// the default route it is only a way out.
fn overlap(checked: &CheckedHost<'_>, routes: &[&Route], key: &str, range: IpNet) -> Option<Finding> {
    let around = |route: &Route| route.to.contains(&range) && route.via.is_none() && route.to.prefix_len() >= 8;
    let route = routes.iter().find(|route| range.contains(&route.to) || around(route))?;
    let error = Error::failed(format!("its route to {} overlaps network.{key}, {range}", route.to)).help(match checked
        .state
        .is_node()
    {
        true => "remove the route, or move that network".to_owned(),
        false => format!("remove the route, or before the first `up` choose another `{key}` under [network]"),
    });
    checked.concern(Concern::Ranges, checked.weight(), error)
}

/// The name of the pod network, if this run gives the host one that routes pods' packets without a tunnel.
fn without_tunnel(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Option<&'static str> {
    let (settings, engine) = (&preflight.inventory.network, network::of(preflight.inventory.network.engine));
    let is_installed = checked.gets(if engine.is_routed_by_kpush() { Ensure::PodRoutes } else { Ensure::Node });
    engine.without_tunnel(settings).filter(|_| is_installed)
}

/// A finding if the host reaches a peer through a router, which a network without a tunnel cannot cross.
fn router(preflight: &Preflight<'_>, checked: &CheckedHost<'_>, routes: &[&Route]) -> Option<Finding> {
    let engine = without_tunnel(preflight, checked)?;
    let peers = preflight.members.iter().filter(|peer| peer.id != checked.id);
    let is_far = |address: &IpAddr| Route::best(routes.iter().copied(), *address).is_some_and(|it| it.via.is_some());
    let weighed = peers.filter_map(|peer| {
        let (address, peer_joins) = (peer.node_ips.iter().find(is_far)?, peer.state.is_some_and(|it| !it.is_node()));
        Some((checked.weight().min(Weight::refusal_if(peer_joins)), peer, address))
    });
    let (weight, peer, address) = weighed.min_by_key(|(weight, ..)| *weight)?;
    let error = Error::failed(format!(
        "it reaches {} at {address} through a router, and {engine} needs one layer-2 segment",
        peer.name
    ));
    let finding = checked.finding(weight, error.help("set `nodes` under [network] to a subnet that all hosts share"));
    Some(if checked.state.is_node() { Finding { newcomers: BTreeSet::from([peer.id]), ..finding } } else { finding })
}

fn resolver(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Option<Finding> {
    let message = match checked.state.facts.resolver {
        _ if !checked.gets(Ensure::Node) || checked.host.kubelet_setting("resolvConf").is_some() => return None,
        Resolver::Loopback => "its /etc/resolv.conf names a server on loopback, which in a pod is the pod itself",
        Resolver::Empty(_) if preflight.inventory.addons.coredns && preflight.inventory.dns.asks_the_node() => {
            "it has no name server, and CoreDNS does not start without one"
        }
        Resolver::Empty(_) | Resolver::Usable(_) => return None,
    };
    let help =
        "list servers that pods can reach there, or in a file that you name as `resolvConf` in the kubelet's config";
    Some(checked.finding(checked.weight(), Error::failed(message).help(help)))
}

fn firewall(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Option<Finding> {
    let (conditions, pods) = (&checked.state.conditions, preflight.inventory.network.pods);
    let is_trusted = |range: IpNet| conditions.trusted.iter().any(|trusted| trusted.contains(&range));
    let firewall = conditions.firewall?;
    let mut ranges = BTreeSet::from_iter(pods.iter().filter(|range| !is_trusted(*range)));
    // Without a tunnel, a node's own packets to a pod carry the node's address, and firewalld does not forward them. So
    // the peers' subnets must be trusted too.
    if firewall == Firewall::Firewalld && without_tunnel(preflight, checked).is_some() {
        let links = checked.state.facts.routes.iter().filter(|route| route.via.is_none() && route.to.prefix_len() >= 8);
        let peers = preflight.members.iter().filter(|peer| peer.id != checked.id).flat_map(|peer| peer.node_ips.iter());
        let subnet = |peer| Route::best(links.clone(), peer).map_or(IpNet::from(peer), |route| route.to);
        ranges.extend(peers.filter(|peer| !is_trusted((*peer).into())).map(subnet));
    }
    if ranges.is_empty() {
        return None;
    }
    let sources = String::from_iter(ranges.iter().map(|range| format!(" --add-source={range}")));
    let (name, command) = match firewall {
        Firewall::Ufw => ("ufw", Vec::from_iter(ranges.iter().map(|it| format!("ufw allow from {it}"))).join(" && ")),
        Firewall::Firewalld => {
            ("firewalld", format!("firewall-cmd --permanent --zone=trusted{sources} && firewall-cmd --reload"))
        }
    };
    let mut help = format!("run `{command}` on it");
    // A UDP port is tested only while the host joins and has a peer, so the help names it in any case.
    let untried = ports::of_engine(preflight.inventory).filter(|port| port.protocol == "udp");
    help.extend(untried.map(|port| format!(", and open {port} to the other nodes")));
    let error = Error::failed(format!("{name} is on, and does not let traffic through to its pods")).help(help);
    checked.concern(Concern::Firewall, checked.weight(), error)
}
