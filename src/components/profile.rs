//! What the hardened profile adds to a host beside flags and settings, which are in each component's templates.
//!
//! Each addition joins the playbook of the daemon that needs it. So it arrives in that daemon's turn, an undo takes it
//! back together with the unit, and no `--only` can part the two.

use std::collections::BTreeMap;

use semver::Version;

use super::files::{API_SERVER, AUDIT_POLICY, AUTHENTICATION};
use crate::error::{Error, Result};
use crate::inventory::{Host, Inventory, Profile};
use crate::playbook::release::{Generation, Release};
use crate::playbook::{Directory, Ensure, File, Library, Playbook, Selector, User, builtin, pods};

/// The ciphers for TLS 1.2: forward secrecy and authenticated encryption, under names that every component knows.
pub const CIPHERS: [&str; 4] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
];

/// The file that makes `restricted` the default of Pod Security.
pub const ADMISSION_PATH: &str = "/etc/kubernetes/admission.yaml";

const SYSCTLS_PATH: &str = "/etc/sysctl.d/zz-kpush-kubelet.protected.conf";
const ETCD_USER_PATH: &str = "/usr/local/libexec/kpush/etcd-user.sh";

/// The playbooks, and the units, that the profile changes.
pub const DAEMONS: [&str; 6] =
    ["etcd", API_SERVER, "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy"];

/// The mode of the files that the profile closes to the host's other users. A secret has 0600, so the mode still tells
/// whether a plan may show what a host has.
pub const CLOSED_MODE: u32 = 0o400;

/// The first minor whose API server can, by default, limit anonymous requests to some paths.
const LIMITS_ANONYMOUS: u64 = 32;

/// One of the profile's files for the API server.
struct ApiFile {
    flag: &'static str,
    path: &'static str,
    template: &'static str,
    /// How the other flags start with which the operator takes this matter over.
    rivals: &'static [&'static str],
}

const API_FILES: [ApiFile; 3] = [
    ApiFile {
        flag: AUDIT_POLICY,
        path: "/etc/kubernetes/audit-policy.yaml",
        template: "audit-policy.yaml.j2",
        rivals: &[],
    },
    ApiFile { flag: "admission-control-config-file", path: ADMISSION_PATH, template: "admission.yaml.j2", rivals: &[] },
    ApiFile {
        flag: AUTHENTICATION,
        path: "/etc/kubernetes/authentication.yaml",
        template: "authentication.yaml.j2",
        rivals: &["anonymous-auth", "oidc-"],
    },
];

/// Whether a host that has this file from kpush has some of the profile. A playbook of the operator's may have the API
/// server's paths, so those do not count.
pub fn is_its_own(path: &str) -> bool {
    [SYSCTLS_PATH, ETCD_USER_PATH].contains(&path)
}

/// Whether the profile closes this file, which holds no secret and which only root's daemons read.
pub fn closes(path: &str) -> bool {
    const OTHERS: [&str; 8] = [
        "/etc/systemd/system/kubelet.service.d/kpush-epoch.conf",
        "/etc/kubernetes/controller-manager.conf",
        "/etc/kubernetes/kube-proxy.conf",
        "/etc/kubernetes/kube-proxy.yaml",
        "/etc/kubernetes/kube-scheduler.yaml",
        "/etc/kubernetes/kubelet.conf",
        "/etc/kubernetes/kubelet.yaml",
        "/etc/kubernetes/scheduler.conf",
    ];
    let unit = path.strip_prefix("/etc/systemd/system/").and_then(|name| name.strip_suffix(".service"));
    unit.is_some_and(|unit| DAEMONS.contains(&unit))
        || pods::COMPONENTS.iter().any(|name| pods::source_path(name) == path)
        || path.starts_with("/etc/cni/net.d/")
        || OTHERS.contains(&path)
        || API_FILES.iter().any(|it| it.path == path)
}

/// The profile's files for this host's API server, without those whose place the operator has taken.
fn api_files(inventory: &Inventory, host: &Host) -> impl Iterator<Item = &'static ApiFile> {
    let own = host.components.get(API_SERVER).into_iter();
    let flags = Vec::from_iter(own.flat_map(|own| own.flags.keys().chain(own.file_flags())));
    API_FILES.iter().filter(move |file| {
        let takes_over = |flag: &String| flag == file.flag || file.rivals.iter().any(|start| flag.starts_with(start));
        let is_supported = file.flag != AUTHENTICATION || inventory.cluster.kubernetes.minor >= LIMITS_ANONYMOUS;
        inventory.cluster.profile == Profile::Hardened && is_supported && !flags.iter().copied().any(takes_over)
    })
}

/// The path of each of those files, by its flag.
pub fn api_flags(inventory: &Inventory, host: &Host) -> BTreeMap<&'static str, &'static str> {
    api_files(inventory, host).map(|file| (file.flag, file.path)).collect()
}

/// Adds to one host's playbook what the profile has for its daemon.
pub fn add(playbook: &mut Playbook, inventory: &Inventory, host: &Host) {
    if inventory.cluster.profile != Profile::Hardened {
        return;
    }
    let file =
        |path: &str, template: &str| File { path: path.into(), template: Some(template.into()), ..File::default() };
    if playbook.name == API_SERVER {
        playbook.files.extend(api_files(inventory, host).map(|own| file(own.path, own.template)));
    }
    if playbook.ensures(Ensure::Node) {
        playbook.files.push(file(SYSCTLS_PATH, "kubelet.sysctls.j2"));
    }
    if playbook.ensures(Ensure::EtcdMember) {
        let (name, groups, on) = ("etcd".to_owned(), Default::default(), Selector::default());
        playbook.users.push(User { name, uid: None, home: None, shell: None, groups, system: true, on: on.clone() });
        let (path, owner) = ("/var/lib/etcd".to_owned(), Some("etcd:etcd".to_owned()));
        playbook.directories.push(Directory { path, mode: Some(0o700), owner, on });
        // A pod runs as root, and sees only its own files.
        if playbook.pod().is_none() {
            playbook.files.push(File { mode: Some(0o755), ..file(ETCD_USER_PATH, "etcd-user.sh") });
        }
    }
}

/// Refuses the hardened profile for a release that has neither Pod Security nor a default for seccomp.
pub fn check_release(profile: Profile, version: &Version) -> Result<()> {
    if profile == Profile::Hardened && Release::of(version).generation == Generation::Legacy {
        return Err(Error::input(format!("the profile hardened needs a current Kubernetes, not {version}"))
            .about("cluster.profile")
            .help("this release has no Pod Security; use the default profile, and harden it with [components]"));
    }
    Ok(())
}

/// Also refuses the user's copy of a template that knows nothing of the profile, as a part of it would be missing.
pub fn check(library: &Library, inventory: &Inventory) -> Result<()> {
    const TEST: &str = "cluster.profile";
    check_release(inventory.cluster.profile, &inventory.cluster.kubernetes)?;
    let unaware = builtin::templates().filter(|(name, built_in)| {
        let lacks_it = library.templates.get(*name).is_some_and(|own| !own.contains(TEST));
        inventory.cluster.profile == Profile::Hardened && built_in.contains(TEST) && lacks_it
    });
    Error::all(unaware.map(|(name, _)| {
        Error::input(format!("templates/{name} lacks the part of the hardened profile that the built-in one has"))
            .about("cluster.profile")
            .help(format!("copy the lines under `if {TEST}` from the built-in template, or use [components] instead"))
    }))
}
