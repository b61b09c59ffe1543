//! flannel, the default network. It runs as a DaemonSet, from kpush's own manifest.

use serde_json::json;

use super::{FixedSetting, NetworkPod, PodNetwork, VXLAN_OVER_IPV6, WOULD_SPLIT};
use crate::components::defaults::{self, Row};
use crate::error::{Error, Result};
use crate::family::Family;
use crate::inventory::{Backend, Inventory, Network};
use crate::playbook::release::{Generation, Release};
use crate::state::record::Record;

const IMAGE: &str = "flannel's image";

pub struct Flannel;

fn backend(network: &Network) -> Option<Backend> {
    network.flannel.as_ref().map(|flannel| flannel.backend)
}

impl PodNetwork for Flannel {
    fn defaults(&self) -> &'static [Row] {
        &[
            ("flannel-cni", 0, &["1.9.1-flannel3"]),
            (IMAGE, 0, &["quay.io/coreos/flannel:v0.14.0"]),
            (IMAGE, 30, &["ghcr.io/flannel-io/flannel:v0.28.9"]),
        ]
    }

    fn upstream_image(&self, artifact: &str, _: &Release) -> Option<&'static str> {
        (artifact == "flannel-cni").then_some("ghcr.io/flannel-io/flannel-cni-plugin:v{version}")
    }

    fn image(&self, inventory: &Inventory, old: Option<&Record>) -> Option<String> {
        let recorded = old.and_then(Record::network_image).map(str::to_owned);
        let by_default = || defaults::image(IMAGE, inventory.cluster.kubernetes.minor, &inventory.pinned);
        Some(inventory.images.flannel.clone().or(recorded).unwrap_or_else(by_default))
    }

    fn check(&self, inventory: &Inventory, release: &Release) -> Result<()> {
        let is_old = release.generation == Generation::Legacy && inventory.images.flannel.is_none();
        if is_old && backend(&inventory.network) == Some(Backend::Wireguard) {
            return Err(Error::input("the flannel that legacy Kubernetes gets has no WireGuard")
                .about("network.flannel.backend")
                .help("use backend = \"vxlan\""));
        }
        Ok(())
    }

    fn fixed_settings(&self, network: &Network) -> Vec<FixedSetting> {
        vec![FixedSetting { key: "backend", value: json!(backend(network)), why: WOULD_SPLIT }]
    }

    fn port(&self, network: &Network, family: Family) -> Option<(&'static str, u16)> {
        match (backend(network)?, family) {
            (Backend::Vxlan, _) => Some(("udp", 8472)),
            (Backend::Wireguard, Family::V4) => Some(("udp", 51820)),
            (Backend::Wireguard, Family::V6) => Some(("udp", 51821)),
            (Backend::HostGw, _) => None,
        }
    }

    fn ipv6_overhead(&self, network: &Network) -> u32 {
        match backend(network) {
            Some(Backend::Vxlan) => VXLAN_OVER_IPV6,
            Some(Backend::Wireguard) => 80,
            Some(Backend::HostGw) | None => 0,
        }
    }

    fn needs_one_interface(&self) -> bool {
        true
    }

    fn without_tunnel(&self, network: &Network) -> Option<&'static str> {
        (backend(network) == Some(Backend::HostGw)).then_some("flannel's host-gw")
    }

    fn is_bridged(&self) -> bool {
        true
    }

    /// flanneld writes this file once its tunnel is up, and a reboot removes it. No pod can start without it.
    fn pod(&self, _: &Release) -> Option<NetworkPod> {
        Some(NetworkPod { daemon_set: "flannel", test: "has_process flanneld && ls /run/flannel/subnet.env" })
    }

    fn links(&self) -> &'static [&'static str] {
        &["flannel[.-]"]
    }

    fn tunnels(&self) -> &'static [&'static str] {
        &["flannel.1", "flannel-v6.1", "flannel-wg", "flannel-wg-v6"]
    }

    fn wipe_script(&self) -> &'static str {
        include_str!("flannel.sh")
    }
}
