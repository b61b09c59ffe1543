//! A playbook as it is written: things that a host should have, never things to do.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::Selector;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Playbook {
    /// The file's name, without `.toml`.
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub origin: Origin,
    #[serde(default)]
    pub phase: Phase,
    #[serde(default)]
    pub on: Selector,
    /// Playbooks that come first on the same host.
    #[serde(default)]
    pub after: Vec<String>,
    /// Playbooks that come later on the same host. Loading adds this one to their `after`.
    #[serde(default)]
    pub before: Vec<String>,
    /// Playbooks that come first on every master.
    #[serde(default)]
    pub after_masters: Vec<String>,
    /// The name of the playbook's rollout. Playbooks that share one take a single turn on a serving host, and are
    /// undone together.
    pub rollout: Option<String>,
    pub disrupts: Option<Disruption>,
    /// Whether this built-in playbook yields to those that a user wrote before it existed. It then skips any path or unit
    /// that another playbook has, and any artifact that one of the user's playbooks installs.
    #[serde(default)]
    pub gives_way: bool,
    #[serde(default)]
    pub ensure: Vec<Ensure>,
    #[serde(default, deserialize_with = "packages")]
    pub packages: Vec<Package>,
    #[serde(default)]
    pub modules: Vec<String>,
    #[serde(default, deserialize_with = "sysctls")]
    pub sysctls: BTreeMap<String, String>,
    #[serde(default)]
    pub users: Vec<User>,
    #[serde(default)]
    pub directories: Vec<Directory>,
    #[serde(default)]
    pub artifacts: Vec<Program>,
    #[serde(default)]
    pub files: Vec<File>,
    #[serde(default)]
    pub units: Vec<Unit>,
    /// The masked units. `on_host` moves them here from `units`, which then has only those that must run.
    #[serde(skip)]
    pub masked: BTreeSet<String>,
    #[serde(default)]
    pub commands: Vec<Command>,
    /// Templates of Kubernetes objects. A playbook with any belongs to the cluster, not to a host.
    #[serde(default)]
    pub manifests: Vec<String>,
    /// The artifact or add-on whose one file is a further manifest.
    pub fetched: Option<String>,
    #[serde(default)]
    pub gate: Gate,
    pub proof: Option<Proof>,
}

/// How `kpush check` proves that a built-in add-on works.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proof {
    /// A template of objects for a throw-away namespace. Its Jobs must complete, its claims be bound, and its Services of
    /// type LoadBalancer get an address.
    pub manifest: Option<String>,
    /// A path of the API, whose answer must have the text `contains`.
    pub get: Option<String>,
    #[serde(default)]
    pub contains: String,
}

/// The name of the rollout that has everything that pods depend on.
pub const NODE_ROLLOUT: &str = "node";

impl Playbook {
    /// The units whose unit files the playbook writes, as opposed to those that come with the host.
    pub fn defined_units(&self) -> impl Iterator<Item = &Unit> {
        self.units
            .iter()
            .filter(|unit| self.files.iter().any(|file| file.path.ends_with(&format!("/system/{}", unit.name))))
    }

    pub fn rollout(&self) -> &str {
        self.rollout.as_deref().unwrap_or(&self.name)
    }

    pub fn ensures(&self, what: Ensure) -> bool {
        self.ensure.contains(&what)
    }

    /// Whether it has Kubernetes objects, and so belongs to no host.
    pub fn is_of_cluster(&self) -> bool {
        !self.manifests.is_empty() || self.fetched.is_some() || self.origin == Origin::Addon
    }

    /// The name under `[addons]` of the operator's add-on or the optional built-in one that this playbook is.
    pub fn addon(&self) -> Option<&str> {
        if self.origin == Origin::Addon { Some(&self.name) } else { self.name.strip_prefix("addon.") }
    }

    /// The artifacts that it takes programs or its manifest from, with repeats.
    pub fn artifact_names(&self) -> impl Iterator<Item = &str> {
        let manifest = self.fetched.as_deref().filter(|_| self.origin != Origin::Addon);
        self.artifacts.iter().map(|program| program.artifact.as_str()).chain(manifest)
    }

    pub fn runs(&self, unit: &str) -> bool {
        self.units.iter().any(|own| own.name == unit)
    }

    /// Whether it has a program, a file or a block at this path.
    pub fn has(&self, path: &str) -> bool {
        self.files.iter().any(|file| file.path == path) || self.artifacts.iter().any(|program| program.path == path)
    }

    pub fn templates(&self) -> impl Iterator<Item = &String> {
        let of_files = self.files.iter().filter_map(|file| file.template.as_ref());
        let is_template = |name: &&String| self.origin != Origin::Addon || name.ends_with(".j2");
        let of_commands = self.commands.iter().filter(|command| command.is_template());
        of_files.chain(of_commands.flat_map(Command::texts)).chain(self.manifests.iter().filter(is_template))
    }
}

/// What a change to a playbook takes of a node, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Disruption {
    Drain,
    /// A drain, and then a reboot between the change and its gate.
    Reboot,
}

/// Where a playbook comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    BuiltIn,
    /// The user's playbook, which replaces the built-in one of the same name.
    Replacement,
    User,
    /// Made from an entry of the inventory's `[addons]`.
    Addon,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    Host,
    Pki,
    Binaries,
    Cni,
    Runtime,
    Etcd,
    ControlPlane,
    Node,
    Network,
    Addons,
    #[default]
    Custom,
}

impl Phase {
    /// The phases' names, in the order of the variants.
    pub const NAMES: [&str; 11] =
        ["host", "pki", "binaries", "cni", "runtime", "etcd", "control-plane", "node", "network", "addons", "custom"];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Something that a built-in playbook asks kpush's own code to bring about, because it needs a live answer or can lose
/// data, and so cannot be written as files and units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ensure {
    SwapOff,
    Registries,
    Images,
    EtcdMember,
    PodRoutes,
    Tokens,
    /// The operator's TLS files for the pod network.
    #[serde(rename = "calico-tls")]
    NetworkTls,
    /// The host is a Ready Node with the inventory's labels and taints.
    Node,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    /// A program whose presence on the host makes the package unnecessary.
    pub program: Option<String>,
    pub apt: Option<String>,
    pub dnf: Option<String>,
    /// The package manager's own version of it. A `*` at the end stands for any rest.
    pub version: Option<String>,
    #[serde(default)]
    pub on: Selector,
}

/// An account. What is left out is the distribution's default for a new one, and stays as it is in an existing one.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct User {
    pub name: String,
    pub uid: Option<u32>,
    pub home: Option<String>,
    pub shell: Option<String>,
    /// The groups that it is in, beside its own and any that others have put it in.
    #[serde(default)]
    pub groups: BTreeSet<String>,
    /// Whether it is a service's, and so gets a low uid, no login shell, and a home only if `home` is set.
    #[serde(default)]
    pub system: bool,
    #[serde(default)]
    pub on: Selector,
}

/// A directory. Without `mode` or `owner` those are left alone, as they must be for a mount point.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Directory {
    pub path: String,
    #[serde(default, deserialize_with = "mode")]
    pub mode: Option<u32>,
    pub owner: Option<String>,
    #[serde(default)]
    pub on: Selector,
}

/// A program to install from an artifact.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Program {
    pub artifact: String,
    pub path: String,
    /// Its name in the artifact, when that is not the last part of `path`.
    pub file: Option<String>,
    #[serde(default)]
    pub on: Selector,
}

impl Program {
    pub fn file(&self) -> &str {
        let last = self.path.rsplit('/').next().unwrap_or_default();
        self.file.as_deref().unwrap_or(last)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub path: String,
    pub template: Option<String>,
    pub content: Option<String>,
    /// A file beside the inventory, which is copied as it is.
    pub source: Option<String>,
    /// What `source`, or the template of a component's file, held when the project was loaded.
    #[serde(skip)]
    pub bytes: Bytes,
    /// The target of a symbolic link.
    pub link: Option<String>,
    /// Nothing may be at the path.
    #[serde(default)]
    pub absent: bool,
    /// The inventory lists the file under `[components.NAME.files]`.
    #[serde(skip)]
    pub is_components: bool,
    /// The file is only for hosts that have apt.
    #[serde(skip)]
    pub needs_apt: bool,
    /// The name of a key, certificate or other file that kpush generates, to use as the content.
    pub pki: Option<String>,
    /// The component whose `config` is merged into the rendered YAML or TOML.
    pub config: Option<String>,
    #[serde(skip)]
    pub registry: Option<RegistryFile>,
    #[serde(default, deserialize_with = "mode")]
    pub mode: Option<u32>,
    /// The file's owner, as `user:group`.
    pub owner: Option<String>,
    /// kpush owns only a marked block in this file.
    #[serde(default)]
    pub block: bool,
    /// Plans never show the content, and the host's other users cannot read it.
    #[serde(default)]
    pub secret: bool,
    #[serde(default)]
    pub change: OnChange,
    /// The units that read this file, when that is not all of the playbook's. They may be another playbook's.
    pub units: Option<Vec<String>>,
    #[serde(default)]
    pub on: Selector,
}

/// The content that `render::registries` puts into a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RegistryFile {
    /// The certificates of this registry's authority.
    Authority(String),
    /// The registries' logins, added to containerd's configuration.
    ContainerdLogins,
    /// The registries' logins for the kubelet, which passes them to Docker with each pull.
    KubeletLogins,
    Proxy,
}

/// What a unit needs before it uses a changed file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnChange {
    #[default]
    Restart,
    Reload,
    None,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Unit {
    pub name: String,
    /// The path of the artifact that its main process must be running.
    pub program: Option<String>,
    /// The unit is stopped, and nothing can start it.
    #[serde(default)]
    pub masked: bool,
    #[serde(default)]
    pub on: Selector,
}

/// The escape hatch of users' playbooks: `run` is planned whenever `check` fails, or a path in `on_change` changes.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Command {
    pub check: Option<String>,
    pub run: String,
    #[serde(default)]
    pub on_change: BTreeSet<String>,
    #[serde(default, deserialize_with = "duration")]
    pub timeout: Option<Duration>,
    /// Whether `check` and `run` are templates. Loading moves their texts into the library, and leaves their names here.
    pub template: Option<bool>,
    #[serde(default)]
    pub on: Selector,
}

impl Command {
    pub fn is_template(&self) -> bool {
        self.template == Some(true)
    }

    pub fn texts(&self) -> impl Iterator<Item = &String> {
        self.check.iter().chain([&self.run])
    }
}

/// What must hold on a host after a playbook's change, before the run goes on.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gate {
    pub check: Option<Service>,
    /// A URL that the host must get a 2xx from.
    pub http: Option<String>,
    /// A socket on which a container runtime must answer and call itself ready.
    pub cri: Option<String>,
    #[serde(default, deserialize_with = "duration")]
    pub timeout: Option<Duration>,
    /// How long a restarted unit must stay healthy.
    #[serde(default, deserialize_with = "duration")]
    pub hold: Option<Duration>,
}

/// A service whose health takes more than one URL to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Service {
    Etcd,
    ApiServer,
    Balancer,
    KubeProxy,
    Docker,
}

fn packages<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Package>, D::Error> {
    let entry = |value: toml::Value| match value {
        toml::Value::String(name) => Ok(Package { apt: Some(name.clone()), dnf: Some(name), ..Package::default() }),
        table => table.try_into().map_err(D::Error::custom),
    };
    Vec::deserialize(input)?.into_iter().map(entry).collect()
}

fn sysctls<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, String>, D::Error> {
    let mut flat = BTreeMap::new();
    let mut open: Vec<(String, toml::Value)> = toml::Table::deserialize(input)?.into_iter().collect();
    while let Some((key, value)) = open.pop() {
        match value {
            // Without quotes, TOML reads `vm.swappiness` as a table in a table.
            toml::Value::Table(inner) => {
                open.extend(inner.into_iter().map(|(part, value)| (format!("{key}.{part}"), value)));
            }
            toml::Value::String(text) => drop(flat.insert(key, text)),
            toml::Value::Integer(number) => drop(flat.insert(key, number.to_string())),
            _ => return Err(D::Error::custom(format!("{key} takes a whole number or text"))),
        }
    }
    Ok(flat)
}

fn mode<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    let value = toml::Value::deserialize(input)?;
    match value.as_str().map(|text| u32::from_str_radix(text, 8)) {
        Some(Ok(mode)) if mode <= 0o7777 => Ok(Some(mode)),
        _ => Err(D::Error::custom("a mode is octal digits in quotes, such as \"0644\"")),
    }
}

fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let text = String::deserialize(input)?;
    humantime::parse_duration(&text).map(Some).map_err(D::Error::custom)
}
