//! Chooses the epoch that a run is planned in, and adjusts the probe results to it. A restore is an ordinary run,
//! planned from the backup's record and keys as if the masters had already been stopped.

use std::collections::{BTreeMap, BTreeSet};

use time::OffsetDateTime;

use super::{Options, ProbeResults};
use crate::backup::archive::{Backup, taken_at};
use crate::decide::epoch;
use crate::error::{Error, Result};
use crate::inventory::{Host, HostId, Inventory, Role};
use crate::pki::keys::Keys;
use crate::pki::rotation::KeyName;
use crate::plan::{Flag, Intent, RestoreSource, Source};
use crate::playbook::release::Release;
use crate::probe::health::Check;
use crate::probe::objects::Objects;
use crate::probe::{HostState, PKI_FOLDER};
use crate::state::encryption;
use crate::state::history::{self, Side};
use crate::state::record::FIRST_EPOCH;
use crate::state::stored::{StoredState, keys_on, membership_of, newest_keys, record_on};

/// The least by which a restore raises etcd's revision; `BUMP_A_SECOND` is added for each second of the backup's age.
/// It is far more than a cluster writes, so that the revision passes any that clients saw before the restore.
const BUMP: u64 = 1_000_000_000;
const BUMP_A_SECOND: u64 = 10_000;

/// Gives `probed` the stored state of the epoch that the run is planned in, and marks the masters that the run will
/// stop as stopped. Returns the snapshot to restore, if a restore begins with this run. `bindings` are the
/// ClusterRoleBindings that the cluster has before a restore, if its API can tell.
pub fn enter_epoch(
    inventory: &Inventory,
    probed: &mut ProbeResults,
    (options, bindings): (&Options, Option<&Objects>),
    now: OffsetDateTime,
) -> Result<Option<RestoreSource>> {
    let mut restore = None;
    match options.backup.as_deref() {
        Some(backup) => match epoch::under_way(&probed.stored, &probed.states, &backup.snapshot.digest) {
            Some(record) => probed.stored.record = Some(record),
            None => restore = Some(begin(inventory, probed, (options, bindings), backup, now)?),
        },
        None => {
            follow_one_history(inventory, probed, options)?;
            check_silent_masters(inventory, probed)?;
        }
    }
    let checks = [Check::Etcd, Check::api_server(&Release::of(&inventory.cluster.kubernetes))];
    for id in inventory.hosts.iter().filter(|host| host.role == Role::Master).map(Host::id) {
        let Some(state) = &mut probed.states[id] else { continue };
        if restore.is_some() || probed.stored.supersedes(state) || probed.stored.given_up.contains_key(&id) {
            epoch::foresee_stop(inventory, state, checks.clone());
        }
    }
    Ok(restore)
}

/// Where the masters disagree, makes `probed` go by the side that the operator keeps, or else refuses.
fn follow_one_history(inventory: &Inventory, probed: &mut ProbeResults, options: &Options) -> Result<()> {
    epoch::check(&probed.stored, &probed.sides)?;
    let newcomers = if options.intent == Intent::Add { options.newcomers.clone() } else { BTreeSet::new() };
    let is_discarded = |name: &str| options.allowed.has(Flag::Discard, name);
    let Some((kept, given_up)) = history::choose(&probed.sides, is_discarded, &newcomers)? else { return Ok(()) };
    let mut stored = StoredState::gather(inventory, &probed.states, kept.epoch)?;
    stored.given_up = masters_of(&given_up);
    stored.discarded_epochs.extend(given_up.iter().map(|side| side.epoch).filter(|epoch| *epoch > kept.epoch));
    // The newest record may come from a discarded side. It knows the hosts best, but the data's versions must come from
    // the side that is kept, whose history of secrets is merged in too.
    let own = kept.hosts.ids().filter_map(|id| record_on(probed.states[id].as_ref()?).ok()?);
    if let Some((record, own)) = stored.record.as_mut().zip(own.max_by_key(|record| record.revision)) {
        let newest = record.clone();
        epoch::take_data_versions(record, &own);
        record.history.absorb(&own.history);
        record.rotation = own.rotation;
        record.revision += u64::from(*record != newest);
    }
    // The data that is kept needs the keys of its own side, even if another has rotated since.
    if let Some(mut keys) = newest_keys(kept.hosts.ids().filter_map(|id| probed.states[id].as_ref()), kept.epoch) {
        let others = stored.given_up.keys().filter_map(|id| keys_on(probed.states[*id].as_ref()?).ok()?);
        Vec::from_iter(others.filter(|other| other.diverge_from(&keys))).iter().for_each(|other| keys.displace(other));
        stored.keys = Some(keys);
    }
    probed.stored = stored;
    Ok(())
}

/// Refuses to go by restored masters while a listed master that they do not know is silent. They may be a rehearsal, and
/// the silent one production. Any host that joined them would then stop it when it came back.
fn check_silent_masters(inventory: &Inventory, probed: &ProbeResults) -> Result<()> {
    let Some(record) = probed.stored.record.as_ref().filter(|record| record.epoch > FIRST_EPOCH) else { return Ok(()) };
    let mut silent = probed.unrecorded_masters(inventory);
    silent.retain(|label| record.removed.iter().all(|name| name.as_str() != label));
    if silent.is_empty() {
        return Ok(());
    }
    let (silent, restored) = (silent.join(", "), Vec::from_iter(record.masters().map(|(name, _)| name.as_str())));
    let error = Error::failed(format!("{silent} did not answer, and may hold another history than the other masters"))
        .evidence(format!("a restore has left the cluster with the masters {}", restored.join(", ")));
    Err(probed.with_causes(error).help(format!("bring back {silent}, or take that out of the inventory")))
}

/// Each master of these sides, with the names of all the masters on its side.
fn masters_of(sides: &[&Side]) -> BTreeMap<HostId, Vec<String>> {
    let masters = sides.iter().flat_map(|side| side.hosts.ids().map(move |id| (id, side)));
    masters.map(|(id, side)| (id, side.hosts.values().cloned().collect())).collect()
}

/// The backup's keys, made to outrank any others that a rotation has left on the masters.
fn restored_keys(probed: &ProbeResults, backup: &Backup, epoch: u64) -> Keys {
    let mut keys = backup.keys.clone();
    let live = probed.states.values().flatten().filter_map(|state| keys_on(state).ok()?);
    for other in live.filter(|other| other.diverge_from(&backup.keys)) {
        keys.displace(&other);
        keys.rotated.epoch = epoch;
    }
    // The snapshot may need any key that the backup's API servers had.
    let needed = backup.backup_secrets.encryption.as_deref().map(encryption::digests).unwrap_or_default();
    keys.rotated.displaced.retain(|digest| !needed.contains(digest));
    keys.rotated.epoch = keys.rotated.epoch.min(epoch);
    keys
}

/// Whether a host of the cluster trusts an authority that `keys` do not know. Once the masters are lost, only that is left
/// to show a rotation.
fn trusts_a_later_authority(probed: &ProbeResults, keys: &Keys) -> bool {
    let is_member = |state: &&HostState| membership_of(state).ok().flatten().is_some_and(|it| it.id == keys.id);
    let bundles = probed.states.values().flatten().filter(is_member);
    let mut bundles = bundles.filter_map(|state| state.text(&format!("{PKI_FOLDER}/ca.crt")));
    let known = keys.lineage();
    bundles.any(|bundle| known.iter().fold(bundle.to_owned(), |rest, own| rest.replace(own, "")).contains("-----BEGIN"))
}

fn begin(
    inventory: &Inventory,
    probed: &mut ProbeResults,
    (options, bindings): (&Options, Option<&Objects>),
    backup: &Backup,
    now: OffsetDateTime,
) -> Result<RestoreSource> {
    let (inventory, live) = (inventory, &probed.stored);
    let silent = probed.silent.iter().map(|(id, _)| inventory.host(*id)).filter(|host| host.role == Role::Master);
    let silent: Vec<String> = silent.map(Host::label).collect();
    if !silent.is_empty() {
        let error =
            Error::failed(format!("a restore needs every listed master, and {} did not answer", silent.join(", ")));
        return Err(probed.with_causes(error.help("list only the masters that the restored cluster is to have")));
    }
    let ids = live.keys.iter().map(|keys| &keys.id).chain(live.record.iter().map(|record| &record.id));
    if let Some(id) = ids.into_iter().find(|id| **id != backup.keys.id) {
        return Err(Error::failed("the masters belong to another cluster than the backup")
            .evidence(format!(
                "the masters have id {id}\nthe backup, of {}, has id {}",
                backup.manifest.cluster, backup.keys.id
            ))
            .help("check the file and the inventory; to restore onto these hosts, wipe them first"));
    }
    let saved = (&backup.keys, &backup.record, &backup.snapshot.digest);
    let mut record =
        epoch::begin(inventory, &probed.states, (live.record.as_ref(), bindings), saved, &options.overrides, now)?;
    let age = now.unix_timestamp().unsigned_abs().saturating_sub(taken_at(&backup.manifest).unwrap_or(u64::MAX));
    // Clients have also seen the revisions that restores since the backup added, so the bump must cover those too.
    let bump = BUMP + age * BUMP_A_SECOND + record.raised.saturating_sub(backup.record.raised);
    record.raised = backup.record.raised + bump;
    // Where the masters disagree, no single backup can undo this restore, so each side keeps a backup of its own.
    let mut rivals = history::rivals(&probed.sides);
    rivals.retain(|side| side.has_data);
    let given_up = masters_of(&rivals);
    if let Some(restoring) = &mut record.restoring {
        restoring.kept.take_if(|_| !given_up.is_empty());
        if let Source::Master { name, .. } = &backup.source {
            restoring.from_master = Some(name.clone());
        }
    }
    record.rotation = backup.record.rotation;
    let unrotated = match &live.keys {
        Some(live) => backup.keys.older_than(live),
        None => Vec::from_iter(trusts_a_later_authority(probed, &backup.keys).then_some(KeyName::KubernetesAuthority)),
    };
    let keys = Some(restored_keys(probed, backup, record.epoch));
    probed.stored = StoredState { record: Some(record), keys, given_up, unrotated, ..StoredState::default() };

    Ok(RestoreSource {
        source: backup.source.clone(),
        blob: backup.snapshot.clone(),
        taken: backup.manifest.taken.clone(),
        bump,
        backup_secrets: backup.backup_secrets.clone(),
    })
}
