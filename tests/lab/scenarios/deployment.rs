//! Web servers that live through a rollout, in the namespace `default`.

use serde_json::{Value, json};

use super::workload::web_server;
use crate::harness::kubectl::{is_ready, text};
use crate::harness::site::Site;
use crate::harness::wait;

/// The spec of a web server that runs on this node or nowhere.
pub fn pinned(site: &Site, node: &str) -> Value {
    let mut spec = web_server(site);
    spec["nodeSelector"] = json!({ "kubernetes.io/hostname": node });
    spec
}

fn metadata(name: &str) -> Value {
    json!({ "name": name, "namespace": "default", "labels": { "app": name, "made-by": "scenario" } })
}

/// Returns the Deployment's pods once all are Ready.
pub fn deploy(site: &Site, name: &str, replicas: usize, spec: &Value) -> Vec<Value> {
    let kubectl = site.kubectl();
    kubectl.apply(&json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": metadata(name),
        "spec": {
            "replicas": replicas,
            "selector": { "matchLabels": { "app": name } },
            "template": { "metadata": { "labels": metadata(name)["labels"] }, "spec": spec },
        },
    }));
    wait::until_equal(&format!("{name} is available"), &replicas.to_string(), || {
        Ok(kubectl.get(&format!("deployment {name}"))?["status"]["availableReplicas"].to_string())
    });
    kubectl.await_pods(&format!("-l app={name}"))
}

/// A pod that no controller would make again, once it is Ready.
pub fn bare_pod(site: &Site, name: &str, spec: &Value) -> Value {
    let kubectl = site.kubectl();
    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata(name), "spec": spec }));
    kubectl.await_pods(&format!("-l app={name}")).remove(0)
}

/// Gives a Deployment a disruption budget, and waits until it is in force.
pub fn protect(site: &Site, name: &str, min_available: u64) {
    let kubectl = site.kubectl();
    let legacy = site.inventory.string("cluster.kubernetes").starts_with("1.1");
    kubectl.apply(&json!({
        "apiVersion": if legacy { "policy/v1beta1" } else { "policy/v1" },
        "kind": "PodDisruptionBudget",
        "metadata": metadata(name),
        "spec": { "minAvailable": min_available, "selector": { "matchLabels": { "app": name } } },
    }));
    wait::until_equal(&format!("the budget of {name} is counted"), &min_available.to_string(), || {
        Ok(kubectl.get(&format!("pdb {name}"))?["status"]["desiredHealthy"].to_string())
    });
}

/// Removes all that this module has made.
pub fn clear(site: &Site) {
    let kubectl = site.kubectl();
    kubectl.attempt("delete deployments,pdb,pods -l made-by=scenario --wait=false").exits(0);
    kubectl.await_gone("-l made-by=scenario");
}

/// Whether a Node takes no pods.
pub fn is_out(node: &Value) -> bool {
    node["spec"]["unschedulable"] == true || !is_ready(node)
}

pub fn nodes_out(site: &Site) -> Vec<String> {
    let nodes = site.kubectl().list("nodes").expect("the Nodes");
    nodes.iter().filter(|node| is_out(node)).map(|node| text(node, "/metadata/name").to_owned()).collect()
}
