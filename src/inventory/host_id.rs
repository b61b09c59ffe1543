//! How the rest of kpush refers to one of the inventory's hosts.

use std::hash::{DefaultHasher, Hash as _, Hasher as _};
use std::ops::{Index, IndexMut};

use indexmap::IndexMap;

use super::{Host, Inventory};

/// Stands for a host's SSH address and port, which no two hosts share and which are known before any host has answered.
/// It stays the same when other hosts are added, removed or reordered. It is never stored or shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostId(u64);

impl Host {
    pub fn id(&self) -> HostId {
        let mut hasher = DefaultHasher::new();
        (&self.address, self.ssh.port).hash(&mut hasher);
        HostId(hasher.finish())
    }
}

impl Inventory {
    /// Searches the whole list, so a loop over many hosts should go through `hosts` instead.
    pub fn host(&self, id: HostId) -> &Host {
        self.hosts.iter().find(|host| host.id() == id).expect("ids come from the inventory's own hosts")
    }
}

/// A value for each of some hosts, in the order in which they were added.
#[derive(Clone, Debug, PartialEq)]
pub struct ByHost<T>(IndexMap<HostId, T>);

impl<T> ByHost<T> {
    pub fn get(&self, id: HostId) -> Option<&T> {
        self.0.get(&id)
    }

    pub fn has(&self, id: HostId) -> bool {
        self.0.contains_key(&id)
    }

    pub fn remove(&mut self, id: HostId) {
        self.0.shift_remove(&id);
    }

    pub fn ids(&self) -> impl Iterator<Item = HostId> + Clone {
        self.0.keys().copied()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> + Clone {
        self.0.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (HostId, &mut T)> {
        self.0.iter_mut().map(|(id, value)| (*id, value))
    }

    /// Each of `hosts` that has a value, with that value.
    pub fn of<'a>(&'a self, hosts: &'a [Host]) -> impl Iterator<Item = (&'a Host, &'a T)> + Clone {
        hosts.iter().filter_map(|host| Some((host, self.get(host.id())?)))
    }
}

impl<T> Default for ByHost<T> {
    fn default() -> Self {
        Self(IndexMap::new())
    }
}

impl<T> FromIterator<(HostId, T)> for ByHost<T> {
    fn from_iter<I: IntoIterator<Item = (HostId, T)>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}

impl<T> Index<HostId> for ByHost<T> {
    type Output = T;

    fn index(&self, id: HostId) -> &T {
        &self.0[&id]
    }
}

impl<T> IndexMut<HostId> for ByHost<T> {
    fn index_mut(&mut self, id: HostId) -> &mut T {
        &mut self.0[&id]
    }
}

#[cfg(test)]
mod tests {
    use crate::inventory::parse;

    #[test]
    fn an_id_outlasts_changes_to_the_list() {
        let ids = |hosts: &str| {
            let text = format!(
                "cluster = {{ name = 'a', kubernetes = '1.34.3' }}\nnetwork.engine = 'none'\nmasters = {{ schedulable = true, hosts = [{hosts}] }}"
            );
            Vec::from_iter(parse(text.as_bytes(), "").unwrap().hosts.iter().map(|host| host.id()))
        };
        let (before, after) = (ids("'m1=a', 'm2=b'"), ids("'m3=b:2222', 'm2=b', 'm1=a'"));
        assert_eq!(before, [after[2], after[1]]);
        assert!(!before.contains(&after[0]));
    }
}
