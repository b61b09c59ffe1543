//! Whether a cluster does its job: pods start, find each other, and can be looked into.

use serde_json::{Value, json};

use crate::harness::kubectl::text;
use crate::harness::site::Site;
use crate::harness::wait;

/// The spec of a pod that logs a greeting and serves its own name on port 8080.
pub fn web_server(site: &Site) -> Value {
    let script = "hostname >/tmp/index.html; echo hello from $HOSTNAME; exec httpd -f -p 8080 -h /tmp";
    json!({
        "terminationGracePeriodSeconds": 1,
        "containers": [{
            "name": "web",
            "image": site.inventory.string("images.check"),
            "command": ["sh", "-c", script],
            "readinessProbe": { "httpGet": { "port": 8080 }, "periodSeconds": 1 },
        }],
    })
}

pub fn pods_run_and_reach_each_other(site: &Site) {
    exercise(site, "workload");
}

/// Runs two pods in a new namespace, on different nodes unless there is only one.
pub fn exercise(site: &Site, namespace: &str) {
    let kubectl = site.kubectl();
    let workers: Vec<_> = site.lab.workers().collect();
    let nodes = match workers[..] {
        [first, .., last] => [first, last],
        [only] => [only; 2],
        [] => [&site.lab.hosts[0]; 2],
    };
    let names = ["left", "right"];

    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": namespace } }));
    for (name, node) in names.iter().zip(nodes) {
        let metadata = json!({ "name": name, "namespace": namespace, "labels": { "app": name } });
        let mut spec = web_server(site);
        spec["nodeSelector"] = json!({ "kubernetes.io/hostname": node.name });
        kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec }));
        // Not the pod's own name, which its /etc/hosts would answer for.
        let metadata = json!({ "name": format!("to-{name}"), "namespace": namespace });
        let spec = json!({ "selector": { "app": name }, "ports": [{ "port": 80, "targetPort": 8080 }] });
        kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec }));
    }
    let pods = kubectl.await_pods(&format!("-n {namespace}"));
    let placed: Vec<_> = pods.iter().map(|pod| text(pod, "/spec/nodeName")).collect();
    assert_eq!(placed, nodes.map(|node| node.name.as_str()));

    for client in names {
        assert_eq!(kubectl.attempt(&format!("logs -n {namespace} {client}")).text(), format!("hello from {client}"));
        let exec = |command: &str| kubectl.attempt(&format!("exec -n {namespace} {client} -- {command}"));
        assert_eq!(exec("hostname").text(), client);
        // A pod's own Service is among these: that takes hairpin traffic.
        for pod in &pods {
            let server = text(pod, "/metadata/name");
            let by_address = format!("{}:8080", text(pod, "/status/podIP"));
            for place in [by_address, format!("to-{server}.{namespace}.svc.cluster.local"), format!("to-{server}")] {
                wait::until_equal(&format!("{client} reaches {place}"), server, || {
                    exec(&format!("timeout 5 wget -qO- http://{place}/")).result()
                });
            }
        }
    }
    kubectl.attempt(&format!("delete namespace {namespace} --wait=false")).exits(0);
}
