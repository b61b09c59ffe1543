//! The one table of what differs between Kubernetes releases.

use std::ops::RangeInclusive;

use semver::Version;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const LEGACY: RangeInclusive<u64> = 15..=18;
const CURRENT: RangeInclusive<u64> = 30..=37;

/// What `kpush init` chooses: the newest release that the lab runs.
pub const SUGGESTED: Version = Version::new(1, 34, 3);

pub const DEFAULT_CHECK: &str = "registry.k8s.io/e2e-test-images/busybox:1.36.1-1";
pub const DEFAULT_VIRTLET: &str = "mirantis/virtlet:v1.5.1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Generation {
    Legacy,
    Current,
}

/// Templates see this as `release`.
#[derive(Clone, Debug, Serialize)]
pub struct Release {
    pub minor: u64,
    pub generation: Generation,
    /// The kubelet has dockershim and its flags.
    pub dockershim: bool,
    /// The control plane serves plain HTTP unless told not to.
    pub insecure_ports: bool,
    /// The API server has `/readyz` and `--shutdown-delay-duration`.
    pub readyz: bool,
    pub watch_grace_period: bool,
    pub server_side_apply: bool,
    pub cgroup_v2: bool,
    /// The kubelet refuses cgroup v1 unless `failCgroupV1` is false.
    pub refuses_cgroup_v1: bool,
    /// The kubelet passes WebSockets on to the runtime, which cri-dockerd cannot take.
    pub websockets_to_runtime: bool,
    pub scheduler_config: &'static str,
    pub cni_version: &'static str,
    pub cri_version: &'static str,
    pub drain_empty_dir_flag: &'static str,
}

impl Release {
    pub fn check(version: &Version) -> Result<()> {
        if version.major == 1 && (LEGACY.contains(&version.minor) || CURRENT.contains(&version.minor)) {
            return Ok(());
        }
        Err(Error::input(format!("Kubernetes {version} is not supported")).help(format!(
            "choose a release from 1.{} to 1.{}, or a legacy one from 1.{} to 1.{}",
            CURRENT.start(),
            CURRENT.end(),
            LEGACY.start(),
            LEGACY.end()
        )))
    }

    pub fn of(version: &Version) -> Self {
        let minor = version.minor;
        let current = minor >= *CURRENT.start();
        Self {
            minor,
            generation: if current { Generation::Current } else { Generation::Legacy },
            dockershim: !current,
            insecure_ports: !current,
            readyz: minor >= 16,
            watch_grace_period: current,
            server_side_apply: current,
            cgroup_v2: current,
            refuses_cgroup_v1: minor >= 35,
            websockets_to_runtime: minor >= 36,
            scheduler_config: if current { "v1" } else { "v1alpha1" },
            cni_version: if current { "1.0.0" } else { "0.3.1" },
            cri_version: if current { "v1" } else { "v1alpha2" },
            drain_empty_dir_flag: if current { "--delete-emptydir-data" } else { "--delete-local-data" },
        }
    }

    /// The version that a new cluster gets of a built-in artifact; none for any other name.
    pub fn default_version(&self, artifact: &str) -> Option<Version> {
        let (major, minor, patch) = match (artifact, self.minor) {
            ("etcd", ..=18) => (3, 4, 37),
            ("etcd", ..=33) => (3, 5, 33),
            ("etcd", ..=36) => (3, 6, 14),
            ("etcd", _) => (3, 7, 1),
            ("containerd", ..=35) => (1, 7, 34),
            ("containerd", _) => (2, 3, 4),
            ("runc", _) => (1, 5, 1),
            ("cni-plugins", _) => (1, 9, 1),
            ("cri-dockerd", _) => (0, 4, 3),
            ("criproxy", _) => (0, 14, 0),
            ("calico" | "calicoctl", ..=18) => (3, 14, 2),
            ("calico" | "calicoctl", _) => (3, 32, 1),
            ("flannel-cni", _) => return "1.9.1-flannel3".parse().ok(),
            _ => return None,
        };
        Some(Version::new(major, minor, patch))
    }

    /// The image that upstream releases an artifact in, for those that it releases that way.
    pub fn upstream_image(&self, artifact: &str) -> Option<&'static str> {
        match (artifact, self.generation) {
            ("flannel-cni", _) => Some("ghcr.io/flannel-io/flannel-cni-plugin:v{version}"),
            ("calico", Generation::Legacy) => Some("docker.io/calico/cni:v{version}"),
            ("calicoctl", Generation::Legacy) => Some("docker.io/calico/ctl:v{version}"),
            _ => None,
        }
    }

    pub fn default_flannel(&self) -> &'static str {
        match self.generation {
            Generation::Legacy => "quay.io/coreos/flannel:v0.14.0",
            Generation::Current => "ghcr.io/flannel-io/flannel:v0.28.9",
        }
    }

    pub fn default_pause(&self) -> &'static str {
        match self.generation {
            Generation::Legacy => "registry.k8s.io/pause:3.2",
            Generation::Current => "registry.k8s.io/pause:3.10.1",
        }
    }

    pub fn default_coredns(&self) -> &'static str {
        match self.generation {
            Generation::Legacy => "registry.k8s.io/coredns:1.6.7",
            Generation::Current => "registry.k8s.io/coredns/coredns:v1.12.1",
        }
    }
}
