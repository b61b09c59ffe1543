//! The one table of what differs between Kubernetes releases.

use std::ops::RangeInclusive;

use semver::Version;
use serde::{Deserialize, Serialize};
use time::Date;

use crate::error::{Error, Result};

pub const LEGACY: RangeInclusive<u64> = 15..=18;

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
pub const OLDEST: u64 = CURRENT[0].0;
pub const NEWEST: u64 = CURRENT[CURRENT.len() - 1].0;

/// The minor that `kpush init` chooses. It is one behind the newest, which networks and add-ons may not support yet.
const SUGGESTED: u64 = NEWEST - 1;

/// The newest release of a minor, or of all, that this kpush knows of.
pub fn newest_known(minor: Option<u64>) -> Option<Version> {
    let row = CURRENT.iter().find(|row| row.0 == minor.unwrap_or(NEWEST));
    row.map(|(minor, patch, ..)| Version::new(1, *minor, *patch))
}

pub fn suggested() -> Version {
    newest_known(Some(SUGGESTED)).expect("the table has every minor up to its newest")
}

/// Whether a Kubernetes release is one of the `LEGACY` minors or a current one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Generation {
    Legacy,
    Current,
}

/// What kpush must do differently for one Kubernetes minor. Templates see this as `release`.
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
    /// The API servers add to the authorities that aggregated APIs trust, where earlier ones replace them as they start.
    #[serde(skip)]
    pub accumulates_authorities: bool,
    #[serde(skip)]
    pub eviction_version: &'static str,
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
            accumulates_authorities: minor >= 17,
            eviction_version: if current { "policy/v1" } else { "policy/v1beta1" },
            scheduler_config: if current { "v1" } else { "v1alpha1" },
            cni_version: if current { "1.0.0" } else { "0.3.1" },
            cri_version: if current { "v1" } else { "v1alpha2" },
            drain_empty_dir_flag: if current { "--delete-emptydir-data" } else { "--delete-local-data" },
        }
    }

    /// A warning for a minor that came out after this kpush.
    pub fn too_new_warning(&self) -> Option<String> {
        let minor = self.minor;
        (minor > NEWEST)
            .then(|| format!("Kubernetes 1.{minor} is newer than this kpush, which treats it as 1.{NEWEST}"))
    }

    /// A warning for a minor that upstream no longer supports.
    pub fn end_of_support(&self, today: Date) -> Option<String> {
        let month = (today.year(), u8::from(today.month()));
        let has_ended = CURRENT.iter().any(|(minor, _, year, last)| *minor == self.minor && (*year, *last) < month);
        (has_ended || self.generation == Generation::Legacy)
            .then(|| format!("Kubernetes 1.{} is out of support and gets no security fixes", self.minor))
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
        assert_eq!([NEWEST, NEWEST + 1].map(|minor| release(minor).too_new_warning().is_some()), [false, true]);
        let has_ended = |minor, month| release(minor).end_of_support(Date::from_calendar_date(2026, month, 1).unwrap());
        assert!(has_ended(34, Month::October).or(has_ended(NEWEST + 1, Month::December)).is_none());
        assert!(has_ended(34, Month::November).and(has_ended(16, Month::January)).is_some());
    }
}
