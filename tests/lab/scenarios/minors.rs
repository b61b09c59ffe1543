//! Every minor of Kubernetes that is packaged, and containerd's step from 1 to 2.

use super::{deployment, workload};
use crate::harness::kubectl::text;
use crate::harness::lab::program;
use crate::harness::release::version_of;
use crate::harness::site::Site;

const RELEASES: [&str; 5] = ["1.30.3", "1.31.4", "1.32.3", "1.33.4", "1.34.3"];

fn choose(site: &Site, version: &str) {
    site.inventory.set("cluster.kubernetes", &format!("{version:?}"));
    site.inventory.set("artifacts.kubernetes", &format!("{{ path = {:?} }}", program("kubernetes", version)));
}

fn node_info(site: &Site, key: &str) -> String {
    text(&site.kubectl().get("node m1").expect("a Node"), &format!("/status/nodeInfo/{key}")).to_owned()
}

pub fn start_with_the_oldest(site: &Site) {
    choose(site, RELEASES[0]);
    let containerd = program("containerd", "trixie");
    let version = version_of(&containerd.join("containerd"));
    site.inventory.set("artifacts.containerd", &format!("{{ version = {version:?}, path = {containerd:?} }}"));
    // With the systemd driver, the lab's cgroup v1 can cost a pod its sandbox when containerd restarts: see docs/runtimes.md.
    site.inventory.set("components.kubelet.config.cgroupDriver", "\"cgroupfs\"");
    site.inventory.hasten_rollouts();
}

pub fn a_cluster_goes_through_each_minor_and_on_to_containerd_2(site: &Site) {
    let container = || {
        let pod = site.kubectl().await_pods("-l app=stays").remove(0);
        text(&pod, "/status/containerStatuses/0/containerID").to_owned()
    };
    deployment::deploy(site, "stays", 1, &deployment::pinned(site, "m1"));
    workload::exercise(site, "oldest");
    for version in &RELEASES[1..] {
        let from = program("kubernetes", version);
        site.kpush(&format!("upgrade kubernetes --to {version} --from {} --no-drain --yes", from.display())).exits(0);
        assert_eq!(node_info(site, "kubeletVersion"), format!("v{version}"));
    }
    site.kpush("check --timeout 2m").exits(0);

    let (before, from) = (container(), program("containerd", "sid"));
    assert!(node_info(site, "containerRuntimeVersion").starts_with("containerd://1.7."));
    let version = version_of(&from.join("containerd"));
    site.kpush(&format!("upgrade containerd --to {version} --from {} --no-drain --yes", from.display())).exits(0);
    assert!(node_info(site, "containerRuntimeVersion").starts_with("containerd://2."));
    assert_eq!(container(), before, "the pod was restarted");
    workload::exercise(site, "newest");
    site.assert_converged("");
}

/// The oldest and the two newest come up in other scenarios.
pub fn each_minor_between_comes_up_on_a_bare_host(site: &Site) {
    for version in &RELEASES[1..3] {
        choose(site, version);
        site.kpush("up").exits(0);
        site.kpush("check --timeout 2m").exits(0);
        site.lab.call("wipe", &["m1"]);
        site.lab.call("on", &["m1"]);
        site.lab.host("m1").sh("systemctl is-system-running --wait");
    }
}
