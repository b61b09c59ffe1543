//! A pool's runtime: changing it, upgrading it, and giving containerd further handlers.

use std::fs;

use serde_json::json;

use super::deployment::{self, nodes_out};
use super::workload;
use crate::harness::kubectl::text;
use crate::harness::lab::program;
use crate::harness::release::{REAL_CRI_DOCKERD, Release, real, version_of};
use crate::harness::site::Site;
use crate::harness::wait;

fn await_runtime(site: &Site, name: &str) {
    let kubectl = site.kubectl();
    for host in site.lab.workers() {
        wait::until_equal(&format!("{} reports its runtime", host.name), name, || {
            let node = kubectl.get(&format!("node {}", host.name))?;
            Ok(text(&node, "/status/nodeInfo/containerRuntimeVersion").split(':').take(1).collect())
        });
    }
}

fn exercise(site: &Site, namespace: &str) {
    workload::exercise(site, namespace);
    site.kubectl().await_gone(&format!("-n {namespace}"));
}

/// It leaves the pool on containerd, so it comes last on its cluster.
pub fn a_pool_moves_to_docker_and_on_to_containerd(site: &Site) {
    let change_to = |runtime: &str| {
        let resident = deployment::deploy(site, "resident", 1, &deployment::pinned(site, "w1"));
        site.inventory.set("pools.web.runtime", &format!("{runtime:?}"));
        site.kpush("up --yes").exits(0);
        assert_eq!(nodes_out(site), [""; 0]);
        await_runtime(site, runtime);
        let successor = site.kubectl().await_pods("-l app=resident");
        assert_ne!(successor[0]["metadata"]["uid"], resident[0]["metadata"]["uid"], "w1 was not drained");
        exercise(site, &format!("on-{runtime}"));
        site.assert_converged("");
    };

    change_to("docker");
    for host in site.lab.workers() {
        for unit in ["criproxy", "dockershim"] {
            let state = ["LoadState", "ActiveState"].map(|name| host.property(unit, name));
            assert_eq!(state, ["not-found", "inactive"], "{unit} on {}", host.name);
        }
        for path in ["/usr/local/bin/criproxy", "/usr/local/libexec/kpush/dockershim/kubelet"] {
            assert!(!host.exists(path), "{} still has {path}", host.name);
        }
    }

    change_to("containerd");
    for host in site.lab.workers() {
        let state = ["UnitFileState", "ActiveState"].map(|name| host.property("docker", name));
        assert_eq!(state, ["disabled", "inactive"], "Docker on {}", host.name);
        assert_eq!(host.sh("ctr --namespace moby tasks list --quiet"), "", "Docker's containers on {}", host.name);
    }
    assert_eq!(site.lab.host("m1").property("criproxy", "ActiveState"), "active", "the master is not in the pool");
    deployment::clear(site);
}

pub fn a_handler_gets_its_runtime_class(site: &Site) {
    const HANDLER: &str = "/usr/local/bin/other-runc";
    const DROP_IN: &str = "/etc/containerd/conf.d/50-theirs.toml";
    const SETTING: &str = "[metrics]\naddress = \"127.0.0.1:1338\"";
    let (kubectl, w1) = (site.kubectl(), site.lab.host("w1"));
    w1.write(HANDLER, "#!/bin/sh\necho \"$*\" >>/run/other-runc.log\nexec runc \"$@\"\n");
    w1.sh(&format!("chmod 755 {HANDLER}; mkdir -p /etc/containerd/conf.d"));
    w1.write(DROP_IN, SETTING);

    site.inventory.set("pools.web.runtime_handlers", &format!("{{ other = {{ binary = {HANDLER:?} }} }}"));
    site.kpush("up --yes").exits(0);
    assert_eq!(kubectl.get("runtimeclass other").expect("a RuntimeClass")["handler"], "other");

    // It could run on a master too, but for the class's own choice of nodes.
    let mut spec = workload::web_server(site);
    spec["runtimeClassName"] = json!("other");
    spec["tolerations"] = json!([{ "operator": "Exists" }]);
    let special = deployment::bare_pod(site, "special", &spec);
    assert_eq!(special["spec"]["nodeSelector"], json!({ "runtime.kpush/other": "true" }));
    assert_eq!(special["spec"]["nodeName"], "w1");
    let plain = deployment::bare_pod(site, "plain", &deployment::pinned(site, "w1"));
    let log = w1.sh("cat /run/other-runc.log");
    let handled = [special, plain].map(|pod| {
        log.contains(text(&pod, "/status/containerStatuses/0/containerID").trim_start_matches("containerd://"))
    });
    assert_eq!(handled, [true, false], "{log}");

    assert_eq!(w1.sh(&format!("cat {DROP_IN}")), SETTING);
    assert_ne!(w1.sh("ss -Hltn sport = 1338"), "", "containerd has not read the drop-in");
    site.assert_converged("");
    deployment::clear(site);
}

/// A new release of the hosts' own containerd, with its shim and its client.
pub fn containerd(site: &Site) -> Release {
    let programs = program("containerd", "debian");
    let version = version_of(&programs.join("containerd"));
    let release = Release::of(site, "containerd", &format!("{version}+"), &programs.join("containerd"));
    for name in ["containerd-shim-runc-v2", "ctr"] {
        fs::copy(programs.join(name), release.folder.join(name)).expect("a copy");
    }
    release
}

pub fn containerd_is_upgraded(site: &Site) {
    let release = containerd(site);
    site.kpush(&release.upgrade()).exits(0);
    assert_eq!(nodes_out(site), [""; 0]);
    release.assert_rolled_out(site, &site.lab.hosts);
    exercise(site, "new-containerd");
}

pub fn lacks_cri_dockerd() -> Option<String> {
    real(REAL_CRI_DOCKERD).is_none().then(|| format!("{REAL_CRI_DOCKERD} does not name a cri-dockerd"))
}

fn cri_dockerd(site: &Site) -> Release {
    Release::of(site, "cri-dockerd", "0.4.", &real(REAL_CRI_DOCKERD).expect("a cri-dockerd"))
}

pub fn use_cri_dockerd(site: &Site) {
    cri_dockerd(site).list(site);
    site.inventory.set("pools.web.runtime", r#""docker""#);
    site.inventory.hasten_rollouts();
}

pub fn cri_dockerd_runs_pods_and_is_upgraded(site: &Site) {
    await_runtime(site, "docker");
    exercise(site, "before");
    let release = cri_dockerd(site);
    site.kpush(&release.upgrade()).exits(0);
    assert_eq!(nodes_out(site), [""; 0]);
    release.assert_rolled_out(site, site.lab.workers());
    exercise(site, "after");
}
