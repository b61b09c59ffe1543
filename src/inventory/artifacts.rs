//! `[artifacts]` and the top level's `mirror`: where kpush gets the programs that it installs.
//!
//! Each artifact has exactly one source. Any name is accepted here, since the playbooks decide which artifacts exist.

use std::collections::BTreeMap;
use std::path::PathBuf;

use semver::Version;
use serde::Serialize;
use serde_json::Value;

use super::keys::{Keys, Section, keys, section};
use super::parsers::{self, Checked, not_a};
use super::reader::{Node, Table};
use super::report::Problem;
use super::root::RootKeys;
use super::rules::{Rule, boolean, include, text};
use super::{Login, Source, schema, url};
use crate::names::{Arch, Digest};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Artifact {
    pub version: Option<Version>,
    pub source: Source,
    /// The digest of the file that the source names. A single digest in the inventory applies to every architecture.
    pub sha256: BTreeMap<Arch, Digest>,
    /// Whether hosts may copy the artifact to each other. When unset, built-in artifacts that need no login may be
    /// copied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub public: Option<bool>,
    /// A file of PEM certificates to trust. Like the login, it applies only to a `url` or a `mirror`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca: Option<PathBuf>,
    #[serde(flatten)]
    pub login: Option<Login>,
}

keys! {
    pub(super) struct ArtifactKeys {
        version: Version = text("An exact release", parsers::version),
        sha256: BTreeMap<Arch, Digest> =
            Rule::new(schema::typed(["string", "object"], "One digest, or one for each of amd64 and arm64"), digests),
        public: bool = boolean("Whether hosts may pass it on to each other, unencrypted"),
        ca: PathBuf = text("A file of PEM certificates, for the url or the mirror", parsers::path),
        source: () = include(SourceKeys::declarations()),
        login: Login = Login::rule(),
    }
}

keys! {
    pub(super) struct SourceKeys {
        path: Source = text("A file, a folder or an archive", |text| parsers::path(text).map(Source::Path)),
        url: Source = text("A file or an archive", |text| download_url(text).map(Source::Url)),
        image: Source = text("An image's reference or archive", |text| image(text).map(Source::Image)),
        mirror: Source = text("Upstream's layout under another origin", |text| mirror_url(text).map(Source::Mirror)),
    }
}

section! {
    /// A server that replaces upstream for every download. It serves upstream's files, so the same digests apply.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Mirror {
        url: String = text("Its URL", mirror_url).required("\"https://mirror.example\""),
        ca: Option<PathBuf> = text("A file of PEM certificates", parsers::path).optional(),
        #[serde(flatten)]
        login: Option<Login> = Login::rule().optional(),
    }
}

impl Mirror {
    /// A mirror is written as a table, or as its URL alone.
    pub(super) fn rule() -> Rule<Self> {
        let alternatives = [schema::text("Its URL"), schema::table::<Self>("A mirror")];
        Rule::new(schema::either("Where every download from upstream goes instead", alternatives), |node| {
            if node.value().is_table() {
                return Self::read(&Self::open(node));
            }
            Some(Self { url: node.parse(mirror_url)?, ca: None, login: None })
        })
    }
}

pub(super) fn artifacts_schema() -> Value {
    let host = schema::choice("Keep what the hosts have", &["host"]);
    let artifact = schema::either("An artifact", [host, schema::table::<ArtifactKeys>("At most one source")]);
    schema::named("Where each artifact comes from, if not from upstream", artifact)
}

pub(super) fn read(root: &Table, kubernetes: Option<&Version>) -> BTreeMap<String, Artifact> {
    let mut artifacts = BTreeMap::new();
    for (name, node) in root.named(RootKeys::artifacts().name, parsers::name) {
        let artifact = if node.value().is_table() {
            from_table(&node, kubernetes.filter(|_| name == "kubernetes"))
        } else {
            node.parse(from_text).unwrap_or_default()
        };
        artifacts.insert(name, artifact);
    }
    artifacts
}

fn from_text(text: &str) -> Checked<Artifact> {
    if text.eq_ignore_ascii_case("host") {
        return Ok(Artifact { source: Source::Host, ..Artifact::default() });
    }
    let key = if parsers::version(text).is_ok() {
        "version"
    } else if text.contains("://") {
        "url"
    } else {
        "path"
    };
    let help = format!("write \"host\", or {{ {key} = \"...\" }}");
    Err(Problem::new("expected \"host\" or a table", help))
}

/// Opens an artifact's table, without what included files say of a build or a server that a later file replaces.
fn open<'a>(node: &Node<'a>) -> Table<'a> {
    let mut table = ArtifactKeys::open(node).choosing(&[&["path"], &["url"], &["image"], &["mirror"]]);
    let (mut version, mut source) = (None, None);
    for layer in node.layers() {
        let text = |key: &str| Some(layer.value().get(key)?.get_ref().as_str()?.trim());
        if let Some(new) = text("version").map(|text| parsers::version(text).ok())
            && version.replace(new.clone()) != Some(new)
        {
            table.forget_below(layer.rank(), &["sha256"]);
        }
        if let Some(new) = SourceKeys::names().into_iter().find_map(text)
            && let Some(old) = source.replace(new).filter(|old| *old != new)
        {
            table.forget_below(layer.rank(), &["sha256"]);
            if url::server(old) != url::server(new) {
                table.forget_below(layer.rank(), &["user", "password", "ca"]);
            }
        }
    }
    table
}

fn from_table(node: &Node, required: Option<&Version>) -> Artifact {
    let table = open(node);
    let version = ArtifactKeys::version().read(&table);
    if let (Some(node), Some(version), Some(required)) = (ArtifactKeys::version().node(&table), &version, required)
        && version != required
    {
        let cause = format!("{version} differs from cluster.kubernetes, which is {required}");
        node.refuse(cause, "remove this version; cluster.kubernetes is enough");
    }
    let given: Vec<_> = SourceKeys::names().into_iter().filter(|key| table.get(key).is_some()).collect();
    if given.len() > 1 {
        node.refuse(format!("has more than one source: {}", given.join(", ")), "keep one of them");
    }
    let sources = [SourceKeys::path(), SourceKeys::url(), SourceKeys::image(), SourceKeys::mirror()];
    let source = sources.map(|key| key.read(&table)).into_iter().flatten().next();
    let is_download = SourceKeys::url().node(&table).or(SourceKeys::mirror().node(&table)).is_some();
    if !is_download {
        if let Some(ca) = ArtifactKeys::ca().node(&table) {
            ca.refuse("this source takes no authority", "remove it; a registry's goes under [images.registries]");
        }
        refuse_login(&table);
    }
    Artifact {
        version,
        source: source.unwrap_or_default(),
        sha256: ArtifactKeys::sha256().read(&table).unwrap_or_default(),
        public: ArtifactKeys::public().read(&table),
        ca: ArtifactKeys::ca().read(&table),
        login: ArtifactKeys::login().read(&table),
    }
}

const LOGIN_IN_URL: &str =
    "take the login out of the URL, and write user = \"NAME\" and password = { env = \"NAME\" } beside it";

pub(super) fn download_url(text: &str) -> Checked<String> {
    parsers::without_login(parsers::url(text)?, LOGIN_IN_URL)
}

fn mirror_url(text: &str) -> Checked<String> {
    parsers::without_login(parsers::origin(text)?, LOGIN_IN_URL)
}

/// Refuses the login in a table whose source is not downloaded, since nothing would use it.
pub(super) fn refuse_login(table: &Table) {
    if let Some(user) = Login::user().node(table).filter(|_| Login::read(table).is_some()) {
        user.refuse("this source takes no login", "remove it; a registry's login goes under [images.registries]");
    }
}

/// Accepts more than an image reference, since the source may be the path of an image archive.
fn image(text: &str) -> Checked<String> {
    if text.is_empty() {
        return Err(Problem::new("the image is empty", "name a reference or an image archive"));
    }
    parsers::image_without_login(text).map(|()| text.to_owned())
}

pub(super) fn digest(text: &str) -> Checked<Digest> {
    let help = "paste the 64 hexadecimal digits that `sha256sum` prints";
    text.parse().map_err(|_| not_a(text, "a SHA-256 digest", help))
}

fn digests(node: &Node) -> Option<BTreeMap<Arch, Digest>> {
    if !node.value().is_table() {
        let both = |digest: Digest| [(Arch::Amd64, digest.clone()), (Arch::Arm64, digest)].into();
        return node.parse(digest).map(both);
    }
    let arch = |text: &str| match text.parse::<Arch>() {
        Ok(arch) => Ok(arch.to_string()),
        Err(_) => Err(not_a(text, "an architecture", "choose from amd64, arm64")),
    };
    let entries = node.named(arch).into_iter();
    Some(entries.filter_map(|(arch, node)| Some((arch.parse().ok()?, node.parse(digest)?))).collect())
}
