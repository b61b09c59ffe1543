//! Which certificates a host gets. Each component lists its own.

use std::collections::BTreeSet;

use super::{apiserver, etcd, kubelet};
use crate::inventory::{Cluster, Role};
use crate::names::HostName;
use crate::pki::keys::{Keys, Pair};
use crate::pki::leaf::{Leaf, Life};
use crate::probe::HostState;
use crate::state::record::{Record, RecordedHost};

/// Each certificate with the name of its files under /etc/kubernetes/pki, without `.crt` or `.key`.
pub type Certificates<'a> = Vec<(&'static str, Leaf<'a>)>;

/// The host that certificates are for, and its cluster.
pub struct Subject<'a> {
    pub keys: &'a Keys,
    pub record: &'a Record,
    pub cluster: &'a Cluster,
    pub name: &'a HostName,
    pub host: &'a RecordedHost,
    pub state: &'a HostState,
}

impl<'a> Subject<'a> {
    pub fn certificates(&self) -> Certificates<'a> {
        let mut all = kubelet::certificates(self);
        if self.host.role == Role::Master {
            all.extend(apiserver::certificates(self));
            all.extend(etcd::certificates(self));
        }
        all
    }

    /// A client certificate for `user`, which lasts as long as its authority.
    pub fn client(&self, authority: &'a Pair, user: &str, group: Option<&'static str>) -> Leaf<'a> {
        let epoch = self.record.restored_epoch();
        Leaf {
            authority,
            user: user.to_owned(),
            group,
            names: BTreeSet::new(),
            client: true,
            epoch,
            life: Life::Authority,
        }
    }

    /// A serving certificate for `names`, which lasts as long as its authority.
    pub fn server(&self, authority: &'a Pair, user: &str, names: BTreeSet<String>) -> Leaf<'a> {
        Leaf { names, client: false, ..self.client(authority, user, None) }
    }

    /// The host's name and its node addresses.
    pub fn own_names(&self) -> BTreeSet<String> {
        self.host.node_ips.iter().map(|address| address.to_string()).chain([self.name.to_string()]).collect()
    }

    /// The host's own names, and those by which its own programs reach it.
    pub fn local_names(&self) -> BTreeSet<String> {
        self.own_names().into_iter().chain(["localhost", "127.0.0.1"].map(str::to_owned)).collect()
    }
}
