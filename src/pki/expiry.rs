//! Reads when the certificates on hosts expire, and words the warnings about those that expire soon.

use std::collections::BTreeSet;

use time::{Duration, OffsetDateTime};
use x509_parser::pem::parse_x509_pem;

use super::keys::Keys;
use super::leaf::RENEW_WITHIN;
use crate::probe::{HostState, PKI_FOLDER};

/// How early to warn that an authority expires. Replacing it takes planning, as everyone needs a new kubeconfig.
const AUTHORITY_NOTICE: Duration = Duration::days(365);
/// With less than this left, a certificate makes the cluster degraded.
const LAST_DAYS: Duration = Duration::days(30);

/// The kubelet's client certificate and key: first a copy of what kpush issued, then each that the kubelet rotates to.
pub const ROTATED_PATH: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const ISSUED_PATH: &str = "/etc/kubernetes/pki/kubelet-client.crt";
const KUBELET_CONF_PATH: &str = "/etc/kubernetes/kubelet.conf";

pub struct Certificate {
    pub subject: String,
    pub is_authority: bool,
    begins: OffsetDateTime,
    pub expires: OffsetDateTime,
}

impl Certificate {
    pub fn read(pem: &[u8]) -> Option<Self> {
        let (_, pem) = parse_x509_pem(pem).ok()?;
        let certificate = pem.parse_x509().ok()?;
        let subject = certificate.subject().iter_common_name().next().and_then(|name| name.as_str().ok());
        Some(Self {
            subject: subject.unwrap_or_default().to_owned(),
            is_authority: certificate.is_ca(),
            begins: certificate.validity().not_before.to_datetime(),
            expires: certificate.validity().not_after.to_datetime(),
        })
    }

    /// The time left below which a kubelet has evidently failed to renew this certificate. A working kubelet renews it
    /// with a tenth of its life to go, or sooner.
    pub fn rotation_margin(&self) -> Duration {
        LAST_DAYS.min((self.expires - self.begins) / 12)
    }

    /// Whether the certificate at `path` has ended, or is so close to it that somebody must act.
    pub fn is_ending(&self, path: &str, now: OffsetDateTime) -> bool {
        self.expires < now + if path == ROTATED_PATH { self.rotation_margin() } else { LAST_DAYS }
    }
}

/// The client certificate that the kubelet rotates by itself, or None if its kubeconfig does not use that file.
pub fn rotated(state: &HostState) -> Option<&[u8]> {
    state
        .content(ROTATED_PATH)
        .filter(|_| state.text(KUBELET_CONF_PATH).is_some_and(|text| text.contains(ROTATED_PATH)))
}

/// The file that a service really uses, given the one that kpush wrote for it.
pub fn in_use<'a>(state: &HostState, path: &'a str) -> &'a str {
    if path == ISSUED_PATH && rotated(state).is_some() { ROTATED_PATH } else { path }
}

/// The certificates of the cluster's three authorities, each with its path under the PKI folder.
pub fn authorities(keys: &Keys) -> impl Iterator<Item = (&'static str, Option<Certificate>)> {
    let pairs = [("ca.crt", &keys.kubernetes), ("etcd/ca.crt", &keys.etcd), ("front-proxy-ca.crt", &keys.front_proxy)];
    pairs.into_iter().map(|(name, pair)| (name, Certificate::read(pair.certificate.as_bytes())))
}

/// The leaves in use among the files that the probe read, each with its path.
fn leaves(state: &HostState) -> impl Iterator<Item = (&str, Certificate)> {
    let paths = state.files.keys().filter(|path| path.starts_with(PKI_FOLDER) && path.ends_with(".crt"));
    let read =
        paths.map(|path| in_use(state, path)).filter_map(|path| Some((path, Certificate::read(state.content(path)?)?)));
    read.filter(|(_, certificate)| !certificate.is_authority)
}

/// A message about the host's certificate that expires first, if one is near enough its end to make the host degraded.
pub fn problem(state: &HostState, now: OffsetDateTime) -> Option<String> {
    let ending = leaves(state).filter(|(path, certificate)| certificate.is_ending(path, now));
    let (end, path) = ending.map(|(path, certificate)| (certificate.expires, path)).min()?;
    Some(format!("the certificate {path} {} on {}", if end < now { "expired" } else { "expires" }, end.date()))
}

/// Warnings about certificates and authorities that have expired or soon will. `hosts` pairs each name with its state.
pub fn warnings<'a>(
    keys: &Keys,
    hosts: impl Iterator<Item = (&'a str, &'a HostState)>,
    now: OffsetDateTime,
) -> Vec<String> {
    let limit = authorities(keys).filter_map(|(_, certificate)| Some(certificate?.expires)).min();
    let is_due = |(path, certificate): &(&str, Certificate)| match *path {
        // A certificate that ends with its authority cannot be extended, and the authority has its own warning.
        _ if limit.is_some_and(|limit| certificate.expires >= limit) => false,
        ROTATED_PATH => certificate.is_ending(path, now),
        _ => certificate.expires < now + RENEW_WITHIN,
    };
    let all = hosts.flat_map(|(name, state)| leaves(state).filter(is_due).map(move |(_, leaf)| (leaf.expires, name)));
    let (expired, due): (Vec<_>, Vec<_>) = all.partition(|(end, _)| *end < now);
    let whose = |ends: &[(OffsetDateTime, &str)]| {
        let names = Vec::from_iter(BTreeSet::from_iter(ends.iter().map(|(_, name)| *name)));
        let hosts = if names.len() > 5 { format!("{} hosts", names.len()) } else { names.join(", ") };
        Some((hosts, ends.iter().min()?.0.date()))
    };
    let expired = whose(&expired).map(|(hosts, first)| {
        format!("certificates on {hosts} have expired, the first on {first}; `kpush certs renew` replaces them")
    });
    let due = whose(&due).map(|(hosts, first)| {
        format!("certificates on {hosts} expire soon, the first on {first}; `kpush up` renews them")
    });
    let ending = authorities(keys).filter_map(|(name, certificate)| Some((name, certificate?.expires)));
    let ending = ending.filter(|(_, end)| *end < now + AUTHORITY_NOTICE).map(|(name, end)| {
        format!("the authority {name} is valid until {}; `kpush rotate authority` replaces it before then", end.date())
    });
    expired.into_iter().chain(due).chain(ending).collect()
}
