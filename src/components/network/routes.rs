//! Static routes: each node owns a /24 behind a bridge, and has a route to every other node's.

use std::collections::BTreeSet;

use super::PodNetwork;
use crate::family::Family;
use crate::inventory::Network;
use crate::names::HostName;
use crate::playbook::{Ensure, Playbook};
use crate::probe::HostState;
use crate::probe::health::Check;
use crate::state::record::Record;

pub struct Routes;

/// Says what a host lacks of the routes and the masquerading that this playbook keeps in place, if it keeps any.
pub fn missing(playbook: &Playbook, record: &Record, own_name: &HostName, state: &HostState) -> Option<String> {
    if !playbook.ensures(Ensure::PodRoutes) {
        return None;
    }
    let live: BTreeSet<_> = state.facts.routes.iter().map(|route| (route.to, route.via)).collect();
    let mut peers = record.hosts.iter().filter(|(name, _)| *name != own_name);
    match peers
        .find(|(_, peer)| peer.pod_ranges.iter().any(|to| !live.contains(&(to, peer.node_ips.of(Family::of(to))))))
    {
        Some((name, _)) => Some(format!("the route to {name}'s pods is missing")),
        None => (!state.health.passes(&Check::Masquerades)).then(|| format!("{} is missing", Check::Masquerades)),
    }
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
