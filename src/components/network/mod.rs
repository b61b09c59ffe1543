//! The pod networks. Each has a module that implements [`PodNetwork`], and no other code names one.

mod calico;
mod flannel;
pub mod plugins;
pub mod routes;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde_json::Value;

use super::defaults::Row;
use super::downloads::Download;
use crate::error::Result;
use crate::family::Family;
use crate::inventory::{Engine, Inventory, Network};
use crate::playbook::release::Release;
use crate::state::record::Record;

const ENGINES: [(Engine, &dyn PodNetwork); 4] = [
    (Engine::Routes, &routes::Routes),
    (Engine::Flannel, &flannel::Flannel),
    (Engine::Calico, &calico::Calico),
    (Engine::None, &OperatorsOwn),
];

pub fn of(engine: Engine) -> &'static dyn PodNetwork {
    ENGINES.iter().find(|(listed, _)| *listed == engine).expect("every engine is listed").1
}

pub fn all() -> impl Iterator<Item = &'static dyn PodNetwork> {
    ENGINES.into_iter().map(|(_, network)| network)
}

/// The artifact whose version this one must have, if it has none of its own.
pub fn leader_of(artifact: &str) -> Option<&'static str> {
    all().find_map(|engine| engine.leader_of(artifact))
}

/// A setting that cannot change once the cluster exists.
pub struct FixedSetting {
    /// Its key under `[network.ENGINE]`, which is also its key among the record's settings.
    pub key: &'static str,
    pub value: Value,
    /// What would go wrong if it changed.
    pub why: &'static str,
}

/// A pod of the network that runs on every node.
#[derive(Clone, Copy)]
pub struct NetworkPod {
    /// The name of its DaemonSet in kube-system, which is also the value of its label `k8s-app`.
    pub daemon_set: &'static str,
    /// Shell that succeeds on a node once the pod works there. It may call the functions of read.sh.
    pub test: &'static str,
}

/// The controller that enforces NetworkPolicy for the networks that have none of their own.
pub const POLICY_POD: NetworkPod = NetworkPod { daemon_set: "kpush-policy", test: "has_process kube-router" };

/// The headers of Ethernet, VXLAN, UDP and IPv6.
const VXLAN_OVER_IPV6: u32 = 70;

pub const WOULD_SPLIT: &str = "pods on nodes that have changed could not reach those on nodes that have not";

/// What kpush must know of a pod network, beyond the files and manifests in its playbooks. Each method's default suits
/// a network that needs nothing.
pub trait PodNetwork {
    /// Its rows for the table of default versions.
    fn defaults(&self) -> &'static [Row] {
        &[]
    }

    /// How the names begin of its pods that fetch a day's service account token for the CNI plugin, if any do.
    fn token_fetcher(&self) -> Option<&'static str> {
        None
    }

    /// Where upstream has this artifact, if the artifact is the network's and is a download.
    fn download(&self, _artifact: &str) -> Option<Download> {
        None
    }

    /// The image that upstream has this artifact in, if the artifact is the network's and is released that way.
    fn upstream_image(&self, _artifact: &str, _release: &Release) -> Option<&'static str> {
        None
    }

    /// The artifact whose version this one must have, if this one is the network's and has no version of its own.
    fn leader_of(&self, _artifact: &str) -> Option<&'static str> {
        None
    }

    /// The image that the record should keep for the network, given the record so far.
    fn image(&self, _inventory: &Inventory, _old: Option<&Record>) -> Option<String> {
        None
    }

    /// Whether a systemd unit runs the network's image, so that no manifest names it.
    fn runs_image_as_unit(&self) -> bool {
        false
    }

    /// Refuses settings that the network cannot have with this release of Kubernetes.
    fn check(&self, _inventory: &Inventory, _release: &Release) -> Result<()> {
        Ok(())
    }

    fn fixed_settings(&self, _network: &Network) -> Vec<FixedSetting> {
        Vec::new()
    }

    /// The protocol and port that must be open between the nodes' addresses of this family.
    fn port(&self, _network: &Network, _family: Family) -> Option<(&'static str, u16)> {
        None
    }

    /// The protocols and ports that must be open between nodes, in any of the cluster's families.
    fn ports(&self, network: &Network) -> BTreeSet<(&'static str, u16)> {
        network.families().iter().filter_map(|family| self.port(network, family)).collect()
    }

    /// How many bytes its tunnel adds to a packet that crosses between nodes over IPv6.
    fn ipv6_overhead(&self, _network: &Network) -> u32 {
        0
    }

    /// Whether a node's addresses of both families must be on one interface.
    fn needs_one_interface(&self) -> bool {
        false
    }

    /// The number of an IP protocol, other than TCP and UDP, that must pass between nodes.
    fn ip_protocol(&self, _network: &Network) -> Option<u8> {
        None
    }

    /// What errors call the network if its packets travel with no tunnel, so that all hosts must share one segment.
    /// None for any other network.
    fn without_tunnel(&self, _network: &Network) -> Option<&'static str> {
        None
    }

    /// Whether kpush gives each node its pod range and its routes.
    fn is_routed_by_kpush(&self) -> bool {
        false
    }

    /// Whether the controller manager must allocate each Node's pod range.
    fn uses_node_cidrs(&self) -> bool {
        !self.is_routed_by_kpush()
    }

    /// Whether pods are attached to the bridge cni0, and their traffic leaves with the node's address.
    fn is_bridged(&self) -> bool {
        false
    }

    /// Whether the CNI is installed by pods, so that a node cannot be Ready until those have run.
    fn comes_with_pods(&self, _release: &Release) -> bool {
        false
    }

    /// The pod that it runs on every node, if kpush installs one.
    fn pod(&self, _release: &Release) -> Option<NetworkPod> {
        None
    }

    /// Whether the network enforces NetworkPolicy without help.
    fn enforces_policy(&self, _release: &Release) -> bool {
        false
    }

    /// The path of a CNI configuration file that the network's pods write by themselves.
    fn own_cni_file(&self) -> Option<&'static str> {
        None
    }

    /// Patterns for how the names of its interfaces start, which both grep and the shell must understand.
    fn links(&self) -> &'static [&'static str] {
        &[]
    }

    /// Its interfaces that hold one of its UDP ports.
    fn tunnels(&self) -> &'static [&'static str] {
        &[]
    }

    /// The operator's TLS files that the network needs, each under the name that it is installed with.
    fn tls_files<'a>(&self, _network: &'a Network) -> Vec<(&'static str, &'a PathBuf)> {
        Vec::new()
    }

    /// The file to take from the artifact that holds the network's manifest.
    fn manifest_file(&self, artifact: &str, _network: &Network) -> String {
        format!("{artifact}.yaml")
    }

    /// Puts the inventory's values into a playbook's objects, if they come from upstream's manifest. `files` has the
    /// text of each TLS file.
    fn patch(
        &self,
        _playbook: &str,
        _objects: &mut [Value],
        _inventory: &Inventory,
        _files: &BTreeMap<String, String>,
    ) -> Result<()> {
        Ok(())
    }

    /// An extra template variable for the network's templates, as its name and value.
    fn template_value(&self, _network: &Network) -> Option<(&'static str, Value)> {
        None
    }

    /// Shell that defines `wipe_engine`, which removes what the network has left on a host.
    fn wipe_script(&self) -> &'static str {
        ""
    }
}

/// The engine `none`: the operator installs a CNI, of which kpush knows nothing.
struct OperatorsOwn;

impl PodNetwork for OperatorsOwn {
    fn comes_with_pods(&self, _: &Release) -> bool {
        true
    }
}
