//! Writes a kubeconfig, with a client certificate that the cluster's authority has signed.

use std::collections::BTreeSet;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;
use time::{Duration, OffsetDateTime};

use super::keys::{Keys, Pair};
use super::leaf::{Leaf, Life, YEAR};
use super::rotation::KeyName;
use crate::error::{Error, Result};

/// Whom a kubeconfig is for.
#[derive(Default)]
pub struct Holder {
    /// The user's name, or None for an administrator, whose rights come from a binding and so can be taken away.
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
            authority: &keys.for_people(),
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
            "cluster": { "server": server, "certificate-authority-data": STANDARD.encode(keys.trusted(KeyName::KubernetesAuthority).concat()) },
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
