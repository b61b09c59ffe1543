//! Refuses an inventory that does not describe the cluster which it is to adopt. An adoption changes who runs the
//! cluster, and nothing that pods or clients rely on; all else can be changed once it has ended.

use std::collections::{BTreeMap, BTreeSet};

use semver::Version;
use serde_json::{Value, json};

use super::host::{Pod, release};
use super::takeover::KUBELET;
use super::{API_SERVER, CONTROLLER_MANAGER, ETCD, Host};
use crate::components::files;
use crate::error::{Error, Result};
use crate::inventory::{ControlPlane, Engine, Inventory, Profile, Role, Runtime};
use crate::pki::leaf::names_in;
use crate::playbook::pods::LIVE_FOLDER;
use crate::playbook::supplied;
use crate::probe::cluster::Node;
use crate::render::Desired;
use crate::state::{Member, encryption};

const API_CERTIFICATE: &str = "/etc/kubernetes/pki/apiserver.crt";
const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
const WRITTEN: &str = "`kpush adopt` writes an inventory that agrees with the cluster";

/// The flags that tokens, addresses and routes depend on, by component.
const KEPT_FLAGS: [(&str, &str); 5] = [
    (API_SERVER, "service-account-issuer"),
    (API_SERVER, "api-audiences"),
    (API_SERVER, "service-cluster-ip-range"),
    (CONTROLLER_MANAGER, "allocate-node-cidrs"),
    (CONTROLLER_MANAGER, "cluster-cidr"),
];

/// The API server's flags that say which kubeconfigs and tokens count, each with the file that kpush keeps for it.
const TRUST_FLAGS: [(&str, &str); 3] = [
    ("client-ca-file", "/etc/kubernetes/pki/ca.crt"),
    ("service-account-key-file", "/etc/kubernetes/pki/sa.pub"),
    ("service-account-signing-key-file", "/etc/kubernetes/pki/sa.key"),
];

/// A file by which an API server accepts clients, and which is not at the path of the one that kpush keeps.
pub struct Trusted {
    pub path: String,
    flag: &'static str,
    kept: &'static str,
}

impl Trusted {
    /// Those of the host whose flags the inventory does not set.
    pub fn all(member: &Member<'_>, host: &Host<'_>) -> Vec<Self> {
        let Some(pod) = host.pods.get(API_SERVER) else { return Vec::new() };
        let own = member.host.components.get(API_SERVER).map(|it| files::flags(API_SERVER, it)).unwrap_or_default();
        let named = TRUST_FLAGS.into_iter().filter(|(flag, _)| !own.contains_key(*flag)).flat_map(|(flag, kept)| {
            let paths = pod.flags.get(flag).into_iter().flatten();
            paths.map(move |path| Self { path: pod.on_host(path).unwrap_or_else(|| path.clone()), flag, kept })
        });
        named.filter(|trusted| trusted.path != trusted.kept).collect()
    }

    /// Fails unless the file, whose content is `found`, is a copy of the one that kpush keeps.
    pub fn check(&self, host: &Host<'_>, found: Option<&[u8]>) -> Result<()> {
        let Self { path, flag, kept } = self;
        if found == host.state.content(kept) {
            return Ok(());
        }
        Err(Error::failed(format!("its API server's --{flag} is {path}, which differs from {kept}")).help(format!(
            "kubeconfigs or tokens could stop working: give `{flag}` a file with all that must count, under \
             [components.kube-apiserver]"
        )))
    }
}

/// Refuses the settings that would replace what stays its owner's, or that a running cluster cannot take at once.
pub fn of_settings(inventory: &Inventory) -> Result<()> {
    let is_left = |artifact| !supplied(inventory, artifact);
    let needs = [
        (
            inventory.cluster.control_plane == ControlPlane::StaticPods,
            "`control_plane = \"static-pods\"` under [cluster]",
        ),
        (inventory.network.engine == Engine::None, "`engine = \"none\"` under [network]"),
        (is_left("containerd") && is_left("runc"), "`containerd = \"host\"` and `runc = \"host\"` under [artifacts]"),
        (inventory.hosts.iter().all(|host| host.runtime == Runtime::Containerd), "the runtime containerd"),
        (inventory.cluster.profile != Profile::Hardened, "the default `profile`"),
        (inventory.machines.is_empty(), "listed hosts, and no `machines`"),
    ];
    let lacking = needs.into_iter().filter(|(is_met, _)| !is_met);
    Error::all(lacking.map(|(_, what)| Error::input(format!("an adoption needs {what}")).help(WRITTEN)))
}

/// Refuses a list of hosts that is not the cluster's Nodes, by their names, addresses and releases.
pub fn of_nodes(inventory: &Inventory, members: &[Member<'_>], nodes: &BTreeMap<String, Node>) -> Result<()> {
    let listed = BTreeSet::from_iter(members.iter().map(|member| member.name.as_str()));
    let mut errors = Vec::from_iter(nodes.keys().filter(|name| !listed.contains(name.as_str())).map(|name| {
        Error::failed(format!("the Node {name} is not in the inventory"))
            .help(format!("list it under that name; if it is gone for good, run `kubectl delete node {name}`"))
    }));
    let fault =
        |member: &Member<'_>| match nodes.get(member.name.as_str()) {
            None => Some(Error::failed("the cluster has no Node of this name").help(
                "give it its Node's `name`; a new host is added with `kpush add-node`, once the adoption has ended",
            )),
            Some(node) if node.addresses.first().is_some_and(|own| *own != member.node_ip()) => Some(
                Error::failed(format!("its Node is at {}, and would move to {}", node.addresses[0], member.node_ip()))
                    .help("give it that `node_ip`"),
            ),
            Some(node) => other_release("its kubelet", release(&node.version), inventory.kubernetes_of(member.host)),
        };
    errors.extend(Error::on_hosts(members.iter().filter_map(|member| Some((&member.name, fault(member)?)))).err());
    Error::all(errors)
}

/// Refuses a master that is listed as a worker, and the reverse.
pub fn of_role(role: Role, host: &Host<'_>) -> Result<()> {
    match (role, host.pods.is_empty()) {
        (Role::Master, true) => Err(Error::failed("it is listed as a master, and runs no control plane").help(WRITTEN)),
        (Role::Worker, false) => Err(Error::failed("it is a master, and is listed as a worker").help(WRITTEN)),
        _ => Ok(()),
    }
}

/// An error for each thing that these files would change on an untouched host, and that pods or clients rely on.
pub fn of_files(member: &Member<'_>, host: &Host<'_>, desired: &[Desired]) -> Vec<Error> {
    let text = |ending: &str| {
        let mut files = desired.iter().flat_map(|desired| &desired.files);
        files.find(|file| file.path.ends_with(ending)).map(|file| &*file.content.text)
    };
    let pod = |component: &str| host.pods.get(component).zip(Pod::parse(text(&format!("/pods/{component}.yaml"))?));
    let mut errors = Vec::new();
    for component in [ETCD, API_SERVER] {
        let versions = pod(component).and_then(|(old, new)| Some((old.version(), new.version()?)));
        errors.extend(versions.and_then(|(old, new)| other_release(component, old, &new)));
    }
    for (component, flag) in KEPT_FLAGS {
        let Some((old, new)) = pod(component) else { continue };
        let [old, new] = [old, &new].map(|pod| json!(pod.flags.get(flag).filter(|it| **it != ["false"])));
        errors.extend(changed(&format!("{component}'s --{flag}"), &old, &new));
    }
    if let Some(((_, new), keys)) = pod(API_SERVER).zip(text(encryption::PATH)) {
        let words = keys.split(|next: char| next.is_whitespace() || "\"',}".contains(next));
        // A name that starts with @ is no file.
        let sockets = words.filter_map(|word| word.strip_prefix("unix://")).filter(|path| !path.starts_with("/@"));
        errors.extend(sockets.filter(|path| new.on_host(path).is_none()).map(|path| {
            Error::failed(format!("its API server would not see {path}, the socket of its KMS plugin"))
                .help("add that folder to `paths` in templates/kube-apiserver.pod.j2; see docs/static-pods.md")
        }));
    }
    if let Some(config) = text("/kubelet.yaml").and_then(|text| serde_saphyr::from_str::<Value>(text).ok()) {
        errors.extend(of_kubelet(member, host, &config));
    }
    if let Some(config) = text(CONTAINERD_CONFIG) {
        errors.extend(of_containerd(host.state.text(CONTAINERD_CONFIG).unwrap_or_default(), config));
    }
    let names = |pem: Option<&str>| names_in(pem?.as_bytes());
    if let Some((old, new)) = names(host.state.text(API_CERTIFICATE)).zip(names(text(API_CERTIFICATE))) {
        let lost = Vec::from_iter(old.iter().map(|name| name.to_lowercase()).filter(|name| !new.contains(name)));
        errors.extend((!lost.is_empty()).then(|| {
            Error::failed(format!("its API server would no longer answer as {}", lost.join(", ")))
                .help("add that to `cert_sans` under [cluster]")
        }));
    }
    errors
}

/// The kubelet's settings by which it finds its running pods and lets them stay.
fn of_kubelet(member: &Member<'_>, host: &Host<'_>, config: &Value) -> Vec<Error> {
    let settings = [
        ("cgroup-driver", "cgroupDriver", "cgroupfs"),
        ("cgroup-root", "cgroupRoot", ""),
        ("cluster-dns", "clusterDNS", ""),
        ("cluster-domain", "clusterDomain", ""),
        ("cpu-manager-policy", "cpuManagerPolicy", "none"),
        ("max-pods", "maxPods", "110"),
        ("memory-manager-policy", "memoryManagerPolicy", "None"),
        ("pod-manifest-path", "staticPodPath", LIVE_FOLDER),
        ("root-dir", "", "/var/lib/kubelet"),
    ];
    let own_flags = member.host.components.get(KUBELET).map(|kubelet| &kubelet.flags);
    let compare = |(flag, key, default): (&str, &str, &str)| {
        let value = |flagged: Option<&String>, config: &Value| {
            json!(flagged.cloned().or(as_flag(&config[key])).as_deref().unwrap_or(default).trim_end_matches('/'))
        };
        let old = value(host.kubelet_flags.get(flag).and_then(|values| values.last()), &host.kubelet_config);
        let name = if key.is_empty() { format!("--{flag}") } else { key.to_owned() };
        changed(&format!("the kubelet's {name}"), &old, &value(own_flags.and_then(|flags| flags.get(flag)), config))
    };
    settings.into_iter().filter_map(compare).collect()
}

/// containerd's settings by which it finds its containers, their files and their network.
fn of_containerd(old: &str, new: &str) -> Vec<Error> {
    let [old, new] = [old, new].map(|text| toml::from_str::<Value>(text).unwrap_or_default());
    let settings = [
        ("root", None, "/var/lib/containerd"),
        ("state", None, "/run/containerd"),
        ("snapshotter", Some("containerd"), "overlayfs"),
        ("conf_dir", Some("cni"), "/etc/cni/net.d"),
    ];
    let compare = |(key, table, default): (&str, Option<&str>, &str)| {
        // The CRI's plugins have other names in each version of the file, and the newer ones leave out a table.
        let [old, new] = [&old, &new].map(|file| {
            let plugins = file["plugins"].as_object().into_iter().flatten().filter(|(name, _)| name.contains("cri"));
            let nested = plugins.flat_map(|(_, plugin)| [&plugin[key], &plugin[table.unwrap_or_default()][key]]);
            let found = if table.is_some() { nested.filter_map(as_flag).next() } else { as_flag(&file[key]) };
            json!(found.as_deref().unwrap_or(default).trim_end_matches('/'))
        });
        changed(&format!("containerd's {key}"), &old, &new)
    };
    settings.into_iter().filter_map(compare).collect()
}

/// A setting as its flag would spell it, or None if it is unset. The kubelet takes an empty value or a zero for that.
fn as_flag(value: &Value) -> Option<String> {
    let text = match value {
        Value::Null => return None,
        Value::String(text) => text.clone(),
        Value::Array(all) => Vec::from_iter(all.iter().filter_map(as_flag)).join(","),
        other => other.to_string(),
    };
    Some(text).filter(|text| !text.is_empty() && text != "0")
}

fn changed(what: &str, old: &Value, new: &Value) -> Option<Error> {
    let [old, new] = [old, new].map(|value| as_flag(value).unwrap_or_else(|| "unset".to_owned()));
    (old != new).then(|| Error::failed(format!("{what} is {old}, and would become {new}")).help(WRITTEN))
}

/// Refuses another minor, and an earlier patch.
fn other_release(what: &str, old: Option<Version>, new: &Version) -> Option<Error> {
    let old = old.filter(|old| (old.major, old.minor) != (new.major, new.minor) || old.patch > new.patch)?;
    let error = Error::failed(format!("{what} is at {old}, and the inventory has {new}"));
    Some(error.help("adopt the cluster at its own release, and use `kpush upgrade` afterwards"))
}
