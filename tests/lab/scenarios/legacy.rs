//! Kubernetes from a hyperkube image, on Docker behind dockershim and criproxy.

use std::fs;

use serde_json::json;

use super::{check, workload};
use crate::harness::kubectl::text;
use crate::harness::lab::{hyperkube, program};
use crate::harness::release::{REAL_CRIPROXY, Release, real, running_digest};
use crate::harness::site::Site;
use crate::harness::wait;

const VERSION: &str = "1.16.4";

pub fn lacks_cgroup_v1() -> Option<String> {
    let unified = fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap_or_default()
        || std::env::var_os("KPUSH_LAB_CGROUP").is_some_and(|version| version == "2");
    unified.then(|| "a legacy kubelet needs cgroup v1, and the hosts would have v2".to_owned())
}

pub fn prepare(site: &Site) {
    match real(REAL_CRIPROXY) {
        Some(path) => print!("(good releases of criproxy are the real {}) ", path.display()),
        None => print!("(criproxy is a stand-in, as {REAL_CRIPROXY} is not set) "),
    }
    let (inventory, image) = (&site.inventory, hyperkube(VERSION).join("image.tar"));
    inventory.set("cluster.kubernetes", &format!("{VERSION:?}"));
    inventory.set("artifacts.kubernetes", &format!("{{ image = {image:?} }}"));
    inventory.set("artifacts.cni-plugins", &format!("{{ image = {image:?} }}"));
    inventory.set("network.cni_plugins", r#"["macvlan"]"#);
    inventory.set("artifacts.etcd", &format!(r#"{{ version = "3.4.16", path = {:?} }}"#, program("etcd", "3.4.16")));
    Release::criproxy(site).list(site);
    inventory.set("masters.runtime", r#""criproxy""#);
    inventory.set("pools.web.runtime", r#""criproxy""#);
    inventory.set("pools.web.max_unavailable", "2");
    site.inventory.hasten_rollouts();
}

pub fn hyperkube_runs_pods_through_criproxy(site: &Site) {
    let source = program("hyperkube", VERSION).join("hyperkube");
    let digest = site.lab.call("run", &["sha256sum", &source.to_string_lossy()])[..64].to_owned();
    for host in &site.lab.hosts {
        let control_plane = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];
        let units = ["dockershim", "kubelet", "kube-proxy"].iter();
        for unit in units.chain(control_plane.iter().filter(|_| host.is_master())) {
            assert_eq!(running_digest(host, unit), Ok(digest.clone()), "{unit} on {}", host.name);
        }
        let node = site.kubectl().get(&format!("node {}", host.name)).expect("a Node");
        assert!(text(&node, "/status/nodeInfo/containerRuntimeVersion").starts_with("docker://"), "{node}");

        assert!(host.exists("/opt/cni/bin/macvlan"), "on {}", host.name);

        let kubelet = host.property("kubelet", "ExecStart");
        assert!(kubelet.contains("--container-runtime-endpoint=unix:///run/criproxy.sock"), "{kubelet}");
        let served = host.sh("ss -Hxp state established src /run/criproxy.sock");
        assert!(served.contains(&format!("pid={},", host.property("criproxy", "MainPID"))), "{served}");
    }
    workload::exercise(site, "legacy");
    check::assert_healthy(site);

    // For the scenarios that follow: CoreDNS takes five seconds to stop, which every drain would wait for.
    let brisk = json!({ "spec": { "template": { "spec": { "terminationGracePeriodSeconds": 1 } } } });
    site.kubectl().attempt(&format!("patch -n kube-system deployment coredns --patch {brisk}")).exits(0);
    site.kubectl().attempt_slowly("rollout status -n kube-system deployment coredns").exits(0);
    site.kubectl().await_gone("-n legacy");
}

/// There is no image of virtlet, so this goes as far as pods that are placed and cannot start.
pub fn virtlet_is_accepted_and_placed(site: &Site) {
    let kubectl = site.kubectl();
    let labelled = || kubectl.list("nodes -l extraRuntime=virtlet").expect("the Nodes").len();
    let backends =
        || site.lab.host("w1").property("criproxy", "ExecStart").contains(",virtlet.cloud:/run/virtlet.sock");
    let placed = || kubectl.attempt("get pods -n kube-system -l runtime=virtlet -o jsonpath={..nodeName}").result();

    site.inventory.set("addons.virtlet", "true");
    site.inventory.set("images.virtlet", r#""kpush.test/virtlet:absent""#);
    site.kpush("up --yes --only runtime,node --limit w1").exits(0);
    assert_eq!((labelled(), backends()), (1, true));
    site.inventory.set("rollout.gate_timeout", r#""1s""#);
    site.kpush("up --yes --only virtlet").exits(1).says(&["DaemonSet kube-system/virtlet", "not within 1s"]);
    wait::until_equal("the labelled node has a pod of virtlet", "w1", placed);

    site.inventory.hasten_rollouts();
    site.inventory.set("addons.virtlet", "false");
    site.kpush("up --yes").exits(0);
    assert_eq!((labelled(), backends()), (0, false));
    kubectl.await_gone("-n kube-system -l runtime=virtlet");
    site.assert_converged("");
}
