//! Works out which files of which artifacts the hosts need, and has them resolved to digests.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use futures::future::join_all;
use serde_json::Value;

use super::{Options, manifests};
use crate::artifact::{ImageNeeds, Resolver, Want};
use crate::components::defaults::DEFAULT_CHECK;
use crate::components::versions::{self, ETCD};
use crate::components::{etcd, network};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::inventory::{Artifact, HostId, Inventory};
use crate::names::{Arch, Digest};
use crate::plan::{Action, Plan, Restarts};
use crate::playbook::{Ensure, supplied};
use crate::project::{Project, Selected};
use crate::render::{Archives, Documents, Manifest};
use crate::state::Member;
use crate::state::record::{Build, Record};

/// What a run installs and applies, by digest or as text.
pub struct ResolvedArtifacts {
    pub builds: BTreeMap<String, Build>,
    pub images: Archives,
    pub documents: Documents,
    /// One for each artifact that is held back.
    pub notes: Vec<String>,
}

impl ResolvedArtifacts {
    /// All that the selected playbooks need. `record` is the masters'.
    pub async fn resolve(
        project: &Project,
        resolver: &Resolver,
        options: &Options,
        record: Option<&Record>,
        members: &[Member<'_>],
        selected: &Selected<'_>,
    ) -> Result<Self> {
        let Project { inventory, library, .. } = project;
        let chosen = || selected.playbooks.values().flatten();
        let mut artifacts: BTreeSet<&str> =
            chosen().flat_map(|playbook| &playbook.artifacts).map(|program| program.artifact.as_str()).collect();
        artifacts.retain(|name| options.rollback.as_ref().is_none_or(|(rolled_back, _)| rolled_back != name));
        // Where nothing may restart, new hosts get what the others run.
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
        let documents = manifests::documents(project, resolver, &fetched).await?;
        // An add-on has no version for the record to keep.
        builds.extend(fetched.into_iter().filter(|(name, _)| library.artifacts().any(|known| known == name)));
        builds.extend(options.rollback.clone());

        let notes = artifacts.iter().filter(|name| held_back(name).is_some()).map(|name| {
            format!("{name} stays at the cluster's version; `kpush up` or --converge-all moves it to the inventory's")
        });
        Ok(Self { builds, images, documents, notes: notes.collect() })
    }

    /// The artifacts as the cluster has them, with no look at their sources.
    pub fn recorded(project: &Project, record: &Record) -> Self {
        Self {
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

/// The only way to a resolver, so that every command heeds --bundle and --locked.
pub async fn resolver(project: &Project, events: &Events) -> Result<Resolver> {
    Resolver::open(&project.folder, events.clone())?.under(&project.sourcing, &project.access).await
}

/// `hosts` are by their place in the inventory. An artifact that `wanted` accepts is resolved for
/// all of them, so that the record gets whole builds however narrow the run.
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
    // From 3.6 a restore needs etcdutl. It is pinned and fetched with the rest, and installed nowhere.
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

/// The archives of `[images] preload`, and then the bundle's.
pub async fn images(inventory: &Inventory, resolver: &Resolver) -> Result<Archives> {
    let paths = &inventory.images.preload;
    let blobs = Error::gather(join_all(paths.iter().map(|path| resolver.resolve_file(path))).await)?;
    let names = paths.iter().map(|path| path.file_name().unwrap_or_default().to_string_lossy().into_owned());
    let preload = Vec::from_iter(names.zip(blobs));
    Ok([Arch::Amd64, Arch::Arm64].map(|arch| (arch, [preload.clone(), resolver.bundled_images(arch)].concat())).into())
}

/// The local file of each artifact that `plan` stages, fetched now if it is not at hand.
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
pub fn image_needs<'a>(
    inventory: &'a Inventory,
    record: Option<&Record>,
    manifests: &[Manifest],
    arches: impl IntoIterator<Item = Arch>,
) -> ImageNeeds<'a> {
    // The record's other images are in use only if a manifest names them.
    let of_unit = record
        .filter(|record| network::of(record.settings.engine).runs_image_as_unit())
        .and_then(Record::network_image);
    let recorded = of_unit.into_iter().chain(record.map(|record| record.images.pause.as_str()));
    let check = record.map(|_| inventory.images.check.as_deref().unwrap_or(DEFAULT_CHECK));
    let named = containers(manifests).into_iter().filter_map(|container| container["image"].as_str());
    ImageNeeds {
        images: recorded.chain(check).chain(named).map(str::to_owned).collect(),
        arches: arches.into_iter().collect(),
        preload: &inventory.images.preload,
    }
}

/// Wherever they are, so that a kind which kpush has never heard of is covered too.
pub fn containers(manifests: &[Manifest]) -> Vec<&Value> {
    let mut open: Vec<&Value> = manifests.iter().flat_map(|manifest| &manifest.objects).collect();
    let mut found = Vec::new();
    while let Some(value) = open.pop() {
        let lists = ["containers", "initContainers"].into_iter().filter_map(|key| value.get(key)?.as_array());
        found.extend(lists.flatten());
        open.extend(value.as_array().into_iter().flatten());
        open.extend(value.as_object().into_iter().flat_map(|object| object.values()));
    }
    found
}
