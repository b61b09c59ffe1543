//! Reads the cluster's NetworkPolicies, to tell whether they are enforced and whether any would block `kpush check` or
//! CoreDNS. It never changes a policy.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::host::ClusterReader;
use crate::inventory::{HostId, Inventory};
use crate::playbook::release::{Generation, Release};
use crate::probe::cluster::Api;
use crate::probe::objects::{ObjectName, Objects};
use crate::probe::search::Search;
use crate::render::Manifest;
use crate::state::record::Record;

const KIND: &str = "NetworkPolicy.networking.k8s.io";

async fn list(fleet: &impl ClusterReader, master: HostId) -> Result<Objects> {
    let found = fleet.search(master, &Search::Owners([KIND.to_owned()].into())).await;
    found.map_err(|error| error.at("listing the NetworkPolicies"))
}

async fn whole(fleet: &impl ClusterReader, master: HostId, wanted: impl Fn(&ObjectName) -> bool) -> Result<Objects> {
    let names = BTreeSet::from_iter(list(fleet, master).await?.into_keys().filter(wanted));
    if names.is_empty() { Ok(Objects::new()) } else { fleet.search(master, &Search::Named(names)).await }
}

/// Whether a policy in kube-system may select the test pods of `kpush check`. One with `matchLabels` cannot, as those
/// pods have no label that it could name.
pub async fn may_select_check_pods(fleet: &impl ClusterReader, master: HostId) -> Result<bool> {
    let policies = whole(fleet, master, |name| name.namespace.as_deref() == Some("kube-system")).await?;
    Ok(policies.values().any(|policy| policy.body["spec"]["podSelector"]["matchLabels"].is_null()))
}

/// A note for the plan of a new cluster that will not enforce NetworkPolicy, although the inventory has not opted out.
pub fn left_out(inventory: &Inventory, record: &Record) -> Option<String> {
    let is_current = Release::of(&inventory.cluster.kubernetes).generation == Generation::Current;
    (is_current && !record.founded && inventory.network.wants_policy() && record.images.policy.is_none()).then(|| {
        "NetworkPolicy will not be enforced, as hosts may not reach kube-router's image; set `images.policy`, or `network.policy`".to_owned()
    })
}

/// The problem that `status` reports when policies are not enforced, unless the inventory has opted out of them.
pub async fn ignored(
    inventory: &Inventory,
    record: &Record,
    fleet: &impl ClusterReader,
    (master, api): (HostId, &Api),
) -> Option<String> {
    if !inventory.network.wants_policy() {
        return None;
    }
    if record.images.policy.is_some() {
        let (kind, namespace) = ("DaemonSet.apps".to_owned(), Some("kube-system".to_owned()));
        let controller = api.objects.get(&ObjectName { kind, namespace, name: "kpush-policy".to_owned() });
        let problem =
            "no pod of kpush-policy is there to enforce NetworkPolicy; see `kpush plan`, and its pods in kube-system";
        let Some(controller) = controller.filter(|controller| !controller.down) else {
            return Some(problem.to_owned());
        };
        // A node that is not Ready is reported by itself.
        let nodes = api.nodes.values().filter(|node| node.ready).count() as u64;
        let pods = controller.body["status"]["numberReady"].as_u64().filter(|pods| *pods < nodes)?;
        return Some(format!(
            "only {pods} of {nodes} nodes enforce NetworkPolicy; see `kubectl -n kube-system get pods -o wide -l k8s-app=kpush-policy`"
        ));
    }
    let policies = match list(fleet, master).await {
        Ok(policies) => policies,
        Err(error) => return Some(error.message),
    };
    let (first, more) = (policies.keys().next()?, policies.len() - 1);
    let others = if more == 0 { String::new() } else { format!(" and {more} more") };
    Some(format!(
        "kpush does not enforce {first}{others}; run `kpush up` with `policy = true` under [network], or set it to false"
    ))
}

/// The policies that would block DNS if the manifests move CoreDNS to another port: they allow only its present one.
pub async fn against_dns(
    fleet: &impl ClusterReader,
    master: HostId,
    manifests: &[Manifest],
    api: &Api,
) -> Result<BTreeSet<ObjectName>> {
    let dns = manifests.iter().filter(|manifest| manifest.playbook.name == "coredns").flat_map(|it| &it.objects);
    let moved =
        dns.filter_map(|wanted| Some((dns_port(&ObjectName::of(wanted).find(&api.objects)?.body)?, dns_port(wanted)?)));
    let Some((old, new)) = { moved }.find(|(old, new)| old != new) else {
        return Ok(BTreeSet::new());
    };
    let mut policies = whole(fleet, master, |_| true).await?;
    policies.retain(|_, policy| loses(&policy.body["spec"], old, new));
    Ok(policies.into_keys().collect())
}

/// The error for a run that would move CoreDNS to a port that these policies block.
pub fn refusal(policies: &BTreeSet<ObjectName>) -> Error {
    let error = Error::failed("CoreDNS is to get its queries on another port, which these policies would block")
        .help("allow port 53 in each of them beside 1053, or the ports named dns and dns-tcp");
    policies.iter().map(ToString::to_string).fold(error, Error::evidence)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn dns_port(deployment: &Value) -> Option<u64> {
    let mut ports = items(&deployment["spec"]["template"]["spec"]["containers"]).flat_map(|it| items(&it["ports"]));
    ports.find(|port| port["name"] == "dns")?["containerPort"].as_u64()
}

/// Whether a rule of the policy allows the `old` port by number, and not the `new` one for the same protocol.
fn loses(spec: &Value, old: u64, new: u64) -> bool {
    let has = |entry: &Value, port: u64| {
        entry["port"].as_u64().is_some_and(|first| (first..=entry["endPort"].as_u64().unwrap_or(first)).contains(&port))
    };
    let follows =
        |entry: &Value| has(entry, new) || [Value::Null, "dns".into(), "dns-tcp".into()].contains(&entry["port"]);
    let mut rules = items(&spec["ingress"]).chain(items(&spec["egress"]));
    rules.any(|rule| {
        let ports = || items(&rule["ports"]);
        let is_kept = |entry: &Value| ports().any(|other| other["protocol"] == entry["protocol"] && follows(other));
        ports().any(|entry| has(entry, old) && !is_kept(entry))
    })
}
