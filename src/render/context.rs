//! The values that templates see. No secret is among them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use minijinja::Value;
use minijinja::value::{Enumerator, Object, Serde};
use serde_json::json;

use super::flags::PROTECTED;
use super::{Inputs, calico};
use crate::components::versions::ETCD;
use crate::error::{Error, Result};
use crate::inventory::{Endpoint, Host, Inventory, Role, Runtime, Taint};
use crate::mutex::lock;
use crate::playbook::release::Release;
use crate::playbook::{Playbook, supplied};
use crate::probe::{Facts, TWO_GIGABYTES};
use crate::state::Member;
use crate::text::Text;

/// The names that only a run with the cluster's record can fill.
pub const CLUSTER_VALUES: [&str; 2] = ["pod_ranges", "images"];

type Values = BTreeMap<&'static str, Value>;

/// The cluster's values, under a host's own.
#[derive(Clone, Debug, Default)]
pub struct Context {
    shared: Arc<Values>,
    own: Arc<Values>,
    /// What templates gave without a look at any host's own values, and so give for every host.
    alike: Arc<Mutex<BTreeMap<String, Text>>>,
}

/// A context during one rendering.
#[derive(Debug)]
struct Watched {
    context: Context,
    saw_own: AtomicBool,
}

impl Object for Watched {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let own = self.context.own.get(key.as_str()?);
        self.saw_own.fetch_or(own.is_some(), Ordering::Relaxed);
        own.or(self.context.shared.get(key.as_str()?)).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let names: BTreeSet<&str> = self.context.shared.keys().chain(self.context.own.keys()).copied().collect();
        Enumerator::Values(names.into_iter().map(Value::from).collect())
    }
}

impl Context {
    /// Runs `render` on the values, unless another host has had what this one would get from that template.
    pub fn once(&self, template: &str, render: impl FnOnce(Value) -> Result<String>) -> Result<Text> {
        // The cluster's own context lacks the names that would tell hosts apart.
        let alike = || (!self.own.is_empty()).then(|| lock(&self.alike));
        if let Some(text) = alike().and_then(|alike| alike.get(template).cloned()) {
            return Ok(text);
        }
        let watched = Arc::new(Watched { context: self.clone(), saw_own: AtomicBool::new(false) });
        let text = Text::from(render(Value::from_dyn_object(Arc::clone(&watched)))?);
        if let Some(mut alike) = alike().filter(|_| !watched.saw_own.load(Ordering::Relaxed)) {
            alike.insert(template.to_owned(), text.clone());
        }
        Ok(text)
    }
}

/// Where a host's services reach the API.
fn api(inventory: &Inventory) -> Endpoint {
    inventory.cluster.api_endpoint.clone().unwrap_or_else(|| Endpoint { host: "127.0.0.1".to_owned(), port: 6444 })
}

pub fn api_server(inventory: &Inventory) -> String {
    let Endpoint { host, port } = api(inventory);
    format!("https://{host}:{port}")
}

/// An operator who lets the kubelet run with swap means to keep it.
pub fn swap_off(host: &Host) -> bool {
    host.kubelet_setting("failSwapOn") != Some(&json!(false))
}

/// Refuses flags and settings that kpush itself depends on.
pub fn check_components(inventory: &Inventory) -> Result<()> {
    let mut taken = BTreeSet::new();
    for (name, component) in inventory.hosts.iter().flat_map(|host| &host.components) {
        let keys = component.flags.keys().chain(component.config.keys());
        taken.extend(keys.map(|key| (name.as_str(), key.as_str())).filter(|pair| PROTECTED.contains(pair)));
    }
    Error::all(taken.into_iter().map(|(name, key)| {
        Error::input(format!("[components.{name}] sets `{key}`, which kpush depends on to run the cluster"))
            .help("remove it")
    }))
}

fn values<const N: usize>(pairs: [(&'static str, serde_json::Value); N]) -> Values {
    pairs.into_iter().map(|(name, value)| (name, Value::from(Serde(&value)))).collect()
}

pub fn shared(inputs: &Inputs<'_>) -> Context {
    let Inventory { cluster, network, .. } = inputs.inventory;
    // A host that has left the inventory is still a node, so the record's list is the true one.
    let mut peers: Vec<serde_json::Value> = match inputs.record {
        Some(record) => (record.hosts.iter())
            .map(|(name, host)| json!({ "name": name, "address": host.address, "node_ip": host.node_ip, "role": host.role, "pool": host.pool }))
            .collect(),
        None => (inputs.members.iter())
            .map(|Member { name, node_ip, host, .. }| json!({ "name": name, "address": host.address, "node_ip": node_ip, "role": host.role, "pool": host.pool }))
            .collect(),
    };
    peers.sort_by(|a, b| a["name"].as_str().cmp(&b["name"].as_str()));
    let masters: Vec<&serde_json::Value> = peers.iter().filter(|peer| peer["role"] == json!(Role::Master)).collect();
    let handlers: BTreeSet<&String> =
        inputs.inventory.hosts.iter().flat_map(|host| host.runtime_handlers.keys()).collect();
    let mut context = values([
        (
            "cluster",
            json!({
                "name": cluster.name,
                "domain": cluster.domain,
                "kubernetes": cluster.kubernetes,
                "cloud_provider": cluster.cloud_provider,
                "namespaces": cluster.namespaces,
                "api_server": api_server(inputs.inventory),
                "api": api(inputs.inventory),
                "tokens": !inputs.inventory.tokens.is_empty(),
                "dns_ip": network.services.hosts().nth(9),
                "runtime_handlers": handlers,
            }),
        ),
        ("network", json!(network)),
        ("calico_environment", json!(network.calico.as_ref().map(|settings| calico::environment(network, settings)))),
        ("vars", json!(inputs.inventory.vars)),
        ("release", json!(Release::of(&cluster.kubernetes))),
        ("etcd_minor", json!(inputs.version_of(ETCD).map_or(0, |version| version.minor))),
        ("masters", json!(masters)),
        ("hosts", json!(peers)),
    ]);
    if let Some(record) = inputs.record {
        let ranges: BTreeMap<_, _> = record.hosts.iter().map(|(name, host)| (name, host.pod_range)).collect();
        context.extend(values([("pod_ranges", json!(ranges)), ("images", json!(record.images))]));
        // The policy against removed nodes stays once it has been made: `add-node` can empty it, but prunes nothing.
        if !record.removed.is_empty() || record.has_readmitted {
            context.extend(values([("removed", json!(record.removed))]));
        }
    }
    Context { shared: Arc::new(context), ..Context::default() }
}

pub fn for_host(
    shared: &Context,
    inputs: &Inputs<'_>,
    member: &Member<'_>,
    facts: &Facts,
    playbooks: &[Playbook],
) -> Context {
    let host = member.host;
    let programs: BTreeMap<&str, &str> = (playbooks.iter().flat_map(|playbook| &playbook.artifacts))
        // systemd looks a bare name up in the usual folders.
        .map(|program| {
            (program.file(), if supplied(inputs.inventory, &program.artifact) { &program.path } else { program.file() })
        })
        .collect();
    let flags: BTreeMap<&String, _> =
        host.components.iter().map(|(name, component)| (name, &component.flags)).collect();
    let own = values([
        (
            "host",
            json!({
                "name": member.name,
                "address": host.address,
                "node_ip": member.node_ip,
                "arch": member.arch,
                "role": host.role,
                "pool": host.pool,
                "labels": host.labels,
                "runtime": host.runtime,
                "runtime_handlers": host.runtime_handlers,
                "criproxy_backends": host.criproxy_backends,
            }),
        ),
        ("node", node(inputs, member, facts)),
        ("programs", json!(programs)),
        ("components", json!(flags)),
        ("vars", json!(host.vars)),
    ]);
    Context { own: Arc::new(own), ..shared.clone() }
}

/// What pods must leave to the services that run outside them. An operator who reserves anything decides all of it.
fn reserved(host: &Host, facts: &Facts) -> Option<serde_json::Value> {
    const SETTINGS: [&str; 4] = ["kubeReserved", "systemReserved", "reservedMemory", "reservedSystemCPUs"];
    const FLAGS: [&str; 4] = ["kube-reserved", "system-reserved", "reserved-memory", "reserved-cpus"];
    let has_flag = |flag: &&str| host.components.get("kubelet").is_some_and(|own| own.flags.contains_key(*flag));
    let is_chosen = SETTINGS.iter().any(|key| host.kubelet_setting(key).is_some()) || FLAGS.iter().any(has_flag);
    let is_small = facts.memory.is_some_and(|memory| memory < TWO_GIGABYTES);
    (!is_chosen && !is_small).then(|| match host.role {
        Role::Master => json!({ "cpu": "250m", "memory": "1Gi" }),
        Role::Worker => json!({ "cpu": "100m", "memory": "384Mi" }),
    })
}

fn node(inputs: &Inputs<'_>, member: &Member<'_>, facts: &Facts) -> serde_json::Value {
    let host = member.host;
    let dockershim = Release::of(&inputs.inventory.cluster.kubernetes).dockershim;
    let (runtime_unit, cri_socket) = match host.runtime {
        Runtime::Containerd => ("containerd.service", Some("/run/containerd/containerd.sock")),
        Runtime::Docker if dockershim => ("docker.service", None),
        Runtime::Docker => ("cri-dockerd.service", Some("/run/cri-dockerd.sock")),
        Runtime::Criproxy => ("criproxy.service", Some("/run/criproxy.sock")),
    };
    // Docker chooses its own driver, by the cgroup version, and the kubelet must agree with it.
    let default_driver = if host.runtime == Runtime::Containerd || facts.cgroup_v2 { "systemd" } else { "cgroupfs" };
    json!({
        "runtime_unit": runtime_unit,
        "cri_socket": cri_socket,
        "cgroup_driver": host.kubelet_setting("cgroupDriver").cloned().unwrap_or(json!(default_driver)),
        "resolv_conf": facts.resolver.path(),
        "mtu": facts.route_to(member.node_ip).and_then(|route| route.mtu).unwrap_or(1500),
        "swap_off": swap_off(host),
        "reserved": inputs.record.filter(|record| record.reserves).and_then(|_| reserved(host, facts)),
        "registration": registration(host, &[]),
    })
}

/// The flags that give a Node its labels and taints from its first moment.
pub fn registration(host: &Host, more_taints: &[Taint]) -> Vec<String> {
    // NodeRestriction keeps Kubernetes' own prefixes from a kubelet: those are set through the API.
    let reserved = |key: &str| {
        key.split_once('/').is_some_and(|(prefix, _)| prefix.ends_with("kubernetes.io") || prefix.ends_with("k8s.io"))
    };
    let labels: Vec<String> =
        host.labels.iter().filter(|(key, _)| !reserved(key)).map(|(key, value)| format!("{key}={value}")).collect();
    let taints: Vec<String> = host
        .taints
        .iter()
        .chain(more_taints)
        .map(|taint| format!("{}={}:{}", taint.key, taint.value, taint.effect))
        .collect();
    let flags = [("--node-labels", labels), ("--register-with-taints", taints)];
    flags
        .into_iter()
        .filter(|(_, list)| !list.is_empty())
        .map(|(flag, list)| format!("{flag}={}", list.join(",")))
        .collect()
}
