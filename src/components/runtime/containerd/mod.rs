//! containerd, the default runtime.

pub mod config;

use std::path::Path;

use semver::Version;

use super::{ContainerRuntime, Endpoint};
use crate::error::{Error, Result};
use crate::inventory::{Host, Inventory};
use crate::names::quote;
use crate::playbook::release::{Generation, Release};
use crate::playbook::supplied;
use crate::probe::HostState;

/// The name of the artifact, the playbook and the service.
const NAME: &str = "containerd";
/// The keys of its configuration that say where it keeps its data, each with its default.
const FOLDERS: [(&str, &str); 2] = [("root", "/var/lib/containerd"), ("state", "/run/containerd")];

pub struct Containerd;

/// Refuses a containerd that lacks what the kubelet of this Kubernetes minor asks of its runtime.
pub fn check_version(minor: u64, version: &Version) -> Result<()> {
    if minor < 36 || version.major >= 2 {
        return Ok(());
    }
    Err(Error::failed(format!("Kubernetes 1.{minor} does not support containerd {version}")).help(
        "move to containerd 2 first: `kpush upgrade containerd --to VERSION`, or its `version` under [artifacts]",
    ))
}

impl ContainerRuntime for Containerd {
    fn endpoint(&self, _: &Release) -> Endpoint {
        Endpoint { unit: "containerd.service", socket: Some("/run/containerd/containerd.sock") }
    }

    fn serves_pods(&self, service: &str, _: &Host) -> bool {
        service == NAME
    }

    /// Always systemd, which kpush chooses in the configuration that it writes for containerd.
    fn cgroup_driver(&self, _: bool) -> &'static str {
        "systemd"
    }

    fn check(&self, inventory: &Inventory, release: &Release) -> Result<()> {
        if release.generation == Generation::Legacy
            && inventory.hosts.iter().any(|host| !host.runtime_handlers.is_empty())
        {
            return Err(Error::input(format!(
                "runtime_handlers need a current Kubernetes, not {}",
                inventory.cluster.kubernetes
            )));
        }
        Ok(())
    }

    /// Finds what others would lose when kpush replaces an existing containerd's configuration and restarts it: data in
    /// other folders, or containers in other namespaces.
    fn conflicts(&self, playbook: &str, inventory: &Inventory, host: &Host, state: &HostState) -> Vec<Error> {
        if playbook != NAME {
            return Vec::new();
        }
        let (conditions, own) = (&state.conditions, host.components.get(NAME));
        let moved = FOLDERS.into_iter().filter_map(|(key, usual)| {
            let wanted = own.and_then(|own| own.config.get(key)?.as_str()).unwrap_or(usual);
            let folder = conditions.containerd_folders.get(key).filter(|it| Path::new(it) != Path::new(wanted))?;
            let message = format!("its containerd has its {key} in {folder}, and would lose what is there");
            Some(Error::failed(message).help(format!(
                "set `{key} = {folder:?}` under [components.containerd.config], or take it out of /etc/containerd/config.toml"
            )))
        });
        let without_cri = conditions.containerd_without_cri.iter().map(|path| {
            Error::failed(format!("{path} turns off the plugin of containerd that the kubelet talks to"))
                .help(format!("take `cri` out of its `disabled_plugins`, or run `mv {} /root` on it", quote(path)))
        });
        let is_replaced = supplied(inventory, NAME);
        let others = conditions.containerd_users.iter().filter(|name| is_replaced && *name != "k8s.io").map(|name| {
            let who = if name == "moby" { "Docker".to_owned() } else { format!("the namespace {name}") };
            Error::failed(format!(
                "{who} has containers in its containerd, which kpush would replace with another release"
            ))
            .help("stop and remove them, or keep that containerd with `containerd = \"host\"` under [artifacts]")
        });
        moved.chain(without_cri).chain(others).collect()
    }
}
