//! The values that templates see. No secret is among them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use minijinja::Value;
use minijinja::value::{Enumerator, Object, Serde};
use serde_json::json;

use super::{Inputs, placeholder, routes};
use crate::components::defaults::DEFAULT_CHECK;
use crate::components::versions::ETCD;
use crate::components::{apiserver, files, kubelet, network, pods, profile, runtime, vip};
use crate::error::Result;
use crate::family::{Family, PerFamily};
use crate::inventory::{Inventory, Role};
use crate::mutex::lock;
use crate::pki::kubeconfig::ADMINS;
use crate::playbook::release::Release;
use crate::playbook::{Playbook, supplied};
use crate::probe::{Facts, PackageManager};
use crate::state::Member;
use crate::state::record::Record;
use crate::text::Text;

/// The template variables that have a value only when the cluster's record is at hand.
pub const CLUSTER_VALUES: [&str; 6] =
    ["pod_ranges", "all_pod_ranges", "peer_routes", "peer_routes6", "images", "removed"];

type Values = BTreeMap<&'static str, Value>;

/// The variables for a template: those of the whole cluster, and one host's own, which take precedence.
#[derive(Clone, Debug, Default)]
pub struct Context {
    shared: Arc<Values>,
    own: Arc<Values>,
    /// The output of each template that read none of a host's own values, and so is the same for every host.
    alike: Arc<Mutex<BTreeMap<String, Text>>>,
}

/// A context during one rendering, which notes whether the template reads any of the host's own values.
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
    /// This context for hosts that run `version`. They share no output with hosts of another release.
    pub fn for_release(&self, version: &semver::Version) -> Self {
        let mut all = Values::clone(&self.shared);
        all.extend(values([("release", json!(Release::of(version)))]));
        Self { shared: Arc::new(all), ..Self::default() }
    }

    /// Runs `render` on the values, or reuses another host's result if the template read nothing specific to a host.
    pub fn once(&self, template: &str, render: impl FnOnce(Value) -> Result<String>) -> Result<Text> {
        // The cluster's own context skips the cache: it has no host's values, so a read of one would go unnoticed.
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

fn values<const N: usize>(pairs: [(&'static str, serde_json::Value); N]) -> Values {
    pairs.into_iter().map(|(name, value)| (name, Value::from(Serde(&value)))).collect()
}

/// The context with the values that are the same for every host.
pub fn shared(inputs: &Inputs<'_>) -> Context {
    let Inventory { cluster, network, backup, .. } = inputs.inventory;
    // A host that has left the inventory is still a node, so the record's list is the true one.
    let peer = |name, address, ips: PerFamily<IpAddr>, role, pool| json!({ "name": name, "address": address, "node_ip": ips.primary(), "node_ips": ips.to_vec(), "role": role, "pool": pool });
    let mut peers: Vec<serde_json::Value> = match inputs.record {
        Some(record) => (record.hosts.iter())
            .map(|(name, host)| peer(name, &host.address, host.node_ips, host.role, &host.pool))
            .collect(),
        None => (inputs.members.iter())
            .map(|Member { name, node_ips, host, .. }| peer(name, &host.address, *node_ips, host.role, &host.pool))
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
                "profile": cluster.profile,
                "kubernetes": cluster.kubernetes,
                "cloud_provider": cluster.cloud_provider,
                "namespaces": cluster.namespaces,
                "api_server": apiserver::url(inputs.inventory),
                "api": apiserver::endpoint(inputs.inventory),
                "api_vip": cluster.api_vip,
                "tokens": !inputs.inventory.tokens.is_empty(),
                "dns_ip": network.dns_addresses().map(PerFamily::primary),
                "dns_ips": network.dns_addresses().map(PerFamily::to_vec),
                "runtime_handlers": handlers,
                "adopted": inputs.record.is_some_and(|record| record.adopted),
                "has_kubeadm_hosts": inputs.record.is_some_and(Record::has_kubeadm_hosts),
            }),
        ),
        ("ciphers", json!(profile::CIPHERS)),
        ("network", json!(network)),
        ("allocates_node_cidrs", json!(network::of(network.engine).uses_node_cidrs())),
        (
            "backup",
            json!({
                "schedule": backup.schedule,
                "is_at_most_hourly": backup.schedule.is_at_most_hourly(),
                "keep": backup.keep,
                "max_size": backup.max_size,
            }),
        ),
        ("vars", json!(inputs.inventory.vars)),
        ("secrets", json!(BTreeMap::from_iter(inputs.inventory.secrets.keys().map(|it| (it, placeholder::of(it)))))),
        ("release", json!(Release::of(&cluster.kubernetes))),
        ("etcd_minor", json!(inputs.version_of(ETCD).map_or(0, |version| version.minor))),
        ("pod_images", json!(pods::images(inputs.inventory, |artifact| inputs.version_of(artifact)))),
        ("masters", json!(masters)),
        ("hosts", json!(peers)),
    ]);
    context.extend(network::of(network.engine).template_value(network).into_iter().flat_map(|pair| values([pair])));
    if let Some(record) = inputs.record {
        let primary = BTreeMap::from_iter(record.hosts.iter().map(|(name, host)| (name, host.pod_ranges.primary())));
        let all = BTreeMap::from_iter(record.hosts.iter().map(|(name, host)| (name, host.pod_ranges.to_vec())));
        context.extend(values([
            ("pod_ranges", json!(primary)),
            ("all_pod_ranges", json!(all)),
            ("images", json!(record.images)),
        ]));
        context.insert("peer_routes", routes::of(record, Family::V4));
        context.insert("peer_routes6", routes::of(record, Family::V6));
        // Keep `removed` defined, even if empty, once any host has been removed. The policy against removed nodes must
        // then still render, because `add-node` can empty it but prunes nothing.
        if !record.removed.is_empty() || record.has_readmitted {
            context.extend(values([("removed", json!(record.removed))]));
        }
    }
    Context { shared: Arc::new(context), ..Context::default() }
}

/// The `shared` context with what only the cluster's objects see, and any `more`.
pub fn for_manifests(shared: &Context, inventory: &Inventory, more: &[(&'static str, &str)]) -> Context {
    let mut all = Values::clone(&shared.shared);
    all.extend(more.iter().map(|(name, value)| (*name, Value::from(*value))));
    let admins = inventory.tokens.values().filter(|token| token.groups.iter().any(|group| group == ADMINS));
    all.extend(values([
        ("admin_tokens", json!(BTreeSet::from_iter(admins.map(|token| &token.user)))),
        ("addons", json!(inventory.addons.built_in)),
        ("dns", json!(inventory.dns)),
        ("zone_covers_domain", json!(inventory.dns.covers(&inventory.cluster.domain))),
        ("check_image", json!(inventory.images.check.as_deref().unwrap_or(DEFAULT_CHECK))),
    ]));
    Context { shared: Arc::new(all), ..Context::default() }
}

/// The `shared` context with one host's own values on top.
pub fn for_host(
    shared: &Context,
    inputs: &Inputs<'_>,
    member: &Member<'_>,
    facts: &Facts,
    playbooks: &[Arc<Playbook>],
) -> Context {
    let host = member.host;
    let programs: BTreeMap<&str, &str> = (playbooks.iter().flat_map(|playbook| &playbook.artifacts))
        // A program that is left to the host gets its bare name, which systemd looks up in the usual folders.
        .map(|program| {
            (program.file(), if supplied(inputs.inventory, &program.artifact) { &program.path } else { program.file() })
        })
        .collect();
    let flags: BTreeMap<&String, _> =
        host.components.iter().map(|(name, component)| (name, files::flags(name, component))).collect();
    let own = values([
        (
            "host",
            json!({
                "name": member.name,
                "address": host.address,
                "node_ip": member.node_ip(),
                "node_ips": member.node_ips.to_vec(),
                "arch": member.arch,
                "role": host.role,
                "pool": host.pool,
                "kubernetes": inputs.inventory.kubernetes_of(host),
                "labels": host.labels,
                "runtime": host.runtime,
                "runtime_handlers": host.runtime_handlers,
                "criproxy_backends": host.criproxy_backends,
            }),
        ),
        ("node", node(inputs, member, facts)),
        ("programs", json!(programs)),
        ("components", json!(flags)),
        ("files", json!(files::paths(host))),
        ("profile_files", json!(profile::api_flags(inputs.inventory, host))),
        ("vars", json!(host.vars)),
    ]);
    Context { own: Arc::new(own), ..shared.clone() }
}

fn node(inputs: &Inputs<'_>, member: &Member<'_>, facts: &Facts) -> serde_json::Value {
    let host = member.host;
    let runtime = runtime::of(host.runtime);
    let endpoint = runtime.endpoint(&Release::of(&inputs.inventory.cluster.kubernetes));
    let floating = inputs.inventory.cluster.api_vip.filter(|_| host.role == Role::Master).map(|address| {
        let listed = inputs.members.iter().filter(|it| it.host.role == Role::Master).map(|it| it.node_ips);
        let recorded = inputs.record.map(|record| record.masters().map(|(_, master)| master.node_ips).collect());
        vip::template_value(address, member, facts, &recorded.unwrap_or_else(|| Vec::from_iter(listed)))
    });
    let default_driver = runtime.cgroup_driver(facts.cgroup_v2);
    // With dnf, the first folder has only links into the second.
    let trust = ["/etc/ssl/certs/", "/etc/pki/ca-trust/"];
    json!({
        "trust_folders": trust[..if facts.package_manager == Some(PackageManager::Dnf) { 2 } else { 1 }],
        "runtime_unit": endpoint.unit,
        "cri_socket": endpoint.socket,
        "cgroup_driver": host.kubelet_setting("cgroupDriver").cloned().unwrap_or(json!(default_driver)),
        "resolv_conf": facts.resolver.path(),
        "mtu": facts.mtu_at(member.node_ips).unwrap_or(1500),
        "vip": floating,
        "swap_off": kubelet::swap_off(host),
        "reserved": inputs.record.filter(|record| record.reserves).and_then(|_| kubelet::reserved(inputs.inventory, host, facts)),
        "registration": kubelet::registration(host, &[]),
    })
}
