//! Static routes: each node owns a range of each family behind a bridge, and has a route to every other node's.

use std::collections::BTreeSet;

use super::PodNetwork;
use crate::family::Family;
use crate::inventory::Network;
use crate::names::HostName;
use crate::playbook::{Ensure, Playbook};
use crate::probe::HostState;
use crate::probe::health::Check;
use crate::state::record::{Record, RecordedHost};

pub struct Routes;

/// Says what a host lacks of the routes and the masquerading that this playbook keeps in place, if it keeps any.
pub fn missing(playbook: &Playbook, record: &Record, own_name: &HostName, state: &HostState) -> Option<String> {
    if !playbook.ensures(Ensure::PodRoutes) {
        return None;
    }
    let live: BTreeSet<_> = state.facts.routes.iter().map(|route| (route.to, route.via)).collect();
    let mut peers = record.hosts.iter().filter(|(name, _)| *name != own_name);
    let is_routed =
        |peer: &RecordedHost| peer.pod_ranges.iter().all(|to| live.contains(&(to, peer.node_ips.of(Family::of(to)))));
    if let Some((name, _)) = peers.find(|(_, peer)| !is_routed(peer)) {
        return Some(format!("the route to {name}'s pods is missing"));
    }
    let mut rules = record.settings.pods.families().iter().map(Check::Masquerades);
    rules.find(|rule| !state.health.passes(rule)).map(|rule| format!("{rule} is missing"))
}

impl PodNetwork for Routes {
    fn without_tunnel(&self, _: &Network) -> Option<&'static str> {
        Some("the routes network")
    }

    fn is_routed_by_kpush(&self) -> bool {
        true
    }

    fn is_bridged(&self) -> bool {
        true
    }

    fn wipe_script(&self) -> &'static str {
        include_str!("routes.sh")
    }
}
