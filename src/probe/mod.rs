//! Reads the state of hosts and of the cluster: the scripts that ask, and the parsers of their answers. No script here
//! changes a host.

pub mod accounts;
mod addresses;
pub mod authority;
mod blocks;
pub mod cluster;
pub mod conditions;
pub mod drop_ins;
pub mod etcd;
mod facts;
#[cfg(test)]
mod fuzz_tests;
pub mod health;
mod host;
pub mod objects;
pub mod pages;
pub mod pod_makers;
pub mod reboot;
pub mod releases;
pub mod search;
mod sections;
pub mod security;
pub mod stamp;
#[cfg(test)]
mod tests;
pub mod tokens;
pub mod unknown;
pub mod vip;
pub mod workloads;

pub use addresses::Route;
#[cfg(test)]
pub use blocks::block_in;
pub use blocks::{block_digest, markers};
pub use facts::{Facts, PackageManager, Resolver, TWO_GIGABYTES};
pub use host::{FileState, HostState, Lease, Request, TORN_READ};

/// Shell functions that every script may call.
pub const READ_SH: &str = concat!(include_str!("read.sh"), include_str!("pods.sh"));

/// Paths on a host. The shell scripts spell these out too, so the two must change together.
pub const RECORD_PATH: &str = "/var/lib/kpush/record.json";
pub const KEYS_PATH: &str = "/var/lib/kpush/keys.json";
pub const MEMBERSHIP_PATH: &str = "/var/lib/kpush/cluster.json";
pub const STAMPS_FOLDER: &str = "/var/lib/kpush/stamps";
/// The path whose presence shows that a host has etcd data. Its parent folder would prove nothing, since etcd makes
/// that even when it then refuses to start.
pub const ETCD_DATA_PATH: &str = "/var/lib/etcd/member/wal";
pub const ETCD_BOOTSTRAP_PATH: &str = "/etc/kubernetes/etcd-bootstrap.env";
pub const KUBELET_JOINING_PATH: &str = "/etc/kubernetes/kubelet-joining.env";
/// Where the balancer's configuration may be: its current path, and the one that an earlier kpush used.
pub const BALANCER_PATHS: [&str; 2] = ["/etc/haproxy/kpush.cfg", "/etc/kubernetes/haproxy.cfg"];
pub const PKI_FOLDER: &str = "/etc/kubernetes/pki";

/// The probe carries files up to this size back whole, so no rendered file may be larger.
pub const TEXT_LIMIT: usize = 4 << 20;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// Reads a JSON file that kpush stored, unless a newer kpush wrote it.
pub fn read_stored<T: DeserializeOwned>(path: &str, bytes: &[u8], known_format: u32) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: u32,
    }
    // serde's own message may quote the content, which can be a key.
    let damaged = |error: serde_json::Error| {
        Error::failed(format!("{path} is damaged at line {}", error.line()))
            .help("move the file aside; `kpush up` writes it again from the other hosts' copies or from the inventory")
    };
    let read = serde_json::from_slice(bytes).and_then(|Versioned { format }| match format <= known_format {
        true => serde_json::from_slice(bytes),
        false => Err(serde::de::Error::custom("the format is unknown")),
    });
    read.map_err(|error| match newer_format(bytes, known_format) {
        Some(format) => Error::failed(format!("{path} has format {format}, and this kpush reads up to {known_format}"))
            .help("use the newer kpush that wrote it"),
        None => damaged(error),
    })
}

/// The format of a stored file, if a newer kpush wrote it.
pub fn newer_format(bytes: &[u8], known_format: u32) -> Option<u64> {
    let file: serde_json::Value = serde_json::from_slice(bytes).ok()?;
    file["format"].as_u64().filter(|format| *format > known_format.into())
}

/// Whether a stored file is there and cannot be read, for any reason but that a newer kpush wrote it.
pub fn is_damaged<T: DeserializeOwned>(bytes: Option<&[u8]>, known_format: u32) -> bool {
    let is_newer = |bytes| newer_format(bytes, known_format).is_some();
    bytes.is_some_and(|bytes| read_stored::<T>("", bytes, known_format).is_err() && !is_newer(bytes))
}

/// The text in which kpush stores `value`.
pub fn to_stored(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).expect("stored types have only text keys") + "\n"
}
