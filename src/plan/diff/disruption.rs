//! Puts the change of a playbook that says `disrupts` inside a drain, and gives it its reboot.

use std::sync::Arc;

use super::change::{Change, Impact, stepper};
use super::units;
use crate::plan::operations::reboot::{self, BOOT_TIMEOUT, When};
use crate::plan::rollout::duty::{self, Duty};
use crate::plan::{Action, ClusterView, Step, TargetHost};
use crate::playbook::{Disruption, Playbook};

impl Change {
    /// Notes what the change takes of the host.
    pub(super) fn disrupt(&mut self, cluster: &ClusterView<'_>, target: &TargetHost<'_>, disruption: Disruption) {
        self.disruption = Some(disruption);
        if disruption == Disruption::Reboot {
            self.downs = duty::possible(target);
        }
        let serves = |duty: &Duty| duty.is_served(cluster, target);
        if target.is_node() || self.downs.iter().any(serves) {
            let is_well = serves(&Duty::Node) || self.downs.iter().any(serves);
            (self.stops, self.impact) = (true, self.impact.max(if is_well { Impact::Serving } else { Impact::Broken }));
        }
    }

    pub fn reboots(&self) -> bool {
        self.disruption == Some(Disruption::Reboot)
    }
}

/// The reboot for `playbook`, and a gate for each other playbook that was well before it. One that was not may be mended
/// only later in the run.
pub fn reboot_steps(cluster: &ClusterView<'_>, target: &TargetHost<'_>, playbook: &Playbook) -> Vec<Step> {
    let was_well = |other: &&Arc<Playbook>| {
        let is_active = |unit: &String| target.state.health.units.get(unit).is_none_or(|live| live.is_active());
        let stamp = target.state.stamps.get(&other.name).filter(|stamp| !stamp.pending);
        other.name != playbook.name
            && stamp.is_some_and(|stamp| stamp.owns.units.keys().all(|unit| other.runs(unit) && is_active(unit)))
            && units::is_well(&cluster.release, target, other)
    };
    let gates = target.playbooks.iter().filter(was_well).filter_map(|it| reboot::gate_of(cluster, target, it));
    let action = Action::Reboot { boot: None, when: When::Always, timeout: BOOT_TIMEOUT };
    [stepper(playbook)((action, "the playbook's change needs it".to_owned()))].into_iter().chain(gates).collect()
}
