//! How hosts get at registries: mirrors, authorities, logins and a proxy.
//!
//! An inventory only ever says where a password is. One that is written out is refused.

use std::collections::BTreeMap;
use std::path::PathBuf;

use secrecy::SecretString;
use serde::Serialize;

use super::address;
use super::forms::{self, Checked, not_a, without_login};
use super::reader::{Node, Table};
use super::report::Problem;
use super::secret::{self, SecretSource};
use crate::error::Result;
use crate::names::is_word;

const PASSWORD: &str = "{ env = \"NAME\" } or { file = \"PATH\" }";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Registry {
    /// As written: a file of PEM certificates.
    pub ca: Option<PathBuf>,
    #[serde(flatten)]
    pub login: Option<Login>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Proxy {
    /// A scheme, a host and perhaps a port.
    pub url: String,
    /// Besides the cluster's own names and ranges.
    pub no_proxy: Vec<String>,
    #[serde(flatten)]
    pub login: Option<Login>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Login {
    pub user: String,
    pub password: SecretSource,
}

/// What those entries lead to on this machine. An error waits for whoever needs the value, so
/// that a command which uses no registry needs no password.
#[derive(Clone, Default)]
pub struct Access {
    /// PEM text, by registry.
    pub authorities: BTreeMap<String, Result<String>>,
    pub logins: BTreeMap<String, Result<Credentials>>,
    pub proxy: Option<Result<Credentials>>,
    /// By the name of an artifact or an add-on, and the [server](super::url::server) of its source.
    /// The top level's mirror has the name [`Self::MIRROR`].
    pub downloads: BTreeMap<(String, String), Result<Credentials>>,
    /// PEM text, by the same keys.
    pub download_authorities: BTreeMap<(String, String), Result<String>>,
    /// The URL of the top level's mirror.
    pub mirror: Option<String>,
}

impl Access {
    /// No artifact or add-on can have this name.
    pub const MIRROR: &str = "the mirror";
}

#[derive(Clone)]
pub struct Credentials {
    pub user: String,
    pub password: SecretString,
}

pub(super) fn mirrors(images: &Table) -> BTreeMap<String, String> {
    let mirror = |text: &str| {
        let help = "give the mirror's host a `user` and a `password` under [images.registries]";
        without_login(forms::origin(text)?, help)
    };
    let named = images.named("mirrors", address::registry).into_iter();
    named.filter_map(|(registry, node)| Some((registry, node.parse(mirror)?))).collect()
}

pub(super) fn registries(images: &Table) -> BTreeMap<String, Registry> {
    let registry = |node: Node| {
        let table = node.table(&["ca", "user", "password"]);
        Registry { ca: table.parse("ca", forms::path), login: login(&table) }
    };
    images.named("registries", address::registry).into_iter().map(|(name, node)| (name, registry(node))).collect()
}

pub(super) fn proxy(images: &Table) -> Option<Proxy> {
    let table = images.get("proxy")?.table(&["url", "no_proxy", "user", "password"]);
    let url = table.require("url", "\"http://proxy.example:3128\"").and_then(|node| node.parse(proxy_url));
    let (no_proxy, login) = (table.list("no_proxy", exemption), login(&table));
    Some(Proxy { url: url?, no_proxy, login })
}

pub(super) fn login(table: &Table) -> Option<Login> {
    table.get("user").or(table.get("password"))?;
    let user = table.require("user", "\"NAME\"").and_then(|node| node.parse(user));
    let password = table.require("password", PASSWORD).and_then(password);
    Some(Login { user: user?, password: password? })
}

fn password(node: &Node) -> Option<SecretSource> {
    let help = format!("say where it is, with {PASSWORD}");
    if !node.value().is_table() {
        node.refuse("an inventory may not hold a password", help);
        return None;
    }
    secret::source(node, &node.table(&["env", "file"]), &help)
}

fn user(text: &str) -> Checked<String> {
    if text.is_empty() || text.contains(':') {
        return Err(Problem::new("not a user's name", "write the name alone; it cannot hold a `:`"));
    }
    Ok(text.to_owned())
}

fn proxy_url(text: &str) -> Checked<String> {
    let url = without_login(forms::origin(text)?, "give `user` and `password` beside `url`")?;
    let (scheme, host) = url.split_once("://").unwrap_or_default();
    let help = "write a scheme, a host and a port, such as \"http://proxy.example:3128\"";
    let host = address::registry(host).map_err(|_| Problem::new("not the URL of a proxy", help))?;
    Ok(format!("{scheme}://{host}"))
}

fn exemption(text: &str) -> Checked<String> {
    // Go, which the runtimes are written in, reads `*.example` as `.example`.
    if is_word(text.strip_prefix("*.").unwrap_or(text), "._-:/") && !text.contains("://") {
        return Ok(text.to_ascii_lowercase());
    }
    Err(not_a(text, "a name, a domain or a range", "list each by itself, as in [\".example\", \"192.0.2.0/24\"]"))
}
