//! `machines`: the machines that kpush makes for `[masters]` or a pool. `provider` makes and lists them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value};

use super::hosts::MAX_HOSTS;
use super::keys::{Keys, Section, section};
use super::parsers::{self, Checked, not_a};
use super::reader::Node;
use super::rules::{Rule, choice, integer, named, object, text};
use super::{Cluster, Ssh, lists, schema, secrets};
use crate::names::{Digest, is_dns_label, is_word};

/// What the masters are called wherever a pool's name could stand. No pool may have this name.
pub const MASTERS: &str = "masters";

/// The user that cloud-init makes, and that kpush logs in as, when the inventory sets no `ssh.user`.
pub const DEFAULT_USER: &str = "kpush";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    Vsphere,
    Command,
}

const PROVIDERS: &[(&str, Provider)] = &[("vsphere", Provider::Vsphere), ("command", Provider::Command)];

section! {
    #[derive(Clone, Debug, PartialEq, Serialize)]
    pub struct Machines {
        provider: Provider = choice("What makes the machines", PROVIDERS).required("\"vsphere\""),
        count: usize = integer("How many machines there should be", count).required("3"),
        cpus: u32 = integer("Each machine's processors; 2 by default", cpus).or(2_u32),
        /// In MiB.
        memory: u64 = text("Each machine's memory; \"4GiB\" by default", memory).or(4096_u64),
        /// In GiB.
        disk: Option<u64> = text("Each machine's disk, such as \"40GiB\"; by default the image's", disk).optional(),
        image: Option<String> = text("What a machine starts from; on vSphere, a template", image).optional(),
        command: Option<Vec<String>> =
            Rule::new(schema::texts("With the provider `command`: the program, and its arguments"), secrets::command)
                .optional(),
        /// Not printed, since an operator may put a password here.
        #[serde(skip)]
        env: BTreeMap<String, String> = named(
            "Variables for the provider's program, such as GOVC_FOLDER",
            variable,
            Rule::new(schema::text("The variable's value"), |node| node.verbatim()),
        ),
        public_key: Option<PathBuf> =
            text("A file of the public keys that may log in; by default that of ssh.key", parsers::path).optional(),
        #[serde(skip)]
        cloud_config: Map<String, Value> = object("More settings for cloud-init"),
        #[serde(skip)]
        timeout: Duration = text("How long a machine may take to be made, and to start; \"15m\" by default", parsers::timeout)
            .or(Duration::from_mins(15)),
    }
}

/// A group's `machines`, with the SSH settings that its hosts inherit.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct MachineGroup {
    #[serde(flatten)]
    pub machines: Machines,
    #[serde(skip)]
    pub ssh: Ssh,
}

impl Machines {
    /// A short digest of the settings that only a new machine can take.
    pub fn shape(&self) -> String {
        let Self { cpus, memory, disk, image, cloud_config, .. } = self;
        Digest::of(serde_json::json!([cpus, memory, disk, image, cloud_config]).to_string()).as_str()[..8].to_owned()
    }
}

pub(super) fn rule() -> Rule<Machines> {
    Rule::new(schema::table::<Machines>("Machines for kpush to make"), |node| {
        let table = &Machines::open(node);
        let machines = Machines::read(table)?;
        match (machines.provider, Machines::command().node(table)) {
            (Provider::Command, _) => drop(table.require("command", "[\"./providers/gce\"]")),
            (Provider::Vsphere, None) => drop(table.require("image", "\"debian-13-template\"")),
            (Provider::Vsphere, Some(command)) => {
                command.refuse("only the provider `command` takes this", "remove it; `vsphere` runs the govc on PATH");
            }
        }
        Some(machines)
    })
}

/// The key of a group's machines, which messages name.
pub fn key(group: &str) -> String {
    format!("{}.machines", lists::path(Some(group).filter(|group| *group != MASTERS)))
}

impl Cluster {
    /// What the names of all of this cluster's machines begin with.
    pub fn machine_prefix(&self) -> String {
        format!("{}-{}-", self.name, self.id.as_deref().unwrap_or_default()).replace(['_', '.'], "-")
    }

    /// A machine's name, which is also its Node's.
    pub fn machine_name(&self, group: &str, index: u32) -> String {
        format!("{}{}-{index}", self.machine_prefix(), group.replace(['_', '.'], "-"))
    }

    /// The index of the group's machine that has this name, if one could.
    pub fn machine_index(&self, group: &str, name: &str) -> Option<u32> {
        name.rsplit('-').next()?.parse().ok().filter(|index| self.machine_name(group, *index) == name)
    }
}

/// Reports what keeps the group from having machines: a missing id, or a name that a cloud or Kubernetes would refuse.
pub(super) fn check_names<'a>(
    node: &Node,
    cluster: &Cluster,
    group: &str,
    mut others: impl Iterator<Item = &'a String>,
) {
    let longest = cluster.machine_name(group, 99_999);
    if cluster.id.is_none() {
        let help = "under [cluster], set `id` to 6 letters and digits that no other cluster has; `openssl rand -hex 3` draws some";
        node.refuse("machines are marked with the cluster's id, and it has none", help);
    } else if !is_dns_label(&longest) || !longest.starts_with(|first: char| first.is_ascii_alphabetic()) {
        let help = "shorten the name of the cluster or the pool, and begin the cluster's with a letter";
        node.refuse(
            format!("{longest} cannot name a machine, which takes at most 63 characters and a letter first"),
            help,
        );
    } else if let Some(other) = others.find(|other| cluster.machine_name(other, 99_999) == longest) {
        node.refuse(format!("its machines would have the same names as those of {other}"), "rename one of the pools");
    }
}

pub(super) fn cluster_id(text: &str) -> Checked<String> {
    let is_valid = (4..=16).contains(&text.len()) && is_word(text, "");
    is_valid.then(|| text.to_ascii_lowercase()).ok_or_else(|| not_a(text, "an id", "use 4 to 16 letters and digits"))
}

fn count(text: &str) -> Checked<usize> {
    let count = text.parse().ok().filter(|count| *count <= MAX_HOSTS);
    count.ok_or_else(|| not_a(text, "a count", format!("use a whole number from 0 to {MAX_HOSTS}")))
}

fn cpus(text: &str) -> Checked<u32> {
    let cpus = text.parse().ok().filter(|cpus| (1..=1024).contains(cpus));
    cpus.ok_or_else(|| not_a(text, "a number of processors", "use a whole number from 1 to 1024"))
}

/// A size in MiB. As with every hypervisor, "4GB" means the same as "4GiB".
fn mebibytes(text: &str) -> Option<u64> {
    let (digits, unit) = text.split_at(text.find(|next: char| !next.is_ascii_digit())?);
    let shift = match unit.trim().to_ascii_lowercase().as_str() {
        "m" | "mb" | "mi" | "mib" => 0,
        "g" | "gb" | "gi" | "gib" => 10,
        "t" | "tb" | "ti" | "tib" => 20,
        _ => return None,
    };
    digits.parse::<u32>().ok().map(|number| u64::from(number) << shift)
}

fn memory(text: &str) -> Checked<u64> {
    let size = mebibytes(text).filter(|size| (512..=32 << 20).contains(size));
    size.ok_or_else(|| not_a(text, "a size from 512MiB to 32TiB", "write a whole number and a unit, such as \"8GiB\""))
}

fn disk(text: &str) -> Checked<u64> {
    let size = mebibytes(text).filter(|size| size % 1024 == 0 && (1 << 10..=64 << 20).contains(size));
    let help = "write a whole number of GiB, such as \"40GiB\"";
    size.map(|size| size >> 10).ok_or_else(|| not_a(text, "a size from 1GiB to 64TiB", help))
}

fn image(text: &str) -> Checked<String> {
    let is_valid = !text.is_empty() && !text.starts_with('-');
    is_valid.then(|| text.to_owned()).ok_or_else(|| not_a(text, "an image", "give its name, with no `-` first"))
}

fn variable(text: &str) -> Checked<String> {
    let is_valid = is_word(text, "_") && !text.starts_with(|first: char| first.is_ascii_digit());
    let help = "use letters, digits and `_`, with no digit first";
    is_valid.then(|| text.to_owned()).ok_or_else(|| not_a(text, "a variable's name", help))
}
