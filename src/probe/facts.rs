//! Reads the facts of a host, such as its architecture and addresses: what it is, not what kpush has done to it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::addresses::{self, Route};
use super::sections::Sections;
use crate::error::{Error, Result};
use crate::family::PerFamily;
use crate::names::Arch;

/// A threshold in MiB. A machine that is sold with 2 GB of RAM reports a little more than this.
pub const TWO_GIGABYTES: u64 = 1700;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Facts {
    pub hostname: String,
    pub arch: Arch,
    /// The host's RAM in MiB, which differs a little from one kernel to the next.
    pub memory: Option<u64>,
    pub package_manager: Option<PackageManager>,
    /// The version of systemd.
    pub systemd: u32,
    pub cgroup_v2: bool,
    pub resolver: Resolver,
    /// The host's addresses, without loopback, link-local and temporary ones.
    pub addresses: BTreeSet<IpAddr>,
    /// The IPv6 addresses among them that came from a router or from DHCP.
    pub learned_addresses: BTreeSet<IpAddr>,
    pub routes: Vec<Route>,
    /// The files in the kubelet's folder that have a pod of the control plane, beside that pod's own manifest.
    pub manifest_copies: Vec<String>,
    /// What SSH dialled once aliases were resolved, and the addresses of that name.
    pub dialled: String,
    pub dialled_addresses: BTreeSet<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PackageManager {
    Apt,
    Dnf,
}

/// The candidates for pods' resolv.conf: the host's own, then those in which local DNS caches list upstream servers.
pub const RESOLV_CONFS: [&str; 4] = [
    "/etc/resolv.conf",
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
    "/run/dnsmasq/resolv.conf",
];

/// The file that pods can take their name servers from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolver {
    Usable(&'static str),
    /// The file names no servers at the moment.
    Empty(&'static str),
    /// No file will do, since each names a server on loopback, which pods cannot reach.
    Loopback,
}

impl Resolver {
    pub fn path(self) -> &'static str {
        match self {
            Self::Usable(path) | Self::Empty(path) => path,
            Self::Loopback => RESOLV_CONFS[0],
        }
    }

    /// Picks the first of `RESOLV_CONFS` that names no local server. A file with no servers at all is picked too, so
    /// that a lapse of DHCP does not change the choice and restart the kubelet.
    fn choose(sections: &Sections<'_>) -> Self {
        let local = |server: &str| {
            let address = server.split('%').next().and_then(|address| address.parse::<IpAddr>().ok());
            address.is_some_and(|address| address.to_canonical().is_loopback() || address.is_unspecified())
        };
        let judge = |path: &'static str| {
            let mut files = sections.lines("resolvers").map(str::split_whitespace);
            let Some(servers) = files.find_map(|mut words| (words.next()? == path).then(|| Vec::from_iter(words)))
            else {
                return (path == RESOLV_CONFS[0]).then_some(Self::Empty(path));
            };
            let resolver = if servers.is_empty() { Self::Empty(path) } else { Self::Usable(path) };
            (!servers.into_iter().any(local)).then_some(resolver)
        };
        RESOLV_CONFS.into_iter().find_map(judge).unwrap_or(Self::Loopback)
    }
}

impl Facts {
    /// A plain amd64 host, for rendering without one.
    pub fn placeholder(hostname: &str, address: IpAddr) -> Self {
        Self {
            hostname: hostname.to_owned(),
            arch: Arch::Amd64,
            memory: None,
            package_manager: Some(PackageManager::Apt),
            systemd: 252,
            cgroup_v2: true,
            resolver: Resolver::Usable(RESOLV_CONFS[0]),
            addresses: BTreeSet::from([address]),
            learned_addresses: BTreeSet::new(),
            routes: Vec::new(),
            manifest_copies: Vec::new(),
            dialled: address.to_string(),
            dialled_addresses: BTreeSet::from([address]),
        }
    }

    /// The route that packets to `address` take.
    pub fn route_to(&self, address: IpAddr) -> Option<&Route> {
        Route::best(&self.routes, address)
    }

    /// The smallest MTU among the interfaces that have these addresses.
    pub fn mtu_at(&self, addresses: PerFamily<IpAddr>) -> Option<u32> {
        addresses.iter().filter_map(|address| self.route_to(address)?.mtu).min()
    }

    pub fn parse(sections: &Sections<'_>) -> Result<Self> {
        let facts: BTreeMap<&str, &str> = sections.lines("facts").filter_map(|line| line.split_once(' ')).collect();
        let version =
            facts.get("systemd").and_then(|rest| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
        let Some(systemd) = version else {
            return Err(Error::failed("systemd is not running").help("kpush installs everything as systemd services"));
        };
        let arch = facts.get("arch").unwrap_or(&"").parse();
        Ok(Self {
            hostname: facts.get("hostname").copied().unwrap_or_default().to_owned(),
            arch: arch.map_err(|why| Error::failed(format!("its processor is not supported: {why}")))?,
            memory: facts.get("memory").and_then(|kibibytes| Some(kibibytes.parse::<u64>().ok()? / 1024)),
            package_manager: match facts.get("packages") {
                Some(&"apt-get") => Some(PackageManager::Apt),
                Some(_) => Some(PackageManager::Dnf),
                None => None,
            },
            systemd,
            cgroup_v2: facts.contains_key("cgroup2"),
            resolver: Resolver::choose(sections),
            addresses: addresses::own(sections),
            learned_addresses: addresses::learned(sections),
            routes: addresses::routes(sections, |link| facts.get(format!("mtu:{link}").as_str())?.parse().ok()),
            manifest_copies: sections.lines("manifest-copies").map(str::to_owned).collect(),
            dialled: String::new(),
            dialled_addresses: BTreeSet::new(),
        })
    }
}
