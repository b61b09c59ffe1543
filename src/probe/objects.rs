//! Marks and finds the Kubernetes objects that kpush has applied, and judges whether they are ready. An object is
//! kpush's only if its marks name that very object.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::{Value, json};

use super::READ_SH;
use super::cluster::{items, text};
use super::sections::Sections;
use crate::error::{Error, Result};
use crate::names::{Digest, command_line, quote};

pub(super) const OBJECTS_SH: &str = include_str!("objects.sh");

/// The marks on each object that kpush applies: its playbook, the digest of what was applied, and its own name. The
/// name is there because labels and annotations get copied, and a copy under another name is not kpush's.
pub const PLAYBOOK_LABEL: &str = "kpush/playbook";
const DIGEST_ANNOTATION: &str = "kpush/digest";
const NAME_ANNOTATION: &str = "kpush/object";

/// The kinds that are always searched for kpush's objects. The record lists any others that a manifest has had.
pub const KINDS: [&str; 12] = [
    "Namespace",
    "ServiceAccount",
    "ConfigMap",
    "Service",
    "ClusterRole.rbac.authorization.k8s.io",
    BINDING,
    "Role.rbac.authorization.k8s.io",
    "RoleBinding.rbac.authorization.k8s.io",
    "Deployment.apps",
    "DaemonSet.apps",
    "PodDisruptionBudget.policy",
    "RuntimeClass.node.k8s.io",
];

/// The groups under `k8s.io` that Kubernetes itself serves.
const OWN_GROUPS: [&str; 16] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "auditregistration",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "settings",
    "storage",
];

/// The built-in kinds that manifests have and that are in no namespace, beside those whose names start with `Cluster`.
const CLUSTER_WIDE: [&str; 12] = [
    NAMESPACE,
    "APIService",
    "CSIDriver",
    "CustomResourceDefinition",
    "IngressClass",
    "MutatingWebhookConfiguration",
    "PersistentVolume",
    "PriorityClass",
    "RuntimeClass",
    "StorageClass",
    "ValidatingAdmissionPolicy",
    "ValidatingWebhookConfiguration",
];

pub const NAMESPACE: &str = "Namespace";
pub const BINDING: &str = "ClusterRoleBinding.rbac.authorization.k8s.io";
pub const CRD: &str = "CustomResourceDefinition.apiextensions.k8s.io";
const API_SERVICE: &str = "APIService.apiregistration.k8s.io";

pub type Objects = BTreeMap<ObjectName, Object>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectName {
    /// The kind with its group, as kubectl takes it: `Deployment.apps`.
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
}

/// A live object, with kpush's judgement of its readiness.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub playbook: String,
    /// Why the object is not usable yet, or None if it is.
    pub unready: Option<String>,
    /// Whether the object is out of service: nothing of it is available, or its last change has not replaced old pods.
    pub down: bool,
    pub body: Value,
}

impl ObjectName {
    pub fn of(object: &Value) -> Self {
        let (kind, version) = (text(&object["kind"]), text(&object["apiVersion"]));
        // Legacy releases also serve these kinds under `extensions`. Use the newer group, so that each has one name.
        let group = match (version.split_once('/').map(|(group, _)| group), kind.as_str()) {
            (Some("extensions"), "Ingress" | "NetworkPolicy") => Some("networking.k8s.io"),
            (Some("extensions"), "PodSecurityPolicy") => Some("policy"),
            (Some("extensions"), _) => Some("apps"),
            (group, _) => group,
        };
        Self {
            kind: group.map_or_else(|| kind.clone(), |group| format!("{kind}.{group}")),
            namespace: Some(text(&object["metadata"]["namespace"])).filter(|namespace| !namespace.is_empty()),
            name: text(&object["metadata"]["name"]),
        }
    }

    /// The names that an object written with this one may have in the cluster. Only the API knows
    /// whether its kind takes a namespace: it fills in `default`, or drops the one given.
    pub fn in_cluster(&self) -> [Self; 2] {
        let other = if self.namespace.is_some() { None } else { Some("default".to_owned()) };
        [self.clone(), Self { namespace: other, ..self.clone() }]
    }

    pub fn find<'a>(&self, objects: &'a Objects) -> Option<&'a Object> {
        self.in_cluster().iter().find_map(|name| objects.get(name))
    }

    /// Whether the kind is known to take no namespace.
    pub fn is_cluster_wide(&self) -> bool {
        let kind = self.kind.split('.').next().unwrap_or_default();
        !self.is_custom() && (kind.starts_with("Cluster") || CLUSTER_WIDE.contains(&kind))
    }

    pub fn runs_pods(&self) -> bool {
        matches!(self.kind.as_str(), "Deployment.apps" | "DaemonSet.apps" | "StatefulSet.apps")
    }

    /// Whether it is usable only once some pods are.
    pub fn needs_pods(&self) -> bool {
        self.runs_pods() || self.kind == API_SERVICE
    }

    /// Whether the kind comes from a CRD or an extension API. A group under `k8s.io` can be custom too, as that of
    /// volume snapshots is.
    pub fn is_custom(&self) -> bool {
        let group = self.kind.split_once('.').map_or("", |(_, group)| group);
        group.contains('.') && !group.strip_suffix(".k8s.io").is_some_and(|group| OWN_GROUPS.contains(&group))
    }

    /// Whether deleting the object may lose data that no manifest can bring back.
    pub fn holds_data(&self) -> bool {
        self.outlives_its_manifest() || self.is_custom() || ["StatefulSet.apps", "Secret"].contains(&self.kind.as_str())
    }

    /// Whether the object stays, without a warning, after it leaves its manifest, until a flag names it. Such objects
    /// are there for others to use, and do no harm unused.
    pub fn outlives_its_manifest(&self) -> bool {
        [NAMESPACE, CRD, "PersistentVolumeClaim", "PersistentVolume"].contains(&self.kind.as_str())
    }

    /// The ways in which a command-line flag can name the object, the shortest first.
    pub fn spellings(&self) -> Vec<String> {
        let (short, name) = (self.kind.split('.').next().unwrap_or_default(), &self.name);
        let namespace = self.namespace.as_deref().unwrap_or("default");
        [short, &self.kind]
            .iter()
            .flat_map(|kind| [format!("{kind}/{name}"), format!("{kind}/{namespace}/{name}")])
            .collect()
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self.kind.split('.').next().unwrap_or_default();
        match &self.namespace {
            Some(namespace) => write!(f, "{kind} {namespace}/{}", self.name),
            None => write!(f, "{kind} {}", self.name),
        }
    }
}

/// Marks `object` as the playbook's.
pub fn mark(object: &mut Value, playbook: &str) {
    let (digest, name) = (Digest::of(format!("{playbook} {object}")), ObjectName::of(object));
    object["metadata"]["labels"][PLAYBOOK_LABEL] = json!(playbook);
    object["metadata"]["annotations"][DIGEST_ANNOTATION] = json!(digest);
    object["metadata"]["annotations"][NAME_ANNOTATION] = json!(name.to_string());
}

/// `object` without kpush's annotations, for a person to read.
pub fn unmarked(mut object: Value) -> Value {
    if let Some(annotations) = object["metadata"]["annotations"].as_object_mut() {
        annotations.retain(|key, _| key != DIGEST_ANNOTATION && key != NAME_ANNOTATION);
    }
    object
}

/// `object` as its manifest has it.
pub fn without_marks(object: Value) -> Value {
    let mut object = unmarked(object);
    object["metadata"]["labels"].as_object_mut().map(|labels| labels.remove(PLAYBOOK_LABEL));
    object
}

impl Object {
    pub fn from_json(object: &Value) -> Self {
        let name = ObjectName::of(object);
        let unmet = |condition: &str| {
            let found = items(&object["status"]["conditions"]).iter().find(|found| found["type"] == condition);
            let why = found.map(|found| format!(": {}", text(&found["message"]))).unwrap_or_default();
            found.is_none_or(|found| found["status"] != "True").then(|| format!("is not {condition}{why}"))
        };
        let (unready, down) = match name.kind.as_str() {
            CRD => (unmet("Established"), false),
            "Job.batch" => (unmet("Complete"), unmet("Failed").is_none()),
            "PersistentVolumeClaim" => {
                ((object["status"]["phase"] != "Bound").then(|| "is not bound".to_owned()), false)
            }
            "Service" if object["spec"]["type"] == "LoadBalancer" => (
                items(&object["status"]["loadBalancer"]["ingress"]).is_empty().then(|| "has no address".to_owned()),
                false,
            ),
            API_SERVICE => (unmet("Available"), unmet("Available").is_some()),
            _ if name.runs_pods() => rollout(object),
            _ => (None, false),
        };
        Self { playbook: text(&object["metadata"]["labels"][PLAYBOOK_LABEL]), unready, down, body: object.clone() }
    }

    /// Whether it has been deleted, and is only waiting for its finalizers.
    pub fn is_leaving(&self) -> bool {
        !self.body["metadata"]["deletionTimestamp"].is_null()
    }

    /// Whether kpush applied it.
    pub fn is_own(&self) -> bool {
        is_own(&self.body)
    }

    /// Whether this is CoreDNS's Deployment, scaled to zero although its manifest `wanted` asks for replicas.
    pub fn is_stopped_dns(&self, wanted: &Value) -> bool {
        self.is_dns() && self.body["spec"]["replicas"] == 0 && wanted["spec"]["replicas"] != 0
    }

    /// Whether it is CoreDNS's Deployment, and none of its pods is available.
    pub fn is_broken_dns(&self) -> bool {
        self.is_dns() && self.serves_nothing()
    }

    /// Whether it is out of service, and not merely in the middle of a rollout.
    pub fn serves_nothing(&self) -> bool {
        let has_any = |field: &str| self.body["status"][field].as_u64() > Some(0);
        self.down && !has_any("availableReplicas") && !has_any("numberAvailable")
    }

    /// Whether it is the ConfigMap of kpush's own CoreDNS manifest, with another Corefile than kpush applied.
    pub fn is_edited_corefile(&self) -> bool {
        let mut applied = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": { "name": "coredns", "namespace": "kube-system" },
            "data": { "Corefile": self.body["data"]["Corefile"] },
        });
        mark(&mut applied, &self.playbook);
        self.playbook == "coredns" && ObjectName::of(&self.body) == ObjectName::of(&applied) && !self.is(&applied)
    }

    fn is_dns(&self) -> bool {
        self.playbook == "coredns" && self.body["kind"] == "Deployment"
    }

    /// Whether the object was last applied from exactly `wanted`, going by the digest annotation.
    pub fn is(&self, wanted: &Value) -> bool {
        let digest = |object: &Value| text(&object["metadata"]["annotations"][DIGEST_ANNOTATION]);
        digest(&self.body) == digest(wanted)
    }
}

/// The values of `Object::unready` and `Object::down` for a Deployment, DaemonSet or StatefulSet.
fn rollout(object: &Value) -> (Option<String>, bool) {
    let count = |part: &str, field: &str| object[part][field].as_u64().unwrap_or_default();
    let status = |field: &str| count("status", field);
    let (wanted, available, updated, total) = if object["kind"] == "DaemonSet" {
        ["desiredNumberScheduled", "numberAvailable", "updatedNumberScheduled", "currentNumberScheduled"]
            .map(status)
            .into()
    } else {
        let available = if object["kind"] == "StatefulSet" { "readyReplicas" } else { "availableReplicas" };
        (count("spec", "replicas"), status(available), status("updatedReplicas"), status("replicas"))
    };
    let strategy = &object["spec"]["updateStrategy"];
    let by_hand = strategy["type"] == "OnDelete" || strategy["rollingUpdate"]["partition"].as_u64() > Some(0);
    let rolled_out = status("observedGeneration") >= count("metadata", "generation")
        && (by_hand || updated >= wanted.max(total))
        && available >= wanted;
    let unready = (!rolled_out).then(|| format!("has {available} of {wanted} pods available and {updated} up to date"));
    // A DaemonSet's pod on a node that is off stays old, through no fault of the change.
    let stalled = !by_hand && total > updated && object["kind"] != "DaemonSet";
    (unready, stalled || (wanted > 0 && available == 0))
}

/// Whether kpush applied this object. Marks get copied to other objects, so the name in them must be its own.
fn is_own(object: &Value) -> bool {
    let (name, applied_as) = (ObjectName::of(object), text(&object["metadata"]["annotations"][NAME_ANNOTATION]));
    let place = applied_as.split_once(' ').and_then(|(_, place)| place.split_once('/'));
    let written = ObjectName { namespace: place.map(|(namespace, _)| namespace.to_owned()), ..name.clone() };
    object["metadata"]["labels"][PLAYBOOK_LABEL].is_string()
        && written.to_string() == applied_as
        && written.in_cluster().contains(&name)
}

/// The objects in kubectl's list that kpush itself applied. Those that are being deleted are among them.
pub fn own(list: &Value) -> impl Iterator<Item = (ObjectName, Object)> {
    let own = items(&list["items"]).iter().filter(|object| is_own(object));
    own.map(|object| (ObjectName::of(object), Object::from_json(object)))
}

/// The script that lists kpush's objects of these kinds.
pub fn script(kinds: &BTreeSet<String>) -> String {
    kinds_script(kinds, &["-A", "-l", PLAYBOOK_LABEL, "-o", "json"])
}

pub fn kinds_script(kinds: &BTreeSet<String>, options: &[&str]) -> String {
    format!("{READ_SH}{OBJECTS_SH}{}", list_kinds(kinds, options))
}

/// The commands that list objects of these kinds, and exit. They try all in one call, and then one by one, since a kind
/// that the API does not serve fails the whole call.
pub fn list_kinds(kinds: &BTreeSet<String>, options: &[&str]) -> String {
    let all = Vec::from_iter(kinds.iter().map(String::as_str)).join(",");
    let together =
        format!("section list-0 && kube --request-timeout 20s get {} {}", quote(&all), command_line(options));
    format!("{together} && exit\n{}", each(kinds.iter().map(|kind| [&[kind.as_str()], options].concat())))
}

/// The script that runs `kubectl get` for each request, which is a kind followed by other arguments. The script fails
/// if any request cannot be answered.
pub fn lists_script<'a>(requests: impl Iterator<Item = Vec<&'a str>>) -> String {
    format!("{READ_SH}{OBJECTS_SH}{}", each(requests))
}

fn each<'a>(requests: impl Iterator<Item = Vec<&'a str>>) -> String {
    requests
        .enumerate()
        .map(|(number, words)| format!("list_kind {number} {} || exit\n", command_line(words)))
        .collect()
}

/// What kubectl printed for each request.
pub fn lists(output: &[u8]) -> Vec<String> {
    let (sections, count) = (Sections::new(output), String::from_utf8_lossy(output).matches("\n@@list-").count());
    (0..count).map(|number| sections.text(&format!("list-{number}")).to_owned()).collect()
}

/// All objects in a list script's JSON output. Asked for one name, kubectl prints that object alone, or nothing.
pub fn listed(output: &[u8]) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for list in lists(output).iter().filter(|list| !list.trim().is_empty()) {
        let list: Value = serde_json::from_str(list).map_err(|_| Error::failed("kubectl's list is not JSON"))?;
        objects.extend(if list["kind"] == "List" { items(&list["items"]).to_vec() } else { vec![list] });
    }
    Ok(objects)
}

pub fn parse(output: &[u8]) -> Result<Objects> {
    Ok(own(&json!({ "items": listed(output)? })).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rollout_that_keeps_old_pods_is_unfinished() {
        let judged = |kind: &str, status: Value| {
            let object = json!({ "apiVersion": "apps/v1", "kind": kind, "spec": { "replicas": 2 }, "status": status });
            let Object { unready, down, .. } = Object::from_json(&object);
            (unready.is_some(), down)
        };
        let deployment = |all: u8, updated: u8, available: u8| {
            judged("Deployment", json!({ "replicas": all, "updatedReplicas": updated, "availableReplicas": available }))
        };
        assert_eq!([deployment(2, 2, 2), deployment(2, 2, 1)], [(false, false), (true, false)]);
        assert_eq!([deployment(2, 2, 0), deployment(3, 1, 2)], [(true, true); 2]);
        assert_eq!(
            judged("StatefulSet", json!({ "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2 })),
            (false, false)
        );
    }

    /// Runs the script with a stand-in for kubectl, which prints an empty list and fails with these words.
    fn listing_where_kubectl_says(words: &str) -> Option<Objects> {
        let stand_ins = format!(
            "kube() {{ echo '{{\"kind\":\"List\",\"items\":[]}}'; echo {} >&2; return 1; }}\ncheck_api_server() {{ :; }}\n",
            quote(words)
        );
        let script =
            script(&BTreeSet::from(["Shelf.shop.test".to_owned()])).replace(OBJECTS_SH, &(stand_ins + OBJECTS_SH));
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        output.status.success().then(|| parse(&output.stdout).unwrap())
    }

    #[test]
    fn only_a_kind_that_is_not_served_counts_as_empty() {
        let unknown = "error: the server doesn't have a resource type \"Shelf\"";
        assert_eq!(listing_where_kubectl_says(unknown), Some(Objects::new()));
        let undiscovered = format!("couldn't get resource list for shop.test/v1: unavailable\n{unknown}");
        for words in ["Error from server: conversion webhook failed", "context deadline exceeded", &undiscovered] {
            assert_eq!(listing_where_kubectl_says(words), None, "{words}");
        }
        assert!(parse(b"\n@@list-0\n{ \"items\": [").is_err());
    }

    #[test]
    fn a_custom_kind_under_kubernetes_domain_holds_data() {
        let holds =
            |kind: &str| ObjectName { kind: kind.to_owned(), namespace: None, name: String::new() }.holds_data();
        assert!(holds("VolumeSnapshot.snapshot.storage.k8s.io") && holds("Shelf.shop.test"));
        assert!(!holds("StorageClass.storage.k8s.io") && !holds("Job.batch") && !holds("ConfigMap"));
    }

    #[test]
    fn a_copy_of_a_marked_object_is_not_kpushs() {
        let applied = |namespace: Value| {
            let mut object =
                json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "a", "namespace": namespace } });
            mark(&mut object, "mine");
            object
        };
        let is_own = |written: Value, key: &str, found: Value| {
            let mut object = applied(written);
            object["metadata"][key] = found;
            own(&json!({ "items": [object] })).count() == 1
        };
        assert!(is_own(json!("web"), "namespace", json!("web")));
        assert!(is_own(json!(null), "namespace", json!("default")));
        assert!(is_own(json!("web"), "namespace", json!(null)));
        assert!(!is_own(json!("web"), "namespace", json!("staging")));
        assert!(!is_own(json!(null), "namespace", json!("staging")));
        assert!(!is_own(json!("web"), "name", json!("b")));
        assert!(!is_own(json!("web"), "annotations", json!({})));
    }
}
