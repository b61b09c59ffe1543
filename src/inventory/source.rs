//! `source`: where `[masters]` or a pool gets the hosts that something else makes. `project::sources` reads them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::Value;

use super::keys::{Keys, keys};
use super::parsers::{self, Checked, not_a};
use super::reader::Node;
use super::rules::{Rule, text};
use super::{Machine, lists, schema, secrets};
use crate::error::{Error, Result};
use crate::names::{HostName, is_word};

const FORMS: &str = "write { command = [\"PROGRAM\", \"ARGUMENT\"] }, { file = \"PATH\" }, \
                     { tofu = \"FOLDER\", output = \"NAME\" } or { ansible = \"FILE\", group = \"NAME\" }";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum HostSource {
    Command { command: Vec<String> },
    File { file: PathBuf },
    Tofu { tofu: PathBuf, output: String },
    Ansible { ansible: PathBuf, group: String },
}

keys! {
    struct SourceKeys {
        command: Vec<String> =
            Rule::new(schema::texts("A program that prints a JSON list of hosts, and its arguments"), secrets::command),
        file: PathBuf = text("A file with a JSON list of hosts", parsers::path),
        tofu: PathBuf = text("A folder of OpenTofu or Terraform", parsers::path),
        output: String = text("With tofu: the output that lists the hosts", identifier),
        ansible: PathBuf = text("An inventory of Ansible", parsers::path),
        group: String = text("With ansible: the group that has the hosts", identifier),
    }
}

fn identifier(text: &str) -> Checked<String> {
    if is_word(text, "_-.") && !text.starts_with('-') {
        return Ok(text.to_owned());
    }
    Err(not_a(text, "a name", "use letters, digits, `_`, `.` and `-`, with no `-` first"))
}

pub(super) fn rule() -> Rule<HostSource> {
    Rule::new(schema::table::<SourceKeys>("Where more hosts come from: command, file, tofu or ansible"), read)
}

fn read(node: &Node) -> Option<HostSource> {
    let table =
        &SourceKeys::open(node).choosing(&[&["command"], &["file"], &["tofu", "output"], &["ansible", "group"]]);
    let given = Vec::from_iter(SourceKeys::names().into_iter().filter(|key| table.get(key).is_some()));
    Some(match given[..] {
        ["command"] => HostSource::Command { command: SourceKeys::command().read(table)? },
        ["file"] => HostSource::File { file: SourceKeys::file().read(table)? },
        ["tofu", "output"] => {
            HostSource::Tofu { tofu: SourceKeys::tofu().read(table)?, output: SourceKeys::output().read(table)? }
        }
        ["ansible", "group"] => {
            HostSource::Ansible { ansible: SourceKeys::ansible().read(table)?, group: SourceKeys::group().read(table)? }
        }
        _ => {
            node.refuse("these keys make no source", FORMS);
            return None;
        }
    })
}

/// The key of a group's source, which messages name. `pool` is None for the masters.
pub(super) fn key(pool: Option<&str>) -> String {
    format!("{}.source", lists::path(pool))
}

/// What the sources and providers have listed, by their keys. Each list is kept as TOML with one host on a line, so that it is checked as
/// typed hosts are, and a line number in an error counts hosts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sourced {
    pub(super) lists: BTreeMap<String, String>,
    /// The machines with this cluster's mark. Those whose pools have `machines` are among the lists too.
    pub machines: BTreeMap<HostName, Machine>,
}

impl Sourced {
    pub fn add(&mut self, key: &str, hosts: Value) -> Result<()> {
        let Value::Array(hosts) = hosts else {
            return Err(
                Error::input("what it gives is no list").help("give a JSON list, such as [\"w1=198.51.100.21\"]")
            );
        };
        let line = |(index, mut host): (usize, Value)| {
            drop_nulls(&mut host);
            let host = toml::Value::try_from(host)
                .map_err(|_| Error::input(format!("host {} is null, or has a value that TOML cannot hold", index + 1)));
            Ok(host?.to_string())
        };
        let lines = hosts.into_iter().enumerate().map(line).collect::<Result<Vec<_>>>()?;
        self.lists.insert(key.to_owned(), format!("hosts = [{}]", lines.join(",\n")));
        Ok(())
    }
}

/// OpenTofu gives all objects of a list the same keys, with null for those that are not set.
fn drop_nulls(value: &mut Value) {
    if let Value::Object(entries) = value {
        entries.retain(|_, value| !value.is_null());
        entries.values_mut().for_each(drop_nulls);
    }
}
