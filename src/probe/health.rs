//! Reads whether a host's services are healthy. The probe and gates use the same checks: the probe asks once, and a
//! gate asks until they pass.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use semver::Version;

use super::cluster::{Node, Readiness};
use super::sections::{Sections, call_with_any};
use crate::error::{Error, Result};
use crate::family::Family;
use crate::inventory::url;
use crate::names::{Digest, HostName, quote};
use crate::playbook::release::Release;
use crate::playbook::{Gate, Service, pods};

/// How many datagrams test a UDP port. Half must arrive, so that neither a lost one nor a stranger's decides the test.
const DATAGRAMS: u64 = 32;

/// A test that runs on a host, and passes or fails.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    Etcd,
    ApiServer {
        path: &'static str,
    },
    Balancer,
    KubeProxy,
    Docker,
    /// The firewall has the rule that gives pods' outgoing traffic of this family the node's address.
    Masquerades(Family),
    /// A new connection gets a root shell. It is made from the operator's machine, while the old one stays open.
    Login,
    /// No update is waiting for a reboot.
    NeedsNoReboot,
    Http(String),
    Cri {
        socket: String,
        version: &'static str,
    },
    Command(String),
    /// Packets get to this TCP port and back, whether or not anything listens.
    Reach(SocketAddr),
    /// The host has sent `DATAGRAMS` datagrams to this UDP port.
    Sends(SocketAddr),
    /// Most of those datagrams have arrived since the kernel's count of datagrams for closed ports was `before`.
    Received {
        family: Family,
        port: u16,
        before: u64,
    },
    /// The named pod of the network works on this host, which the shell `test` shows.
    NetworkPod {
        name: &'static str,
        test: &'static str,
    },
    /// No pod on the host runs a program of this name.
    NoPod(&'static str),
    /// The host's kubelet, which listens here, has no static pod of the control plane left to replace.
    KeepsPods(SocketAddr),
    /// The host has this address.
    Holds(IpAddr),
    /// Nothing on the host's network has this address.
    Vacant(IpAddr),
    /// To the host, this name or address stands for `address`.
    Resolves {
        name: String,
        address: IpAddr,
    },
    PackageLock,
    /// The snapshot of etcd at this path has this digest.
    Snapshot {
        path: String,
        digest: Digest,
    },
    /// A host of this cluster answers at this URL, and does not say that it is unwell.
    Serves(String),
    /// The kubelet at this address answers with a certificate that this cluster's authority issued in this epoch.
    Follows {
        kubelet: SocketAddr,
        epoch: u64,
    },
    /// The unit's running program reports this version, or none. On failure, the message is the version it reports.
    Runs {
        unit: String,
        version: String,
    },
}

impl Check {
    pub fn api_server(release: &Release) -> Self {
        Self::ApiServer { path: if release.readyz { "/readyz" } else { "/healthz" } }
    }

    pub fn of_gate(gate: &Gate, release: &Release) -> Vec<Self> {
        let service = gate.check.map(|service| match service {
            Service::Etcd => Self::Etcd,
            Service::ApiServer => Self::api_server(release),
            Service::Balancer => Self::Balancer,
            Service::KubeProxy => Self::KubeProxy,
            Service::Docker => Self::Docker,
        });
        let cri = gate.cri.clone().map(|socket| Self::Cri { socket, version: release.cri_version });
        [service, gate.http.clone().map(Self::Http), cri].into_iter().flatten().collect()
    }

    fn command(&self) -> String {
        match self {
            Self::Etcd => "check_etcd".to_owned(),
            Self::ApiServer { path } => format!("check_api_server {path}"),
            Self::Balancer => "check_balancer".to_owned(),
            Self::KubeProxy => "check_kube_proxy".to_owned(),
            Self::Docker => "check_docker".to_owned(),
            Self::Masquerades(Family::V4) => "check_masquerades routes.sh iptables".to_owned(),
            Self::Masquerades(Family::V6) => "check_masquerades routes6.sh ip6tables".to_owned(),
            Self::Login => "true".to_owned(),
            Self::NeedsNoReboot => "check_needs_no_reboot".to_owned(),
            Self::Http(url) => format!("check_http {}", quote(url)),
            Self::Cri { socket, version } => format!("check_cri {} {version}", quote(socket)),
            Self::Command(command) => format!("check_command {}", quote(command)),
            Self::Reach(peer) => format!("check_reach {} {}", peer.ip(), peer.port()),
            Self::Sends(peer) => format!("check_sends {} {} {DATAGRAMS}", peer.ip(), peer.port()),
            Self::Received { family, port, before } => {
                format!("check_received {family} {port} {}", before.saturating_add(DATAGRAMS / 2))
            }
            Self::NetworkPod { test, .. } => format!("eval {}", quote(test)),
            Self::NoPod(program) => format!("check_no_pod {program}"),
            Self::KeepsPods(kubelet) => {
                format!("check_keeps_pods {} {}", quote(&kubelet.to_string()), pods::COMPONENTS.join(" "))
            }
            Self::Holds(address) => format!("check_holds {address}"),
            Self::Vacant(address) => format!("check_vacant {address}"),
            Self::Resolves { name, address } => format!("check_resolves {} {address}", quote(name)),
            Self::PackageLock => "check_package_lock".to_owned(),
            Self::Snapshot { path, digest } => format!("check_digest {} {digest}", quote(path)),
            Self::Serves(url) => format!("check_serves {}", quote(url)),
            Self::Follows { kubelet, epoch } => format!("check_follows {} {epoch}", quote(&kubelet.to_string())),
            Self::Runs { unit, version } => format!("check_runs {} {}", quote(unit), quote(version)),
        }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Etcd => f.write_str("etcd's health"),
            Self::ApiServer { path } => write!(f, "the API server's {path}"),
            Self::Balancer => f.write_str("the API through this host's balancer"),
            Self::KubeProxy => f.write_str("kube-proxy's health"),
            Self::Docker => f.write_str("Docker's health"),
            Self::Masquerades(Family::V4) => f.write_str("the rule that masquerades pods' traffic"),
            Self::Masquerades(Family::V6) => f.write_str("the rule that masquerades pods' IPv6 traffic"),
            Self::Login => f.write_str("a new login"),
            Self::NeedsNoReboot => f.write_str("the host's updates"),
            Self::Http(url) | Self::Serves(url) => f.write_str(&url::hidden(url)),
            Self::Follows { kubelet, .. } => write!(f, "the epoch of the kubelet at {kubelet}"),
            Self::Snapshot { path, .. } => write!(f, "the digest of {path}"),
            Self::Runs { unit, .. } => write!(f, "the version of {unit}"),
            Self::Cri { socket, .. } => write!(f, "CRI on {socket}"),
            Self::Command(command) => write!(f, "`{command}`"),
            Self::Reach(peer) | Self::Sends(peer) => write!(f, "the way to {peer}"),
            Self::Received { port, .. } => write!(f, "the way in to UDP {port}"),
            Self::NetworkPod { name, .. } => write!(f, "{name}'s pod"),
            Self::Holds(address) | Self::Vacant(address) | Self::Resolves { address, .. } => {
                write!(f, "the address {address}")
            }
            Self::NoPod(program) => write!(f, "the end of {program}'s pod"),
            Self::KeepsPods(_) => f.write_str("the control plane's pods"),
            Self::PackageLock => f.write_str("the package manager's lock"),
        }
    }
}

/// The units, checks and Node that one health request asks about.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthRequest {
    pub units: BTreeSet<String>,
    pub checks: BTreeSet<Check>,
    pub node: Option<NodeAt>,
}

/// A Node, and the URL at which its own host reaches the API.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeAt {
    pub name: HostName,
    pub server: String,
    pub wanted: Readiness,
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    pub units: BTreeMap<String, UnitState>,
    /// The checks that failed, each with the last line that it printed.
    pub failures: BTreeMap<Check, String>,
    /// The Node, or why it could not be read. None if the request named no Node.
    pub node: Option<Result<Node, String>>,
    /// When the kubelet last renewed its Node's Lease object, which has nothing to do with kpush's own lease.
    pub lease_renewed: Option<String>,
    /// The host's boot id, which is new with each boot.
    pub boot: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnitState {
    /// systemd's ActiveState and SubState.
    pub active: String,
    pub sub: String,
    pub disabled: bool,
    pub masked: bool,
    /// systemd's InvocationID, which is new with each start of the unit.
    pub invocation: String,
    pub restarts: u32,
    /// When the main process started, as `2026-01-31T12:00:00` in UTC, so that it compares with the API's times as
    /// text.
    pub started: String,
    /// The digest of the main process's program, if kpush installed it.
    pub running: Option<Digest>,
    /// The image in a static pod's live manifest.
    pub image: Option<String>,
    /// Whether a static pod's live manifest is not its source, or the process of another manifest runs.
    pub stale: bool,
}

impl UnitState {
    /// The release that a static pod's image names.
    pub fn version(&self) -> Option<Version> {
        pods::version_of(self.image.as_deref()?)
    }

    pub fn is_active(&self) -> bool {
        self.active == "active" || self.active == "reloading"
    }

    /// Whether nothing is running, and systemd is not about to start anything.
    pub fn is_down(&self) -> bool {
        matches!(self.active.as_str(), "" | "inactive" | "failed")
    }
}

impl Health {
    pub fn unit(&self, name: &str) -> UnitState {
        self.units.get(name).cloned().unwrap_or_default()
    }

    pub fn passes(&self, check: &Check) -> bool {
        !self.failures.contains_key(check)
    }
}

impl HealthRequest {
    /// The shell that answers this request. `READ_SH` must come before it.
    pub fn script(&self) -> String {
        let mut script = call_with_any("show_units", self.units.iter().filter(|unit| !pods::is_pod(unit)))
            + &call_with_any("show_pods", self.units.iter().filter_map(|unit| pods::component_of(unit)))
            + "show_boot\nsection checks\n";
        for (number, check) in self.checks.iter().enumerate() {
            script += &format!("run_check {number} {}\n", check.command());
        }
        script += "wait\n";
        if let Some(NodeAt { name, server, .. }) = &self.node {
            script += &format!("show_node {} {name}\n", quote(server));
        }
        script
    }

    pub fn parse(&self, output: &[u8]) -> Result<Health> {
        self.read(&Sections::new(output))
    }

    pub fn read(&self, sections: &Sections<'_>) -> Result<Health> {
        let running: BTreeMap<&str, &str> = sections.lines("running").filter_map(|line| line.split_once(' ')).collect();
        // Match answers to units by order, since systemd reports an alias under the unit's main name.
        let blocks = ["units", "pods"].into_iter().flat_map(|section| sections.text(section).split("\n\n"));
        let blocks: Vec<&str> = blocks.filter(|block| block.contains("Id=")).collect();
        if blocks.len() != self.units.len() {
            return Err(Error::failed("systemd did not report on its units"));
        }
        let (of_pods, of_systemd): (Vec<_>, Vec<_>) = self.units.iter().partition(|unit| pods::is_pod(unit));
        let units = of_systemd
            .into_iter()
            .chain(of_pods)
            .zip(blocks)
            .map(|(name, block)| (name.clone(), unit(block, &running)));

        let answers: BTreeMap<&str, &str> = sections.lines("checks").filter_map(|line| line.split_once(' ')).collect();
        let failures = self.checks.iter().enumerate().filter_map(|(number, check)| {
            let answer = answers.get(number.to_string().as_str());
            match answer.and_then(|answer| answer.split_once(' ')) {
                Some(("0", _)) => None,
                Some((status, "")) => Some((check.clone(), format!("exit status {status}"))),
                Some((_, said)) => Some((check.clone(), said.to_owned())),
                None => Some((check.clone(), "no answer".to_owned())),
            }
        });

        let node = sections.text("node");
        let lease: serde_json::Value = serde_json::from_str(sections.text("lease")).unwrap_or_default();
        Ok(Health {
            units: units.collect(),
            failures: failures.collect(),
            node: self.node.as_ref().map(|_| {
                let parsed = serde_json::from_str(node).map_err(|_| node.trim().to_owned());
                parsed.map(|json| Node::from_json(&json))
            }),
            lease_renewed: lease["spec"]["renewTime"].as_str().map(str::to_owned),
            boot: sections.text("boot").trim().to_owned(),
        })
    }
}

fn unit(block: &str, running: &BTreeMap<&str, &str>) -> UnitState {
    let fields: BTreeMap<&str, &str> = block.lines().filter_map(|line| line.split_once('=')).collect();
    let field = |name: &str| fields.get(name).copied().unwrap_or_default();
    let started: Vec<&str> = field("ExecMainStartTimestamp").split(' ').skip(1).take(2).collect();
    UnitState {
        active: field("ActiveState").to_owned(),
        sub: field("SubState").to_owned(),
        disabled: matches!(field("UnitFileState"), "" | "disabled" | "enabled-runtime" | "masked"),
        masked: field("UnitFileState").starts_with("masked"),
        invocation: field("InvocationID").to_owned(),
        restarts: field("NRestarts").parse().unwrap_or_default(),
        started: started.join("T"),
        running: running.get(field("MainPID")).and_then(|digest| digest.parse().ok()),
        image: fields.get("Image").map(|image| (*image).to_owned()),
        stale: field("Stale") == "yes",
    }
}
