//! What one try of the model test does, as data. A script is printed and read as one line of JSON for its start and
//! one for each step.

use serde::{Deserialize, Serialize};

use crate::pki::rotation::KeyName;

pub type Script = super::seeds::Script<Start, Step>;

/// The cluster that a script begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Start {
    /// m1, w1 and w2.
    OneMaster,
    /// m1 to m3, which also run pods.
    ThreeMasters,
    /// m1 to m3, w1 and w2, in dual stack. m1 was once the only master, and there is a copy of its disk from then.
    Grown,
    /// The hosts of `Grown`, with static pods and IPv4 alone.
    StaticPods,
    /// m1 and w1, on which kpush has not run yet.
    Bare,
}

/// The hosts that a script can name. Those that are not in the cluster are bare, except for `M9`, on which a restore
/// of the cluster was once rehearsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Host {
    M1,
    M2,
    M3,
    M4,
    M9,
    W1,
    W2,
    W3,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    Run(Run),
    Edit(Edit),
    Fault(Fault),
    /// The operator does what the last error advised.
    Advice,
    /// The colleague's folder becomes a copy of the operator's.
    Pull,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub act: Act,
    /// An edit of the operator's folder just before the command.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub edit: Option<Edit>,
    /// The command is given from the colleague's folder, which may be stale.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
    /// Each comes after this many actions, so 0 is at the prompt.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<(u8, Fault)>,
    /// It is killed after this many actions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kill: Option<u8>,
    /// After this many tenths of a second, the laptop sleeps for 100 seconds, which is longer than a lease lasts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nap: Option<u8>,
    /// After this many seconds, the colleague gives a command too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rival: Option<(u8, Act)>,
}

/// A kpush command.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Act {
    #[default]
    Up,
    Limit(Host),
    /// `up --only etcd,control-plane`.
    ControlPlane,
    /// One round of `kpush watch`.
    Watch,
    Add(Host),
    Remove(Host),
    RemoveDead(Host),
    Upgrade(Release),
    /// `upgrade kubernetes --limit`, to the next minor.
    UpgradeWithin(Host),
    StartMaintenance(Host),
    EndMaintenance(Host),
    Rollback,
    Reboot,
    Renew,
    Defrag,
    /// `rotate`, as far as its pause.
    Rotate(KeyName),
    /// `rotate --finish`.
    Finish(KeyName),
    /// `credentials revoke --shared`.
    Revoke,
    Backup,
    /// Of the last backup that was taken.
    Restore,
    Unlock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Release {
    Containerd,
    BadContainerd,
    Etcd,
    BadEtcd,
    KubernetesPatch,
    KubernetesMinor,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Edit {
    Flag(Service, Quality),
    /// A flag for etcd or the API server, with a playbook of the user's that joins that rollout.
    SharedRollout(Service),
    /// A playbook whose file is an input of this service.
    Input(Service, Quality),
    /// A playbook with a service of its own.
    Daemon(Quality),
    /// A playbook with a command.
    Command,
    /// A playbook with a user, a directory and a unit, which reboots every host.
    Driver(Quality),
    DeletePlaybooks,
    /// An add-on with a StatefulSet and a Secret that has this value.
    Addon(u8),
    /// The add-on without its Secret, as in half of a checkout.
    HalfAddon,
    DeleteAddon,
    /// A chart with a Secret and a claim, whose pods are of this quality.
    Chart(Quality),
    /// The same chart with values that leave out the claim.
    ChartWithoutClaim,
    Budget(u8),
    /// Hooks that take each host out of a balancer and put it back.
    Hooks,
    /// The floating address with this last byte, or none.
    Vip(Option<u8>),
    /// Moves a worker from the pool `web` to the pool `spare`.
    ChangePool(Host),
    /// Takes a host out of the inventory by hand.
    Unlist(Host),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    Etcd,
    ApiServer,
    Kubelet,
}

/// What a change does to the service that reads it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Quality {
    Good(u8),
    Crashes,
    Hangs,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    /// SSH is refused for this many seconds.
    Refuse(Host, u8),
    Off(Host),
    /// The host is switched off and on.
    PowerCut(Host),
    Stop(Host, Service),
    /// kubectl fails on this master, although its API server is well.
    Blind(Host),
    /// A partition cuts this host's etcd off from the others.
    Isolate(Host),
    /// The next Helm dies halfway.
    HelmDies,
    /// Every fault above ends.
    Calm,
    /// A copy of the host's disk is taken.
    Image(Host),
    /// The last copy of the host's disk is put back.
    OldDisk(Host),
    Reinstall(Host),
    SwapAddresses(Host, Host),
    /// The master of another cluster gets this host's address.
    Stranger(Host),
}

impl Host {
    pub const ALL: [Self; 8] = [Self::M1, Self::M2, Self::M3, Self::W1, Self::W2, Self::W3, Self::M4, Self::M9];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|host| host.name() == name)
    }

    pub fn address(self) -> String {
        let name = self.name();
        format!("198.51.100.{}{}", if name.starts_with('m') { 1 } else { 2 }, &name[1..])
    }

    /// The host as the inventory lists it.
    pub fn entry(self) -> String {
        format!("{}={}", self.name(), self.address())
    }
}

impl Release {
    pub const ALL: [Self; 6] = [
        Self::Containerd,
        Self::BadContainerd,
        Self::Etcd,
        Self::BadEtcd,
        Self::KubernetesPatch,
        Self::KubernetesMinor,
    ];
}

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::ApiServer => "kube-apiserver",
            Self::Kubelet => "kubelet",
        }
    }
}

impl Step {
    /// This step without each part of its command in turn.
    pub fn each_without_a_part(&self) -> Vec<Self> {
        let Self::Run(run) = self else { return Vec::new() };
        let mut runs = vec![
            Run { rival: None, ..run.clone() },
            Run { nap: None, ..run.clone() },
            Run { kill: None, ..run.clone() },
            Run { edit: None, ..run.clone() },
            Run { stale: false, ..run.clone() },
            Run { act: Act::Up, ..run.clone() },
        ];
        for fault in 0..run.faults.len() {
            runs.push(run.clone());
            runs.last_mut().unwrap().faults.remove(fault);
        }
        runs.into_iter().filter(|it| it != run).map(Self::Run).collect()
    }
}
