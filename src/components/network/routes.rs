//! Static routes: each node owns a /24 behind a bridge, and has a route to every other node's.

use super::PodNetwork;
use crate::inventory::Network;

pub struct Routes;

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
