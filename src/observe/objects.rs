//! The Kubernetes objects that kpush has applied: how they are marked, found and judged.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::{Value, json};

use super::READ_SH;
use super::cluster::{items, text};
use super::sections::Sections;
use crate::names::{Digest, quote};

/// On each object that kpush applies: the playbook, the digest of what was applied, and the name
/// that it had then. Labels and annotations get copied; an object under another name is not kpush's.
pub const PLAYBOOK_LABEL: &str = "kpush/playbook";
const DIGEST_ANNOTATION: &str = "kpush/digest";
const NAME_ANNOTATION: &str = "kpush/object";

/// The kinds that are always listed. The record has any others that a manifest has had.
pub const KINDS: [&str; 12] = [
    "Namespace",
    "ServiceAccount",
    "ConfigMap",
    "Service",
    "ClusterRole.rbac.authorization.k8s.io",
    "ClusterRoleBinding.rbac.authorization.k8s.io",
    "Role.rbac.authorization.k8s.io",
    "RoleBinding.rbac.authorization.k8s.io",
    "Deployment.apps",
    "DaemonSet.apps",
    "PodDisruptionBudget.policy",
    "RuntimeClass.node.k8s.io",
];

pub const NAMESPACE: &str = "Namespace";
pub const CRD: &str = "CustomResourceDefinition.apiextensions.k8s.io";
const API_SERVICE: &str = "APIService.apiregistration.k8s.io";

pub type Objects = BTreeMap<ObjectName, Object>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectName {
    /// With its group, as kubectl takes it: `Deployment.apps`.
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub playbook: String,
    /// How far it is from being usable, if it is not yet.
    pub unready: Option<String>,
    /// It should have pods and none is available, or its last change has not replaced the old ones.
    pub down: bool,
    pub body: Value,
}

impl ObjectName {
    pub fn of(object: &Value) -> Self {
        let (kind, version) = (text(&object["kind"]), text(&object["apiVersion"]));
        // Legacy releases serve these under two groups.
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

    pub fn runs_pods(&self) -> bool {
        matches!(self.kind.as_str(), "Deployment.apps" | "DaemonSet.apps" | "StatefulSet.apps")
    }

    /// Whether it is usable only once some pods are.
    pub fn needs_pods(&self) -> bool {
        self.runs_pods() || self.kind == API_SERVICE
    }

    /// The groups of Kubernetes itself are one word, or under its own domain.
    pub fn is_custom(&self) -> bool {
        self.kind.matches('.').count() > 1 && !self.kind.ends_with(".k8s.io")
    }

    /// Deleting it would delete other things, or somebody's data.
    pub fn holds_data(&self) -> bool {
        [NAMESPACE, CRD, "PersistentVolumeClaim", "PersistentVolume"].contains(&self.kind.as_str())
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
            API_SERVICE => (unmet("Available"), unmet("Available").is_some()),
            _ if name.runs_pods() => rollout(object),
            _ => (None, false),
        };
        Self { playbook: text(&object["metadata"]["labels"][PLAYBOOK_LABEL]), unready, down, body: object.clone() }
    }

    /// Whether it was applied from exactly this.
    pub fn is(&self, wanted: &Value) -> bool {
        let digest = |object: &Value| text(&object["metadata"]["annotations"][DIGEST_ANNOTATION]);
        digest(&self.body) == digest(wanted)
    }
}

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

/// Those in kubectl's list that kpush itself applied, and that are not being deleted.
pub(super) fn own(list: &Value) -> impl Iterator<Item = (ObjectName, Object)> {
    let staying = items(&list["items"]).iter().filter(|object| object["metadata"]["deletionTimestamp"].is_null());
    staying.filter_map(|object| {
        let (name, applied_as) = (ObjectName::of(object), text(&object["metadata"]["annotations"][NAME_ANNOTATION]));
        let namespace = applied_as.split_once(' ')?.1.split_once('/').map(|(namespace, _)| namespace.to_owned());
        let written = ObjectName { namespace, ..name.clone() };
        (written.to_string() == applied_as && written.in_cluster().contains(&name))
            .then(|| (name, Object::from_json(object)))
    })
}

/// Lists kpush's objects of these kinds. A kind that the API does not serve fails a whole list, so
/// then each is asked for alone; and kubectl prints an empty list even when it fails.
pub fn script(kinds: &BTreeSet<String>) -> String {
    let list = |number: usize, kinds: &str| {
        let get = format!("kube --request-timeout 20s get {} -A -l {PLAYBOOK_LABEL} -o json", quote(kinds));
        format!("section list-{number} && {get}")
    };
    let together = list(0, &Vec::from_iter(kinds.iter().map(String::as_str)).join(","));
    let alone: String = kinds.iter().enumerate().map(|(number, kind)| list(number, kind) + "\n").collect();
    format!("{READ_SH}{together} && exit\n{alone}check_api_server /healthz >&2\n")
}

pub fn parse(kinds: &BTreeSet<String>, output: &[u8]) -> Objects {
    let sections = Sections::new(output);
    let lists =
        (0..kinds.len()).filter_map(|number| serde_json::from_str(sections.text(&format!("list-{number}"))).ok());
    lists.flat_map(|list: Value| Vec::from_iter(own(&list))).collect()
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
