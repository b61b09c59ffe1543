//! The floating address: the interface that it goes on, and the values of a master's keepalived.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::apiserver::API_PORT;
use crate::family::{Family, PerFamily, bracketed};
use crate::inventory::Inventory;
use crate::names::is_word;
use crate::probe::{Facts, Route};
use crate::state::Member;

/// Two masters that could take a free address at the same moment would both announce it. Each step down in priority
/// waits about 50 ms longer.
const HIGHEST_PRIORITY: usize = 250;
const PRIORITY_STEP: usize = 24;

/// Clients reach the holder's API server itself. It then sees their own addresses, and no further port must be open.
pub fn url(vip: IpAddr) -> String {
    format!("https://{}:{API_PORT}", bracketed(vip))
}

/// A warning if `api_endpoint` is the floating address with a port on which kpush serves nothing.
pub fn unserved_port(inventory: &Inventory) -> Option<String> {
    let (vip, endpoint) = inventory.cluster.api_vip.zip(inventory.cluster.api_endpoint.as_ref())?;
    (endpoint.host == vip.to_string() && endpoint.port != API_PORT).then(|| {
        format!(
            "api_endpoint needs a proxy of your own on port {} of each master, as kpush serves only {}",
            endpoint.port,
            url(vip)
        )
    })
}

/// The route of the network that `address` is on, if the host is on it too. An IPv6 holder has a route to the floating
/// address alone, which says nothing of that network.
pub fn link_of(facts: &Facts, address: IpAddr) -> Option<&Route> {
    let is_link = |route: &&Route| {
        let (length, most) = (route.to.prefix_len(), route.to.max_prefix_len());
        route.via.is_none() && length > 0 && length < most && is_word(&route.interface, "._-")
    };
    Route::best(facts.routes.iter().filter(is_link), address)
}

/// `node.vip` for one master. `masters` has the addresses of all, in the order of their names.
pub fn template_value(vip: IpAddr, master: &Member<'_>, facts: &Facts, masters: &[PerFamily<IpAddr>]) -> Value {
    let own = master.node_ips;
    let in_family = |addresses: PerFamily<IpAddr>| addresses.of(Family::of(vip)).unwrap_or(addresses.primary());
    let source = in_family(own);
    let interface_of = |address| link_of(facts, address).map(|route| route.interface.as_str());
    // A link that is down has no route, and stays the one to use. Preflight refuses a master that never had it, so the
    // last name is only for rendering without hosts.
    let interface = interface_of(vip).or_else(|| master.state?.vip_interface()).unwrap_or("eth0");
    let place = masters.iter().position(|master| *master == own).unwrap_or(masters.len());
    // Adverts go only to the peers, so another cluster never hears them. An id that differs within a /24 also tells the
    // two apart in a capture, and from a keepalived of the operator's on the same host.
    let last_byte = match vip {
        IpAddr::V4(address) => address.octets()[3],
        IpAddr::V6(address) => address.octets()[15],
    };
    json!({
        "interface": interface,
        "source": source,
        "source_interface": interface_of(source).unwrap_or(interface),
        "peers": Vec::from_iter(masters.iter().copied().map(in_family).filter(|peer| *peer != source)),
        "priority": HIGHEST_PRIORITY.saturating_sub(place * PRIORITY_STEP).max(1),
        "router_id": last_byte.max(1),
    })
}
