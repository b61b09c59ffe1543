//! How the stored keys hold an old and a new key at once. Hosts' files follow from the keys alone, so each change here is
//! one that masters on either side of it can live with.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::keys::{self, Keys};
use crate::error::Result;
use crate::names::Digest;

/// A key that can be rotated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyName {
    EncryptionKey,
    ServiceAccountKey,
}

impl fmt::Display for KeyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::EncryptionKey => "encryption-key",
            Self::ServiceAccountKey => "service-account-key",
        })
    }
}

/// What rotations have added to the keys. It is empty, and not stored, until the first one.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rotated {
    /// Rises with each change of the keys, so that a master's stale copy is known.
    pub revision: u32,
    /// The epoch of the last restore that replaced other keys with these.
    pub epoch: u64,
    /// The generation of each key in use. One that is not listed is the first.
    generations: BTreeMap<KeyName, u32>,
    pub spare: Option<Spare>,
    /// The digests of the encryption keys that rotations have dropped.
    pub retired: BTreeSet<Digest>,
    /// The digests of the encryption keys of a history that a restore or `--discard` gave up.
    pub displaced: BTreeSet<Digest>,
    /// The digest of the first signing key, which goes on keying the history of tokens and Secrets.
    pub first_signing_key: Option<Digest>,
}

/// A key that is accepted and not used: the new one before the switch, and the old one after it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spare {
    pub key: KeyName,
    pub generation: u32,
    pub secret: String,
}

impl Rotated {
    pub fn is_never(&self) -> bool {
        *self == Self::default()
    }
}

impl Keys {
    pub fn generation(&self, key: KeyName) -> u32 {
        self.rotated.generations.get(&key).copied().unwrap_or(1)
    }

    /// The generation and the secret of the key in use, and then those of its spare.
    pub fn accepted(&self, key: KeyName) -> Vec<(u32, &str)> {
        let in_use = match key {
            KeyName::EncryptionKey => &self.encryption,
            KeyName::ServiceAccountKey => &self.service_accounts,
        };
        let spare = self.rotated.spare.iter().filter(|spare| spare.key == key);
        [(self.generation(key), in_use.as_str())]
            .into_iter()
            .chain(spare.map(|spare| (spare.generation, spare.secret.as_str())))
            .collect()
    }

    /// Makes a new key, which is accepted and not used yet.
    pub fn add_spare(&mut self, key: KeyName) -> Result<()> {
        let secret = match key {
            KeyName::EncryptionKey => keys::new_encryption_key()?,
            KeyName::ServiceAccountKey => keys::new_signing_key()?,
        };
        self.rotated.spare = Some(Spare { key, generation: self.generation(key).saturating_add(1), secret });
        self.revise();
        Ok(())
    }

    /// Puts the spare key to use, and keeps the one that was in use as the spare.
    pub fn switch(&mut self) {
        let Some(spare) = &mut self.rotated.spare else { return };
        let in_use = match spare.key {
            KeyName::EncryptionKey => &mut self.encryption,
            KeyName::ServiceAccountKey => {
                self.rotated.first_signing_key.get_or_insert_with(|| Digest::of(&self.service_accounts));
                &mut self.service_accounts
            }
        };
        std::mem::swap(in_use, &mut spare.secret);
        std::mem::swap(self.rotated.generations.entry(spare.key).or_insert(1), &mut spare.generation);
        self.revise();
    }

    pub fn drop_spare(&mut self) {
        let dropped = self.rotated.spare.take().filter(|spare| spare.key == KeyName::EncryptionKey);
        self.rotated.retired.extend(dropped.map(|spare| Digest::of(spare.secret)));
        self.revise();
    }

    /// Whether a rotation has made these keys differ from `other`.
    pub fn diverge_from(&self, other: &Self) -> bool {
        self != other && !(self.rotated.is_never() && other.rotated.is_never())
    }

    /// Makes these keys outrank `other`, whose history is given up, and notes its encryption keys as kpush's to remove.
    pub fn displace(&mut self, other: &Self) {
        let theirs = other.accepted(KeyName::EncryptionKey).into_iter().map(|(_, secret)| Digest::of(secret));
        self.rotated.displaced.extend(theirs.chain(&other.rotated.retired | &other.rotated.displaced));
        self.rotated.revision = self.rotated.revision.max(other.rotated.revision);
        self.revise();
    }

    /// The keys for which going from `live` to these would undo a rotation, or a part of one.
    pub fn older_than(&self, live: &Self) -> Vec<KeyName> {
        let is_older = |key: &KeyName| {
            let (own, theirs) = (self.accepted(*key), live.accepted(*key));
            let has_been_left = |it: &(u32, &str)| it.0 <= live.generation(*key) && !theirs.contains(it);
            self.generation(*key) < live.generation(*key) || own.iter().any(has_been_left)
        };
        [KeyName::EncryptionKey, KeyName::ServiceAccountKey].into_iter().filter(is_older).collect()
    }

    fn revise(&mut self) {
        self.format = keys::FORMAT;
        self.rotated.revision = self.rotated.revision.saturating_add(1);
    }
}
