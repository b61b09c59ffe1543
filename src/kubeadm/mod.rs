//! What kpush knows of a cluster that kubeadm made: how to read its hosts, and which such clusters it can adopt.

pub mod agreement;
pub mod host;
pub mod reading;
pub mod refusals;
pub mod takeover;

pub use host::Host;

use crate::playbook::pods::LIVE_FOLDER;

pub const ETCD: &str = "etcd";
pub const API_SERVER: &str = "kube-apiserver";
pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";
pub const SCHEDULER: &str = "kube-scheduler";
/// The components that kubeadm runs as static pods, in the order in which they start.
pub const COMPONENTS: [&str; 4] = [ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER];

/// The kubelet's flags. Only kubeadm writes this file, and an adoption removes it.
pub const KUBELET_FLAGS_PATH: &str = crate::state::other_installers::KUBEADM_TRACE;
pub const KUBELET_CONFIG_PATH: &str = "/var/lib/kubelet/config.yaml";
/// Where the packages for Debian and for Red Hat look for the operator's own flags.
pub const KUBELET_EXTRA_PATHS: [&str; 2] = ["/etc/default/kubelet", "/etc/sysconfig/kubelet"];

/// The files that a probe must read for `Host::read`, beside those of kpush's playbooks.
pub const PATHS: [&str; 9] = [
    KEY_PATHS[0],
    KUBELET_FLAGS_PATH,
    KUBELET_CONFIG_PATH,
    KUBELET_EXTRA_PATHS[0],
    KUBELET_EXTRA_PATHS[1],
    "/etc/kubernetes/manifests/etcd.yaml",
    "/etc/kubernetes/manifests/kube-apiserver.yaml",
    "/etc/kubernetes/manifests/kube-controller-manager.yaml",
    "/etc/kubernetes/manifests/kube-scheduler.yaml",
];

/// The authorities and the signing key, which are at the same paths under kubeadm as under kpush.
pub const KEY_PATHS: [&str; 8] = [
    "/etc/kubernetes/pki/ca.crt",
    "/etc/kubernetes/pki/ca.key",
    "/etc/kubernetes/pki/etcd/ca.crt",
    "/etc/kubernetes/pki/etcd/ca.key",
    "/etc/kubernetes/pki/front-proxy-ca.crt",
    "/etc/kubernetes/pki/front-proxy-ca.key",
    "/etc/kubernetes/pki/sa.pub",
    "/etc/kubernetes/pki/sa.key",
];

pub fn manifest_path(component: &str) -> String {
    format!("{LIVE_FOLDER}/{component}.yaml")
}
