//! Clusters of different forms are what their inventories say.

use std::collections::BTreeSet;

use serde_json::json;

use crate::harness::kubectl::text;
use crate::harness::lab::program;
use crate::harness::site::Site;
use crate::harness::snapshot::set;

pub fn every_host_is_a_ready_node(site: &Site) {
    let version = format!("v{}", site.inventory.string("cluster.kubernetes"));
    let taint = json!({ "key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule" });
    let status = site.kpush("status --json").exits(0).json();
    assert_eq!(status["healthy"], true, "{status}");
    let reports = status["hosts"].as_array().expect("a list of hosts");
    assert_eq!(reports.len(), site.lab.hosts.len(), "{status}");

    let mut ranges = BTreeSet::new();
    for host in &site.lab.hosts {
        let ready = |report: &serde_json::Value| report["name"] == *host.name && report["ready"] == true;
        assert!(reports.iter().any(ready), "{} is not ready in {status}", host.name);

        let node = site.kubectl().get(&format!("node {}", host.name)).expect("a Node");
        assert_eq!(text(&node, "/status/nodeInfo/kubeletVersion"), version);
        let tainted = node["spec"]["taints"].as_array().is_some_and(|taints| taints.contains(&taint));
        assert_eq!(tainted, host.is_master(), "the taints of {}: {}", host.name, node["spec"]);
        assert_eq!(host.property("etcd", "ActiveState") == "active", host.is_master(), "etcd on {}", host.name);

        let range = host.sh(r#"grep -oE '"[0-9.]+/24"' /etc/cni/net.d/10-kpush.conflist | sort -u"#);
        assert!(ranges.insert(range), "{} shares its pod range, among {ranges:?}", host.name);
    }
    let members = super::security::etcdctl(site.lab.host("m1"), "member list").text();
    assert_eq!(members.matches(", started, ").count(), site.lab.masters().count(), "{members}");
}

/// Has kpush install containerd and runc, as a user who is not root.
pub fn bring_own_runtime_and_use_sudo(site: &Site) {
    let host = &site.lab.hosts[0];
    for name in ["containerd", "runc"] {
        let version = host.sh(&format!("dpkg-query --show --showformat '${{Version}}' {name} | grep -oE '^[0-9.]+'"));
        let path = program(name, "debian");
        site.inventory.set(&format!("artifacts.{name}"), &format!("{{ version = {version:?}, path = {path:?} }}"));
    }
    // The host must have nothing to fall back on.
    host.sh("dpkg --purge docker.io containerd runc; rm /usr/libexec/runc");
    // This runc is not behind the lab's wrapper, which would see to the OOM scores.
    site.inventory
        .set(r#"components.containerd.config.plugins."io.containerd.grpc.v1.cri".restrict_oom_score_adj"#, "true");
    site.inventory.set("ssh.user", r#""ops""#);
}

pub fn the_runtime_is_the_one_kpush_installed(site: &Site) {
    let host = &site.lab.hosts[0];
    let process = host.property("containerd", "MainPID");
    for (name, installed) in [("containerd", format!("/proc/{process}/exe")), ("runc", "/usr/local/bin/runc".into())] {
        let source = program(name, "debian").join(name);
        let expected = site.lab.call("run", &["sha256sum", &source.to_string_lossy()]);
        assert_eq!(host.sh(&format!("sha256sum {installed}"))[..64], expected[..64], "{name}");
    }
    let sudo = host.sh("journalctl --quiet --identifier sudo --output cat");
    assert!(sudo.contains("ops :"), "kpush did not come in as ops: {sudo}");
}

pub fn root_needs_no_flags_and_the_node_keeps_its_images_and_some_room(site: &Site) {
    let host = &site.lab.hosts[0];
    assert_eq!(host.sh("kubectl get nodes -o name"), "node/m1");
    assert!(host.sh("etcdctl member list").contains(", started, m1, "));
    // Whoever has chosen something else, or is not root, gets the plain program.
    for command in ["KUBECONFIG=/dev/null kubectl get nodes", "su ops -c '/usr/local/bin/kubectl get nodes'"] {
        assert!(host.attempt(command).exits(1).stderr.contains("localhost:8080"), "{command}");
    }
    host.sh(
        "kubectl -v 1 config set-cluster other --server https://other.example; grep other ~/.kube/config; rm -r ~/.kube",
    );

    let labels = host.sh("ctr --namespace k8s.io images list | grep ^kpush.test/");
    assert_eq!(labels.matches("io.cri-containerd.pinned=pinned").count(), 3, "{labels}");
    let node = site.kubectl().get("node m1").expect("a Node");
    assert!(text(&node, "/status/allocatable/cpu").ends_with("750m"), "{}", node["status"]);
}

pub fn only_ssh_and_the_api_are_public(site: &Site) {
    for host in &site.lab.hosts {
        let sockets = host.sh("ss --no-header --listening --numeric --tcp --udp --processes");
        let public: BTreeSet<_> = sockets
            .lines()
            .filter_map(|line| line.split_whitespace().nth(4)?.rsplit_once(':'))
            .filter(|(address, _)| !address.starts_with("127.") && *address != "[::1]" && *address != host.node_ip)
            .map(|(_, port)| port.to_owned())
            .collect();
        let expected = if host.is_master() { set(["22", "6443"]) } else { set(["22"]) };
        assert_eq!(public, expected, "on {}:\n{sockets}", host.name);

        let node = site.kubectl().get(&format!("node {}", host.name)).expect("a Node");
        let addresses = node["status"]["addresses"].as_array().expect("addresses");
        let internal = addresses.iter().filter(|address| address["type"] == "InternalIP");
        assert_eq!(internal.map(|address| text(address, "/address")).collect::<Vec<_>>(), [&host.node_ip]);
    }

    // The certificate covers both of a master's addresses.
    let (m1, w1) = (site.lab.host("m1"), site.lab.host("w1"));
    assert_eq!(site.kubectl().through(m1).attempt("get --raw /readyz").text(), "ok");
    assert_eq!(
        w1.sh(&format!("curl -sSf --http1.1 --cacert /etc/kubernetes/pki/ca.crt https://{}:6443/readyz", m1.node_ip)),
        "ok"
    );
}
