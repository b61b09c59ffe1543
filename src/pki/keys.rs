//! The cluster's authorities and shared keys. They are stored on the masters as one file. On the
//! operator's machine they are written to disk only in a backup.

use aws_lc_rs::rand;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair, KeyUsagePurpose};
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

use super::rotation::Rotated;
use crate::error::{Error, Result};
use crate::probe::unknown::{Unknown, keeps_unknown_keys};

/// The format of keys that a rotation has touched. A kpush that knows only the first would go by any master's copy.
pub const FORMAT: u32 = 2;
const FIRST_FORMAT: u32 = 1;
const AUTHORITY_LIFE: Duration = Duration::days(3650);
/// Certificates start this much early, for hosts whose clocks are behind.
const CLOCK_SLACK: Duration = Duration::hours(24);

/// The cluster's authorities and shared keys. The type has no `Debug`, so that it cannot end up in a message.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Keys {
    pub format: u32,
    /// The cluster's id.
    pub id: String,
    pub kubernetes: Pair,
    pub etcd: Pair,
    pub front_proxy: Pair,
    pub service_accounts: String,
    pub encryption: String,
    #[serde(default, skip_serializing_if = "Rotated::is_never")]
    pub rotated: Rotated,
    #[serde(skip)]
    unknown: Unknown,
}

keeps_unknown_keys!(Keys);

/// A certificate and its key, in PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Self::failed(format!("cannot make a key or certificate: {error}"))
    }
}

impl Keys {
    pub fn generate(now: OffsetDateTime) -> Result<Self> {
        Ok(Self {
            format: FIRST_FORMAT,
            id: hex::encode(random::<16>()?),
            kubernetes: authority("kubernetes", now)?,
            etcd: authority("etcd-ca", now)?,
            front_proxy: authority("front-proxy-ca", now)?,
            service_accounts: new_signing_key()?,
            encryption: new_encryption_key()?,
            rotated: Rotated::default(),
            unknown: Unknown::default(),
        })
    }
}

/// A key for service account tokens. It is RSA, because outside verifiers often take only RS256.
pub(super) fn new_signing_key() -> Result<String> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256)?.serialize_pem())
}

pub(super) fn new_encryption_key() -> Result<String> {
    Ok(STANDARD.encode(random::<32>()?))
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rand::fill(&mut bytes).map_err(|_| Error::failed("this machine gave no randomness"))?;
    Ok(bytes)
}

/// The parameters that every certificate starts from: its names, a random serial number and its validity.
pub fn parameters(
    names: Vec<String>,
    common_name: &str,
    now: OffsetDateTime,
    life: Duration,
) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.serial_number = Some(random::<16>()?.to_vec().into());
    parameters.not_before = now - CLOCK_SLACK;
    parameters.not_after = now + life;
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(parameters)
}

/// A key for a certificate. The unit tests check so many signatures that they take a faster curve.
pub fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(if cfg!(test) { &rcgen::PKCS_ECDSA_P256_SHA256 } else { &rcgen::PKCS_ECDSA_P384_SHA384 })?)
}

fn authority(name: &str, now: OffsetDateTime) -> Result<Pair> {
    let mut parameters = parameters(Vec::new(), name, now, AUTHORITY_LIFE)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.key_usages.push(KeyUsagePurpose::KeyCertSign);
    let key = new_key()?;
    Ok(Pair { certificate: parameters.self_signed(&key)?.pem(), key: key.serialize_pem() })
}
