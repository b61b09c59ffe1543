//! What kpush knows about each part of a cluster: its certificates, its version rules, the flags that must not be
//! overridden, and how it is wiped. The files and units on a host are not defined here but in the playbooks and
//! templates, which users can replace.

pub mod apiserver;
pub mod certificates;
pub mod check;
pub mod defaults;
pub mod downloads;
pub mod etcd;
pub mod files;
pub mod kubelet;
pub mod network;
pub mod pods;
pub mod profile;
pub mod proxy;
pub mod runtime;
pub mod versions;
pub mod vip;

use crate::inventory::{Host, Inventory};
use crate::playbook::{Ensure, File, Playbook, TOKENS_FILE, TOKENS_PATH};

/// Adds to one host's playbook the files that its `ensure` stands for, and those that the inventory lists for it.
pub fn add_ensured_files(playbook: &mut Playbook, inventory: &Inventory, host: &Host) {
    files::add(playbook, host);
    profile::add(playbook, inventory, host);
    proxy::add(playbook, host);
    network::plugins::add(playbook, &inventory.network);
    if playbook.ensures(Ensure::Registries) {
        runtime::registries::add_files(playbook, &inventory.images, host);
    }
    let secret = |path: String, name: &str| File { path, pki: Some(name.to_owned()), ..File::default() };
    if playbook.ensures(Ensure::Tokens) && !inventory.tokens.is_empty() {
        playbook.files.push(secret(TOKENS_PATH.to_owned(), TOKENS_FILE));
    }
    if playbook.ensures(Ensure::NetworkTls) {
        let engine = inventory.network.engine;
        for (name, _) in network::of(engine).tls_files(&inventory.network) {
            playbook.files.push(secret(format!("/etc/{}/{}/{name}", engine.name(), playbook.name), name));
        }
    }
}
