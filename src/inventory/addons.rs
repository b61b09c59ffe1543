//! Reads `[addons]`: a switch for each built-in one, and a source for each of the user's.

use super::artifacts::{digest, download, login};
use super::forms;
use super::hosts::Listed;
use super::model::{Addon, AddonSource, Addons, Runtime};
use super::reader::{Node, Table, slip};

pub(super) fn read(root: &Table, hosts: &mut [Listed]) -> Addons {
    let mut addons = Addons { coredns: true, virtlet: false, own: Vec::new() };
    for (name, node) in root.named("addons", forms::name) {
        match name.as_str() {
            "coredns" => addons.coredns = node.parse(forms::boolean).unwrap_or(true),
            "virtlet" => {
                addons.virtlet = node.parse(forms::boolean).unwrap_or(false);
                if addons.virtlet {
                    place_virtlet(&node, hosts);
                }
            }
            _ if node.value().is_table() => addons.own.extend(own(name, &node)),
            _ => node.refuse(
                "not a built-in add-on",
                match slip(&name, &["coredns", "virtlet"]) {
                    Some(meant) => format!("did you mean `{meant}`?"),
                    None => "say where its manifests are: { path = \"...\" } or { url = \"...\" }".to_owned(),
                },
            ),
        }
    }
    addons
}

fn own(name: String, node: &Node) -> Option<Addon> {
    let table = node.table(&["path", "url", "sha256", "timeout", "user", "password"]);
    let login = login(&table);
    let timeout = table.parse("timeout", forms::timeout);
    let source = match (table.get("path"), table.get("url"), table.get("sha256")) {
        (Some(path), None, None) => AddonSource::Path(path.parse(forms::path)?),
        (None, Some(url), _) => AddonSource::Url {
            sha256: table.parse("sha256", digest),
            url: url.parse(|text| download(forms::url(text)?))?,
        },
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

fn place_virtlet(node: &Node, hosts: &mut [Listed]) {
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
