//! The control plane as static pods: their images, what they see of the host, and the inventories that cannot have them.

use std::collections::BTreeMap;

use semver::Version;
use serde::Serialize;

use super::versions::{ETCD, KUBERNETES, core_of};
use crate::error::{Error, Result};
use crate::inventory::{ControlPlane, Inventory, Role, Runtime};
use crate::playbook::pods::{self, COMPONENTS, LIVE_FOLDER};
use crate::playbook::release::{Generation, Release};
use crate::playbook::{Library, supplied};
use crate::probe::Facts;
use crate::probe::HostState;

const REPOSITORY: &str = "registry.k8s.io";

/// The flags that name a file which the component makes, and so needs the folder of.
const LOG_FLAGS: [&str; 3] = ["audit-log-path", "log-file", "log-outputs"];

pub fn are_wanted(inventory: &Inventory) -> bool {
    inventory.cluster.control_plane == ControlPlane::StaticPods
}

/// Whether a master should have static pods, or may still have some.
pub fn may_be_on(inventory: &Inventory, state: &HostState) -> bool {
    are_wanted(inventory) || state.stamps.values().flat_map(|it| it.owns.units.keys()).any(|unit| pods::is_pod(unit))
}

/// Each component's image for these versions of the artifacts. Empty for a control plane of services.
pub fn images(inventory: &Inventory, version_of: impl Fn(&str) -> Option<Version>) -> BTreeMap<&'static str, String> {
    let repository = inventory.images.control_plane.as_deref().unwrap_or(REPOSITORY);
    // A tag cannot have a plus sign.
    let tag = |artifact| Some(version_of(artifact)?.to_string().replace('+', "_"));
    let image = |name: &str| match name {
        ETCD => inventory.images.etcd.clone().or_else(|| Some(format!("{repository}/etcd:{}-0", tag(ETCD)?))),
        _ => Some(format!("{repository}/{name}:v{}", tag(KUBERNETES)?)),
    };
    COMPONENTS.into_iter().filter(|_| are_wanted(inventory)).filter_map(|name| Some((name, image(name)?))).collect()
}

/// Refuses an image of etcd that is not of `version`, by which kpush chooses flags, backups and the way back.
pub fn check_etcd_image(inventory: &Inventory, version: Option<&Version>) -> Result<()> {
    if !are_wanted(inventory) {
        return Ok(());
    }
    let Some(version) = version else {
        return Err(Error::input("artifacts.etcd: a static pod's image goes by etcd's version, and this has none")
            .about("artifacts.etcd")
            .help("give it a `version`"));
    };
    let tagged = inventory.images.etcd.as_deref().and_then(|image| Some((image, pods::version_of(image)?)));
    match tagged.filter(|(_, tagged)| core_of(tagged) != core_of(version)) {
        Some((image, tagged)) => Err(Error::input(format!("images.etcd is {image}, and etcd's version is {version}"))
            .about("images.etcd")
            .help(format!(
                "name an image of {version}, remove `images.etcd`, or set etcd's `version` to {} under [artifacts]",
                core_of(&tagged)
            ))),
        None => Ok(()),
    }
}

/// Refuses what does not go together with static pods.
pub fn check(library: &Library, inventory: &Inventory) -> Result<()> {
    if !are_wanted(inventory) {
        return Ok(());
    }
    let mut faults = BTreeMap::new();
    let version = &inventory.cluster.kubernetes;
    if Release::of(version).generation == Generation::Legacy {
        faults.insert(format!("a current Kubernetes, not {version}"), "use \"services\" for this release".to_owned());
    }
    for artifact in [KUBERNETES, ETCD].into_iter().filter(|name| !supplied(inventory, name)) {
        let help = format!("give artifacts.{artifact} a source other than \"host\", so that kpush knows its version");
        faults.insert(format!("kpush to install {artifact}"), help);
    }
    for host in inventory.hosts.iter().filter(|host| host.role == Role::Master) {
        if host.runtime != Runtime::Containerd {
            faults.insert("containerd on every master".to_owned(), "remove the masters' `runtime`".to_owned());
        }
        let flag = host.components.get("kubelet").and_then(|own| own.flags.get("pod-manifest-path"));
        let setting = host.kubelet_setting("staticPodPath").map(|it| it.as_str().unwrap_or_default());
        if flag.map(String::as_str).or(setting).is_some_and(|folder| folder.trim_end_matches('/') != LIVE_FOLDER) {
            let help = "remove `staticPodPath` and `pod-manifest-path` from the masters' [components.kubelet]";
            faults.insert(format!("the kubelet to read {LIVE_FOLDER}"), help.to_owned());
        }
    }
    for name in COMPONENTS.into_iter().filter(|name| library.get(name).is_some_and(|it| it.pod().is_none())) {
        let help = "copy the entries for static pods from the built-in playbook".to_owned();
        faults.insert(format!("the unit {name}.pod, which playbooks/{name}.toml lacks"), help);
    }
    Error::all(faults.into_iter().map(|(need, help)| {
        Error::input(format!("cluster.control_plane: static pods need {need}"))
            .about("cluster.control_plane")
            .help(help)
    }))
}

/// An error if the kubelet has two files for one pod. It would run whichever it read last, so no gate could be believed.
pub fn copied_manifest(facts: &Facts) -> Option<Error> {
    (!facts.manifest_copies.is_empty()).then(|| {
        let error =
            Error::failed("its kubelet has a second manifest for a pod of the control plane, and may run either");
        let help = format!("move that out of {LIVE_FOLDER}, in which the kubelet reads every file whatever its ending");
        error.evidence(facts.manifest_copies.join("\n")).help(help)
    })
}

/// A path of the host that a pod sees under the same name.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Mount {
    pub path: String,
    /// The `type` of its `hostPath`. Without one, the runtime would make a folder in the place of a missing file.
    pub kind: &'static str,
    pub writable: bool,
}

/// What a pod with this command line must see: each path that a flag names, and `more`, in which a folder ends with a
/// slash. So a component gets no key that it has no use for.
pub fn mounts(words: &[String], more: &[String]) -> Vec<Mount> {
    let file = |path: &str| Mount { path: path.to_owned(), kind: "File", writable: false };
    let folder = |path: &str, writable| Mount {
        path: path.trim_end_matches('/').to_owned(),
        kind: "DirectoryOrCreate",
        writable,
    };
    let mut all = Vec::from_iter(more.iter().map(|it| if it.ends_with('/') { folder(it, false) } else { file(it) }));
    let flags = words.iter().filter_map(|word| word.trim_start_matches('-').split_once('='));
    // The values of these look like paths, and are keys in etcd or the starts of names.
    for (flag, value) in flags.filter(|(flag, _)| !flag.ends_with("-prefix") && *flag != "etcd-servers-overrides") {
        let is_of_host = |path: &&str| path.starts_with('/') && !path.starts_with("/dev/");
        // Only --tls-sni-cert-key has names after its paths.
        let paths = if flag == "tls-sni-cert-key" { value.split(':').next().unwrap_or_default() } else { value };
        all.extend(paths.split(',').filter(is_of_host).map(|path| match path.rsplit_once('/') {
            Some((parent, _)) if LOG_FLAGS.contains(&flag) => folder(parent, true),
            _ if flag.ends_with("-dir") => folder(path, true),
            _ => file(path),
        }));
    }
    all.retain(|mount| !mount.path.is_empty());
    all.sort_by(|a, b| (&a.path, !a.writable).cmp(&(&b.path, !b.writable)));
    let mut needed: Vec<Mount> = Vec::new();
    for mount in all {
        let covers = |outer: &Mount| {
            let rest = mount.path.strip_prefix(&outer.path);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/')) && outer.writable >= mount.writable
        };
        if !needed.iter().any(covers) {
            needed.push(mount);
        }
    }
    needed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_sees_what_its_flags_name_and_writes_only_logs_and_folders() {
        let words = [
            "--audit-log-path=/var/log/audit/api.log",
            "--audit-policy-file=/etc/own/policy",
            "--cert-dir=/var/run/certs/",
            "--client-ca-file=/pki/ca.crt",
            "--kubelet-certificate-authority=/pki/ca.crt",
            "--tls-sni-cert-key=/sni/a.crt,/sni/a.key:a.example,b.example",
            "--etcd-servers-overrides=/events#https://127.0.0.1:2382",
            "--oidc-groups-prefix=/",
            "--log-file=/dev/stdout",
        ];
        let mounts = mounts(&words.map(str::to_owned), &["/etc/own/".to_owned()]);
        let seen = Vec::from_iter(mounts.iter().map(|it| (it.path.as_str(), it.kind == "File", it.writable)));
        let expected = [
            ("/etc/own", false, false),
            ("/pki/ca.crt", true, false),
            ("/sni/a.crt", true, false),
            ("/sni/a.key", true, false),
            ("/var/log/audit", false, true),
            ("/var/run/certs", false, true),
        ];
        assert_eq!(seen, expected);
    }
}
