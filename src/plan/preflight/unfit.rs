//! Chooses the hosts that a run on an existing cluster goes on without, because preflight refuses them and they are not
//! nodes yet. One bad newcomer must not keep the cluster from being repaired, upgraded or shrunk.

use std::collections::BTreeSet;

use super::{CheckedHost, Finding, Preflight, Weight};
use crate::error::Error;
use crate::inventory::{HostId, Role};
use crate::state::record::Record;

/// Takes the refusals out of `findings`, and returns each as the reason why a host is left out. It takes none unless
/// that lets the run go on, with something left to do and with all of the hosts in `required`.
pub fn leave_out(
    preflight: &Preflight<'_>,
    record: &Record,
    required: &BTreeSet<HostId>,
    findings: &mut Vec<Finding>,
) -> Vec<(HostId, Error)> {
    let is_refusal = |finding: &Finding| finding.weight == Weight::Refusal;
    let refusals = || findings.iter().filter(|finding| is_refusal(finding));
    let ids: BTreeSet<HostId> = refusals().flat_map(|finding| &finding.newcomers).copied().collect();
    let (unfit, fit): (Vec<_>, Vec<_>) = preflight.checked_hosts.iter().partition(|checked| ids.contains(&checked.id));
    let can_go_on = record.founded
        && refusals().all(|finding| !finding.newcomers.is_empty())
        && ids.is_disjoint(required)
        && fit.iter().any(|checked| !checked.playbooks.is_empty())
        && leaves_enough_masters(preflight, record, &unfit);
    if !can_go_on {
        return Vec::new();
    }
    let mut reasons = Vec::new();
    for finding in findings.extract_if(.., |finding| is_refusal(finding)) {
        for checked in unfit.iter().filter(|checked| finding.newcomers.contains(&checked.id)) {
            let other = finding.place.as_ref().filter(|place| **place != checked.name());
            let error = other.iter().fold(finding.explained(), Error::at);
            reasons.push((checked.id, error.at(format!("{} cannot join", checked.name()))));
        }
    }
    reasons
}

/// Whether the masters that stay are enough for a change. If not, the findings say more than the planner's refusal.
fn leaves_enough_masters(preflight: &Preflight<'_>, record: &Record, unfit: &[&CheckedHost<'_>]) -> bool {
    let masters = || unfit.iter().filter(|checked| checked.host.role == Role::Master);
    let recorded = masters().filter_map(|checked| checked.member).filter(|it| record.hosts.contains_key(&it.name));
    let listed = preflight.inventory.hosts.iter().filter(|host| host.role == Role::Master).count();
    recorded.count() * 2 < record.masters().count() && masters().count() * 2 <= listed
}
