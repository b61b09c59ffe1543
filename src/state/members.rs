//! Gives each of the inventory's hosts its name and node address. No two hosts may share either, and a host that has
//! joined keeps its name.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::node_ips;
use super::record::{Build, Record, RecordedHost};
use super::stored::membership_of;
use crate::error::{Error, Result};
use crate::family::PerFamily;
use crate::inventory::{ByHost, Host, HostId, Inventory, Network};
use crate::names::{Arch, HostName};
use crate::playbook::pods;
use crate::probe::HostState;
use crate::probe::health::UnitState;

/// A host of the inventory that has answered, now or when the record was written.
#[derive(Clone, Debug)]
pub struct Member<'a> {
    pub id: HostId,
    pub name: HostName,
    pub node_ips: PerFamily<IpAddr>,
    pub arch: Arch,
    pub host: &'a Host,
    /// The host's probe results, or None if it did not answer: its state is then unknown, not empty.
    pub state: Option<&'a HostState>,
}

impl Member<'_> {
    /// The address of the primary family.
    pub fn node_ip(&self) -> IpAddr {
        self.node_ips.primary()
    }

    /// Whether the host has a new node address, to which the cluster has not followed it yet.
    pub fn has_moved(&self, record: &Record) -> bool {
        record.readdressed.contains(&self.name)
            || record.hosts.get(&self.name).is_some_and(|old| old.node_ips != self.node_ips)
    }

    /// An error if the host lacks one of the node addresses by which the cluster knows it.
    pub fn lost_address(&self) -> Option<Error> {
        let own = &self.state?.facts.addresses;
        let lost = self.node_ips.iter().find(|address| !own.contains(address))?;
        let error = Error::failed(format!("it has lost its node address {lost}"));
        Some(error.help("give it that address back, or name another as its `node_ip` and run `kpush up`"))
    }

    /// Whether one of the build's programs is installed on this host.
    pub fn has_any_of(&self, build: &Build) -> bool {
        let Some(state) = self.state else { return false };
        // A static pod has none of the build's files, and its image has the build's version.
        let is_its_pod = |(unit, live): (&String, &UnitState)| {
            let program = pods::component_of(unit).map(|component| pods::artifact_of(component).1);
            program.is_some_and(|program| build.files.values().any(|files| files.contains_key(program)))
                && live.version().is_some_and(|version| Some(version) == build.version)
        };
        state.programs.values().any(|(digest, _)| build.has(digest)) || state.health.units.iter().any(is_its_pod)
    }
}

/// The inventory's hosts as members, in its order. A host that has never answered is left out.
pub fn identify<'a>(
    inventory: &'a Inventory,
    states: &'a ByHost<Option<HostState>>,
    record: Option<&Record>,
) -> Result<Vec<Member<'a>>> {
    let (members, errors) = identify_each(inventory, states, record);
    Error::all(errors).map(|()| members)
}

/// Like [`identify`], but returns the hosts that could be identified together with the errors, instead of failing.
pub fn identify_each<'a>(
    inventory: &'a Inventory,
    states: &'a ByHost<Option<HostState>>,
    record: Option<&Record>,
) -> (Vec<Member<'a>>, Vec<Error>) {
    let (mut members, mut errors) = (Vec::new(), Vec::new());
    for (id, (host, state)) in states.of(&inventory.hosts).map(|(host, value)| (host.id(), (host, value))) {
        let member = match state {
            Some(state) => answered(id, host, state, &inventory.network, record).map(Some),
            None => Ok(remembered(host, record).map(|(name, recorded)| Member {
                id,
                name: name.clone(),
                node_ips: recorded.node_ips,
                arch: recorded.arch,
                host,
                state: None,
            })),
        };
        match member {
            Ok(member) => members.extend(member),
            Err(error) => errors.push(error.at(host.label())),
        }
    }
    let (mut names, mut addresses) = (BTreeMap::new(), BTreeMap::new());
    for member in &members {
        let address = &member.host.address;
        if let Some(other) = names.insert(&member.name, address) {
            errors.push(
                Error::failed(format!("{other} and {address} are both named {}", member.name))
                    .help("give each a `name` in the inventory"),
            );
        } else if let Some((other, shared)) =
            member.node_ips.iter().find_map(|ip| Some((addresses.insert(ip, &member.name)?, ip)))
        {
            errors.push(
                Error::failed(format!("{other} and {} both have the node address {shared}", member.name))
                    .help("list each machine once, or set `nodes` under [network] to the network that they share"),
            );
        }
    }
    (members, errors)
}

/// The record's entry for a host, by its name if the inventory gives one, or else by its address.
pub fn remembered<'a>(host: &Host, record: Option<&'a Record>) -> Option<(&'a HostName, &'a RecordedHost)> {
    let hosts = &record?.hosts;
    match &host.name {
        Some(name) => hosts.get_key_value(name),
        None => hosts.iter().find(|(_, recorded)| recorded.address == host.address),
    }
}

/// The member for a host that answered. Fails if its name or its node address cannot be told.
pub fn answered<'a>(
    id: HostId,
    host: &'a Host,
    state: &'a HostState,
    network: &Network,
    record: Option<&Record>,
) -> Result<Member<'a>> {
    // A host that is being wiped has lost its membership file, so the record's name for it is used.
    let leaving = remembered(host, record)
        .map(|(name, _)| name)
        .filter(|name| record.is_some_and(|record| record.leaving.contains(*name)));
    // The record's name also holds for a host that has the recorded node address. Otherwise a worker could take any
    // name by changing its hostname.
    let known = record.and_then(|record| {
        record.name_of(host).filter(|name| state.facts.addresses.contains(&record.hosts[*name].node_ip()))
    });
    let joined_as = membership_of(state)?.map(|membership| membership.host).or_else(|| leaving.or(known).cloned());
    let name =
        match (&host.name, joined_as) {
            (Some(name), Some(old)) if *name != old => {
                return Err(Error::failed(format!("the host at {} joined its cluster as {old}", host.address))
                    .help("a node cannot be renamed: check the name and the address in the inventory"));
            }
            (Some(name), _) => name.clone(),
            // A node keeps its name when the machine's hostname changes.
            (None, Some(old)) => old,
            (None, None) => state.facts.hostname.parse().map_err(|why| {
                Error::failed(format!("its hostname {why}")).help("give it a `name` in the inventory")
            })?,
        };
    let mut facts = state.facts.clone();
    facts.addresses.retain(|address| !state.floats(*address));
    // The next connection could reach another master, and the run's own hand-over would cut this one.
    let mut dialled = facts.dialled_addresses.iter().copied().chain(facts.dialled.parse().ok());
    if let Some(vip) = dialled.find(|address| state.floats(*address)) {
        return Err(Error::failed(format!("SSH reaches it at {vip}, which floats between the masters"))
            .help("list it by an address of its own"));
    }
    Ok(Member {
        id,
        node_ips: node_ips::choose(&name, host, (&facts, state.is_node()), network, record)?,
        name,
        arch: state.facts.arch,
        host,
        state: Some(state),
    })
}
