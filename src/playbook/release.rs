//! The one table of what differs between Kubernetes releases.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use semver::Version;
use serde::{Deserialize, Serialize};
use time::Date;

use crate::error::{Error, Result};

const LEGACY: RangeInclusive<u64> = 15..=18;

/// Each current minor that kpush knows: its newest patch, and the year and month in which upstream's support ends.
const CURRENT: [(u64, u64, i32, u8); 8] = [
    (30, 14, 2025, 7),
    (31, 14, 2025, 11),
    (32, 13, 2026, 2),
    (33, 13, 2026, 6),
    (34, 12, 2026, 10),
    (35, 9, 2027, 2),
    (36, 5, 2027, 6),
    (37, 4, 2027, 10),
];
const OLDEST: u64 = CURRENT[0].0;
const NEWEST: u64 = CURRENT[CURRENT.len() - 1].0;

/// The minor that `kpush init` chooses. It is one behind the newest, which networks and add-ons may not support yet.
const SUGGESTED: u64 = NEWEST - 1;

/// What a new cluster gets. A part has a row from each minor on which it changes. The first entry of a row is
/// today's default. The others were the default of an earlier kpush, and stay so for a folder that has pinned them.
const DEFAULTS: [(&str, u64, &[&str]); 25] = [
    ("etcd", 0, &["3.4.37"]),
    ("etcd", 30, &["3.5.33"]),
    ("etcd", 34, &["3.6.14"]),
    ("etcd", 37, &["3.7.1"]),
    ("containerd", 0, &["1.7.34"]),
    ("containerd", 30, &["2.3.4", "1.7.34"]),
    ("containerd", 36, &["2.3.4"]),
    ("runc", 0, &["1.5.1"]),
    ("cni-plugins", 0, &["1.9.1"]),
    ("cri-dockerd", 0, &["0.4.3"]),
    // The last that speaks CRI v1alpha2.
    ("crictl", 0, &["1.25.0"]),
    ("crictl", 30, &["1.36.0"]),
    ("criproxy", 0, &["0.14.0"]),
    ("calico", 0, &["3.14.2"]),
    // One of the CRDs of 3.32 is refused by 1.30.
    ("calico", 30, &["3.31.7"]),
    ("calico", 31, &["3.32.1"]),
    ("flannel-cni", 0, &["1.9.1-flannel3"]),
    (FLANNEL, 0, &["quay.io/coreos/flannel:v0.14.0"]),
    (FLANNEL, 30, &["ghcr.io/flannel-io/flannel:v0.28.9"]),
    (POLICY, 0, &["docker.io/cloudnativelabs/kube-router:v2.11.1"]),
    (PAUSE, 0, &["registry.k8s.io/pause:3.2"]),
    (PAUSE, 30, &["registry.k8s.io/pause:3.10.1"]),
    (PAUSE, 36, &["registry.k8s.io/pause:3.10.2", "registry.k8s.io/pause:3.10.1"]),
    (COREDNS, 0, &["registry.k8s.io/coredns:1.6.7"]),
    (COREDNS, 30, &["registry.k8s.io/coredns/coredns:v1.14.6", "registry.k8s.io/coredns/coredns:v1.12.1"]),
];

/// The images of that table, under names that no artifact can have.
pub const FLANNEL: &str = "flannel's image";
pub const POLICY: &str = "kube-router's image";
pub const PAUSE: &str = "the pause image";
pub const COREDNS: &str = "CoreDNS's image";

/// The newest release of a minor, or of all, that this kpush knows of.
pub fn newest_known(minor: Option<u64>) -> Option<Version> {
    let row = CURRENT.iter().find(|row| row.0 == minor.unwrap_or(NEWEST));
    row.map(|(minor, patch, ..)| Version::new(1, *minor, *patch))
}

pub fn suggested() -> Version {
    newest_known(Some(SUGGESTED)).expect("the table has every minor up to its newest")
}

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
        if version.major == 1 && (LEGACY.contains(&version.minor) || version.minor >= OLDEST) {
            return Ok(());
        }
        Err(Error::input(format!("Kubernetes {version} is not supported")).help(format!(
            "choose a release from 1.{OLDEST} to 1.{NEWEST}, or a legacy one from 1.{} to 1.{}",
            LEGACY.start(),
            LEGACY.end()
        )))
    }

    pub fn of(version: &Version) -> Self {
        let minor = version.minor;
        let current = minor >= OLDEST;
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

    /// A warning for a minor that came out after this kpush.
    pub fn novelty(&self) -> Option<String> {
        let minor = self.minor;
        (minor > NEWEST)
            .then(|| format!("Kubernetes 1.{minor} is newer than this kpush, which treats it as 1.{NEWEST}"))
    }

    /// A warning for a minor that upstream no longer mends.
    pub fn end_of_support(&self, today: Date) -> Option<String> {
        let month = (today.year(), u8::from(today.month()));
        let has_ended = CURRENT.iter().any(|(minor, _, year, last)| *minor == self.minor && (*year, *last) < month);
        (has_ended || self.generation == Generation::Legacy)
            .then(|| format!("Kubernetes 1.{} is out of support and gets no security fixes", self.minor))
    }

    /// Refuses a containerd that lacks what this kubelet asks of its runtime.
    pub fn check_containerd(&self, version: &Version) -> Result<()> {
        if self.minor < 36 || version.major >= 2 {
            return Ok(());
        }
        Err(Error::failed(format!("Kubernetes 1.{} does not support containerd {version}", self.minor)).help(
            "move to containerd 2 first: `kpush upgrade containerd --to VERSION`, or its `version` under [artifacts]",
        ))
    }

    /// The version that a new cluster gets of a built-in artifact; none for any other name.
    /// `pinned` has what the folder has pinned, each as "ARTIFACT VERSION" or as an image's name.
    pub fn default_version(&self, artifact: &str, pinned: &BTreeSet<String>) -> Option<Version> {
        let part = if artifact == "calicoctl" { "calico" } else { artifact };
        self.default_of(part, |version| pinned.contains(&format!("{artifact} {version}")))?.parse().ok()
    }

    /// The same for [`FLANNEL`], [`POLICY`], [`PAUSE`] or [`COREDNS`].
    pub fn default_image(&self, image: &str, pinned: &BTreeSet<String>) -> String {
        self.default_of(image, |name| pinned.contains(name)).expect("each image has a row for every minor").to_owned()
    }

    fn default_of(&self, part: &str, is_pinned: impl Fn(&str) -> bool) -> Option<&'static str> {
        let (.., choices) = DEFAULTS.iter().rfind(|(name, from, _)| *name == part && *from <= self.minor)?;
        choices.iter().find(|choice| is_pinned(choice)).or(choices.first()).copied()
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
}

#[cfg(test)]
mod tests {
    use time::Month;

    use super::*;

    fn release(minor: u64) -> Release {
        let version = Version::new(1, minor, 0);
        Release::check(&version).unwrap();
        Release::of(&version)
    }

    #[test]
    fn a_minor_is_named_when_it_is_too_new_or_out_of_support() {
        assert_eq!([NEWEST, NEWEST + 1].map(|minor| release(minor).novelty().is_some()), [false, true]);
        let has_ended = |minor, month| release(minor).end_of_support(Date::from_calendar_date(2026, month, 1).unwrap());
        assert!(has_ended(34, Month::October).or(has_ended(NEWEST + 1, Month::December)).is_none());
        assert!(has_ended(34, Month::November).and(has_ended(16, Month::January)).is_some());
    }

    #[test]
    fn every_part_has_a_default_for_every_minor() {
        let none = BTreeSet::new();
        for (part, minor) in DEFAULTS.iter().flat_map(|row| LEGACY.chain(OLDEST..=NEWEST + 1).map(|it| (row.0, it))) {
            match [FLANNEL, POLICY, PAUSE, COREDNS].contains(&part) {
                true => assert!(release(minor).default_image(part, &none).contains(':')),
                false => assert!(release(minor).default_version(part, &none).is_some(), "{part} on 1.{minor}"),
            }
        }
    }

    #[test]
    fn each_minors_own_containerd_suits_it() {
        for minor in OLDEST..=NEWEST + 1 {
            let containerd = release(minor).default_version("containerd", &BTreeSet::new()).unwrap();
            release(minor).check_containerd(&containerd).unwrap();
        }
        assert!(release(36).check_containerd(&Version::new(1, 7, 34)).is_err());
    }
}
