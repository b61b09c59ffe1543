//! How the stored keys hold an old and a new key at once. Hosts' files follow from the keys alone, so each change here is
//! one that hosts on either side of it can live with.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::keys::{self, Keys, Pair};
use crate::error::Result;
use crate::names::Digest;

/// What can be rotated: one key, or the three authorities together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyName {
    EncryptionKey,
    ServiceAccountKey,
    KubernetesAuthority,
    EtcdAuthority,
    FrontProxyAuthority,
    Authorities,
}

impl KeyName {
    /// The single keys that this name stands for.
    pub fn parts(self) -> Vec<Self> {
        match self {
            Self::Authorities => vec![Self::KubernetesAuthority, Self::EtcdAuthority, Self::FrontProxyAuthority],
            single => vec![single],
        }
    }

    pub fn has(self, part: Self) -> bool {
        self.parts().contains(&part)
    }

    pub fn is_authority(self) -> bool {
        !matches!(self, Self::EncryptionKey | Self::ServiceAccountKey)
    }

    /// The words that name it after `kpush rotate`.
    pub fn arguments(self) -> &'static str {
        match self {
            Self::EncryptionKey => "encryption-key",
            Self::ServiceAccountKey => "service-account-key",
            Self::KubernetesAuthority => "authority kubernetes",
            Self::EtcdAuthority => "authority etcd",
            Self::FrontProxyAuthority => "authority front-proxy",
            Self::Authorities => "authority",
        }
    }
}

impl fmt::Display for KeyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Authorities { "authorities" } else { self.arguments() })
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
    pub spares: BTreeMap<KeyName, Spare>,
    /// Between the stages `trust` and `switch` of an authority, the Unix time since which every host has trusted the new one.
    pub trusted_since: Option<i64>,
    /// The digests of the encryption keys that rotations have dropped.
    pub retired: BTreeSet<Digest>,
    /// The digests of the encryption keys of a history that a restore or `--discard` gave up.
    pub displaced: BTreeSet<Digest>,
    /// The certificates of the cluster's former Kubernetes authorities. They are not trusted, and only show that an old
    /// kubeconfig was for this cluster.
    former: BTreeSet<String>,
    /// The digest of the first signing key, which goes on keying the history of tokens and Secrets.
    pub first_signing_key: Option<Digest>,
}

/// A key that is accepted and not used: the new one before the switch, and the old one after it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spare {
    pub generation: u32,
    pub secret: String,
    /// An authority's certificate. It is empty for the other keys.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub certificate: String,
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

    pub fn authority(&self, key: KeyName) -> &Pair {
        match key {
            KeyName::EtcdAuthority => &self.etcd,
            KeyName::FrontProxyAuthority => &self.front_proxy,
            _ => &self.kubernetes,
        }
    }

    /// The generation and the secret of the key in use, and then those of its spare.
    pub fn accepted(&self, key: KeyName) -> Vec<(u32, &str)> {
        let in_use = match key {
            KeyName::EncryptionKey => &self.encryption,
            KeyName::ServiceAccountKey => &self.service_accounts,
            authority => &self.authority(authority).key,
        };
        let spare = self.rotated.spares.get(&key).map(|spare| (spare.generation, spare.secret.as_str()));
        [(self.generation(key), in_use.as_str())].into_iter().chain(spare).collect()
    }

    /// The certificate of the authority in use, and then that of its spare.
    pub fn trusted(&self, authority: KeyName) -> Vec<&str> {
        let spare = self.rotated.spares.get(&authority).map(|spare| spare.certificate.as_str());
        [self.authority(authority).certificate.as_str()].into_iter().chain(spare).collect()
    }

    /// The certificate of every Kubernetes authority that the cluster has or has had.
    pub fn lineage(&self) -> Vec<String> {
        let trusted = self.trusted(KeyName::KubernetesAuthority).into_iter().map(str::to_owned);
        trusted.chain(self.rotated.former.iter().cloned()).collect()
    }

    /// The authority that signs people's certificates. From the pause on that is the new one, so that they outlast the
    /// rotation.
    pub fn for_people(&self) -> Pair {
        let new = self.rotated.trusted_since.and(self.rotated.spares.get(&KeyName::KubernetesAuthority));
        let pair = |spare: &Spare| Pair { certificate: spare.certificate.clone(), key: spare.secret.clone() };
        new.map_or_else(|| self.kubernetes.clone(), pair)
    }

    /// Makes new keys, which are accepted and not used yet.
    pub fn add_spares(&mut self, name: KeyName, now: OffsetDateTime) -> Result<()> {
        for key in name.parts() {
            let generation = self.generation(key).saturating_add(1);
            // Some clients tell the authorities in a bundle apart only by their names.
            let authority =
                |stem| keys::authority(&format!("{stem}-{generation}"), now).map(|it| (it.key, it.certificate));
            let (secret, certificate) = match key {
                KeyName::EncryptionKey => (keys::new_encryption_key()?, String::new()),
                KeyName::ServiceAccountKey => (keys::new_signing_key()?, String::new()),
                KeyName::EtcdAuthority => authority(keys::ETCD_NAME)?,
                KeyName::FrontProxyAuthority => authority(keys::FRONT_PROXY_NAME)?,
                _ => authority(keys::KUBERNETES_NAME)?,
            };
            self.rotated.spares.insert(key, Spare { generation, secret, certificate });
        }
        self.revise();
        Ok(())
    }

    /// Notes that every host trusts the new authorities.
    pub fn pause(&mut self, since: i64) {
        self.rotated.trusted_since = Some(since);
        self.revise();
    }

    /// Puts the spare keys to use, and keeps those that were in use as the spares.
    pub fn switch(&mut self) {
        for (key, spare) in &mut self.rotated.spares {
            let (secret, certificate) = match key {
                KeyName::EncryptionKey => (&mut self.encryption, None),
                KeyName::ServiceAccountKey => {
                    self.rotated.first_signing_key.get_or_insert_with(|| Digest::of(&self.service_accounts));
                    (&mut self.service_accounts, None)
                }
                KeyName::EtcdAuthority => (&mut self.etcd.key, Some(&mut self.etcd.certificate)),
                KeyName::FrontProxyAuthority => (&mut self.front_proxy.key, Some(&mut self.front_proxy.certificate)),
                _ => (&mut self.kubernetes.key, Some(&mut self.kubernetes.certificate)),
            };
            std::mem::swap(secret, &mut spare.secret);
            if let Some(certificate) = certificate {
                std::mem::swap(certificate, &mut spare.certificate);
            }
            std::mem::swap(self.rotated.generations.entry(*key).or_insert(1), &mut spare.generation);
        }
        self.rotated.trusted_since = None;
        self.revise();
    }

    pub fn drop_spares(&mut self) {
        let mut dropped = std::mem::take(&mut self.rotated.spares);
        self.rotated.retired.extend(dropped.remove(&KeyName::EncryptionKey).map(|spare| Digest::of(spare.secret)));
        self.rotated.former.extend(dropped.remove(&KeyName::KubernetesAuthority).map(|spare| spare.certificate));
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
        let own = self.lineage();
        self.rotated.former.extend(other.lineage().into_iter().filter(|theirs| !own.contains(theirs)));
        self.rotated.revision = self.rotated.revision.max(other.rotated.revision);
        self.revise();
    }

    /// The keys for which going from `live` to these would undo a rotation, or a part of one.
    pub fn older_than(&self, live: &Self) -> Vec<KeyName> {
        let is_older = |key: &KeyName| {
            let (own, theirs) = (self.accepted(*key), live.accepted(*key));
            let has_been_left = |it: &(u32, &str)| it.0 <= live.generation(*key) && !theirs.contains(it);
            // People have had certificates of the new authority since the pause.
            let is_in_peoples_hands = *key == KeyName::KubernetesAuthority
                && live.rotated.trusted_since.is_some()
                && theirs.iter().any(|it| !own.contains(it));
            self.generation(*key) < live.generation(*key) || own.iter().any(has_been_left) || is_in_peoples_hands
        };
        let all = [KeyName::EncryptionKey, KeyName::ServiceAccountKey, KeyName::Authorities];
        all.into_iter().flat_map(KeyName::parts).filter(is_older).collect()
    }

    fn revise(&mut self) {
        self.format = keys::FORMAT;
        self.rotated.revision = self.rotated.revision.saturating_add(1);
    }
}
