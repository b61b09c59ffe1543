//! Looks for live hosts that are in a cluster and not in its inventory. `restore` and `reset` act on the listed hosts
//! alone, so they are refused while the cluster lives on elsewhere.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use futures::future::{join_all, try_join};

use super::ProbeResults;
use crate::components::apiserver::{self, API_PORT};
use crate::components::kubelet;
use crate::error::{Error, Result};
use crate::host::{ClusterReader, HostReader};
use crate::inventory::{HostId, Inventory, Role};
use crate::names::HostName;
use crate::playbook::release::Release;
use crate::probe::health::{Check, HealthRequest};
use crate::probe::{BALANCER_PATHS, ETCD_DATA_PATH, HostState};
use crate::state::Member;
use crate::state::record::Record;
use crate::state::stored::{epoch_of, membership_of, record_on};

/// Hosts' names by their node addresses.
type Hosts = BTreeMap<IpAddr, String>;

/// The masters that a host follows, by its record or else by its balancer's file.
fn followed(state: &HostState) -> Hosts {
    if let Ok(Some(record)) = record_on(state) {
        return masters_of(&record);
    }
    let backend = |line: &str| {
        let (name, address) = line.trim().strip_prefix("server ")?.split_once(' ')?;
        Some((address.rsplit_once(':')?.0.parse().ok()?, name.parse::<HostName>().ok()?.to_string()))
    };
    let path = BALANCER_PATHS.into_iter().find(|path| state.content(path).is_some());
    path.into_iter().flat_map(|path| state.lines(path)).filter_map(backend).collect()
}

fn masters_of(record: &Record) -> Hosts {
    record.masters().map(|(name, host)| (host.node_ip(), name.to_string())).collect()
}

/// The names of the `hosts` that pass `check` for one of the `ports`, when it runs on the host `asker`.
async fn passing(
    fleet: &impl HostReader,
    asker: HostId,
    hosts: &Hosts,
    ports: &BTreeSet<u16>,
    check: impl Fn(SocketAddr) -> Check,
) -> Result<Vec<String>> {
    if hosts.is_empty() {
        return Ok(Vec::new());
    }
    let checks_of = |address: IpAddr| ports.iter().map(move |port| SocketAddr::new(address, *port)).map(&check);
    let checks = hosts.keys().copied().flat_map(checks_of).collect();
    let health = fleet.health(asker, &HealthRequest { checks, ..HealthRequest::default() }).await?;
    let passed = hosts.iter().filter(|(address, _)| checks_of(**address).any(|check| health.passes(&check)));
    Ok(passed.map(|(_, name)| name.clone()).collect())
}

/// The names of the `hosts` that answer `asker` on one of the ports, with a certificate from the cluster's authority.
async fn answering(
    fleet: &impl HostReader,
    asker: HostId,
    hosts: &Hosts,
    ports: &BTreeSet<u16>,
) -> Result<Vec<String>> {
    passing(fleet, asker, hosts, ports, |address| Check::Serves(format!("https://{address}"))).await
}

/// The names of the `masters` that are still masters and switched on. An API server that is down may be back in a
/// moment, so an answering kubelet counts too, unless its host is listed: that one has become a worker.
async fn living(
    inventory: &Inventory,
    fleet: &impl HostReader,
    probed: &ProbeResults,
    asker: HostId,
    masters: &Hosts,
) -> Result<Vec<String>> {
    // Every worker is asked about on every run, usually with no masters, and the ports take a pass over all hosts.
    if masters.is_empty() {
        return Ok(Vec::new());
    }
    let mut unlisted = masters.clone();
    unlisted
        .retain(|address, _| probed.states.values().flatten().all(|state| !state.facts.addresses.contains(address)));
    let (api_ports, kubelet_ports) = ([API_PORT].into(), kubelet::likely_ports(inventory));
    let (servers, kubelets) =
        try_join(answering(fleet, asker, masters, &api_ports), answering(fleet, asker, &unlisted, &kubelet_ports))
            .await?;
    Ok(BTreeSet::from_iter(servers.into_iter().chain(kubelets)).into_iter().collect())
}

/// The unlisted masters that listed hosts of the cluster follow. Fails if one of them still serves. A host whose files
/// name no masters is taken to follow `saved`.
async fn check_masters(
    inventory: &Inventory,
    fleet: &impl HostReader,
    probed: &ProbeResults,
    saved: &Hosts,
) -> Result<BTreeSet<String>> {
    let answered = || probed.states.of(&inventory.hosts).map(|(host, value)| (host.id(), (host, value)));
    let answered = || answered().filter_map(|(id, (host, state))| Some((id, host, state.as_ref()?)));
    let masters = || answered().filter(|(_, host, _)| host.role == Role::Master).map(|(_, _, state)| state);
    let listed: BTreeSet<&IpAddr> = masters().flat_map(|state| &state.facts.addresses).collect();
    let api_check = Check::api_server(&Release::of(&inventory.cluster.kubernetes));
    let endpoint =
        inventory.cluster.api_endpoint.as_ref().filter(|_| masters().all(|it| !it.health.passes(&api_check)));

    // Only hosts that have joined are asked, so that the real cluster never blocks a restore rehearsal on bare hosts.
    let members = answered().filter(|(_, _, state)| membership_of(state).is_ok_and(|joined| joined.is_some()));
    let asked = members.map(async |(id, host, state)| {
        let mut unlisted = Some(followed(state)).filter(|masters| !masters.is_empty()).unwrap_or_else(|| saved.clone());
        unlisted.retain(|address, _| !listed.contains(address));
        let mut serving =
            living(inventory, fleet, probed, id, &unlisted).await.map_err(|error| error.at(host.label()))?;
        if endpoint.is_some() && host.role == Role::Worker && serving.is_empty() {
            let (url, check) = (apiserver::url(inventory), Check::Serves(apiserver::url(inventory)));
            let health =
                fleet.health(id, &HealthRequest { checks: [check.clone()].into(), ..HealthRequest::default() }).await?;
            serving.extend(health.passes(&check).then(|| format!("a master behind {url}")));
        }
        Ok((unlisted, serving))
    });
    let (unlisted, serving): (Vec<Hosts>, Vec<Vec<String>>) = Error::gather(join_all(asked).await)?.into_iter().unzip();
    let serving = BTreeSet::from_iter(serving.concat());
    if serving.is_empty() {
        return Ok(unlisted.into_iter().flat_map(BTreeMap::into_values).collect());
    }
    Err(Error::failed("the listed hosts follow masters that still serve and that the inventory lacks")
        .evidence(format!("still serving: {}", Vec::from_iter(serving).join(", "))))
}

/// Refuses a restore that would take hosts away from masters that still serve. Returns the masters that it leaves out.
pub async fn check_restore(
    inventory: &Inventory,
    fleet: &impl HostReader,
    probed: &ProbeResults,
    saved: &Record,
) -> Result<BTreeSet<String>> {
    check_masters(inventory, fleet, probed, &masters_of(saved)).await.map_err(|error| {
        error.help(
            "list them too, or switch them off; to rehearse, use an inventory with none of the real cluster's hosts",
        )
    })
}

/// Refuses to move the only master to a new address while it still serves at the old one. The listed host is then a
/// copy, and taking the workers to it would lose all that has been written since the copy was made.
pub async fn check_move(inventory: &Inventory, fleet: &impl HostReader, probed: &ProbeResults) -> Result<()> {
    let masters = probed.stored.record.as_ref().map(masters_of).unwrap_or_default();
    let Some((address, name)) = masters.first_key_value().filter(|_| masters.len() == 1) else { return Ok(()) };
    let has_moved = |state: &HostState| {
        let joined = membership_of(state).ok().flatten();
        joined.is_some_and(|joined| joined.host.as_str() == name) && !state.facts.addresses.contains(address)
    };
    if !probed.states.values().flatten().any(has_moved) {
        return Ok(());
    }
    check_masters(inventory, fleet, probed, &masters).await.map(drop).map_err(|error| {
        error.help(format!("the listed {name} may be a copy: list the one at {address}, or switch that one off"))
    })
}

/// Refuses to found etcd for hosts that are nodes already. A master that has the keys, and has lost both the record and
/// its data, would otherwise pass for one of a cluster that is being installed.
pub fn check_founding(inventory: &Inventory, probed: &ProbeResults) -> Result<()> {
    let answered = || probed.states.of(&inventory.hosts).filter_map(|(host, state)| Some((host, state.as_ref()?)));
    let is_known = probed.stored.record.as_ref().is_some_and(|it| it.founded || it.restoring.is_some())
        || answered().any(|(_, state)| state.files.contains_key(ETCD_DATA_PATH));
    let Some((host, state)) = answered().find(|(_, state)| !is_known && state.is_node()) else { return Ok(()) };
    let error = Error::failed("it is a node of the cluster, and no master that answered has the cluster's record");
    let names = Vec::from_iter(followed(state).into_values()).join(", ");
    let whom = if names.is_empty() { "the cluster's masters" } else { &names };
    let help = format!("list {whom} under [masters] and bring them back; if they are lost, use `kpush restore FILE`");
    Err(probed.with_causes(error.at(host.label()).help(help)))
}

/// Leaves out each worker that follows living masters of another history than the listed ones. Those may be a restore
/// rehearsal or on old disks, and converging the worker would take it out of production.
pub async fn spare_workers(inventory: &Inventory, fleet: &impl HostReader, probed: &mut ProbeResults) {
    let Some(record) = &probed.stored.record else { return };
    let answered = |role: Role| {
        let hosts = probed.states.of(&inventory.hosts).filter(move |(host, _)| host.role == role);
        hosts.filter_map(|(host, state)| Some((host, state.as_ref()?)))
    };
    let listed: BTreeSet<&IpAddr> = answered(Role::Master).flat_map(|(_, state)| &state.facts.addresses).collect();
    let known: BTreeSet<&str> = record.hosts.keys().chain(&record.removed).map(HostName::as_str).collect();

    let asked = answered(Role::Worker).map(async |(host, state)| {
        let (is_behind, mut others) = (probed.stored.supersedes(state), followed(state));
        // A worker from a later restore is not left out, since its claim must stop the whole run.
        let is_of_this_epoch = record.founded && epoch_of(state) == Some(record.epoch);
        let is_doubtful = |name: &str| is_behind || (is_of_this_epoch && !known.contains(name));
        others.retain(|address, name| !listed.contains(address) && is_doubtful(name));
        let doubt = match living(inventory, fleet, probed, host.id(), &others).await.map(|names| names.join(", ")) {
            Err(error) => error,
            Ok(names) if names.is_empty() => return None,
            Ok(names) if others.keys().all(|address| masters_of(record).contains_key(address)) => {
                Error::failed(format!("it is from before a restore, and follows {names}, which the inventory lacks"))
                    .help(format!("list {names} under [masters] again, or update a stale checkout"))
            }
            Ok(names) if is_behind => Error::failed(format!("it is from before a restore, and still follows {names}"))
                .help("if the listed masters are a rehearsal, take this host out of their inventory; if not, switch off the old ones"),
            Ok(names) => Error::failed(format!("it follows {names}, which the listed masters do not know"))
                .help(format!("they may be on old disks: list {names} under [masters] to compare the two histories")),
        };
        Some((host.id(), doubt.at(host.label())))
    });
    for (id, error) in join_all(asked).await.into_iter().flatten() {
        probed.leave_out(id, error);
    }
}

/// Refuses a reset of part of a cluster whose other hosts are alive.
pub async fn check_reset(
    inventory: &Inventory,
    fleet: &(impl ClusterReader + HostReader),
    probed: &ProbeResults,
    members: &[Member<'_>],
) -> Result<()> {
    const HELP: &str = "check that every address in the inventory is of the cluster that you mean; to destroy that cluster, \
                        list all of its hosts, or switch the others off and wait a minute";
    let Some(record) = &probed.stored.record else {
        // A listed master that did not answer may be the one that still serves, so skip the check: a later reset wipes
        // it.
        let all_masters_answered = probed.silent.iter().all(|(id, _)| inventory.host(*id).role != Role::Master);
        let checked = if all_masters_answered {
            check_masters(inventory, fleet, probed, &Hosts::new()).await.map(drop)
        } else {
            Ok(())
        };
        return checked.map_err(|error| error.help(HELP));
    };
    // A copy of an inventory has the same names, so a name alone does not show that a host is listed.
    let is_listed = |name: &HostName, address: &str| {
        let has_joined = |state| membership_of(state).is_ok_and(|joined| joined.is_some());
        members.iter().any(|it| it.name == *name && (it.host.address == address || it.state.is_some_and(has_joined)))
    };
    let unlisted = record.hosts.iter().filter(|(name, host)| !is_listed(name, &host.address));
    let unlisted: Hosts = unlisted.map(|(name, host)| (host.node_ip(), name.to_string())).collect();
    if unlisted.is_empty() {
        return Ok(());
    }
    let asker =
        members.iter().find(|member| member.state.is_some_and(|state| record_on(state).is_ok_and(|it| it.is_some())));
    // An unlisted host may follow other masters: a rehearsal's record lists production's hosts, and an old master's
    // lists hosts that were restored without it. Those do not block the reset.
    let (mut own, mut others) = (Vec::from_iter(unlisted.values().cloned()), Vec::new());
    if let Some(asker) = asker {
        let ports = kubelet::likely_ports(inventory);
        let follows = |kubelet| Check::Follows { kubelet, epoch: record.epoch };
        own = passing(fleet, asker.id, &unlisted, &ports, follows).await?;
        others = answering(fleet, asker.id, &unlisted, &ports).await?;
        others.retain(|name| !own.contains(name));
    }
    let alive = match probed.cluster(inventory, fleet).await.api {
        Some(api) => {
            let is_ready = |name: &String| api.nodes.get(name).is_some_and(|node| node.ready);
            unlisted.into_values().filter(|name| is_ready(name) && !others.contains(name)).collect()
        }
        None => own,
    };
    if alive.is_empty() {
        return Ok(());
    }
    Err(Error::failed(format!("the cluster {} has live hosts that the inventory lacks", record.settings.name))
        .evidence(format!("alive: {}", alive.join(", ")))
        .help(HELP))
}
