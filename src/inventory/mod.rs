//! The operator's description of the cluster, from the bytes of a file to an [`Inventory`].
//!
//! Nothing here does I/O. An inventory comes out only if the whole file is sound; otherwise every
//! problem is reported at once, each with its line.

mod add;
mod addons;
mod address;
mod artifacts;
mod edit;
mod encoding;
mod forms;
mod host_id;
mod hosts;
mod layout;
mod lists;
mod model;
mod network;
mod preflight;
mod reader;
mod registries;
mod remove;
mod report;
mod schema;
mod secret;
mod sections;
mod settings;
mod size;
mod starter;
mod syntax;
#[cfg(test)]
mod tests;
pub mod url;

pub use add::{Group, Newcomers, with_hosts};
pub use edit::with_version;
pub use encoding::decode;
pub use forms::parse_version;
pub use host_id::{ByHost, HostId};
pub use model::*;
pub use preflight::Concern;
use reader::{Node, Table};
pub use registries::{Access, Credentials, Login, Proxy, Registry};
pub use remove::without_hosts;
use report::Report;
pub use report::before_any_password;
pub use schema::schema;
pub use secret::SecretSource;
pub use settings::overlay;
pub use size::check_tokens;
pub use starter::starter;

use crate::error::{Error, Result};

/// The size of the largest inventory that [`parse`] takes.
pub const MAX_BYTES: usize = 16 << 20;

const KEYS: &[&str] = &[
    "cluster",
    "network",
    "ssh",
    "masters",
    "pools",
    "artifacts",
    "mirror",
    "images",
    "components",
    "addons",
    "rollout",
    "vars",
    "preflight",
    "tokens",
    "backup",
];

/// Reads and checks an inventory. `file` is only for messages.
pub fn parse(bytes: &[u8], file: &str) -> Result<Inventory> {
    if bytes.len() > MAX_BYTES {
        let cause = format!("the inventory is over the limit of {} MB", MAX_BYTES >> 20);
        return Err(Error::input(cause)
            .at(file)
            .help("check that this is the right file, and move bulky `vars` into templates"));
    }
    let typed = decode(bytes, file)?;
    check_tokens(&typed, file)?;
    let mended = syntax::mend(&typed);
    let report = Report::new(file, &typed, &mended.text);
    let document = syntax::parse(&mended, &report);
    let inventory = document.and_then(|document| read(&Table::root(&document, &report, KEYS)));
    report.finish()?;
    inventory.ok_or_else(|| Error::input("the inventory is incomplete").at(file))
}

/// Reads every section before giving up on any, so that one pass finds all problems.
fn read(root: &Table) -> Option<Inventory> {
    let cluster = sections::cluster(root);
    let (mut hosts, pools) = hosts::read(root);
    let network = network::read(root, &hosts);
    let addons = addons::read(root, &mut hosts);
    let artifacts = artifacts::read(root, cluster.as_ref().map(|cluster| &cluster.kubernetes));
    let mirror = artifacts::mirror(root);
    let images = sections::images(root);
    let rollout = sections::rollout(root);
    let tokens = sections::tokens(root);
    let backup = sections::backup(root);
    Some(Inventory {
        cluster: cluster?,
        network: network?,
        hosts: hosts.into_iter().map(|listed| listed.host).collect(),
        pools,
        artifacts,
        mirror,
        images,
        addons,
        rollout,
        tokens,
        backup,
        vars: root.get("vars").map(Node::object).unwrap_or_default(),
        pinned: Default::default(),
        is_bundled: false,
    })
}
