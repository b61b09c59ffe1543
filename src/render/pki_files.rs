//! The text of each file on a host that holds a key or a certificate. Templates never see these.

use std::collections::BTreeMap;

use rcgen::KeyPair;
use time::OffsetDateTime;

use crate::components::apiserver::API_PORT;
use crate::components::certificates::Subject;
use crate::error::{Error, Result};
use crate::inventory::{Cluster, Role};
use crate::names::HostName;
use crate::pki::keys::Keys;
use crate::pki::kubeconfig::kubeconfig;
use crate::pki::leaf::Renewal;
use crate::pki::rotation::KeyName;
use crate::probe::{HostState, PKI_FOLDER, to_stored};
use crate::state::encryption;
use crate::state::record::{self, Membership, Record};

/// The content of one key or certificate file. It has no `Debug`, so that it cannot end up in a message.
#[derive(Clone)]
pub struct PkiFile {
    pub text: String,
    /// Why the certificate was newly issued, or None if it was kept or the file is not a leaf certificate.
    pub renewed: Option<&'static str>,
}

/// Whether the file of this name is for root's eyes only.
pub fn is_private(name: &str) -> bool {
    !name.ends_with(".crt") && !name.ends_with(".pub") && name != "membership"
}

/// Every key and certificate file that the host `name` may have. Those in `state` that are still good are kept.
pub fn pki_files(
    keys: &Keys,
    record: &Record,
    cluster: &Cluster,
    name: &HostName,
    state: &HostState,
    renewal: Renewal,
    now: OffsetDateTime,
) -> Result<BTreeMap<String, PkiFile>> {
    let host = record.hosts.get(name).ok_or_else(|| Error::failed(format!("{name} is not in the record")))?;
    let mut files = BTreeMap::new();
    let mut put =
        |name: String, text: String, renewed: Option<&'static str>| files.insert(name, PkiFile { text, renewed });

    let membership = Membership {
        format: record::MEMBERSHIP_FORMAT,
        id: keys.id.clone(),
        cluster: cluster.name.clone(),
        host: name.clone(),
        epoch: record.restored_epoch(),
    };
    put("membership".into(), to_stored(&membership), None);
    put("ca.crt".into(), keys.trusted(KeyName::KubernetesAuthority).concat(), None);

    for (stem, leaf) in (Subject { keys, record, cluster, name, host, state }).certificates() {
        let seen = |ending: &str| state.text(&format!("{PKI_FOLDER}/{stem}.{ending}"));
        let (pair, renewed) = leaf.keep_or_issue(seen("crt"), seen("key"), renewal, now)?;
        if stem == "admin" {
            let server = format!("https://127.0.0.1:{API_PORT}");
            put("admin.conf".into(), kubeconfig(keys, &cluster.name, None, &server, &pair)?, None);
        }
        put(format!("{stem}.crt"), pair.certificate, renewed);
        put(format!("{stem}.key"), pair.key, None);
    }

    if host.role == Role::Master {
        for (stem, authority) in ["ca", "etcd/ca", "front-proxy-ca"].into_iter().zip(KeyName::Authorities.parts()) {
            put(format!("{stem}.crt"), keys.trusted(authority).concat(), None);
            put(format!("{stem}.key"), keys.authority(authority).key.clone(), None);
        }
        put("signing-ca.crt".into(), keys.kubernetes.certificate.clone(), None);
        let accepted = keys.accepted(KeyName::ServiceAccountKey).into_iter();
        let public = accepted.map(|(_, secret)| Ok(KeyPair::from_pem(secret)?.public_key_pem()));
        put("sa.pub".into(), public.collect::<Result<_>>()?, None);
        put("sa.key".into(), keys.service_accounts.clone(), None);
        put(encryption::FILE.into(), encryption::own_file(keys), None);
    }
    Ok(files)
}
