//! Turns `[masters]` and `[pools]` into one list of hosts, each with all that it inherits.
//!
//! No two hosts share a name, an SSH destination or a node address. Ranges and inheritance both
//! multiply the file, so each has a limit that is checked as the list grows.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde_json::Value;

use super::address::{self, Pattern, Target};
use super::forms::{self, Checked};
use super::model::{Host, Pool, Role, Runtime, Taint};
use super::reader::{Node, Table};
use super::report::Problem;
use super::settings::{Reach, Settings};
use crate::names::HostName;

pub(super) const MAX_HOSTS: usize = 5000;
/// Of all hosts with their settings, as JSON.
const MAX_RESOLVED_BYTES: usize = 64 << 20;
/// In all hosts' `vars` and `config`. In memory a value takes many times what it does as JSON.
const MAX_RESOLVED_VALUES: usize = 2_000_000;

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const LAYER_KEYS: &[&str] = &["ssh", "labels", "taints", "components", "vars", "preflight"];
const GROUP_KEYS: &[&str] = &["hosts", "runtime", "runtime_handlers", "criproxy_backends"];
const HOSTS_EXAMPLE: &str = "[\"198.51.100.11\"]";

/// A host, with the item that lists it.
pub(super) struct Listed<'a> {
    pub host: Host,
    pub node: Node<'a>,
}

/// What the hosts of one list have in common.
struct Group {
    role: Role,
    pool: Option<String>,
    settings: Settings,
}

pub(super) fn too_many_hosts() -> Problem {
    Problem::new(
        format!("more than the limit of {MAX_HOSTS} hosts"),
        "check the ranges, or split the hosts between clusters",
    )
}

pub(super) fn read<'a>(root: &Table<'a>) -> (Vec<Listed<'a>>, BTreeMap<String, Pool>) {
    let cluster = Settings::read(root, Reach::ControlPlane);
    let masters = root.section("masters", &[GROUP_KEYS, &["schedulable", "pool"], LAYER_KEYS].concat());
    let pool_keys = [GROUP_KEYS, &["max_unavailable"], LAYER_KEYS].concat();
    let mut written = Vec::new();
    for (name, node) in root.named("pools", forms::name) {
        let table = node.table(&pool_keys);
        let settings = Settings::read(&table, Reach::Node);
        written.push((name, node, table, settings));
    }

    let names: Vec<&str> = written.iter().map(|(name, ..)| name.as_str()).collect();
    let masters_pool = masters.parse("pool", |text| pool_among(text, &names));
    let mut settings = cluster.under(&master_settings(&masters));
    if let Some((.., table, pool)) = written.iter().find(|(name, ..)| Some(name) == masters_pool.as_ref()) {
        settings = settings.under(pool);
        check_runtime(table, settings.runtime);
    }
    check_runtime(&masters, settings.runtime);
    let mut roster = Roster::default();
    if let Some(list) = masters.require("hosts", HOSTS_EXAMPLE) {
        if list.items().is_empty() {
            list.refuse("a cluster needs at least one master", format!("list one: {HOSTS_EXAMPLE}"));
        }
        let (role, pool) = (Role::Master, masters_pool.clone());
        roster.add_all(list, || Group { role, pool, settings });
    }

    let mut pools = BTreeMap::new();
    for (name, _, table, settings) in &written {
        let before = roster.hosts.len();
        // If the masters' pool is misspelled, this one may be empty for a good reason.
        let holds_masters = masters.get("pool").is_some() && masters_pool.as_ref().is_none_or(|pool| pool == name);
        let list = if holds_masters { table.get("hosts") } else { table.require("hosts", HOSTS_EXAMPLE) };
        if let Some(list) = list.filter(|list| !list.items().is_empty()) {
            check_runtime(table, settings.runtime);
            roster.add_all(list, || Group {
                role: Role::Worker,
                pool: Some(name.clone()),
                settings: cluster.under(settings),
            });
        }
        let own = roster.hosts.len() - before;
        let budget = table.parse("max_unavailable", |text| forms::budget(text, own));
        pools.insert(name.clone(), Pool { max_unavailable: budget.unwrap_or(1) });
    }

    for (name, node, ..) in &written {
        let taken = match roster.lines.get(&Identity::Name(name.clone())) {
            Some(line) => format!("the host on line {line}"),
            None if name == "masters" => "the masters".to_owned(),
            None => continue,
        };
        let cause = format!("`--limit {name}` would also mean {taken}");
        node.refuse(cause, "give the pool another name");
    }
    (roster.hosts, pools)
}

fn pool_among(text: &str, names: &[&str]) -> Checked<String> {
    let name = forms::name(text)?;
    if names.contains(&name.as_str()) {
        return Ok(name);
    }
    let help = match super::reader::slip(&name, names) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("add [pools.{name}], or remove this key"),
    };
    Err(Problem::new(format!("there is no pool `{name}`"), help))
}

fn master_settings(masters: &Table) -> Settings {
    let mut settings = Settings::read(masters, Reach::ControlPlane);
    settings.labels.entry(CONTROL_PLANE.to_owned()).or_default();
    if masters.parse("schedulable", forms::boolean) != Some(true) {
        settings.taint(Taint { key: CONTROL_PLANE.to_owned(), value: String::new(), effect: "NoSchedule".to_owned() });
    }
    settings
}

/// Refuses settings in `table` that the runtime of its hosts would ignore.
fn check_runtime(table: &Table, runtime: Option<Runtime>) {
    for (key, needed, name) in
        [("runtime_handlers", Runtime::Containerd, "containerd"), ("criproxy_backends", Runtime::Criproxy, "criproxy")]
    {
        if let Some(node) = table.get(key).filter(|_| runtime.unwrap_or_default() != needed) {
            let help = format!("set runtime = \"{name}\" for these hosts, or remove it");
            node.refuse(format!("only {name} takes this"), help);
        }
    }
}

/// What only one host may have.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Identity {
    Name(String),
    Destination(String, u16),
    NodeIp(Ipv4Addr),
}

#[derive(Default)]
struct Roster<'a> {
    hosts: Vec<Listed<'a>>,
    lines: BTreeMap<Identity, usize>,
    /// Counts faulty hosts too, since they cost as much to spell out.
    count: usize,
    bytes: usize,
    values: usize,
}

impl<'a> Roster<'a> {
    fn is_over_limit(&self) -> bool {
        self.count > MAX_HOSTS || self.bytes > MAX_RESOLVED_BYTES || self.values > MAX_RESOLVED_VALUES
    }

    /// The group is made only if it is needed, since that copies the cluster's settings.
    fn add_all(&mut self, list: &Node<'a>, group: impl FnOnce() -> Group) {
        let group = std::cell::LazyCell::new(group);
        for node in list.items() {
            if self.is_over_limit() {
                return;
            }
            let Some(item) = Item::read(&node) else {
                continue;
            };
            self.count += item.address.count();
            if self.count > MAX_HOSTS {
                node.check::<()>(Err(too_many_hosts()));
            } else if let Some(members) = node.check(item.members()) {
                self.add(&node, &group, &item.settings, members);
            }
        }
    }

    fn add(&mut self, node: &Node<'a>, group: &Group, own: &Settings, members: Vec<Member>) {
        let mut clashed = false;
        for Member { name, target, node_ip } in members {
            let mut settings = group.settings.under(own);
            settings.user = target.user.or(settings.user);
            settings.port = target.port.or(settings.port);
            // A RuntimeClass finds the nodes that have its handler by this label.
            let handlers = settings.runtime_handlers.keys();
            settings.labels.extend(handlers.map(|name| (format!("runtime.kpush/{name}"), "true".to_owned())));
            let host = Host {
                name,
                address: target.host,
                node_ip,
                role: group.role,
                pool: group.pool.clone(),
                ssh: settings.ssh(),
                runtime: settings.runtime.unwrap_or_default(),
                labels: settings.labels,
                taints: settings.taints.into_values().collect(),
                runtime_handlers: settings.runtime_handlers,
                criproxy_backends: settings.criproxy_backends,
                components: settings.components,
                vars: settings.vars,
                preflight: settings.preflight,
            };
            // Two ranges that overlap are one mistake, not one for each host.
            let claim = self.claim(&host, node.line());
            clashed = clashed || node.check(claim).is_none();
            self.bytes += serde_json::to_vec(&host).map_or(0, |json| json.len());
            let configs = host.components.values().flat_map(|component| component.config.values());
            self.values += host.vars.values().chain(configs).map(count_values).sum::<usize>();
            self.hosts.push(Listed { host, node: node.clone() });
            if self.bytes > MAX_RESOLVED_BYTES || self.values > MAX_RESOLVED_VALUES {
                let limit = match self.bytes > MAX_RESOLVED_BYTES {
                    true => format!("{} MB", MAX_RESOLVED_BYTES >> 20),
                    false => format!("{MAX_RESOLVED_VALUES} values"),
                };
                return node.refuse(
                    format!("the hosts' settings add up to more than the limit of {limit}"),
                    "every host gets a copy of the `vars` it inherits: move bulky ones into templates",
                );
            }
        }
    }

    fn claim(&mut self, host: &Host, line: usize) -> Checked<()> {
        let name = host.name.as_ref().map(HostName::to_string);
        if name.as_deref() == Some("masters") {
            let cause = "`--limit masters` would also mean this host";
            return Err(Problem::new(cause, "give the host another name"));
        }
        let destination = Identity::Destination(host.address.clone(), host.ssh.port.unwrap_or(22));
        let identities = [Some(destination), name.map(Identity::Name), host.node_ip.map(Identity::NodeIp)];
        for identity in identities.into_iter().flatten() {
            let Some(first) = self.lines.get(&identity) else {
                self.lines.insert(identity, line);
                continue;
            };
            let (what, help) = match identity {
                Identity::Name(name) => (format!("the name {name}"), "give each host its own name"),
                Identity::NodeIp(ip) => (format!("the node_ip {ip}"), "give each host its own"),
                Identity::Destination(address, port) => (
                    format!("the address {address} (port {port})"),
                    "list each host once; for masters that also run pods, set `schedulable` or \
                     `pool` in [masters]",
                ),
            };
            return Err(Problem::new(format!("{what} is already used on line {first}"), help));
        }
        Ok(())
    }
}

fn count_values(value: &Value) -> usize {
    let entries = value.as_object().into_iter().flat_map(|table| table.values());
    1 + value.as_array().into_iter().flatten().chain(entries).map(count_values).sum::<usize>()
}

/// One item of a `hosts` list, which a range makes many hosts.
struct Item {
    address: Pattern,
    name: Option<Pattern>,
    node_ip: Option<Pattern>,
    settings: Settings,
}

pub(super) struct Member {
    pub name: Option<HostName>,
    pub target: Target,
    pub node_ip: Option<Ipv4Addr>,
}

/// The hosts that `[NAME=]ADDRESS` stands for.
pub(super) fn members(text: &str) -> Checked<Vec<Member>> {
    Item::from_text(text)?.members()
}

impl Item {
    fn read(node: &Node) -> Option<Self> {
        if !node.value().is_table() {
            return node.parse(Self::from_text);
        }
        let table = node.table(&[&["name", "address", "node_ip"], LAYER_KEYS].concat());
        let settings = Settings::read(&table, Reach::Node);
        let name = table.parse("name", Pattern::parse);
        let node_ip = table.parse("node_ip", Pattern::parse);
        let address = table.require("address", "\"198.51.100.11\"")?.parse(Pattern::parse)?;
        Some(Self { address, name, node_ip, settings })
    }

    fn from_text(text: &str) -> Checked<Self> {
        let (name, address) = text.split_once('=').map_or((None, text), |(a, b)| (Some(a), b));
        Ok(Self {
            address: Pattern::parse(address)?,
            name: name.map(Pattern::parse).transpose()?,
            node_ip: None,
            settings: Settings::default(),
        })
    }

    fn members(&self) -> Checked<Vec<Member>> {
        let mut names = self.beside_address("name", &self.name, forms::host_name)?.into_iter();
        let mut node_ips = self.beside_address("node_ip", &self.node_ip, forms::ipv4)?.into_iter();
        let members = self.address.expand(address::target)?.into_iter().map(|target| {
            agree("user", &target.user, &self.settings.user)?;
            agree("port", &target.port, &self.settings.port)?;
            Ok(Member { name: names.next(), target, node_ip: node_ips.next() })
        });
        members.collect()
    }

    /// One value for each address, or none at all.
    fn beside_address<T>(&self, key: &str, pattern: &Option<Pattern>, form: fn(&str) -> Checked<T>) -> Checked<Vec<T>> {
        let Some(pattern) = pattern else {
            return Ok(Vec::new());
        };
        let (addresses, values) = (self.address.count(), pattern.count());
        if addresses != values {
            return Err(Problem::new(
                format!("`address` stands for {addresses} and `{key}` for {values}"),
                "give both a range of the same length, or list the hosts one by one",
            ));
        }
        pattern.expand(form)
    }
}

fn agree<T: PartialEq>(key: &str, in_address: &Option<T>, in_ssh: &Option<T>) -> Checked<()> {
    match (in_address, in_ssh) {
        (Some(one), Some(other)) if one != other => {
            Err(Problem::new(format!("the address and ssh.{key} name different {key}s"), "remove one of the two"))
        }
        _ => Ok(()),
    }
}
