//! Makes a host of kubeadm's look like one of kpush's whose files have drifted. The planner then changes it as it would
//! any other, and its usual undo leads back to kubeadm's files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;
use time::OffsetDateTime;

use super::{
    API_SERVER, COMPONENTS, CONTROLLER_MANAGER, ETCD, Host, KEY_PATHS, KUBELET_CONFIG_PATH, KUBELET_EXTRA_PATHS,
    KUBELET_FLAGS_PATH, SCHEDULER, manifest_path,
};
use crate::components::kubelet::KUBEADM_DROP_IN;
use crate::error::{Error, Result};
use crate::inventory::HostId;
use crate::pki::keys::{Keys, Pair};
use crate::playbook::Playbook;
use crate::playbook::pods::source_path;
use crate::probe::authority::Reader;
use crate::probe::objects::ObjectName;
use crate::probe::stamp::{Contents, Fingerprints, Stamp};
use crate::probe::{FileState, HostState};
use crate::state::encryption;

pub const KUBELET: &str = "kubelet";
pub const PROXY: &str = "kube-proxy";
const RUNTIME: &str = "containerd";

/// The playbooks that replace something of kubeadm's, in the order of a host's turn. The kubelet goes before the static
/// pods, since an undo keeps this order and needs a working kubelet to bring them back.
pub const REPLACING: [&str; 8] =
    ["authorities", RUNTIME, KUBELET, ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER, PROXY];

/// The label of the nodes on which kubeadm's kube-proxy is still to run.
pub const PROXY_LABEL: &str = "kpush/kubeadm-proxy";

pub const ARCHIVE_PATH: &str = "/var/lib/kpush/kubeadm.tar";
/// The masters' backup of etcd from before the first change.
pub const BACKUP: &str = "before-adoption";

/// What `up --adopt` has found to take over.
#[derive(Default)]
pub struct Takeover {
    /// The hosts on which all is still kubeadm's, each with the files that it needs before its turn.
    pub untouched: BTreeMap<HostId, Vec<Preparation>>,
    /// Whether no host has been changed yet, or every change has been undone.
    pub is_beginning: bool,
    pub proxy: Proxy,
    /// The pods of CoreDNS that serve, if kpush is to take that over.
    pub dns: Vec<Reader>,
}

/// A file that nothing reads yet, and that an undo or a backup will need.
pub struct Preparation {
    pub path: String,
    pub text: String,
    pub reason: &'static str,
}

/// The state of kubeadm's DaemonSet for kube-proxy.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Proxy {
    /// There is none, or the inventory leaves kube-proxy to the cluster's owner.
    #[default]
    NotTaken,
    OnEveryNode,
    /// It runs only on the nodes that have `PROXY_LABEL`.
    OnLabelled,
}

impl Proxy {
    pub fn name() -> ObjectName {
        let namespace = Some("kube-system".to_owned());
        ObjectName { kind: "DaemonSet.apps".to_owned(), namespace, name: PROXY.to_owned() }
    }

    pub fn of(daemon_set: &Value) -> Self {
        match daemon_set["spec"]["template"]["spec"]["nodeSelector"].get(PROXY_LABEL) {
            Some(_) => Self::OnLabelled,
            None => Self::OnEveryNode,
        }
    }
}

/// Whether the host has yet to pass its turn.
pub fn is_untaken(state: &HostState) -> bool {
    match state.stamps.get(KUBELET) {
        Some(stamp) => stamp.good().is_some_and(|good| good.files.contains(KUBELET_FLAGS_PATH)),
        None => state.files.contains_key(KUBELET_FLAGS_PATH),
    }
}

/// Whether the host's turn has not begun, or has been undone.
pub fn is_untouched(state: &HostState) -> bool {
    is_untaken(state) && state.stamps.get(KUBELET).is_none_or(|stamp| !stamp.pending)
}

/// What is saved of a host before it changes.
pub fn saved_paths() -> BTreeSet<String> {
    let units = ["/etc", "/usr/lib"]
        .into_iter()
        .flat_map(|root| ["kubelet.service", "kubelet.service.d"].map(|name| format!("{root}/systemd/system/{name}")));
    let paths = ["/etc/kubernetes", "/etc/containerd", "/var/lib/kubelet/pki", KUBELET_CONFIG_PATH, KUBELET_FLAGS_PATH];
    paths.into_iter().chain(KUBELET_EXTRA_PATHS).map(str::to_owned).chain(units).collect()
}

/// The cluster's keys, with the master's authorities and signing key in them.
pub fn keys(master: &HostState, now: OffsetDateTime) -> Result<Keys> {
    let [ca, ca_key, etcd, etcd_key, proxy, proxy_key, _, signing_key] =
        KEY_PATHS.map(|path| master.lossy_text(path).unwrap_or_default().into_owned());
    let mut keys = Keys::generate(now)?;
    keys.kubernetes = Pair { certificate: ca, key: ca_key };
    keys.etcd = Pair { certificate: etcd, key: etcd_key };
    keys.front_proxy = Pair { certificate: proxy, key: proxy_key };
    keys.service_accounts = signing_key;
    Ok(keys)
}

/// The path on a master of the file by which its API server encrypts, or None if it does not.
pub fn encryption_path(host: &Host<'_>) -> Result<Option<String>> {
    let pod = host.pods.get(API_SERVER);
    let Some((pod, path)) = pod.and_then(|pod| Some((pod, pod.flag("encryption-provider-config")?))) else {
        return Ok(None);
    };
    pod.on_host(path).map(Some).ok_or_else(|| Error::failed(format!("its API server's {path} is no file of the host")))
}

/// The files that an untouched host needs. `encryption` is what a master's `encryption.yaml` must begin as.
pub fn preparations(host: &Host<'_>, encryption: Option<String>) -> Vec<Preparation> {
    let mut all = Vec::new();
    let mut add = |path: String, text: String, reason| all.push(Preparation { path, text, reason });
    for component in host.pods.keys() {
        let manifest = host.state.lossy_text(&manifest_path(component)).unwrap_or_default().into_owned();
        add(source_path(component), manifest, "a copy of kubeadm's manifest, for an undo");
    }
    if let Some(text) = encryption {
        add(encryption::PATH.to_owned(), text, "the keys that Secrets are read with");
    }
    let (note, state) = ("/var/lib/kpush/units/kubelet.service", "kubelet.service disabled inactive\n");
    add(note.to_owned(), state.to_owned(), "the package's kubelet stays off if the host ever leaves");
    all
}

/// Changes `state` to how the host will be once it has the `prepared` files, and gives it the stamps that it would have
/// if kpush had installed what kubeadm did.
pub fn assume(state: &mut HostState, playbooks: &[Arc<Playbook>], prepared: &[Preparation]) {
    for Preparation { path, text, .. } in prepared {
        let content = Some(text.clone().into_bytes());
        state.files.insert(path.clone(), FileState { mode: 0o600, owner: "root:root".to_owned(), content });
    }
    for playbook in playbooks.iter().filter(|playbook| REPLACING.contains(&playbook.name.as_str())) {
        let stamp = Stamp::proven(contents(playbook, state));
        state.stamps.entry(playbook.name.clone()).or_insert(stamp);
    }
}

/// What kubeadm has in the place of the playbook. A file that counts as kpush's is not put back when the host leaves.
/// That is right for the cluster's keys, and wrong for what the host had before kubeadm, such as its runtime's files.
fn contents(playbook: &Playbook, state: &HostState) -> Contents {
    let name = playbook.name.as_str();
    let paths = playbook.files.iter().map(|file| &file.path);
    let found = paths.filter(|path| path.starts_with("/etc/kubernetes/") && state.files.contains_key(*path));
    let mut files = BTreeSet::from_iter(found.cloned());
    if name == KUBELET {
        files.extend([KUBELET_FLAGS_PATH, KUBELET_CONFIG_PATH, KUBEADM_DROP_IN].map(str::to_owned));
    }
    let is_running = [RUNTIME, KUBELET].contains(&name) || COMPONENTS.contains(&name);
    let units = playbook.units.iter().filter(|_| is_running).map(|unit| (unit.name.clone(), Fingerprints::default()));
    Contents { files, units: units.collect(), ..Contents::default() }
}
