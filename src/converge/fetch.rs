//! Downloads, checks and pins every artifact that an inventory needs, without touching a host.

use std::collections::BTreeSet;
use std::path::PathBuf;

use futures::future::join_all;
use semver::Version;
use serde::Serialize;

use super::{Project, manifests, supply};
use crate::artifact::Resolver;
use crate::error::Result;
use crate::event::Events;
use crate::names::{Arch, Digest};
use crate::playbook::unknown;
use crate::settle::versions;

#[derive(Serialize)]
pub struct Fetched {
    pub artifact: String,
    pub version: Option<Version>,
    pub arch: Arch,
    pub file: String,
    pub sha256: Digest,
    /// Where it is on this machine.
    pub path: PathBuf,
}

pub async fn fetch(
    project: &Project,
    arches: &BTreeSet<Arch>,
    repin: &[String],
    events: &Events,
) -> Result<Vec<Fetched>> {
    let resolver = Resolver::open(&project.folder, events.clone())?;
    let artifact = |name: &str| versions::artifact(&project.inventory, None, name);
    let wants = manifests::wants(project, &project.manifests(), artifact);
    for name in repin {
        if project.playbooks_with(name).is_empty() && wants.iter().all(|want| want.name != *name) {
            return Err(unknown("artifact in use", name, project.library.artifacts()).at("--repin"));
        }
        resolver.unpin(name);
    }
    let hosts = (0..project.playbooks.len()).flat_map(|index| arches.iter().map(move |arch| (index, *arch)));
    let mut builds = supply::builds(project, &resolver, artifact, hosts, |_| true).await?;
    builds.extend(manifests::builds(&resolver, &wants).await?);
    let files = builds.iter().flat_map(|(name, build)| {
        build.files.iter().flat_map(move |(arch, files)| files.iter().map(move |file| (name, build, arch, file)))
    });
    let fetches = files.map(async |(name, build, arch, (file, blob))| {
        Ok(Fetched {
            artifact: name.clone(),
            version: build.version.clone(),
            arch: *arch,
            file: file.clone(),
            sha256: blob.digest.clone(),
            path: resolver.obtain(&blob.digest).await?,
        })
    });
    let fetched = supply::all(join_all(fetches).await)?;
    resolver.save_lock()?;
    Ok(fetched)
}
