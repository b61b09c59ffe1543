//! Decides whether a rotation may go on, and what its next stage makes of the keys and the record.

use time::OffsetDateTime;

use super::Decided;
use crate::error::{Error, Result};
use crate::inventory::{Inventory, Role};
use crate::pki::keys::Keys;
use crate::pki::rotation::KeyName::{
    self, EncryptionKey, EtcdAuthority, FrontProxyAuthority, KubernetesAuthority, ServiceAccountKey,
};
use crate::playbook::pods;
use crate::probe::HostState;
use crate::probe::cluster::ClusterState;
use crate::state::record::Record;
use crate::state::rotation::{Rotation, Stage};
use crate::state::stored::StoredState;
use crate::state::{Member, encryption};

/// Refuses unless every host that needs `key` has answered, and every master is a full member of a cluster that serves.
pub fn check_hosts(
    key: KeyName,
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
        return if key.has(KubernetesAuthority) { check_workers(record, members) } else { Ok(()) };
    }
    let error = Error::failed("a rotation needs every master, as one that missed a stage would go on with the old key");
    Err(faults.iter().fold(error, Error::evidence).help(
        "bring each back and run `kpush up`, or take it out with `kpush remove-node`; then run the command again",
    ))
}

/// Refuses while a worker that may have pods could not be told of the new authority. One in maintenance has none.
fn check_workers(record: &Record, members: &[Member<'_>]) -> Result<()> {
    let workers =
        record.hosts.iter().filter(|(name, host)| host.role == Role::Worker && !record.maintenance.contains(*name));
    let faults = Vec::from_iter(workers.filter_map(|(name, _)| match members.iter().find(|it| it.name == *name) {
        None => Some(format!("{name} is not in the inventory; is your checkout current?")),
        Some(member) => member.state.is_none().then(|| format!("{name} did not answer")),
    }));
    if faults.is_empty() {
        return Ok(());
    }
    let error = Error::failed("this rotation needs every worker, as one that missed a stage would lose the API");
    Err(faults.iter().fold(error, Error::evidence).help(
        "bring each back, put it aside with `kpush maintenance start`, or take it out with `kpush remove-node`; then run the command again",
    ))
}

const API_SERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";
const ETCD: &str = "etcd";

/// For each key, the components and files that name it on hosts, each with a setting and the value that a rotation counts on.
const SETTINGS: &[(KeyName, &str, &str, &str)] = &[
    (EncryptionKey, API_SERVER, "--encryption-provider-config", encryption::PATH),
    (EncryptionKey, API_SERVER, "--etcd-servers", "https://127.0.0.1:2379"),
    (ServiceAccountKey, API_SERVER, "--service-account-key-file", "/etc/kubernetes/pki/sa.pub"),
    (ServiceAccountKey, API_SERVER, "--service-account-signing-key-file", "/etc/kubernetes/pki/sa.key"),
    (ServiceAccountKey, CONTROLLER_MANAGER, "--service-account-private-key-file", "/etc/kubernetes/pki/sa.key"),
    (KubernetesAuthority, API_SERVER, "--client-ca-file", "/etc/kubernetes/pki/ca.crt"),
    (KubernetesAuthority, API_SERVER, "--kubelet-certificate-authority", "/etc/kubernetes/pki/ca.crt"),
    (KubernetesAuthority, CONTROLLER_MANAGER, "--root-ca-file", "/etc/kubernetes/pki/ca.crt"),
    (KubernetesAuthority, CONTROLLER_MANAGER, "--cluster-signing-cert-file", "/etc/kubernetes/pki/signing-ca.crt"),
    (KubernetesAuthority, "/etc/kubernetes/kubelet.yaml", "clientCAFile", "/etc/kubernetes/pki/ca.crt"),
    (EtcdAuthority, API_SERVER, "--etcd-cafile", "/etc/kubernetes/pki/etcd/ca.crt"),
    (EtcdAuthority, ETCD, "--trusted-ca-file", "/etc/kubernetes/pki/etcd/ca.crt"),
    (EtcdAuthority, ETCD, "--peer-trusted-ca-file", "/etc/kubernetes/pki/etcd/ca.crt"),
    (FrontProxyAuthority, API_SERVER, "--requestheader-client-ca-file", "/etc/kubernetes/pki/front-proxy-ca.crt"),
];

/// Refuses a host on which the operator has taken over the key, since kpush could not tell what needs the old one.
pub fn check_ownership(key: KeyName, keys: &Keys, state: &HostState) -> Result<()> {
    let help = "kpush rotates only keys that it manages: take any such setting out of [components], and run `kpush up`";
    let read = |place: &str| {
        let paths = if place.starts_with('/') { vec![place.to_owned()] } else { pods::definitions(place).into() };
        paths.into_iter().find_map(|path| Some((state.text(&path)?, path)))
    };
    for (_, place, setting, value) in SETTINGS.iter().filter(|(part, ..)| key.has(*part)) {
        let is_own = |line: &str| line.split_once(setting).is_some_and(|(_, rest)| rest.contains(value));
        if let Some((_, path)) = read(place).filter(|(text, _)| !text.lines().any(is_own)) {
            return Err(Error::failed(format!("{path} does not set {setting} to {value}")).help(help));
        }
    }
    let mut moves = ["--etcd-prefix", "--etcd-servers-overrides"].into_iter().filter(|_| key == EncryptionKey);
    if let Some((text, path)) = read(API_SERVER)
        && let Some(flag) = moves.find(|flag| text.contains(flag))
    {
        return Err(Error::failed(format!("{path} has {flag}, which may keep Secrets elsewhere")).help(help));
    }
    let file = state.lossy_text(encryption::PATH).filter(|_| key == EncryptionKey);
    if file.is_some_and(|text| !encryption::is_own(&text, keys)) {
        return Err(Error::failed(format!("{} has keys or resources that kpush did not put there", encryption::PATH))
            .help("kpush rotates only a file that is wholly its own; rotate the keys in this one by hand"));
    }
    Ok(())
}

impl Decided {
    /// Moves the rotation of `key` to its next stage, or begins or ends it. Every host must have finished the present one.
    /// `clock` is the Unix time on a master.
    pub fn advance(&mut self, key: KeyName, now: OffsetDateTime, clock: i64) -> Result<()> {
        let at = |stage| Some(Rotation::at(key, stage));
        let paused = Some(Rotation { key, stage: Stage::Wait, since: Some(clock) });
        self.record.rotation = match (self.record.rotation.map(|it| it.stage), key.is_authority()) {
            (None, _) => {
                self.keys.add_spares(key, now)?;
                at(Stage::Trust)
            }
            (Some(Stage::Trust), true) => {
                self.keys.pause(clock);
                paused
            }
            (Some(Stage::Trust), false) | (Some(Stage::Wait), true) => {
                self.keys.switch();
                at(Stage::Switch)
            }
            (Some(Stage::Switch), _) if key == ServiceAccountKey => paused,
            (Some(Stage::Switch | Stage::Wait), _) => {
                self.keys.drop_spares();
                at(Stage::Drop)
            }
            (Some(Stage::Drop), _) => None,
        };
        self.record.revision += 1;
        self.after_removals.rotation = self.record.rotation;
        Ok(())
    }
}
