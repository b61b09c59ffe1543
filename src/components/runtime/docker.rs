//! Docker: behind cri-dockerd on current Kubernetes, and behind the kubelet's own dockershim on legacy Kubernetes.

use super::{ContainerRuntime, Endpoint};
use crate::error::{Error, Result};
use crate::inventory::{Host, Inventory, Source};
use crate::playbook::release::Release;

/// The name of the artifact, the playbook and the service.
pub const NAME: &str = "docker";

pub struct Docker;

impl ContainerRuntime for Docker {
    fn endpoint(&self, release: &Release) -> Endpoint {
        match release.dockershim {
            true => Endpoint { unit: "docker.service", socket: None },
            false => Endpoint { unit: "cri-dockerd.service", socket: Some("/run/cri-dockerd.sock") },
        }
    }

    /// cri-dockerd always serves pods. Docker does only where it is the runtime, and not on a containerd host.
    fn serves_pods(&self, service: &str, host: &Host) -> bool {
        service == "cri-dockerd" || (service == NAME && host.runtime.image_store() == NAME)
    }

    /// Docker chooses its own driver, by the cgroup version.
    fn cgroup_driver(&self, cgroup_v2: bool) -> &'static str {
        if cgroup_v2 { "systemd" } else { "cgroupfs" }
    }

    fn restart_ends_pods(&self, playbook: &str) -> bool {
        playbook == NAME
    }

    fn check(&self, inventory: &Inventory, _: &Release) -> Result<()> {
        if inventory.artifacts.get(NAME).is_some_and(|artifact| artifact.source != Source::Host) {
            return Err(Error::input("Docker comes from the distribution's package, or is left to the host")
                .about("artifacts.docker")
                .help("write `docker = \"host\"` under [artifacts], or leave it out"));
        }
        Ok(())
    }
}
