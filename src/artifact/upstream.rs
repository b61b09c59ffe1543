//! Where each built-in artifact is released, and how its checksums are published.
//!
//! No other module knows the address of an upstream download. The names of container images are in the table of
//! Kubernetes releases instead.

use reqwest::Url;
use semver::Version;

use crate::names::Arch;

pub const KUBERNETES_ORIGIN: &str = "https://dl.k8s.io";

pub struct Release {
    pub origin: &'static str,
    pub path: &'static str,
    pub sums: Option<Sums>,
    /// The only architecture that upstream builds, or `None` if it builds both amd64 and arm64.
    pub only: Option<Arch>,
}

#[derive(Clone, Copy)]
pub enum Sums {
    /// The checksum file has the download's name with this suffix.
    Suffix(&'static str, Algorithm),
    /// A file of this name, in the download's folder, lists SHA-256 digests.
    Beside(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    Sha256,
    Sha512,
}

/// A published checksum file.
#[derive(PartialEq)]
pub struct Checksum {
    pub url: Url,
    pub algorithm: Algorithm,
    /// The download's file name, by which its line is found in a list of checksums.
    name: String,
}

pub fn release(name: &str, version: Option<&Version>) -> Option<Release> {
    use Algorithm::{Sha256, Sha512};
    use Sums::{Beside, Suffix};

    let github = |path, sums| Release { origin: "https://github.com", path, sums, only: None };
    Some(match name {
        "kubernetes" => Release {
            origin: KUBERNETES_ORIGIN,
            path: "/release/v{version}/bin/linux/{arch}/{file}",
            // Kubernetes publishes SHA-256 checksums only from 1.16 on.
            sums: Some(match version {
                Some(version) if (version.major, version.minor) < (1, 16) => Suffix(".sha512", Sha512),
                _ => Suffix(".sha256", Sha256),
            }),
            only: None,
        },
        "etcd" => github(
            "/etcd-io/etcd/releases/download/v{version}/etcd-v{version}-linux-{arch}.tar.gz",
            Some(Beside("SHA256SUMS")),
        ),
        // From containerd 2 the static build is used, because the regular one needs a newer glibc than some
        // distributions have.
        "containerd" if version.is_some_and(|version| version.major >= 2) => github(
            "/containerd/containerd/releases/download/v{version}/containerd-static-{version}-linux-{arch}.tar.gz",
            Some(Suffix(".sha256sum", Sha256)),
        ),
        "containerd" => github(
            "/containerd/containerd/releases/download/v{version}/containerd-{version}-linux-{arch}.tar.gz",
            Some(Suffix(".sha256sum", Sha256)),
        ),
        "runc" => {
            github("/opencontainers/runc/releases/download/v{version}/runc.{arch}", Some(Beside("runc.sha256sum")))
        }
        "cni-plugins" => github(
            "/containernetworking/plugins/releases/download/v{version}/cni-plugins-linux-{arch}-v{version}.tgz",
            Some(Suffix(".sha256", Sha256)),
        ),
        "cri-dockerd" => {
            github("/Mirantis/cri-dockerd/releases/download/v{version}/cri-dockerd-{version}.{arch}.tgz", None)
        }
        "crictl" => github(
            "/kubernetes-sigs/cri-tools/releases/download/v{version}/crictl-v{version}-linux-{arch}.tar.gz",
            Some(Suffix(".sha256", Sha256)),
        ),
        "criproxy" => Release {
            only: Some(Arch::Amd64),
            ..github("/mirantis/criproxy/releases/download/v{version}/criproxy", None)
        },
        "calico" => Release {
            origin: "https://raw.githubusercontent.com",
            path: "/projectcalico/calico/v{version}/manifests/{file}",
            sums: None,
            only: None,
        },
        "calicoctl" => github(
            "/projectcalico/calico/releases/download/v{version}/calicoctl-linux-{arch}",
            Some(Beside("SHA256SUMS")),
        ),
        _ => return None,
    })
}

/// For the URL of containerd's static archive, returns that of its regular archive. An existing pin or `sha256` may be
/// the digest of that one.
pub fn sibling(download: &Url) -> Option<Url> {
    let name = download.path_segments()?.next_back()?.strip_prefix("containerd-static-")?;
    let mut url = download.clone();
    url.path_segments_mut().ok()?.pop().push(&format!("containerd-{name}"));
    Some(url)
}

impl Sums {
    pub fn of(self, download: &Url) -> Checksum {
        let (folder, name) = download.path().rsplit_once('/').unwrap_or_default();
        let (path, algorithm) = match self {
            Self::Suffix(suffix, algorithm) => (format!("{folder}/{name}{suffix}"), algorithm),
            Self::Beside(list) => (format!("{folder}/{list}"), Algorithm::Sha256),
        };
        let mut url = download.clone();
        url.set_path(&path);
        Checksum { url, algorithm, name: name.to_owned() }
    }
}

impl Checksum {
    /// The download's digest in `text`, which is a bare digest or `sha256sum`'s output. Other
    /// lines are passed over, since runc's list is wrapped in a PGP signature.
    pub fn find(&self, text: &str) -> Option<String> {
        let length = match self.algorithm {
            Algorithm::Sha256 => 64,
            Algorithm::Sha512 => 128,
        };
        text.lines().find_map(|line| {
            let mut words = line.split_whitespace();
            let digest = words.next()?;
            let ours = match words.next() {
                Some(path) => path.rsplit(['/', '*']).next() == Some(&self.name),
                None => text.trim() == digest,
            };
            (ours && digest.len() == length && digest.bytes().all(|b| b.is_ascii_hexdigit()))
                .then(|| digest.to_ascii_lowercase())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_is_found_by_the_exact_name() {
        let download = Url::parse("https://mirror.example/v1/runc.arm64").unwrap();
        let checksum = Sums::Beside("SUMS").of(&download);
        let (ours, other) = ("a".repeat(64), "b".repeat(64));
        for text in [
            format!("{}\r\n", ours.to_uppercase()),
            format!("{other}  runc.arm64.asc\n{other}  old-runc.arm64\n{ours} *runc.arm64"),
            format!("{other}\n{ours}  ./release/runc.arm64\n"),
        ] {
            assert_eq!(checksum.find(&text).as_ref(), Some(&ours), "{text}");
        }
        for text in [format!("{other}  runc.arm"), "abc  runc.arm64".to_owned()] {
            assert_eq!(checksum.find(&text), None, "{text}");
        }
    }
}
