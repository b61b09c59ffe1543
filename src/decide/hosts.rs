//! Decides which hosts the record lists. A host gets its pod range once, and is never renumbered to suit another.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::Overrides;
use crate::components::network;
use crate::error::{Error, Result};
use crate::family::{Family, PerFamily};
use crate::inventory::Role;
use crate::names::HostName;
use crate::state::Member;
use crate::state::record::{Record, RecordedHost};

/// Records every member that answered, and gives each new one a pod range. A host that has left the inventory without
/// being removed stays in the record and keeps its range.
pub fn enrol(record: &mut Record, members: &[Member<'_>], overrides: &Overrides) -> Result<()> {
    let pods = record.settings.pods;
    let taken: BTreeSet<IpNet> = record.hosts.values().flat_map(|host| host.pod_ranges.iter()).collect();
    let untaken = |all: IpNet| {
        let ranges = all.subnets(Family::of(all).node_prefix()).into_iter().flatten();
        (all, ranges.filter(|range| !taken.contains(range)))
    };
    let mut free = BTreeMap::from_iter(pods.iter().map(untaken));
    let not_ours = (!network::of(record.settings.engine).is_routed_by_kpush()).then_some(pods);
    record.has_readmitted |= !(&record.removed | &record.leaving).is_disjoint(&overrides.readmitted);
    record.leaving.retain(|name| !overrides.readmitted.contains(name));
    record.removed.retain(|name| !overrides.readmitted.contains(name));

    let had_one_master = record.masters().count() == 1;
    let mut errors = Vec::new();
    for member in members {
        let Some(state) = member.state else { continue };
        let old = record.hosts.get(&member.name);
        let range = admit(record, member).and_then(|()| {
            let allocate = |all: IpNet| {
                free.get_mut(&all).and_then(Iterator::next).ok_or_else(|| {
                    let size = Family::of(all).node_prefix();
                    Error::failed(format!("{} gets no pod range: every /{size} of {all} is taken", member.name))
                        .help("`kpush remove-node` frees a host's range")
                })
            };
            old.map(|old| old.pod_ranges).or(not_ours).map_or_else(|| pods.try_map(allocate), Ok)
        });
        let same_address = old.filter(|old| old.address == member.host.address);
        let dialled = same_address.map_or(&state.facts.dialled, |old| &old.dialled);
        let has_moved = old.is_some_and(|old| old.node_ips != member.node_ips);
        match range {
            Ok(pod_ranges) => {
                record.hosts.insert(member.name.clone(), entry(member, dialled, pod_ranges));
                record.readdressed.extend(has_moved.then(|| member.name.clone()));
            }
            Err(error) => errors.push(error),
        }
    }
    let moving = record.masters().find(|(name, _)| record.readdressed.contains(*name));
    errors.extend(moving.filter(|_| had_one_master && record.masters().count() > 1).map(|(name, _)| {
        Error::failed(format!("no master can join while {name} is moving to a new address"))
            .help(format!("run `kpush up` with {name} as the only master, and add the others afterwards"))
    }));

    let mut owners = BTreeMap::new();
    for (name, host) in &record.hosts {
        if let Some((other, shared)) = host.node_ips.iter().find_map(|ip| Some((owners.insert(ip, name)?, ip))) {
            errors.push(Error::failed(format!("{other} and {name} would both have the node address {shared}")).help(
                "give a reinstalled host the name that it had, or drop that name with `kpush remove-node --dead`",
            ));
        }
    }
    // No removal runs while another is unfinished, so they can only be finished together.
    let all = Vec::from_iter(record.leaving.iter().map(HostName::as_str)).join(" ");
    errors.extend(record.leaving.difference(&overrides.leaving).map(|name| {
        let is_machine = members.iter().any(|member| member.name == *name && member.host.machine.is_some());
        let finish = match is_machine && record.leaving.len() == 1 {
            true => {
                format!("`kpush replace {name}`, which keeps the count, or `kpush remove-node {name}`, which lowers it")
            }
            false => format!("`kpush remove-node {all}` again"),
        };
        Error::failed(format!("the removal of {name} has not finished"))
            .help(format!("run {finish}, or keep the host with `kpush up --readmit {name}`"))
    }));
    Error::all(errors)
}

/// The nodes that have changed their pool, now or in a run that did not see it through. A pool that has only got
/// another name has not been left.
pub fn changing_pool(record: &Record, members: &[Member<'_>]) -> BTreeSet<HostName> {
    let listed = BTreeSet::from_iter(members.iter().map(|member| &member.host.pool));
    let recorded = BTreeSet::from_iter(record.hosts.values().map(|host| &host.pool));
    let changes = |member: &&Member<'_>| {
        let new = &member.host.pool;
        let has_left = |old: &RecordedHost| old.pool != *new && (listed.contains(&old.pool) || recorded.contains(new));
        member.state.is_some_and(|state| state.is_node()) && record.hosts.get(&member.name).is_some_and(has_left)
    };
    members.iter().filter(changes).map(|member| member.name.clone()).chain(record.changing_pool.clone()).collect()
}

/// The record's entry for a member.
pub fn entry(member: &Member<'_>, dialled: &str, pod_ranges: PerFamily<IpNet>) -> RecordedHost {
    RecordedHost {
        address: member.host.address.clone(),
        dialled: dialled.to_owned(),
        node_ips: member.node_ips,
        arch: member.arch,
        role: member.host.role,
        pool: member.host.pool.clone(),
        pod_ranges,
    }
}

/// Refuses a host that was removed, a master that would become a worker, and one of several masters that would change
/// its primary node address. The only master may change it, since its etcd has no peer that must find it.
fn admit(record: &Record, member: &Member<'_>) -> Result<()> {
    let (name, old) = (&member.name, record.hosts.get(&member.name));
    if record.removed.contains(name) {
        return Err(Error::failed(format!("{name} was removed from the cluster, and the inventory lists it")).help(
            format!(
                "take it out of the inventory, or update a stale checkout; to take the host back, pass --readmit {name}"
            ),
        ));
    }
    match old.filter(|old| old.role == Role::Master) {
        Some(_) if member.host.role != Role::Master => {
            Err(Error::failed(format!("{name} is a master, and the inventory lists it as a worker"))
                .help(format!("list it as a master again, run `kpush remove-node {name}`, then add it to its pool")))
        }
        Some(old) if old.node_ip() != member.node_ip() && record.masters().count() > 1 => Err(Error::failed(format!(
            "{name} would move from {} to {}, but etcd knows it by its old address",
            old.node_ip(),
            member.node_ip()
        ))
        .help(format!(
            "give it its old node address; or, if the other masters have a quorum, run `kpush remove-node {name}` and \
             add it again; if they have none, take a `kpush backup`, and `kpush restore` it onto the new addresses"
        ))),
        _ => Ok(()),
    }
}
