//! What a script about machines is made of. Machines are named without the cluster's prefix, as `web-2`.

use serde::{Deserialize, Serialize};

use crate::host::simulated::Call;

pub type Script = crate::commands::tests::model::seeds::Script<Start, Step>;

/// The cluster that a script begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Start {
    /// masters-1, web-1 and web-2.
    OneMaster,
    /// masters-1 to masters-3, and web-1.
    ThreeMasters,
    /// No machine yet, and an inventory that asks for one master and one worker.
    Nothing,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Run(Run),
    Fault(Fault),
    /// The colleague's folder gets this count for a group, as if it were from another time.
    Stale(String, usize),
    /// The operator does the first thing that the last command advised.
    Advice,
}

/// A command, and all that happens to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub act: Act,
    /// Whether it is given in the colleague's folder.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kill: Option<Moment>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<(Moment, Fault)>,
    /// A command that is given in the other folder after this many seconds, and that waits for the lock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rival: Option<(u8, Act)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Act {
    #[default]
    Up,
    /// One run of `watch`.
    Watch,
    Scale(String, usize),
    /// A machine or a group.
    Replace(String),
    /// Machines, with spaces between them.
    Remove(String),
    RemoveDead(String),
    Destroy,
    StartMaintenance(String),
    EndMaintenance(String),
}

/// This many actions after the first whose line in the log has these words. An install has hundreds of actions, and a
/// plain number would seldom fall on the few that are about machines.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moment(pub String, pub u8);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    Off(String),
    NoSshd(String),
    /// Somebody deletes the machine at the provider.
    Vanish(String),
    /// A claim is bound to a volume on this node's own disk.
    Volume(String),
    /// This call fails once, after as many of its kind have succeeded.
    Provider(Call, u8),
    /// Every machine is on and answers again, and the provider is well.
    Calm,
}

impl Step {
    /// This step without each part of its command in turn.
    pub fn each_without_a_part(&self) -> Vec<Self> {
        let Self::Run(run) = self else { return Vec::new() };
        let runs = [
            Run { rival: None, ..run.clone() },
            Run { fault: None, ..run.clone() },
            Run { kill: None, ..run.clone() },
            Run { stale: false, ..run.clone() },
        ];
        runs.into_iter().filter(|it| it != run).map(Self::Run).collect()
    }
}
