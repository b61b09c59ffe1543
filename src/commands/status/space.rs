//! Reports each etcd member's size against its quota, and warns long before etcd would stop taking writes.

use serde::Serialize;

use crate::probe::etcd::Space;
use crate::state::Member;

/// The share of its quota, in percent, from which a member's size is warned of.
const WARNING_PERCENT: u64 = 70;

#[derive(Serialize)]
pub struct MemberSpace {
    pub host: String,
    #[serde(flatten)]
    pub space: Space,
}

/// The size of each master's member that reported one.
pub fn of(members: &[Member<'_>]) -> Vec<MemberSpace> {
    let measured = members.iter().filter_map(|member| Some((member, member.state?.etcd.space?)));
    measured.map(|(member, space)| MemberSpace { host: member.name.to_string(), space }).collect()
}

impl MemberSpace {
    pub fn warning(&self) -> Option<String> {
        let Self { host, space } = self;
        let is_high = |bytes: u64| space.percent_of_quota(bytes).is_some_and(|percent| percent >= WARNING_PERCENT);
        let advice = match is_high(space.in_use_bytes) {
            true => "run `kpush etcd defrag`, and if that frees too little, raise quota-backend-bytes",
            false => "`kpush etcd defrag` frees the rest",
        };
        is_high(space.size_bytes).then(|| format!("etcd on {host} takes {space}; {advice}"))
    }
}
