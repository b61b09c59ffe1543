//! Reads `[artifacts]`. Each artifact has exactly one source; whether kpush knows its name is
//! for the playbooks to say.

use std::collections::BTreeMap;

use semver::Version;

use super::forms::{self, Checked, not_a};
use super::model::{Artifact, Mirror, Source};
use super::reader::{Node, Table};
use super::registries::{self, Login};
use super::report::Problem;
use crate::names::{Arch, Digest};

pub(super) const SOURCE_KEYS: [&str; 4] = ["path", "url", "image", "mirror"];
pub(super) const LOGIN_KEYS: [&str; 2] = ["user", "password"];

pub(super) fn read(root: &Table, kubernetes: Option<&Version>) -> BTreeMap<String, Artifact> {
    let mut artifacts = BTreeMap::new();
    for (name, node) in root.named("artifacts", forms::name) {
        let artifact = if node.value().is_table() {
            from_table(&node, kubernetes.filter(|_| name == "kubernetes"))
        } else {
            node.parse(from_text).unwrap_or_default()
        };
        artifacts.insert(name, artifact);
    }
    artifacts
}

/// The top level's `mirror`.
pub(super) fn mirror(root: &Table) -> Option<Mirror> {
    let (node, origin) = (root.get("mirror")?, |text: &str| download(forms::origin(text)?));
    if !node.value().is_table() {
        return Some(Mirror { url: node.parse(origin)?, ca: None, login: None });
    }
    let table = node.table(&[&["url", "ca"][..], &LOGIN_KEYS].concat());
    let (ca, login) = (table.parse("ca", forms::path), registries::login(&table));
    Some(Mirror { url: table.require("url", "\"https://mirror.example\"")?.parse(origin)?, ca, login })
}

fn from_text(text: &str) -> Checked<Artifact> {
    if text.eq_ignore_ascii_case("host") {
        return Ok(Artifact { source: Source::Host, ..Artifact::default() });
    }
    let key = if forms::version(text).is_ok() {
        "version"
    } else if text.contains("://") {
        "url"
    } else {
        "path"
    };
    let help = format!("write \"host\", or {{ {key} = \"...\" }}");
    Err(Problem::new("expected \"host\" or a table", help))
}

fn from_table(node: &Node, required: Option<&Version>) -> Artifact {
    let table = node.table(&[&["version", "sha256", "public", "ca"][..], &SOURCE_KEYS, &LOGIN_KEYS].concat());
    let version = table.parse("version", |text| match (forms::version(text)?, required) {
        (version, Some(required)) if version != *required => Err(Problem::new(
            format!("{version} differs from cluster.kubernetes, which is {required}"),
            "remove this version; cluster.kubernetes is enough",
        )),
        (version, _) => Ok(version),
    });
    let given: Vec<_> = SOURCE_KEYS.into_iter().filter(|key| table.get(key).is_some()).collect();
    if given.len() > 1 {
        node.refuse(format!("has more than one source: {}", given.join(", ")), "keep one of them");
    }
    let source = (table.parse("path", forms::path).map(Source::Path))
        .or(table.parse("url", |text| download(forms::url(text)?)).map(Source::Url))
        .or(table.parse("image", image).map(Source::Image))
        .or(table.parse("mirror", |text| download(forms::origin(text)?)).map(Source::Mirror));
    if let Some(ca) = table.get("ca").filter(|_| table.get("url").or(table.get("mirror")).is_none()) {
        ca.refuse("this source takes no authority", "remove it; a registry's goes under [images.registries]");
    }
    Artifact {
        version,
        ca: table.parse("ca", forms::path),
        source: source.unwrap_or_default(),
        sha256: table.get("sha256").map(digests).unwrap_or_default(),
        public: table.parse("public", forms::boolean),
        login: login(&table),
    }
}

pub(super) fn download(url: String) -> Checked<String> {
    let help = "take the login out of the URL, and write user = \"NAME\" and password = { env = \"NAME\" } beside it";
    forms::without_login(url, help)
}

/// The login for the `url` or `mirror` in `table`.
pub(super) fn login(table: &Table) -> Option<Login> {
    let login = registries::login(table)?;
    if table.get("url").or(table.get("mirror")).is_none() {
        let help = "remove it; a registry's login goes under [images.registries]";
        table.get("user")?.refuse("this source takes no login", help);
    }
    Some(login)
}

/// Looser than an image reference, since it may be the path of an archive.
fn image(text: &str) -> Checked<String> {
    if text.is_empty() {
        return Err(Problem::new("the image is empty", "name a reference or an image archive"));
    }
    forms::image_without_login(text).map(|()| text.to_owned())
}

pub(super) fn digest(text: &str) -> Checked<Digest> {
    let help = "paste the 64 hexadecimal digits that `sha256sum` prints";
    text.parse().map_err(|_| not_a(text, "a SHA-256 digest", help))
}

fn digests(node: &Node) -> BTreeMap<Arch, Digest> {
    if !node.value().is_table() {
        let both = |digest: Digest| [(Arch::Amd64, digest.clone()), (Arch::Arm64, digest)].into();
        return node.parse(digest).map(both).unwrap_or_default();
    }
    let arch = |text: &str| match text.parse::<Arch>() {
        Ok(arch) => Ok(arch.to_string()),
        Err(_) => Err(not_a(text, "an architecture", "choose from amd64, arm64")),
    };
    let entries = node.named(arch).into_iter();
    entries.filter_map(|(arch, node)| Some((arch.parse().ok()?, node.parse(digest)?))).collect()
}
