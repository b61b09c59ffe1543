//! `[dns]`: where CoreDNS sends the names that are not the cluster's, and how many pods it has. Only parsed addresses and
//! DNS names go into kpush's own Corefile, so no value can be read as Corefile syntax.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use serde::{Serialize, Serializer};

use super::address::split_port;
use super::keys::{Section, section};
use super::parsers::{self, Checked, not_a};
use super::reader::{Node, Table};
use super::report::Problem;
use super::rules::{Rule, integer, named, text};
use super::{Addons, Cluster, Network, schema};
use crate::family::Family;

const PORT: u16 = 53;
/// CoreDNS does not start with more servers than this in one `forward`.
const MOST_SERVERS: usize = 15;

section! {
    #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
    pub struct Dns {
        upstreams: Vec<NameServer> =
            servers("The servers for names outside the cluster, as ADDRESS[:PORT]; the node's own by default")
                .or(Vec::new()),
        zones: BTreeMap<String, Vec<NameServer>> =
            named("Zones that have servers of their own", parsers::dns_name, servers("The zone's servers")),
        replicas: Option<u16> =
            integer("How many pods CoreDNS has; 2 by default, or 1 on a single host", replicas).optional(),
        #[serde(skip_serializing_if = "Option::is_none")]
        corefile: Option<PathBuf> = text("A whole Corefile, in place of kpush's", parsers::path).optional(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NameServer {
    address: IpAddr,
    port: u16,
}

impl fmt::Display for NameServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            PORT => write!(f, "{}", self.address),
            port => SocketAddr::new(self.address, port).fmt(f),
        }
    }
}

impl Serialize for NameServer {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Dns {
    pub fn is_default(&self) -> bool {
        self.keys_in_use().is_empty()
    }

    /// The names of the keys that differ from their defaults.
    pub fn keys_in_use(&self) -> Vec<&'static str> {
        let keys = [
            (Self::upstreams().name, !self.upstreams.is_empty()),
            (Self::zones().name, !self.zones.is_empty()),
            (Self::replicas().name, self.replicas.is_some()),
            (Self::corefile().name, self.corefile.is_some()),
        ];
        keys.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect()
    }

    /// Whether CoreDNS is known to ask the name servers of the node that it runs on.
    pub fn asks_the_node(&self) -> bool {
        self.upstreams.is_empty() && self.corefile.is_none()
    }

    /// Whether `name` lies within one of the zones.
    pub fn covers(&self, name: &str) -> bool {
        self.zones.keys().any(|zone| is_within(name, zone))
    }
}

/// Reads `[dns]`, and checks it against those of the other tables that were valid.
pub(super) fn read(
    table: &Table,
    cluster: Option<&Cluster>,
    network: Option<&Network>,
    addons: Option<&Addons>,
) -> Option<Dns> {
    let dns = Dns::read(table)?;
    if addons.is_some_and(|addons| !addons.coredns) {
        for node in dns.keys_in_use().into_iter().filter_map(|key| table.get(key)) {
            node.refuse("it has no effect with `addons.coredns = false`", "remove one of the two");
        }
    }
    if dns.corefile.is_some() {
        for node in [Dns::upstreams().name, Dns::zones().name].into_iter().filter_map(|key| table.get(key)) {
            node.refuse("it has no effect beside `dns.corefile`", "say the same with `forward` in that file");
        }
    }
    let zones = table.named(Dns::zones().name, parsers::dns_name);
    for (zone, node) in &zones {
        if let Some(Cluster { domain, .. }) = cluster.filter(|cluster| is_within(zone, &cluster.domain)) {
            let help = "remove the zone, or choose a name outside that domain";
            node.refuse(format!("the cluster answers for {domain} itself"), help);
        } else if node.items().is_empty() {
            node.refuse("the zone has no server", "list one, such as [\"198.51.100.53\"]");
        }
    }
    let lists = Dns::upstreams().node(table).into_iter().chain(zones.iter().map(|(_, node)| node));
    for item in lists.flat_map(Node::items) {
        let Some((NameServer { address, .. }, network)) = item.parse(server).zip(network) else { continue };
        let family = Family::of(address);
        if network.dns_addresses().is_some_and(|own| own.of(family) == Some(address)) {
            let cause = format!("{address} is the cluster's own DNS Service, so CoreDNS would ask itself");
            item.refuse(cause, "name a server outside CoreDNS");
        } else if !network.families().has(family) {
            let help = format!("give the server's {} address", network.families().primary());
            item.refuse(format!("pods cannot reach {address}, as they have no {family}"), help);
        }
    }
    Some(dns)
}

fn is_within(name: &str, zone: &str) -> bool {
    name.strip_suffix(zone).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn servers(description: &str) -> Rule<Vec<NameServer>> {
    Rule::new(schema::texts(description), |node| {
        let mut servers = Vec::new();
        for item in node.items() {
            match item.parse(server) {
                Some(server) if servers.contains(&server) => {
                    item.refuse(format!("{server} is listed twice"), "remove one of the two");
                }
                Some(_) if servers.len() == MOST_SERVERS => {
                    node.refuse(format!("CoreDNS takes at most {MOST_SERVERS} servers"), "list fewer");
                    break;
                }
                server => servers.extend(server),
            }
        }
        Some(servers)
    })
}

fn server(text: &str) -> Checked<NameServer> {
    let (address, port) = split_port(text);
    let help = "write an IP address, with a port unless that is 53: \"198.51.100.53:5353\" or \"[2001:db8::53]:5353\"";
    let address = parsers::ip(address).map_err(|_| not_a(text, "a name server's address", help))?;
    if address.is_loopback() {
        let help = "give an address at which pods reach the server, such as its host's node address";
        return Err(Problem::new(format!("{address} is loopback, which in CoreDNS's pod is CoreDNS itself"), help));
    }
    if !parsers::is_of_one_host(address) {
        return Err(not_a(text, "the address of one server", help));
    }
    Ok(NameServer { address, port: port.map_or(Ok(PORT), parsers::port)? })
}

fn replicas(text: &str) -> Checked<u16> {
    let count = text.parse().ok().filter(|count| (1..=1000).contains(count));
    count.ok_or_else(|| not_a(text, "a count from 1 to 1000", "to run no CoreDNS, set `addons.coredns = false`"))
}
