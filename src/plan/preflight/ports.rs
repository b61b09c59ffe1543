//! Checks the ports that a cluster listens on: whether something else holds them, and whether other hosts can reach
//! them. This module only chooses the connections to try and judges the results; it opens none itself.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use super::{CheckedHost, Finding, Preflight, Weight};
use crate::components::network;
use crate::components::proxy::Mode;
use crate::error::Error;
use crate::error::some;
use crate::family::Family;
use crate::inventory::{Concern, Host, Inventory, Role};
use crate::playbook::{Ensure, Origin, Playbook, supplied};
use crate::probe::conditions::{Firewall, Port, PreflightRequest};
use crate::probe::health::Check;

/// The addresses on which a service listens.
#[derive(Clone, Copy)]
enum Bind {
    Loopback,
    Node,
    Both,
    All,
}

/// Each built-in port: its playbook, number and addresses, and the flag or setting that moves it, if there is one.
const PORTS: [(&str, u16, Bind, &str); 12] = [
    ("etcd", 2379, Bind::Both, ""),
    ("etcd", 2380, Bind::Node, ""),
    ("etcd", 2381, Bind::Loopback, ""),
    ("kube-apiserver", 6443, Bind::All, ""),
    ("haproxy", 6444, Bind::Loopback, ""),
    ("kubelet", 10248, Bind::Loopback, ""),
    ("kube-proxy", 10249, Bind::Loopback, "metricsBindAddress"),
    ("kubelet", 10250, Bind::Node, "port"),
    ("kube-proxy", 10256, Bind::Node, "healthzBindAddress"),
    ("kube-controller-manager", 10257, Bind::Loopback, ""),
    ("kube-scheduler", 10259, Bind::Loopback, ""),
    ("dockershim", 11250, Bind::Node, "port"),
];

/// The ports that the pod network listens on, on every node.
pub(super) fn of_engine(inventory: &Inventory) -> impl Iterator<Item = Port> {
    network::of(inventory.network.engine)
        .ports(&inventory.network)
        .into_iter()
        .map(|(protocol, number)| Port { number, protocol })
}

/// The ports that these playbooks open, each with its playbook and addresses. The pod network's ports count as those of
/// `host`, the first playbook, since any later one may start the network.
fn opened(inventory: &Inventory, host: &Host, playbooks: &[Arc<Playbook>]) -> BTreeMap<Port, (&'static str, Bind)> {
    let moved = |name: &str, key: &str| {
        host.components.get(name).is_some_and(|own| own.config.contains_key(key) || own.flags.contains_key(key))
    };
    let fixed = PORTS.into_iter().filter(|(name, _, _, key)| !moved(name, key));
    let fixed = fixed.map(|(name, number, bind, _)| (Port::tcp(number), (name, bind)));
    let all = fixed.chain(of_engine(inventory).map(|port| (port, ("host", Bind::All))));
    all.filter(|(_, (name, _))| playbooks.iter().any(|playbook| playbook.name == *name)).collect()
}

/// What the probe must read for preflight to judge these playbooks, or None if they are all the user's.
pub fn preflight_request(inventory: &Inventory, host: &Host, playbooks: &[Arc<Playbook>]) -> Option<PreflightRequest> {
    let mut built_in = playbooks.iter().filter(|playbook| playbook.origin != Origin::User).peekable();
    built_in.peek()?;
    let files = playbooks.iter().flat_map(|playbook| &playbook.files).map(|file| &file.path);
    let programs = playbooks.iter().flat_map(|playbook| &playbook.artifacts);
    let programs = programs.filter(|program| supplied(inventory, &program.artifact)).map(|program| &program.path);
    Some(PreflightRequest {
        nft: Mode::of(host) == Mode::Nftables,
        folders: files.chain(programs).filter_map(|path| Some(path.rsplit_once('/')?.0.to_owned())).collect(),
        modules: built_in.flat_map(|playbook| playbook.modules.iter().cloned()).collect(),
        ports: opened(inventory, host, playbooks).into_iter().map(|(port, (name, _))| (port, name)).collect(),
    })
}

/// A finding for each port that something else holds, unless the playbook that needs it is installed already.
pub(super) fn busy(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Vec<Finding> {
    let on_node =
        |address: IpAddr| checked.member.is_some_and(|member| member.node_ips.iter().any(|own| own == address));
    let finding = |(port, (playbook, bind)): (Port, (&str, Bind))| {
        let clashes = |address: IpAddr| match bind {
            _ if address.is_unspecified() => true,
            Bind::Loopback => address == Ipv4Addr::LOCALHOST,
            Bind::Node => on_node(address),
            Bind::Both => address == Ipv4Addr::LOCALHOST || on_node(address),
            Bind::All => true,
        };
        let mut listeners = checked.state.conditions.listeners.iter();
        let listener = listeners.find(|listener| listener.port == port && clashes(listener.address))?;
        let holder = listener.holder.as_deref().unwrap_or("something");
        let user = if playbook == "host" { "the pod network" } else { playbook };
        let error = Error::failed(format!("{holder} listens on {port}, which {user} needs"))
            .help("stop and disable it, or move it to another port");
        checked
            .concern(Concern::Ports, checked.weight(), error)
            .filter(|_| !checked.state.stamps.contains_key(playbook))
    };
    opened(preflight.inventory, checked.host, &checked.playbooks).into_iter().filter_map(finding).collect()
}

/// A connection that the cluster will need. `from` and `to` are indexes into `Preflight::checked_hosts`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dial {
    pub from: usize,
    pub to: usize,
    address: SocketAddr,
    /// For a UDP port, the target's count of datagrams for closed ports at the probe. None for a TCP port.
    unheard: Option<u64>,
}

impl Dial {
    /// The check that the calling host runs.
    pub fn call(&self) -> Check {
        if self.unheard.is_some() { Check::Sends(self.address) } else { Check::Reach(self.address) }
    }

    /// The check that the target runs afterwards, if the caller cannot tell. Nothing answers a datagram, and many
    /// networks drop the kernel's refusal, so only the target knows whether it arrived.
    pub fn receipt(&self) -> Option<Check> {
        self.unheard.map(|before| Check::Received { family: self.family(), port: self.address.port(), before })
    }

    fn family(&self) -> Family {
        Family::of(self.address.ip())
    }

    fn port(&self) -> Port {
        Port { number: self.address.port(), protocol: if self.unheard.is_some() { "udp" } else { "tcp" } }
    }
}

/// The connections to try before the run. Each has a joining host at one end, so a converged cluster has none.
pub fn dials(preflight: &Preflight<'_>) -> BTreeSet<Dial> {
    let checked_hosts = preflight.checked_hosts;
    let placed = || (0..checked_hosts.len()).filter(|place| checked_hosts[*place].member.is_some());
    let masters: Vec<usize> = placed().filter(|place| checked_hosts[*place].host.role == Role::Master).collect();
    let joins = |place: usize, what: Ensure| checked_hosts[place].is_joining() && checked_hosts[place].gets(what);
    let mut dials = BTreeSet::new();
    let settings = &preflight.inventory.network;
    // The pod network has a port in each family, and all else uses the primary one.
    let primary = |number: u16| (settings.families().primary(), Port::tcp(number));
    let of_pods = Vec::from_iter(settings.families().iter().filter_map(|family| {
        let (protocol, number) = network::of(settings.engine).port(settings, family)?;
        Some((family, Port { number, protocol }))
    }));
    let mut add = |from: usize, to: usize, (family, port): (Family, Port)| {
        let heeded = from != to && [from, to].iter().all(|end| checked_hosts[*end].is_enabled(Concern::Firewall));
        let member = checked_hosts[to].member.filter(|_| heeded);
        let unheard = checked_hosts[to].state.conditions.unheard_datagrams.get(&family).copied();
        let unheard = unheard.filter(|_| port.protocol == "udp");
        let address = member.and_then(|member| Some(SocketAddr::new(member.node_ips.of(family)?, port.number)));
        dials.extend(address.map(|address| Dial { from, to, address, unheard }).filter(|dial| dial.port() == port));
    };
    for host in placed() {
        for &master in &masters {
            if joins(host, Ensure::Node) || joins(master, Ensure::Node) {
                add(host, master, primary(6443));
            }
            if masters.contains(&host) && (joins(host, Ensure::EtcdMember) || joins(master, Ensure::EtcdMember)) {
                add(host, master, primary(2380));
            }
        }
        // Spread the dials to joining hosts over the masters, so that no one master dials a whole cluster.
        let others: Vec<usize> = masters.iter().copied().filter(|master| *master != host).collect();
        if let Some(place) = host.checked_rem(others.len()).filter(|_| joins(host, Ensure::Node)) {
            let checked = &checked_hosts[host];
            for (port, (playbook, bind)) in opened(preflight.inventory, checked.host, &checked.playbooks) {
                if playbook == "kubelet" && !matches!(bind, Bind::Loopback) {
                    add(others[place], host, primary(port.number));
                } else if playbook == "host" {
                    of_pods.iter().filter(|(_, own)| *own == port).for_each(|way| add(others[place], host, *way));
                }
            }
        } else if let Some(worker) = placed().find(|other| *other != host).filter(|_| joins(host, Ensure::Node)) {
            // The only master has no other master to dial it, but the pod network reaches it from the workers.
            of_pods.iter().for_each(|way| add(worker, host, *way));
        }
    }
    dials
}

/// The names of the hosts whose dials to one host failed, by port, family and error.
type Callers<'a> = BTreeMap<(Port, Family, &'a str), Vec<String>>;

/// One finding for each host that some dials did not reach. `failures` has each failed dial with its error.
pub fn blocked(preflight: &Preflight<'_>, failures: &[(Dial, String)]) -> Vec<Finding> {
    let mut by_target: BTreeMap<usize, Callers<'_>> = BTreeMap::new();
    for (dial, why) in failures {
        let callers = by_target.entry(dial.to).or_default().entry((dial.port(), dial.family(), why)).or_default();
        callers.push(preflight.checked_hosts[dial.from].name());
    }
    let joining_callers = |target: usize| {
        let callers = failures.iter().filter(|(dial, _)| dial.to == target);
        callers.filter_map(|(dial, _)| preflight.checked_hosts[dial.from].as_newcomer()).collect()
    };
    let finding = |(target, failures): (usize, Callers<'_>)| {
        let checked = &preflight.checked_hosts[target];
        let ports: BTreeSet<Port> = failures.keys().map(|(port, ..)| *port).collect();
        let each = |form: fn(&Port) -> String, gap: &str| Vec::from_iter(ports.iter().map(form)).join(gap);
        let help = match checked.state.conditions.firewall {
            Some(Firewall::Ufw) => format!("run `{}` on it", each(|port| format!("ufw allow {port}"), " && ")),
            Some(Firewall::Firewalld) => format!(
                "run `firewall-cmd --permanent {} && firewall-cmd --reload` on it",
                each(|port| format!("--add-port={port}"), " ")
            ),
            None => "let the cluster's hosts through its firewall, and through any security group".to_owned(),
        };
        let lines = failures.iter().map(|((port, family, why), callers)| {
            let over = if *family == Family::V6 { " over IPv6" } else { "" };
            format!("{port}{over} from {}: {why}", some(callers))
        });
        let error = Error::failed(format!("other hosts cannot reach it on {}", each(Port::to_string, ", ")))
            .evidence(Vec::from_iter(lines).join("\n"))
            .help(help);
        let finding = checked.concern(Concern::Firewall, Weight::Refusal, error)?;
        Some(if checked.state.is_node() { Finding { newcomers: joining_callers(target), ..finding } } else { finding })
    };
    by_target.into_iter().filter_map(finding).collect()
}
