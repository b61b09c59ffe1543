//! `[addons]`: a switch for each built-in add-on, and a source for each of the operator's own.

use std::collections::BTreeMap;
use std::ops::Not;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use serde::Serialize;
use serde_json::Value;

use super::artifacts::{digest, download_url, refuse_login};
use super::chart::{self, Chart, ChartKeys};
use super::hosts::ListedHost;
use super::keys::{Keys, Section, keys, section};
use super::parsers::{Checked, not_a};
use super::reader::{Node, Table, closest_word};
use super::rollout::optional_duration;
use super::root::RootKeys;
use super::rules::{boolean, include, list, text};
use super::{Engine, Login, Runtime, parsers, schema};
use crate::names::Digest;

/// The built-in add-ons that are off unless the inventory names them. Each is the playbook `addon.NAME`.
const OPTIONAL: [(&str, &str); 5] = [
    ("metrics-server", "Resource metrics, for `kubectl top` and autoscaling"),
    ("storage", "A default StorageClass on the nodes' own disks"),
    ("ingress", "Traefik, as the default IngressClass"),
    ("dashboard", "Headlamp"),
    (LOAD_BALANCER, "MetalLB, for Services of type LoadBalancer"),
];
const LOAD_BALANCER: &str = "load-balancer";

section! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Addons {
        coredns: bool = boolean("Cluster DNS").or(true),
        virtlet: bool = boolean("Virtual machines as pods").or(false),
        /// The optional built-in add-ons that are on.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        built_in: BTreeMap<String, BuiltInAddon> = include(&[]).or(BTreeMap::new()),
        /// The operator's own add-ons, in the order written. They come from all the other keys of the table.
        own: Vec<Addon> = include(&[]).or(Vec::new()),
    }
}

section! {
    #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
    pub struct BuiltInAddon {
        image: Option<String> = text("Another image than the built-in one", parsers::image).optional(),
        addresses: Vec<String> = list("The load balancer's addresses, each a range or FIRST-LAST", addresses),
        reconcile: bool = boolean("Whether an edit with kubectl is put back").or(false),
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Addon {
    pub name: String,
    pub source: AddonSource,
    /// The namespace of a chart's release, and of every object that names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// How long its pods may take to become available.
    #[serde(serialize_with = "optional_duration")]
    pub timeout: Option<Duration>,
    #[serde(skip_serializing_if = "Not::not")]
    pub reconcile: bool,
    /// Whether it is the pod network, which nodes need before they can be Ready.
    #[serde(skip_serializing_if = "Not::not")]
    pub network: bool,
    /// A file of PEM certificates to trust for the download.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca: Option<PathBuf>,
    /// The login for the download.
    #[serde(flatten)]
    pub login: Option<Login>,
}

/// Where an add-on's objects come from. A relative path starts from the inventory's folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AddonSource {
    /// A manifest, or a folder of them.
    Path(PathBuf),
    Url {
        url: String,
        sha256: Option<Digest>,
    },
    Kustomize(PathBuf),
    Chart(Chart),
}

keys! {
    struct SourceKeys {
        path: PathBuf = text("A manifest, or a folder of them", parsers::path),
        url: String = text("One manifest", download_url),
        kustomize: PathBuf = text("A folder with a kustomization", parsers::path),
        chart: () = include(ChartKeys::declarations()),
    }
}

keys! {
    struct AddonKeys {
        source: () = include(SourceKeys::declarations()),
        sha256: Digest = text("The download's digest", digest),
        namespace: String = text("The namespace of objects that name none; it is made if need be", parsers::dns_label),
        timeout: Duration = text("How long its pods may take; \"5m\" by default", parsers::timeout),
        reconcile: bool = boolean("Whether an edit with kubectl is put back").or(false),
        network: bool = boolean("Whether it is the pod network, with the engine \"none\"").or(false),
        ca: PathBuf = text("A file of PEM certificates, for the download", parsers::path),
        login: Login = Login::rule(),
    }
}

impl Addons {
    pub fn get(&self, name: &str) -> Option<&Addon> {
        self.own.iter().find(|addon| addon.name == name)
    }

    pub fn charts(&self) -> impl Iterator<Item = (&Addon, &Chart)> {
        self.own.iter().filter_map(|addon| Some((addon, addon.chart()?)))
    }

    /// Whether edits to the objects of this playbook are drift.
    pub fn reconciles(&self, playbook: &str) -> bool {
        let built_in = playbook.strip_prefix("addon.").and_then(|name| self.built_in.get(name));
        self.get(playbook).map(|own| own.reconcile).or(built_in.map(|it| it.reconcile)).unwrap_or_default()
    }

    pub fn any_reconciles(&self) -> bool {
        self.own.iter().any(|addon| addon.reconcile) || self.built_in.values().any(|addon| addon.reconcile)
    }

    pub fn has_network(&self) -> bool {
        self.own.iter().any(|addon| addon.network)
    }
}

impl Addon {
    pub fn chart(&self) -> Option<&Chart> {
        match &self.source {
            AddonSource::Chart(chart) => Some(chart),
            _ => None,
        }
    }
}

impl AddonSource {
    /// The URL that the add-on's `ca` and login are for.
    pub fn download(&self) -> Option<&str> {
        match self {
            Self::Url { url, .. } => Some(url),
            Self::Chart(chart) => chart.place.download(),
            Self::Path(_) | Self::Kustomize(_) => None,
        }
    }
}

pub(super) fn addons_schema() -> Value {
    let own = schema::table::<AddonKeys>("One of path, url, kustomize and chart");
    let mut addons = schema::named("Built-in add-ons, and your own by name", own);
    addons["properties"] = schema::table::<Addons>("")["properties"].take();
    for (name, description) in OPTIONAL {
        let forms = [schema::table::<BuiltInAddon>("Its settings"), schema::typed("object", "Your own, with a source")];
        let tables = schema::either(description, forms);
        addons["properties"][name] = schema::either(description, [schema::typed("boolean", description), tables]);
    }
    addons
}

pub(super) fn read(root: &Table, hosts: &mut [ListedHost], engine: Option<Engine>) -> Option<Addons> {
    let key = RootKeys::addons().name;
    let (mut switches, mut built_in, mut own) = (root.empty_section(key), BTreeMap::new(), Vec::new());
    for (name, node) in root.named(key, parsers::name) {
        let is_optional = OPTIONAL.iter().any(|(known, _)| *known == name);
        match Addons::names().into_iter().find(|known| *known == name) {
            Some(known) => switches.insert(known, node),
            None if is_optional && !has_source(&node) => built_in.extend(read_built_in(name, &node)),
            None if node.value().is_table() => own.extend(read_own(name, &node, engine)),
            None => node.refuse(
                "not a built-in add-on",
                match closest_word(&name, &[Addons::names(), OPTIONAL.map(|(name, _)| name).into()].concat()) {
                    Some(meant) => format!("did you mean `{meant}`?"),
                    None => "say where it comes from: { path = \"...\" }, or `url`, `kustomize` or `chart`".to_owned(),
                },
            ),
        }
    }
    let addons = Addons { built_in, own, ..Addons::read(&switches)? };
    if let Some(node) = Addons::virtlet().node(&switches).filter(|_| addons.virtlet) {
        place_virtlet(node, hosts);
    }
    Some(addons)
}

fn has_source(node: &Node) -> bool {
    node.value().is_table() && node.entries().iter().any(|(key, _)| SourceKeys::names().contains(key))
}

fn read_built_in(name: String, node: &Node) -> Option<(String, BuiltInAddon)> {
    let addon = match node.value().is_table() {
        true => BuiltInAddon::read(&BuiltInAddon::open(node))?,
        false => node.parse(parsers::boolean)?.then(BuiltInAddon::default)?,
    };
    let has_addresses = node.value().is_table() && node.entries().iter().any(|(key, _)| *key == "addresses");
    match (name == LOAD_BALANCER, has_addresses) {
        (true, _) if addon.image.is_some() => node.refuse("takes no `image`", "set the artifact `metallb` instead"),
        (true, _) if addon.addresses.is_empty() => node.refuse(
            "needs the addresses that it may hand out",
            "write { addresses = [\"192.0.2.240-192.0.2.250\"] }, with free addresses of the nodes' network",
        ),
        (false, true) => node.refuse("takes no `addresses`", "they go under `load-balancer`"),
        _ => {}
    }
    Some((name, addon))
}

/// A range, FIRST-LAST or one address, as MetalLB takes it.
fn addresses(text: &str) -> Checked<String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (parsers::ip(first.trim()), parsers::ip(last.trim()), text.parse::<IpNet>()) {
        (Ok(first), Ok(last), _) if first <= last && first.is_ipv4() == last.is_ipv4() => Ok(format!("{first}-{last}")),
        (_, _, Ok(range)) if range == range.trunc() => Ok(range.to_string()),
        _ => Err(not_a(text, "a range of addresses", "write \"192.0.2.240-192.0.2.250\" or \"192.0.2.240/28\"")),
    }
}

fn read_own(name: String, node: &Node, engine: Option<Engine>) -> Option<Addon> {
    let table = AddonKeys::open(node).choosing(&[&["path"], &["url"], &["kustomize"], &ChartKeys::names()]);
    let (login, timeout) = (AddonKeys::login().read(&table), AddonKeys::timeout().read(&table));
    let (namespace, ca) = (AddonKeys::namespace().read(&table), AddonKeys::ca().read(&table));
    let (reconcile, network) = (AddonKeys::reconcile().read(&table)?, AddonKeys::network().read(&table)?);
    if network && engine.is_some_and(|engine| engine != Engine::None) {
        node.refuse("would be a second pod network", "set engine = \"none\" under [network]");
    }
    let source = read_source(&name, node, &table)?;
    if source.download().is_none() {
        refuse_login(&table);
        if let Some(ca) = AddonKeys::ca().node(&table) {
            ca.refuse("this source takes no authority", "remove it; a registry's goes under [images.registries]");
        }
        if let Some(sha256) = AddonKeys::sha256().node(&table) {
            sha256.refuse("only a download over HTTP takes a digest", "remove it");
        }
    }
    Some(Addon { name, source, namespace, timeout, reconcile, network, ca, login })
}

fn read_source(name: &str, node: &Node, table: &Table) -> Option<AddonSource> {
    let given =
        Vec::from_iter(["path", "url", "kustomize", "chart"].into_iter().filter(|key| table.get(key).is_some()));
    let sha256 = || AddonKeys::sha256().read(table);
    if given.len() == 1 && given != ["chart"] {
        for stray in ChartKeys::names().into_iter().filter_map(|key| table.get(key)) {
            stray.refuse("only a `chart` takes this", "remove it");
        }
    }
    Some(match given[..] {
        ["path"] => AddonSource::Path(SourceKeys::path().read(table)?),
        ["url"] => AddonSource::Url { url: SourceKeys::url().read(table)?, sha256: sha256() },
        ["kustomize"] => AddonSource::Kustomize(SourceKeys::kustomize().read(table)?),
        ["chart"] => AddonSource::Chart(chart::read(name, node, table, sha256())?),
        _ => {
            node.refuse("needs exactly one source", "give it a `path`, a `url`, a `kustomize` or a `chart`");
            return None;
        }
    })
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
