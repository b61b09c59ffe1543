//! Pools grow and shrink, by command and by the reactor, and the nodes that stay are not disturbed.

use std::collections::BTreeMap;

use serde_json::json;

use super::workload;
use crate::harness::background::Background;
use crate::harness::kubectl::text;
use crate::harness::lab::Host;
use crate::harness::site::Site;
use crate::harness::wait;

/// The cluster starts as m1 and w1. The lab's other hosts wait to be added.
pub fn start_small(site: &Site) {
    for (key, name) in [("masters.hosts", "m1"), ("pools.web.hosts", "w1")] {
        let address = &site.lab.host(name).address;
        site.inventory.set(key, &format!(r#"[{{ name = "{name}", address = "{address}" }}] # kept as it is"#));
    }
}

/// The arguments of `add-node` for these hosts.
pub fn entries(site: &Site, names: &[&str]) -> String {
    let entries: Vec<_> = names.iter().map(|name| format!("{name}={}", site.lab.host(name).address)).collect();
    entries.join(" ")
}

pub fn listed(site: &Site) -> Vec<&Host> {
    site.lab.hosts.iter().filter(|host| site.inventory.lists(host)).collect()
}

/// The process of each running service on these hosts.
fn processes(hosts: &[&Host]) -> BTreeMap<String, String> {
    let script = "systemctl show --property Id,MainPID 'kube*.service' 'kpush*' 'etcd*' 'containerd*'";
    let of_host = |host: &&Host| {
        let mut units: Vec<_> = host.sh(script).split("\n\n").map(str::to_owned).collect();
        units.sort();
        assert!(units.len() >= 5, "{units:?}");
        (host.name.clone(), units.join("\n"))
    };
    hosts.iter().map(of_host).collect()
}

/// Each host's own pod range.
fn ranges(hosts: &[&Host]) -> BTreeMap<String, String> {
    let range =
        |host: &&Host| (host.name.clone(), host.sh(r"grep -o '10\.244[0-9./]*' /etc/cni/net.d/10-kpush.conflist"));
    hosts.iter().map(range).collect()
}

/// A pod on each of `clients` reaches a pod on `server`, whatever their taints.
pub fn assert_pods_reach(site: &Site, clients: &[&str], server: &str) {
    let kubectl = site.kubectl();
    for node in clients.iter().chain([&server]) {
        let mut spec = workload::web_server(site);
        spec["nodeSelector"] = json!({ "kubernetes.io/hostname": node });
        spec["tolerations"] = json!([{ "key": "fresh", "operator": "Exists" }, { "key": "node-role.kubernetes.io/control-plane", "operator": "Exists" }]);
        let metadata = json!({ "name": format!("on-{node}"), "namespace": "default", "labels": { "app": "reach" } });
        kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec }));
    }
    kubectl.await_pods("-n default -l app=reach");
    let target = kubectl.get(&format!("-n default pod on-{server}")).expect("the pod");
    for client in clients {
        let fetch = format!(
            "exec -n default on-{client} -- timeout 5 wget -qO- http://{}:8080/",
            text(&target, "/status/podIP")
        );
        wait::until_equal(&format!("{client} reaches {server}"), &format!("on-{server}"), || {
            kubectl.attempt(&fetch).result()
        });
    }
    kubectl.attempt("delete -n default pods -l app=reach --wait=false").exits(0);
    kubectl.await_gone("-n default -l app=reach");
}

pub fn a_pool_grows_by_one_then_by_three(site: &Site) {
    let (inventory, w2) = (site.inventory.text(), entries(site, &["w2"]));
    site.kpush(&format!("add-node {w2} --pool wbe")).exits(2).says(&["web", "--new-pool"]);
    assert_eq!(site.inventory.text(), inventory);

    let old = listed(site);
    let before = processes(&old);
    site.lab.host("w1").sh("chmod 666 /etc/haproxy/kpush.cfg");
    site.kpush(&format!("add-node {w2} --pool web")).exits(0);
    assert_eq!(processes(&old), before);
    assert_eq!(site.lab.host("w1").sh("stat -c %a /etc/haproxy/kpush.cfg"), "644");
    assert_eq!(site.inventory.text().matches("# kept as it is").count(), 2);
    assert_eq!(site.kpush(&format!("add-node {w2} --pool web --json")).exits(0).json()["changed"], false);

    // A change that needs a restart reaches the newcomers, and is only reported for the others.
    let old = listed(site);
    let before = processes(&old);
    site.inventory.set("components.kube-proxy.flags.v", "1");
    let three = entries(site, &["w3", "w4", "w5"]);
    let added = site.kpush(&format!("add-node {three} --pool web --label rack=b --taint fresh=yes:NoSchedule"));
    added.exits(0).says(&["kube-proxy on m1, w1, w2 has a change that needs a restart"]);
    assert_eq!(processes(&old), before);

    let node = site.kubectl().get("node w4").expect("the Node");
    assert_eq!(node["metadata"]["labels"]["rack"], "b");
    assert_eq!(node["spec"]["taints"], json!([{ "key": "fresh", "value": "yes", "effect": "NoSchedule" }]));
    assert!(site.lab.host("m1").sh("cat /etc/hosts").contains(&format!("{} w5", site.lab.host("w5").node_ip)));
    assert_pods_reach(site, &["w2", "w3", "w4", "w5"], "w1");

    site.inventory.unset("components.kube-proxy.flags.v");
    site.kpush("remove-node w4 w5 --yes").exits(0);
    site.kpush("up --yes --only kube-proxy").exits(0);
    site.assert_converged("");
}

pub fn a_removal_is_complete_even_when_interrupted(site: &Site) {
    if !site.inventory.lists(site.lab.host("w3")) {
        site.kpush(&format!("add-node {} --pool web", entries(site, &["w2", "w3"]))).exits(0);
    }
    let (w2, stale) = (site.lab.host("w2"), site.inventory.text());
    let mut expected = ranges(&listed(site));
    let departed = expected.remove("w2").expect("a range");
    w2.sh("echo '192.0.2.7 mine' >>/etc/hosts");
    site.kpush("remove-node w2").exits(1).says(&["--yes"]);

    let removal = site.kpush_in_background("remove-node w2 --yes");
    w2.sh("until ! systemctl -q is-active kubelet; do sleep 0.05; done");
    removal.kill();
    site.kpush("remove-node w2 --yes").exits(0);

    assert!(!site.inventory.lists(w2));
    site.kubectl().await_cluster();
    let others = listed(site);
    assert_eq!(ranges(&others), expected);
    for host in &others {
        assert_eq!(host.sh(&format!("ip route show {departed}")), "", "on {}", host.name);
        assert!(!host.sh("cat /etc/hosts").contains(" w2"), "on {}", host.name);
    }
    let left = w2.sh(
        "ls -d /etc/kubernetes /var/lib/kpush /usr/local/bin/kube* /opt/cni/bin/* /etc/systemd/system/k* 2>/dev/null || true
         pgrep -a 'kube|haproxy|shim|coredns' || true
         iptables-save | grep -E 'KUBE-|kpush' || true
         ip route show root 10.244.0.0/16
         grep -e kpush -e mine /etc/hosts",
    );
    assert_eq!(left, "192.0.2.7 mine");
    site.assert_converged("");

    let current = site.inventory.text();
    site.inventory.write("kpush.toml", &stale);
    site.kpush("up").exits(1).says(&["w2 was removed", "--readmit w2"]);
    site.inventory.write("kpush.toml", &current);
    site.kpush("remove-node w3 --yes").exits(0);
}

pub fn watch_converges_a_host_that_boots(site: &Site) {
    let (w1, w6) = (site.lab.host("w1"), site.lab.host("w6"));
    site.lab.call("off", &["w6"]);
    let entry = |host: &Host| format!(r#"{{ name = "{}", address = "{}" }}"#, host.name, host.address);
    let workers: Vec<_> = listed(site).into_iter().filter(|host| !host.is_master()).chain([w6]).map(entry).collect();
    site.inventory.set("pools.web.hosts", &format!("[{}]", workers.join(", ")));

    let mut watch = site.kpush_in_background("watch --interval 1s");
    let await_output = |watch: &Background, part: &str| {
        wait::until(&format!("watch says {part:?}"), || {
            Some(watch.output()).filter(|said| said.contains(part)).ok_or_else(|| watch.output())
        });
    };
    await_output(&watch, "Nothing to change");

    // Half a file, as an editor may leave it for a moment.
    let whole = site.inventory.text();
    site.inventory.write("kpush.toml", &whole[..whole.find("masters.hosts").expect("the masters") + 20]);
    wait::until("watch has read the half file", || {
        Some(watch.errors()).filter(|said| said.contains("error: ")).ok_or_else(|| watch.errors())
    });
    site.inventory.write("kpush.toml", &whole);

    let before = processes(&[w1]);
    site.lab.call("on", &["w6"]);
    await_output(&watch, "Done: ");
    watch.assert_running();
    drop(watch);
    site.kubectl().await_cluster();
    assert_pods_reach(site, &["w6"], "w1");
    assert_eq!(processes(&[w1]), before);
    site.assert_converged("");
    site.kpush("remove-node w6 --yes").exits(0);
}
