//! What a host is, as opposed to what kpush has done to it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use super::sections::Sections;
use crate::error::{Error, Result};
use crate::names::Arch;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Facts {
    pub hostname: String,
    pub arch: Arch,
    pub package_manager: Option<PackageManager>,
    /// Its version.
    pub systemd: u32,
    pub cgroup_v2: bool,
    /// /etc/resolv.conf points at systemd-resolved's stub, which pods cannot reach.
    pub stub_resolver: bool,
    /// Without loopback and link-local ones.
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub to: Ipv4Net,
    pub via: Option<Ipv4Addr>,
    pub mtu: Option<u32>,
}

impl Facts {
    /// A plain amd64 host, for rendering without one.
    pub fn placeholder(hostname: &str, address: Ipv4Addr) -> Self {
        Self {
            hostname: hostname.to_owned(),
            arch: Arch::Amd64,
            package_manager: Some(PackageManager::Apt),
            systemd: 252,
            cgroup_v2: true,
            stub_resolver: false,
            addresses: BTreeSet::from([address]),
            routes: Vec::new(),
            dialled: address.to_string(),
            dialled_addresses: BTreeSet::from([address]),
        }
    }

    /// The route that packets to `address` take.
    pub fn route_to(&self, address: Ipv4Addr) -> Option<&Route> {
        let matching = self.routes.iter().filter(|route| route.to.contains(&address));
        matching.min_by_key(|route| std::cmp::Reverse(route.to.prefix_len()))
    }

    pub(super) fn parse(sections: &Sections<'_>) -> Result<Self> {
        let facts: BTreeMap<&str, &str> = sections.lines("facts").filter_map(|line| line.split_once(' ')).collect();
        let version =
            facts.get("systemd").and_then(|rest| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
        let Some(systemd) = version else {
            return Err(Error::failed("systemd is not running").help("kpush installs everything as systemd services"));
        };
        let arch = facts.get("arch").unwrap_or(&"").parse();
        let loopback_resolver = sections.lines("resolver").any(|line| {
            let mut words = line.split_whitespace();
            words.next() == Some("nameserver") && words.next().is_some_and(|server| server.starts_with("127."))
        });
        Ok(Self {
            hostname: facts.get("hostname").copied().unwrap_or_default().to_owned(),
            arch: arch.map_err(|why| Error::failed(format!("its processor is not supported: {why}")))?,
            package_manager: match facts.get("packages") {
                Some(&"apt-get") => Some(PackageManager::Apt),
                Some(_) => Some(PackageManager::Dnf),
                None => None,
            },
            systemd,
            cgroup_v2: facts.contains_key("cgroup2"),
            stub_resolver: loopback_resolver && facts.contains_key("resolved"),
            addresses: local_addresses(sections.text("addresses")),
            routes: sections.lines("routes").filter_map(|line| route(line, &facts)).collect(),
            dialled: String::new(),
            dialled_addresses: BTreeSet::new(),
        })
    }
}

/// /proc/net/fib_trie is read because a bare host may have no `ip`.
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

/// One line of /proc/net/route, whose numbers are little-endian on both architectures.
fn route(line: &str, facts: &BTreeMap<&str, &str>) -> Option<Route> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let address = |index: usize| Some(Ipv4Addr::from(u32::from_str_radix(fields.get(index)?, 16).ok()?.to_le_bytes()));
    Some(Route {
        to: Ipv4Net::with_netmask(address(1)?, address(7)?).ok()?,
        via: address(2).filter(|gateway| !gateway.is_unspecified()),
        mtu: facts.get(format!("mtu:{}", fields[0]).as_str()).and_then(|mtu| mtu.parse().ok()),
    })
}
