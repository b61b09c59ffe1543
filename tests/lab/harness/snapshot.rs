//! The state of every host, read without kpush, to hold its claims against.

use std::collections::{BTreeMap, BTreeSet};

use super::lab::Lab;

/// States by `HOST KIND NAME`, such as `w1 file /etc/hosts` or `m2 unit etcd`.
pub struct Snapshot(BTreeMap<String, String>);

impl Snapshot {
    pub fn take(lab: &Lab) -> Self {
        let mut states = BTreeMap::new();
        for host in &lab.hosts {
            for line in host.sh(include_str!("snapshot.sh")).lines() {
                let (name, state) = line.split_once('\t').expect("a name and a state");
                states.insert(format!("{} {name}", host.name), state.to_owned());
            }
        }
        Self(states)
    }

    /// Whatever has appeared, gone or changed since.
    pub fn changes(&self, lab: &Lab) -> BTreeSet<String> {
        let (before, after) = (&self.0, Self::take(lab).0);
        let names = before.keys().chain(after.keys());
        names.filter(|name| before.get(*name) != after.get(*name)).cloned().collect()
    }

    /// The same without kpush's own notes, which any run that does something may write.
    pub fn visible_changes(&self, lab: &Lab) -> BTreeSet<String> {
        let mut changes = self.changes(lab);
        changes.retain(|change| !change.contains(" file /var/lib/kpush"));
        changes
    }

    #[track_caller]
    pub fn assert_unchanged(&self, lab: &Lab) {
        let changes = self.changes(lab);
        assert!(changes.is_empty(), "these changed: {changes:#?}");
    }
}

/// A set to compare changes with.
pub fn set<const N: usize>(names: [&str; N]) -> BTreeSet<String> {
    names.map(str::to_owned).into()
}
