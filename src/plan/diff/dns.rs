//! Plans a change to CoreDNS. Its pods share their configuration and read it again by themselves, so a change is first
//! tried on a pod that serves nobody. Only then is it rolled out, behind a gate that resolves a name, and with an undo.

use std::net::IpAddr;
use std::time::Duration;

use serde_json::{Value, json};

use super::apply;
use super::dns_trial::{self, Trial};
use super::dns_undo::{self, Previous};
use super::releases::{Planner, Steps};
use crate::components::defaults::DEFAULT_CHECK;
use crate::names::{Digest, HostName};
use crate::plan::{Action, ApiAction, Log, Part, Recovery, Restarts, Step};
use crate::probe::cluster::Api;
use crate::probe::objects::{self, Object, ObjectName};
use crate::render::Manifest;

pub const PLAYBOOK: &str = "coredns";
const TEMPLATE: &str = "coredns.yaml.j2";
/// The annotation on CoreDNS's pods that has the digest of their configuration, so that a new one replaces them. It is
/// no part of the manifest: pods get it only once their configuration changes.
const CONFIG_ANNOTATION: &str = "kpush/config";
/// The names of the objects in the built-in manifest. To make one of these again is a repair, which is never undone.
const ESSENTIAL: [&str; 3] = ["coredns", "kube-dns", "system:coredns"];
/// How long a Service may take to reach a pod that is ready.
const PATIENCE: Duration = Duration::from_secs(15);

/// A gate that passes once a pod has resolved a name.
#[derive(Clone, Debug)]
pub struct DnsGate {
    pub resolver: Resolver,
    pub name: String,
    /// The address that the name must resolve to.
    pub address: IpAddr,
    /// The upstreams that this change brings in, of which one must answer.
    pub upstreams: Vec<String>,
    /// The node and the image of the pod that asks.
    pub node: HostName,
    pub image: String,
    /// How long the gate's pods may take to start, and how long lookups may then go on failing.
    pub timeout: Duration,
    pub patience: Duration,
}

/// What a gate sends its lookups to.
#[derive(Clone, Debug)]
pub enum Resolver {
    Trial(Box<Trial>),
    /// The Service that the cluster's pods ask.
    Service(IpAddr),
}

/// Whether a run has begun a change, and has neither seen it pass its gate nor undone it.
pub fn is_unfinished(api: &Api) -> bool {
    api.objects.contains_key(&dns_undo::name())
}

pub fn is_essential(name: &ObjectName) -> bool {
    ESSENTIAL.contains(&name.name.as_str())
}

fn config_of(workload: &Value) -> &Value {
    &workload["spec"]["template"]["metadata"]["annotations"][CONFIG_ANNOTATION]
}

/// Whether the pods of `live` were started on another configuration than `wanted` names.
pub fn is_reconfigured(live: &Object, wanted: &Value) -> bool {
    live.playbook == PLAYBOOK && config_of(&live.body) != config_of(wanted)
}

/// Whether `wanted` differs from what was last applied as `live` in nothing but its number of pods.
pub fn is_rescaled(live: &Object, wanted: &Value) -> bool {
    let mut plain = objects::without_marks(wanted.clone());
    if let Some(metadata) = plain["metadata"].as_object_mut() {
        metadata.retain(|_, value| *value != json!({}));
    }
    // The live count may have been set by hand, so the default counts are tried too.
    let counts = [live.body["spec"]["replicas"].clone(), json!(1), json!(2)];
    wanted["spec"]["replicas"].is_number()
        && counts.into_iter().any(|count| {
            let mut earlier = plain.clone();
            earlier["spec"]["replicas"] = count;
            objects::mark(&mut earlier, PLAYBOOK);
            live.is(&earlier)
        })
}

/// What a run does to CoreDNS.
pub struct DnsChange<'a> {
    planner: &'a Planner<'a>,
    restarts: Restarts,
    api: &'a Api,
    /// The manifest, with the configuration's digest on its pods if they are to have one.
    manifest: Manifest,
    previous: Previous,
    /// The manifest's objects that are new or different.
    changed: Vec<ObjectName>,
    /// The only change is to the number of pods.
    only_scales: bool,
}

impl<'a> DnsChange<'a> {
    pub fn new(planner: &'a Planner<'a>, restarts: Restarts, manifest: &Manifest, api: &'a Api) -> Self {
        let previous = Previous::of(api);
        let is_changed = |wanted: &&Value| {
            let name = ObjectName::of(wanted);
            let is_new = || {
                !is_essential(&name)
                    && !api.around.unread.contains(&name.kind)
                    && !apply::has_run(manifest, api, wanted)
            };
            api.live(&name).map_or_else(is_new, |live| !live.is(wanted))
        };
        let changed = Vec::from_iter(manifest.objects.iter().filter(is_changed));
        let only_scales =
            changed.iter().all(|wanted| api.live(&ObjectName::of(wanted)).is_some_and(|it| is_rescaled(it, wanted)));
        let changed = Vec::from_iter(changed.into_iter().map(ObjectName::of));

        let config = Vec::from_iter(manifest.objects.iter().filter(|it| dns_trial::is_config(&ObjectName::of(it))));
        // A run that stopped may have applied the configuration and not yet the pods, so the earlier one counts too.
        let is_reconfigured = config.iter().any(|wanted| {
            let name = ObjectName::of(wanted);
            changed.contains(&name) || previous.get(&name).is_some_and(|old| !Object::from_json(old).is(wanted))
        });
        let digest = json!(Digest::of(json!(config).to_string()));
        let mut manifest = manifest.clone();
        for wanted in manifest.objects.iter_mut().filter(|it| ObjectName::of(it).runs_pods()) {
            let Some(old) = previous.get(&ObjectName::of(wanted)) else { continue };
            let mark = if is_reconfigured { &digest } else { config_of(old) };
            let template = wanted.pointer_mut("/spec/template/metadata").and_then(Value::as_object_mut);
            if let Some(metadata) = template.filter(|_| !mark.is_null()) {
                let annotations = metadata.entry("annotations").or_insert(Value::Null);
                if annotations.is_null() || annotations.is_object() {
                    annotations[CONFIG_ANNOTATION] = mark.clone();
                }
            }
        }
        Self { planner, restarts, api, manifest, previous, changed, only_scales }
    }

    /// The steps that apply the whole manifest, with neither a trial nor an undo.
    pub fn steps(&self) -> Steps {
        Steps { note: self.unread_keys(), ..self.applying(|_| true) }
    }

    /// The parts that make the change behind its gates, and run `prunes` there too. None if there is only a first install
    /// or a repair to do, or if no pod can run.
    pub fn gated(&self, prunes: &[Step]) -> Option<Vec<Part>> {
        let Planner { cluster, timeout, .. } = self.planner;
        let needs_trial = !self.only_scales || self.previous.is_kept || !prunes.is_empty();
        // The default number of pods follows the number of hosts, which is nobody's change to CoreDNS.
        let is_scaled = !self.changed.is_empty() && cluster.inventory.dns.replicas.is_some();
        if !(needs_trial || is_scaled) || !self.previous.has_pods() || !cluster.pods_can_run() {
            return None;
        }
        let pruned = Vec::from_iter(prunes.iter().filter_map(|step| match &step.action {
            Action::Api(ApiAction::Prune(name, _)) => Some(name.clone()),
            _ => None,
        }));
        let trial = Trial::of(&self.manifest.objects, &pruned).filter(|_| needs_trial);
        let trial = |reason: &str| self.gate(Resolver::Trial(Box::new(trial.clone()?)), reason);
        let service =
            self.previous.service_address().or(cluster.inventory.network.dns_addresses().map(|all| all.primary()))?;
        let lookup = self.gate(Resolver::Service(service), "pods must still resolve names")?;

        let is_served = |name: &ObjectName| name.runs_pods() || name.kind == "Service" || dns_trial::is_config(name);
        let without_waits = |steps: Steps| {
            let waits = |step: &Step| matches!(&step.action, Action::Await { objects, .. } if objects.iter().all(ObjectName::runs_pods));
            Vec::from_iter(steps.steps.into_iter().filter(|step| !waits(step)))
        };
        // The trial's pod runs under the real account, so that and its rights must be in place first.
        let supporting = self.applying(|name| !is_served(name)).steps;
        let mut first_trial = trial("the change is tried where it serves nobody");
        let is_untouched = supporting.is_empty() && !self.previous.is_kept;
        let before = Vec::from_iter(first_trial.take_if(|_| is_untouched));

        let names = Vec::from_iter(self.manifest.objects.iter().map(ObjectName::of));
        let workloads = Vec::from_iter(names.iter().filter(|name| name.runs_pods()).cloned());
        let touched = [&self.changed[..], &pruned, &workloads].concat();
        let rollout = Action::Await { objects: workloads, timeout: *timeout, log: Log::Shown };
        let mut steps = Vec::from_iter(self.previous.keeping(self.planner));
        steps.extend(supporting.into_iter().chain(first_trial).chain(without_waits(self.applying(is_served))));
        steps.push(self.step(rollout, "its pods must become available"));
        steps.extend(prunes.iter().cloned());
        steps.extend(trial("a pod must start without what was pruned").filter(|_| !prunes.is_empty()));
        steps.push(lookup);

        let undo = self.previous.undo(self.planner, self.api, &touched);
        let done = self.step(dns_undo::forgetting(), "the change has passed its gate");
        let parts = [Part::plain(before), Part { steps, on_failure: Recovery::Undo(undo) }, Part::plain(vec![done])];
        Some(parts.into_iter().filter(|part| !part.steps.is_empty()).collect())
    }

    fn applying(&self, accepts: impl Fn(&ObjectName) -> bool) -> Steps {
        let Planner { cluster, manifests, timeout, .. } = self.planner;
        let mut manifest = self.manifest.clone();
        manifest.objects.retain(|object| accepts(&ObjectName::of(object)));
        apply::steps(cluster, self.restarts, manifests, &manifest, self.api, *timeout)
    }

    fn step(&self, action: impl Into<Action>, reason: &str) -> Step {
        Step::new(PLAYBOOK, self.planner.playbook.phase, action, reason)
    }

    fn gate(&self, resolver: Resolver, reason: &str) -> Option<Step> {
        let Planner { cluster, timeout, .. } = self.planner;
        let (inventory, nodes) = (cluster.inventory, cluster.targets.iter().map(|target| &target.member.name));
        let ready = nodes.clone().find(|name| cluster.node(name).is_some_and(|node| node.ready));
        let gate = DnsGate {
            upstreams: if matches!(resolver, Resolver::Trial(_)) { self.new_upstreams() } else { Vec::new() },
            resolver,
            name: format!("kubernetes.default.svc.{}", inventory.cluster.domain),
            address: inventory.network.api_address()?,
            node: ready.or(nodes.clone().next())?.clone(),
            image: inventory.images.check.as_deref().unwrap_or(DEFAULT_CHECK).to_owned(),
            timeout: *timeout,
            patience: inventory.rollout.gate_timeout.unwrap_or(PATIENCE),
        };
        Some(self.step(Action::DnsGate(Box::new(gate)), reason))
    }

    /// The inventory's upstreams, unless CoreDNS has these already: their outage must not hold up another change.
    fn new_upstreams(&self) -> Vec<String> {
        let upstreams = Vec::from_iter(self.planner.cluster.inventory.dns.upstreams.iter().map(ToString::to_string));
        let lists_them = |line: &str| {
            let servers = line.trim().trim_end_matches('{').strip_prefix("forward . ");
            servers.is_some_and(|servers| servers.split_whitespace().eq(&upstreams))
        };
        let names = self.manifest.objects.iter().map(ObjectName::of);
        let mut corefiles = names.filter_map(|name| self.previous.get(&name)?["data"]["Corefile"].as_str());
        if corefiles.any(|corefile| corefile.lines().any(lists_them)) { Vec::new() } else { upstreams }
    }

    /// A note if the operator's own template never mentions a key that `[dns]` sets.
    fn unread_keys(&self) -> Option<String> {
        let cluster = self.planner.cluster;
        let source = cluster.library.templates.get(TEMPLATE)?;
        let keys = cluster.inventory.dns.keys_in_use().into_iter().map(|key| format!("dns.{key}"));
        let unread = Vec::from_iter(keys.filter(|key| !source.contains(key.as_str())));
        (!unread.is_empty()).then(|| format!("templates/{TEMPLATE} does not use {}", unread.join(", ")))
    }
}
