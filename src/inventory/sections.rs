//! The tables that hold for the whole cluster. Every default of theirs is filled in here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::address;
use super::forms::{self, Checked, not_a};
use super::model::{Backup, Cluster, Images, Rollout, Token};
use super::reader::Table;
use super::{registries, secret};
use crate::names::is_word;

pub(super) fn cluster(root: &Table) -> Option<Cluster> {
    let keys = ["name", "kubernetes", "domain", "cloud_provider", "api_endpoint", "cert_sans", "namespaces"];
    let table = root.section("cluster", &keys);
    let name = table.require("name", "\"prod\"").and_then(|node| node.parse(forms::name));
    let kubernetes = table.require("kubernetes", "\"1.34.3\"").and_then(|node| node.parse(forms::version));
    let domain = table.parse("domain", forms::dns_name);
    let cloud_provider = table.parse("cloud_provider", forms::dns_label);
    let api_endpoint = table.parse("api_endpoint", address::endpoint);
    let cert_sans = distinct(table.list("cert_sans", forms::certificate_name));
    let namespaces = distinct(table.list("namespaces", forms::dns_label));
    Some(Cluster {
        name: name?,
        kubernetes: kubernetes?,
        domain: domain.unwrap_or_else(|| "cluster.local".to_owned()),
        cloud_provider,
        api_endpoint,
        cert_sans,
        namespaces,
    })
}

fn distinct(mut items: Vec<String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}

pub(super) fn images(root: &Table) -> Images {
    let keys = [
        "pause",
        "coredns",
        "flannel",
        "calico",
        "virtlet",
        "policy",
        "check",
        "preload",
        "public",
        "mirrors",
        "registries",
        "proxy",
    ];
    let table = root.section("images", &keys);
    Images {
        pause: table.parse("pause", forms::image),
        coredns: table.parse("coredns", forms::image),
        flannel: table.parse("flannel", forms::image),
        calico: table.parse("calico", forms::image),
        virtlet: table.parse("virtlet", forms::image),
        policy: table.parse("policy", forms::image),
        check: table.parse("check", forms::image),
        preload: table.list("preload", forms::path),
        public: table.parse("public", forms::boolean).unwrap_or(false),
        mirrors: registries::mirrors(&table),
        registries: registries::registries(&table),
        proxy: registries::proxy(&table),
    }
}

pub(super) fn rollout(root: &Table) -> Rollout {
    let table = root.section("rollout", &["gate_timeout", "hold", "drain_timeout"]);
    Rollout {
        gate_timeout: table.parse("gate_timeout", forms::timeout),
        hold: table.parse("hold", forms::duration).unwrap_or(Duration::from_secs(10)),
        drain_timeout: table.parse("drain_timeout", forms::timeout).unwrap_or(Duration::from_mins(5)),
    }
}

pub(super) fn backup(root: &Table) -> Backup {
    let table = root.section("backup", &["recipients"]);
    let is_private = |node: &&super::reader::Node| {
        let items = node.value().as_array().into_iter().flatten().map(|item| item.get_ref()).chain([node.value()]);
        items
            .filter_map(|item| item.as_str())
            .any(|text| text.contains("AGE-SECRET-KEY") || text.contains("PRIVATE KEY"))
    };
    if let Some(node) = table.get("recipients").filter(is_private) {
        node.refuse_unquoted("a private key never goes into the inventory", "list its public key");
        return Backup { recipients: Vec::new() };
    }
    Backup { recipients: distinct(table.list("recipients", |text| Ok(text.trim().to_owned()))) }
}

pub(super) fn tokens(root: &Table) -> BTreeMap<String, Token> {
    const HELP: &str = "name where the token is, with `env = \"VARIABLE\"` or `file = \"PATH\"`";
    let mut tokens = BTreeMap::new();
    for (name, node) in root.named("tokens", forms::name) {
        // Whatever is here may be the token itself, which no message may quote.
        let given = node.value().as_table().map(|table| table.keys().map(|key| &**key.get_ref()));
        if given.is_none_or(|mut keys| keys.any(|key| matches!(key, "token" | "value" | "secret"))) {
            node.refuse_unquoted("a token never goes into the inventory", HELP);
            continue;
        }
        let table = node.table(&["env", "file", "user", "groups"]);
        let (user, groups) = (table.parse("user", identity), distinct(table.list("groups", identity)));
        let source = secret::source(&node, &table, HELP);
        let user = user.unwrap_or_else(|| name.clone());
        tokens.extend(source.map(|source| (name, Token { user, groups, source })));
    }
    tokens
}

fn identity(text: &str) -> Checked<String> {
    let plain = is_word(text, ":._@/-").then(|| text.to_owned());
    plain.ok_or_else(|| not_a(text, "a user's or a group's name", "use letters, digits and `:._@/-`"))
}
