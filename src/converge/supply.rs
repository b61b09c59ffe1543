//! Works out which files of which artifacts the hosts need, and has them resolved to digests.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;

use super::Project;
use crate::artifact::{Resolver, Want};
use crate::error::{Error, Result};
use crate::inventory::Artifact;
use crate::names::{Arch, Blob};
use crate::playbook::supplied;
use crate::settle::record::Build;
use crate::settle::versions::ETCD;

/// `hosts` are by their place in the inventory. An artifact that `wanted` accepts is resolved for
/// all of them, so that the record gets whole builds however narrow the run.
pub async fn builds(
    project: &Project,
    resolver: &Resolver,
    artifact: impl Fn(&str) -> Artifact,
    hosts: impl Iterator<Item = (usize, Arch)>,
    wanted: impl Fn(&str) -> bool,
) -> Result<BTreeMap<String, Build>> {
    let mut files: BTreeMap<(&String, Arch), BTreeSet<String>> = BTreeMap::new();
    for (index, arch) in hosts {
        let programs = project.playbooks[index].iter().flat_map(|playbook| &playbook.artifacts);
        for program in
            programs.filter(|program| wanted(&program.artifact) && supplied(&project.inventory, &program.artifact))
        {
            files.entry((&program.artifact, arch)).or_default().insert(program.file().to_owned());
        }
    }
    // From 3.6 a restore needs etcdutl. It is pinned and fetched with the rest, and installed nowhere.
    for ((name, _), files) in &mut files {
        if *name == ETCD && artifact(name).version.is_some_and(|version| (version.major, version.minor) >= (3, 6)) {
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

/// The archives of `[images] preload`, each with its name.
pub async fn images(project: &Project, resolver: &Resolver) -> Result<Vec<(String, Blob)>> {
    let paths = &project.inventory.images.preload;
    let blobs = all(join_all(paths.iter().map(|path| resolver.resolve_file(path))).await)?;
    let names = paths.iter().map(|path| path.file_name().unwrap_or_default().to_string_lossy().into_owned());
    Ok(names.zip(blobs).collect())
}

/// Every value, or every error.
pub fn all<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    Error::all(results.iter().filter_map(|result| result.as_ref().err().cloned()))?;
    results.into_iter().collect()
}
