//! Adds hosts to the text of an inventory. Existing hosts keep their settings, and adding the same hosts again changes
//! nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use toml_edit::{Array, InlineTable, Value};

use super::Files;
use super::edit::{edit, reread};
use super::host_entry::{self, Member};
use super::hosts::{MAX_HOSTS, MastersKeys, PoolKeys, too_many_hosts};
use super::keys::Keys;
use super::layout::{self, splice};
use super::lists::{self, Form, cannot_edit, group_of};
use super::model::{Host, Inventory, Role, Taint};
use super::parsers::{self, Checked, not_a};
use super::reader::{Table, closest_word};
use super::report::{Problem, clip};
use super::root::{self, RootKeys};
use super::settings::Settings;
use super::syntax::is_space;
use crate::error::{Error, Result};
use crate::family::PerFamily;

const MAX_QUOTED: usize = 160;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Group {
    Masters,
    Pool(String),
    /// A pool that is created unless it already exists.
    NewPool(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Newcomers {
    pub group: Group,
    /// Each is `[NAME=][USER@]ADDRESS[:PORT]` as the operator typed it, and may hold a range.
    pub hosts: Vec<String>,
    pub node_ips: Option<PerFamily<IpAddr>>,
    /// Each is `key=value`.
    pub labels: Vec<String>,
    /// Each is `key[=value]:Effect`.
    pub taints: Vec<String>,
}

/// Returns the files with the new hosts in the one that has their list, and their indexes in the edited inventory's `hosts`.
pub fn with_hosts(original: &Files, newcomers: &Newcomers) -> Result<(Files, BTreeSet<usize>)> {
    let old = super::typed(original)?;
    let addition = Addition::read(newcomers, &old, original)?;
    let rank = original.holder_of_hosts(addition.pool.as_deref())?;
    let file = &original.ranked(rank).name();
    let (mut wanted, mut items) = (Vec::new(), Vec::new());
    let mut known = old.hosts.clone();
    for typed in &newcomers.hosts {
        let members = host_entry::members(typed.trim_matches(is_space)).map_err(argument_error("host", typed))?;
        let mut missing = Vec::new();
        for (index, member) in members.into_iter().enumerate() {
            let host = addition.host(member);
            if !addition.is_listed(&host, &known, &old).map_err(argument_error("host", typed))? {
                missing.push(index);
                known.push(host.clone());
            }
            wanted.push(host);
        }
        items.extend(lists::runs(missing).iter().map(|run| lists::narrowed(typed, run)));
    }

    let mut saved = original.clone();
    if !items.is_empty() {
        edit(&mut saved, rank, |text| addition.append(text, &items))?;
    }
    let new = reread(&saved, &format!("with {:?}", clip(&newcomers.hosts.join(" "), MAX_QUOTED)))?.hosts;
    let place = |host: &Host| {
        let place = new.iter().position(|listed| destination(listed) == destination(host));
        place.filter(|place| addition.matches(host, &new[*place]).is_ok()).ok_or_else(|| cannot_edit().at(file))
    };
    let added = known[old.hosts.len()..].iter().map(place).collect::<Result<BTreeSet<_>>>()?;
    if !new.iter().enumerate().filter(|(place, _)| !added.contains(place)).map(|(_, host)| host).eq(&old.hosts) {
        return Err(cannot_edit().at(file));
    }
    Ok((saved, wanted.iter().map(place).collect::<Result<_>>()?))
}

/// Makes an error that quotes a command-line argument. The problem is in that argument, so there is no line of the file
/// to point to.
fn argument_error(what: &str, typed: &str) -> impl Fn(Problem) -> Error {
    move |problem| {
        let place = format!("{what} {:?}", clip(typed, MAX_QUOTED));
        Error::input(clip(&problem.cause, 2 * MAX_QUOTED)).at(place).help(problem.help)
    }
}

fn destination(host: &Host) -> (&str, u16) {
    (&host.address, host.ssh.port.unwrap_or(22))
}

/// The validated pool and settings that all the new hosts are to get.
struct Addition {
    pool: Option<String>,
    /// Whether the pool is new. If so, the labels and taints are written on the pool, so later hosts get them too.
    makes_pool: bool,
    /// The SSH port that a host inherits when its address names none.
    port: Option<u16>,
    node_ips: Option<PerFamily<IpAddr>>,
    labels: BTreeMap<String, String>,
    taints: Vec<Taint>,
}

impl Addition {
    fn read(newcomers: &Newcomers, inventory: &Inventory, files: &Files) -> Result<Self> {
        let pool = match &newcomers.group {
            Group::Masters => None,
            Group::Pool(typed) => Some(existing_pool(typed, inventory).map_err(argument_error("pool", typed))?),
            Group::NewPool(typed) => Some(new_pool(typed, inventory).map_err(argument_error("pool", typed))?),
        };
        let count =
            |typed: &String| host_entry::members(typed.trim_matches(is_space)).map_or(1, |members| members.len());
        match (newcomers.hosts.iter().map(count).sum::<usize>(), newcomers.node_ips) {
            (0, _) => return Err(Error::input("no host was given").help("name one as [NAME=]ADDRESS")),
            (count @ 2.., Some(ip)) => {
                let cause = format!("`--node-ip {ip}` is for one host, but {count} were given");
                return Err(Error::input(cause).help("add them one at a time"));
            }
            _ => {}
        }
        let twice = || Problem::new("it is also given with another value", "remove one of the two");
        let mut labels = BTreeMap::new();
        for typed in &newcomers.labels {
            let (key, value) = label(typed).map_err(argument_error("label", typed))?;
            if labels.insert(key, value.clone()).is_some_and(|other| other != value) {
                return Err(argument_error("label", typed)(twice()));
            }
        }
        let mut own = Settings::default();
        for typed in &newcomers.taints {
            let taint = parsers::taint(typed).map_err(argument_error("taint", typed))?;
            if own.taint(taint.clone()).is_some_and(|other| other != taint) {
                return Err(argument_error("taint", typed)(twice()));
            }
        }
        let port = files.read(|document| Some(inherited_port(&root::open(document), pool.as_deref(), inventory)))?;
        let makes_pool = pool.as_ref().is_some_and(|pool| !inventory.pools.contains_key(pool));
        Ok(Self {
            pool,
            makes_pool,
            port,
            node_ips: newcomers.node_ips,
            labels,
            taints: own.taints.into_values().collect(),
        })
    }

    /// Builds the host that `member` asks for, to compare it with listed hosts. Fields that the request does not set
    /// are never compared.
    fn host(&self, member: Member) -> Host {
        let mut host = Host {
            name: member.name,
            address: member.target.host,
            node_ips: self.node_ips,
            role: if self.pool.is_some() { Role::Worker } else { Role::Master },
            pool: self.pool.clone(),
            labels: self.labels.clone(),
            taints: self.taints.clone(),
            ..Host::default()
        };
        host.ssh.port = member.target.port.or(self.port);
        host
    }

    /// Whether `host` is among `known`. It is an error if it clashes with one of them.
    fn is_listed(&self, host: &Host, known: &[Host], inventory: &Inventory) -> Checked<bool> {
        if let Some(listed) = known.iter().find(|listed| destination(listed) == destination(host)) {
            return self.matches(host, listed).map(|()| true);
        }
        let owner = |other: &Host| format!("{} (port {})", other.address, destination(other).1);
        if let Some(name) = &host.name {
            let (text, help) = (name.to_string(), "give each host its own name");
            if let Some(other) = known.iter().find(|other| other.name == host.name) {
                return Err(Problem::new(format!("the name {name} is already used by {}", owner(other)), help));
            }
            if inventory.pools.contains_key(&text) || self.pool.as_ref() == Some(&text) {
                return Err(Problem::new(format!("`--limit {name}` would also mean the pool"), help));
            }
        }
        if let Some(ip) = host.node_ips
            && let Some(other) = known.iter().find(|other| other.node_ips.is_some_and(|other| other.shares_any(ip)))
        {
            let cause = format!("the node_ip {ip} is already used by {}", owner(other));
            return Err(Problem::new(cause, "give each host its own"));
        }
        if known.len() >= MAX_HOSTS { Err(too_many_hosts()) } else { Ok(false) }
    }

    /// Checks that `listed`, which is already in the file, has everything that was requested for `host`.
    fn matches(&self, host: &Host, listed: &Host) -> Checked<()> {
        let difference = if group_of(listed) != self.pool.as_deref() {
            format!("in [{}]", lists::path(group_of(listed)))
        } else if let Some((_, name)) = host.name.as_ref().zip(listed.name.as_ref()).filter(|(a, b)| a != b) {
            format!("as {name}")
        } else if let Some(ip) = self.node_ips.filter(|ip| listed.node_ips != Some(*ip)) {
            format!("without the node_ip {ip}")
        } else if let Some((key, value)) =
            self.labels.iter().find(|(key, value)| listed.labels.get(*key) != Some(value))
        {
            format!("without the label {key}={value}")
        } else if let Some(taint) = self.taints.iter().find(|taint| !listed.taints.contains(taint)) {
            format!("without the taint {}", taint_text(taint))
        } else {
            return Ok(());
        };
        let help = "to change a listed host, edit the inventory and run `kpush up`, or remove the host first";
        Err(Problem::new(format!("{} is already listed {difference}", listed.address), help))
    }

    /// Appends `items`, each `[NAME=]ADDRESS`, to the group's list, in the style of its last entry.
    fn append(&self, text: &str, items: &[String]) -> Result<String> {
        let pool = self.pool.as_deref();
        let mut text = lists::with_list(text, pool)?;
        if let Some(pool) = pool.filter(|_| self.makes_pool) {
            text = lists::with_settings(&text, pool, self.settings())?;
        }
        let list = lists::find(&text, pool)?;
        let last = list.entries.last();
        if let Some(last) = last.filter(|last| last.form == Form::Section) {
            let indent = layout::indent(&text, last.span.end - 1);
            let header = layout::indent(&text, layout::next_line(&text, last.span.start) - 1);
            let section = |item: &String| {
                let table = self.table(item);
                let lines = table.iter().map(|(key, value)| format!("{indent}{key} = {value}\n"));
                format!("\n{header}[[{}.hosts]]\n{}", list.path, lines.collect::<String>())
            };
            let at = layout::table_end(&text, last.span.end - 1);
            return Ok(splice(&text, at..at, &items.iter().map(section).collect::<String>()));
        }
        let follows_table = last.is_some_and(|last| last.form == Form::Inline);
        let has_settings = self.node_ips.is_some() || (!self.makes_pool && !self.settings().is_empty());
        let write = |item: &String| {
            let is_table = has_settings || (follows_table && item.contains('='));
            if is_table { self.table(item).to_string() } else { lists::quoted(item) }
        };
        let items: Vec<_> = items.iter().map(write).collect();
        Ok(layout::append(&text, &list.span, last.map(|last| &last.span), &items))
    }

    fn table(&self, item: &str) -> InlineTable {
        let (name, address) = item.split_once('=').map_or((None, item), |(a, b)| (Some(a), b));
        let values = [
            ("name", name.map(Value::from)),
            ("address", Some(address.into())),
            ("node_ip", self.node_ips.map(node_ip_value)),
        ];
        let mut table = InlineTable::from_iter(values.into_iter().filter_map(|(key, value)| Some((key, value?))));
        table.extend(self.settings().into_iter().filter(|_| !self.makes_pool));
        table
    }

    fn settings(&self) -> Vec<(&'static str, Value)> {
        let labels: InlineTable = self.labels.iter().collect();
        let taints: Array = self.taints.iter().map(taint_text).collect();
        let values = [
            ("labels", (!labels.is_empty()).then(|| labels.into())),
            ("taints", (!taints.is_empty()).then(|| taints.into())),
        ];
        values.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }
}

fn node_ip_value(addresses: PerFamily<IpAddr>) -> Value {
    let list: Array = addresses.iter().map(|address| address.to_string()).collect();
    if list.len() == 1 { addresses.to_string().into() } else { list.into() }
}

fn taint_text(Taint { key, value, effect }: &Taint) -> String {
    if value.is_empty() { format!("{key}:{effect}") } else { format!("{key}={value}:{effect}") }
}

fn label(text: &str) -> Checked<(String, String)> {
    let help = "write KEY=VALUE, such as \"disk=ssd\"";
    let (key, value) = text.split_once('=').ok_or_else(|| not_a(text, "a label", help))?;
    Ok((parsers::label_key(key.trim())?, parsers::label_value(value.trim())?))
}

fn existing_pool(typed: &str, inventory: &Inventory) -> Checked<String> {
    let name = parsers::name(typed.trim())?;
    if inventory.pools.contains_key(&name) {
        return Ok(name);
    }
    let names: Vec<&str> = inventory.pools.keys().map(String::as_str).collect();
    let help = match closest_word(&name, &names) {
        Some(meant) => format!("did you mean `{meant}`? To start a new pool, use `--new-pool`"),
        None if names.is_empty() => "to start one, use `--new-pool`".to_owned(),
        None => format!("choose from {}, or start a new pool with `--new-pool`", names.join(", ")),
    };
    Err(Problem::new("there is no such pool", help))
}

fn new_pool(typed: &str, inventory: &Inventory) -> Checked<String> {
    let name = parsers::name(typed.trim())?;
    if inventory.hosts.iter().filter_map(|host| host.name.as_ref()).any(|host| host.to_string() == name) {
        return Err(Problem::new(format!("`--limit {name}` would also mean the host"), "give the pool another name"));
    }
    Ok(name)
}

/// The SSH port that a host of this group inherits. It is read from the text, because an empty pool has no host in the
/// `Inventory` to take it from.
fn inherited_port(root: &Table, pool: Option<&str>, inventory: &Inventory) -> Option<u16> {
    let port = |table: &Table| Settings::ssh().read(table)?.values.port;
    let name = pool.or_else(|| inventory.hosts.iter().find(|host| host.role == Role::Master)?.pool.as_deref());
    let table =
        root.named(RootKeys::pools().name, parsers::name).into_iter().find(|(other, _)| Some(other.as_str()) == name);
    let of_masters = port(&MastersKeys::under(root, RootKeys::masters())).filter(|_| pool.is_none());
    table.and_then(|(_, node)| port(&PoolKeys::open(&node))).or(of_masters).or(port(root))
}
