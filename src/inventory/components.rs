//! `[components.NAME]`: the operator's own flags, files and configuration for each daemon.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use super::component_file::ComponentFile;
use super::keys::{Keys, Section, section};
use super::parsers::{self, Checked};
use super::reader::Node;
use super::rules::{Rule, integer, object, table};
use super::schema;

const COMPONENTS: &[&str] = &[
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

section! {
    #[derive(Clone, Debug, Default, PartialEq, Serialize)]
    pub struct Component {
        /// Names have no leading dashes. Values hold no control characters.
        flags: BTreeMap<String, String> =
            Rule::new(schema::typed("object", "Flags, which win over kpush's"), flags).or(BTreeMap::new()),
        config: Map<String, Value> = object("Merged into its configuration file"),
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        files: BTreeMap<String, ComponentFile> = ComponentFile::rule(),
        #[serde(skip_serializing_if = "Option::is_none")]
        config_version: Option<u8> =
            integer("For a containerd of the host's own: the version of its file", config_version).optional(),
    }
}

impl Component {
    /// The flags that get a file's path. None of them is among `flags`.
    pub fn file_flags(&self) -> impl Iterator<Item = &String> {
        self.files.iter().filter(|(_, file)| file.flag).map(|(key, _)| key)
    }

    pub fn has_file(&self, flag: &str) -> bool {
        self.files.get(flag).is_some_and(|file| file.flag)
    }
}

pub(super) fn rule() -> Rule<BTreeMap<String, Component>> {
    let keys: Vec<_> = COMPONENTS.iter().flat_map(|name| table::<Component>(name).declarations(name)).collect();
    let mut schema = schema::table_of("Each component's flags and configuration", &keys);
    schema["$comment"] = "The control plane's are only for the top level and [masters]".into();
    let read = |node: &Node| {
        let entries = node.named(known_name).into_iter();
        Some(entries.filter_map(|(name, node)| read(&name, &node).map(|component| (name, component))).collect())
    };
    Rule::new(schema, read).or(BTreeMap::new())
}

/// Refuses control-plane components in the `components` of a pool or a host, since all masters must agree on them.
pub(super) fn refuse_control_plane(components: &Node) {
    for (name, node) in components.named(known_name) {
        if ON_MASTERS_ONLY.contains(&name.as_str()) {
            let help = format!("move it to [components.{name}]");
            node.refuse("a pool or a host may set only the components that every node runs", help);
        }
    }
}

fn known_name(text: &str) -> Checked<String> {
    parsers::one_of(text, COMPONENTS)
}

fn config_version(text: &str) -> Checked<u8> {
    parsers::choice(text, &[("2", 2), ("3", 3), ("4", 4)])
}

fn read(name: &str, node: &Node) -> Option<Component> {
    let table = Component::open(node);
    if let Some(config) = Component::config().node(&table).filter(|_| !WITH_CONFIG.contains(&name)) {
        let help = format!("use `flags`; `config` is for {}", WITH_CONFIG.join(", "));
        config.refuse(format!("{name} has no configuration file"), help);
    }
    if let Some(version) = Component::config_version().node(&table).filter(|_| name != "containerd") {
        version.refuse("only containerd takes this", "remove it");
    }
    let mut component = Component::read(&table)?;
    // Kubernetes' own programs take `_` for `-`, so such a flag must override, and be refused, like the one with dashes.
    if name.starts_with("kube") {
        component.flags = component.flags.into_iter().map(|(flag, value)| (flag.replace('_', "-"), value)).collect();
    }
    if let Some(files) = Component::files().node(&table) {
        for flag in component.file_flags().filter(|flag| component.flags.contains_key(*flag)) {
            files.refuse(format!("`{flag}` is set under `flags` too"), "remove one of the two");
        }
    }
    Some(component)
}

/// A flag whose value is a list gets its items joined by commas.
fn flags(node: &Node) -> Option<BTreeMap<String, String>> {
    let joined = |node: Node| node.items().iter().filter_map(Node::verbatim).collect::<Vec<_>>().join(",");
    Some(node.named(parsers::flag_name).into_iter().map(|(flag, node)| (flag, joined(node))).collect())
}
