//! The table of every file that holds a key or a certificate. Templates never see these.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use rcgen::KeyPair;
use serde_json::json;
use time::{Duration, OffsetDateTime};

use crate::error::{Error, Result};
use crate::inventory::{Cluster, Role};
use crate::names::{HostName, is_dns_label};
use crate::pki::expiry;
use crate::pki::keys::{Keys, Pair};
pub use crate::pki::leaf::{EXPIRED, Renewal, SUPERSEDED, is_signed_by};
use crate::pki::leaf::{Leaf, Life, YEAR};
use crate::probe::{HostState, PKI_FOLDER, to_stored};
use crate::state::record;
use crate::state::record::{Membership, Record, RecordedHost};

pub const API_PORT: u16 = 6443;

/// A file that kpush makes. Has no `Debug`, so that it cannot end up in a message.
#[derive(Clone)]
pub struct PkiFile {
    pub text: String,
    /// Why it is not what the host had.
    pub renewed: Option<&'static str>,
}

/// Whether the file of this name is for root's eyes only.
pub fn is_private(name: &str) -> bool {
    !name.ends_with(".crt") && !name.ends_with(".pub") && name != "membership"
}

/// Every such file that `name` may have, keeping what is good of those in `state`.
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
    put("ca.crt".into(), keys.kubernetes.certificate.clone(), None);

    for (stem, leaf) in leaves(keys, record, cluster, name, host, state) {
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
        for (stem, pair) in [("ca", &keys.kubernetes), ("etcd/ca", &keys.etcd), ("front-proxy-ca", &keys.front_proxy)] {
            put(format!("{stem}.crt"), pair.certificate.clone(), None);
            put(format!("{stem}.key"), pair.key.clone(), None);
        }
        put("sa.pub".into(), KeyPair::from_pem(&keys.service_accounts)?.public_key_pem(), None);
        put("sa.key".into(), keys.service_accounts.clone(), None);
        let encryption = json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{
                "resources": ["secrets"],
                "providers": [{ "secretbox": { "keys": [{ "name": "key1", "secret": keys.encryption }] } }, { "identity": {} }],
            }],
        });
        put("encryption.yaml".into(), to_stored(&encryption), None);
    }
    Ok(files)
}

fn leaves<'a>(
    keys: &'a Keys,
    record: &Record,
    cluster: &Cluster,
    name: &HostName,
    host: &RecordedHost,
    state: &'a HostState,
) -> Vec<(&'static str, Leaf<'a>)> {
    let client = |authority: &'a Pair, user: &str, group: Option<&'static str>| Leaf {
        authority,
        user: user.to_owned(),
        group,
        names: BTreeSet::new(),
        client: true,
        epoch: record.restored_epoch(),
        life: Life::Authority,
    };
    let server = |authority: &'a Pair, user: &str, names: BTreeSet<String>| Leaf {
        names,
        client: false,
        ..client(authority, user, None)
    };
    let own = BTreeSet::from([name.to_string(), host.node_ip.to_string()]);
    let node = format!("system:node:{name}");
    let rotated = Life::Rotated(expiry::rotated(state));
    let mut serving = own.clone();
    if host.role == Role::Worker {
        // A worker's name and node address can be its own word, and must not let it pass for the API.
        let dialled =
            state.facts.dialled_addresses.iter().map(ToString::to_string).chain([host.address.to_lowercase()]);
        let reserved = &reserved_names(record, cluster) - &dialled.collect();
        serving.retain(|name| !reserved.contains(name));
    }
    serving.extend(record.restored_epoch().map(|epoch| restored_name(epoch, host.node_ip)));
    let mut table = vec![
        ("kubelet", server(&keys.kubernetes, name.as_str(), serving)),
        ("kubelet-client", Leaf { life: rotated, ..client(&keys.kubernetes, &node, Some("system:nodes")) }),
        ("kube-proxy", client(&keys.kubernetes, "system:kube-proxy", None)),
    ];
    if host.role == Role::Master {
        let mut local = own;
        local.extend(["localhost".to_owned(), "127.0.0.1".to_owned()]);
        // etcd presents these two when it dials, too.
        let etcd = || Leaf { client: true, ..server(&keys.etcd, name.as_str(), local.clone()) };
        table.extend([
            ("apiserver", server(&keys.kubernetes, "kube-apiserver", &local | &api_names(record, cluster, host))),
            ("apiserver-kubelet-client", client(&keys.kubernetes, "kube-apiserver-kubelet-client", None)),
            ("controller-manager", client(&keys.kubernetes, "system:kube-controller-manager", None)),
            ("scheduler", client(&keys.kubernetes, "system:kube-scheduler", None)),
            // People copy admin.conf, so it runs out. kpush asks with a certificate that never leaves the master.
            ("admin", Leaf { life: Life::Year, ..client(&keys.kubernetes, "kpush", Some("system:masters")) }),
            ("kpush", client(&keys.kubernetes, "kpush", Some("system:masters"))),
            ("front-proxy-client", client(&keys.front_proxy, "front-proxy-client", None)),
            ("etcd/server", etcd()),
            ("etcd/peer", etcd()),
            ("etcd/healthcheck-client", client(&keys.etcd, "kube-etcd-healthcheck-client", None)),
            ("apiserver-etcd-client", client(&keys.etcd, "kube-apiserver-etcd-client", None)),
        ]);
    }
    table
}

/// The authority's statement that a restore has taken over the host at this address, which check-epoch.sh
/// asks for. No host can have a name with an underscore, and a kubelet's signing request can have no names.
fn restored_name(epoch: u64, node_ip: Ipv4Addr) -> String {
    format!("{epoch}.{node_ip}._restored.invalid")
}

/// The names under which the cluster's own clients reach the API, whichever master answers.
fn service_names(record: &Record, cluster: &Cluster) -> Vec<String> {
    let mut names = vec![
        "kubernetes".to_owned(),
        "kubernetes.default".to_owned(),
        "kubernetes.default.svc".to_owned(),
        format!("kubernetes.default.svc.{}", cluster.domain),
    ];
    names.extend(record.settings.services.hosts().next().map(|first| first.to_string()));
    names.extend(cluster.api_endpoint.iter().map(|endpoint| endpoint.host.clone()));
    names
}

/// Those, and the names of each master.
fn reserved_names(record: &Record, cluster: &Cluster) -> BTreeSet<String> {
    let masters =
        record.masters().flat_map(|(_, master)| [&master.address, &master.dialled].map(|name| name.to_lowercase()));
    let local = ["localhost", "127.0.0.1"].map(str::to_owned);
    masters.chain(local).chain(service_names(record, cluster)).collect()
}

fn api_names(record: &Record, cluster: &Cluster, host: &RecordedHost) -> BTreeSet<String> {
    let mut names = service_names(record, cluster);
    names.extend([host.address.to_lowercase(), host.dialled.to_lowercase()]);
    names.extend(cluster.cert_sans.iter().cloned());
    // An SSH alias need not be a DNS name. Addresses get the spelling that a parsed certificate has.
    let usable = names.into_iter().filter_map(|name| match name.parse::<IpAddr>() {
        Ok(address) => Some(address.to_string()),
        Err(_) => name.trim_start_matches("*.").split('.').all(is_dns_label).then_some(name),
    });
    usable.collect()
}

/// Whom a kubeconfig is for.
#[derive(Default)]
pub struct Holder {
    /// None for an administrator, whose rights come from a binding and so can be taken away.
    pub user: Option<String>,
    pub group: Option<String>,
    pub life: Option<Duration>,
}

impl Holder {
    pub fn life(&self) -> Duration {
        self.life.unwrap_or(if self.user.is_some() { Duration::hours(24) } else { YEAR })
    }

    /// The name of its context in a kubeconfig.
    pub fn context(&self, cluster: &str) -> String {
        self.user.as_ref().map_or_else(|| cluster.to_owned(), |user| format!("{user}@{cluster}"))
    }

    pub fn kubeconfig(&self, keys: &Keys, cluster: &str, server: &str, now: OffsetDateTime) -> Result<String> {
        let (user, group) = match &self.user {
            Some(user) => (user.clone(), self.group.as_deref()),
            None => ("kpush-admin".to_owned(), Some("kpush:admins")),
        };
        let leaf = Leaf {
            authority: &keys.kubernetes,
            user,
            group,
            names: BTreeSet::new(),
            client: true,
            epoch: None,
            life: Life::Year,
        };
        let named = self.user.is_some().then(|| self.context(cluster));
        kubeconfig(keys, cluster, named.as_deref(), server, &leaf.issue(now, self.life())?)
    }
}

/// `named` is what the user and the context are called, unless they are the administrator's.
fn kubeconfig(keys: &Keys, cluster: &str, named: Option<&str>, server: &str, credential: &Pair) -> Result<String> {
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
