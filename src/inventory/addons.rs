//! `[addons]`: a switch for each built-in add-on, and a source for each of the operator's own.

use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use super::artifacts::{digest, download_url, refuse_login};
use super::hosts::ListedHost;
use super::keys::{Keys, Section, keys, section};
use super::reader::{Node, Table, closest_word};
use super::rollout::optional_duration;
use super::root::RootKeys;
use super::rules::{boolean, include, text};
use super::{Login, Runtime, parsers, schema};
use crate::names::Digest;

section! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Addons {
        coredns: bool = boolean("Cluster DNS").or(true),
        virtlet: bool = boolean("Virtual machines as pods").or(false),
        /// The operator's own add-ons, in the order written. They come from all the other keys of the table.
        own: Vec<Addon> = include(&[]).or(Vec::new()),
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Addon {
    pub name: String,
    pub source: AddonSource,
    /// How long its pods may take to become available.
    #[serde(serialize_with = "optional_duration")]
    pub timeout: Option<Duration>,
    /// The login for downloading a `url` source.
    #[serde(flatten)]
    pub login: Option<Login>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AddonSource {
    /// A file or a folder. A relative path starts from the inventory's folder.
    Path(PathBuf),
    Url {
        url: String,
        sha256: Option<Digest>,
    },
}

keys! {
    struct AddonKeys {
        path: PathBuf = text("A manifest, or a folder of them", parsers::path),
        url: String = text("One manifest", download_url),
        sha256: Digest = text("The URL's digest", digest),
        timeout: Duration = text("How long its pods may take; \"5m\" by default", parsers::timeout),
        login: Login = Login::rule(),
    }
}

pub(super) fn addons_schema() -> Value {
    let own = schema::table::<AddonKeys>("One of path and url");
    let mut addons = schema::named("Built-in add-ons, and your own by name", own);
    addons["properties"] = schema::table::<Addons>("")["properties"].take();
    addons
}

pub(super) fn read(root: &Table, hosts: &mut [ListedHost]) -> Option<Addons> {
    let (key, built_in) = (RootKeys::addons().name, Addons::names());
    let (mut switches, mut own) = (root.empty_section(key), Vec::new());
    for (name, node) in root.named(key, parsers::name) {
        match built_in.iter().find(|known| **known == name) {
            Some(known) => switches.insert(known, node),
            None if node.value().is_table() => own.extend(read_own(name, &node)),
            None => node.refuse(
                "not a built-in add-on",
                match closest_word(&name, &built_in) {
                    Some(meant) => format!("did you mean `{meant}`?"),
                    None => "say where its manifests are: { path = \"...\" } or { url = \"...\" }".to_owned(),
                },
            ),
        }
    }
    let addons = Addons { own, ..Addons::read(&switches)? };
    if let Some(node) = Addons::virtlet().node(&switches).filter(|_| addons.virtlet) {
        place_virtlet(node, hosts);
    }
    Some(addons)
}

fn read_own(name: String, node: &Node) -> Option<Addon> {
    let table = AddonKeys::open(node);
    let (login, timeout) = (AddonKeys::login().read(&table), AddonKeys::timeout().read(&table));
    let (path, url, sha256) = (AddonKeys::path(), AddonKeys::url(), AddonKeys::sha256());
    if url.node(&table).is_none() {
        refuse_login(&table);
    }
    let source = match (path.node(&table), url.node(&table), sha256.node(&table)) {
        (Some(_), None, None) => AddonSource::Path(path.read(&table)?),
        (None, Some(_), _) => AddonSource::Url { sha256: sha256.read(&table), url: url.read(&table)? },
        (Some(_), None, Some(sha256)) => {
            sha256.refuse("only a `url` is pinned", "remove it");
            return None;
        }
        _ => {
            node.refuse("needs exactly one source", "give it a `path` or a `url`");
            return None;
        }
    };
    Some(Addon { name, source, timeout, login })
}

/// Gives each criproxy host the label that schedules virtlet on it, and the backend that reaches virtlet.
fn place_virtlet(node: &Node, hosts: &mut [ListedHost]) {
    let hosts = hosts.iter_mut().map(|listed| &mut listed.host);
    let mut hosts = hosts.filter(|host| host.runtime == Runtime::Criproxy).peekable();
    if hosts.peek().is_none() {
        node.refuse("no host can run virtlet", "set runtime = \"criproxy\" on a pool");
    }
    for host in hosts {
        host.labels.insert("extraRuntime".to_owned(), "virtlet".to_owned());
        let backend = host.criproxy_backends.entry("virtlet.cloud".to_owned());
        backend.or_insert_with(|| "/run/virtlet.sock".to_owned());
    }
}
