//! Turns playbooks into what each host should have, down to the byte. It sees only the inventory, the values that
//! `decide` chose and facts that kpush never changes, so a second run renders the same.

pub mod chart;
pub mod component_files;
pub mod config_keys;
pub mod context;
pub mod desired;
pub mod fields;
pub mod flags;
pub mod limits;
pub mod manifest;
pub mod pki_files;
pub mod placeholder;
#[cfg(test)]
mod quoting_tests;
pub mod registries;
pub mod renewal;
pub mod rotation;
mod routes;
pub mod secret;
pub mod templates;
pub mod transient;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use config_keys::check_config_keys;
pub use desired::{Content, Desired, DesiredCommand, DesiredFile, DesiredUnit, Form, Program, Visibility};
pub use manifest::{Manifest, shown};
use pki_files::PkiFile;
pub use registries::{login_on, spellings};
use semver::Version;
pub use templates::Templates;

use crate::components::{pods, versions};
use crate::error::{Error, Result};
use crate::inventory::{Access, ByHost, Host, Inventory};
use crate::names::{Arch, Blob, HostName};
use crate::playbook::Playbook;
use crate::state::Member;
use crate::state::record::{Build, Record};

/// The keys and certificates of each host, by file name.
pub type PkiFiles = BTreeMap<HostName, BTreeMap<String, PkiFile>>;

/// Texts that are used without templating, by name: plain manifests, and the TLS files for a pod network's manifest.
pub type Documents = BTreeMap<String, String>;

/// The image archives that hosts load, each with its name.
pub type Archives = BTreeMap<Arch, Vec<(String, Blob)>>;

/// Everything that rendering may read.
pub struct Inputs<'a> {
    pub inventory: &'a Inventory,
    pub access: &'a Access,
    pub templates: &'a Templates,
    pub documents: &'a Documents,
    pub members: &'a [Member<'a>],
    /// The cluster's record, or None when rendering only playbooks that need no cluster.
    pub record: Option<&'a Record>,
    /// The keys, programs and images, or None to render without hosts: keys then become placeholders, and programs are
    /// left out.
    pub resolved: Option<Resolved<'a>>,
}

impl Inputs<'_> {
    /// The version of the artifact that this run installs, or None if its source names no version.
    fn version_of(&self, artifact: &str) -> Option<Version> {
        match self.resolved.and_then(|resolved| resolved.builds.get(artifact)) {
            Some(build) => build.version.clone(),
            None => versions::artifact(self.inventory, self.record, artifact).version,
        }
    }
}

/// The inputs that exist only once hosts have been probed and artifacts fetched.
#[derive(Clone, Copy)]
pub struct Resolved<'a> {
    pub pki_files: &'a PkiFiles,
    pub builds: &'a BTreeMap<String, Build>,
    /// The build of Kubernetes for each release at which a pool is held.
    pub held: &'a BTreeMap<Version, Build>,
    pub images: &'a Archives,
}

impl<'a> Resolved<'a> {
    /// The build of the artifact that this host gets.
    fn build(self, inventory: &Inventory, host: &Host, artifact: &str) -> Option<&'a Build> {
        match inventory.held(host).filter(|_| artifact == versions::KUBERNETES) {
            Some(version) => self.held.get(version),
            None => self.builds.get(artifact),
        }
    }
}

/// The result of rendering: each host's playbooks, and the cluster's manifests.
#[derive(Default)]
pub struct Rendered {
    pub hosts: BTreeMap<HostName, Vec<Desired>>,
    pub manifests: Vec<Manifest>,
    /// The secrets that have been put into hosts' files.
    pub revealed: placeholder::Secrets,
}

/// Renders each host's `playbooks`, and the cluster's `manifests`. A host that did not answer is left out.
pub fn render(
    inputs: &Inputs<'_>,
    playbooks: &ByHost<Vec<Arc<Playbook>>>,
    manifests: &[&Playbook],
) -> Result<Rendered> {
    limits::with_room(|| render_all(inputs, playbooks, manifests))?
}

fn render_all(
    inputs: &Inputs<'_>,
    playbooks: &ByHost<Vec<Arc<Playbook>>>,
    manifests: &[&Playbook],
) -> Result<Rendered> {
    if inputs.record.is_some() {
        pods::check_etcd_image(inputs.inventory, inputs.version_of(versions::ETCD).as_ref())?;
    }
    let shared = context::shared(inputs);
    let (mut rendered, mut by_release) = (Rendered::default(), BTreeMap::new());
    // One fault in a template is one error, however many hosts meet it.
    let (mut errors, mut seen) = (Vec::new(), BTreeSet::new());
    for member in inputs.members {
        let (Some(state), Some(playbooks)) = (member.state, playbooks.get(member.id)) else {
            continue;
        };
        let release = inputs.inventory.kubernetes_of(member.host);
        let of_release = by_release.entry(release).or_insert_with(|| shared.for_release(release));
        let context = context::for_host(of_release, inputs, member, &state.facts, playbooks);
        let mut all = Vec::new();
        for playbook in playbooks {
            match Desired::new(inputs, member, playbook, &context) {
                Ok(desired) => all.push(desired),
                Err(error) if seen.insert(error.message.clone()) => {
                    errors.push(error.evidence(format!("for host {}", member.name)))
                }
                Err(_) => {}
            }
        }
        rendered.hosts.insert(member.name.clone(), all);
    }
    match manifest::render(inputs, manifests, &shared) {
        Ok(manifests) => rendered.manifests = manifests,
        Err(error) => errors.push(error),
    }
    Error::all(errors).map(|()| rendered)
}
