//! CoreDNS's move from port 1053, where the first release has it.

use serde_json::json;

use super::deployment;
use crate::harness::site::Site;
use crate::harness::wait;

/// Asks as a resolver does, which sends a lost query again.
const ASK: &str = "ask() { timeout 2 nslookup -type=a $NAME | grep -q '^Address: 10.96.0.1$'; }
    while sleep 0.2; do if ask || ask; then echo answered; else echo failed; fi; done";

/// `up` is the command that takes the cluster over.
pub fn moves_to_port_53(site: &Site, up: &str) {
    let kubectl = site.kubectl();
    let spec = json!({ "podSelector": {}, "egress": [{ "ports": [{ "protocol": "UDP", "port": 1053 }] }] });
    let metadata = json!({ "name": "dns", "namespace": "default" });
    kubectl.apply(
        &json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec }),
    );
    site.kpush(up).exits(1).says(&["NetworkPolicy default/dns", "allow port 53"]);
    let status = site.kpush("status").exits(4);
    assert!(status.stdout.contains("does not enforce NetworkPolicy default/dns"), "{status}");
    kubectl.attempt("delete networkpolicy dns").exits(0);

    let mut client = deployment::pinned(site, "w1");
    client["containers"][0]["command"] =
        json!(["sh", "-c", ASK.replace("$NAME", "kubernetes.default.svc.cluster.local")]);
    client["containers"][0]["readinessProbe"].take();
    deployment::bare_pod(site, "client", &client);
    let answers = || kubectl.attempt("logs client").result();
    site.kpush(up).exits(0);
    wait::until_equal("only the new pods are left", "53 53", || {
        kubectl.attempt("get pods -n kube-system -l k8s-app=kube-dns -o jsonpath={..ports[0].containerPort}").result()
    });
    let so_far = answers().expect("a log").len();
    let log = wait::until("the new pods have been asked", || {
        answers().and_then(|log| if log.len() > so_far + 50 { Ok(log) } else { Err(log) })
    });
    assert_eq!(log.matches("failed").count(), 0, "of {} queries", log.lines().count());
    deployment::clear(site);
}
