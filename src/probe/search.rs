//! Searches for the objects around kpush's own, whoever made them. They are asked for only when a plan is about to
//! create or delete something, so a run with nothing to do pays nothing for them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::cluster::{items, text};
use super::objects::{self, Object, ObjectName, Objects};
use super::releases::HELM_MANAGER;
use super::{authority, pod_makers, tokens};
use crate::error::Result;

/// The name under which the API records the fields that kpush wrote.
pub const FIELD_MANAGER: &str = "kpush";
/// kubectl leaves the API's record of who wrote each field out of its output, unless it gets this flag.
pub const SHOW_WRITERS: &str = "--show-managed-fields";

/// kubectl's output format for a line about each object: what it is, what owns it, and who wrote its data. No
/// Secret's value is in it.
pub const OWNERS: &str = r#"jsonpath={range .items[*]}{.apiVersion}{"\t"}{.kind}{"\t"}{.metadata.namespace}{"\t"}{.metadata.name}{"\t"}{.metadata.uid}{"\t"}{.metadata.ownerReferences[*].uid}{"\t"}{.metadata.deletionTimestamp}{"\t"}{.metadata.managedFields[?(@.fieldsV1.f:data)].manager} {.metadata.managedFields[?(@.fieldsV1.f:binaryData)].manager}{"\n"}{end}"#;

#[derive(Clone, Debug)]
pub enum Search {
    /// The objects with these names, whole.
    Named(BTreeSet<ObjectName>),
    /// The same, with who wrote each field. Legacy Kubernetes cannot tell that.
    WithWriters(BTreeSet<ObjectName>),
    /// Every object of these kinds, with only its name, its id, its owners and the writers of its data.
    Owners(BTreeSet<String>),
    /// The pods and the token Secrets, with only what tells which key signed their tokens.
    TokenHolders,
    /// The ConfigMaps and token Secrets from which pods get the authority's certificate.
    AuthorityCopies,
    /// The pods of this namespace, or of all, with only what tells whether and how to restart them.
    AuthorityReaders(Option<String>),
    /// The namespaces, the pods and the workloads, with only what Pod Security goes by.
    PodMakers,
    /// Every ClusterRoleBinding, whole.
    Bindings,
}

/// The other objects in the cluster that applying or pruning kpush's own could affect.
#[derive(Clone, Debug, Default)]
pub struct RelatedObjects {
    /// The kinds that could not be read. An object of one that was not found may still exist.
    pub unread: BTreeSet<String>,
    /// The objects that have the name of one in a manifest, and are not kpush's.
    pub same_named: Objects,
    /// The objects that hold data, and those through which another may own them.
    pub dependents: Objects,
    /// kpush's objects that have been deleted, and are waiting for their finalizers.
    pub leaving: Objects,
    /// The manifests' objects that the API would not change in place, each with its reason.
    pub immutable: BTreeMap<ObjectName, String>,
    /// The NetworkPolicies that would block DNS once CoreDNS has its manifest's port.
    pub against_dns: BTreeSet<ObjectName>,
    /// Every ClusterRoleBinding, or None if they were not asked for or could not be read.
    pub bindings: Option<Objects>,
}

impl Search {
    pub fn script(&self) -> String {
        match self {
            Self::Named(names) | Self::WithWriters(names) => {
                let writers = Vec::from_iter(matches!(self, Self::WithWriters(_)).then_some(SHOW_WRITERS));
                let mut groups: BTreeMap<(&str, &str), Vec<&str>> = BTreeMap::new();
                for ObjectName { kind, namespace, name } in names {
                    groups.entry((kind, namespace.as_deref().unwrap_or("default"))).or_default().push(name);
                }
                objects::lists_script(groups.into_iter().map(|((kind, namespace), names)| {
                    let options = ["--namespace", namespace, "--ignore-not-found", "-o", "json", "--"];
                    [&[kind], &writers[..], &options, &names].concat()
                }))
            }
            Self::Owners(kinds) => objects::kinds_script(kinds, &["-A", "-o", OWNERS]),
            Self::TokenHolders => tokens::script(),
            Self::AuthorityCopies => authority::copies_script(),
            Self::AuthorityReaders(namespace) => authority::pods_script(namespace.as_deref()),
            Self::PodMakers => pod_makers::script(),
            Self::Bindings => objects::lists_script([vec![objects::BINDING, "-o", "json"]].into_iter()),
        }
    }

    /// Parses the output of `script`. Objects that are being deleted are found only by name.
    pub fn parse(&self, output: &[u8]) -> Result<Objects> {
        let found = match self {
            Self::Named(_) | Self::WithWriters(_) | Self::Bindings => objects::listed(output)?,
            Self::Owners(_) => objects::lists(output).iter().flat_map(|list| owners(list)).collect(),
            Self::TokenHolders => objects::lists(output).iter().flat_map(|list| tokens::parse(list)).collect(),
            Self::AuthorityCopies | Self::AuthorityReaders(_) => {
                objects::lists(output).iter().flat_map(|list| authority::parse(list)).collect()
            }
            Self::PodMakers => objects::lists(output).iter().flat_map(|list| pod_makers::parse(list)).collect(),
        };
        let found = found.iter().map(|object| (ObjectName::of(object), Object::from_json(object)));
        Ok(found.filter(|(_, object)| !object.is_leaving() || !matches!(self, Self::Owners(_))).collect())
    }
}

/// Reads what kubectl printed in the format `OWNERS`.
pub fn owners(list: &str) -> Vec<Value> {
    let object = |line: &str| {
        let fields = Vec::from_iter(line.split('\t'));
        let [version, kind, namespace, name, uid, owners, deleted, writers] = fields[..] else { return None };
        let writers = Vec::from_iter(writers.split_whitespace().map(|name| json!({ "manager": name })));
        let owners = Vec::from_iter(owners.split_whitespace().map(|uid| json!({ "uid": uid })));
        let deleted = (!deleted.is_empty()).then_some(deleted);
        let metadata = json!({
            "namespace": namespace, "name": name, "uid": uid, "ownerReferences": owners, "deletionTimestamp": deleted,
            "managedFields": writers,
        });
        (!name.is_empty()).then(|| json!({ "apiVersion": version, "kind": kind, "metadata": metadata }))
    };
    list.lines().filter_map(object).collect()
}

pub fn uid(object: &Value) -> String {
    text(&object["metadata"]["uid"])
}

pub fn is_owned_by(object: &Value, owner: &str) -> bool {
    items(&object["metadata"]["ownerReferences"]).iter().any(|reference| reference["uid"] == owner)
}

impl RelatedObjects {
    /// Whether the API names anybody but kpush and Helm as a writer of this object's data.
    pub fn others_wrote_to(&self, name: &ObjectName) -> bool {
        let writers = self.dependents.get(name).map(|object| items(&object.body["metadata"]["managedFields"]));
        writers
            .unwrap_or_default()
            .iter()
            .any(|writer| writer["manager"] != FIELD_MANAGER && writer["manager"] != HELM_MANAGER)
    }

    /// The objects that hold data and would be garbage-collected once `owner` has gone.
    pub fn data_of(&self, owner: &Object) -> BTreeSet<&ObjectName> {
        let (mut owned, mut owners) = (BTreeSet::new(), vec![uid(&owner.body)]);
        while let Some(owner) = owners.pop() {
            for (name, object) in &self.dependents {
                if is_owned_by(&object.body, &owner) && owned.insert(name) {
                    owners.push(uid(&object.body));
                }
            }
        }
        owned.retain(|name| name.holds_data());
        owned
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_found_through_any_chain_of_owners() {
        let output = "\n@@list-0\n\
            batch/v1\tJob\tshop\tnightly-1\tjob\tother cron\t\t \n\
            v1\tPersistentVolumeClaim\tshop\tdump\tclaim\tjob\t\t \n\
            v1\tSecret\tshop\tgoing\tgoing\tjob\t2026-01-01T00:00:00Z\t \n\
            v1\tSecret\tshop\tunrelated\tsecret\t\t\t \n\
            \n@@list-1\n\t\t\t\t\t\t\t \n";
        let dependents = Search::Owners(BTreeSet::new()).parse(output.as_bytes()).unwrap();
        assert_eq!(dependents.len(), 3);
        let around = RelatedObjects { dependents, ..RelatedObjects::default() };
        let owned = around.data_of(&Object::from_json(&json!({ "metadata": { "uid": "cron" } })));
        assert_eq!(Vec::from_iter(owned.iter().map(ToString::to_string)), ["PersistentVolumeClaim shop/dump"]);
    }

    #[test]
    fn another_writer_of_data_is_told_from_kpush() {
        let output = "\n@@list-0\n\
            v1\tConfigMap\tshop\tours\t1\t\t\tkpush kpush\n\
            v1\tConfigMap\tshop\tshared\t2\t\t\tkpush kubectl-edit \n\
            v1\tConfigMap\tshop\tempty\t3\t\t\t \n";
        let dependents = Search::Owners(BTreeSet::new()).parse(output.as_bytes()).unwrap();
        let around = RelatedObjects { dependents, ..RelatedObjects::default() };
        let found = around.dependents.keys().map(|name| (name.name.as_str(), around.others_wrote_to(name)));
        assert_eq!(Vec::from_iter(found), [("empty", false), ("ours", false), ("shared", true)]);
    }
}
