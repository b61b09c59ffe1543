//! etcd's membership, with the refusals of its strict reconfiguration check.

use std::collections::{BTreeMap, BTreeSet};

use super::World;
use crate::error::{Error, Result};
use crate::observe::cluster::EtcdMember;
use crate::plan::ApiAction;

#[derive(Clone, Default)]
pub struct Etcd {
    /// Those that vote, by hostname.
    pub members: BTreeSet<String>,
    pub learners: BTreeSet<String>,
    pub leader: Option<String>,
    /// The members that have run, and so may have voted.
    pub started: BTreeSet<String>,
    /// Each member's id and peer URL.
    peers: BTreeMap<String, (u64, String)>,
    last_id: u64,
}

impl Etcd {
    pub fn list(&self) -> Vec<EtcdMember> {
        let member = |(name, (id, peer_url)): (&String, &(u64, String))| EtcdMember {
            id: *id,
            peer_url: peer_url.clone(),
            name: self.started.get(name).cloned().unwrap_or_default(),
            learner: self.learners.contains(name),
            leader: self.leader.as_ref() == Some(name),
        };
        self.peers.iter().map(member).collect()
    }

    fn enter(&mut self, name: &str, peer_url: &str) {
        self.last_id += 1;
        self.peers.insert(name.to_owned(), (self.last_id, peer_url.to_owned()));
    }

    /// The first start of a member with no data. False if it finds no cluster that expects it.
    pub(super) fn bootstrap(&mut self, name: &str, flags: &str) -> bool {
        let list = flags.lines().find_map(|line| line.strip_prefix("ETCD_INITIAL_CLUSTER=")).unwrap();
        let peers: BTreeMap<&str, &str> = list.split(',').map(|peer| peer.split_once('=').unwrap()).collect();
        let founds = flags.contains("ETCD_INITIAL_CLUSTER_STATE=new");
        if founds && self.peers.is_empty() {
            peers.iter().for_each(|(name, url)| self.enter(name, url));
            self.members = self.peers.keys().cloned().collect();
        }
        let expected = peers.keys().eq(self.peers.keys());
        assert!(expected || !founds, "{name} founded a second etcd");
        assert!(!expected || self.started.insert(name.to_owned()), "{name} has been a member, and started empty");
        expected
    }
}

impl World {
    pub(super) fn reconfigure(&mut self, action: &ApiAction) -> Result<()> {
        let up: BTreeSet<String> = self.voters().cloned().collect();
        let refuse = |why: &str| Err(Error::unreachable(format!("etcdserver: {why}")));
        match action {
            ApiAction::AddLearner { name, .. } if self.etcd.peers.contains_key(name.as_str()) => {}
            ApiAction::AddLearner { .. } if up != self.etcd.members => return refuse("unhealthy cluster"),
            ApiAction::AddLearner { .. } if !self.etcd.learners.is_empty() => return refuse("too many learners"),
            ApiAction::AddLearner { name, peer_url } => {
                self.etcd.enter(name.as_str(), peer_url);
                self.etcd.learners.insert(name.to_string());
            }
            ApiAction::Promote { name, .. } => {
                let machine = self.host(name.as_str()).clone();
                if !self.etcd.started.contains(name.as_str()) || !self.answers(&machine, "etcd.service") {
                    return refuse("can only promote a learner member which is in sync with leader");
                }
                self.etcd.learners.remove(name.as_str());
                self.etcd.members.insert(name.to_string());
            }
            ApiAction::RemoveMember { id, .. } => {
                for (name, _) in Vec::from_iter(self.etcd.peers.extract_if(.., |_, (known, _)| known == id)) {
                    for set in [&mut self.etcd.members, &mut self.etcd.learners, &mut self.etcd.started] {
                        set.remove(&name);
                    }
                }
            }
            other => panic!("{other:?} is not etcd's"),
        }
        assert!(self.has_quorum(), "{action:?} cost etcd its quorum");
        Ok(())
    }
}
