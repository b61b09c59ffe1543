//! `[preflight]`: a key for each of the checks on hosts that an operator may switch off.

use std::collections::BTreeMap;

use serde::Serialize;

use super::rules::{Rule, boolean};
use super::schema;

macro_rules! concerns {
    ($($variant:ident = $key:literal,)*) => {
        /// A preflight check that the inventory can switch off.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        pub enum Concern {
            $(#[serde(rename = $key)] $variant,)*
        }

        impl Concern {
            const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn key(self) -> &'static str {
                [$($key,)*][self as usize]
            }
        }
    };
}

concerns! {
    Clock = "clock",
    Disk = "disk",
    Firewall = "firewall",
    Handlers = "handlers",
    Kernel = "kernel",
    Leftovers = "leftovers",
    Memory = "memory",
    Ports = "ports",
    Ranges = "ranges",
    Selinux = "selinux",
    Vip = "vip",
}

/// Reads whether each check that the table mentions is on.
pub(super) fn rule() -> Rule<BTreeMap<Concern, bool>> {
    let switch = boolean("False lets a host in despite this finding");
    let names: Vec<_> = Concern::ALL.iter().map(|concern| concern.key()).collect();
    let keys: Vec<_> = names.iter().flat_map(|name| switch.declarations(name)).collect();
    let rule = Rule::new(schema::table_of("Findings to switch off", &keys), move |node| {
        let table = node.table(&names);
        Some(Concern::ALL.iter().filter_map(|concern| Some((*concern, switch.apply(&table, concern.key())?))).collect())
    });
    rule.or(BTreeMap::new())
}
