//! Refuses what an inventory asks for and its playbooks, its components or its release of Kubernetes cannot give.

use std::collections::BTreeMap;

use super::runtime::{self, docker};
use super::{apiserver, etcd, files, kubelet, network, pods, profile, proxy};
use crate::error::{Error, Result};
use crate::family::Family;
use crate::inventory::{Inventory, Source};
use crate::playbook::release::{Generation, Release};
use crate::playbook::{Library, builtin};

pub fn check_inventory(library: &Library, inventory: &Inventory) -> Result<()> {
    let (version, release) = (&inventory.cluster.kubernetes, Release::of(&inventory.cluster.kubernetes));
    // No playbook installs Docker as an artifact, but an inventory may say that Docker is left to the host.
    let is_unknown = |name: &&String| *name != docker::NAME && library.artifacts().all(|known| known != *name);
    let unknown = inventory.artifacts.keys().filter(is_unknown);
    let mut errors = Vec::from_iter(
        unknown.map(|name| Error::unknown("artifact", name, library.artifacts()).about(format!("artifacts.{name}"))),
    );
    errors.extend(runtime::all().filter_map(|runtime| runtime.check(inventory, &release).err()));
    let provider = inventory.cluster.cloud_provider.as_deref().filter(|provider| *provider != "external");
    if let Some(provider) = provider.filter(|_| release.generation == Generation::Current) {
        errors.push(
            Error::input(format!("Kubernetes {version} has no built-in cloud provider {provider:?}"))
                .about("cluster.cloud_provider")
                .help("write `cloud_provider = \"external\"`, and deploy the cloud's own controller manager"),
        );
    }
    if release.generation == Generation::Legacy && inventory.network.families().has(Family::V6) {
        errors.push(
            Error::input("IPv6 needs Kubernetes 1.30 or later").about("network.pods").help("use IPv4 ranges alone"),
        );
    }
    if release.generation == Generation::Legacy && inventory.network.policy == Some(true) {
        errors.push(
            Error::input(format!("network.policy needs a current Kubernetes, not {version}")).about("network.policy"),
        );
    }
    let has_charts = inventory.addons.charts().next().is_some();
    if release.generation == Generation::Legacy {
        let addons = &inventory.addons;
        let used = [("a chart", has_charts), ("`reconcile`", addons.any_reconciles())];
        let used = used.into_iter().filter_map(|(what, is_used)| is_used.then_some(what));
        let names = used.chain(addons.built_in.keys().map(String::as_str));
        errors.extend(names.map(|what| {
            Error::input(format!("addons: {what} needs a current Kubernetes, not {version}"))
                .about("cluster.kubernetes")
        }));
    }
    if let Some(helm) = inventory.artifacts.get("helm").filter(|_| has_charts)
        && (helm.source == Source::Host || helm.version.as_ref().is_some_and(|version| version.major < 4))
    {
        let error = Error::input("artifacts.helm: charts need a Helm 4 that kpush installs").about("artifacts.helm");
        errors.push(error.help("remove the entry; if a playbook of yours uses it, give that artifact another name"));
    }
    errors.extend(check_balancers_families(inventory).err());
    errors.extend(etcd::check_quota_flag(inventory).err());
    errors.extend(files::check(inventory).err());
    errors.extend(pods::check(library, inventory).err());
    errors.extend(proxy::check(inventory).err());
    errors.extend(profile::check(library, inventory).err());
    errors.extend(network::of(inventory.network.engine).check(inventory, &release).err());
    errors.extend(protected_flags().into_iter().filter_map(|(name, flag)| changed_in_template(library, name, flag)));
    Error::all(errors)
}

/// MetalLB gives a Service addresses only of the families that the Service has.
fn check_balancers_families(inventory: &Inventory) -> Result<()> {
    let families = inventory.network.families();
    let listed = inventory.addons.built_in.values().flat_map(|addon| &addon.addresses);
    let foreign = listed.filter(|text| !families.has(if text.contains(':') { Family::V6 } else { Family::V4 }));
    Error::all(foreign.map(|text| {
        let (key, has) = ("addons.load-balancer.addresses", families.in_words());
        Error::input(format!("{key}: no Service could get an address of {text}, since the cluster has {has}"))
            .about(key)
            .help("list addresses of the families that network.services has")
    }))
}

/// The flags and settings that kpush itself depends on, each with its component.
fn protected_flags() -> Vec<&'static (&'static str, &'static str)> {
    let protected = [etcd::PROTECTED, apiserver::PROTECTED, kubelet::PROTECTED]
        .into_iter()
        .chain(runtime::all().map(|it| it.protected_flags()));
    protected.flatten().collect()
}

/// Refuses flags and settings that kpush itself depends on.
pub fn check_protected_flags(inventory: &Inventory) -> Result<()> {
    let protected = protected_flags();
    let mut taken = BTreeMap::new();
    for (name, component) in inventory.hosts.iter().flat_map(|host| &host.components) {
        let keys =
            component.flags.keys().map(|key| (key, "flags")).chain(component.config.keys().map(|key| (key, "config")));
        let keys = keys.chain(component.file_flags().map(|key| (key, "files")));
        let keys = keys.map(|(key, table)| ((name.as_str(), key.as_str()), table));
        taken.extend(keys.filter(|(pair, _)| protected.contains(&pair)));
    }
    Error::all(taken.into_iter().map(|((name, key), table)| {
        Error::input(format!("[components.{name}] sets `{key}`, which kpush depends on to run the cluster"))
            .about(format!("components.{name}.{table}.{key}"))
            .help("remove it")
    }))
}

/// An error if the user's copy of a component's flags differs from the built-in one in this flag.
fn changed_in_template(library: &Library, component: &str, flag: &str) -> Option<Error> {
    let name = format!("{component}.flags.j2");
    let (_, built_in) = builtin::templates().find(|(known, _)| *known == name)?;
    let sets_it = |line: &&str| {
        line.strip_prefix('-').and_then(|rest| rest.trim_start_matches('-').split('=').next()) == Some(flag)
    };
    let lines = |text: &'_ str| Vec::from_iter(text.lines().map(str::trim).filter(sets_it).map(str::to_owned));
    (lines(library.templates.get(&name)?) != lines(built_in)).then(|| {
        Error::input(format!("templates/{name} changes `{flag}`, which kpush depends on to run the cluster"))
            .help("leave that flag as the built-in template has it")
    })
}
