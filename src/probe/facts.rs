//! Reads the facts of a host, such as its architecture and addresses: what it is, not what kpush has done to it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;

use super::sections::Sections;
use crate::error::{Error, Result};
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
    /// The host's IPv4 addresses, without loopback and link-local ones.
    pub addresses: BTreeSet<Ipv4Addr>,
    pub routes: Vec<Route>,
    /// What SSH dialled once aliases were resolved, and the addresses of that name.
    pub dialled: String,
    pub dialled_addresses: BTreeSet<Ipv4Addr>,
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub to: Ipv4Net,
    pub via: Option<Ipv4Addr>,
    pub mtu: Option<u32>,
}

impl Route {
    /// The narrowest of `routes` that leads to `address`.
    pub fn best<'a>(routes: impl IntoIterator<Item = &'a Self>, address: Ipv4Addr) -> Option<&'a Self> {
        let matching = routes.into_iter().filter(|route| route.to.contains(&address));
        matching.min_by_key(|route| std::cmp::Reverse(route.to.prefix_len()))
    }
}

impl Facts {
    /// A plain amd64 host, for rendering without one.
    pub fn placeholder(hostname: &str, address: Ipv4Addr) -> Self {
        Self {
            hostname: hostname.to_owned(),
            arch: Arch::Amd64,
            memory: None,
            package_manager: Some(PackageManager::Apt),
            systemd: 252,
            cgroup_v2: true,
            resolver: Resolver::Usable(RESOLV_CONFS[0]),
            addresses: BTreeSet::from([address]),
            routes: Vec::new(),
            dialled: address.to_string(),
            dialled_addresses: BTreeSet::from([address]),
        }
    }

    /// The route that packets to `address` take.
    pub fn route_to(&self, address: Ipv4Addr) -> Option<&Route> {
        Route::best(&self.routes, address)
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
            addresses: local_addresses(sections.text("addresses")),
            routes: sections.lines("routes").filter_map(|line| route(line, &facts)).collect(),
            dialled: String::new(),
            dialled_addresses: BTreeSet::new(),
        })
    }
}

/// The host's own addresses, from /proc/net/fib_trie. That file is used because a bare host may have no `ip`.
fn local_addresses(trie: &str) -> BTreeSet<Ipv4Addr> {
    let mut found = BTreeSet::new();
    let mut leaf: Option<Ipv4Addr> = None;
    for line in trie.lines().map(str::trim) {
        if let Some(address) = line.strip_prefix("|-- ") {
            leaf = address.parse().ok();
        } else if line == "/32 host LOCAL" {
            found.extend(leaf.filter(|address| !address.is_loopback() && !address.is_link_local()));
        }
    }
    found
}

/// Parses one line of /proc/net/route, whose numbers are little-endian on both supported architectures.
fn route(line: &str, facts: &BTreeMap<&str, &str>) -> Option<Route> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let address = |index: usize| Some(Ipv4Addr::from(u32::from_str_radix(fields.get(index)?, 16).ok()?.to_le_bytes()));
    Some(Route {
        to: Ipv4Net::with_netmask(address(1)?, address(7)?).ok()?,
        via: address(2).filter(|gateway| !gateway.is_unspecified()),
        mtu: facts.get(format!("mtu:{}", fields[0]).as_str()).and_then(|mtu| mtu.parse().ok()),
    })
}
