//! The inventory once it has been checked: defaults filled in, and every host carrying the
//! settings that it inherits from its pool and the cluster.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::Ipv4Net;
use semver::Version;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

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
    pub images: Images,
    pub addons: Addons,
    pub rollout: Rollout,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Routes,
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
}

/// Text here may hold `{version}`, `{arch}` and `{file}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    #[default]
    Upstream,
    /// Upstream's layout and checksum files, under another origin.
    Mirror(String),
    Url(String),
    /// As written: a relative one starts from the inventory's folder.
    Path(PathBuf),
    /// A reference, or the path of an image archive.
    Image(String),
    /// What the host already has.
    Host,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Images {
    pub pause: Option<String>,
    pub coredns: Option<String>,
    pub virtlet: Option<String>,
    /// As written: a relative one starts from the inventory's folder.
    pub preload: Vec<PathBuf>,
    /// Each registry with the URL of its mirror.
    pub mirrors: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Addons {
    pub coredns: bool,
    pub virtlet: bool,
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
