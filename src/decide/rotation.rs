//! Decides whether a rotation may go on, and what its next stage makes of the keys and the record.

use time::OffsetDateTime;

use super::Decided;
use crate::error::{Error, Result};
use crate::inventory::{Inventory, Role};
use crate::pki::keys::Keys;
use crate::pki::rotation::KeyName;
use crate::probe::HostState;
use crate::probe::cluster::ClusterState;
use crate::state::record::Record;
use crate::state::rotation::{Rotation, Stage};
use crate::state::stored::StoredState;
use crate::state::{Member, encryption};

/// Refuses unless every master that could use a key has answered, and is a full member of a cluster that serves.
pub fn check_masters(
    inventory: &Inventory,
    (stored, record): (&StoredState, &Record),
    members: &[Member<'_>],
    cluster: &ClusterState,
) -> Result<()> {
    if !record.founded || record.restoring.is_some() {
        return Err(Error::failed("an install or a restore has not finished").help("finish it, then rotate"));
    }
    let voters = Vec::from_iter(cluster.etcd.iter().flatten().filter(|it| !it.learner).map(|it| it.name.as_str()));
    let mut faults = Vec::new();
    for (name, _) in record.masters() {
        let fault = match members.iter().find(|member| member.name == *name).map(|member| member.state) {
            _ if record.maintenance.contains(name) => "is in maintenance",
            _ if record.leaving.contains(name) => "is being removed",
            None => "is not in the inventory",
            Some(None) => "did not answer",
            Some(Some(state)) if stored.supersedes(state) => "is from before the last restore",
            Some(Some(state)) if !state.stamps.contains_key("kube-controller-manager") => "has not finished joining",
            Some(_) if cluster.etcd.is_some() && !voters.contains(&name.as_str()) => "has no vote in etcd",
            Some(_) => continue,
        };
        faults.push(format!("{name} {fault}"));
    }
    let is_recorded = |id| members.iter().any(|member| member.id == id && record.hosts.contains_key(&member.name));
    let listed = inventory.hosts.iter().filter(|host| host.role == Role::Master && !is_recorded(host.id()));
    faults.extend(listed.map(|host| format!("{} has not joined", host.label())));
    let is_stranger = |name: &str| record.masters().all(|(master, _)| master.as_str() != name);
    let strangers = cluster.etcd.iter().flatten().filter(|member| is_stranger(&member.name));
    faults.extend(strangers.map(|member| format!("etcd's member {} is no master of the cluster", member.label())));
    faults.extend(cluster.etcd.is_none().then(|| "etcd does not answer".to_owned()));
    if faults.is_empty() {
        return Ok(());
    }
    let error = Error::failed("a rotation needs every master, as one that missed a stage would go on with the old key");
    Err(faults.iter().fold(error, Error::evidence).help(
        "bring each back and run `kpush up`, or take it out with `kpush remove-node`; then run the command again",
    ))
}

/// Refuses a master on which the operator has taken over the key, since kpush could not tell what needs the old one.
/// `units` are the texts of its API server's and its controller manager's units.
pub fn check_ownership(key: KeyName, keys: &Keys, state: &HostState, units: [&str; 2]) -> Result<()> {
    let [api_server, controller_manager] = units;
    let is_own = match key {
        KeyName::EncryptionKey => {
            [encryption::PATH, "https://127.0.0.1:2379"].iter().all(|value| api_server.contains(value))
                && ["--etcd-prefix", "--etcd-servers-overrides"].iter().all(|flag| !api_server.contains(flag))
        }
        KeyName::ServiceAccountKey => {
            api_server.contains("/etc/kubernetes/pki/sa.pub")
                && [api_server, controller_manager].iter().all(|unit| unit.contains("/etc/kubernetes/pki/sa.key"))
        }
    };
    if !is_own {
        return Err(Error::failed(format!("the control plane's flags override kpush's own for the {key}"))
            .help("kpush rotates only keys that it manages; see the flags under [components]"));
    }
    let file = state.lossy_text(encryption::PATH).filter(|_| key == KeyName::EncryptionKey);
    if file.is_some_and(|text| !encryption::is_own(&text, keys)) {
        return Err(Error::failed(format!("{} has keys or resources that kpush did not put there", encryption::PATH))
            .help("kpush rotates only a file that is wholly its own; rotate the keys in this one by hand"));
    }
    Ok(())
}

impl Decided {
    /// Moves the rotation of `key` to its next stage, or begins or ends it. Every master must have finished the present one.
    pub fn advance(&mut self, key: KeyName, now: OffsetDateTime) -> Result<()> {
        let at = |stage| Some(Rotation::at(key, stage));
        self.record.rotation = match (self.record.rotation.map(|it| it.stage), key) {
            (None, _) => {
                self.keys.add_spare(key)?;
                at(Stage::Trust)
            }
            (Some(Stage::Trust), _) => {
                self.keys.switch();
                at(Stage::Switch)
            }
            (Some(Stage::Switch), KeyName::ServiceAccountKey) => {
                Some(Rotation { key, stage: Stage::Wait, since: Some(now.unix_timestamp()) })
            }
            (Some(Stage::Switch | Stage::Wait), _) => {
                self.keys.drop_spare();
                at(Stage::Drop)
            }
            (Some(Stage::Drop), _) => None,
        };
        self.record.revision += 1;
        self.after_removals.rotation = self.record.rotation;
        Ok(())
    }
}
