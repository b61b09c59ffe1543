//! Finds clocks that disagree. A host's clock is read at an unknown moment of its probe, so each offset is a range, and
//! a slow answer can hide a skew but never invent one.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{CheckedHost, Finding, Preflight};
use crate::error::Error;
use crate::inventory::Concern;

/// The skew allowed between hosts, in seconds. A master refuses a service account's token if its clock is a minute
/// behind the issuer's.
const AMONG_HOSTS: i64 = 30;
/// The skew allowed between the operator's machine and the hosts, in seconds. The operator's clock only dates
/// certificates, and those are valid from a day earlier.
const MAX_OPERATOR_SKEW: i64 = 3600;

/// The least and the most seconds by which a clock may be ahead of the operator's.
type Offset = RangeInclusive<i64>;

/// How far `one` is certain to be from `other`, in words, if that is more than `limit`.
fn skew(one: &Offset, other: &Offset, limit: i64) -> Option<String> {
    let (ahead, behind) = (one.start() - other.end(), other.start() - one.end());
    let (seconds, side) = if ahead > behind { (ahead, "ahead of") } else { (behind, "behind") };
    let rounded = if seconds > 600 { (seconds + 30) / 60 * 60 } else { seconds };
    let span = humantime::format_duration(Duration::from_secs(rounded.unsigned_abs()));
    (seconds > limit).then(|| format!("{span} {side}"))
}

pub(super) fn findings(preflight: &Preflight<'_>) -> Vec<Finding> {
    let offset = |checked: &CheckedHost<'_>| {
        let most = checked.state.conditions.clock? - preflight.now.unix_timestamp();
        Some(most - i64::try_from(checked.answered_after.as_secs()).ok()? - 1..=most + 1)
    };
    let mut clocks: Vec<(&CheckedHost<'_>, Offset)> =
        preflight.checked_hosts.iter().filter_map(|checked| Some((checked, offset(checked)?))).collect();
    clocks.sort_by_key(|(_, offset)| *offset.end());
    // The median clock is taken to be right. Of two medians, the one closer to the operator's clock wins.
    let middle = [clocks.len().saturating_sub(1) / 2, clocks.len() / 2];
    let Some((witness, right)) =
        middle.iter().filter_map(|place| clocks.get(*place)).min_by_key(|(_, offset)| offset.end().abs())
    else {
        return Vec::new();
    };

    let examined = || clocks.iter().filter(|(checked, _)| checked.is_examined() && checked.is_enabled(Concern::Clock));
    let hosts = examined().filter_map(|(checked, offset)| {
        let error = Error::failed(format!("its clock is {} {}'s", skew(offset, right, AMONG_HOSTS)?, witness.name()))
            .help("keep it in time with chrony or systemd-timesyncd");
        checked.concern(Concern::Clock, checked.weight(), error)
    });
    let weight = examined().map(|(checked, _)| checked.weight()).min();
    let laptop = skew(&(0..=0), right, MAX_OPERATOR_SKEW).zip(weight).map(|(skew, weight)| Finding {
        place: None,
        weight,
        concern: Some(Concern::Clock),
        newcomers: examined().filter_map(|(checked, _)| checked.as_newcomer()).collect(),
        error: Error::failed(format!("this machine's clock, which dates the certificates, is {skew} the hosts'"))
            .help("set whichever is wrong"),
    });
    hosts.chain(laptop).collect()
}
