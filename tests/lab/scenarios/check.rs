//! `kpush check` passes on a cluster that works, and names what is wrong with one that does not.

use serde_json::{Value, json};

use crate::harness::lab::Host;
use crate::harness::site::Site;
use crate::harness::wait;

#[track_caller]
fn check(site: &Site, flags: &str, status: i32) -> Value {
    let report = site.kpush(&format!("check --json {flags}")).exits(status).json();
    assert_eq!(
        site.kubectl().attempt("get pods,services,networkpolicies -A -l kpush/check -o name").text(),
        "",
        "after {report}"
    );
    report
}

#[track_caller]
pub fn assert_healthy(site: &Site) {
    let report = check(site, "--timeout 2m", 0);
    // Whether masquerading is tried depends on the network and on the number of nodes.
    let mut stages = vec!["nodes", "control-plane", "pods", "mtu", "exec", "logs", "node-to-pod", "service", "dns"];
    stages.extend(site.inventory.text().contains("images.policy").then_some("policy"));
    let passed = report["passed"].as_array().into_iter().flatten().filter(|stage| *stage != "masquerade");
    assert_eq!(Vec::from_iter(passed), stages, "{report}");
}

/// The one finding while `host` drops the packets that match on this hook.
pub fn finding_with_dropped(site: &Site, host: &Host, hook: &str, packets: &str) -> Value {
    host.sh(&format!(
        "nft 'add table inet fault; add chain inet fault it {{ type filter hook {hook} priority -1; }}; \
         add rule inet fault it {packets} drop'"
    ));
    let mut report = check(site, "--timeout 5s", 1);
    host.sh("nft delete table inet fault");
    assert_eq!(report["findings"].as_array().map(Vec::len), Some(1), "{report}");
    report["findings"][0].take()
}

/// Every pair that has w2 in it, and no other.
pub fn pairs_with_w2() -> Value {
    json!(["from m1 to w2", "from w1 to w2", "from w2 to m1", "from w2 to w1"])
}

pub fn check_names_dropped_traffic(site: &Site) {
    assert_healthy(site);
    let w2 = site.lab.host("w2");
    for (packets, message) in [("", "cannot reach each other"), ("meta length > 1400", "full-size ones do not")] {
        // The port keeps CoreDNS out of it, so that there is one finding.
        let finding = finding_with_dropped(site, w2, "forward", &format!("tcp sport 8080 {packets}"));
        assert!(finding["message"].as_str().is_some_and(|text| text.contains(message)), "{finding}");
        assert_eq!(finding["evidence"], pairs_with_w2(), "{finding}");
    }

    let from_m1 = format!("ip saddr {} tcp dport 8080", site.lab.host("m1").node_ip);
    let finding = finding_with_dropped(site, w2, "forward", &from_m1);
    assert_eq!(finding["evidence"], json!(["from m1 to w2"]), "{finding}");
    assert!(finding["message"].to_string().contains("webhooks"), "{finding}");

    let unmasqueraded = "POSTROUTING -p tcp --dport 6443 -j ACCEPT";
    w2.sh(&format!("iptables -t nat -I {unmasqueraded}"));
    let report = check(site, "--timeout 5s", 1);
    w2.sh(&format!("iptables -t nat -D {unmasqueraded}"));
    assert_eq!(report["findings"][0]["evidence"], json!(["from w2"]), "{report}");
    assert!(report["findings"][0]["message"].to_string().contains("their node's address"), "{report}");

    let kubelet_refuses = format!("INPUT -s {} -p tcp --dport 10250 -j REJECT", site.lab.host("m1").node_ip);
    w2.sh(&format!("iptables -I {kubelet_refuses}"));
    let report = check(site, "--timeout 5s", 1);
    w2.sh(&format!("iptables -D {kubelet_refuses}"));
    let said = report["findings"][0]["evidence"].to_string();
    assert!(said.contains("connection refused") && !said.contains("command="), "{report}");
}

pub fn check_names_a_stopped_kubelet_a_stray_and_dead_dns(site: &Site) {
    let (kubectl, w1) = (site.kubectl(), site.lab.host("w1"));
    // A name that is the start of a real one must not pass for it.
    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "w" } }));
    w1.sh("systemctl stop kubelet");
    let report = check(site, "--timeout 2m", 4);
    w1.sh("systemctl start kubelet");
    kubectl.attempt("delete node w").exits(0);
    let [kubelet, stray] = [0, 1].map(|place| &report["findings"][place]);
    assert_eq!(kubelet["message"], "w1 is not well", "{report}");
    assert!(kubelet["evidence"].to_string().contains("kubelet.service is inactive"), "{report}");
    assert_eq!(
        stray["message"], "the Node w is not in the inventory; list it, or run `kpush remove-node w`",
        "{report}"
    );
    let stages = ["control-plane", "pods", "mtu", "exec", "logs", "node-to-pod", "masquerade", "service", "dns"];
    assert_eq!(report["passed"], json!(stages), "{report}");
    wait::until("w1 is well again", || site.kpush("status").result());

    kubectl.attempt("scale -n kube-system deployment coredns --replicas 0").exits(0);
    kubectl.await_gone("-n kube-system -l k8s-app=kube-dns");
    let printed = site.kpush("check --timeout 5s").exits(1);
    for part in ["ok: service", "broken: DNS does not resolve kubernetes.default.svc.cluster.local", "CoreDNS"] {
        assert!(printed.stdout.contains(part), "expected {part:?} from {printed}");
    }
    kubectl.attempt("scale -n kube-system deployment coredns --replicas 2").exits(0);
    kubectl.await_cluster();
}
