//! The settings that a host inherits from the top level, `[masters]`, its pool and its own entry.
//!
//! Each of those levels is read by itself. They are then merged, and the narrower level wins key by key.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use super::keys::{Section, section};
use super::reader::{Node, Table};
use super::rules::{Rule, choice, named, object, table, text};
use super::ssh::SshLayer;
use super::{Component, Concern, Hooks, Runtime, Taint, components, parsers, preflight, schema};

const RUNTIMES: &[(&str, Runtime)] =
    &[("containerd", Runtime::Containerd), ("docker", Runtime::Docker), ("criproxy", Runtime::Criproxy)];

/// Taints by key and effect, which is how Kubernetes tells them apart.
type Taints = BTreeMap<(String, String), Taint>;

section! {
    #[derive(Clone, Default)]
    pub(super) struct Settings {
        ssh: SshLayer = SshLayer::rule(),
        labels: BTreeMap<String, String> =
            named("The Node's labels", parsers::label_key, text("A value", parsers::label_value)),
        taints: Taints = Rule::new(schema::texts("KEY[=VALUE]:EFFECT"), taints).or(Taints::new()),
        components: BTreeMap<String, Component> = components::rule(),
        vars: Map<String, Value> = object("Any values, for your own templates"),
        preflight: BTreeMap<Concern, bool> = preflight::rule(),
        hooks: Hooks = Hooks::rule(),
    }
}

section! {
    /// The container runtime's settings, which only `[masters]` and pools take.
    #[derive(Clone, Default)]
    pub(super) struct RuntimeSettings {
        runtime: Option<Runtime> = choice("What runs the containers", RUNTIMES).optional(),
        runtime_handlers: BTreeMap<String, RuntimeHandler> =
            named("With containerd: each gets a RuntimeClass", parsers::dns_label, table("A handler")),
        criproxy_backends: BTreeMap<String, String> =
            named("With criproxy: further backends", parsers::dns_name, text("A socket's path", parsers::host_path)),
    }
}

section! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct RuntimeHandler {
        binary: String = text("A program that behaves as runc does", parsers::host_path).required("\"/usr/bin/crun\""),
    }
}

impl Settings {
    /// Reads the settings of a pool or a host, which may not configure the control plane.
    pub fn read_for_nodes(table: &Table) -> Self {
        if let Some(node) = Self::components().node(table) {
            components::refuse_control_plane(node);
        }
        Self::read(table).unwrap_or_default()
    }

    /// Adds a taint, and returns the one that it replaces.
    pub fn taint(&mut self, taint: Taint) -> Option<Taint> {
        self.taints.insert((taint.key.clone(), taint.effect.clone()), taint)
    }

    pub fn overridden_by(&self, narrower: &Self) -> Self {
        // Every field is named, so that a new key does not compile until it says how it is inherited.
        let Self { ssh, labels, taints, components, vars, preflight, hooks } = narrower.clone();
        let mut merged = self.clone();
        merged.ssh = merged.ssh.overridden_by(ssh);
        merged.labels.extend(labels);
        merged.taints.extend(taints);
        for (name, Component { flags, config, files, config_version }) in components {
            let inherited = merged.components.entry(name).or_default();
            // A flag has one value, so the narrower level wins whether it gives a text or a file.
            inherited.files.retain(|key, file| !file.flag || !flags.contains_key(key));
            inherited.flags.retain(|key, _| files.get(key).is_none_or(|file| !file.flag));
            inherited.flags.extend(flags);
            inherited.files.extend(files);
            inherited.config_version = config_version.or(inherited.config_version);
            merge(&mut inherited.config, config);
        }
        merge(&mut merged.vars, vars);
        merged.preflight.extend(preflight);
        merged.hooks = merged.hooks.overridden_by(hooks);
        merged
    }
}

impl RuntimeSettings {
    pub fn overridden_by(mut self, narrower: &Self) -> Self {
        let Self { runtime, runtime_handlers, criproxy_backends } = narrower.clone();
        self.runtime = runtime.or(self.runtime);
        self.runtime_handlers.extend(runtime_handlers);
        self.criproxy_backends.extend(criproxy_backends);
        self
    }

    /// Refuses the keys in `table` that this runtime would ignore.
    pub fn check(&self, table: &Table) {
        for (node, needed, name) in [
            (Self::runtime_handlers().node(table), Runtime::Containerd, "containerd"),
            (Self::criproxy_backends().node(table), Runtime::Criproxy, "criproxy"),
        ] {
            if let Some(node) = node.filter(|_| self.runtime.unwrap_or_default() != needed) {
                let help = format!("set runtime = \"{name}\" for these hosts, or remove it");
                node.refuse(format!("only {name} takes this"), help);
            }
        }
    }
}

fn taints(node: &Node) -> Option<Taints> {
    let mut taints = Taints::new();
    for layer in node.layers() {
        let mut settings = Settings::default();
        for item in layer.items() {
            if let Some(Taint { key, effect, .. }) = item.parse(parsers::taint).and_then(|taint| settings.taint(taint))
            {
                item.refuse(format!("`{key}` has the effect {effect} twice"), "remove one of the two");
            }
        }
        taints.extend(settings.taints);
    }
    Some(taints)
}

/// Merges `narrow` into `wide`. Tables merge at every depth; anything else, a list included, is replaced.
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
