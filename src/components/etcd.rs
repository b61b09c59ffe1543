//! etcd: its certificates, the flags that kpush depends on, and which upgrades it allows.
//! The steps by which a member joins or leaves are in `plan/etcd.rs`.

use std::net::{IpAddr, SocketAddr};

use semver::Version;

use super::certificates::{Certificates, Subject};
use crate::error::{Error, Result};
use crate::inventory::Inventory;
use crate::pki::leaf::Leaf;

pub const WIPE_SH: &str = include_str!("etcd.sh");

/// The flags that an inventory may not set, each with its component. Gates, certificates or membership depend on them.
pub const PROTECTED: &[(&str, &str)] = &[
    ("etcd", "name"),
    ("etcd", "data-dir"),
    ("etcd", "config-file"),
    ("etcd", "force-new-cluster"),
    ("etcd", "initial-cluster"),
    ("etcd", "initial-cluster-state"),
    ("etcd", "initial-cluster-token"),
    ("etcd", "initial-advertise-peer-urls"),
    ("etcd", "listen-peer-urls"),
];

pub const QUOTA_FLAG: &str = "quota-backend-bytes";
const DEFAULT_QUOTA: u64 = 2 << 30;

/// Refuses a quota that etcd could not read.
pub fn check_quota_flag(inventory: &Inventory) -> Result<()> {
    let mut quotas = inventory.hosts.iter().filter_map(|host| host.components.get("etcd")?.flags.get(QUOTA_FLAG));
    match quotas.find(|quota| quota.parse::<i64>().is_err()) {
        Some(quota) => {
            Err(Error::input(format!("[components.etcd] sets `{QUOTA_FLAG}` to {quota:?}, which is no number"))
                .about(format!("components.etcd.flags.{QUOTA_FLAG}"))
                .help("write it in bytes: 8589934592 is 8 GiB"))
        }
        None => Ok(()),
    }
}

/// The quota that this text of etcd's unit or manifest gives it, or None if it switches the quota off.
pub fn quota_in(unit: &str) -> Option<u64> {
    let flag = format!("--{QUOTA_FLAG}=");
    match unit.split_whitespace().find_map(|word| word.trim_matches('"').strip_prefix(&flag)) {
        None | Some("0") => Some(DEFAULT_QUOTA),
        Some(bytes) => bytes.parse().ok(),
    }
}

pub fn peer_url(node_ip: IpAddr) -> String {
    format!("https://{}", SocketAddr::new(node_ip, 2380))
}

pub fn certificates<'a>(subject: &Subject<'a>) -> Certificates<'a> {
    let authority = &subject.keys.etcd;
    // etcd also presents its server and peer certificates as a client, when it dials.
    let both_ways = || Leaf { client: true, ..subject.server(authority, subject.name.as_str(), subject.local_names()) };
    vec![
        ("etcd/server", both_ways()),
        ("etcd/peer", both_ways()),
        ("etcd/healthcheck-client", subject.client(authority, "kube-etcd-healthcheck-client", None)),
        ("apiserver-etcd-client", subject.client(authority, "kube-apiserver-etcd-client", None)),
    ]
}

/// Whether restoring a snapshot takes etcdutl. From 3.6 on, etcdctl can no longer do it.
pub fn restores_with_etcdutl(version: &Version) -> bool {
    (version.major, version.minor) >= (3, 6)
}

/// Refuses a move to the next minor from a patch release that lacks the fixes which that minor's migration relies on.
pub fn check_upgrade(from: &Version, to: &Version) -> Result<()> {
    let needed = match to.minor {
        6 => Version::new(3, 5, 32),
        7 => Version::new(3, 6, 11),
        _ => return Ok(()),
    };
    if *from < needed {
        return Err(Error::failed(format!("etcd cannot go from {from} straight to {to}"))
            .help(format!("upgrade to {needed} or a later patch release first")));
    }
    Ok(())
}
