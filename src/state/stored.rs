//! Finds the cluster's record and keys among the masters' copies, and refuses to go on
//! wherever doing so could found a cluster twice.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use x509_parser::pem::parse_x509_pem;

use super::credentials::Revocations;
use super::other_installers;
use super::record::{self, Adoption, Membership, Record};
use crate::error::{Error, Result};
use crate::inventory::{ByHost, HostId, Inventory, Role};
use crate::pki::keys::{self, Keys};
use crate::pki::leaf::is_signed_by;
use crate::pki::rotation::KeyName;
use crate::probe::{HostState, KEYS_PATH, MEMBERSHIP_PATH, RECORD_PATH, read_stored};

/// The record and keys found on the masters that answered. Both are None for a cluster that does not exist yet.
#[derive(Clone, Default)]
pub struct StoredState {
    pub record: Option<Record>,
    pub keys: Option<Keys>,
    /// The masters whose history `--discard` or a restore gives up, each with the names of all masters on its side.
    pub given_up: BTreeMap<HostId, Vec<String>>,
    /// The epochs of the masters in `given_up`, where those are later than the record's.
    pub discarded_epochs: BTreeSet<u64>,
    /// The keys whose rotation the restore that begins with this run undoes.
    pub unrotated: Vec<KeyName>,
}

/// The certificate that a kubelet serves with. Only kpush issues it, so the epoch in it can be trusted.
pub const EPOCH_PROOF_PATH: &str = "/etc/kubernetes/pki/kubelet.crt";

/// The epoch in the host's kubelet certificate, if the cluster's authority signed that and it names one. A worker could
/// have made up an epoch in any other file.
pub fn proven_epoch(state: &HostState, keys: &Keys) -> Option<u64> {
    let trusted = keys.trusted(KeyName::KubernetesAuthority);
    let text =
        state.content(EPOCH_PROOF_PATH).filter(|text| trusted.iter().any(|it| is_signed_by(text, it.as_bytes())))?;
    let (_, pem) = parse_x509_pem(text).ok()?;
    let certificate = pem.parse_x509().ok()?;
    // Reject a certificate with a group: a kubelet can get one signed in system:nodes, with any OU that it likes.
    let subject = Some(certificate.subject()).filter(|subject| subject.iter_organization().next().is_none())?;
    subject.iter_organizational_unit().next()?.as_str().ok()?.strip_prefix("kpush-epoch-")?.parse().ok()
}

pub fn record_on(state: &HostState) -> Result<Option<Record>> {
    state.content(RECORD_PATH).map(|bytes| read_stored(RECORD_PATH, bytes, record::FORMAT)).transpose()
}

pub fn keys_on(state: &HostState) -> Result<Option<Keys>> {
    state.content(KEYS_PATH).map(|bytes| read_stored(KEYS_PATH, bytes, keys::FORMAT)).transpose()
}

/// The newest keys on these masters, for a cluster in this epoch. Keys of a later epoch are for other data, and so come last.
pub fn newest_keys<'a>(masters: impl Iterator<Item = &'a HostState>, epoch: u64) -> Option<Keys> {
    let copies = masters.filter_map(|state| {
        let (keys, own) = (keys_on(state).ok()??, epoch_of(state).unwrap_or(record::FIRST_EPOCH));
        let recorded = record_on(state).ok().flatten().map(|record| record.revision);
        Some(((own.max(keys.rotated.epoch) <= epoch, own, keys.rotated.revision, recorded), keys))
    });
    let mut copies = Vec::from_iter(copies);
    if copies.iter().any(|(_, keys)| !keys.rotated.is_never()) {
        copies.sort_by_key(|(rank, _)| Reverse(*rank));
    }
    copies.into_iter().next().map(|(_, keys)| keys)
}

pub fn membership_of(state: &HostState) -> Result<Option<Membership>> {
    state
        .content(MEMBERSHIP_PATH)
        .map(|bytes| read_stored(MEMBERSHIP_PATH, bytes, record::MEMBERSHIP_FORMAT))
        .transpose()
}

/// The epoch that the host last heard of, or none for a host that has never been a member.
pub fn epoch_of(state: &HostState) -> Option<u64> {
    #[derive(serde::Deserialize)]
    struct Dated {
        epoch: u64,
    }
    let recorded = state.content(RECORD_PATH).and_then(|bytes| serde_json::from_slice::<Dated>(bytes).ok());
    recorded.map(|dated| dated.epoch).or_else(|| Some(membership_of(state).ok()??.epoch.unwrap_or(record::FIRST_EPOCH)))
}

impl StoredState {
    pub fn has_kubeadm_hosts(&self) -> bool {
        self.record.as_ref().is_some_and(Record::has_kubeadm_hosts)
    }

    /// Refuses a command that would treat kubeadm's hosts as kpush's.
    pub fn check_adopted(&self) -> Result<()> {
        match self.has_kubeadm_hosts() {
            true => Err(Error::failed(Adoption::UNFINISHED).help(format!("{} first", Adoption::ADVICE))),
            false => Ok(()),
        }
    }

    /// Whether the cluster has been restored since this host last heard of it.
    pub fn supersedes(&self, state: &HostState) -> bool {
        self.record.as_ref().zip(epoch_of(state)).is_some_and(|(record, epoch)| epoch < record.epoch)
    }

    /// Picks the newest record and keys among the masters' copies. `states` has None for a host that did not
    /// answer. Records of an epoch after `latest` are ignored.
    pub fn gather(inventory: &Inventory, states: &ByHost<Option<HostState>>, latest: u64) -> Result<Self> {
        let mut stored = Self::default();
        let (mut ids, mut revoked) = (BTreeSet::new(), Revocations::default());
        for (host, state) in states.of(&inventory.hosts) {
            let Some(state) = state.as_ref().filter(|_| host.role == Role::Master) else {
                continue;
            };
            let at = |error: Error| error.at(host.label());
            ids.extend(keys_on(state).map_err(at)?.map(|keys| (keys.id, host.label())));
            if let Some(record) = record_on(state).map_err(at)? {
                ids.insert((record.id.clone(), host.label()));
                revoked.absorb(&record.revoked);
                let age = |record: &Record| (record.epoch, record.revision);
                if record.epoch <= latest && stored.record.as_ref().is_none_or(|newest| age(newest) < age(&record)) {
                    stored.record = Some(record);
                }
            }
        }
        if ids.first().map(|(id, _)| id) != ids.last().map(|(id, _)| id) {
            let lines: Vec<String> = ids.iter().map(|(id, host)| format!("{host}: cluster id {id}")).collect();
            return Err(Error::failed("the masters belong to different clusters")
                .evidence(lines.join("\n"))
                .help("check the masters' addresses in the inventory"));
        }
        // A revocation counts whichever master has it, even one whose copy is outranked or whose history is given up.
        if let Some(record) = &mut stored.record {
            record.revision += u64::from(record.revoked.absorb(&revoked));
        }
        let masters = states.of(&inventory.hosts).filter(|(host, _)| host.role == Role::Master);
        let epoch = stored.record.as_ref().map_or(latest, |record| record.epoch);
        stored.keys = newest_keys(masters.filter_map(|(_, state)| state.as_ref()), epoch);
        Ok(stored)
    }

    /// Refuses hosts that belong to another cluster, and refuses to make a new authority where an old one may exist.
    pub fn check_claims(&self, inventory: &Inventory, states: &ByHost<Option<HostState>>) -> Result<()> {
        if self.keys.is_none() && self.record.is_some() {
            return Err(Error::failed(format!("no master that answered has the cluster's keys in {KEYS_PATH}")).help(
                "bring back a master that has them, or use `kpush restore FILE`; new keys would lock every node out",
            ));
        }
        if self.keys.as_ref().zip(self.record.as_ref()).is_some_and(|(keys, it)| keys.rotated.epoch > it.epoch) {
            return Err(Error::failed("a restore has replaced the masters' keys, and has not finished")
                .help("run `kpush restore` again"));
        }
        let mut errors = Vec::new();
        for (id, (host, state)) in states.of(&inventory.hosts).map(|(host, value)| (host.id(), (host, value))) {
            let refusal = match state {
                Some(_) if self.given_up.contains_key(&id) => None,
                Some(state) => self.claim_on(state).err(),
                None => (host.role == Role::Master && self.record.as_ref().is_none_or(|record| !record.founded)).then(
                    || {
                        Error::failed("this master did not answer, so kpush cannot tell that there is no cluster yet")
                            .help("a first `up` needs every master")
                    },
                ),
            };
            errors.extend(refusal.map(|error| error.at(host.label())));
        }
        Error::all(errors)
    }

    /// The epoch that the host proves, if the masters have neither reached it nor given it up.
    fn later_epoch_of(&self, state: &HostState) -> Option<u64> {
        let (epoch, record) = (proven_epoch(state, self.keys.as_ref()?)?, self.record.as_ref()?);
        let discarded = self.discarded_epochs.contains(&epoch) || record.discarded_epochs.contains(&epoch);
        (epoch > record.epoch && !discarded).then_some(epoch)
    }

    /// Refuses a host that belongs to another cluster, or to a later history of this one.
    pub fn claim_on(&self, state: &HostState) -> Result<()> {
        let ours = self.keys.as_ref().map(|keys| &keys.id);
        match membership_of(state)? {
            Some(membership) if Some(&membership.id) == ours => match (self.later_epoch_of(state), &self.record) {
                (Some(epoch), Some(record)) => {
                    Err(Error::failed("this host has been through a restore that the inventory's masters were left out of")
                        .evidence(format!("it has epoch {epoch}, and they have {}", record.epoch))
                        .help("if this checkout is stale, update it, so that it lists the restored masters; if that restore was a rehearsal, wipe the host with `kpush reset` and the rehearsal's inventory"))
                }
                _ => Ok(()),
            },
            Some(membership) => Err(Error::failed(format!(
                "this host belongs to the cluster {} with id {}",
                membership.cluster, membership.id
            ))
            .evidence(match ours {
                Some(id) => format!("the masters have id {id}"),
                None => "none of the inventory's masters has that cluster's keys".to_owned(),
            })
            .help(match ours {
                Some(_) => "check the inventory's addresses, or reinstall the host",
                None => "check the inventory's addresses; if that cluster's masters are lost, `kpush restore FILE` rebuilds them",
            })),
            // A host without a membership file is still kpush's if it has the keys or a kubelet stamp.
            None if state.files.contains_key(KEYS_PATH) || state.stamps.contains_key("kubelet") => Ok(()),
            // `up --adopt` finds out whether it is of this cluster, and no other command changes hosts until then.
            None if self.has_kubeadm_hosts() && state.files.contains_key(other_installers::KUBEADM_TRACE) => Ok(()),
            None => other_installers::check(state),
        }
    }
}
