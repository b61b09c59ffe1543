//! One certificate under an authority. A host's certificate is kept while it is good, and issued anew when it is not.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use rcgen::{DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair};
use time::{Duration, OffsetDateTime};
use x509_parser::extensions::GeneralName;
use x509_parser::pem::parse_x509_pem;

use super::expiry::Certificate;
use super::keys::{Pair, new_key, parameters};
use crate::error::{Error, Result};

pub const YEAR: Duration = Duration::days(365);
pub const RENEW_WITHIN: Duration = Duration::days(90);

/// The two reasons for a new certificate which also mean that the service that runs with the old one is of no use.
pub const EXPIRED: &str = "it has expired";
pub const SUPERSEDED: &str = "it is from before the last restore";
/// A rotation leads to this reason, and so does a restore that undoes one.
pub const FOREIGN: &str = "the present authority did not sign it";
pub const RENAMED: &str = "its names have changed";

/// Which certificates to issue anew: only those that need it, or all of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Renewal {
    Due,
    All,
}

/// How long a certificate lasts. No certificate that a host keeps outlasts its authority.
#[derive(Clone, Copy)]
pub enum Life<'a> {
    /// As long as the authority, so that nobody has to renew it.
    Authority,
    Year,
    /// A year, within which the kubelet replaces it by itself. The value is the file that the kubelet uses now, if any.
    Rotated(Option<&'a [u8]>),
}

/// The description of a certificate that an authority should sign.
pub struct Leaf<'a> {
    pub authority: &'a Pair,
    pub user: String,
    pub group: Option<&'a str>,
    /// The DNS names and addresses that the certificate serves under. A client's certificate has none.
    pub names: BTreeSet<String>,
    /// Whether it may authenticate as `user`.
    pub client: bool,
    /// The epoch of the last restore, so that a restore changes every certificate and restarts every service. It is
    /// written as the OU, which a kubelet can choose in a signing request, and so by itself proves nothing.
    pub epoch: Option<u64>,
    pub life: Life<'a>,
}

impl Leaf<'_> {
    /// The pair that the host should have and, if the certificate is a new one, why.
    pub fn keep_or_issue(
        &self,
        certificate: Option<&str>,
        key: Option<&str>,
        renewal: Renewal,
        now: OffsetDateTime,
    ) -> Result<(Pair, Option<&'static str>)> {
        let fresh = || new_key().map(|key| (key.serialize_pem(), key));
        let (key_text, key) = match key.map(|text| (text, KeyPair::from_pem(text))) {
            // kubeadm's keys are not in PKCS #8, and rcgen would write them out under that label.
            Some((text, Ok(key))) if !text.contains("BEGIN PRIVATE KEY") => (text.to_owned(), key),
            Some((_, Ok(key))) => (key.serialize_pem(), key),
            _ => fresh()?,
        };
        let authority = Certificate::read(self.authority.certificate.as_bytes());
        let limit =
            authority.ok_or_else(|| Error::failed("one of the cluster's authorities is no certificate"))?.expires;
        let life = match self.life {
            Life::Authority => limit - now,
            Life::Year | Life::Rotated(_) => YEAR.min(limit - now),
        };
        let verdict = certificate.ok_or("it is missing").and_then(|text| self.judge(text, &key, limit, now));
        // Whoever has stolen the old authority's key may have this one too.
        let (key_text, key) = if verdict == Err(FOREIGN) { fresh()? } else { (key_text, key) };
        let (certificate, why) = match verdict {
            Ok(kept) if renewal == Renewal::Due => (kept, None),
            verdict => (self.sign(&key, now, life)?, Some(verdict.err().unwrap_or("a renewal was asked for"))),
        };
        Ok((Pair { certificate, key: key_text }, why))
    }

    /// Issues a new key and certificate for use outside the hosts, as in a person's kubeconfig.
    pub fn issue(&self, now: OffsetDateTime, life: Duration) -> Result<Pair> {
        let key = new_key()?;
        Ok(Pair { certificate: self.sign(&key, now, life)?, key: key.serialize_pem() })
    }

    fn unit(&self) -> Option<String> {
        self.epoch.map(|epoch| format!("kpush-epoch-{epoch}"))
    }

    /// Checks a host's certificate. Returns it without any text around it, or the reason to replace it. `limit` is when
    /// the authority expires.
    fn judge(
        &self,
        text: &str,
        key: &KeyPair,
        limit: OffsetDateTime,
        now: OffsetDateTime,
    ) -> Result<String, &'static str> {
        const UNREADABLE: &str = "it is not a certificate";
        const END: &str = "-----END CERTIFICATE-----\n";
        let text = text
            .find("-----BEGIN")
            .zip(text.find(END))
            .and_then(|(start, end)| text.get(start..end + END.len()))
            .ok_or(UNREADABLE)?;
        let (_, pem) = parse_x509_pem(text.as_bytes()).map_err(|_| UNREADABLE)?;
        let certificate = pem.parse_x509().map_err(|_| UNREADABLE)?;

        let subject = certificate.subject();
        let user = subject.iter_common_name().next().and_then(|name| name.as_str().ok());
        let group = subject.iter_organization().next().and_then(|name| name.as_str().ok());
        let unit = subject.iter_organizational_unit().next().and_then(|name| name.as_str().ok());
        let end = certificate.validity().not_after.to_datetime();
        let names = names_in(text.as_bytes()).ok_or(UNREADABLE)?;

        if !is_signed_by(text.as_bytes(), self.authority.certificate.as_bytes()) {
            Err(FOREIGN)
        } else if *certificate.public_key().subject_public_key.data != *key.public_key_raw() {
            Err("its key is missing or is another")
        } else if unit != self.unit().as_deref() {
            Err(SUPERSEDED)
        } else {
            let timely = self.judge_end(end, limit, now);
            if timely != Err(EXPIRED) && (user != Some(&self.user) || group != self.group || names != self.names) {
                return Err(RENAMED);
            }
            timely.map(|()| text.to_owned())
        }
    }

    /// Fails with the reason if a certificate that expires at `end` is due for renewal. Once a kubelet has rotated the
    /// certificate that kpush gave it, only the replacement's expiry matters.
    fn judge_end(&self, end: OffsetDateTime, limit: OffsetDateTime, now: OffsetDateTime) -> Result<(), &'static str> {
        let (end, due, why) = match self.life {
            Life::Authority => (end, true, "it ends before its authority does"),
            Life::Year | Life::Rotated(None) => (end, end < now + RENEW_WITHIN, "it has less than 90 days left"),
            Life::Rotated(Some(pem)) => {
                let in_use = Certificate::read(pem)
                    .filter(|read| {
                        read.subject == self.user && is_signed_by(pem, self.authority.certificate.as_bytes())
                    })
                    .ok_or("the one that the kubelet uses is damaged or is not this node's")?;
                (in_use.expires, in_use.expires < now + in_use.rotation_margin(), "the kubelet has not renewed it")
            }
        };
        // Keep a certificate that lasts as long as its authority. A new one would end no later, so every run would
        // renew it.
        if end >= limit {
            Ok(())
        } else if end < now {
            Err(EXPIRED)
        } else if due {
            Err(why)
        } else {
            Ok(())
        }
    }

    fn sign(&self, key: &KeyPair, now: OffsetDateTime, life: Duration) -> Result<String> {
        let mut parameters = parameters(self.names.iter().cloned().collect(), &self.user, now, life)?;
        if let Some(group) = self.group {
            parameters.distinguished_name.push(DnType::OrganizationName, group);
        }
        if let Some(unit) = self.unit() {
            parameters.distinguished_name.push(DnType::OrganizationalUnitName, unit);
        }
        // A certificate that names no usage would be good for all of them.
        if !self.names.is_empty() || !self.client {
            parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        if self.client {
            parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        }
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_pem(&self.authority.certificate, KeyPair::from_pem(&self.authority.key)?)?;
        Ok(parameters.signed_by(key, &issuer)?.pem())
    }
}

/// Whether `authority` signed `certificate`. Both are in PEM.
pub fn is_signed_by(certificate: &[u8], authority: &[u8]) -> bool {
    let verify = || {
        let ((_, certificate), (_, authority)) =
            parse_x509_pem(certificate).ok().zip(parse_x509_pem(authority).ok())?;
        certificate.parse_x509().ok()?.verify_signature(Some(authority.parse_x509().ok()?.public_key())).ok()
    };
    verify().is_some()
}

/// The DNS names and addresses that a certificate in PEM serves under.
pub fn names_in(certificate: &[u8]) -> Option<BTreeSet<String>> {
    let (_, pem) = parse_x509_pem(certificate).ok()?;
    let certificate = pem.parse_x509().ok()?;
    let alternatives = certificate.subject_alternative_name().ok()?;
    Some(alternatives.iter().flat_map(|extension| &extension.value.general_names).filter_map(name).collect())
}

fn name(name: &GeneralName<'_>) -> Option<String> {
    match name {
        GeneralName::DNSName(name) => Some((*name).to_owned()),
        GeneralName::IPAddress(bytes) => match <[u8; 4]>::try_from(*bytes) {
            Ok(four) => Some(Ipv4Addr::from(four).to_string()),
            Err(_) => Some(Ipv6Addr::from(<[u8; 16]>::try_from(*bytes).ok()?).to_string()),
        },
        _ => None,
    }
}
