//! Recognises a host of a cluster that another installer made, such as kubeadm or k3s, so that kpush leaves it alone.

use crate::error::{Error, Result};
use crate::probe::{ETCD_DATA_PATH, HostState};

/// Files that only a cluster's member has. On a host that kpush does not know, they are another installer's.
pub const TRACES: [&str; 7] = [
    "/etc/kubernetes/kubelet.conf",
    "/etc/kubernetes/pki/ca.key",
    ETCD_DATA_PATH,
    "/var/lib/rancher/k3s/agent/etc",
    "/var/lib/rancher/rke2/agent/etc",
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/current",
];

/// The file by which a host is known to be kubeadm's.
pub const KUBEADM_TRACE: &str = "/var/lib/kubelet/kubeadm-flags.env";

/// Refuses a host that has any of the traces. It must be one that kpush has never written to.
pub fn check(state: &HostState) -> Result<()> {
    let Some(path) = TRACES.iter().find(|path| state.files.contains_key(**path)) else { return Ok(()) };
    let help = match state.files.contains_key(KUBEADM_TRACE) {
        true => {
            "to take over its whole cluster, run `kpush adopt` and then `kpush up --adopt`; to reuse the host, run `kubeadm reset` on it"
        }
        false => "kpush adopts only kubeadm's clusters: remove the other one, or reinstall the host",
    };
    Err(Error::failed("this host is part of a cluster that kpush did not install")
        .evidence(format!("found {path}"))
        .help(help))
}
