//! Works out which files of which artifacts the hosts need, and has them resolved to digests. Nothing here touches a
//! host.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use futures::future::join_all;
use semver::Version;
use serde_json::Value;

use super::{Options, held, local, manifests};
use crate::artifact::{ImageNeeds, Resolver, Want};
use crate::components::defaults::DEFAULT_CHECK;
use crate::components::versions::{self, ETCD, KUBERNETES};
use crate::components::{etcd, network, pods};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::inventory::{Artifact, HostId, Inventory, Role};
use crate::names::{Arch, Digest};
use crate::plan::{Action, Plan, Restarts};
use crate::playbook::pods::artifact_of;
use crate::playbook::{Ensure, supplied};
use crate::project::{Project, Selected};
use crate::render::{Archives, Documents};
use crate::state::Member;
use crate::state::record::{Build, Record};

/// The programs and image archives that a run installs, by digest, and the manifests that it applies, as text.
pub struct ResolvedArtifacts {
    pub builds: BTreeMap<String, Build>,
    /// The build of Kubernetes for each release at which a pool is held.
    pub held: BTreeMap<Version, Build>,
    pub images: Archives,
    pub documents: Documents,
    /// A note for each artifact that stays at the cluster's version because this run may restart nothing.
    pub notes: Vec<String>,
}

impl ResolvedArtifacts {
    /// Resolves every artifact, image archive and manifest that the selected playbooks need. `record` is the one that
    /// the masters hold.
    pub async fn resolve(
        project: &Project,
        resolver: &Resolver,
        options: &Options,
        record: Option<&Record>,
        members: &[Member<'_>],
        selected: &Selected<'_>,
    ) -> Result<Self> {
        let inventory = &project.inventory;
        let chosen = || selected.playbooks.values().flatten();
        let mut artifacts: BTreeSet<&str> =
            chosen().flat_map(|playbook| &playbook.artifacts).map(|program| program.artifact.as_str()).collect();
        // A static pod's image moves with its artifact, even in a run that installs none of that artifact's programs.
        artifacts.extend(chosen().filter_map(|playbook| Some(artifact_of(playbook.pod()?).0)));
        let installs_kubernetes = artifacts.contains(KUBERNETES);
        artifacts.retain(|name| options.rollback.as_ref().is_none_or(|(rolled_back, _)| rolled_back != name));
        // A run that may restart nothing cannot upgrade the old hosts, so new hosts get the version that those run.
        let held_back = |name: &str| {
            versions::held_back(inventory, record, name).filter(|_| options.restarts == Restarts::Deferred)
        };
        let artifact = |name: &str| held_back(name).unwrap_or_else(|| versions::artifact(inventory, record, name));
        let arches = members.iter().map(|member| (member.id, member.arch));
        let wants = manifests::wants(&project.inventory, &selected.manifests, artifact);
        let loads_images = chosen().any(|playbook| playbook.ensures(Ensure::Images));

        let (fetched, builds, images) = tokio::join!(
            manifests::builds(resolver, &wants),
            builds(project, resolver, artifact, arches, |name| artifacts.contains(name)),
            async { if loads_images { images(&project.inventory, resolver).await } else { Ok(Archives::new()) } },
        );
        let (fetched, mut builds, images) = (fetched?, builds?, images?);
        let held = held::builds(project, resolver, record, if installs_kubernetes { members } else { &[] }).await?;
        let mut documents = manifests::documents(project, resolver, &fetched).await?;
        let arches =
            members.iter().filter(|member| member.host.role == Role::Master).map(|member| member.arch).collect();
        documents.extend(local::kustomized(project, resolver, &selected.manifests, &arches).await?);
        // Only the playbooks' own artifacts go into the record: an add-on has no version to keep.
        builds.extend(fetched.into_iter().filter(|(name, _)| inventory.addons.get(name).is_none()));
        builds.extend(options.rollback.clone());

        let notes = artifacts.iter().filter(|name| held_back(name).is_some()).map(|name| {
            format!("{name} stays at the cluster's version; `kpush up` or --converge-all moves it to the inventory's")
        });
        Ok(Self { builds, held, images, documents, notes: notes.collect() })
    }

    /// The artifacts as the record has them, without contacting their sources.
    pub fn recorded(project: &Project, record: &Record) -> Self {
        let held = project.inventory.pools.values().filter_map(|pool| {
            let version = pool.kubernetes.as_ref()?;
            Some((version.clone(), record.components.get(KUBERNETES)?.build_of(version)?.clone()))
        });
        Self {
            held: held.collect(),
            builds: record
                .components
                .iter()
                .map(|(name, component)| (name.clone(), component.current.clone()))
                .collect(),
            images: Archives::new(),
            documents: project.documents.clone(),
            notes: Vec::new(),
        }
    }
}

/// Opens the project's artifact resolver. Every command gets its resolver here, so that all obey --bundle and --locked.
pub async fn resolver(project: &Project, events: &Events) -> Result<Resolver> {
    Resolver::open(&project.folder, events.clone())?.under(&project.sourcing, &project.access).await
}

/// Resolves each artifact that `wanted` accepts to a build, by name. A build covers the files and architectures of all
/// `hosts`, so that the record gets a whole one even when the run is limited to a few hosts.
pub async fn builds(
    project: &Project,
    resolver: &Resolver,
    artifact: impl Fn(&str) -> Artifact,
    hosts: impl Iterator<Item = (HostId, Arch)>,
    wanted: impl Fn(&str) -> bool,
) -> Result<BTreeMap<String, Build>> {
    let mut files: BTreeMap<(&String, Arch), BTreeSet<String>> = BTreeMap::new();
    for (id, arch) in hosts {
        let programs = project.playbooks[id].iter().flat_map(|playbook| &playbook.artifacts);
        for program in
            programs.filter(|program| wanted(&program.artifact) && supplied(&project.inventory, &program.artifact))
        {
            files.entry((&program.artifact, arch)).or_default().insert(program.file().to_owned());
        }
    }
    // From etcd 3.6 a restore needs etcdutl, so it is pinned and fetched with etcd, though no playbook installs it.
    for ((name, _), files) in &mut files {
        if *name == ETCD && artifact(name).version.as_ref().is_some_and(etcd::restores_with_etcdutl) {
            files.insert("etcdutl".to_owned());
        }
    }
    let wants: Vec<Want> = (files.into_iter())
        .map(|((name, arch), files)| Want { artifact: artifact(name), name: name.clone(), arch, files })
        .collect();
    let mut builds: BTreeMap<String, Build> = BTreeMap::new();
    for (blobs, want) in resolver.resolve(&wants).await?.into_iter().zip(wants) {
        let build = builds.entry(want.name).or_default();
        (build.version, build.source) = (want.artifact.version, want.artifact.source);
        build.files.insert(want.arch, blobs);
    }
    Ok(builds)
}

/// The image archives to load on each architecture: those of `[images] preload`, and then the bundle's.
pub async fn images(inventory: &Inventory, resolver: &Resolver) -> Result<Archives> {
    let paths = &inventory.images.preload;
    let blobs = Error::gather(join_all(paths.iter().map(|path| resolver.resolve_file(path))).await)?;
    let names = paths.iter().map(|path| path.file_name().unwrap_or_default().to_string_lossy().into_owned());
    let preload = Vec::from_iter(names.zip(blobs));
    Ok([Arch::Amd64, Arch::Arm64].map(|arch| (arch, [preload.clone(), resolver.bundled_images(arch)].concat())).into())
}

/// The local path of each artifact that `plan` copies to a host, by digest. Missing ones are fetched now.
pub async fn staged(resolver: &Resolver, plan: &Plan) -> Result<BTreeMap<Digest, PathBuf>> {
    let staged = plan.steps().filter_map(|step| match &step.action {
        Action::Stage { blob, .. } => Some(&blob.digest),
        _ => None,
    });
    let digests: BTreeSet<&Digest> = staged.collect();
    let paths = Error::gather(join_all(digests.iter().map(|digest| resolver.obtain(digest))).await)?;
    Ok(digests.into_iter().cloned().zip(paths).collect())
}

/// Every image that kpush itself would have hosts of these architectures run.
pub fn image_needs<'a, 'o>(
    inventory: &'a Inventory,
    record: Option<&Record>,
    objects: impl Iterator<Item = &'o Value>,
    arches: impl IntoIterator<Item = Arch>,
) -> ImageNeeds<'a> {
    // Of the record's images, only pause and a pod network that runs as a unit are used with no manifest naming them.
    let of_unit = record
        .filter(|record| network::of(record.settings.engine).runs_image_as_unit())
        .and_then(Record::network_image);
    let recorded = of_unit.into_iter().chain(record.map(|record| record.images.pause.as_str()));
    let check = record.map(|_| inventory.images.check.as_deref().unwrap_or(DEFAULT_CHECK));
    let named = containers(objects).into_iter().filter_map(|container| container["image"].as_str());
    let of_pods = record.map(|_| pods::images(inventory, |name| versions::artifact(inventory, record, name).version));
    let of_pods = of_pods.into_iter().flat_map(BTreeMap::into_values);
    ImageNeeds {
        images: recorded.chain(check).chain(named).map(str::to_owned).chain(of_pods).collect(),
        arches: arches.into_iter().collect(),
        preload: &inventory.images.preload,
    }
}

/// Every container and init container in the objects. The search goes to any depth, so that it also covers kinds that
/// kpush does not know.
pub fn containers<'a>(objects: impl Iterator<Item = &'a Value>) -> Vec<&'a Value> {
    let mut open = Vec::from_iter(objects);
    let mut found = Vec::new();
    while let Some(value) = open.pop() {
        let lists = ["containers", "initContainers"].into_iter().filter_map(|key| value.get(key)?.as_array());
        found.extend(lists.flatten());
        open.extend(value.as_array().into_iter().flatten());
        open.extend(value.as_object().into_iter().flat_map(|object| object.values()));
    }
    found
}
