//! Finds in the probe results what would break a cluster, and reports it before the first write.
//!
//! A finding refuses a host that is not a node yet. On a node it is a warning, since a cluster that
//! runs must stay manageable; only what the run could not carry out is refused there too.

mod clocks;
mod ipv6;
mod leftovers;
mod machine;
mod network;
mod ports;
mod proxy;
mod report;
mod unfit;
mod vip;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use ports::{Dial, blocked, dials, preflight_request};
use report::Weight;
pub use report::{Finding, report};
use time::OffsetDateTime;
pub use unfit::leave_out;
pub use vip::{vip_asker, vip_in_use};

use crate::error::Error;
use crate::inventory::{Concern, Host, HostId, Inventory};
use crate::playbook::{Ensure, Origin, Playbook};
use crate::probe::HostState;
use crate::state::Member;

/// What the preflight checks look at.
pub struct Preflight<'a> {
    pub inventory: &'a Inventory,
    /// Every host that answered and is not leaving, whatever the scope.
    pub checked_hosts: &'a [CheckedHost<'a>],
    pub members: &'a [Member<'a>],
    /// The time on the operator's machine, just before the probe.
    pub now: OffsetDateTime,
}

/// A host that answered the probe, as preflight sees it.
pub struct CheckedHost<'a> {
    pub id: HostId,
    pub host: &'a Host,
    pub state: &'a HostState,
    /// The host as a member of the cluster, or None if its name or its node address is itself in error.
    pub member: Option<&'a Member<'a>>,
    /// The host's playbooks that are within the scope.
    pub playbooks: Vec<Arc<Playbook>>,
    /// How long after `Preflight::now` the host's answer came.
    pub answered_after: Duration,
}

impl CheckedHost<'_> {
    fn name(&self) -> String {
        self.member.map_or_else(|| self.host.label(), |member| member.name.to_string())
    }

    /// Whether the run puts any part of Kubernetes on the host. A host that gets only user playbooks skips most checks.
    fn is_examined(&self) -> bool {
        self.playbooks.iter().any(|playbook| playbook.origin != Origin::User)
    }

    fn is_joining(&self) -> bool {
        self.is_examined() && !self.state.is_node()
    }

    fn gets(&self, what: Ensure) -> bool {
        self.playbooks.iter().any(|playbook| playbook.ensures(what))
    }

    /// The usual weight of a finding: a refusal for a host that is not a node yet, and a warning for a node.
    fn weight(&self) -> Weight {
        Weight::refusal_if(!self.state.is_node())
    }

    fn finding(&self, weight: Weight, error: Error) -> Finding {
        let newcomers = self.as_newcomer().into_iter().collect();
        Finding { place: Some(self.name()), weight, concern: None, newcomers, error }
    }

    /// The host's id, unless it is a node already.
    fn as_newcomer(&self) -> Option<HostId> {
        (!self.state.is_node()).then_some(self.id)
    }

    /// A finding that the inventory can switch off, or None if it has switched `concern` off for this host.
    fn concern(&self, concern: Concern, weight: Weight, error: Error) -> Option<Finding> {
        self.is_enabled(concern).then(|| Finding { concern: Some(concern), ..self.finding(weight, error) })
    }

    /// Whether the inventory leaves the check of `concern` on for this host.
    fn is_enabled(&self, concern: Concern) -> bool {
        self.host.preflight.get(&concern) != Some(&false)
    }
}

impl Preflight<'_> {
    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = self.twins();
        findings.extend(clocks::findings(self));
        findings.extend(vip::findings(self));
        for checked in self.checked_hosts {
            findings.extend(machine::missing_programs(self, checked));
            if checked.is_examined() {
                findings.extend(machine::findings(self, checked));
                findings.extend(proxy::findings(checked));
                findings.extend(leftovers::findings(self, checked));
                findings.extend(ipv6::findings(self, checked));
                findings.extend(network::findings(self, checked));
                findings.extend(ports::busy(self, checked));
            }
        }
        findings
    }

    /// Finds hosts that are one machine listed twice, or clones with the same machine id. Containers on one kernel can
    /// share a boot id, so two hosts count as one machine only if their addresses match too.
    fn twins(&self) -> Vec<Finding> {
        let (mut boots, mut machines, mut findings) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for checked in self.checked_hosts {
            let (conditions, addresses) = (&checked.state.conditions, &checked.state.facts.addresses);
            let same = conditions.boot_id.as_ref().map(|id| *boots.entry((id, addresses)).or_insert(checked));
            let clone = conditions.machine_id.as_ref().map(|id| *machines.entry(id).or_insert(checked));
            let other =
                |first: &&CheckedHost<'_>| first.id != checked.id && (first.is_joining() || checked.is_joining());
            if let Some(first) = same.filter(other) {
                let error = Error::failed(format!("it is the same machine as {}", first.name()))
                    .help("list each machine once; for a master that also runs pods, set `schedulable` in [masters]");
                findings.push(checked.finding(Weight::Refusal, error));
            } else if let Some(first) = clone.filter(other) {
                let error = Error::failed(format!("it has the machine id of {}, so one is a clone", first.name())).help(
                    "clones can get the same DHCP lease or MAC addresses: empty /etc/machine-id on one, and reboot it",
                );
                findings.push(checked.finding(Weight::Warning, error));
            }
        }
        findings
    }
}
