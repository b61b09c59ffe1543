//! The inventory once it has been checked: defaults filled in, and every host carrying the
//! settings that it inherits from its pool and the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::{
    Addons, Artifact, Backup, Cluster, Component, Images, Mirror, Network, Rollout, RuntimeHandler, Ssh, Token, url,
};
use crate::family::{PerFamily, serialize_node_ips};
use crate::names::HostName;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Inventory {
    pub cluster: Cluster,
    pub network: Network,
    #[serde(skip_serializing_if = "super::Dns::is_default")]
    pub dns: super::Dns,
    /// Masters first, then each pool's hosts, in the order written.
    pub hosts: Vec<Host>,
    pub pools: BTreeMap<String, Pool>,
    /// Where more hosts come from, by the key that says so, such as `pools.web.source`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sources: BTreeMap<String, super::HostSource>,
    /// The machines that kpush makes, by their pool or `masters`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub machines: BTreeMap<String, super::MachineGroup>,
    /// The machines that the providers list with this cluster's mark.
    #[serde(skip)]
    pub made: BTreeMap<HostName, super::Machine>,
    /// The artifacts that the file mentions. All others come from upstream.
    pub artifacts: BTreeMap<String, Artifact>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirror: Option<Mirror>,
    pub images: Images,
    pub addons: Addons,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, super::Secret>,
    pub rollout: Rollout,
    pub tokens: BTreeMap<String, Token>,
    pub backup: Backup,
    /// The top level's `vars`, which add-ons are rendered with. Each host has its own merged `vars`.
    #[serde(skip)]
    pub vars: Map<String, Value>,
    #[serde(skip)]
    pub group_hooks: super::GroupHooks,
    /// The images and artifacts that `kpush.lock` and the bundle pin. Where an earlier default is pinned, kpush keeps
    /// it in place of today's.
    #[serde(skip)]
    pub pinned: BTreeSet<String>,
    /// Whether the run installs from an offline bundle, in which case hosts get only the images in `pinned`.
    #[serde(skip)]
    pub is_bundled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Endpoint {
    /// A DNS name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    Vxlan,
    HostGw,
    Wireguard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Datastore {
    Kubernetes,
    Etcd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Encapsulation {
    Vxlan,
    VxlanCrossSubnet,
    Ipip,
    IpipCrossSubnet,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Host {
    /// The Node's name. A host without one is named after its hostname.
    pub name: Option<HostName>,
    /// Where SSH goes: an IP address, a DNS name or an alias from the SSH configuration.
    pub address: String,
    #[serde(flatten, serialize_with = "serialize_node_ips")]
    pub node_ips: Option<PerFamily<IpAddr>>,
    pub role: Role,
    pub pool: Option<String>,
    pub ssh: Ssh,
    pub runtime: Runtime,
    /// Includes `node-role.kubernetes.io/control-plane` on a master.
    pub labels: BTreeMap<String, String>,
    /// Sorted. Includes the control-plane taint on a master that is not schedulable.
    pub taints: Vec<Taint>,
    pub runtime_handlers: BTreeMap<String, RuntimeHandler>,
    /// The socket of each backend that criproxy has besides dockershim, by id.
    pub criproxy_backends: BTreeMap<String, String>,
    pub components: BTreeMap<String, Component>,
    /// The user's own values, for the user's own templates.
    pub vars: Map<String, Value>,
    /// Whether each preflight check is on. A check that is not listed is on.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub preflight: BTreeMap<super::Concern, bool>,
    #[serde(skip_serializing_if = "super::Hooks::is_empty")]
    pub hooks: super::Hooks,
    /// The key of the source or the `machines` that lists the host, or None if it is typed in the file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    #[serde(skip)]
    pub machine: Option<super::Machine>,
}

impl Host {
    /// The host's name for messages, or its address while the name is unknown.
    pub fn label(&self) -> String {
        self.name.as_ref().map_or_else(|| self.address.clone(), ToString::to_string)
    }

    pub fn kubelet_setting(&self, key: &str) -> Option<&Value> {
        self.components.get("kubelet")?.config.get(key)
    }

    /// The pool whose `max_unavailable` applies to this host. A master has none, since masters are changed one at a
    /// time.
    pub fn rolls_with(&self) -> Option<&String> {
        self.pool.as_ref().filter(|_| self.role == Role::Worker)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Master,
    #[default]
    Worker,
}

/// What to do about a host key that is not yet known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum HostKeys {
    #[default]
    Ask,
    AcceptNew,
    Strict,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    #[default]
    Containerd,
    Docker,
    Criproxy,
}

impl Runtime {
    /// The daemon that holds this runtime's images and containers.
    pub fn image_store(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::Docker | Self::Criproxy => "docker",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Taint {
    pub key: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    /// `NoSchedule`, `PreferNoSchedule` or `NoExecute`.
    pub effect: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pool {
    /// How many hosts may be out at once: at least one, with a percentage already worked out.
    pub max_unavailable: usize,
    /// The release that the pool's workers stay on, whatever the cluster's is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<semver::Version>,
}

/// Where an artifact comes from. The text of a source may hold `{version}`, `{arch}` and `{file}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    #[default]
    Upstream,
    /// Upstream's layout and checksum files, under another origin.
    Mirror(#[serde(deserialize_with = "stored_url")] String),
    Url(#[serde(deserialize_with = "stored_url")] String),
    /// A file or a folder. A relative path starts from the inventory's folder.
    Path(PathBuf),
    /// A reference, or the path of an image archive.
    Image(String),
    /// What the host already has.
    Host,
}

impl Source {
    /// The server that a login for this source is sent to.
    pub fn server(&self) -> Option<String> {
        match self {
            Self::Mirror(text) | Self::Url(text) => Some(url::server(text)),
            _ => None,
        }
    }
}

/// Reads a source's URL from the cluster's record, without its login. Records of format 1 could hold one, and it must
/// not be copied into a later record, a backup or an inventory.
fn stored_url<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    String::deserialize(input).map(|text| url::without_login(&text))
}
