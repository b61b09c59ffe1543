//! criproxy, in front of a stand-alone dockershim and Docker. Only legacy Kubernetes can use it.

use super::docker::Docker;
use super::{ContainerRuntime, Endpoint};
use crate::error::{Error, Result};
use crate::inventory::{Host, Inventory, Runtime};
use crate::playbook::release::{Generation, Release};

pub struct Criproxy;

impl ContainerRuntime for Criproxy {
    fn endpoint(&self, _: &Release) -> Endpoint {
        Endpoint { unit: "criproxy.service", socket: Some("/run/criproxy.sock") }
    }

    fn serves_pods(&self, service: &str, _: &Host) -> bool {
        matches!(service, "criproxy" | "dockershim")
    }

    fn cgroup_driver(&self, cgroup_v2: bool) -> &'static str {
        Docker.cgroup_driver(cgroup_v2)
    }

    fn protected_flags(&self) -> &'static [(&'static str, &'static str)] {
        &[("criproxy", "listen")]
    }

    fn check(&self, inventory: &Inventory, release: &Release) -> Result<()> {
        if release.generation == Generation::Legacy
            || inventory.hosts.iter().all(|host| host.runtime != Runtime::Criproxy)
        {
            return Ok(());
        }
        Err(Error::input(format!("criproxy cannot serve Kubernetes {}", inventory.cluster.kubernetes)).about("cluster.kubernetes")
            .evidence("criproxy speaks CRI v1alpha2, which went in 1.26, to a stand-alone dockershim, which went in 1.19")
            .help("use `runtime = \"docker\"` for Docker through cri-dockerd, or `runtime_handlers` on a containerd pool for several runtimes on one node"))
    }
}
