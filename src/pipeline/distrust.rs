//! Handles hosts whose kpush files cannot be believed, so that one bad host does not stop the run. A damaged file
//! counts as missing, and `up` writes it again. A worker that contradicts the record, or cannot join, is left out.

use crate::error::{Error, Result};
use crate::inventory::{Host, Inventory, Role};
use crate::names::HostName;
use crate::pki::keys::{self, Keys};
use crate::probe::reboot::{self, Mark};
use crate::probe::{HostState, KEYS_PATH, MEMBERSHIP_PATH, RECORD_PATH, is_damaged};
use crate::state::members;
use crate::state::record::{self, Membership, Record};
use crate::state::stored::{StoredState, membership_of};

/// Removes damaged copies of the record, the keys and the reboot mark from `state`, and returns their paths.
pub fn drop_damaged_copies(state: &mut HostState) -> Vec<&'static str> {
    let damaged = [
        (RECORD_PATH, is_damaged::<Record>(state.content(RECORD_PATH), record::FORMAT)),
        (KEYS_PATH, is_damaged::<Keys>(state.content(KEYS_PATH), keys::FORMAT)),
        (reboot::PATH, is_damaged::<Mark>(state.content(reboot::PATH), reboot::FORMAT)),
    ];
    let paths = Vec::from_iter(damaged.into_iter().filter(|(_, damaged)| *damaged).map(|(path, _)| path));
    state.files.retain(|path, _| !paths.contains(&path.as_str()));
    paths
}

/// Removes a damaged membership file from `state`, and returns its path. Call it only for a host that is in the record:
/// on any other, the file may be another cluster's.
pub fn drop_damaged_membership(state: &mut HostState) -> Option<&'static str> {
    is_damaged::<Membership>(state.content(MEMBERSHIP_PATH), record::MEMBERSHIP_FORMAT).then(|| {
        state.files.remove(MEMBERSHIP_PATH);
        MEMBERSHIP_PATH
    })
}

/// Fails if the host, which the record has as the worker `name`, says that it is something else.
pub fn check_worker(record: &Record, listed: &[Host], name: &HostName, state: &HostState) -> Result<()> {
    // Workers that the inventory gives no names may swap addresses. Each keeps the name that it joined under.
    let is_unnamed = |name: &HostName| {
        listed.iter().any(|host| host.role == Role::Worker && host.name.is_none() && record.name_of(host) == Some(name))
    };
    let may_be = |other: &HostName| other == name || (is_unnamed(name) && is_unnamed(other));
    if let Some(joined) = membership_of(state)?.filter(|joined| joined.id != record.id || !may_be(&joined.host)) {
        let (host, cluster, id) = (joined.host, joined.cluster, joined.id);
        return Err(Error::failed(format!(
            "the host at its address is {host} of the cluster {cluster:?} with id {id:?}"
        ))
        .help("check the inventory's addresses, or reinstall the host"));
    }
    let is_master_address =
        |(_, master): &(_, &record::RecordedHost)| state.facts.addresses.contains(&master.node_ip());
    let has_moved = record.hosts.iter().any(|(own, it)| own == name && !state.facts.addresses.contains(&it.node_ip()));
    match record.masters().find(is_master_address).filter(|_| has_moved) {
        Some((master, _)) => Err(Error::failed(format!("it has taken the node address of {master}"))),
        None => Ok(()),
    }
}

/// Fails if a host that has never joined is another installer's, or can be given no name or no node address.
pub fn check_newcomer(stored: &StoredState, inventory: &Inventory, host: &Host, state: &HostState) -> Result<()> {
    if state.files.contains_key(MEMBERSHIP_PATH) || state.is_node() {
        return Ok(());
    }
    stored.claim_on(state)?;
    members::answered(host.id(), host, state, &inventory.network, stored.record.as_ref()).map(drop)
}

/// Whether a run goes on without `host` if it refuses the probe. That holds for any worker once there is a cluster.
pub fn may_be_left_out(record: &Record, host: &Host) -> bool {
    host.role == Role::Worker && (record.founded || record.name_of(host).is_some())
}
