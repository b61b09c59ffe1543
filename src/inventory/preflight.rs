//! `[preflight]`: the findings that an operator may switch off, each by its own key.

use std::collections::BTreeMap;

use serde::Serialize;

use super::forms;
use super::reader::Table;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Concern {
    Clock,
    Disk,
    Firewall,
    Handlers,
    Kernel,
    Leftovers,
    Memory,
    Ports,
    Ranges,
    Selinux,
}

impl Concern {
    pub(super) const ALL: [Self; 10] = [
        Self::Clock,
        Self::Disk,
        Self::Firewall,
        Self::Handlers,
        Self::Kernel,
        Self::Leftovers,
        Self::Memory,
        Self::Ports,
        Self::Ranges,
        Self::Selinux,
    ];

    pub fn key(self) -> &'static str {
        ["clock", "disk", "firewall", "handlers", "kernel", "leftovers", "memory", "ports", "ranges", "selinux"]
            [self as usize]
    }
}

/// Whether each concern that this layer mentions is checked.
pub(super) fn read(layer: &Table) -> BTreeMap<Concern, bool> {
    let table = layer.section("preflight", &Concern::ALL.map(Concern::key));
    Concern::ALL
        .into_iter()
        .filter_map(|concern| Some((concern, table.parse(concern.key(), forms::boolean)?)))
        .collect()
}
