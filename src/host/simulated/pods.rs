//! Simulates the pods of a network check. A pod's addresses are its machine's.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use super::World;
use super::dns::CHECK_SERVICE;
use crate::error::{Error, Result};
use crate::family::Family;
use crate::host::network_check::{Addresses, CheckAnswer, CheckStep, Goal, Size};

const NOWHERE: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

/// The faults that a test has put into the pod network and the masters. Hosts are given by hostname.
#[derive(Clone, Default)]
pub struct Faults {
    /// An image that no registry has.
    pub missing_image: Option<String>,
    pub cut_off: Option<String>,
    pub drops_large_packets: Option<String>,
    /// No packet of this family reaches a pod.
    pub drops_family: Option<Family>,
    pub lacks_the_image: Option<String>,
    pub ignores_policies: bool,
    pub lacks_the_policy_image: Option<String>,
    /// The masters whose API server is healthy, but whose kubectl fails.
    pub unobservant: Vec<String>,
    /// These hosts' etcd members reach each other and no others. SSH reaches them as before.
    pub isolated: BTreeSet<String>,
    pub etcd_alarms: Vec<String>,
    /// A kind of object that the API fails to list.
    pub unreadable_kind: Option<String>,
    /// The host on which the pods of the network never come up.
    pub lacks_network_pods: Option<String>,
    /// What the next tries to apply objects fail with. The last one is repeated for ever.
    pub failed_applies: Vec<Error>,
}

impl Faults {
    pub(super) fn fail_apply(&mut self) -> Result<()> {
        Err(if self.failed_applies.len() > 1 { self.failed_applies.remove(0) } else { self.failed_applies[0].clone() })
    }
}

impl World {
    pub(super) fn network_check(&mut self, ask: CheckStep<'_>) -> CheckAnswer {
        let mut answer = CheckAnswer::default();
        let address = |node: &String| {
            let found = self.machines.iter().find(|(_, machine)| machine.facts.hostname == *node);
            let own = || found.iter().flat_map(|(_, machine)| machine.facts.addresses.iter().copied());
            let first = |family| own().find(|address| Family::of(*address) == family);
            Addresses::new([Family::V4, Family::V6].into_iter().filter_map(first)).unwrap_or(NOWHERE.into())
        };
        match ask {
            CheckStep::Start(objects) => {
                self.check_objects.extend_from_slice(objects);
                self.check_pods.extend(objects.iter().filter_map(|object| {
                    let (name, node) = (&object["metadata"]["name"], &object["spec"]["nodeName"]);
                    Some((name.as_str()?.to_owned(), node.as_str()?.to_owned()))
                }));
            }
            CheckStep::Look => {
                answer.service = Addresses::new(CHECK_SERVICE);
                for (pod, node) in &self.check_pods {
                    let state = match self.api.nodes.get(node).is_some_and(|node| node.ready) {
                        _ if self.faults.lacks_the_image.as_ref() == Some(node) => Err("ImagePullBackOff".to_owned()),
                        true => Ok(address(node)),
                        false => Err("ContainerCreating".to_owned()),
                    };
                    answer.pods.insert(pod.clone(), state);
                }
                for pod in self.trial_pods() {
                    let state = self.start_trial(pod).map(|_| NOWHERE.into());
                    answer.pods.insert(pod["metadata"]["name"].as_str().unwrap().to_owned(), state);
                }
                answer.ready = answer.pods.iter().filter(|(_, it)| it.is_ok()).map(|(pod, _)| pod.clone()).collect();
            }
            CheckStep::LookAtPolicyPods => {
                for node in self.check_pods.values() {
                    let lacks = self.faults.lacks_the_policy_image.as_ref() == Some(node);
                    let state = if lacks { Err("ImagePullBackOff".to_owned()) } else { Ok(address(node)) };
                    answer.policy_pods.insert(node.clone(), state);
                }
            }
            CheckStep::Probe(probes) => {
                for (place, probe) in probes.iter().enumerate() {
                    let blocked = match probe.goal {
                        Goal::Fetch { address: to, size } => {
                            let large = self.faults.drops_large_packets.iter().filter(|_| size == Size::Full);
                            let mut faulty = self.faults.cut_off.iter().chain(large);
                            faulty
                                .any(|node| *node == self.check_pods[&probe.pod] || address(node).shares_any(to.into()))
                                || self.faults.drops_family == Some(Family::of(to))
                        }
                        Goal::Denied { .. } => self.faults.ignores_policies,
                        // The documentation range 203.0.113.0/24 stands for addresses at which nothing listens.
                        Goal::Answers { ref server } => server.starts_with("203.0.113."),
                        Goal::ResolveAt { server, .. } => !self.resolves_at(server),
                        Goal::Resolve { .. } | Goal::Logs | Goal::Reach { .. } | Goal::Leave { .. } => false,
                    };
                    answer.passed.extend((!blocked).then_some(place));
                }
            }
            CheckStep::Clear => {
                self.check_pods.clear();
                self.check_objects.clear();
            }
        }
        answer
    }
}
