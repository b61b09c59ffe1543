//! Blocks the plan that would make `restricted` a running cluster's default, while the API says that a pod or a workload's
//! template would be refused. Such a pod would run on, and then fail to come back after the next drain.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::components::files::API_SERVER;
use crate::components::profile::ADMISSION_PATH;
use crate::error::{Error, Result};
use crate::host::ClusterReader;
use crate::inventory::HostId;
use crate::plan::Plan;
use crate::probe::cluster::{ClusterState, items};
use crate::probe::objects::{NAMESPACE, ObjectName, Objects};
use crate::probe::search::{Search, is_owned_by, uid};
use crate::render::Rendered;
use crate::state::Member;

const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
/// How many templates one request has judged, which keeps it within its time limit.
const AT_ONCE: usize = 200;
const MOST_NAMED: usize = 30;

/// Adds a blocker to a plan that makes the switch, unless a dry run finds nothing that would be refused.
pub async fn guard(
    fleet: &impl ClusterReader,
    cluster: &ClusterState,
    (members, rendered): (&[Member<'_>], &Rendered),
    plan: &mut Plan,
) {
    let lacks_it = |member: &Member<'_>| {
        let good = member.state.and_then(|state| state.stamps.get(API_SERVER)?.good());
        good.is_some_and(|good| !good.files.contains(ADMISSION_PATH))
    };
    let wants_it = rendered.hosts.values().flatten().any(|desired| desired.playbook.has(ADMISSION_PATH));
    if !(wants_it && members.iter().any(lacks_it) && plan.steps().any(|step| step.playbook == API_SERVER)) {
        return;
    }
    let found = match cluster.master.filter(|_| cluster.api.is_some()) {
        Some(master) => refused(fleet, master).await,
        None => Err(Error::failed("the API does not answer").help("mend the cluster on its present profile first")),
    };
    plan.blockers.extend(match found {
        Ok(refused) => (!refused.is_empty()).then(|| refusal(&refused)),
        Err(error) => Some(error.at("the dry run for the hardened profile")),
    });
}

/// What would be refused, each with the reason. One whose owner is refused too is left out.
async fn refused(fleet: &impl ClusterReader, master: HostId) -> Result<BTreeMap<ObjectName, String>> {
    let objects = fleet.search(master, &Search::PodMakers).await?;
    // Replicas are alike, so each template is sent once.
    let mut alike: BTreeMap<String, (Value, Vec<&ObjectName>)> = BTreeMap::new();
    for (name, object) in objects.iter().filter(|(name, it)| gets_default(name, &objects) && is_live(&it.body)) {
        let template = essence(&object.body);
        alike.entry(template.to_string()).or_insert((template, Vec::new())).1.push(name);
    }
    let (templates, names): (Vec<Value>, Vec<_>) = alike.into_values().unzip();
    let mut refused = BTreeMap::new();
    for (templates, names) in templates.chunks(AT_ONCE).zip(names.chunks(AT_ONCE)) {
        for (verdict, names) in fleet.violations(master, templates).await?.into_iter().zip(names) {
            refused.extend(names.iter().filter_map(|name| Some(((*name).clone(), verdict.clone()?))));
        }
    }
    let owners = Vec::from_iter(refused.keys().filter(|it| it.kind != "Pod").map(|name| uid(&objects[name].body)));
    refused.retain(|name, _| !owners.iter().any(|owner| is_owned_by(&objects[name].body, owner)));
    Ok(refused)
}

/// Whether the object is in a namespace that is not exempt, and has no level of its own.
fn gets_default(name: &ObjectName, objects: &Objects) -> bool {
    name.namespace.as_ref().is_some_and(|namespace| {
        let own = objects.get(&ObjectName { kind: NAMESPACE.to_owned(), namespace: None, name: namespace.clone() });
        namespace != "kube-system" && own.is_none_or(|own| own.body["metadata"]["labels"][ENFORCE].is_null())
    })
}

/// False for what has ended, and for a Deployment's earlier revisions, which no edit of the Deployment could mend.
fn is_live(object: &Value) -> bool {
    let status = &object["status"];
    let has_ended = match object["kind"].as_str() {
        Some("Pod") => status["phase"] == "Succeeded" || status["phase"] == "Failed",
        Some("Job") => (items(&status["conditions"]).iter())
            .any(|it| (it["type"] == "Complete" || it["type"] == "Failed") && it["status"] == "True"),
        Some("ReplicaSet") => {
            object["spec"]["replicas"] == 0 && !items(&object["metadata"]["ownerReferences"]).is_empty()
        }
        _ => false,
    };
    !has_ended && object["metadata"]["deletionTimestamp"].is_null()
}

/// The object's pod as a template, without what Pod Security ignores and may hold a secret, differs between replicas, or is
/// valid only in its own kind of object.
fn essence(object: &Value) -> Value {
    let pod = match object["kind"].as_str() {
        Some("Pod") => object,
        Some("CronJob") => &object["spec"]["jobTemplate"]["spec"]["template"],
        _ => &object["spec"]["template"],
    };
    let remove = |value: &mut Value, keys: &[&str]| {
        value.as_object_mut().into_iter().for_each(|fields| fields.retain(|key, _| !keys.contains(&key.as_str())));
    };
    let mut spec = pod["spec"].clone();
    remove(&mut spec, &["affinity", "ephemeralContainers", "hostname", "nodeName", "subdomain"]);
    for list in ["containers", "initContainers"] {
        for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            remove(container, &["args", "command", "env", "envFrom", "volumeDevices", "volumeMounts"]);
        }
    }
    if let Some(volumes) = spec.get_mut("volumes").and_then(Value::as_array_mut) {
        volumes.retain(|volume| volume["projected"].is_null() && volume["persistentVolumeClaim"].is_null());
    }
    let mut annotations = pod["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    annotations.retain(|key, _| key.starts_with("container.apparmor.security.beta.kubernetes.io/"));
    json!({ "metadata": { "annotations": annotations }, "spec": spec })
}

fn refusal(refused: &BTreeMap<ObjectName, String>) -> Error {
    let namespaces = Vec::from_iter(BTreeSet::from_iter(refused.keys().filter_map(|name| name.namespace.as_deref())));
    let error = Error::failed("the hardened profile enforces Pod Security `restricted`, which would refuse these")
        .help(format!(
            "mend their securityContext, or give a namespace a level of its own, baseline or privileged: \
         `kubectl label namespace {} {ENFORCE}=privileged`",
            namespaces.join(" ")
        ));
    let named = refused.iter().take(MOST_NAMED).map(|(name, why)| format!("{name}: {}", headings(why)));
    let more = (refused.len() > MOST_NAMED).then(|| format!("and {} more", refused.len() - MOST_NAMED));
    named.chain(more).fold(error, Error::evidence)
}

/// The rules that the API names, without the long explanation in brackets after each.
fn headings(reasons: &str) -> String {
    let mut depth = 0_usize;
    let outside = reasons.chars().filter(|c| {
        depth += usize::from(*c == '(');
        let is_outside = depth == 0;
        depth = depth.saturating_sub(usize::from(*c == ')'));
        is_outside && !c.is_control()
    });
    String::from_iter(outside).replace(" ,", ",").trim_end().to_owned()
}
