//! Runs one command on chosen hosts, with or without a cluster, and groups the hosts by how it went.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use serde::Serialize;

use crate::error::{Error, Kind, Result};
use crate::host::Remote;
use crate::host::bounded::{Bounds, Ran};
use crate::inventory::{HostId, Inventory};
use crate::names::HostName;
use crate::plan::Scope;
use crate::probe::{MEMBERSHIP_PATH, read_stored};
use crate::state::record::{self, Membership};

const MOST_BYTES_EACH: usize = 1 << 20;
const MOST_BYTES_IN_ALL: usize = 256 << 20;
const NAMING: Bounds = Bounds { time: Duration::from_secs(30), bytes: 4096 };

/// Hosts on which the command ended the same way, with the same output.
#[derive(Serialize)]
pub struct Group {
    pub hosts: Vec<String>,
    pub outcome: Ending,
    pub status: Option<i32>,
    /// What the command said, or else why it did not run or report.
    pub output: String,
    pub omitted_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Exited,
    TimedOut,
    Unreachable,
    /// The host answered, and kpush could not get in.
    Refused,
}

/// The inventory cut down to the hosts to dial: those within the limit and, if the limit has a name that the inventory
/// lacks, the unnamed hosts, since one of them may have it.
pub fn candidates(inventory: &Inventory, scope: &Scope) -> Result<Inventory> {
    let listed = Vec::from_iter(inventory.hosts.iter().map(|host| (host, host.name.as_ref())));
    let unknown = scope.check_limit(&listed).err();
    let mut candidates = inventory.clone();
    candidates
        .hosts
        .retain(|host| scope.has_host(host, host.name.as_ref()) || (unknown.is_some() && host.name.is_none()));
    match unknown {
        Some(error) if candidates.hosts.iter().all(|host| host.name.is_some()) => Err(error),
        _ => Ok(candidates),
    }
}

/// The hosts within the limit, each with its name, or its address if it has none.
pub async fn choose(inventory: &Inventory, fleet: &Remote, scope: &Scope) -> Result<Vec<(HostId, String)>> {
    let names = inventory.hosts.iter().map(async |host| match &host.name {
        Some(name) => Some(name.clone()),
        None => own_name(fleet, host.id()).await,
    });
    let names = join_all(names).await;
    let hosts = Vec::from_iter(inventory.hosts.iter().zip(names.iter().map(Option::as_ref)));
    scope.check_limit(&hosts)?;
    let chosen = hosts.iter().filter(|(host, name)| scope.has_host(host, *name));
    Ok(chosen.map(|(host, name)| (host.id(), name.map_or(&*host.address, HostName::as_str).to_owned())).collect())
}

/// Asks a host for the name that it joined under, or else for its hostname.
async fn own_name(fleet: &Remote, host: HostId) -> Option<HostName> {
    let said = fleet.run(host, &format!("cat {MEMBERSHIP_PATH} 2>/dev/null || uname -n"), NAMING).await.ok()?.output;
    let joined = read_stored::<Membership>(MEMBERSHIP_PATH, said.as_bytes(), record::MEMBERSHIP_FORMAT);
    joined.map(|membership| membership.host).ok().or_else(|| said.parse().ok())
}

/// Runs `command` on all of `hosts` at once, and groups them by outcome, with the largest group first.
pub async fn exec(fleet: &Remote, hosts: &[(HostId, String)], command: &str, time: Duration) -> Vec<Group> {
    let bounds = Bounds { time, bytes: MOST_BYTES_EACH.min(MOST_BYTES_IN_ALL / hosts.len().max(1)) };
    let answers = join_all(hosts.iter().map(|(id, _)| fleet.run(*id, command, bounds))).await;
    let mut groups: BTreeMap<(Ending, Ran), Vec<String>> = BTreeMap::new();
    for ((_, name), answer) in hosts.iter().zip(answers) {
        let key = match answer {
            Ok(ran) => (if ran.status.is_some() { Ending::Exited } else { Ending::TimedOut }, ran),
            Err(error) => (ending(&error), Ran { status: None, output: format!("{error}\n"), omitted: 0 }),
        };
        groups.entry(key).or_default().push(name.clone());
    }
    let group = |((outcome, Ran { status, output, omitted }), hosts)| Group {
        hosts,
        outcome,
        status,
        output,
        omitted_bytes: omitted,
    };
    let mut groups = Vec::from_iter(groups.into_iter().map(group));
    groups.sort_by_key(|group| std::cmp::Reverse(group.hosts.len()));
    groups
}

fn ending(error: &Error) -> Ending {
    if error.kind == Kind::Unreachable { Ending::Unreachable } else { Ending::Refused }
}
