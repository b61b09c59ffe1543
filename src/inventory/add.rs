//! Lists new hosts in an inventory. Every old host reads as it did before, and adding the same
//! hosts again changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use toml::de::{DeTable, DeValue};
use toml_edit::{Array, InlineTable, Value};

use super::edit::{clean, reread, save};
use super::forms::{self, Checked, not_a};
use super::host_entry::{self, Member};
use super::hosts::{MAX_HOSTS, MastersKeys, PoolKeys, too_many_hosts};
use super::keys::Keys;
use super::layout::{self, splice};
use super::lists::{self, Form, beyond_editing, group_of};
use super::model::{Host, Inventory, Role, Taint};
use super::parse;
use super::reader::{Table, slip};
use super::report::{Problem, Report, clip};
use super::root::{self, RootKeys};
use super::settings::Settings;
use super::syntax::is_space;
use crate::error::{Error, Result};

const MAX_QUOTED: usize = 160;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Group {
    Masters,
    Pool(String),
    /// Made unless it is there already.
    NewPool(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Newcomers {
    pub group: Group,
    /// As typed: `[NAME=][user@]ADDRESS[:port]`, ranges too.
    pub hosts: Vec<String>,
    pub node_ip: Option<Ipv4Addr>,
    /// Each is `key=value`.
    pub labels: Vec<String>,
    /// Each is `key[=value]:Effect`.
    pub taints: Vec<String>,
}

/// The file with these hosts listed, and their places in the new Inventory's `hosts`.
pub fn with_hosts(original: &[u8], file: &str, newcomers: &Newcomers) -> Result<(Vec<u8>, BTreeSet<usize>)> {
    let old = parse(original, file)?;
    let before = clean(original, file)?;
    let wish = Wish::read(newcomers, &old, &before)?;
    let (mut wanted, mut items) = (Vec::new(), Vec::new());
    let mut known = old.hosts.clone();
    for typed in &newcomers.hosts {
        let members = host_entry::members(typed.trim_matches(is_space)).map_err(about("host", typed))?;
        let mut missing = Vec::new();
        for (index, member) in members.into_iter().enumerate() {
            let host = wish.host(member, &old.hosts[0]);
            if !wish.is_listed(&host, &known, &old).map_err(about("host", typed))? {
                missing.push(index);
                known.push(host.clone());
            }
            wanted.push(host);
        }
        items.extend(lists::runs(missing).iter().map(|run| lists::narrowed(typed, run)));
    }

    let mut saved = original.to_vec();
    if !items.is_empty() {
        saved = save(original, file, &before, &wish.append(&before, &items).map_err(|error| error.at(file))?)?;
    }
    let new = reread(&saved, file, &format!("with {:?}", clip(&newcomers.hosts.join(" "), MAX_QUOTED)))?.hosts;
    let place = |host: &Host| {
        let place = new.iter().position(|listed| destination(listed) == destination(host));
        place.filter(|place| wish.matches(host, &new[*place]).is_ok()).ok_or_else(|| beyond_editing().at(file))
    };
    let added = known[old.hosts.len()..].iter().map(place).collect::<Result<BTreeSet<_>>>()?;
    if !new.iter().enumerate().filter(|(place, _)| !added.contains(place)).map(|(_, host)| host).eq(&old.hosts) {
        return Err(beyond_editing().at(file));
    }
    Ok((saved, wanted.iter().map(place).collect::<Result<_>>()?))
}

/// Blames what was typed, as it is on no line of the file.
fn about(what: &str, typed: &str) -> impl Fn(Problem) -> Error {
    move |problem| {
        let place = format!("{what} {:?}", clip(typed, MAX_QUOTED));
        Error::input(clip(&problem.cause, 2 * MAX_QUOTED)).at(place).help(problem.help)
    }
}

fn destination(host: &Host) -> (&str, u16) {
    (&host.address, host.ssh.port.unwrap_or(22))
}

/// What all the newcomers are to have, checked.
struct Wish {
    pool: Option<String>,
    /// Then the labels and taints are the pool's, and hold for the hosts that join it later too.
    makes_pool: bool,
    /// The group's, for an address without one.
    port: Option<u16>,
    node_ip: Option<Ipv4Addr>,
    labels: BTreeMap<String, String>,
    taints: Vec<Taint>,
}

impl Wish {
    fn read(newcomers: &Newcomers, inventory: &Inventory, text: &str) -> Result<Self> {
        let pool = match &newcomers.group {
            Group::Masters => None,
            Group::Pool(typed) => Some(old_pool(typed, inventory).map_err(about("pool", typed))?),
            Group::NewPool(typed) => Some(new_pool(typed, inventory).map_err(about("pool", typed))?),
        };
        let count =
            |typed: &String| host_entry::members(typed.trim_matches(is_space)).map_or(1, |members| members.len());
        match (newcomers.hosts.iter().map(count).sum::<usize>(), newcomers.node_ip) {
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
            let (key, value) = label(typed).map_err(about("label", typed))?;
            if labels.insert(key, value.clone()).is_some_and(|other| other != value) {
                return Err(about("label", typed)(twice()));
            }
        }
        let mut own = Settings::default();
        for typed in &newcomers.taints {
            let taint = forms::taint(typed).map_err(about("taint", typed))?;
            if own.taint(taint.clone()).is_some_and(|other| other != taint) {
                return Err(about("taint", typed)(twice()));
            }
        }
        let port = inherited_port(text, pool.as_deref(), inventory);
        let makes_pool = pool.as_ref().is_some_and(|pool| !inventory.pools.contains_key(pool));
        Ok(Self {
            pool,
            makes_pool,
            port,
            node_ip: newcomers.node_ip,
            labels,
            taints: own.taints.into_values().collect(),
        })
    }

    /// A host with the identity of `member`. Its other settings are those of `blank`, and mean nothing.
    fn host(&self, member: Member, blank: &Host) -> Host {
        let mut host = Host {
            name: member.name,
            address: member.target.host,
            node_ip: self.node_ip,
            role: if self.pool.is_some() { Role::Worker } else { Role::Master },
            pool: self.pool.clone(),
            labels: self.labels.clone(),
            taints: self.taints.clone(),
            ..blank.clone()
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
        if let Some(ip) = host.node_ip
            && let Some(other) = known.iter().find(|other| other.node_ip == Some(ip))
        {
            let cause = format!("the node_ip {ip} is already used by {}", owner(other));
            return Err(Problem::new(cause, "give each host its own"));
        }
        if known.len() >= MAX_HOSTS { Err(too_many_hosts()) } else { Ok(false) }
    }

    /// Refuses a `listed` host that lacks anything which was asked for `host`.
    fn matches(&self, host: &Host, listed: &Host) -> Checked<()> {
        let difference = if group_of(listed) != self.pool.as_deref() {
            format!("in [{}]", lists::path(group_of(listed)))
        } else if let Some((_, name)) = host.name.as_ref().zip(listed.name.as_ref()).filter(|(a, b)| a != b) {
            format!("as {name}")
        } else if let Some(ip) = self.node_ip.filter(|ip| listed.node_ip != Some(*ip)) {
            format!("without the node_ip {ip}")
        } else if let Some((key, value)) =
            self.labels.iter().find(|(key, value)| listed.labels.get(*key) != Some(value))
        {
            format!("without the label {key}={value}")
        } else if let Some(taint) = self.taints.iter().find(|taint| !listed.taints.contains(taint)) {
            format!("without the taint {}", spelled(taint))
        } else {
            return Ok(());
        };
        let help = "to change a listed host, edit the inventory and run `kpush up`, or remove the host first";
        Err(Problem::new(format!("{} is already listed {difference}", listed.address), help))
    }

    /// `items` are each `[NAME=]ADDRESS`.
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
        let has_settings = self.node_ip.is_some() || (!self.makes_pool && !self.settings().is_empty());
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
            ("node_ip", self.node_ip.map(|ip| ip.to_string().into())),
        ];
        let mut table = InlineTable::from_iter(values.into_iter().filter_map(|(key, value)| Some((key, value?))));
        table.extend(self.settings().into_iter().filter(|_| !self.makes_pool));
        table
    }

    fn settings(&self) -> Vec<(&'static str, Value)> {
        let labels: InlineTable = self.labels.iter().collect();
        let taints: Array = self.taints.iter().map(spelled).collect();
        let values = [
            ("labels", (!labels.is_empty()).then(|| labels.into())),
            ("taints", (!taints.is_empty()).then(|| taints.into())),
        ];
        values.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }
}

fn spelled(Taint { key, value, effect }: &Taint) -> String {
    if value.is_empty() { format!("{key}:{effect}") } else { format!("{key}={value}:{effect}") }
}

fn label(text: &str) -> Checked<(String, String)> {
    let help = "write KEY=VALUE, such as \"disk=ssd\"";
    let (key, value) = text.split_once('=').ok_or_else(|| not_a(text, "a label", help))?;
    Ok((forms::label_key(key.trim())?, forms::label_value(value.trim())?))
}

fn old_pool(typed: &str, inventory: &Inventory) -> Checked<String> {
    let name = forms::name(typed.trim())?;
    if inventory.pools.contains_key(&name) {
        return Ok(name);
    }
    let names: Vec<&str> = inventory.pools.keys().map(String::as_str).collect();
    let help = match slip(&name, &names) {
        Some(meant) => format!("did you mean `{meant}`? To start a new pool, use `--new-pool`"),
        None if names.is_empty() => "to start one, use `--new-pool`".to_owned(),
        None => format!("choose from {}, or start a new pool with `--new-pool`", names.join(", ")),
    };
    Err(Problem::new("there is no such pool", help))
}

fn new_pool(typed: &str, inventory: &Inventory) -> Checked<String> {
    let name = forms::name(typed.trim())?;
    if inventory.hosts.iter().filter_map(|host| host.name.as_ref()).any(|host| host.to_string() == name) {
        return Err(Problem::new(format!("`--limit {name}` would also mean the host"), "give the pool another name"));
    }
    Ok(name)
}

/// The SSH port of a host in this group that names none. The group may have no host to ask.
fn inherited_port(text: &str, pool: Option<&str>, inventory: &Inventory) -> Option<u16> {
    let document = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    // The file has already been checked, so this report stays empty.
    let report = Report::new("", text, text);
    let root = root::open(&document, &report);
    let port = |table: &Table| Settings::ssh().read(table)?.values.port;
    let name = pool.or(inventory.hosts[0].pool.as_deref());
    let table =
        root.named(RootKeys::pools().name, forms::name).into_iter().find(|(other, _)| Some(other.as_str()) == name);
    let of_masters = port(&MastersKeys::under(&root, RootKeys::masters())).filter(|_| pool.is_none());
    table.and_then(|(_, node)| port(&PoolKeys::open(&node))).or(of_masters).or(port(&root))
}
