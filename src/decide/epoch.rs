//! Decides the record that a restore starts from. Each restore begins a new epoch, higher than any that the hosts know,
//! so that a master from an earlier epoch is recognised as holding a history that has been given up.

use std::collections::BTreeSet;

use ipnet::IpNet;
use time::OffsetDateTime;

use super::{Overrides, hosts};
use crate::components::versions::{self, ETCD, KUBERNETES};
use crate::components::{network, pods};
use crate::error::{Error, Result};
use crate::family::Family;
use crate::inventory::{ByHost, Inventory, Role};
use crate::names::{Digest, HostName};
use crate::pki::keys::Keys;
use crate::playbook::pods::COMPONENTS;
use crate::probe::health::Check;
use crate::probe::objects::Objects;
use crate::probe::{ETCD_DATA_PATH, HostState, vip};
use crate::state::history::Side;
use crate::state::record::{Record, Restoring};
use crate::state::stored::{StoredState, epoch_of, proven_epoch, record_on};
use crate::state::{Member, identify};

/// The record with which to resume an unfinished restore of `snapshot`, if that restore reached a quorum and most
/// masters still have their data. Otherwise None: before its first quorum the restored etcd has taken no writes, so
/// starting afresh loses nothing.
pub fn under_way(stored: &StoredState, states: &ByHost<Option<HostState>>, snapshot: &Digest) -> Option<Record> {
    let mut record = stored.record.clone().filter(|record| record.founded)?;
    let current = || states.values().flatten().filter(|state| !stored.supersedes(state));
    if record.restoring.is_none() {
        // The earlier run may have written the revision that ends the restore to only some of the masters. Another
        // master's copy, one revision behind, then still describes the restore.
        let mut copies = current().filter_map(|state| record_on(state).ok()?);
        record.restoring = copies.find(|copy| copy.revision + 1 == record.revision)?.restoring;
        record.revision += 1;
    }
    let with_data = current().filter(|state| state.files.contains_key(ETCD_DATA_PATH)).count();
    let same = record.restoring.as_ref()?.snapshot == *snapshot;
    (same && with_data * 2 > record.masters().count()).then_some(record)
}

/// Makes the first record of a new epoch, whose masters are those of the inventory. `live` is the newest record that
/// the masters hold, and `saved` is the backup's.
pub fn begin(
    inventory: &Inventory,
    states: &ByHost<Option<HostState>>,
    (live, bindings): (Option<&Record>, Option<&Objects>),
    (keys, saved, snapshot): (&Keys, &Record, &Digest),
    overrides: &Overrides,
    now: OffsetDateTime,
) -> Result<Record> {
    // A restore takes etcd's data back in time but not the hosts, so the live record describes the hosts better.
    let mut record = live.unwrap_or(saved).clone();
    take_data_versions(&mut record, saved);
    // Data from within an adoption has kubeadm's objects and Secrets in the clear, so that adoption is owed again.
    record.adoption = saved.adoption.or(record.adoption);
    Error::all([KUBERNETES, ETCD].map(|name| readable(inventory, saved, name).err()).into_iter().flatten())?;

    let members = identify(inventory, states, Some(&record))?;
    // The live record may come from an old disk, or from a host on which an earlier backup was rehearsed. It then lacks
    // the revoked secrets and removed hosts that the backup knows of.
    if record.epoch != saved.epoch || record.revision < saved.revision {
        record.history.absorb(&saved.history);
        for name in saved.removed.iter().filter(|name| members.iter().all(|member| member.name != **name)) {
            record.hosts.remove(name);
            record.removed.insert(name.clone());
        }
    }
    let masters = members.iter().filter(|member| member.host.role == Role::Master);
    Error::all(masters.filter_map(|master| Some(master.lost_address()?.at(&master.name))))?;
    relist(&mut record, &members);
    // A restored etcd knows each master by the address that it has now.
    record.readdressed.retain(|name| record.hosts.get(name).is_some_and(|host| host.role == Role::Worker));
    // A restore must reach every host, and its snapshot knows nothing of today's cordons.
    record.maintenance.clear();
    record.changing_pool = hosts::changing_pool(&record, &members);
    record.changing_pool.retain(|name| record.hosts.contains_key(name));
    hosts::enrol(&mut record, &members, overrides)?;

    // The epoch is at least the Unix time, so that it also outranks an earlier restore that no host here knows of.
    let proven = states.values().flatten().filter_map(|state| proven_epoch(state, keys));
    let seen =
        proven.chain(record.discarded_epochs.iter().copied()).chain([record.epoch, saved.epoch]).max().unwrap_or(0);
    record.epoch = seen.saturating_add(1).max(now.unix_timestamp().unsigned_abs());
    record.founded = false;
    if record.masters().all(|(name, _)| record.snapshot_on(name).is_none()) {
        record.snapshot = None;
    }
    let known = saved.hosts.keys().chain(live.into_iter().flat_map(|live| live.hosts.keys()));
    let departed = known.filter(|name| !record.hosts.contains_key(*name)).cloned().collect();
    let kept = live.and_then(|live| match live.founded {
        true => states
            .values()
            .flatten()
            .any(|state| state.files.contains_key(ETCD_DATA_PATH))
            .then(|| kept_before(live.epoch)),
        false => live.restoring.as_ref()?.kept.clone(),
    });
    let drops_admins = keep_revocations(&mut record, (live, bindings), saved);
    record.restoring = Some(Restoring { snapshot: snapshot.clone(), departed, kept, from_master: None, drops_admins });
    Ok(record)
}

/// Decides which of the backup's administrators keep their rights: those that have them among today's `bindings`, or
/// without those, all that are not revoked. Only a record that is at least as new as the backup's can know of later
/// revocations, so without one nobody does. Returns whether that is the case.
fn keep_revocations(
    record: &mut Record,
    (live, bindings): (Option<&Record>, Option<&Objects>),
    saved: &Record,
) -> bool {
    let remembers = live.is_some_and(|live| (live.epoch, live.revision) >= (saved.epoch, saved.revision));
    let revoked = &mut record.revoked;
    revoked.absorb(&saved.revoked);
    match (remembers, bindings) {
        (false, _) => revoked.keep_only(&Objects::new(), record.epoch),
        (true, Some(bindings)) => revoked.keep_only(bindings, record.epoch),
        (true, None) => {
            revoked.before_epoch = revoked.before_epoch.max(saved.revoked.before_epoch);
            return revoked.before_epoch > saved.epoch && revoked.spared.is_empty();
        }
    }
    !remembers
}

/// Gives `record` the releases of Kubernetes and etcd that wrote the data which `source` describes.
pub fn take_data_versions(record: &mut Record, source: &Record) {
    for name in [KUBERNETES, ETCD] {
        record.components.remove(name);
        record.components.extend(source.components.get(name).map(|component| (name.to_owned(), component.clone())));
    }
}

/// The name of the backup that masters keep of this epoch when a restore ends it.
pub fn kept_before(epoch: u64) -> String {
    format!("before-restore-{epoch}")
}

/// Brings the record's hosts in line with the inventory: drops unlisted masters, and takes in the addresses and pod
/// ranges that hosts have got since the record was written.
fn relist(record: &mut Record, members: &[Member<'_>]) {
    let listed: BTreeSet<&HostName> = members.iter().map(|member| &member.name).collect();
    record.leaving.clear();
    record.hosts.retain(|name, host| host.role != Role::Master || listed.contains(name));
    let mut ranges = Vec::new();
    for (member, state) in members.iter().filter_map(|member| Some((member, member.state?))) {
        let range = record
            .settings
            .pods
            .try_map(|pods| range_in_use(member, members, pods).ok_or(()))
            .ok()
            .filter(|_| network::of(record.settings.engine).is_routed_by_kpush());
        record.hosts.retain(|name, host| match *name == member.name {
            true => range.is_none_or(|range| range == host.pod_ranges),
            // An unlisted host that has this member's address or pod range has been replaced by the member.
            false => {
                listed.contains(name)
                    || !(host.node_ips.shares_any(member.node_ips)
                        || range.is_some_and(|it| it.shares_any(host.pod_ranges)))
            }
        });
        match record.hosts.get_mut(&member.name) {
            // A restore makes etcd's members anew, so this is the one time that a master's address may change.
            Some(host) => host.node_ips = member.node_ips,
            None => ranges.extend(range.map(|range| (member, state, range))),
        }
    }
    // A host that joined after the backup keeps the range that its bridge has.
    for (member, state, range) in ranges {
        if record.hosts.values().all(|host| !host.pod_ranges.shares_any(range)) {
            record.hosts.insert(member.name.clone(), hosts::entry(member, &state.facts.dialled, range));
        }
    }
}

/// Refuses a restore if the inventory has another minor release of the component `name` than wrote the backup.
fn readable(inventory: &Inventory, saved: &Record, name: &str) -> Result<()> {
    let (Some(component), Some(wanted)) =
        (saved.components.get(name), versions::artifact(inventory, Some(saved), name).version)
    else {
        return Ok(());
    };
    let mut builds = [&component.current].into_iter().chain(&component.attempt);
    if builds
        .any(|build| build.version.as_ref().is_none_or(|had| (had.major, had.minor) == (wanted.major, wanted.minor)))
    {
        return Ok(());
    }
    let had = component.current.label();
    Err(Error::failed(format!("the backup was written by {name} {had}, and the inventory has {wanted}"))
        .help(format!("put {had} in the inventory, restore, and upgrade afterwards")))
}

/// The pod range that the host has on its bridge, or that a master routes to it. Other workers' routes are ignored, so
/// that one worker cannot renumber another.
fn range_in_use(member: &Member<'_>, members: &[Member<'_>], pods: IpNet) -> Option<IpNet> {
    // A host with none of the cluster's state is new, and any route to its address was meant for an earlier host.
    let own = member.state.filter(|state| epoch_of(state).is_some())?.facts.routes.iter();
    let masters = members.iter().filter(|peer| peer.host.role == Role::Master).filter_map(|peer| peer.state);
    let peers = masters.flat_map(|state| &state.facts.routes);
    let family = Family::of(pods);
    let address = member.node_ips.of(family)?;
    let routes = own.filter(|route| route.via.is_none()).chain(peers.filter(|route| route.via == Some(address)));
    routes.map(|route| route.to).find(|range| range.prefix_len() == family.node_prefix() && pods.contains(range))
}

/// Refuses to go on if a restore of these masters stopped before etcd had a quorum. A restore that was begun on other
/// hosts passes here, since it is handled as masters that hold different histories.
pub fn check(stored: &StoredState, sides: &[Side]) -> Result<()> {
    let Some(record @ Record { restoring: Some(restoring), founded: false, .. }) = &stored.record else {
        return Ok(());
    };
    let is_restored = |name: &String| record.masters().any(|(master, _)| master.as_str() == name);
    if sides.iter().flat_map(|side| side.hosts.values()).all(is_restored) {
        let undo = restoring.kept.iter().map(|name| format!("`kpush restore --from-master {name}` undoes it"));
        let error = undo.fold(Error::failed("a restore has begun and has not finished"), Error::evidence);
        return Err(error.help(format!("run {} again", restoring.command())));
    }
    Ok(())
}

/// Changes the probe results in `state` to how the master will look once its control plane is stopped and its etcd data
/// is set aside. `checks` are the health checks that will then fail.
pub fn foresee_stop(inventory: &Inventory, state: &mut HostState, checks: [Check; 2]) {
    state.files.remove(ETCD_DATA_PATH);
    state.health.failures.extend(checks.map(|check| (check, "it is stopped".to_owned())));
    let units = COMPONENTS.into_iter().flat_map(|name| [format!("{name}.service"), format!("{name}.pod")]);
    for name in units.chain(pods::may_be_on(inventory, state).then(|| "kubelet.service".to_owned())) {
        let unit = state.health.units.entry(name).or_default();
        (unit.active, unit.disabled, unit.running, unit.image) = ("inactive".to_owned(), true, None, None);
    }
    state.files.remove(vip::RUNNING_PATH);
    if let Some(unit) = state.health.units.get_mut(vip::UNIT) {
        (unit.active, unit.disabled) = ("inactive".to_owned(), true);
    }
    // Until its etcd is stopped, check-epoch.sh may find that the master was left out, and disable these too.
    for name in ["kubelet.service", "kube-proxy.service"] {
        state.health.units.entry(name.to_owned()).and_modify(|unit| unit.disabled = true);
    }
}
