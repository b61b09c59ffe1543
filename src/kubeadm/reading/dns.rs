//! Takes kubeadm's CoreDNS over with its Corefile. Any other DNS stays its owner's, as does a CoreDNS that depends on
//! something that kpush's objects would take away.

use serde_json::{Value, json};

use super::cluster::Basics;
use super::values::entries;
use super::{CopiedFile, Draft, Found};
use crate::probe::cluster::{items, text};

/// The limit in kpush's Deployment, in MiB.
const MEMORY_LIMIT: u64 = 256;
const USUAL_TOLERATIONS: [&str; 4] = [
    "CriticalAddonsOnly",
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
    "node.cloudprovider.kubernetes.io/uninitialized",
];

pub fn read(found: &Found<'_>, basics: &Basics, draft: &mut Draft) {
    let (deployment, data) =
        (found.object("Deployment.apps", "coredns"), &found.object("ConfigMap", "coredns")["data"]);
    if let Some(why) = difference(deployment, found.object("Service", "kube-dns"), data, basics) {
        draft.inventory["addons"]["coredns"] = json!(false);
        return draft.report.keeps.add(format!("the cluster's DNS, which stays yours: {why}"));
    }
    let corefile = draft.add_file("Corefile".to_owned(), CopiedFile { text: text(&data["Corefile"]), secret: false });
    let (replicas, image) = (&deployment["spec"]["replicas"], text(&container(deployment)["image"]));
    draft.inventory["dns"] = json!({ "corefile": corefile, "replicas": replicas });
    draft.inventory["images"]["coredns"] = json!(image);
    draft
        .report
        .keeps
        .add(format!("CoreDNS's Corefile, its address, its image {image} and its number of pods, {replicas}"));
    draft
        .report
        .changes
        .add(format!("CoreDNS's pods are replaced one by one, and its Corefile then comes from {corefile}"));
}

fn container(deployment: &Value) -> &Value {
    &deployment["spec"]["template"]["spec"]["containers"][0]
}

/// The first way in which this is not the CoreDNS that kubeadm makes.
fn difference(deployment: &Value, service: &Value, data: &Value, basics: &Basics) -> Option<&'static str> {
    let (pod, container) = (&deployment["spec"]["template"]["spec"], container(deployment));
    let (labels, marks) = (json!({ "k8s-app": "kube-dns" }), &deployment["metadata"]["labels"]);
    let has_port =
        |name: &str| items(&container["ports"]).iter().any(|it| it["name"] == name && it["containerPort"] == 53);
    let is_probed = |probe: &str, path: &str| container[probe]["httpGet"]["path"] == path;
    let limit = container["resources"]["limits"]["memory"].as_str().and_then(|it| it.strip_suffix("Mi")?.parse().ok());
    let is_usual = |toleration: &Value| USUAL_TOLERATIONS.iter().any(|key| toleration["key"] == *key);
    let checks = [
        (
            !deployment.is_null() && !service.is_null() && !text(&data["Corefile"]).trim().is_empty(),
            "it is not kubeadm's CoreDNS",
        ),
        (
            marks["app.kubernetes.io/managed-by"].is_null() && marks["addonmanager.kubernetes.io/mode"].is_null(),
            "another tool manages CoreDNS",
        ),
        (
            deployment["spec"]["selector"] == json!({ "matchLabels": labels }) && service["spec"]["selector"] == labels,
            "CoreDNS has other selectors than kubeadm's",
        ),
        (service["spec"]["clusterIP"] == json!(basics.dns), "its Service has another address than kubeadm's"),
        (deployment["spec"]["replicas"].as_u64() > Some(0), "CoreDNS has been scaled to no pods"),
        (
            entries(data).count() == 1 && items(&pod["volumes"]).len() == 1 && items(&container["env"]).is_empty(),
            "CoreDNS reads more than its Corefile",
        ),
        (
            items(&pod["containers"]).len() == 1
                && container["name"] == "coredns"
                && container["args"] == json!(["-conf", "/etc/coredns/Corefile"])
                && pod["hostNetwork"] != true
                && pod["dnsPolicy"] == "Default"
                && has_port("dns")
                && has_port("dns-tcp")
                && is_probed("readinessProbe", "/ready")
                && is_probed("livenessProbe", "/health"),
            "CoreDNS's pods have been changed",
        ),
        (
            limit.is_some_and(|limit: u64| limit <= MEMORY_LIMIT),
            "CoreDNS may use more memory than kpush would allow it",
        ),
        (items(&pod["tolerations"]).iter().all(is_usual), "CoreDNS has tolerations of its own"),
    ];
    checks.into_iter().find(|(holds, _)| !holds).map(|(_, why)| why)
}
