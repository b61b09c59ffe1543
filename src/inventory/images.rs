//! `[images]`: which container images the cluster runs, and how hosts reach their registries.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use super::keys::section;
use super::parsers::{self, Checked, not_a, without_login};
use super::report::Problem;
use super::rules::{Rule, boolean, list, named, table, text};
use super::{Login, address};
use crate::names::is_word;

section! {
    #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
    pub struct Images {
        pause: Option<String> = reference(),
        coredns: Option<String> = reference(),
        flannel: Option<String> = reference(),
        /// The calico/node image, which legacy clusters run as a systemd unit.
        calico: Option<String> = reference(),
        virtlet: Option<String> = reference(),
        /// The kube-router image, whose controller enforces NetworkPolicy.
        policy: Option<String> = reference(),
        /// The image of the pods that `kpush check` starts.
        check: Option<String> = reference(),
        #[serde(skip_serializing_if = "Option::is_none")]
        control_plane: Option<String> = text("Where static pods' images are, such as \"registry.k8s.io\"", repository).optional(),
        /// The whole image of etcd's static pod.
        #[serde(skip_serializing_if = "Option::is_none")]
        etcd: Option<String> = reference(),
        /// A relative path starts from the inventory's folder.
        preload: Vec<PathBuf> = list("Image archives for every node's runtime", parsers::path),
        /// Applies to the `preload` archives and to the images of a bundle.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        public: bool = boolean("Whether hosts may pass those archives on to each other, unencrypted").or(false),
        mirrors: BTreeMap<String, String> = named("By registry", address::registry, text("The mirror's URL", mirror)),
        registries: BTreeMap<String, Registry> =
            named("By registry", address::registry, table("Its authority and login")),
        proxy: Option<Proxy> = table("For the runtimes' pulls").optional(),
    }
}

section! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Registry {
        ca: Option<PathBuf> = text("A file of PEM certificates", parsers::path).optional(),
        #[serde(flatten)]
        login: Option<Login> = Login::rule().optional(),
    }
}

section! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Proxy {
        url: String = text("SCHEME://HOST[:PORT]", proxy_url).required("\"http://proxy.example:3128\""),
        /// The cluster's own names and ranges bypass the proxy without being listed here.
        no_proxy: Vec<String> = list("Names and ranges to reach directly", no_proxy_item),
        #[serde(flatten)]
        login: Option<Login> = Login::rule().optional(),
    }
}

fn reference() -> Rule<Option<String>> {
    text("An image reference", parsers::image).optional()
}

/// A registry, with any path under it, to which an image's name and tag can be added.
fn repository(text: &str) -> Checked<String> {
    let (registry, path) = text.split_once('/').unwrap_or((text, "library"));
    let is_part = |part: &str| is_word(part, "._-") && part == part.to_ascii_lowercase();
    if address::registry(registry).is_ok() && path.split('/').all(is_part) {
        return Ok(text.to_owned());
    }
    Err(not_a(text, "a registry or a folder in one", "leave out the image and its tag, as in \"registry.example/k8s\""))
}

fn mirror(text: &str) -> Checked<String> {
    without_login(parsers::origin(text)?, "give the mirror's host a `user` and a `password` under [images.registries]")
}

fn proxy_url(text: &str) -> Checked<String> {
    let url = without_login(parsers::origin(text)?, "give `user` and `password` beside `url`")?;
    let (scheme, host) = url.split_once("://").unwrap_or_default();
    let help = "write a scheme, a host and a port, such as \"http://proxy.example:3128\"";
    let host = address::registry(host).map_err(|_| Problem::new("not the URL of a proxy", help))?;
    Ok(format!("{scheme}://{host}"))
}

fn no_proxy_item(text: &str) -> Checked<String> {
    // Go, which the runtimes are written in, reads `*.example` as `.example`.
    if is_word(text.strip_prefix("*.").unwrap_or(text), "._-:/") && !text.contains("://") {
        return Ok(text.to_ascii_lowercase());
    }
    Err(not_a(text, "a name, a domain or a range", "list each by itself, as in [\".example\", \"192.0.2.0/24\"]"))
}
