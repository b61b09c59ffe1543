//! The standard CNI plugins that `network.cni_plugins` adds to those that every node has.

use crate::inventory::Network;
use crate::playbook::{Playbook, Program, Selector};

/// Adds them to the playbook `cni`. It has no units, and runtimes look a plugin up each time, so nothing restarts.
pub fn add(playbook: &mut Playbook, network: &Network) {
    if playbook.name != "cni" {
        return;
    }
    for path in network.cni_plugins.iter().map(|name| format!("/opt/cni/bin/{name}")) {
        if !playbook.has(&path) {
            let (artifact, on) = ("cni-plugins".to_owned(), Selector::default());
            playbook.artifacts.push(Program { artifact, path, file: None, on });
        }
    }
}
