//! Decides the next record and keys from the stored state, the probe results and the time. Whatever is still valid is
//! kept: a cluster is never founded twice, and no host is renumbered.

pub mod epoch;
mod held;
pub mod hosts;
pub mod rotation;
pub mod settings;

use std::collections::{BTreeMap, BTreeSet};

use semver::Version;
use serde_json::Map;
use time::OffsetDateTime;

use crate::components::defaults::{self, COREDNS, DEFAULT_VIRTLET, PAUSE, POLICY};
use crate::components::network;
use crate::components::runtime::containerd;
use crate::components::versions::{self, Move};
use crate::error::{Error, Result};
use crate::inventory::{Engine, Inventory, Role, Runtime};
use crate::kubeadm::takeover::is_untouched;
use crate::names::HostName;
use crate::pki::keys::Keys;
use crate::playbook::release::{Generation, Release};
use crate::playbook::{Library, Origin};
use crate::probe::cluster::ClusterState;
use crate::probe::unknown::Unknown;
use crate::probe::{ETCD_DATA_PATH, RECORD_PATH};
use crate::state::record::{self, Adoption, Build, Images, Record, Settings};
use crate::state::rotation::Rotation;
use crate::state::stored::StoredState;
use crate::state::{Member, secret_history};

/// The refusals that the operator has overridden, each with its own flag.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub downgrade: Downgrade,
    pub dropped_playbooks: BTreeSet<String>,
    /// Removed hosts that may come back.
    pub readmitted: BTreeSet<HostName>,
    /// The hosts that this run removes.
    pub leaving: BTreeSet<HostName>,
    pub check: Check,
    /// Whether kubeadm's hosts may be taken over.
    pub adopt: bool,
}

/// Whether new nodes must pass the test of the pod network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Check {
    #[default]
    Network,
    Skip,
}

/// Whether a component may go back to an older version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Downgrade {
    #[default]
    Refused,
    /// Allowed to the recorded previous build, but never back past a release that may have changed stored data.
    Rollback,
    Allowed,
}

impl From<bool> for Downgrade {
    fn from(allowed: bool) -> Self {
        if allowed { Self::Allowed } else { Self::Refused }
    }
}

/// The keys, record and version changes that a run is planned from.
pub struct Decided {
    pub keys: Keys,
    /// The record as it stands before any host changes, so without `moves`.
    pub record: Record,
    /// `record` without the hosts that this run removes. Hosts' files are rendered from this one.
    pub after_removals: Record,
    /// The components that this run takes from one build to another.
    pub moves: Vec<Move>,
    /// The artifacts whose files stay the same but get another version in `record`.
    pub relabelled: Vec<String>,
    /// The masters whose history the operator gives up, each with the names of all masters that share that history.
    pub given_up: BTreeMap<HostName, Vec<String>>,
}

/// Decides the next record and keys, or returns the reasons why the inventory cannot be applied to this cluster.
pub fn decide(
    inventory: &Inventory,
    library: &Library,
    members: &[Member<'_>],
    stored: &StoredState,
    (builds, held): (&BTreeMap<String, Build>, &BTreeMap<Version, Build>),
    overrides: &Overrides,
    now: OffsetDateTime,
) -> Result<Decided> {
    let keys = match &stored.keys {
        Some(keys) => keys.clone(),
        None => Keys::generate(now)?,
    };
    let settings = Settings::of(inventory);
    let has_data = |member: &Member<'_>| member.state.is_some_and(|state| state.files.contains_key(ETCD_DATA_PATH));
    let begun = members.iter().any(|member| member.host.role == Role::Master && has_data(member));
    // Until etcd has run, the record of an unfinished install is ignored, so the inventory may be corrected freely.
    let old = stored.record.as_ref().filter(|record| record.founded || begun || record.restoring.is_some());
    let release = Release::of(&inventory.cluster.kubernetes);
    let adopts = overrides.adopt && stored.record.is_none();
    let mut record = old.cloned().unwrap_or_else(|| Record {
        format: record::FORMAT,
        id: keys.id.clone(),
        epoch: record::FIRST_EPOCH,
        revision: stored.record.as_ref().map_or(0, |record| record.revision),
        settings: settings.clone(),
        founded: adopts,
        hosts: BTreeMap::new(),
        leaving: BTreeSet::new(),
        removed: BTreeSet::new(),
        has_readmitted: false,
        reserves: !adopts,
        unchecked: BTreeSet::new(),
        readdressed: BTreeSet::new(),
        maintenance: BTreeSet::new(),
        changing_pool: BTreeSet::new(),
        kinds: BTreeSet::new(),
        history: secret_history::History::default(),
        revoked: Default::default(),
        components: BTreeMap::new(),
        images: Images {
            pause: defaults::image(PAUSE, release.minor, &inventory.pinned),
            coredns: defaults::image(COREDNS, release.minor, &inventory.pinned),
            virtlet: DEFAULT_VIRTLET.to_owned(),
            network: Map::new(),
            policy: None,
        },
        playbooks: BTreeSet::new(),
        dropped_playbooks: BTreeSet::new(),
        snapshot: None,
        restoring: None,
        rotation: None,
        adoption: adopts.then_some(Adoption::Hosts),
        adopted: adopts,
        discarded_epochs: BTreeSet::new(),
        unknown: Unknown::default(),
        raised: 0,
    });
    record.format = record::FORMAT;
    record.rotation = Rotation::of(&keys, record.rotation);
    record.discarded_epochs.extend(&stored.discarded_epochs);
    if old.is_none() && begun && !adopts {
        return Err(Error::failed("the masters have etcd's data but none has the cluster's record").help(format!(
            "put a copy back at {}, or use `kpush restore FILE`; without it kpush would renumber the nodes' pod ranges",
            RECORD_PATH
        )));
    }

    let mut errors: Vec<Error> = record.settings.unchanged(inventory).err().into_iter().collect();
    record.changing_pool = hosts::changing_pool(&record, members);
    errors.extend(hosts::enrol(&mut record, members, overrides).err());
    if old.is_some_and(|old| !old.founded && !old.masters().eq(record.masters())) {
        errors.push(
            Error::failed("etcd is being founded by other masters than the inventory lists")
                .help("finish the first `up` with the masters that it began with; or, as etcd holds nothing yet, stop it and delete /var/lib/etcd on each of them"),
        );
    }
    errors.extend(playbooks(&mut record, library, members, overrides).err());
    images(&mut record.images, inventory, old);
    record.images.policy = policy_image(inventory, old);
    owe_checks(&mut record, members, overrides);

    // While a master is kubeadm's, the inventory is held to the releases that it runs, so its programs may be corrected.
    let is_kubeadms = |it: &Member<'_>| it.host.role == Role::Master && it.state.is_some_and(is_untouched);
    if !record.founded || (record.has_kubeadm_hosts() && members.iter().any(is_kubeadms)) {
        record.components.retain(|name, _| !builds.contains_key(name));
    }
    let (moves, relabelled) = versions::absorb(&mut record.components, builds);
    for step in &moves {
        let checked = step.check().map_err(|error| with_snapshot(error, &record));
        errors.extend(checked.and_then(|()| forwards(step, overrides)).err());
    }
    errors.extend(held::enrol(&mut record, inventory, members, (held, &moves), overrides).err());
    // Check containerd against Kubernetes only on an install or a minor upgrade, because a cluster that already runs an
    // unsupported pair must stay manageable.
    let pair_is_new =
        !record.founded || moves.iter().any(|step| step.name == versions::KUBERNETES && step.changes_stored_data());
    if pair_is_new && inventory.hosts.iter().any(|host| host.runtime == Runtime::Containerd) {
        let containerd = versions::artifact(inventory, old, "containerd").version;
        errors.extend(containerd.and_then(|version| containerd::check_version(release.minor, &version).err()));
    }
    if overrides.downgrade != Downgrade::Allowed {
        errors.extend(builds.iter().filter_map(|(name, build)| abandoned(&record, members, name, build).err()));
    }
    Error::all(errors)?;

    if stored.record.as_ref() != Some(&record) {
        // A drop that every host has seen is forgotten only when the record is written anyway.
        let may_have = |member: &Member<'_>, name: &String| member.state.is_none_or(|it| it.stamps.contains_key(name));
        record.dropped_playbooks.retain(|name| members.iter().any(|member| may_have(member, name)));
        record.revision += 1;
    }
    let mut after_removals = record.clone();
    after_removals.removed.extend(overrides.leaving.iter().filter(|name| record.hosts.contains_key(*name)).cloned());
    after_removals.hosts.retain(|name, _| !overrides.leaving.contains(name));
    let given_up = members.iter().filter_map(|it| Some((it.name.clone(), stored.given_up.get(&it.id)?.clone())));
    Ok(Decided { keys, record, after_removals, moves, relabelled, given_up: given_up.collect() })
}

/// Adds to `error` how to get back the data from before the latest upgrade.
fn with_snapshot(error: Error, record: &Record) -> Error {
    record.recovery_hint().iter().fold(error, Error::evidence)
}

/// Refuses a downgrade that the operator has not allowed.
fn forwards(step: &Move, overrides: &Overrides) -> Result<()> {
    if !step.is_downgrade() || overrides.downgrade != Downgrade::Refused {
        return Ok(());
    }
    Err(Error::failed(format!(
        "the cluster has {} {}, and this would take it back to {}",
        step.name,
        step.from.label(),
        step.to.label()
    ))
    .help("if this checkout is stale, update it; to go back on purpose, pass --allow-downgrade"))
}

/// Refuses to go back from a newer minor release that reached a host but never passed its gate, since it may have
/// started and changed the stored data.
fn abandoned(record: &Record, members: &[Member<'_>], name: &str, wanted: &Build) -> Result<()> {
    let attempt = record.components.get(name).and_then(|component| component.attempt.as_ref());
    let Some(attempt) = attempt
        .filter(|attempt| wanted.version < attempt.version && versions::changes_stored_data(name, attempt, wanted))
    else {
        return Ok(());
    };
    match members.iter().find(|member| member.has_any_of(attempt)) {
        Some(member) => Err(with_snapshot(
            Error::failed(format!(
                "{} has {name} {}, which may have changed the stored data, and this would take it back to {}",
                member.name,
                attempt.label(),
                wanted.label()
            )),
            record,
        )
        .help(
            "finish the upgrade or, if its journal shows that the new release never started, pass --allow-downgrade",
        )),
        None => Ok(()),
    }
}

/// Records the images that the inventory names. The others keep their recorded values.
fn images(images: &mut Images, inventory: &Inventory, old: Option<&Record>) {
    let chosen = &inventory.images;
    let slots = [
        (&mut images.pause, &chosen.pause),
        (&mut images.coredns, &chosen.coredns),
        (&mut images.virtlet, &chosen.virtlet),
    ];
    for (recorded, chosen) in slots {
        chosen.iter().for_each(|image| recorded.clone_from(image));
    }
    let engine = inventory.network.engine;
    images
        .network
        .extend(network::of(engine).image(inventory, old).map(|image| (engine.name().to_owned(), image.into())));
}

/// The image that enforces NetworkPolicy, or None if kpush is not to run it. Enforcing can cut traffic that flows
/// today, so an existing cluster that runs without it gets it only if the inventory asks.
fn policy_image(inventory: &Inventory, old: Option<&Record>) -> Option<String> {
    let release = Release::of(&inventory.cluster.kubernetes);
    let recorded = old.and_then(|old| old.images.policy.clone());
    let by_default = defaults::image(POLICY, release.minor, &inventory.pinned);
    // Hosts that get the pause image from another registry, or all images from a bundle, may be unable to pull the
    // policy image.
    let pulls_from_upstream = inventory.images.pause.as_ref().is_none_or(|image| image.starts_with("registry.k8s.io/"));
    let is_at_hand = inventory.images.policy.is_some()
        || inventory.pinned.contains(&by_default)
        || (pulls_from_upstream && !inventory.is_bundled);
    let is_on = inventory.network.policy.unwrap_or(recorded.is_some() || (old.is_none() && is_at_hand));
    (is_on && inventory.network.wants_policy() && release.generation == Generation::Current)
        .then(|| inventory.images.policy.clone().or(recorded).unwrap_or(by_default))
}

/// Notes in the record that each host with no kubelet yet must pass the network check. No host has to if the operator
/// skips the check, or if kpush installs no CNI.
fn owe_checks(record: &mut Record, members: &[Member<'_>], overrides: &Overrides) {
    let bare = members.iter().filter(|member| member.state.is_some_and(|state| !state.stamps.contains_key("kubelet")));
    record.unchecked.extend(bare.map(|member| member.name.clone()));
    let tested = overrides.check == Check::Network && record.settings.engine != Engine::None;
    record.unchecked.retain(|name| tested && record.hosts.contains_key(name) && !overrides.leaving.contains(name));
}

impl Decided {
    /// The decision for a run that leaves the record as it is.
    pub fn unchanged(keys: &Keys, record: &Record) -> Self {
        let (keys, after_removals, record) = (keys.clone(), record.clone(), record.clone());
        Self { keys, record, after_removals, moves: Vec::new(), relabelled: Vec::new(), given_up: BTreeMap::new() }
    }

    /// Adds to the record what is known only once the cluster has been probed and the manifests rendered: the kinds of
    /// object, and the pod ranges that Kubernetes gave the Nodes. `old` is the masters' record. The ranges are copied
    /// only when the record is written anyway, or else the run after an install would never have an empty plan.
    pub fn amend(&mut self, old: Option<&Record>, kinds: impl Iterator<Item = String>, cluster: &ClusterState) {
        let unchanged = old == Some(&self.record);
        self.record.kinds.extend(kinds);
        if old == Some(&self.record) {
            return;
        }
        self.record.revision += u64::from(unchanged);
        let nodes = cluster
            .api
            .iter()
            .flat_map(|api| &api.nodes)
            .filter(|_| !network::of(self.after_removals.settings.engine).is_routed_by_kpush());
        let ranges: BTreeMap<&str, _> =
            nodes.filter_map(|(name, node)| Some((name.as_str(), node.pod_ranges?))).collect();
        for (name, host) in &mut self.record.hosts {
            host.pod_ranges = ranges.get(name.as_str()).copied().unwrap_or(host.pod_ranges);
        }
    }
}

/// Records the user's playbooks, and refuses if a recorded one is missing that the operator has not dropped.
fn playbooks(record: &mut Record, library: &Library, members: &[Member<'_>], overrides: &Overrides) -> Result<()> {
    if members.iter().any(|member| member.state.is_none()) {
        record.dropped_playbooks.extend(record.playbooks.intersection(&overrides.dropped_playbooks).cloned());
    }
    record.dropped_playbooks.retain(|name| library.get(name).is_none());
    record.playbooks.retain(|name| !overrides.dropped_playbooks.contains(name));
    let users = library.playbooks.iter().filter(|playbook| playbook.origin == Origin::User);
    record.playbooks.extend(users.map(|playbook| playbook.name.clone()));
    // A removal or a restore leaves such a playbook as it is. It must go on, since `up` cannot drop one until it has ended.
    if !overrides.leaving.is_empty() || record.restoring.is_some() {
        return Ok(());
    }
    let missing = record.playbooks.iter().filter(|name| library.get(name).is_none());
    Error::all(missing.map(|name| {
        Error::failed(format!("the cluster has the playbook {name}, which is not in playbooks/")).help(format!(
            "if this checkout is stale, update it; to remove what the playbook installed, run `kpush up --drop-playbook {name}`"
        ))
    }))
}
