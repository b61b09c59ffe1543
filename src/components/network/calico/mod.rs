//! Calico. On current Kubernetes it runs from upstream's manifest. On legacy Kubernetes it is a systemd unit that runs
//! a container, with an etcd of the operator's as its datastore.

mod manifest;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::{FixedSetting, NetworkPod, PodNetwork, VXLAN_OVER_IPV6};
use crate::components::defaults::{self, Row};
use crate::components::downloads::{Download, Sums, github};
use crate::components::versions;
use crate::error::{Error, Result};
use crate::family::Family;
use crate::inventory::{self, Datastore, Encapsulation, Inventory, Network, Runtime};
use crate::playbook::release::{Generation, Release};
use crate::state::record::Record;

/// The name of both the artifact and the playbook.
const NAME: &str = "calico";

pub struct Calico;

/// Whether Calico needs BGP to spread routes. Only with VXLAN do nodes learn them from the datastore instead.
fn uses_bgp(settings: &inventory::Calico) -> bool {
    !matches!(settings.encapsulation, Encapsulation::Vxlan | Encapsulation::VxlanCrossSubnet)
}

fn uses_etcd(network: &Network) -> bool {
    network.calico.as_ref().is_some_and(|settings| settings.datastore == Datastore::Etcd)
}

fn tls_files(settings: &inventory::Calico) -> impl Iterator<Item = (&'static str, &PathBuf)> {
    let files = [("etcd-ca", &settings.etcd_ca), ("etcd-cert", &settings.etcd_cert), ("etcd-key", &settings.etcd_key)];
    files.into_iter().filter_map(|(name, path)| Some((name, path.as_ref()?)))
}

impl PodNetwork for Calico {
    fn token_fetcher(&self) -> Option<&'static str> {
        Some("calico-node-")
    }

    /// Calico hands out pods' addresses from its own blocks.
    fn uses_node_cidrs(&self) -> bool {
        false
    }

    fn defaults(&self) -> &'static [Row] {
        // Kubernetes 1.30 stays on Calico 3.31, because it refuses one of the CRDs of 3.32.
        &[(NAME, 0, &["3.14.2"]), (NAME, 30, &["3.31.7"]), (NAME, 31, &["3.32.1"])]
    }

    fn download(&self, artifact: &str) -> Option<Download> {
        match artifact {
            NAME => Some(Download {
                origin: "https://raw.githubusercontent.com",
                path: "/projectcalico/calico/v{version}/manifests/{file}",
                sums: None,
                only: None,
            }),
            "calicoctl" => Some(github(
                "/projectcalico/calico/releases/download/v{version}/calicoctl-linux-{arch}",
                Some(Sums::Beside("SHA256SUMS")),
            )),
            _ => None,
        }
    }

    fn upstream_image(&self, artifact: &str, release: &Release) -> Option<&'static str> {
        match (artifact, release.generation) {
            (NAME, Generation::Legacy) => Some("docker.io/calico/cni:v{version}"),
            ("calicoctl", Generation::Legacy) => Some("docker.io/calico/ctl:v{version}"),
            _ => None,
        }
    }

    /// calicoctl follows Calico's version, because it refuses a cluster that runs another.
    fn leader_of(&self, artifact: &str) -> Option<&'static str> {
        (artifact == "calicoctl").then_some(NAME)
    }

    /// The image of calico-node for the legacy unit. None on current Kubernetes, where the manifest names its images.
    fn image(&self, inventory: &Inventory, old: Option<&Record>) -> Option<String> {
        let release = Release::of(&inventory.cluster.kubernetes);
        let version = versions::artifact(inventory, old, NAME)
            .version
            .or_else(|| defaults::version(NAME, release.minor, &inventory.pinned));
        let by_default = version.map(|version| format!("docker.io/calico/node:v{version}"));
        inventory.images.calico.clone().or(by_default).filter(|_| release.generation == Generation::Legacy)
    }

    fn runs_image_as_unit(&self) -> bool {
        true
    }

    fn check(&self, inventory: &Inventory, release: &Release) -> Result<()> {
        if inventory.network.families().has(Family::V6) && self.ip_protocol(&inventory.network).is_some() {
            Err(Error::input("network.calico.encapsulation: IP-in-IP carries no IPv6, which network.pods has")
                .about("network.calico.encapsulation")
                .help("use \"vxlan\" or \"vxlan-cross-subnet\", or \"none\" if all hosts share one segment"))
        } else if release.generation == Generation::Current {
            Ok(())
        } else if !uses_etcd(&inventory.network) {
            Err(Error::input("Calico on legacy Kubernetes needs an etcd")
                .help("list one of its own in network.calico.etcd_endpoints"))
        } else if inventory.hosts.iter().any(|host| host.runtime == Runtime::Containerd) {
            Err(Error::input("Calico on legacy Kubernetes runs in Docker, which not every host has")
                .help("set `runtime` to \"docker\" or \"criproxy\" under [masters] and each pool"))
        } else {
            Ok(())
        }
    }

    fn fixed_settings(&self, network: &Network) -> Vec<FixedSetting> {
        let settings = json!(network.calico);
        let fixed = |(key, why): (&'static str, _)| FixedSetting { key, value: settings[key].clone(), why };
        Vec::from(
            [
                ("datastore", "the old one has every pod's address and policy"),
                ("encapsulation", "Calico reads it only when it makes its first pool"),
            ]
            .map(fixed),
        )
    }

    fn port(&self, network: &Network, _: Family) -> Option<(&'static str, u16)> {
        network.calico.as_ref().map(|settings| if uses_bgp(settings) { ("tcp", 179) } else { ("udp", 4789) })
    }

    fn ipv6_overhead(&self, network: &Network) -> u32 {
        if network.calico.as_ref().is_some_and(uses_bgp) { 0 } else { VXLAN_OVER_IPV6 }
    }

    fn ip_protocol(&self, network: &Network) -> Option<u8> {
        const IP_IN_IP: u8 = 4;
        matches!(network.calico.as_ref()?.encapsulation, Encapsulation::Ipip | Encapsulation::IpipCrossSubnet)
            .then_some(IP_IN_IP)
    }

    fn comes_with_pods(&self, release: &Release) -> bool {
        release.generation == Generation::Current
    }

    /// The pod's own readiness probe asks Felix at this URL.
    fn pod(&self, release: &Release) -> Option<NetworkPod> {
        let pod = NetworkPod { daemon_set: "calico-node", test: "check_http http://localhost:9099/readiness" };
        self.comes_with_pods(release).then_some(pod)
    }

    fn enforces_policy(&self, release: &Release) -> bool {
        release.generation == Generation::Current
    }

    fn own_cni_file(&self) -> Option<&'static str> {
        Some("/etc/cni/net.d/10-calico.conflist")
    }

    fn links(&self) -> &'static [&'static str] {
        &["vxlan.calico", "vxlan-v6.calico", "cali", "tunl0"]
    }

    fn tunnels(&self) -> &'static [&'static str] {
        &["vxlan.calico", "vxlan-v6.calico"]
    }

    fn tls_files<'a>(&self, network: &'a Network) -> Vec<(&'static str, &'a PathBuf)> {
        network.calico.iter().flat_map(tls_files).collect()
    }

    fn manifest_file(&self, artifact: &str, network: &Network) -> String {
        format!("{artifact}{}.yaml", if uses_etcd(network) { "-etcd" } else { "" })
    }

    fn patch(
        &self,
        playbook: &str,
        objects: &mut [Value],
        inventory: &Inventory,
        files: &BTreeMap<String, String>,
    ) -> Result<()> {
        let settings = inventory.network.calico.as_ref().filter(|_| playbook == NAME);
        settings.map_or(Ok(()), |settings| manifest::patch(objects, inventory, files, settings))
    }

    fn template_value(&self, network: &Network) -> Option<(&'static str, Value)> {
        Some(("calico_environment", json!(manifest::environment(network, network.calico.as_ref()?))))
    }

    fn wipe_script(&self) -> &'static str {
        include_str!("wipe.sh")
    }
}
