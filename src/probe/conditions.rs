//! What only preflight looks at. These change by themselves, so no file is ever made from them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::Ipv4Net;

use super::sections::{Sections, call_with_any};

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

/// As both firewalls' commands take it.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.protocol)
    }
}

#[derive(Clone, Debug, Default)]
pub struct PreflightRequest {
    pub modules: BTreeSet<String>,
    /// Those that files go into.
    pub folders: BTreeSet<String>,
    /// Each with the playbook that will listen on it.
    pub ports: BTreeMap<Port, &'static str>,
}

/// What is none or empty here could not be read, and is no finding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conditions {
    /// In seconds since 1970.
    pub clock: Option<i64>,
    pub boot_id: Option<String>,
    pub machine_id: Option<String>,
    /// Of /var/lib, where the store is, and then of the images' folder and the kubelet's.
    pub disks: Vec<Disk>,
    pub cgroup_controllers: BTreeSet<String>,
    pub selinux: SeLinux,
    pub firewall: Option<Firewall>,
    /// The sources from which that firewall lets everything in.
    pub trusted: Vec<Ipv4Net>,
    /// Of the modules asked for, those that the kernel neither has nor can load.
    pub unloadable: BTreeSet<String>,
    pub listeners: Vec<Listener>,
    /// The network configurations that a runtime would choose from.
    pub cni_files: BTreeSet<String>,
    /// The address of cni0.
    pub bridge: Option<Ipv4Net>,
    /// Of the folders asked for, or the nearest ones above them that exist, those that root cannot write in.
    pub read_only: BTreeSet<String>,
    /// Before the host is a node: the `root` and the `state` that containerd's file sets.
    pub containerd_folders: BTreeMap<String, String>,
    /// The same for the namespaces in which containerd runs something, such as Docker's `moby`.
    pub containerd_users: BTreeSet<String>,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Firewall {
    Firewalld,
    Ufw,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    pub port: Port,
    pub address: IpAddr,
    /// Such as `nginx (pid 812)`. None where the host has no `ss`, or the socket is the kernel's.
    pub holder: Option<String>,
}

impl PreflightRequest {
    /// Needs `READ_SH` before it.
    pub fn script(&self) -> String {
        let ports = self.ports.iter().map(|(port, playbook)| format!("{playbook}:{}:{}", port.protocol, port.number));
        let (modules, ports) =
            (call_with_any("show_unloadable", &self.modules), call_with_any("show_listeners", ports));
        let folders = call_with_any("show_read_only", &self.folders);
        format!("{CONDITIONS_SH}show_conditions\n{modules}{ports}{folders}")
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
            disks: all("disk").filter_map(disk).collect(),
            cgroup_controllers: all("controllers").flat_map(str::split_whitespace).map(str::to_owned).collect(),
            selinux: match (one("selinux:enforce"), one("selinux:haproxy_connect_any")) {
                (Some("1"), Some("0")) => SeLinux::ConfinesHaproxy,
                (Some("1"), _) => SeLinux::Enforcing,
                _ => SeLinux::NotEnforcing,
            },
            firewall: one("firewall").map(|name| if name == "ufw" { Firewall::Ufw } else { Firewall::Firewalld }),
            trusted: all("trusts").filter_map(|range| range.parse().ok()).collect(),
            unloadable: sections.lines("unloadable").map(str::to_owned).collect(),
            listeners: sections.lines("listeners").filter_map(listener).collect(),
            cni_files: all("cni").map(str::to_owned).collect(),
            bridge: one("bridge").and_then(|line| line.split_whitespace().find_map(|word| word.parse().ok())),
            containerd_folders: (all("containerd-folder").filter_map(|line| line.split_once(' ')))
                .map(|(key, folder)| (key.to_owned(), folder.to_owned()))
                .collect(),
            containerd_users: all("containerd-user").map(str::to_owned).collect(),
            read_only: sections.lines("read-only").map(str::to_owned).collect(),
        }
    }
}

fn disk(line: &str) -> Option<Disk> {
    let mut words = line.split(' ');
    let mut number = || words.next()?.parse::<u64>().ok();
    let (free, size, block) = (number()?, number().filter(|blocks| *blocks > 0)?, number()?);
    Some(Disk { folder: words.next()?.to_owned(), free: free.checked_mul(block)?, size: size.checked_mul(block)? })
}

/// The address is as /proc/net has it: little-endian words of 32 bits. The rest is a line from `ss`.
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
