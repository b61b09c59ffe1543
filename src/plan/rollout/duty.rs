//! Works out what a unit does for the cluster, and so which guards and gates its disruption needs. A playbook's
//! settings can add a duty, but can never take away one that a unit's name implies.

use std::collections::BTreeSet;

use crate::components::runtime;
use crate::inventory::Role;
use crate::plan::{ClusterView, TargetHost};
use crate::playbook::release::Release;
use crate::playbook::{Ensure, NODE_ROLLOUT, Playbook, Service};
use crate::probe::health::Check;

/// A job that a host does for the cluster, and that a rollout must not take from too many hosts at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Duty {
    Etcd,
    ApiServer,
    /// Running pods.
    Node,
}

pub type Duties = BTreeSet<Duty>;

impl Duty {
    /// The duty that the name of a unit, program or playbook implies. A built-in service has one name for all three.
    fn named(name: &str, target: &TargetHost<'_>) -> Option<Self> {
        match name.trim_end_matches(".service").trim_end_matches(".socket").trim_end_matches(".pod") {
            "etcd" => Some(Self::Etcd),
            "kube-apiserver" => Some(Self::ApiServer),
            "kubelet" | "kube-proxy" => Some(Self::Node),
            service => runtime::all().any(|it| it.serves_pods(service, target.member.host)).then_some(Self::Node),
        }
    }

    /// The health check that shows a master doing this duty, or None for `Node`. Every probe of a master makes these
    /// checks, whatever its playbooks and the scope.
    pub fn check(self, release: &Release) -> Option<Check> {
        match self {
            Self::Etcd => Some(Check::Etcd),
            Self::ApiServer => Some(Check::api_server(release)),
            Self::Node => None,
        }
    }

    fn can_be_on(self, target: &TargetHost<'_>) -> bool {
        self == Self::Node || target.member.host.role == Role::Master
    }

    /// Whether the host was doing this duty at the probe. A node counts unless it was seen to be out.
    pub fn is_served(self, cluster: &ClusterView<'_>, target: &TargetHost<'_>) -> bool {
        let passes = |duty: Self| duty.check(&cluster.release).is_some_and(|check| target.state.health.passes(&check));
        self.can_be_on(target)
            && match self {
                // An API server uses only its own host's etcd, so a ready API server shows that etcd works.
                Self::Etcd => passes(Self::Etcd) || passes(Self::ApiServer),
                Self::ApiServer => passes(Self::ApiServer),
                Self::Node => {
                    let name = &target.member.name;
                    (target.is_node() || cluster.node(name).is_some()) && !cluster.is_out(name)
                }
            }
    }
}

/// The duties of the units that the playbook lists, or that its stamp on this host still owns.
pub fn of(playbook: &Playbook, target: &TargetHost<'_>) -> Duties {
    let owned = target.state.stamps.get(&playbook.name).into_iter().flat_map(|stamp| stamp.owns.units.keys());
    let units = playbook.units.iter().map(|unit| &unit.name).chain(&playbook.masked).chain(owned).map(String::as_str);
    let disrupts = playbook.disrupts.or(target.state.stamps.get(&playbook.name).and_then(|stamp| stamp.owns.disrupts));
    let programs = playbook.units.iter().filter_map(|unit| unit.program.as_ref()?.rsplit('/').next());
    let named = units.chain(programs).chain([playbook.name.as_str()]).filter_map(|name| Duty::named(name, target));
    let declared = [
        (playbook.ensures(Ensure::EtcdMember) || playbook.gate.check == Some(Service::Etcd)).then_some(Duty::Etcd),
        (playbook.gate.check == Some(Service::ApiServer)).then_some(Duty::ApiServer),
        (playbook.ensures(Ensure::Node) || playbook.rollout() == NODE_ROLLOUT || disrupts.is_some())
            .then_some(Duty::Node),
    ];
    named.chain(declared.into_iter().flatten()).filter(|duty| duty.can_be_on(target)).collect()
}

/// The host's duties, any of which a playbook's command could disturb. Empty for a host that serves nothing yet.
pub fn of_host(cluster: &ClusterView<'_>, target: &TargetHost<'_>) -> Duties {
    possible(target).into_iter().filter(|duty| target.is_node() || duty.is_served(cluster, target)).collect()
}

/// The duties of a host of this role, whether or not it has taken them up yet.
pub fn possible(target: &TargetHost<'_>) -> Duties {
    [Duty::Etcd, Duty::ApiServer, Duty::Node].into_iter().filter(|duty| duty.can_be_on(target)).collect()
}
