//! The settings that a host inherits. Each place in the file gives one layer, and a narrower
//! layer wins key by key.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Map, Value};

use super::model::{Component, HostKeys, Runtime, RuntimeHandler, Ssh, Taint};
use super::reader::{Node, Table};
use super::{Concern, address, forms, preflight};

pub(super) const COMPONENTS: &[&str] = &[
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubelet",
    "kube-proxy",
    "containerd",
    "dockershim",
    "cri-dockerd",
    "criproxy",
];
const ON_MASTERS_ONLY: &[&str] = &["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
const WITH_CONFIG: &[&str] = &["kubelet", "kube-proxy", "kube-scheduler", "containerd"];
const SSH_KEYS: &[&str] = &["user", "port", "key", "known_hosts", "host_keys", "jump"];
const HOST_KEYS: &[(&str, HostKeys)] =
    &[("ask", HostKeys::Ask), ("accept-new", HostKeys::AcceptNew), ("strict", HostKeys::Strict)];
const RUNTIMES: &[(&str, Runtime)] =
    &[("containerd", Runtime::Containerd), ("docker", Runtime::Docker), ("criproxy", Runtime::Criproxy)];

/// Which components a layer may set. Masters must agree on the control plane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    ControlPlane,
    Node,
}

#[derive(Clone, Default)]
pub(super) struct Settings {
    pub user: Option<String>,
    pub port: Option<u16>,
    key: Option<PathBuf>,
    known_hosts: Option<PathBuf>,
    host_keys: Option<HostKeys>,
    jump: Option<String>,
    pub runtime: Option<Runtime>,
    pub labels: BTreeMap<String, String>,
    /// By key and effect, which is how Kubernetes tells taints apart.
    pub taints: BTreeMap<(String, String), Taint>,
    pub runtime_handlers: BTreeMap<String, RuntimeHandler>,
    pub criproxy_backends: BTreeMap<String, String>,
    pub components: BTreeMap<String, Component>,
    pub vars: Map<String, Value>,
    pub preflight: BTreeMap<Concern, bool>,
}

impl Settings {
    /// Reads whichever settings `table` has; its own keys decide which it may have.
    pub fn read(table: &Table, reach: Reach) -> Self {
        let ssh = table.section("ssh", SSH_KEYS);
        let labels = table.named("labels", forms::label_key).into_iter();
        let handlers = table.named("runtime_handlers", forms::dns_label).into_iter();
        let backends = table.named("criproxy_backends", forms::dns_name).into_iter();
        let components = table.named("components", |name| forms::one_of(name, COMPONENTS));
        let mut settings = Self {
            user: ssh.parse("user", address::user),
            port: ssh.parse("port", forms::port),
            key: ssh.parse("key", forms::path),
            known_hosts: ssh.parse("known_hosts", forms::path),
            host_keys: ssh.parse("host_keys", |text| forms::choice(text, HOST_KEYS)),
            jump: ssh.parse("jump", address::jump),
            runtime: table.parse("runtime", |text| forms::choice(text, RUNTIMES)),
            labels: labels.filter_map(|(key, node)| Some((key, node.parse(forms::label_value)?))).collect(),
            taints: BTreeMap::new(),
            runtime_handlers: handlers.filter_map(|(name, node)| Some((name, handler(&node)?))).collect(),
            criproxy_backends: backends.filter_map(|(id, node)| Some((id, node.parse(forms::host_path)?))).collect(),
            components: components.iter().map(|(name, node)| (name.clone(), component(name, node, reach))).collect(),
            vars: table.get("vars").map(Node::object).unwrap_or_default(),
            preflight: preflight::read(table),
        };
        for node in table.get("taints").map(Node::items).unwrap_or_default() {
            let taint = node.parse(forms::taint);
            if let Some(Taint { key, effect, .. }) = taint.and_then(|taint| settings.taint(taint)) {
                let cause = format!("`{key}` has the effect {effect} twice");
                node.refuse(cause, "remove one of the two");
            }
        }
        settings
    }

    /// Adds a taint, and returns the one that it replaces.
    pub fn taint(&mut self, taint: Taint) -> Option<Taint> {
        self.taints.insert((taint.key.clone(), taint.effect.clone()), taint)
    }

    /// These settings with `narrower` laid over them.
    pub fn under(&self, narrower: &Self) -> Self {
        let (mut wide, narrow) = (self.clone(), narrower.clone());
        wide.user = narrow.user.or(wide.user);
        wide.port = narrow.port.or(wide.port);
        wide.key = narrow.key.or(wide.key);
        wide.known_hosts = narrow.known_hosts.or(wide.known_hosts);
        wide.host_keys = narrow.host_keys.or(wide.host_keys);
        wide.jump = narrow.jump.or(wide.jump);
        wide.runtime = narrow.runtime.or(wide.runtime);
        wide.labels.extend(narrow.labels);
        wide.taints.extend(narrow.taints);
        wide.preflight.extend(narrow.preflight);
        wide.runtime_handlers.extend(narrow.runtime_handlers);
        wide.criproxy_backends.extend(narrow.criproxy_backends);
        for (name, component) in narrow.components {
            let inherited = wide.components.entry(name).or_default();
            inherited.flags.extend(component.flags);
            merge(&mut inherited.config, component.config);
        }
        merge(&mut wide.vars, narrow.vars);
        wide
    }

    pub fn ssh(&self) -> Ssh {
        Ssh {
            user: self.user.clone(),
            port: self.port,
            key: self.key.clone(),
            known_hosts: self.known_hosts.clone(),
            host_keys: self.host_keys.unwrap_or_default(),
            jump: self.jump.clone(),
        }
    }
}

/// Tables merge at every depth. Anything else, a list included, is replaced.
pub fn overlay(wide: &mut Value, narrow: Value) {
    match (wide, narrow) {
        (Value::Object(wide), Value::Object(narrow)) => merge(wide, narrow),
        (wide, narrow) => *wide = narrow,
    }
}

fn merge(wide: &mut Map<String, Value>, narrow: Map<String, Value>) {
    for (key, value) in narrow {
        overlay(wide.entry(key).or_insert(Value::Null), value);
    }
}

fn handler(node: &Node) -> Option<RuntimeHandler> {
    let table = node.table(&["binary"]);
    let binary = table.require("binary", "\"/usr/bin/crun\"")?.parse(forms::host_path)?;
    Some(RuntimeHandler { binary })
}

fn component(name: &str, node: &Node, reach: Reach) -> Component {
    if reach == Reach::Node && ON_MASTERS_ONLY.contains(&name) {
        node.refuse(
            "a pool or a host may set only the components that every node runs",
            format!("move it to [components.{name}]"),
        );
    }
    let table = node.table(&["flags", "config"]);
    let config = table.get("config");
    if let Some(config) = config.filter(|_| !WITH_CONFIG.contains(&name)) {
        let help = format!("use `flags`; `config` is for {}", WITH_CONFIG.join(", "));
        config.refuse(format!("{name} has no configuration file"), help);
    }
    let flags = table.named("flags", forms::flag_name).into_iter();
    let joined = |node: Node| node.items().iter().filter_map(Node::verbatim).collect::<Vec<_>>();
    Component {
        flags: flags.map(|(flag, node)| (flag, joined(node).join(","))).collect(),
        config: config.map(Node::object).unwrap_or_default(),
    }
}
