//! Lists the namespaces, the pods and all that makes pods, with only what Pod Security goes by.

use serde_json::{Value, json};

use super::objects;

pub const KINDS: [&str; 9] = [
    "Namespace",
    "Pod",
    "ReplicationController",
    "CronJob.batch",
    "Job.batch",
    "DaemonSet.apps",
    "Deployment.apps",
    "ReplicaSet.apps",
    "StatefulSet.apps",
];

/// A line for each object, which is a fraction of its indented JSON. The fields from the labels on are JSON, but for the phase.
const FORMAT: &str = r#"jsonpath={range .items[*]}{.apiVersion}{"\t"}{.kind}{"\t"}{.metadata.namespace}{"\t"}{.metadata.name}{"\t"}{.metadata.uid}{"\t"}{.metadata.deletionTimestamp}{"\t"}{.status.phase}{"\t"}{.metadata.labels}{"\t"}{.metadata.annotations}{"\t"}{.metadata.ownerReferences}{"\t"}{.status.conditions}{"\t"}{.spec}{"\n"}{end}"#;

pub fn script() -> String {
    objects::kinds_script(&KINDS.map(str::to_owned).into(), &["-A", "-o", FORMAT])
}

/// Reads one list that `script` printed.
pub fn parse(list: &str) -> Vec<Value> {
    let object = |line: &str| {
        let fields = Vec::from_iter(line.split('\t'));
        let [version, kind, namespace, name, uid, deleted, phase, ref rest @ ..] = fields[..] else { return None };
        let [labels, annotations, owners, conditions, spec] =
            <[&str; 5]>::try_from(rest).ok()?.map(|text| serde_json::from_str::<Value>(text).unwrap_or_default());
        let metadata = json!({
            "namespace": (!namespace.is_empty()).then_some(namespace), "name": name, "uid": uid, "labels": labels,
            "annotations": annotations, "ownerReferences": owners, "deletionTimestamp": (!deleted.is_empty()).then_some(deleted),
        });
        let status = json!({ "phase": phase, "conditions": conditions });
        (!name.is_empty()).then(
            || json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec, "status": status }),
        )
    };
    list.lines().filter_map(object).collect()
}
