//! Lists the hosts, and groups the workers into pools by their labels and taints. Each setting goes to the widest level
//! at which all hosts have it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde_json::{Value, json};

use super::cluster::Basics;
use super::values::{self, entries};
use super::{Draft, Found, Member};
use crate::family::Family;
use crate::inventory::{MASTERS, overlay};
use crate::probe::cluster::{items, text};

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
/// Parts of the keys of labels and taints that describe a machine or its state. Whoever set them goes on doing so.
const OBSERVED: [&str; 12] = [
    "beta.kubernetes.io/",
    "ClusterAutoscaler",
    "csi.",
    "feature.node.kubernetes.io/",
    "kubernetes.io/arch",
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "node.cilium.io/",
    "node.cloudprovider.kubernetes.io/",
    "node.kubernetes.io/instance-type",
    "node.kubernetes.io/windows-build",
    "topology.",
];
/// The starts of the names under which the API records a label that an operator chose.
const OPERATORS: [&str; 7] = ["kubeadm", "kubectl", "kubelet", "k9s", "node-fetch", "OpenAPI-Generator", "Terraform"];

/// A Node's addresses of one type.
pub fn addresses(node: &Value, kind: &str) -> Vec<IpAddr> {
    let listed = items(&node["status"]["addresses"]).iter().filter(|address| address["type"] == kind);
    listed.filter_map(|address| address["address"].as_str()?.parse().ok()).collect()
}

/// A host with all that it must have, however it inherits that.
struct Entry<'a> {
    member: &'a Member<'a>,
    /// Its `labels` and `components`.
    settings: Value,
    taints: BTreeSet<String>,
}

/// `components` has each member's own.
pub fn read(found: &Found<'_>, basics: &Basics, mut components: Vec<Value>, draft: &mut Draft) {
    let shared = values::shared(components.iter());
    components.iter_mut().for_each(|own| *own = values::beyond(own, &shared));
    if shared["kubelet"]["flags"]["cloud-provider"] == "external" {
        draft.inventory["cluster"]["cloud_provider"] = json!("external");
    }
    overlay(&mut draft.inventory["components"], shared);
    let all = found.members.iter().zip(components).map(|(member, components)| {
        let settings = values::without_empty(json!({ "labels": labels(member.node), "components": components }));
        Entry { member, settings, taints: taints(member.node) }
    });
    let (mut masters, workers): (Vec<_>, Vec<_>) = all.partition(|entry| entry.member.is_master());
    let mut taken = BTreeSet::from_iter(found.members.iter().map(|it| it.name).chain([MASTERS]).map(str::to_owned));
    let mut free_name = |wish: &str| {
        let mut names = (1..).map(|number| if number == 1 { wish.to_owned() } else { format!("{wish}-{number}") });
        names.find(|name| taken.insert(name.clone())).unwrap_or_default()
    };

    let taint = format!("{CONTROL_PLANE}:NoSchedule");
    let is_schedulable = masters.iter().any(|master| !master.taints.contains(&taint));
    masters.iter_mut().filter(|_| !is_schedulable).for_each(|master| _ = master.taints.remove(&taint));
    draft.inventory["masters"] = group(&masters, basics, draft);
    draft.report.keeps.add(format!("the masters {}", names(&masters)));
    if is_schedulable {
        let pool = free_name("control-plane");
        overlay(&mut draft.inventory["masters"], json!({ "schedulable": true, "pool": pool }));
        draft.inventory["pools"][&pool] = json!({});
    }

    for (labels, entries) in pools(workers) {
        let name = free_name(&wished_name(&labels, &entries[0].taints));
        draft.report.keeps.add(format!("the labels and taints of {}, as the pool {name}", names(&entries)));
        draft.inventory["pools"][&name] = group(&entries, basics, draft);
    }
}

fn names(entries: &[Entry<'_>]) -> String {
    const SHOWN: usize = 5;
    let shown = Vec::from_iter(entries.iter().take(SHOWN).map(|entry| entry.member.name)).join(", ");
    if entries.len() > SHOWN { format!("{shown} and {} more", entries.len() - SHOWN) } else { shown }
}

/// The labels that an operator gave the Node.
fn labels(node: &Value) -> Value {
    let is_a_controllers = |key: &str| {
        let all = items(&node["metadata"]["managedFields"]).iter();
        let writers = all.filter(|it| !it["fieldsV1"]["f:metadata"]["f:labels"][format!("f:{key}")].is_null());
        let writers = Vec::from_iter(writers.map(|writer| text(&writer["manager"])));
        !writers.is_empty() && !writers.iter().any(|writer| OPERATORS.iter().any(|start| writer.starts_with(start)))
    };
    let is_chosen = |key: &str| key != CONTROL_PLANE && !is_observed(key) && !is_a_controllers(key);
    let chosen = entries(&node["metadata"]["labels"]).filter(|(key, _)| is_chosen(key));
    Value::Object(chosen.map(|(key, value)| (key.clone(), value.clone())).collect())
}

fn is_observed(key: &str) -> bool {
    OBSERVED.iter().any(|part| key.contains(part))
}

fn taints(node: &Value) -> BTreeSet<String> {
    let chosen = items(&node["spec"]["taints"]).iter().filter_map(|taint| {
        let (key, value, effect) = (text(&taint["key"]), text(&taint["value"]), text(&taint["effect"]));
        let pair = if value.is_empty() { key.clone() } else { format!("{key}={value}") };
        (!key.starts_with("node.kubernetes.io/") && !is_observed(&key)).then(|| format!("{pair}:{effect}"))
    });
    chosen.collect()
}

/// The workers by their labels and taints. A label with another value on each of more than two workers is the host's
/// own: with a pool for each host, a rollout would take them all at once.
fn pools(workers: Vec<Entry<'_>>) -> Vec<(BTreeMap<String, String>, Vec<Entry<'_>>)> {
    let mut values: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (key, value) in workers.iter().flat_map(|worker| entries(&worker.settings["labels"])) {
        values.entry(key.clone()).or_default().push(text(value));
    }
    values.retain(|_, all| all.len() <= 2 || BTreeSet::from_iter(all.iter()).len() < all.len());
    let mut pools: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for worker in workers {
        let labels = entries(&worker.settings["labels"]).filter(|(key, _)| values.contains_key(*key));
        let labels = BTreeMap::from_iter(labels.map(|(key, value)| (key.clone(), text(value))));
        pools.entry((labels, worker.taints.clone())).or_default().push(worker);
    }
    pools.into_iter().map(|((labels, _), entries)| (labels, entries)).collect()
}

/// A pool's name: its role, or else what a label or a taint calls it.
fn wished_name(labels: &BTreeMap<String, String>, taints: &BTreeSet<String>) -> String {
    let last_part = |key: &str| key.rsplit('/').next().unwrap_or_default().to_owned();
    let role = labels.keys().find(|key| key.starts_with("node-role.kubernetes.io/")).map(|key| last_part(key));
    let label = labels
        .iter()
        .min_by_key(|(key, _)| !key.contains("pool"))
        .map(|(key, value)| if ["", "true", "yes"].contains(&value.as_str()) { last_part(key) } else { value.clone() });
    let taint = taints.first().and_then(|taint| taint.split(':').next()?.rsplit('=').next()).map(last_part);
    let wish = role.or(label).or(taint).unwrap_or_default().to_ascii_lowercase();
    let wish = String::from_iter(wish.replace(|c: char| !c.is_ascii_alphanumeric(), "-").chars().take(50));
    Some(wish.trim_matches('-')).filter(|wish| !wish.is_empty()).unwrap_or("workers").to_owned()
}

/// The table of the masters or of a pool.
fn group(entries: &[Entry<'_>], basics: &Basics, draft: &mut Draft) -> Value {
    let mut table = values::shared(entries.iter().map(|entry| &entry.settings));
    let taints =
        entries.iter().map(|entry| entry.taints.clone()).reduce(|one, other| &one & &other).unwrap_or_default();
    let listed = |taints: BTreeSet<String>| json!((!taints.is_empty()).then_some(taints));
    let hosts = entries.iter().map(|Entry { member, settings, taints: own }| {
        let mut host = values::beyond(settings, &table);
        let (node_ip, taints) = (node_ips(member, basics, draft), listed(own - &taints));
        overlay(
            &mut host,
            json!({ "name": member.name, "address": member.address, "node_ip": node_ip, "taints": taints }),
        );
        host
    });
    table["hosts"] = hosts.collect();
    table["taints"] = listed(taints);
    table
}

/// The Node's address in each of the cluster's families.
fn node_ips(member: &Member<'_>, basics: &Basics, draft: &mut Draft) -> Value {
    let reported = addresses(member.node, "InternalIP");
    let of_family = |family| reported.iter().copied().find(|address| Family::of(*address) == family);
    let own = Vec::from_iter(basics.pods.families().iter().filter_map(of_family));
    for family in basics.pods.families().iter().filter(|family| of_family(*family).is_none()) {
        draft.report.changes.add_on(member.name, format!("its Node gets an {family} address too, which kpush picks"));
    }
    match own[..] {
        [] => Value::Null,
        [only] => json!(only),
        _ => json!(own),
    }
}
