//! Turns `[masters]` and `[pools]` into one list of hosts, each with all that it inherits.
//!
//! No two hosts share a name, an SSH destination or a node address. Ranges and inheritance both
//! multiply the file, so each has a limit that is checked as the list grows.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde_json::Value;

use super::host_entry::{self, HostEntry, Member};
use super::keys::{Keys, Section, keys};
use super::model::{Host, Pool, Role, Taint};
use super::parsers::{self, Checked};
use super::reader::{Node, Table};
use super::report::Problem;
use super::root::RootKeys;
use super::rules::{boolean, include, parsed_later};
use super::settings::{RuntimeSettings, Settings};
use super::{Cluster, HostSource, MASTERS, MachineGroup, Machines, held, machines, schema, source};
use crate::names::HostName;

pub(super) const MAX_HOSTS: usize = 5000;
/// The limit on the size of all hosts with their inherited settings, measured as JSON.
const MAX_RESOLVED_BYTES: usize = 64 << 20;
/// The limit on the number of values in all hosts' `vars` and `config`. The size limit is not enough, since a value
/// takes many times more memory than its JSON.
const MAX_RESOLVED_VALUES: usize = 2_000_000;

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const HOSTS_EXAMPLE: &str = "[\"198.51.100.11\"]";

keys! {
    /// The keys that `[masters]` and pools have in common.
    struct GroupKeys {
        hosts: () =
            parsed_later(schema::list("One [FIRST:LAST] in an address lists a range", host_entry::entry_schema())),
        source: HostSource = source::rule(),
        machines: Machines = machines::rule(),
        runtime: () = include(RuntimeSettings::declarations()),
    }
}

keys! {
    pub(super) struct MastersKeys {
        group: () = include(GroupKeys::declarations()),
        schedulable: bool = boolean("Whether masters run ordinary pods too"),
        pool: () = parsed_later(schema::text("A pool that the masters also belong to")),
        settings: () = include(Settings::declarations()),
    }
}

keys! {
    pub(super) struct PoolKeys {
        group: () = include(GroupKeys::declarations()),
        max_unavailable: () = parsed_later(
            schema::typed(["integer", "string"], "How many hosts may be out at once: a count, or \"25%\"")
        ),
        kubernetes: () = parsed_later(schema::text("A release that the pool stays on, such as \"1.33.4\"")),
        settings: () = include(Settings::declarations()),
    }
}

pub(super) fn masters_schema() -> Value {
    schema::table::<MastersKeys>("The control plane's hosts")
}

pub(super) fn pools_schema() -> Value {
    schema::named("Pools of workers, by name", schema::table::<PoolKeys>("A pool of workers"))
}

/// A host with its entry in the file, so that later checks can report a line.
pub(super) struct ListedHost<'a> {
    pub host: Host,
    pub node: Node<'a>,
}

/// All that `[masters]` and `[pools]` say.
pub(super) struct Groups<'a> {
    pub hosts: Vec<ListedHost<'a>>,
    pub pools: BTreeMap<String, Pool>,
    pub sources: BTreeMap<String, HostSource>,
    pub machines: BTreeMap<String, MachineGroup>,
}

/// A group's hosts: those that are typed, and those of its source and its provider, if they have been asked.
struct Lists<'a> {
    typed: Option<Node<'a>>,
    sourced: Vec<(String, Node<'a>)>,
}

impl<'a> Lists<'a> {
    /// Reads a group's table, and adds its source to `sources`. Unless it `may_be_empty`, it needs one of the three keys.
    fn read(
        table: &Table<'a>,
        (pool, may_be_empty): (Option<&str>, bool),
        sourced: &BTreeMap<String, Node<'a>>,
        sources: &mut BTreeMap<String, HostSource>,
    ) -> Self {
        let (key, hosts) = (source::key(pool), GroupKeys::hosts().name);
        sources.extend(GroupKeys::source().read(table).map(|source| (key.clone(), source)));
        let is_optional =
            may_be_empty || GroupKeys::source().node(table).or(GroupKeys::machines().node(table)).is_some();
        let typed = if is_optional { table.get(hosts) } else { table.require(hosts, HOSTS_EXAMPLE) };
        let keys = [key, machines::key(pool.unwrap_or(MASTERS))].into_iter();
        let sourced = keys.filter_map(|key| sourced.get(&key).map(|list| (key, list.clone()))).collect();
        Self { typed: typed.map(Node::alone), sourced }
    }

    /// Each entry, with the key of its source.
    fn entries(&self) -> Vec<(Node<'a>, Option<&String>)> {
        let typed = self.typed.iter().flat_map(Node::items).map(|node| (node, None));
        let sourced =
            self.sourced.iter().flat_map(|(key, list)| list.items().into_iter().map(move |it| (it, Some(key))));
        typed.chain(sourced).collect()
    }
}

/// Reads a group's `machines` into `all`.
fn add_machines(
    all: &mut BTreeMap<String, MachineGroup>,
    (group, table): (&str, &Table),
    cluster: Option<&Cluster>,
    inherited: impl FnOnce() -> Settings,
) {
    let Some((node, machines)) = GroupKeys::machines().node(table).zip(GroupKeys::machines().read(table)) else {
        return;
    };
    if let Some(cluster) = cluster {
        machines::check_names(node, cluster, group, all.keys());
    }
    all.insert(group.to_owned(), MachineGroup { machines, ssh: inherited().ssh.values });
}

/// What the hosts of one list have in common.
struct Group {
    role: Role,
    pool: Option<String>,
    settings: Settings,
    runtime: RuntimeSettings,
}

pub(super) fn too_many_hosts() -> Problem {
    Problem::new(
        format!("more than the limit of {MAX_HOSTS} hosts"),
        "check the ranges, or split the hosts between clusters",
    )
}

pub(super) fn read<'a>(
    root: &Table<'a>,
    sourced: &BTreeMap<String, Node<'a>>,
    identity: Option<&Cluster>,
) -> Groups<'a> {
    let release = identity.map(|cluster| &cluster.kubernetes);
    let cluster = Settings::read(root).unwrap_or_default();
    let masters = MastersKeys::under(root, RootKeys::masters());
    let mut written = Vec::new();
    for (name, node) in root.named(RootKeys::pools().name, parsers::name) {
        let table = PoolKeys::open(&node);
        let (settings, runtime) = (Settings::read_for_nodes(&table), RuntimeSettings::read(&table).unwrap_or_default());
        written.push((name, node, table, settings, runtime));
    }

    let names: Vec<&str> = written.iter().map(|(name, ..)| name.as_str()).collect();
    let pool_node = MastersKeys::pool().node(&masters);
    let masters_pool = pool_node.and_then(|node| node.parse(|text| pool_among(text, &names)));
    let mut settings = cluster.overridden_by(&master_settings(&masters));
    let mut runtime = RuntimeSettings::read(&masters).unwrap_or_default();
    if let Some((_, _, table, pool, pool_runtime)) =
        written.iter().find(|(name, ..)| Some(name) == masters_pool.as_ref())
    {
        settings = settings.overridden_by(pool);
        runtime = runtime.overridden_by(pool_runtime);
        runtime.check(table);
    }
    runtime.check(&masters);
    let (mut host_list, mut sources) = (HostList::default(), BTreeMap::new());
    let lists = Lists::read(&masters, (None, false), sourced, &mut sources);
    let mut machines = BTreeMap::new();
    add_machines(&mut machines, (MASTERS, &masters), identity, || settings.clone());
    // Whether there is a master cannot be told before the source has been read, and machines may be yet to be made.
    let last = match sources.first_key_value() {
        Some((key, _)) => sourced.get(key),
        None => lists.typed.as_ref().or(GroupKeys::machines().node(&masters)),
    };
    let has_machines = GroupKeys::machines().node(&masters).is_some()
        && machines.get(MASTERS).is_none_or(|group| group.machines.count > 0);
    if let Some(list) = last.filter(|_| lists.entries().is_empty() && !has_machines) {
        let help = if machines.is_empty() {
            format!("list one: {HOSTS_EXAMPLE}")
        } else {
            "use a count of 1, 3 or 5".to_owned()
        };
        list.refuse("a cluster needs at least one master", help);
    }
    host_list.add_all(&lists, || Group { role: Role::Master, pool: masters_pool.clone(), settings, runtime });

    let mut pools = BTreeMap::new();
    for (name, _, table, settings, runtime) in &written {
        let before = host_list.hosts.len();
        // The masters' pool needs no hosts of its own. If `masters.pool` is misspelled, any pool may be that one.
        let holds_masters = pool_node.is_some() && masters_pool.as_ref().is_none_or(|pool| pool == name);
        let lists = Lists::read(table, (Some(name), holds_masters), sourced, &mut sources);
        add_machines(&mut machines, (name, table), identity, || cluster.overridden_by(settings));
        if !lists.entries().is_empty() {
            runtime.check(table);
            host_list.add_all(&lists, || Group {
                role: Role::Worker,
                pool: Some(name.clone()),
                settings: cluster.overridden_by(settings),
                runtime: runtime.clone(),
            });
        }
        let own = host_list.hosts.len() - before;
        let budget =
            PoolKeys::max_unavailable().node(table).and_then(|node| node.parse(|text| parsers::budget(text, own)));
        let kubernetes =
            PoolKeys::kubernetes().node(table).and_then(|node| node.parse(|it| held::version(it, release)));
        pools.insert(name.clone(), Pool { max_unavailable: budget.unwrap_or(1), kubernetes });
    }

    for (name, node, ..) in &written {
        let taken = match host_list.places.get(&Identity::Name(name.clone())) {
            Some(place) => format!("the host {place}"),
            None if name == MASTERS => "the masters".to_owned(),
            None => continue,
        };
        let cause = format!("`--limit {name}` would also mean {taken}");
        node.refuse(cause, "give the pool another name");
    }
    Groups { hosts: host_list.hosts, pools, sources, machines }
}

fn pool_among(text: &str, names: &[&str]) -> Checked<String> {
    let name = parsers::name(text)?;
    if names.contains(&name.as_str()) {
        return Ok(name);
    }
    let help = match super::reader::closest_word(&name, names) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("add [pools.{name}], or remove this key"),
    };
    Err(Problem::new(format!("there is no pool `{name}`"), help))
}

fn master_settings(masters: &Table) -> Settings {
    let mut settings = Settings::read(masters).unwrap_or_default();
    settings.labels.entry(CONTROL_PLANE.to_owned()).or_default();
    if MastersKeys::schedulable().read(masters) != Some(true) {
        settings.taint(Taint { key: CONTROL_PLANE.to_owned(), value: String::new(), effect: "NoSchedule".to_owned() });
    }
    settings
}

/// A name or an address that no two hosts may share.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Identity {
    Name(String),
    Destination(String, u16),
    NodeIp(IpAddr),
}

#[derive(Default)]
struct HostList<'a> {
    hosts: Vec<ListedHost<'a>>,
    /// Where each identity was first used.
    places: BTreeMap<Identity, String>,
    /// The number of hosts so far. It includes invalid ones, since expanding their ranges costs just as much.
    count: usize,
    bytes: usize,
    values: usize,
}

impl<'a> HostList<'a> {
    fn is_over_limit(&self) -> bool {
        self.count > MAX_HOSTS || self.bytes > MAX_RESOLVED_BYTES || self.values > MAX_RESOLVED_VALUES
    }

    /// Adds the hosts of one group. The group is built lazily, since building it copies the cluster's settings.
    fn add_all(&mut self, lists: &Lists<'a>, group: impl FnOnce() -> Group) {
        let group = std::cell::LazyCell::new(group);
        for (node, source) in lists.entries() {
            if self.is_over_limit() {
                return;
            }
            let Some(entry) = HostEntry::read(&node) else {
                continue;
            };
            self.count += entry.address.count();
            if self.count > MAX_HOSTS {
                node.check::<()>(Err(too_many_hosts()));
            } else if let Some(members) = node.check(entry.members()) {
                self.add((&node, source), &group, &entry.settings, members);
            }
        }
    }

    fn add(
        &mut self,
        (node, source): (&Node<'a>, Option<&String>),
        group: &Group,
        own: &Settings,
        members: Vec<Member>,
    ) {
        if source.is_some() {
            own.hooks.refuse_from_source(node);
        }
        let mut clashed = false;
        for Member { name, target, node_ips } in members {
            let mut settings = group.settings.overridden_by(own);
            let mut ssh = settings.ssh.values;
            ssh.user = target.user.or(ssh.user);
            ssh.port = target.port.or(ssh.port);
            let RuntimeSettings { runtime, runtime_handlers, criproxy_backends } = group.runtime.clone();
            // A RuntimeClass finds the nodes that have its handler by this label.
            let handlers = runtime_handlers.keys();
            settings.labels.extend(handlers.map(|name| (format!("runtime.kpush/{name}"), "true".to_owned())));
            let host = Host {
                name,
                address: target.host,
                node_ips,
                role: group.role,
                pool: group.pool.clone(),
                ssh,
                runtime: runtime.unwrap_or_default(),
                labels: settings.labels,
                taints: settings.taints.into_values().collect(),
                runtime_handlers,
                criproxy_backends,
                components: settings.components,
                vars: settings.vars,
                preflight: settings.preflight,
                hooks: settings.hooks,
                source: source.cloned(),
                machine: None,
            };
            // Only the first clash is reported, since two ranges that overlap are a single mistake.
            let claim = self.claim(&host, &node.place());
            clashed = clashed || node.check(claim).is_none();
            self.bytes += serde_json::to_vec(&host).map_or(0, |json| json.len());
            let configs = host.components.values().flat_map(|component| component.config.values());
            self.values += host.vars.values().chain(configs).map(count_values).sum::<usize>();
            self.hosts.push(ListedHost { host, node: node.clone() });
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

    /// Records the host's name and addresses as taken, and fails if another host has one of them.
    fn claim(&mut self, host: &Host, place: &str) -> Checked<()> {
        let name = host.name.as_ref().map(HostName::to_string);
        if name.as_deref() == Some("masters") {
            let cause = "`--limit masters` would also mean this host";
            return Err(Problem::new(cause, "give the host another name"));
        }
        let destination = Identity::Destination(host.address.clone(), host.ssh.port.unwrap_or(22));
        let identities = [Some(destination), name.map(Identity::Name)].into_iter().flatten();
        for identity in identities.chain(host.node_ips.iter().flat_map(|ips| ips.iter()).map(Identity::NodeIp)) {
            let Some(first) = self.places.get(&identity) else {
                self.places.insert(identity, place.to_owned());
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
            return Err(Problem::new(format!("{what} is already used {first}"), help));
        }
        Ok(())
    }
}

fn count_values(value: &Value) -> usize {
    let entries = value.as_object().into_iter().flat_map(|table| table.values());
    1 + value.as_array().into_iter().flatten().chain(entries).map(count_values).sum::<usize>()
}
