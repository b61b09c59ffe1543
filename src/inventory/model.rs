//! The inventory once it has been checked: defaults filled in, and every host carrying the
//! settings that it inherits from its pool and the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::Ipv4Net;
use semver::Version;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use super::{Login, Proxy, Registry, url};
use crate::names::{Arch, Digest, HostName};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Inventory {
    pub cluster: Cluster,
    pub network: Network,
    /// Masters first, then each pool's hosts, in the order written.
    pub hosts: Vec<Host>,
    pub pools: BTreeMap<String, Pool>,
    /// Only those that the file mentions; the others come from upstream.
    pub artifacts: BTreeMap<String, Artifact>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirror: Option<Mirror>,
    pub images: Images,
    pub addons: Addons,
    pub rollout: Rollout,
    pub tokens: BTreeMap<String, Token>,
    pub backup: Backup,
    /// Those of the top level, for add-ons. Each host has its own.
    #[serde(skip)]
    pub vars: Map<String, Value>,
    /// What `kpush.lock` and the bundle hold, which decides between today's default and an earlier one.
    #[serde(skip)]
    pub pinned: BTreeSet<String>,
    /// The run has a bundle, so hosts get no image but those above.
    #[serde(skip)]
    pub is_bundled: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cluster {
    pub name: String,
    pub kubernetes: Version,
    pub domain: String,
    pub cloud_provider: Option<String>,
    pub api_endpoint: Option<Endpoint>,
    /// Lower-case DNS names and IP addresses.
    pub cert_sans: Vec<String>,
    pub namespaces: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Endpoint {
    /// A DNS name or an IPv4 address.
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Network {
    pub engine: Engine,
    /// At least a /24, which is what each node gets.
    pub pods: Ipv4Net,
    pub services: Ipv4Net,
    pub nodes: Option<Ipv4Net>,
    /// Of pods' interfaces. By default the engine works it out.
    pub mtu: Option<u16>,
    pub kube_proxy: bool,
    /// Whether kpush enforces NetworkPolicy. By default a new cluster does, and any other stays as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<bool>,
    /// Each is there when it is the engine.
    pub flannel: Option<Flannel>,
    pub calico: Option<Calico>,
}

impl Network {
    /// Whether the engine by itself ignores NetworkPolicy, and the operator has not said to leave it at that.
    pub fn wants_policy(&self) -> bool {
        matches!(self.engine, Engine::Flannel | Engine::Routes) && self.policy != Some(false)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Routes,
    Flannel,
    Calico,
    /// The user brings a CNI.
    None,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Routes => "routes",
            Self::Flannel => "flannel",
            Self::Calico => "calico",
            Self::None => "none",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Flannel {
    pub backend: Backend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    Vxlan,
    HostGw,
    Wireguard,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Calico {
    pub datastore: Datastore,
    pub etcd_endpoints: Vec<String>,
    /// Files on the operator's machine, as written.
    pub etcd_ca: Option<PathBuf>,
    pub etcd_cert: Option<PathBuf>,
    pub etcd_key: Option<PathBuf>,
    pub encapsulation: Encapsulation,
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

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Host {
    /// Without one, the host is named after its hostname.
    pub name: Option<HostName>,
    /// Where SSH goes: an IP address, a DNS name or an alias from the SSH configuration.
    pub address: String,
    pub node_ip: Option<Ipv4Addr>,
    pub role: Role,
    pub pool: Option<String>,
    pub ssh: Ssh,
    pub runtime: Runtime,
    /// Includes `node-role.kubernetes.io/control-plane` on a master.
    pub labels: BTreeMap<String, String>,
    /// Sorted. Includes the control-plane taint on a master that is not schedulable.
    pub taints: Vec<Taint>,
    pub runtime_handlers: BTreeMap<String, RuntimeHandler>,
    /// Behind criproxy, the backends after dockershim: each id with its socket.
    pub criproxy_backends: BTreeMap<String, String>,
    pub components: BTreeMap<String, Component>,
    /// The user's own values, for the user's own templates.
    pub vars: Map<String, Value>,
    /// Whether each is checked. One that is not here is.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub preflight: BTreeMap<super::Concern, bool>,
}

impl Host {
    /// Its name or, while that is unknown, its address.
    pub fn label(&self) -> String {
        self.name.as_ref().map_or_else(|| self.address.clone(), ToString::to_string)
    }

    pub fn kubelet_setting(&self, key: &str) -> Option<&Value> {
        self.components.get("kubelet")?.config.get(key)
    }

    /// The pool whose budget it goes by. Masters go one at a time, whatever pool they are in.
    pub fn rolls_with(&self) -> Option<&String> {
        self.pool.as_ref().filter(|_| self.role == Role::Worker)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Master,
    Worker,
}

/// What is unset here is left to the SSH configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Ssh {
    pub user: Option<String>,
    pub port: Option<u16>,
    /// May start with `~`.
    pub key: Option<PathBuf>,
    /// May start with `~`.
    pub known_hosts: Option<PathBuf>,
    pub host_keys: HostKeys,
    /// As `ssh -J` takes it.
    pub jump: Option<String>,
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RuntimeHandler {
    /// The absolute path of a program that behaves as runc does.
    pub binary: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Taint {
    pub key: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    /// `NoSchedule`, `PreferNoSchedule` or `NoExecute`.
    pub effect: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Component {
    /// Names have no leading dashes. Values hold no control characters.
    pub flags: BTreeMap<String, String>,
    pub config: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pool {
    /// How many hosts may be out at once: at least one, with a percentage already worked out.
    pub max_unavailable: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Artifact {
    pub version: Option<Version>,
    pub source: Source,
    /// Of the file that the source names. One digest in the inventory stands for every architecture.
    pub sha256: BTreeMap<Arch, Digest>,
    /// Whether it may pass from host to host. None leaves that to its name and source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub public: Option<bool>,
    /// For a `url` or a `mirror`, as is the login: a file of PEM certificates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca: Option<PathBuf>,
    #[serde(flatten)]
    pub login: Option<Login>,
}

/// Where every download from upstream goes instead. The files are upstream's, so their pins hold either way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Mirror {
    pub url: String,
    pub ca: Option<PathBuf>,
    #[serde(flatten)]
    pub login: Option<Login>,
}

/// Text here may hold `{version}`, `{arch}` and `{file}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    #[default]
    Upstream,
    /// Upstream's layout and checksum files, under another origin.
    Mirror(#[serde(deserialize_with = "stored_url")] String),
    Url(#[serde(deserialize_with = "stored_url")] String),
    /// As written: a relative one starts from the inventory's folder.
    Path(PathBuf),
    /// A reference, or the path of an image archive.
    Image(String),
    /// What the host already has.
    Host,
}

impl Source {
    /// Where a login for this source goes.
    pub fn server(&self) -> Option<String> {
        match self {
            Self::Mirror(text) | Self::Url(text) => Some(url::server(text)),
            _ => None,
        }
    }
}

/// A record of format 1 may have a login in a source. It must reach no later record, backup or inventory.
fn stored_url<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    String::deserialize(input).map(|text| url::without_login(&text))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Images {
    pub pause: Option<String>,
    pub coredns: Option<String>,
    pub flannel: Option<String>,
    /// calico/node, for the unit that legacy clusters run it in.
    pub calico: Option<String>,
    pub virtlet: Option<String>,
    /// kube-router, for its NetworkPolicy controller.
    pub policy: Option<String>,
    pub check: Option<String>,
    /// As written: a relative one starts from the inventory's folder.
    pub preload: Vec<PathBuf>,
    /// Whether those archives, and a bundle's, may pass from host to host.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub public: bool,
    /// Each registry with the URL of its mirror.
    pub mirrors: BTreeMap<String, String>,
    pub registries: BTreeMap<String, Registry>,
    pub proxy: Option<Proxy>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Addons {
    pub coredns: bool,
    pub virtlet: bool,
    /// The user's, in the order written.
    pub own: Vec<Addon>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Addon {
    pub name: String,
    pub source: AddonSource,
    /// How long its pods may take to become available.
    #[serde(serialize_with = "optional_duration")]
    pub timeout: Option<Duration>,
    /// For a `url`.
    #[serde(flatten)]
    pub login: Option<Login>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AddonSource {
    /// A file or a folder, as written.
    Path(PathBuf),
    Url {
        url: String,
        sha256: Option<Digest>,
    },
}

/// An identity with a static token. The inventory has only the place where that is kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Token {
    pub user: String,
    pub groups: Vec<String>,
    pub source: super::SecretSource,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Backup {
    /// Public keys, or files of them.
    pub recipients: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Rollout {
    /// Replaces the time limit of every built-in gate.
    #[serde(serialize_with = "optional_duration")]
    pub gate_timeout: Option<Duration>,
    /// How long a restarted node must stay healthy before the rollout moves on.
    #[serde(serialize_with = "duration")]
    pub hold: Duration,
    #[serde(serialize_with = "duration")]
    pub drain_timeout: Duration,
}

fn duration<S: Serializer>(value: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_duration(*value))
}

fn optional_duration<S: Serializer>(value: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    match value {
        Some(value) => duration(value, serializer),
        None => serializer.serialize_none(),
    }
}
