//! The operator's description of the cluster, from the bytes of its files to an [`Inventory`].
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
mod component_file;
mod components;
mod count;
mod dns;
mod edit;
mod encoding;
mod files;
mod held;
mod hooks;
mod host_entry;
mod host_id;
mod hosts;
mod images;
mod include;
mod keys;
mod layout;
mod lists;
mod login;
pub mod machines;
mod mark;
mod model;
mod network;
mod parsers;
mod paths;
mod preflight;
mod ranges;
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
mod vip;

pub use add::{Group, Newcomers, with_hosts};
pub use addons::{Addon, AddonSource, Addons};
pub use artifacts::{Artifact, Mirror};
pub use backup::{Backup, MaxSize};
pub use calico::Calico;
pub use chart::{Chart, ChartPlace, Values};
pub use cluster::{Cluster, ControlPlane, Profile};
pub use components::Component;
pub use count::with_counts;
pub use dns::Dns;
pub use encoding::decode;
pub use files::{File, Files};
pub use held::oldest_kubelet;
pub use hooks::{GroupHooks, Hook, HookCommand, Hooks, Moment};
pub use host_id::{ByHost, HostId};
pub use images::*;
pub use login::{Access, Credentials, LazyLogin, Login};
pub use machines::{MASTERS, MachineGroup, Machines, Provider};
pub use mark::{Machine, Mark};
pub use model::*;
pub use network::*;
pub use parsers::{parse_node_ips, parse_version};
pub use paths::IncludedPath;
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
use std::path::Path;

use reader::Node;
use report::Report;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result};

/// The size of the largest inventory, with all that it includes.
pub const MAX_BYTES: usize = 16 << 20;

/// Reads and checks an inventory that includes nothing, with only the hosts that are typed in it. `file` is only for
/// messages.
pub fn parse(bytes: &[u8], file: &str) -> Result<Inventory> {
    typed(&Files::alone(bytes, file))
}

/// Reads and checks an inventory, with only the hosts that are typed in it. `fetch` gives each file that it includes.
pub fn load(own: File, fetch: impl FnMut(&Path) -> Result<File>) -> Result<(Files, Inventory)> {
    let (inventory, included) = include::read(&own, fetch, |it| root::read(&root::open(it), &BTreeMap::new()))?;
    Ok((Files { own, included }, inventory))
}

fn typed(files: &Files) -> Result<Inventory> {
    parse_with(files, &Sourced::default())
}

/// Reads and checks an inventory, with the hosts that its sources have listed.
pub fn parse_with(files: &Files, sourced: &Sourced) -> Result<Inventory> {
    let mut lists = Vec::new();
    for (key, text) in &sourced.lists {
        check_tokens(text, key)?;
        let list = DeTable::parse(text).map_err(|error| Error::input(error.message()).at(key))?;
        lists.push((key, DeValue::Table(list.into_inner()), Report::of_source(key, text)));
    }
    let inventory = files.read(|document| {
        let sourced = lists
            .iter()
            .filter_map(|(key, list, report)| Some(((*key).clone(), Node::root(list, report).get("hosts")?)));
        Some(root::read(&root::open(document), &sourced.collect()))
    })?;
    lists.iter().try_for_each(|(_, _, report)| report.finish())?;
    let mut inventory = inventory.ok_or_else(|| Error::input("the inventory is incomplete").at(files.own.name()))?;
    // A machine whose pool has lost its `machines` is a host too once it is listed by name, as `remove-node` does.
    for host in &mut inventory.hosts {
        host.machine = host.name.as_ref().and_then(|name| sourced.machines.get(name)).cloned();
        if host.machine.is_some() {
            host.ssh.user.get_or_insert_with(|| machines::DEFAULT_USER.to_owned());
        }
    }
    inventory.made = sourced.machines.clone();
    Ok(inventory)
}
