//! Finds what is wrong with the cluster as a whole, beyond any one listed host. What could not be read never counts as
//! healthy.

use std::collections::BTreeSet;

use crate::components::apiserver;
use crate::components::etcd::peer_url;
use crate::decide::epoch;
use crate::host::HostReader;
use crate::inventory::{Inventory, Role};
use crate::pipeline::ProbeResults;
use crate::plan::diff::dns;
use crate::probe::cluster::Readiness;
use crate::probe::cluster::{Api, ClusterState, EtcdMember, SPACE_ALARM};
use crate::probe::health::{HealthRequest, NodeAt};
use crate::probe::objects::ObjectName;
use crate::state::record::{Adoption, Record};
use crate::state::{Member, history};

pub fn problems(
    inventory: &Inventory,
    probed: &ProbeResults,
    record: &Record,
    members: &[Member<'_>],
    cluster: &ClusterState,
) -> Vec<String> {
    let mut problems =
        Vec::from_iter(record.adoption.map(|_| format!("{}; {}", Adoption::UNFINISHED, Adoption::ADVICE)));
    let rivals = history::rivals(&probed.sides);
    // A restore that stopped midway leaves masters in two epochs, and `status` reports that restore by itself.
    if !rivals.is_empty() && epoch::check(&probed.stored, &probed.sides).is_ok() {
        let error = history::disagreement(&rivals);
        problems.push(format!("{}; {}", error.message, error.help.unwrap_or_default()));
        problems.extend(error.evidence.iter().map(|side| format!("one side is {side}")));
    }
    let listed: BTreeSet<&str> = members.iter().map(|member| member.name.as_str()).collect();
    let recorded: BTreeSet<&str> = record.hosts.keys().map(|name| name.as_str()).collect();
    problems.extend(recorded.difference(&listed).map(|name| {
        format!("{name} is in the cluster and not in the inventory; list it again, or see `kpush remove-node`")
    }));
    problems.extend(
        record
            .leaving
            .iter()
            .map(|name| format!("the removal of {name} has not finished; run `kpush remove-node {name}` again")),
    );
    let removed = record.removed.iter().filter(|name| listed.contains(name.as_str()));
    problems.extend(removed.map(|name| match inventory.made.contains_key(name) {
        true => format!(
            "{name} was removed from the cluster, and its machine still exists; `kpush replace {name}` deletes it"
        ),
        false => format!("{name} was removed from the cluster, and the inventory lists it"),
    }));
    problems.extend(of_etcd(record, members, cluster));
    if let Some(api) = &cluster.api {
        let strays =
            api.nodes.keys().filter(|name| !listed.contains(name.as_str()) && !recorded.contains(name.as_str()));
        problems.extend(strays.map(|name| {
            format!("the Node {name} is not in the inventory; list it, or run `kpush remove-node {name}`")
        }));
        problems.extend(of_dns(api).filter(|_| inventory.addons.coredns));
    }
    problems
}

fn of_etcd(record: &Record, members: &[Member<'_>], cluster: &ClusterState) -> Vec<String> {
    let Some(etcd) = &cluster.etcd else {
        return vec!["etcd's members could not be read".to_owned()];
    };
    let masters = members.iter().filter(|member| member.host.role == Role::Master);
    // etcd knows a master that has moved by its old address, which is reported as that host's problem.
    let is_listed = |member: &EtcdMember| {
        let has_moved = |master: &Member<'_>| master.name.as_str() == member.name && master.has_moved(record);
        masters.clone().any(|master| peer_url(master.node_ip()) == member.peer_url || has_moved(master))
    };
    let odd = etcd.iter().filter_map(|member| match (is_listed(member), member.learner) {
        (false, false) => {
            Some(format!("etcd's member {} is no listed master, and counts towards the quorum", member.label()))
        }
        (_, true) => Some(format!("etcd's member {} has not finished joining", member.label())),
        (true, false) => None,
    });
    let alarms = BTreeSet::from_iter(&cluster.alarms).into_iter().map(|alarm| match alarm.as_str() {
        SPACE_ALARM => "etcd is full, and takes no writes; run `kpush etcd defrag`".to_owned(),
        other => format!("etcd has raised the alarm {other}"),
    });
    odd.chain(alarms).collect()
}

fn of_dns(api: &Api) -> Option<String> {
    if dns::is_unfinished(api) {
        return Some("a change to CoreDNS has not passed its gate; `kpush up` finishes or undoes it".to_owned());
    }
    let (kind, namespace) = ("Deployment.apps".to_owned(), Some("kube-system".to_owned()));
    let dns = api.objects.get(&ObjectName { kind, namespace, name: "coredns".to_owned() });
    let has_pod = dns.is_some_and(|dns| !dns.down && dns.body["spec"]["replicas"] != 0);
    (!has_pod).then(|| "no DNS pod is available; see `kubectl -n kube-system get pods -l k8s-app=kube-dns`".to_owned())
}

/// A problem if a node cannot reach the API at `api_endpoint`. Nodes that are cut off from it stay Ready, since the
/// controller manager is cut off too.
pub async fn dead_endpoint(
    inventory: &Inventory,
    fleet: &impl HostReader,
    members: &[Member<'_>],
    api: &Api,
) -> Option<String> {
    inventory.cluster.api_endpoint.as_ref()?;
    let server = apiserver::url(inventory);
    let is_ready = |member: &&Member<'_>| api.nodes.get(member.name.as_str()).is_some_and(|node| node.ready);
    let asker = members.iter().filter(is_ready).find(|member| member.state.is_some_and(|state| state.is_node()))?;
    let node = Some(NodeAt { name: asker.name.clone(), server: server.clone(), wanted: Readiness::Ready });
    let why = fleet.health(asker.id, &HealthRequest { node, ..HealthRequest::default() }).await.ok()?.node?.err()?;
    Some(format!("{} cannot reach the API at the api_endpoint {server}: {why}", asker.name))
}
