//! Administrators' credentials. Each has a group and a ClusterRoleBinding of its own, so the cluster knows which exist.
//! The record knows which have been revoked, since a restore can bring any binding back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use time::OffsetDateTime;

use crate::names::Digest;
use crate::pki::keys::Keys;
use crate::pki::kubeconfig::ADMINS;
use crate::pki::rotation::KeyName::KubernetesAuthority;
use crate::probe::objects::{BINDING, ObjectName, Objects};

/// What a credential's group and its binding are called, before its id.
pub const PREFIX: &str = "kpush:admin:";
/// The id of the binding that all of the first release's credentials share.
pub const SHARED: &str = "shared";

const USER: &str = "kpush/user";
const ISSUER: &str = "kpush/issued-by";
const ISSUED: &str = "kpush/issued";
const EXPIRES: &str = "kpush/expires";
const EPOCH: &str = "kpush/epoch";
const AUTHORITY: &str = "kpush/authority";

/// A credential as its binding describes it. The shared binding has only an id.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Credential {
    pub id: String,
    pub user: Option<String>,
    pub issued_by: Option<String>,
    pub issued: Option<String>,
    pub expires: Option<String>,
    /// The cluster's epoch when it was issued.
    #[serde(skip)]
    pub epoch: u64,
    /// The digest of the certificate of the authority that signed it.
    #[serde(skip)]
    pub authority: Option<String>,
}

/// The credentials whose bindings must never exist again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Revocations {
    pub by_id: BTreeMap<String, Revoked>,
    /// Every credential from before this epoch counts as revoked, unless it is in `spared`, so that the restore which
    /// began it gives nobody rights back. Unlike a time, an epoch does not depend on the clocks of those who issue them.
    pub before_epoch: u64,
    /// The ids of the credentials that had their rights when that restore began.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub spared: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revoked {
    pub user: Option<String>,
    pub expires: Option<String>,
}

/// A moment as bindings and the record have it.
pub fn timestamp(moment: OffsetDateTime) -> String {
    humantime::format_rfc3339_seconds(SystemTime::from(moment.max(OffsetDateTime::UNIX_EPOCH))).to_string()
}

/// Whether `expires` is a time before `now`. What cannot be read never expires.
pub fn has_passed(expires: Option<&str>, now: OffsetDateTime) -> bool {
    expires.and_then(|text| humantime::parse_rfc3339(text).ok()).is_some_and(|end| end < SystemTime::from(now))
}

/// Whether this is the shared binding, which outlives the manifest that made it until it is revoked.
pub fn is_shared(name: &ObjectName) -> bool {
    name.kind == BINDING && name.name == ADMINS
}

impl Credential {
    /// The credential that the object is the binding of, if it is one.
    pub fn of(object: &Value) -> Option<Self> {
        let name = ObjectName::of(object);
        let own = name.name.strip_prefix(PREFIX).filter(|id| name.kind == BINDING && *id != SHARED);
        let id = if is_shared(&name) { SHARED } else { own? };
        let note = |key: &str| object["metadata"]["annotations"][key].as_str().map(str::to_owned);
        Some(Self {
            id: id.to_owned(),
            user: note(USER),
            issued_by: note(ISSUER),
            issued: note(ISSUED),
            expires: note(EXPIRES),
            epoch: note(EPOCH).and_then(|epoch| epoch.parse().ok()).unwrap_or(0),
            authority: note(AUTHORITY),
        })
    }

    pub fn all_in(objects: &Objects) -> Vec<Self> {
        objects.values().filter_map(|object| Self::of(&object.body)).collect()
    }

    /// Whether the authority that signed it has been replaced. One that names none is from the cluster's first.
    pub fn is_void(&self, keys: &Keys) -> bool {
        match &self.authority {
            Some(own) => keys.trusted(KubernetesAuthority).into_iter().all(|it| Digest::of(it).as_str() != own),
            None => keys.accepted(KubernetesAuthority).iter().all(|(generation, _)| *generation > 1),
        }
    }

    /// The name of both its group and its binding.
    pub fn group(&self) -> String {
        if self.id == SHARED { ADMINS.to_owned() } else { format!("{PREFIX}{}", self.id) }
    }

    pub fn object_name(&self) -> ObjectName {
        ObjectName { kind: BINDING.to_owned(), namespace: None, name: self.group() }
    }

    /// Its binding. That has no playbook's label, so no run of any release takes it for an object to prune.
    pub fn binding(&self) -> Value {
        const RBAC: &str = "rbac.authorization.k8s.io";
        let annotations = json!({
            USER: self.user, ISSUER: self.issued_by, ISSUED: self.issued, EXPIRES: self.expires,
            EPOCH: self.epoch.to_string(), AUTHORITY: self.authority,
        });
        json!({
            "apiVersion": format!("{RBAC}/v1"),
            "kind": "ClusterRoleBinding",
            "metadata": { "name": self.group(), "annotations": annotations },
            "roleRef": { "apiGroup": RBAC, "kind": "ClusterRole", "name": "cluster-admin" },
            "subjects": [{ "apiGroup": RBAC, "kind": "Group", "name": self.group() }],
        })
    }

    /// Its id with its user, for messages.
    pub fn label(&self) -> String {
        match &self.user {
            Some(user) => format!("{} of {user}", self.id),
            None if self.id == SHARED => format!("the shared {ADMINS}"),
            None => self.id.clone(),
        }
    }
}

impl Revocations {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn cover(&self, credential: &Credential) -> bool {
        self.by_id.contains_key(&credential.id)
            || (credential.epoch < self.before_epoch && !self.spared.contains(&credential.id))
    }

    /// Revokes every credential from before `epoch`, except those that have their rights among `bindings`.
    pub fn keep_only(&mut self, bindings: &Objects, epoch: u64) {
        let valid = Credential::all_in(bindings).into_iter().filter(|credential| !self.cover(credential));
        (self.spared, self.before_epoch) = (valid.map(|credential| credential.id).collect(), epoch);
    }

    /// The revoked credentials whose bindings are among `objects`.
    pub fn still_bound(&self, objects: &Objects) -> Vec<Credential> {
        Credential::all_in(objects).into_iter().filter(|credential| self.cover(credential)).collect()
    }

    pub fn add(&mut self, Credential { id, user, expires, .. }: &Credential) {
        self.by_id.entry(id.clone()).or_insert_with(|| Revoked { user: user.clone(), expires: expires.clone() });
    }

    /// Adds the credentials that `other` has revoked by name, and returns whether any was new. Its `before_epoch` is
    /// not taken, since that of a rehearsal would cover all of production's administrators.
    pub fn absorb(&mut self, other: &Self) -> bool {
        let known = self.by_id.len();
        for (id, revoked) in &other.by_id {
            self.by_id.entry(id.clone()).or_insert_with(|| revoked.clone());
        }
        self.by_id.len() > known
    }
}
