//! Translates a kubeadm cluster into an inventory under which an adoption changes nothing that workloads or clients rely
//! on. Each setting is either carried over or named in the report.

mod cluster;
mod containerd;
mod control_plane;
mod dns;
mod files;
mod kubelet;
mod nodes;
mod proxy;
mod report;
mod values;
mod writing;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

pub use nodes::addresses;
pub use report::{Finding, Report};
use serde_json::{Value, json};
pub use writing::toml;

use super::Host;
use crate::error::Result;
use crate::probe::objects::{ObjectName, Objects};

/// The files that are read on every host, beside `kubeadm::PATHS`.
pub const PATHS: [&str; 3] = [containerd::PATH, cluster::CERTIFICATE_PATH, cluster::HOSTS_PATH];

/// One Node, with its host.
pub struct Member<'a> {
    pub name: &'a str,
    /// Where SSH goes, as the inventory has it.
    pub address: &'a str,
    pub node: &'a Value,
    pub host: Host<'a>,
}

/// All that has been read of a cluster.
pub struct Found<'a> {
    /// The master that the operator named comes first. Where hosts must agree and do not, its settings count.
    pub members: &'a [Member<'a>],
    /// Those of `objects()` that the cluster has.
    pub objects: &'a Objects,
}

/// An inventory in the making.
#[derive(Default)]
pub struct Draft {
    pub inventory: Value,
    /// The files that it names, by their paths within `folder`.
    pub files: BTreeMap<String, CopiedFile>,
    pub report: Report,
    /// The paths on masters that the translation looked for. It is complete once the probe has read them all.
    pub consulted: BTreeSet<String>,
    folder: String,
}

pub struct CopiedFile {
    pub text: String,
    pub secret: bool,
}

/// The objects that the translation reads, beside the Nodes.
pub fn objects() -> BTreeSet<ObjectName> {
    let all = [
        ("ConfigMap", "kubeadm-config"),
        ("ConfigMap", "kube-proxy"),
        ("DaemonSet.apps", "kube-proxy"),
        ("ConfigMap", "coredns"),
        ("Deployment.apps", "coredns"),
        ("Service", "kube-dns"),
    ];
    all.into_iter().map(|(kind, name)| in_kube_system(kind, name)).collect()
}

fn in_kube_system(kind: &str, name: &str) -> ObjectName {
    ObjectName { kind: kind.to_owned(), namespace: Some("kube-system".to_owned()), name: name.to_owned() }
}

/// Translates a cluster that has passed `refusals::of_cluster`. `folder` is where the inventory's files will be.
pub fn translate(found: &Found<'_>, ssh: &Value, folder: &str) -> Result<Draft> {
    let mut draft = Draft { inventory: json!({}), folder: folder.to_owned(), ..Draft::default() };
    let basics = cluster::read(found, &mut draft)?;
    control_plane::read(found, &basics, &mut draft);
    proxy::read(found, &basics, &mut draft)?;
    dns::read(found, &basics, &mut draft);
    let pause = containerd::pause_image(found, &mut draft);
    let mut components = Vec::new();
    for member in found.members {
        let kubelet = kubelet::read(member, &basics, &mut draft.report);
        let containerd = containerd::read(member, pause.as_deref(), &mut draft)?;
        components.push(values::without_empty(json!({ "kubelet": kubelet, "containerd": containerd })));
    }
    nodes::read(found, &basics, components, &mut draft);
    draft.inventory["ssh"] = ssh.clone();
    report::add_the_usual(&mut draft.report);
    Ok(draft)
}

impl<'a> Found<'a> {
    fn first(&self) -> &'a Member<'a> {
        &self.members[0]
    }

    fn masters(&self) -> impl Iterator<Item = &'a Member<'a>> + Clone + use<'a> {
        self.members.iter().filter(|member| member.is_master())
    }

    /// An object in kube-system, or null.
    fn object(&self, kind: &str, name: &str) -> &'a Value {
        self.objects.get(&in_kube_system(kind, name)).map_or(&Value::Null, |object| &object.body)
    }
}

impl Member<'_> {
    pub fn is_master(&self) -> bool {
        !self.host.pods.is_empty()
    }

    /// The address at which a master's peers know it.
    pub fn advertised(&self) -> Option<IpAddr> {
        let flagged = self.flag(super::API_SERVER, "advertise-address").and_then(|address| address.parse().ok());
        flagged.or(addresses(self.node, "InternalIP").first().copied()).filter(|_| self.is_master())
    }

    fn flag(&self, component: &str, name: &str) -> Option<&str> {
        self.host.pods.get(component)?.flag(name)
    }
}

impl Draft {
    /// Adds a file, and returns its path as the inventory has it.
    fn add_file(&mut self, name: String, file: CopiedFile) -> String {
        let path = format!("{}/{name}", self.folder);
        self.files.insert(name, file);
        path
    }
}
