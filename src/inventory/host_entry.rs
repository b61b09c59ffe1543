//! One entry of a `hosts` list. It is text or a table, and a range makes it stand for many hosts.

use std::net::IpAddr;

use serde_json::Value;

use super::address::{self, Pattern, Target};
use super::keys::{Keys, keys};
use super::parsers::{self, Checked};
use super::reader::Node;
use super::report::Problem;
use super::rules::{include, per_family, text};
use super::schema;
use super::settings::Settings;
use crate::family::PerFamily;
use crate::names::HostName;

keys! {
    struct EntryKeys {
        name: Pattern = text("The Node's name; by default the hostname", Pattern::parse),
        address: Pattern = text("Where SSH goes: [USER@]ADDRESS[:PORT]", Pattern::parse).required("\"198.51.100.11\""),
        node_ip: Vec<Pattern> =
            per_family("The address for cluster traffic, or one of each family", |node| node.comma_separated(Pattern::parse)),
        settings: () = include(Settings::declarations()),
    }
}

pub(super) fn entry_schema() -> Value {
    schema::either("A host", [schema::text("[NAME=][USER@]ADDRESS[:PORT]"), schema::table::<EntryKeys>("A host")])
}

pub(super) struct HostEntry {
    pub address: Pattern,
    name: Option<Pattern>,
    node_ip: Option<Vec<Pattern>>,
    pub settings: Settings,
}

/// One of the hosts that an entry stands for.
pub(super) struct Member {
    pub name: Option<HostName>,
    pub target: Target,
    pub node_ips: Option<PerFamily<IpAddr>>,
}

/// The hosts that `[NAME=]ADDRESS` stands for.
pub(super) fn members(text: &str) -> Checked<Vec<Member>> {
    HostEntry::from_text(text)?.members()
}

impl HostEntry {
    pub fn read(node: &Node) -> Option<Self> {
        if !node.value().is_table() {
            return node.parse(Self::from_text);
        }
        let table = EntryKeys::open(node);
        let settings = Settings::read_for_nodes(&table);
        let (name, node_ip) = (EntryKeys::name().read(&table), EntryKeys::node_ip().read(&table));
        let address = EntryKeys::address().read(&table)?;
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

    pub fn members(&self) -> Checked<Vec<Member>> {
        let names = self.name.as_ref().map(|name| self.one_per_address("name", name, parsers::host_name));
        let mut names = names.transpose()?.into_iter().flatten();
        let expand = |pattern| self.one_per_address("node_ip", pattern, parsers::ip);
        let node_ips = self.node_ip.as_ref().map(|patterns| patterns.iter().map(expand).collect::<Checked<Vec<_>>>());
        let node_ips = node_ips.transpose()?;
        let members = self.address.expand(address::target)?.into_iter().enumerate().map(|(place, target)| {
            agree("user", &target.user, &self.settings.ssh.values.user)?;
            agree("port", &target.port, &self.settings.ssh.values.port)?;
            let own = node_ips.as_ref().map(|lists| parsers::node_ips(lists.iter().map(|list| list[place]).collect()));
            Ok(Member { name: names.next(), target, node_ips: own.transpose()? })
        });
        members.collect()
    }

    /// Expands `name` or `node_ip`, which must give one value for each address.
    fn one_per_address<T>(&self, key: &str, pattern: &Pattern, parser: fn(&str) -> Checked<T>) -> Checked<Vec<T>> {
        let (addresses, values) = (self.address.count(), pattern.count());
        if addresses != values {
            return Err(Problem::new(
                format!("`address` stands for {addresses} and `{key}` for {values}"),
                "give both a range of the same length, or list the hosts one by one",
            ));
        }
        pattern.expand(parser)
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
