//! The container runtimes. Each has a module that implements [`ContainerRuntime`].

pub mod containerd;
mod criproxy;
pub mod docker;
pub mod registries;

use crate::error::{Error, Result};
use crate::inventory::{Host, Inventory, Runtime};
use crate::playbook::Playbook;
use crate::playbook::release::Release;
use crate::probe::HostState;

const RUNTIMES: [(Runtime, &dyn ContainerRuntime); 3] = [
    (Runtime::Containerd, &containerd::Containerd),
    (Runtime::Docker, &docker::Docker),
    (Runtime::Criproxy, &criproxy::Criproxy),
];

pub fn of(runtime: Runtime) -> &'static dyn ContainerRuntime {
    RUNTIMES.iter().find(|(listed, _)| *listed == runtime).expect("every runtime is listed").1
}

pub fn all() -> impl Iterator<Item = &'static dyn ContainerRuntime> {
    RUNTIMES.into_iter().map(|(_, runtime)| runtime)
}

/// The daemons that hold images, each of which has a playbook and a folder in /etc of its name.
pub fn image_stores() -> impl Iterator<Item = &'static str> {
    RUNTIMES.into_iter().map(|(runtime, _)| runtime.image_store())
}

/// Whether this is the playbook of a daemon that holds containers, which must be removed before the daemon is.
pub fn holds_containers(playbook: &Playbook) -> bool {
    image_stores().any(|name| name == playbook.name)
}

/// Where the kubelet finds its runtime.
pub struct Endpoint {
    /// The unit that must be up before the kubelet.
    pub unit: &'static str,
    /// The CRI socket, or None where the kubelet talks to Docker through its own dockershim.
    pub socket: Option<&'static str>,
}

/// What kpush must know of a runtime, beyond the files and units in its playbooks.
pub trait ContainerRuntime {
    fn endpoint(&self, release: &Release) -> Endpoint;

    /// Whether pods on this host depend on the named service, so that restarting it counts against the pool's budget.
    fn serves_pods(&self, service: &str, host: &Host) -> bool;

    /// The cgroup driver that the runtime uses, and that the kubelet must agree with.
    fn cgroup_driver(&self, cgroup_v2: bool) -> &'static str;

    /// Whether restarting this playbook's service ends the running containers, so that the node must be drained first.
    fn restart_ends_pods(&self, _playbook: &str) -> bool {
        false
    }

    /// The flags, each with its component, that kpush depends on and an inventory may not set.
    fn protected_flags(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// Refuses an inventory that uses the runtime in a way that cannot work with this release of Kubernetes.
    fn check(&self, _inventory: &Inventory, _release: &Release) -> Result<()> {
        Ok(())
    }

    /// What installing `playbook` would break for others who already use the runtime on this host.
    fn conflicts(&self, _playbook: &str, _inventory: &Inventory, _host: &Host, _state: &HostState) -> Vec<Error> {
        Vec::new()
    }
}
