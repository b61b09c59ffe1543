//! When the certificates on hosts end, and what to say about those that end soon.

use std::collections::BTreeSet;

use time::{Duration, OffsetDateTime};
use x509_parser::pem::parse_x509_pem;

use super::keys::Keys;
use super::leaf::RENEW_WITHIN;
use crate::observe::{HostState, PKI_FOLDER};

/// An authority's successor is a new cluster, which takes planning.
const AUTHORITY_NOTICE: Duration = Duration::days(365);

pub struct Certificate {
    pub subject: String,
    pub is_authority: bool,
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
            expires: certificate.validity().not_after.to_datetime(),
        })
    }
}

/// Each by its path under the PKI folder.
pub fn authorities(keys: &Keys) -> impl Iterator<Item = (&'static str, Option<Certificate>)> {
    let pairs = [("ca.crt", &keys.kubernetes), ("etcd/ca.crt", &keys.etcd), ("front-proxy-ca.crt", &keys.front_proxy)];
    pairs.into_iter().map(|(name, pair)| (name, Certificate::read(pair.certificate.as_bytes())))
}

/// The ends of the leaves that the probe read.
pub fn ends(state: &HostState) -> impl Iterator<Item = OffsetDateTime> {
    let files = state.files.iter().filter(|(path, _)| path.starts_with(PKI_FOLDER) && path.ends_with(".crt"));
    let certificates = files.filter_map(|(_, file)| Certificate::read(file.content.as_deref()?));
    certificates.filter(|certificate| !certificate.is_authority).map(|certificate| certificate.expires)
}

/// `hosts` are by name.
pub fn warnings<'a>(
    keys: &Keys,
    hosts: impl Iterator<Item = (&'a str, &'a HostState)>,
    now: OffsetDateTime,
) -> Vec<String> {
    let all = hosts.flat_map(|(name, state)| ends(state).map(move |end| (end, name)));
    let (expired, due): (Vec<_>, Vec<_>) =
        all.filter(|(end, _)| *end < now + RENEW_WITHIN).partition(|(end, _)| *end < now);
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
        format!("the authority {name} is valid until {}, and kpush cannot renew an authority", end.date())
    });
    expired.into_iter().chain(due).chain(ending).collect()
}
