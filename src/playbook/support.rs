//! Refuses what an inventory asks for and no playbook, or not its release of Kubernetes, can give.

use super::Library;
use super::release::{Generation, Release};
use crate::error::{Error, Result};
use crate::inventory::{Backend, Datastore, Inventory, Runtime, Source};

pub fn check_inventory(library: &Library, inventory: &Inventory) -> Result<()> {
    let version = &inventory.cluster.kubernetes;
    let mut errors = Vec::new();
    for (name, artifact) in &inventory.artifacts {
        if name == "docker" && artifact.source != Source::Host {
            errors.push(
                Error::input("Docker comes from the distribution's package, or is left to the host")
                    .help("write `docker = \"host\"` under [artifacts], or leave it out"),
            );
        } else if name != "docker" && library.artifacts().all(|known| known != name) {
            errors.push(Error::unknown("artifact", name, library.artifacts()));
        }
    }
    if Release::of(version).generation == Generation::Current
        && inventory.hosts.iter().any(|host| host.runtime == Runtime::Criproxy)
    {
        errors.push(
            Error::input(format!("criproxy cannot serve Kubernetes {version}"))
                .evidence("criproxy speaks CRI v1alpha2, which went in 1.26, to a stand-alone dockershim, which went in 1.19")
                .help("use `runtime = \"docker\"` for Docker through cri-dockerd, or `runtime_handlers` on a containerd pool for several runtimes on one node"),
        );
    }
    let provider = inventory.cluster.cloud_provider.as_deref().filter(|provider| *provider != "external");
    if let Some(provider) = provider.filter(|_| Release::of(version).generation == Generation::Current) {
        errors.push(
            Error::input(format!("Kubernetes {version} has no built-in cloud provider {provider:?}"))
                .help("write `cloud_provider = \"external\"`, and deploy the cloud's own controller manager"),
        );
    }
    if Release::of(version).generation == Generation::Legacy
        && inventory.hosts.iter().any(|host| !host.runtime_handlers.is_empty())
    {
        errors.push(Error::input(format!("runtime_handlers need a current Kubernetes, not {version}")));
    }
    if Release::of(version).generation == Generation::Legacy && inventory.network.policy == Some(true) {
        errors.push(Error::input(format!("network.policy needs a current Kubernetes, not {version}")));
    }
    errors.extend(network(inventory));
    Error::all(errors)
}

fn network(inventory: &Inventory) -> Option<Error> {
    let (network, legacy) =
        (&inventory.network, Release::of(&inventory.cluster.kubernetes).generation == Generation::Legacy);
    let (message, help) = match (&network.flannel, &network.calico) {
        (Some(flannel), _) if legacy && flannel.backend == Backend::Wireguard && inventory.images.flannel.is_none() => {
            ("the flannel that legacy Kubernetes gets has no WireGuard", "use backend = \"vxlan\"")
        }
        (_, Some(calico)) if legacy && calico.datastore != Datastore::Etcd => {
            ("Calico on legacy Kubernetes needs an etcd", "list one of its own in network.calico.etcd_endpoints")
        }
        (_, Some(_)) if legacy && inventory.hosts.iter().any(|host| host.runtime == Runtime::Containerd) => (
            "Calico on legacy Kubernetes runs in Docker, which not every host has",
            "set `runtime` to \"docker\" or \"criproxy\" under [masters] and each pool",
        ),
        _ => return None,
    };
    Some(Error::input(message).help(help))
}
