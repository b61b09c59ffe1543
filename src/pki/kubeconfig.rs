//! Writes a kubeconfig, with a client certificate that the cluster's authority has signed.

use std::collections::BTreeSet;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use rcgen::{KeyPair, SigningKey as _};
use serde_json::json;
use time::{Duration, OffsetDateTime};
use x509_parser::pem::parse_x509_pem;
use yasna::models::ObjectIdentifier;

use super::keys::{Keys, Pair};
use super::leaf::{Leaf, Life, YEAR};
use crate::error::{Error, Result};

/// The group that all administrators of the first release share, and the name of its binding. A holder who asks for it
/// gets a group of their own instead.
pub const ADMINS: &str = "kpush:admins";
/// The group that the API allows everything, without asking any authorizer.
pub const MASTERS: &str = "system:masters";

/// The most characters that RFC 5280 allows in a common name.
const LONGEST_NAME: usize = 64;

/// Whom a kubeconfig is for.
#[derive(Clone)]
pub struct Holder {
    pub user: String,
    pub groups: Vec<String>,
    /// What its context is called before the `@`, or None for one that has just the cluster's name.
    alias: Option<String>,
    pub life: Duration,
}

impl Holder {
    /// An administrator. The name has no colon, so that no operator's login can make it one of Kubernetes' own.
    pub fn admin(operator: &str) -> Self {
        let user = operator.replace(':', "-").chars().take(LONGEST_NAME).collect();
        Self { user, groups: vec![ADMINS.to_owned()], alias: None, life: YEAR }
    }

    /// An administrator who needs no binding. Its own context keeps a merge from replacing the lasting credential.
    pub fn break_glass(operator: &str) -> Self {
        let (groups, alias) = (vec![MASTERS.to_owned()], Some("break-glass".to_owned()));
        Self { groups, alias, life: Duration::HOUR, ..Self::admin(operator) }
    }

    pub fn named(user: &str, groups: &[String]) -> Self {
        let mut seen = BTreeSet::new();
        let groups = groups.iter().filter(|group| seen.insert(*group)).cloned().collect();
        Self { user: user.to_owned(), groups, alias: Some(user.to_owned()), life: Duration::DAY }
    }

    pub fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }

    /// The name of its context in a kubeconfig.
    pub fn context(&self, cluster: &str) -> String {
        self.alias.as_ref().map_or_else(|| cluster.to_owned(), |alias| format!("{alias}@{cluster}"))
    }

    pub fn kubeconfig(&self, keys: &Keys, cluster: &str, server: &str, now: OffsetDateTime) -> Result<String> {
        let leaf = Leaf {
            authority: &keys.kubernetes,
            user: self.user.clone(),
            group: self.groups.first().map(String::as_str),
            names: BTreeSet::new(),
            client: true,
            epoch: None,
            life: Life::Year,
        };
        let mut pair = leaf.issue(now, self.life)?;
        if let [_, more @ ..] = &self.groups[..]
            && !more.is_empty()
        {
            pair.certificate = with_groups(&pair.certificate, more, leaf.authority)?;
        }
        let named = self.alias.is_some().then(|| self.context(cluster));
        kubeconfig(keys, cluster, named.as_deref(), server, &pair)
    }
}

/// The certificate with more groups in its subject, signed again. rcgen writes each kind of attribute only once.
fn with_groups(certificate: &str, groups: &[String], authority: &Pair) -> Result<String> {
    /// The subject comes after the version, the serial number, the algorithm, the issuer and the validity.
    const SUBJECT: usize = 5;
    const ORGANIZATION: [u64; 4] = [2, 5, 4, 10];
    let failed = || Error::failed("cannot add groups to a certificate");
    let split = |der: &[u8]| {
        yasna::parse_der(der, |reader| reader.collect_sequence_of(|item| item.read_der())).map_err(|_| failed())
    };
    let join = |items: &[Vec<u8>]| {
        yasna::construct_der(|der| der.write_sequence(|all| items.iter().for_each(|item| all.next().write_der(item))))
    };
    let attribute = |group: &String| {
        let kind = yasna::construct_der(|der| der.write_oid(&ObjectIdentifier::from_slice(&ORGANIZATION)));
        let pair = join(&[kind, yasna::construct_der(|der| der.write_utf8_string(group))]);
        yasna::construct_der(|der| der.write_set(|set| set.next().write_der(&pair)))
    };

    let (_, pem) = parse_x509_pem(certificate.as_bytes()).map_err(|_| failed())?;
    let [body, algorithm, _] = <[Vec<u8>; 3]>::try_from(split(&pem.contents)?).map_err(|_| failed())?;
    let mut fields = split(&body)?;
    let subject = fields.get_mut(SUBJECT).ok_or_else(failed)?;
    *subject = join(&Vec::from_iter(split(subject)?.into_iter().chain(groups.iter().map(attribute))));
    let body = join(&fields);
    let signature = KeyPair::from_pem(&authority.key)?.sign(&body)?;
    let signature = yasna::construct_der(|der| der.write_bitvec_bytes(&signature, signature.len() * 8));
    let lines = String::from_iter(join(&[body, algorithm, signature]).chunks(48).map(|it| STANDARD.encode(it) + "\n"));
    Ok(format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n"))
}

/// The text of a kubeconfig. `named` is the name of both its user and its context, or None for the administrator's.
pub fn kubeconfig(keys: &Keys, cluster: &str, named: Option<&str>, server: &str, credential: &Pair) -> Result<String> {
    let (context, user) = (named.unwrap_or(cluster), named.map_or_else(|| format!("{cluster}-admin"), str::to_owned));
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": context,
        "contexts": [{ "name": context, "context": { "cluster": cluster, "user": user } }],
        "clusters": [{
            "name": cluster,
            "cluster": { "server": server, "certificate-authority-data": STANDARD.encode(&keys.kubernetes.certificate) },
        }],
        "users": [{
            "name": user,
            "user": {
                "client-certificate-data": STANDARD.encode(&credential.certificate),
                "client-key-data": STANDARD.encode(&credential.key),
            },
        }],
    });
    serde_saphyr::to_string(&config).map_err(|_| Error::failed("cannot write a kubeconfig"))
}
