//! Refuses what an inventory asks for and its playbooks, its components or its release of Kubernetes cannot give.

use std::collections::BTreeSet;

use super::runtime::{self, docker};
use super::{apiserver, etcd, kubelet, network};
use crate::error::{Error, Result};
use crate::inventory::Inventory;
use crate::playbook::Library;
use crate::playbook::release::{Generation, Release};

pub fn check_inventory(library: &Library, inventory: &Inventory) -> Result<()> {
    let (version, release) = (&inventory.cluster.kubernetes, Release::of(&inventory.cluster.kubernetes));
    // No playbook installs Docker as an artifact, but an inventory may say that Docker is left to the host.
    let is_unknown = |name: &&String| *name != docker::NAME && library.artifacts().all(|known| known != *name);
    let unknown = inventory.artifacts.keys().filter(is_unknown);
    let mut errors = Vec::from_iter(unknown.map(|name| Error::unknown("artifact", name, library.artifacts())));
    errors.extend(runtime::all().filter_map(|runtime| runtime.check(inventory, &release).err()));
    let provider = inventory.cluster.cloud_provider.as_deref().filter(|provider| *provider != "external");
    if let Some(provider) = provider.filter(|_| release.generation == Generation::Current) {
        errors.push(
            Error::input(format!("Kubernetes {version} has no built-in cloud provider {provider:?}"))
                .help("write `cloud_provider = \"external\"`, and deploy the cloud's own controller manager"),
        );
    }
    if release.generation == Generation::Legacy && inventory.network.policy == Some(true) {
        errors.push(Error::input(format!("network.policy needs a current Kubernetes, not {version}")));
    }
    errors.extend(network::of(inventory.network.engine).check(inventory, &release).err());
    Error::all(errors)
}

/// Refuses flags and settings that kpush itself depends on.
pub fn check_protected_flags(inventory: &Inventory) -> Result<()> {
    let protected = [etcd::PROTECTED, apiserver::PROTECTED, kubelet::PROTECTED]
        .into_iter()
        .chain(runtime::all().map(|it| it.protected_flags()));
    let protected = Vec::from_iter(protected.flatten());
    let mut taken = BTreeSet::new();
    for (name, component) in inventory.hosts.iter().flat_map(|host| &host.components) {
        let keys = component.flags.keys().chain(component.config.keys());
        taken.extend(keys.map(|key| (name.as_str(), key.as_str())).filter(|pair| protected.contains(&pair)));
    }
    Error::all(taken.into_iter().map(|(name, key)| {
        Error::input(format!("[components.{name}] sets `{key}`, which kpush depends on to run the cluster"))
            .help("remove it")
    }))
}
