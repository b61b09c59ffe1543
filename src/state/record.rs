//! The record: what the masters store about the cluster, so that no operator's machine has to. Keys that this kpush
//! does not know survive a rewrite.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use semver::Version;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::credentials::Revocations;
use super::rotation::Rotation;
use super::secret_history::History;
use crate::family::PerFamily;
use crate::inventory::{Engine, Host, Role, Source};
use crate::names::{Arch, Blob, Digest, HostName};
use crate::probe::unknown::{Unknown, keeps_unknown_keys};

/// The record's format. Format 2 adds keys, which a kpush that knows only format 1 would drop, and IPv6.
pub const FORMAT: u32 = 2;
pub const MEMBERSHIP_FORMAT: u32 = 1;
pub const FIRST_EPOCH: u64 = 1;
/// The highest value that a counter in a sound record has. No cluster gets near it, and adding to it cannot overflow
/// either kpush's numbers or etcd's signed ones.
pub const HIGHEST_COUNT: u64 = 1_000_000_000_000_000_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Record {
    pub format: u32,
    pub id: String,
    /// The epoch, which a restore raises. Of two copies, the one with the higher epoch and then revision is the newer.
    pub epoch: u64,
    #[serde(deserialize_with = "counter")]
    pub revision: u64,
    pub settings: Settings,
    /// etcd has had its first quorum, so no member may ever start empty again.
    pub founded: bool,
    pub hosts: BTreeMap<HostName, RecordedHost>,
    /// The hosts among `hosts` whose removal has begun.
    #[serde(default)]
    pub leaving: BTreeSet<HostName>,
    /// The hosts that have been removed. An inventory that still lists one is stale.
    #[serde(default)]
    pub removed: BTreeSet<HostName>,
    /// Whether any host has ever been added again after its removal.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_readmitted: bool,
    /// Whether kubelets reserve CPU and RAM for the system. A cluster that began without this must opt in, as it can
    /// push pods off a full node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reserves: bool,
    /// The hosts that have not passed the network check yet.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unchecked: BTreeSet<HostName>,
    /// The hosts whose node address has changed, and that the cluster does not know by the new one everywhere yet.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub readdressed: BTreeSet<HostName>,
    /// The hosts that are in maintenance. Runs leave them as they are, and count them as out of service.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub maintenance: BTreeSet<HostName>,
    /// The hosts that have changed their pool, and have not been drained and converged for that yet.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub changing_pool: BTreeSet<HostName>,
    /// The kinds of object, beyond the usual ones, among which kpush may have something to prune.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub kinds: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "History::is_empty")]
    pub history: History,
    #[serde(default, skip_serializing_if = "Revocations::is_empty")]
    pub revoked: Revocations,
    pub components: BTreeMap<String, Component>,
    pub images: Images,
    /// The names of the user's own playbooks.
    pub playbooks: BTreeSet<String>,
    /// The playbooks that were dropped while some host was away. Any later run takes them off a host that has them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub dropped_playbooks: BTreeSet<String>,
    /// The name of the masters' backup from before the latest upgrade. Format 1 had a bare snapshot's `host:path`.
    pub snapshot: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restoring: Option<Restoring>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rotation: Option<Rotation>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adoption: Option<Adoption>,
    /// Whether kubeadm made the cluster.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopted: bool,
    /// The later epochs that `--discard` gave up. A worker that still has one is brought back to the record's epoch,
    /// and is not taken as evidence of a newer restore.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub discarded_epochs: BTreeSet<u64>,
    #[serde(skip)]
    pub unknown: Unknown,
    /// How far restores have raised etcd's revision, in all.
    #[serde(default, deserialize_with = "counter")]
    pub raised: u64,
}

keeps_unknown_keys!(Record);

/// Reads a number that later runs add to. A copy with one that is too high is damaged, and must not outrank the others.
fn counter<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    let count = Some(u64::deserialize(input)?).filter(|count| *count <= HIGHEST_COUNT);
    count.ok_or_else(|| serde::de::Error::custom("a counter is too high"))
}

/// How far the adoption of kubeadm's cluster has got. The record has none once it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Adoption {
    /// Some hosts may still be kubeadm's, so the others do nothing that those would not understand.
    Hosts,
    /// Every host is kpush's. Secrets are still to be encrypted, and kubelets to be verified.
    Closing,
}

impl Adoption {
    pub const UNFINISHED: &str = "the adoption of this cluster has not finished";
    pub const ADVICE: &str = "run `kpush up --adopt`";
}

/// A restore that has not finished.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restoring {
    /// The digest of the snapshot that is being restored.
    pub snapshot: Digest,
    /// The Nodes that the snapshot has and the cluster does not.
    pub departed: BTreeSet<HostName>,
    /// The name of the masters' backup of what the restore replaces.
    #[serde(default)]
    pub kept: Option<String>,
    /// The name of the masters' backup that is being restored, or None for a file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_master: Option<String>,
    /// Whether all of the backup's administrators lose their bindings.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drops_admins: bool,
}

impl Restoring {
    /// The command that finishes this restore.
    pub fn command(&self) -> String {
        let source = self.from_master.as_ref().map_or("FILE".to_owned(), |name| format!("--from-master {name}"));
        format!("`kpush restore {source}`")
    }
}

/// What cannot change once the cluster is founded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub name: String,
    pub domain: String,
    pub engine: Engine,
    pub pods: PerFamily<IpNet>,
    pub services: PerFamily<IpNet>,
    /// The pod network's own fixed settings, by their keys.
    #[serde(flatten)]
    pub network: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecordedHost {
    pub address: String,
    /// The name or address that `address` resolved to in the SSH configuration of whoever added the host.
    pub dialled: String,
    #[serde(rename = "node_ip")]
    pub node_ips: PerFamily<IpAddr>,
    pub arch: Arch,
    pub role: Role,
    pub pool: Option<String>,
    /// The ranges of the host's pods. Under `routes` kpush allocates them. Otherwise they are the Node's, or the whole
    /// pod network while those are unknown.
    #[serde(rename = "pod_range")]
    pub pod_ranges: PerFamily<IpNet>,
}

impl RecordedHost {
    /// The address of the primary family, by which etcd and the balancers know the host.
    pub fn node_ip(&self) -> IpAddr {
        self.node_ips.primary()
    }
}

/// The builds of one artifact that the cluster runs, ran before, and is trying.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Component {
    pub current: Build,
    pub previous: Option<Build>,
    /// A build whose rollout began and has not passed its canary.
    pub attempt: Option<Build>,
    /// Whether `previous` is the build that a rollback abandoned, and so is nothing to go back to.
    pub rolled_back: bool,
    /// The builds of Kubernetes at which pools are held, or were until lately.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held: Vec<Build>,
}

/// One version of an artifact, with its files for each architecture.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Build {
    /// The version, or None for a path or URL to which the inventory gives none.
    pub version: Option<Version>,
    pub source: Source,
    pub files: BTreeMap<Arch, BTreeMap<String, Blob>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Images {
    pub pause: String,
    pub coredns: String,
    pub virtlet: String,
    /// The engine's image, under the engine's name, if it needs one.
    #[serde(flatten)]
    pub network: Map<String, Value>,
    /// The policy controller's image, or None unless kpush enforces NetworkPolicy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
}

/// The file on every host that says which cluster it belongs to, and under what name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub format: u32,
    pub id: String,
    pub cluster: String,
    pub host: HostName,
    /// The epoch of the last restore that reached the host, or None before the first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epoch: Option<u64>,
}

impl Record {
    pub fn network_image(&self) -> Option<&str> {
        self.images.network.get(self.settings.engine.name())?.as_str()
    }

    pub fn has_kubeadm_hosts(&self) -> bool {
        self.adoption == Some(Adoption::Hosts)
    }

    /// The epoch, or None if the cluster has never been restored.
    pub fn restored_epoch(&self) -> Option<u64> {
        Some(self.epoch).filter(|epoch| *epoch > FIRST_EPOCH)
    }

    /// How to get the data from before the latest upgrade, as a clause for an error.
    pub fn recovery_hint(&self) -> Option<String> {
        self.snapshot.as_ref().map(|name| match name.contains(':') {
            true => format!("etcd's snapshot from before the upgrade is {name}"),
            false => format!("with the old version in the inventory, `kpush restore --from-master {name}` goes back"),
        })
    }

    /// The `host:path` of a snapshot that format 1 recorded, if it is on this host.
    pub fn snapshot_on(&self, host: &HostName) -> Option<&str> {
        self.snapshot.as_deref().filter(|id| id.split_once(':').is_some_and(|(name, _)| name == host.as_str()))
    }

    /// The name under which the record has this host, if exactly one entry matches its role, its address, and its name
    /// if the inventory gives one.
    pub fn name_of(&self, host: &Host) -> Option<&HostName> {
        let is_it = |entry: &RecordedHost| entry.address == host.address && entry.role == host.role;
        let found = match &host.name {
            Some(name) => Vec::from_iter(self.hosts.get_key_value(name)),
            None => Vec::from_iter(&self.hosts),
        };
        let mut names = found.into_iter().filter(|(_, entry)| is_it(entry)).map(|(name, _)| name);
        names.next().filter(|_| names.next().is_none())
    }

    pub fn masters(&self) -> impl Iterator<Item = (&HostName, &RecordedHost)> {
        self.hosts.iter().filter(|(_, host)| host.role == Role::Master)
    }
}

impl Build {
    pub fn has(&self, digest: &Digest) -> bool {
        self.files.values().flat_map(BTreeMap::values).any(|blob| blob.digest == *digest)
    }

    /// Whether the builds differ in version or in a file. What only one of them knows is not compared.
    pub fn differs_from(&self, other: &Self) -> bool {
        let clash = self.files.iter().any(|(arch, files)| {
            let theirs = other.files.get(arch);
            files.iter().any(|(name, blob)| theirs.and_then(|files| files.get(name)).is_some_and(|their| their != blob))
        });
        clash || (self.version.is_some() && other.version.is_some() && self.version != other.version)
    }

    /// The version, or failing that the start of a digest.
    pub fn label(&self) -> String {
        let first = self.files.values().flat_map(BTreeMap::values).next();
        match (&self.version, first) {
            (Some(version), _) => version.to_string(),
            (None, Some(blob)) => format!("sha256:{}", blob.digest.short()),
            (None, None) => "unknown".to_owned(),
        }
    }
}

impl Component {
    pub fn build_with(&self, digest: &Digest) -> Option<&Build> {
        self.builds().find(|build| build.has(digest))
    }

    /// The build that a pool has if it is held at this version.
    pub fn build_of(&self, version: &Version) -> Option<&Build> {
        self.held.iter().chain(self.builds()).find(|build| build.version.as_ref() == Some(version))
    }

    fn builds(&self) -> impl Iterator<Item = &Build> {
        std::iter::once(&self.current).chain(&self.attempt).chain(&self.previous).chain(&self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::is_damaged;

    #[test]
    fn a_record_with_a_counter_that_could_overflow_is_damaged() {
        for key in ["revision", "raised"] {
            let is_damaged_at = |count: u64| {
                let mut record: Value =
                    serde_json::from_str(include_str!("../commands/tests/format-1/record.json")).unwrap();
                record[key] = count.into();
                is_damaged::<Record>(Some(record.to_string().as_bytes()), FORMAT)
            };
            assert_eq!([HIGHEST_COUNT, HIGHEST_COUNT + 1, u64::MAX].map(is_damaged_at), [false, true, true], "{key}");
        }
    }
}
