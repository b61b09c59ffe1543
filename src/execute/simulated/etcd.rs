//! etcd's membership, with the refusals of its strict reconfiguration check; and its snapshots.
//! A member's data is the token of its cluster, and a snapshot is the number of a copy of the API's state.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest as _, Sha256};

use super::{Machine, World};
use crate::error::{Error, Result};
use crate::execute::PIECE;
use crate::names::Digest;
use crate::observe::ETCD_DATA_PATH;
use crate::observe::cluster::{Api, EtcdMember};
use crate::plan::{ApiAction, DataAction, Seed};

const UPLOADED: &str = "/var/lib/etcd/restore/snapshot.db";
const UNPACKED: &str = "/var/lib/etcd/restore/data";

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
    /// Empty until a restore.
    pub token: String,
    /// The operator has accepted one, so quorum and budgets are not checked.
    pub outage: bool,
    /// How many spaces fill a snapshot up.
    pub padding: usize,
    snapshots: Vec<Api>,
}

/// The bytes are laid out as etcd's are: whole sectors, and then their digest.
pub(super) fn piece_of_snapshot(text: &str, piece: u64) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize(bytes.len().next_multiple_of(512), b' ');
    bytes.extend(Sha256::digest(&bytes));
    bytes.chunks(PIECE as usize).nth(piece as usize).unwrap_or_default().to_vec()
}

impl Etcd {
    /// Whether the members take this machine's data for their own cluster's.
    pub(super) fn takes(&self, machine: &Machine) -> bool {
        machine.files.get(ETCD_DATA_PATH).is_none_or(|data| data.text == self.token)
    }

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
    pub(super) fn receive_snapshot(&mut self, address: &str, seed: &Seed) -> Result<()> {
        let bytes = std::fs::read(&seed.file).unwrap();
        let bytes = &bytes[seed.offset as usize..][..seed.blob.size as usize];
        if Digest::of(bytes) != seed.blob.digest {
            return Err(Error::failed("the snapshot did not arrive whole"));
        }
        self.at(address).write(UPLOADED, String::from_utf8_lossy(&bytes[..512]).trim());
        Ok(())
    }

    pub(super) fn change_data(&mut self, address: &str, action: &DataAction) -> Result<()> {
        let (machine, etcd) = (self.machines.get_mut(address).unwrap(), &mut self.etcd);
        let stopped = ["etcd.service", "kube-apiserver.service"].iter().all(|unit| machine.process(unit).is_none());
        match action {
            DataAction::Save(_) if machine.process("etcd.service").is_none() => {
                return Err(Error::failed("exit status 1").evidence("context deadline exceeded"));
            }
            DataAction::Save(path) => {
                machine.write(path, etcd.snapshots.len().to_string() + &" ".repeat(etcd.padding));
                etcd.snapshots.push(self.api.clone());
            }
            DataAction::Unpack { tool, peers, token, .. } => {
                let tool = &machine.store[tool.as_ref().unwrap()];
                if tool.contains("etcdctl 3.6") || tool.contains(super::CRASHES) {
                    return Err(Error::failed("exit status 1").evidence("this etcdctl cannot restore"));
                }
                let number = machine.files.remove(UPLOADED).unwrap().text;
                machine.write(UNPACKED, format!("{token} {number} {peers}"));
            }
            DataAction::Supersede => {
                assert!(stopped, "{address} had its data moved from under a running service");
                let aside = format!("/var/lib/etcd/superseded-{}", self.log.len());
                let data = machine.files.remove(ETCD_DATA_PATH);
                machine.files.extend(data.map(|data| (aside, data)));
            }
            DataAction::Plant => {
                assert!(stopped && !machine.files.contains_key(ETCD_DATA_PATH), "{address} still has its old data");
                let unpacked = machine.files.remove(UNPACKED).unwrap().text;
                let [token, number, peers] = Vec::from_iter(unpacked.split(' '))[..] else { panic!("{unpacked}") };
                machine.write(ETCD_DATA_PATH, token);
                if etcd.token != token {
                    let snapshots = std::mem::take(&mut etcd.snapshots);
                    self.api = snapshots[number.parse::<usize>().unwrap()].clone();
                    *etcd = Etcd { token: token.to_owned(), outage: etcd.outage, snapshots, ..Etcd::default() };
                    peers
                        .split(',')
                        .filter_map(|peer| peer.split_once('='))
                        .for_each(|(name, url)| etcd.enter(name, url));
                    etcd.members = etcd.peers.keys().cloned().collect();
                }
                let name = &machine.facts.hostname;
                assert!(
                    etcd.started.insert(name.clone()),
                    "{name} has been a member, and started from the snapshot again"
                );
            }
        }
        Ok(())
    }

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
