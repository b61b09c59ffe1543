//! Reads the conditions that only preflight checks, such as the clock, free space and ports in use. They change by
//! themselves, so no file is ever rendered from them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::sections::{Sections, call_with_any};
use crate::family::Family;

pub const CONDITIONS_SH: &str = include_str!("conditions.sh");

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub number: u16,
    /// `tcp` or `udp`.
    pub protocol: &'static str,
}

impl Port {
    pub const fn tcp(number: u16) -> Self {
        Self { number, protocol: "tcp" }
    }
}

/// Formats the port as `6443/tcp`, which both firewall-cmd and ufw take.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.protocol)
    }
}

/// The kernel modules, folders and ports that preflight asks a host about.
#[derive(Clone, Debug, Default)]
pub struct PreflightRequest {
    pub modules: BTreeSet<String>,
    /// The folders that kpush will write files into.
    pub folders: BTreeSet<String>,
    /// The ports that must be free, each with the playbook that will listen on it.
    pub ports: BTreeMap<Port, &'static str>,
    /// Whether to ask `nft` for its version.
    pub nft: bool,
}

/// A host's answers for preflight. A field that could not be read is None or empty, and is not held against the host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conditions {
    /// The host's time, in seconds since 1970.
    pub clock: Option<i64>,
    pub boot_id: Option<String>,
    pub machine_id: Option<String>,
    /// The kernel's release, such as `6.1.0-28-amd64`.
    pub kernel: Option<String>,
    /// The version of `nft`, if it was asked for.
    pub nft: Option<String>,
    /// The space under /var/lib, where the store is, then under the images' folder, and then under the kubelet's.
    pub disks: Vec<Disk>,
    pub cgroup_controllers: BTreeSet<String>,
    pub selinux: SeLinux,
    pub firewall: Option<Firewall>,
    /// The sources from which that firewall lets everything in.
    pub trusted: Vec<IpNet>,
    /// Whether that firewall has a rule that lets VRRP in.
    pub allows_vrrp: bool,
    /// Whether that firewall drops all of IPv6 whatever its rules say, as ufw does with `IPV6=no`.
    pub firewall_drops_ipv6: bool,
    pub ipv6: Ipv6,
    /// The name servers in each of `RESOLV_CONFS` that exists.
    pub name_servers: BTreeMap<String, Vec<IpAddr>>,
    /// Of the modules asked for, those that the kernel neither has nor can load.
    pub unloadable: BTreeSet<String>,
    pub listeners: Vec<Listener>,
    /// The network configurations that a runtime would choose from.
    pub cni_files: BTreeSet<String>,
    /// The address of cni0.
    pub bridge: Option<IpNet>,
    /// Of the folders asked for, or the nearest ones above them that exist, those that root cannot write in.
    pub read_only: BTreeSet<String>,
    /// The `root` and `state` folders that an existing containerd's file sets. Read only before the host is a node.
    pub containerd_folders: BTreeMap<String, String>,
    /// The namespaces in which an existing containerd runs something, such as Docker's `moby`. Read only before the
    /// host is a node.
    pub containerd_users: BTreeSet<String>,
    /// Before the host is a node: the drop-ins that turn off containerd's CRI plugin.
    pub containerd_without_cri: BTreeSet<String>,
    /// Before kpush has installed etcd: what some other etcd has left in /var/lib/etcd.
    pub foreign_etcd_data: BTreeSet<String>,
    /// Before the host is a node: how many datagrams of each family it has had for UDP ports on which nothing listens.
    pub unheard_datagrams: BTreeMap<Family, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    pub folder: String,
    pub free: u64,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SeLinux {
    #[default]
    NotEnforcing,
    Enforcing,
    /// Enforcing, and HAProxy may use only the ports that the policy lists.
    ConfinesHaproxy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ipv6 {
    #[default]
    On,
    /// Interfaces that are made from now on get no IPv6, whatever the present ones have.
    OffByDefault,
    NotInKernel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Firewall {
    Firewalld,
    Ufw,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    pub port: Port,
    pub address: IpAddr,
    /// The listening process, such as `nginx (pid 812)`, or None if the host has no `ss` or the socket is the kernel's.
    pub holder: Option<String>,
}

impl PreflightRequest {
    /// The shell that reads the conditions. `READ_SH` must come before it.
    pub fn script(&self) -> String {
        let ports = self.ports.iter().map(|(port, playbook)| format!("{playbook}:{}:{}", port.protocol, port.number));
        let (modules, ports) =
            (call_with_any("show_unloadable", &self.modules), call_with_any("show_listeners", ports));
        let folders = call_with_any("show_read_only", &self.folders);
        let nft = if self.nft { "show_nft\n" } else { "" };
        format!("{CONDITIONS_SH}show_conditions\n{modules}{ports}{folders}{nft}")
    }
}

impl Conditions {
    pub fn parse(sections: &Sections<'_>) -> Self {
        let all = |key: &'static str| {
            sections.lines("conditions").filter_map(move |line| line.strip_prefix(key)?.strip_prefix(' '))
        };
        let one = |key| all(key).next().filter(|value| !value.is_empty());
        Self {
            clock: one("clock").and_then(|seconds| seconds.parse::<u32>().ok()).map(i64::from),
            boot_id: one("boot").map(str::to_owned),
            machine_id: one("machine").map(str::to_owned),
            kernel: one("kernel").map(str::to_owned),
            nft: sections
                .lines("nft")
                .find_map(|line| line.strip_prefix("nftables v")?.split(' ').next().map(str::to_owned)),
            disks: all("disk").filter_map(disk).collect(),
            cgroup_controllers: all("controllers").flat_map(str::split_whitespace).map(str::to_owned).collect(),
            selinux: match (one("selinux:enforce"), one("selinux:haproxy_connect_any")) {
                (Some("1"), Some("0")) => SeLinux::ConfinesHaproxy,
                (Some("1"), _) => SeLinux::Enforcing,
                _ => SeLinux::NotEnforcing,
            },
            firewall: one("firewall").map(|name| if name == "ufw" { Firewall::Ufw } else { Firewall::Firewalld }),
            trusted: all("trusts").filter_map(source).collect(),
            allows_vrrp: all("allows").any(|protocol| protocol == "vrrp"),
            firewall_drops_ipv6: one("firewall-drops") == Some("ipv6"),
            ipv6: match one("ipv6-disabled") {
                Some("absent") => Ipv6::NotInKernel,
                None | Some("0") => Ipv6::On,
                Some(_) => Ipv6::OffByDefault,
            },
            name_servers: sections.lines("resolvers").filter_map(name_servers).collect(),
            unloadable: sections.lines("unloadable").map(str::to_owned).collect(),
            listeners: sections.lines("listeners").filter_map(listener).collect(),
            cni_files: all("cni").map(str::to_owned).collect(),
            bridge: one("bridge").and_then(|line| line.split_whitespace().find_map(|word| word.parse().ok())),
            containerd_folders: (all("containerd-folder").filter_map(|line| line.split_once(' ')))
                .map(|(key, folder)| (key.to_owned(), folder.to_owned()))
                .collect(),
            containerd_users: all("containerd-user").map(str::to_owned).collect(),
            containerd_without_cri: all("containerd-without-cri").map(str::to_owned).collect(),
            foreign_etcd_data: all("etcd-data").map(str::to_owned).collect(),
            unheard_datagrams: ([(Family::V4, "unheard:IPv4"), (Family::V6, "unheard:IPv6")].into_iter())
                .filter_map(|(family, key)| Some((family, one(key)?.parse().ok()?)))
                .collect(),
            read_only: sections.lines("read-only").map(str::to_owned).collect(),
        }
    }
}

/// Parses a line `PATH SERVER...` from `show_resolvers`. A link-local server has its interface after a `%`.
fn name_servers(line: &str) -> Option<(String, Vec<IpAddr>)> {
    let mut words = line.split_whitespace();
    let path = words.next()?.to_owned();
    Some((
        path,
        words.filter_map(|word| Some(word.split('%').next()?.parse::<IpAddr>().ok()?.to_canonical())).collect(),
    ))
}

/// A firewall writes a single address without a prefix length.
fn source(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

fn disk(line: &str) -> Option<Disk> {
    let mut words = line.split(' ');
    let mut number = || words.next()?.parse::<u64>().ok();
    let (free, size, block) = (number()?, number().filter(|blocks| *blocks > 0)?, number()?);
    Some(Disk { folder: words.next()?.to_owned(), free: free.checked_mul(block)?, size: size.checked_mul(block)? })
}

/// Parses a line `PROTOCOL PORT ADDRESS HOLDER` from `show_listeners`. The address is as /proc/net has it, in
/// little-endian words of 32 bits, and the holder is a line from `ss`.
fn listener(line: &str) -> Option<Listener> {
    let mut words = line.splitn(4, ' ');
    let protocol = if words.next()? == "udp" { "udp" } else { "tcp" };
    let port = Port { protocol, number: words.next()?.parse().ok()? };
    let mut bytes = hex::decode(words.next()?).ok()?;
    bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    let address = match <[u8; 4]>::try_from(bytes.as_slice()) {
        Ok(four) => Ipv4Addr::from(four).into(),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    let holder = words.next().and_then(|said| {
        let (name, rest) = said.split_once("((\"")?.1.split_once("\",pid=")?;
        Some(format!("{name} (pid {})", rest.split(',').next()?))
    });
    Some(Listener { port, address, holder })
}
