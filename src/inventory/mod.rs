//! The operator's description of the cluster, from the bytes of a file to an [`Inventory`].
//!
//! Nothing here does I/O. An inventory comes out only if the whole file is valid; otherwise every problem is reported
//! at once, each with its line.
//!
//! Each table has a file that declares its keys, starting from `root.rs`. To add a key, see `keys.rs`.

mod add;
mod addons;
mod address;
mod artifacts;
mod backup;
mod calico;
mod chart;
mod cluster;
mod components;
mod dns;
mod edit;
mod encoding;
mod held;
mod hooks;
mod host_entry;
mod host_id;
mod hosts;
mod images;
mod keys;
mod layout;
mod lists;
mod login;
pub mod machines;
mod model;
mod network;
mod parsers;
mod preflight;
mod reader;
mod remove;
mod report;
mod rollout;
mod root;
mod rules;
mod schedule;
mod schema;
mod secret;
mod secrets;
mod settings;
mod size;
mod source;
mod ssh;
mod starter;
mod syntax;
#[cfg(test)]
mod tests;
mod tokens;
pub mod url;
mod version;

pub use add::{Group, Newcomers, with_hosts};
pub use addons::{Addon, AddonSource, Addons};
pub use artifacts::{Artifact, Mirror};
pub use backup::{Backup, MaxSize};
pub use calico::Calico;
pub use chart::{Chart, ChartPlace, Values};
pub use cluster::Cluster;
pub use components::Component;
pub use dns::Dns;
pub use encoding::decode;
pub use held::oldest_kubelet;
pub use hooks::{GroupHooks, Hook, HookCommand, Hooks, Moment};
pub use host_id::{ByHost, HostId};
pub use images::*;
pub use login::{Access, Credentials, Login};
pub use machines::{MASTERS, MachineGroup, Machines, Provider};
pub use model::*;
pub use network::*;
pub use parsers::parse_version;
pub use preflight::Concern;
pub use remove::without_hosts;
pub use report::before_any_password;
pub use rollout::Rollout;
pub use root::inventory_schema as schema;
pub use schedule::Schedule;
pub use secret::SecretSource;
pub use secrets::Secret;
pub use settings::{RuntimeHandler, overlay};
pub use size::check_tokens;
pub use source::{HostSource, Sourced};
pub use ssh::Ssh;
pub use starter::starter;
pub use tokens::Token;
pub use version::{Holds, with_version};

use std::collections::BTreeMap;

use reader::Table;
use report::Report;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result};

/// The size of the largest inventory that [`parse`] takes.
pub const MAX_BYTES: usize = 16 << 20;

/// Reads and checks an inventory, with only the hosts that are typed in it. `file` is only for messages.
pub fn parse(bytes: &[u8], file: &str) -> Result<Inventory> {
    parse_with(bytes, file, &Sourced::default())
}

/// Reads and checks an inventory, with the hosts that its sources have listed.
pub fn parse_with(bytes: &[u8], file: &str, sourced: &Sourced) -> Result<Inventory> {
    if bytes.len() > MAX_BYTES {
        let cause = format!("the inventory is over the limit of {} MB", MAX_BYTES >> 20);
        return Err(Error::input(cause)
            .at(file)
            .help("check that this is the right file, and move bulky `vars` into templates"));
    }
    let typed = decode(bytes, file)?;
    check_tokens(&typed, file)?;
    let normalized = syntax::normalize(&typed);
    let report = Report::new(file, &typed, &normalized.text);
    let document = syntax::parse(&normalized, &report);
    let mut lists = Vec::new();
    for (key, text) in &sourced.0 {
        check_tokens(text, key)?;
        let list = DeTable::parse(text).map_err(|error| Error::input(error.message()).at(key))?;
        lists.push((key, DeValue::Table(list.into_inner()), Report::of_source(key, text)));
    }
    let sourced = BTreeMap::from_iter(lists.iter().filter_map(|(key, list, report)| {
        Some(((*key).clone(), Table::root(list, report, &["hosts"]).get("hosts")?.clone()))
    }));
    let inventory = document.as_ref().and_then(|document| root::read(&root::open(document, &report), &sourced));
    drop(sourced);
    report.finish()?;
    lists.into_iter().try_for_each(|(_, _, report)| report.finish())?;
    inventory.ok_or_else(|| Error::input("the inventory is incomplete").at(file))
}
