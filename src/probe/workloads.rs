//! Reads the pods, disruption budgets and volumes that a drain or the removal of a node would run into. They are asked
//! for only when a plan has such a step.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::READ_SH;
use super::cluster::{items, text};
use crate::error::{Error, Result};
use crate::inventory::Taint;
use crate::names::quote;

#[derive(Clone, Debug, Default)]
pub struct Workloads {
    /// The pods that a drain would evict, which leaves out DaemonSets' pods, static pods and finished ones.
    pub pods: Vec<Pod>,
    /// The finished pods, which only `Wanted::AllPodsOn` lists.
    pub finished: Vec<Pod>,
    pub budgets: Vec<Budget>,
    pub volumes: Vec<Volume>,
    /// The volumes like those that no claim has now, and whose data is meant to outlast their claims.
    pub retained: Vec<Volume>,
}

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// The pods on these nodes, and every disruption budget.
    PodsOn(&'a [&'a str]),
    /// The same, from one pass through all pods, which is cheaper where the nodes are much of the cluster.
    PodsOnMany(&'a [&'a str]),
    /// The pods on this node, with the finished ones.
    AllPodsOn(&'a str),
    Volumes,
}

/// A PersistentVolume that is bound to a claim, and that only some nodes can use.
#[derive(Clone, Debug)]
pub struct Volume {
    pub name: String,
    /// The claim that the volume is bound to, as `namespace/name`.
    pub claim: String,
    /// Its node affinity: a node must match one of these terms.
    pub terms: Vec<Value>,
}

impl Volume {
    pub fn is_usable_on(&self, node: &str, labels: &BTreeMap<String, String>) -> bool {
        let (labels, fields) = (json!(labels), json!({ "metadata.name": node }));
        self.terms
            .iter()
            .any(|term| all_hold(&term["matchExpressions"], &labels) && all_hold(&term["matchFields"], &fields))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    /// As `namespace/name`.
    pub name: String,
    pub node: String,
    /// Whether a controller will recreate the pod elsewhere.
    pub managed: bool,
    pub empty_dir: bool,
    /// The disruption budgets that cover it.
    pub budgets: Vec<String>,
    pub tolerations: Vec<Value>,
    /// The finalizers that keep it, if it has been deleted.
    pub finalizers: Vec<String>,
    /// Whether none of its containers runs, or will run again. A pod that is deleted must have been released too.
    pub has_ended: bool,
}

impl Pod {
    /// Whether the pod tolerates this taint with no time limit, and so is never evicted for it.
    pub fn outlasts(&self, taint: &Taint) -> bool {
        let tolerates = |toleration: &&Value| {
            let [key, value, effect] = ["key", "value", "effect"].map(|field| text(&toleration[field]));
            (effect.is_empty() || effect == taint.effect)
                && (key.is_empty() || key == taint.key)
                && (toleration["operator"] == "Exists" || value == taint.value)
        };
        // Kubernetes goes by the first that matches.
        self.tolerations.iter().find(tolerates).is_some_and(|toleration| toleration["tolerationSeconds"].is_null())
    }
}

#[derive(Clone, Debug)]
pub struct Budget {
    /// As `namespace/name`.
    pub name: String,
    pub expected: u64,
    pub required: u64,
}

impl Budget {
    /// Whether the budget would allow no eviction even with every pod healthy.
    pub fn is_stuck(&self) -> bool {
        self.required >= self.expected
    }
}

impl Workloads {
    /// The script that lists what is `wanted`, except the lists that need a request for each page. kubectl reads each
    /// list in pages, and prints it as one document.
    pub fn script(wanted: Wanted<'_>) -> String {
        let list = |what: &str| format!("kube --request-timeout 60s get {what} --chunk-size 500 -o json || exit\n");
        let pods = |node: &&str| {
            let running_there = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
            list(&format!("pods -A --field-selector {}", quote(&running_there)))
        };
        let lists = match wanted {
            Wanted::PodsOn(nodes) => String::from_iter(nodes.iter().map(pods)) + &list("poddisruptionbudgets -A"),
            Wanted::AllPodsOn(node) => {
                list(&format!("pods -A --field-selector {}", quote(&format!("spec.nodeName={node}"))))
            }
            Wanted::PodsOnMany(_) => list("poddisruptionbudgets -A"),
            Wanted::Volumes => String::new(),
        };
        format!("{READ_SH}{lists}")
    }

    /// The objects in the script's answer.
    pub fn items(output: &[u8]) -> Result<Vec<Value>> {
        let lists: Vec<Value> = (serde_json::Deserializer::from_slice(output).into_iter().collect::<Result<_, _>>())
            .map_err(|error| Error::failed(format!("cannot read the API's answer: {error}")))?;
        let taken =
            lists.into_iter().filter_map(|mut list| Some(std::mem::take(list.get_mut("items")?.as_array_mut()?)));
        Ok(taken.flatten().collect())
    }

    pub fn parse(output: &[u8]) -> Result<Self> {
        let listed = Self::items(output)?;
        let of_kind = |kind: &'static str| listed.iter().filter(move |item| item["kind"] == kind);
        let budgets = Vec::from_iter(of_kind("PodDisruptionBudget"));
        let budget = |budget: &&Value| Budget {
            name: full_name(budget),
            expected: budget["status"]["expectedPods"].as_u64().unwrap_or_default(),
            required: budget["status"]["desiredHealthy"].as_u64().unwrap_or_default(),
        };
        let mut all = Self { budgets: budgets.iter().map(budget).collect(), ..Self::default() };
        all.add_pods(of_kind("Pod"), &budgets);
        all.add_volumes(of_kind("PersistentVolume"));
        Ok(all)
    }

    pub fn add_volumes<'a>(&mut self, volumes: impl Iterator<Item = &'a Value>) {
        let (volumes, unbound): (Vec<&Value>, Vec<_>) =
            volumes.partition(|volume| volume["status"]["phase"] == "Bound");
        let local = |volume: &Value| {
            let (spec, name) = (&volume["spec"], text(&volume["metadata"]["name"]));
            let claim = format!("{}/{}", text(&spec["claimRef"]["namespace"]), text(&spec["claimRef"]["name"]));
            Some(Volume {
                name,
                claim,
                terms: spec["nodeAffinity"]["required"]["nodeSelectorTerms"].as_array()?.clone(),
            })
        };
        let retained = unbound.into_iter().filter(|volume| volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain");
        self.volumes.extend(volumes.into_iter().filter_map(local));
        self.retained.extend(retained.filter_map(local));
    }

    pub fn add_pods<'a>(&mut self, pods: impl Iterator<Item = &'a Value>, budgets: &[&Value]) {
        let (finished, pods): (Vec<&Value>, Vec<&Value>) = pods.partition(|pod| is_finished(pod));
        let evictable = |pod: &Value| {
            let controller =
                items(&pod["metadata"]["ownerReferences"]).iter().find(|owner| owner["controller"] == true);
            let stays = controller.is_some_and(|owner| owner["kind"] == "DaemonSet")
                || pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string();
            let is_deleted = pod["metadata"]["deletionTimestamp"].is_string();
            (!stays).then(|| Pod {
                name: full_name(pod),
                node: text(&pod["spec"]["nodeName"]),
                managed: controller.is_some(),
                empty_dir: items(&pod["spec"]["volumes"]).iter().any(|volume| volume["emptyDir"].is_object()),
                budgets: budgets.iter().filter(|budget| covers(budget, pod)).map(|budget| full_name(budget)).collect(),
                tolerations: items(&pod["spec"]["tolerations"]).to_vec(),
                finalizers: items(&pod["metadata"]["finalizers"]).iter().filter(|_| is_deleted).map(text).collect(),
                has_ended: if is_deleted { is_released(pod) } else { is_finished(pod) },
            })
        };
        self.pods.extend(pods.into_iter().filter_map(evictable));
        self.finished.extend(finished.into_iter().filter_map(evictable));
    }
}

fn is_finished(pod: &Value) -> bool {
    matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}

/// Whether a deleted pod holds nothing on its node. The kubelet reports the end of the containers first, then unmounts
/// the volumes, and only then cuts the grace period to zero. A forced deletion does that too, while containers still run.
fn is_released(pod: &Value) -> bool {
    pod["metadata"]["deletionGracePeriodSeconds"] == 0 && (is_finished(pod) || containers_have_ended(pod))
}

/// Whether the kubelet has reported the end of every container. Older kubelets leave a deleted pod's phase at Running.
fn containers_have_ended(pod: &Value) -> bool {
    let of = |kind: &str| items(&pod["status"][kind]);
    let mut all = ["containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses"].into_iter().flat_map(of);
    !of("containerStatuses").is_empty() && all.all(|container| container["state"]["terminated"].is_object())
}

fn full_name(object: &Value) -> String {
    format!("{}/{}", text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

fn covers(budget: &Value, pod: &Value) -> bool {
    let (selector, labels) = (&budget["spec"]["selector"], &pod["metadata"]["labels"]);
    let mut equalities = selector["matchLabels"].as_object().into_iter().flatten();
    budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
        && selector.is_object()
        && equalities.all(|(key, value)| labels[key] == *value)
        && all_hold(&selector["matchExpressions"], labels)
}

/// Whether `labels` satisfy each of a selector's expressions.
fn all_hold(expressions: &Value, labels: &Value) -> bool {
    items(expressions).iter().all(|expression| {
        let label = &labels[text(&expression["key"])];
        let number = |value: &Value| value.as_str()?.parse::<i64>().ok();
        let numbers = number(label).zip(number(&expression["values"][0]));
        match expression["operator"].as_str() {
            Some("Gt") => numbers.is_some_and(|(label, limit)| label > limit),
            Some("Lt") => numbers.is_some_and(|(label, limit)| label < limit),
            Some("In") => items(&expression["values"]).contains(label),
            Some("NotIn") => !items(&expression["values"]).contains(label),
            Some("DoesNotExist") => label.is_null(),
            _ => !label.is_null(),
        }
    })
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_volumes_affinity_can_compare_numbers() {
        let holds = |operator: &str, rack: &str| {
            all_hold(&json!([{ "key": "rack", "operator": operator, "values": ["9"] }]), &json!({ "rack": rack }))
        };
        assert!(holds("Gt", "10") && holds("Lt", "8"));
        assert!(!holds("Gt", "9") && !holds("Lt", "10") && !holds("Lt", "none"));
    }

    #[test]
    fn a_pod_has_ended_once_it_is_finished_or_is_deleted_and_holds_nothing() {
        let read = |grace: Option<u32>, phase: &str, states: &[&str]| {
            let deleted = grace.map(|_| "2026-12-01T02:00:00Z");
            let statuses = Vec::from_iter(states.iter().map(|state| json!({ "state": { *state: {} } })));
            let list = json!({ "items": [{
                "kind": "Pod",
                "metadata": {
                    "deletionTimestamp": deleted,
                    "deletionGracePeriodSeconds": grace,
                    "finalizers": ["example.com/keep"],
                },
                "status": { "phase": phase, "containerStatuses": statuses },
            }] });
            let Workloads { pods, finished, .. } = Workloads::parse(list.to_string().as_bytes()).unwrap();
            assert_eq!(finished.len(), usize::from(phase == "Failed"));
            let pod = [pods, finished].concat().remove(0);
            (pod.has_ended, pod.finalizers.len())
        };
        // The kubelet has yet to unmount the volumes of these two.
        assert_eq!(read(Some(30), "Failed", &["terminated"]), (false, 1));
        assert_eq!(read(Some(30), "Running", &["terminated"]), (false, 1));
        assert_eq!(read(None, "Failed", &["terminated"]), (true, 0));
        let deleted = Some(0);
        assert_eq!(read(deleted, "Failed", &["terminated"]), (true, 1));
        assert_eq!(read(deleted, "Running", &["terminated", "terminated"]), (true, 1));
        assert_eq!(read(deleted, "Running", &["terminated", "running"]), (false, 1));
        assert_eq!(read(deleted, "Pending", &[]), (false, 1));
        // This one is between two restarts.
        assert_eq!(read(None, "Running", &["terminated"]), (false, 0));
    }

    #[test]
    fn only_the_named_nodes_pods_are_listed_and_in_pages() {
        // The stand-in for kubectl answers each call with one pod, named after its arguments.
        let stand_in = r#"kubectl() { printf '{"items":[{"kind":"Pod","metadata":{"name":"%s"}}]}\n' "$*"; }"#;
        let script = format!("{stand_in}\n{}", Workloads::script(Wanted::PodsOn(&["w1", "w2"])));
        let calls = Workloads::parse(&Command::new("sh").args(["-c", &script]).output().unwrap().stdout).unwrap().pods;
        let of_pods = Vec::from_iter(calls.iter().filter(|call| call.name.contains("get pods ")));
        assert_eq!(of_pods.len(), 2);
        for (call, node) in of_pods.iter().zip(["w1", "w2"]) {
            assert!(call.name.contains(&format!("spec.nodeName={node},")) && call.name.contains("--chunk-size 500"));
        }
    }
}
