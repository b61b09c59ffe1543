//! Simulates CoreDNS. A pod starts if its image can be pulled and its Corefile has only known words, and it resolves the
//! cluster's names if that Corefile has the `kubernetes` plugin for the default domain.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde_json::Value;

use super::World;
use crate::host::network_check::Addresses;
use crate::probe::cluster::per_family;

/// The address of any Service that a check makes.
pub(super) const CHECK_SERVICE: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(10, 96, 0, 99)), IpAddr::V6(Ipv6Addr::new(0xfd00, 0x10, 0x96, 0, 0, 0, 0, 0x99))];
const WORDS: &str = "} errors health lameduck ready prometheus kubernetes pods fallthrough ttl forward max_concurrent \
                     cache loop reload loadbalance log";

/// The Corefile that a pod with this spec runs on, or the reason why it does not start.
fn start<'a>(spec: &Value, mut objects: impl Iterator<Item = &'a Value>) -> Result<&'a str, String> {
    if spec["containers"][0]["image"].as_str().is_some_and(|image| image.contains("missing")) {
        return Err("ImagePullBackOff".to_owned());
    }
    let name = &spec["volumes"][0]["configMap"]["name"];
    let config = objects.find(|it| it["kind"] == "ConfigMap" && it["metadata"]["name"] == *name);
    let corefile = config.and_then(|it| it["data"]["Corefile"].as_str()).ok_or("ContainerCreating")?;
    let mut first_words = corefile.lines().filter_map(|line| line.split_whitespace().next());
    let is_known = |word: &str| word.ends_with("53") || WORDS.split(' ').any(|known| known == word);
    if first_words.all(is_known) { Ok(corefile) } else { Err("Error".to_owned()) }
}

fn resolves(corefile: &str) -> bool {
    corefile.contains("kubernetes cluster.local ")
}

impl World {
    fn bodies(&self) -> impl Iterator<Item = &Value> + Clone {
        self.api.objects.values().map(|object| &object.body)
    }

    fn dns_object(&self, kind: &str, name: &str) -> Option<&Value> {
        self.bodies().find(|it| it["kind"] == kind && it["metadata"]["name"] == name)
    }

    /// The Corefile of a trial's pod, which sees the check's objects and the cluster's.
    pub(super) fn start_trial(&self, pod: &Value) -> Result<&str, String> {
        start(&pod["spec"], self.check_objects.iter().chain(self.bodies()))
    }

    /// Whether a pod of CoreDNS that started now would resolve the cluster's names.
    pub fn dns_would_start(&self) -> bool {
        let deployment = self.dns_object("Deployment", "coredns");
        deployment.is_some_and(|it| start(&it["spec"]["template"]["spec"], self.bodies()).is_ok_and(resolves))
    }

    pub(super) fn resolves_at(&self, server: IpAddr) -> bool {
        if CHECK_SERVICE.contains(&server) {
            return self.trial_pods().any(|pod| self.start_trial(pod).is_ok_and(resolves));
        }
        let (service, deployment) = (self.dns_object("Service", "kube-dns"), self.dns_object("Deployment", "coredns"));
        service.zip(deployment).is_some_and(|(service, deployment)| {
            per_family(&service["spec"], "clusterIP").is_some_and(|own: Addresses| own.shares_any(server.into()))
                && service["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]
                && self.dns_would_start()
        })
    }

    pub(super) fn trial_pods(&self) -> impl Iterator<Item = &Value> {
        self.check_objects.iter().filter(|it| it["kind"] == "Pod" && it["spec"]["nodeName"].is_null())
    }

    /// Keeps CoreDNS's rollout from ending while it wants more pods than the nodes have room for.
    pub(super) fn report_dns(&mut self) {
        let room = 10 * self.api.nodes.len() as u64;
        let own = self.api.objects.values_mut().filter(|object| object.playbook == "coredns");
        for object in own.filter(|object| object.body["spec"]["replicas"].as_u64() > Some(room)) {
            object.unready = Some(format!("has {room} pods available"));
        }
    }
}
