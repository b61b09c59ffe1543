//! Classifies what each step does to a cluster in use, and checks that the plan loses nothing without consent. `--yes`
//! agrees to a disruption. A loss needs a flag, or a command, that names what is lost.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::step::{Action, ApiAction, HostAction, Plan, Remains, Step, Turn, Verb};
use crate::error::{Code, Error, Result};
use crate::inventory::Moment;
use crate::plan::{MachineAction, SpaceAction};

/// What a step does to a cluster in use, from the least harm to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Harmless,
    /// The step stops or removes something that serves, but kpush can make it again from the inventory's folder.
    Disrupting,
    /// The step loses something that kpush cannot make again from the inventory's folder.
    Destroying,
}

/// The ways in which an operator agrees to a loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flag {
    DropAddon,
    DeleteData,
    TakeOver,
    Revert,
    Discard,
    Untrusted,
    UnmanagedPods,
    EmptyDirData,
    InvalidateTokens,
    IgnorePods,
    OldKeys,
    /// The command itself names the object, as `reset`, `restore` and `remove-node` do.
    Command,
}

/// Something that a step destroys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Loss {
    pub flag: Flag,
    /// The values of the flag that agree to this loss. Any one will do, and errors suggest the first. Empty if the flag
    /// takes no value.
    pub names: Vec<String>,
    /// What is lost, as a phrase for the operator. It holds no secret.
    pub what: String,
}

/// The losses that the operator has agreed to.
#[derive(Clone, Debug, Default)]
pub struct AllowedLosses(BTreeSet<(Flag, String)>);

impl Loss {
    pub fn new(flag: Flag, name: impl ToString, what: impl Into<String>) -> Self {
        Self { flag, names: vec![name.to_string()], what: what.into() }
    }

    pub fn revert(what: String) -> Self {
        Self::unnamed(Flag::Revert, what)
    }

    /// A loss whose flag takes no value.
    pub fn unnamed(flag: Flag, what: String) -> Self {
        Self { flag, names: Vec::new(), what }
    }

    /// The flag that agrees to this loss, as typed on the command line, or None if the command must name the object.
    pub fn advice(&self) -> Option<String> {
        let flag = match self.flag {
            Flag::DropAddon => "--drop-addon",
            Flag::DeleteData => "--delete-data",
            Flag::TakeOver => "--take-over",
            Flag::Revert => "--revert",
            Flag::Discard => "--discard",
            Flag::Untrusted => "--untrusted",
            Flag::UnmanagedPods => "--delete-unmanaged-pods",
            Flag::EmptyDirData => "--delete-emptydir-data",
            Flag::InvalidateTokens => "--invalidate-tokens",
            Flag::IgnorePods => "--ignore-pods",
            Flag::OldKeys => "--old-keys",
            Flag::Command => return None,
        };
        Some(self.names.first().map_or_else(|| flag.to_owned(), |name| format!("{flag} {name}")))
    }
}

impl AllowedLosses {
    /// Allows the losses that `flag` names. For a flag that takes no value, pass one empty name.
    pub fn grant<T: ToString>(&mut self, flag: Flag, names: impl IntoIterator<Item = T>) {
        self.0.extend(names.into_iter().map(|name| (flag, name.to_string().trim().to_lowercase())));
    }

    pub fn has(&self, flag: Flag, name: &str) -> bool {
        self.0.contains(&(flag, name.to_lowercase()))
    }

    pub fn allow(&self, loss: &Loss) -> bool {
        match loss.names.as_slice() {
            [] => self.has(loss.flag, ""),
            names => names.iter().any(|name| self.has(loss.flag, name)),
        }
    }
}

impl Action {
    /// The worst effect that this action can have. The matches have no wildcard, so that a new action cannot pass for
    /// harmless.
    fn worst(&self) -> Effect {
        match self {
            Self::Host(action) => action.worst(),
            Self::Api(action) => action.worst(),
            Self::Machine(MachineAction::Delete(_)) => Effect::Destroying,
            Self::Hook(run) if run.moment == Moment::BeforeDrain => Effect::Disrupting,
            Self::Hook(_) => Effect::Harmless,
            Self::Reboot { .. } | Self::Helm(_) => Effect::Disrupting,
            Self::Machine(MachineAction::Create { .. } | MachineAction::Await { .. }) => Effect::Harmless,
            Self::Stage { .. }
            | Self::Upload(_)
            | Self::Gate(_)
            | Self::Guard(_)
            | Self::Await { .. }
            | Self::AwaitGone { .. }
            | Self::Until { .. }
            | Self::DnsGate(_)
            | Self::NetworkCheck(_)
            | Self::SaveInventory => Effect::Harmless,
        }
    }
}

impl ApiAction {
    fn worst(&self) -> Effect {
        match self {
            Self::Apply { .. }
            | Self::Prune(..)
            | Self::Patch(..)
            | Self::DropKeys(..)
            | Self::Node { .. }
            | Self::Cordon(_)
            | Self::Drain { .. }
            | Self::Evict { .. }
            | Self::DeleteNode(_)
            | Self::Unbind { .. }
            | Self::RestartPod { .. }
            | Self::RemoveMember { .. } => Effect::Disrupting,
            Self::Uncordon(_)
            | Self::RewriteSecrets { .. }
            | Self::OweHooks(_)
            | Self::MarkHooks { .. }
            | Self::AddLearner { .. }
            | Self::Promote { .. }
            | Self::ReaddressMember { .. } => Effect::Harmless,
        }
    }
}

impl HostAction {
    fn worst(&self) -> Effect {
        match self {
            Self::Wipe(Remains::Keys | Remains::Pods | Remains::Etcd | Remains::State) => Effect::Destroying,
            Self::Wipe(Remains::Network { .. })
            | Self::Unit(Verb::Restart | Verb::Stop, _)
            | Self::GiveBack(..)
            | Self::Purge(_)
            | Self::DropServiceRules
            | Self::Run(_)
            | Self::HandOver(_)
            | Self::Halt
            | Self::Reboot
            | Self::SetAsideEtcd
            | Self::Space(SpaceAction::Compact | SpaceAction::Defragment)
            | Self::Data(_) => Effect::Disrupting,
            // A file that was there before kpush is preserved first, and comes back when kpush's is removed.
            Self::Write { .. }
            | Self::Block { .. }
            | Self::Install { .. }
            | Self::Chmod { .. }
            | Self::Remove(_)
            | Self::Link { .. }
            | Self::Delete(_)
            | Self::User { .. }
            | Self::DropUser { .. }
            | Self::Directory(..)
            | Self::DropDirectory(_)
            | Self::Restore { .. }
            | Self::Unit(Verb::Enable | Verb::Start | Verb::Reload, _)
            | Self::Verify { .. }
            | Self::Space(SpaceAction::Verify | SpaceAction::Disarm)
            | Self::Packages { .. }
            | Self::Module(_)
            | Self::Sysctl { .. }
            | Self::StandBy(_)
            | Self::SwapOff
            | Self::Archive { .. }
            | Self::Preserve(_)
            | Self::Keep { .. }
            | Self::Stamp { .. }
            | Self::Record { .. }
            | Self::DaemonReload
            | Self::LoadUnits(_)
            | Self::LoadImage { .. }
            | Self::Pull(_)
            | Self::Discard(_) => Effect::Harmless,
        }
    }
}

impl Step {
    /// Adds `losses` to what this step destroys.
    pub fn losing(mut self, losses: impl IntoIterator<Item = Loss>) -> Self {
        self.losses.extend(losses);
        self
    }

    /// The step's effect within `turn`. An action that could disrupt is harmless if the turn stops nothing that serves.
    pub fn effect(&self, turn: &Turn) -> Effect {
        match self.action.worst() {
            _ if !self.losses.is_empty() => Effect::Destroying,
            Effect::Disrupting if !turn.disrupts => Effect::Harmless,
            effect => effect,
        }
    }
}

impl Plan {
    /// Whether the plan disrupts or destroys anything, in which case the operator must be asked first.
    pub fn disrupts(&self) -> bool {
        self.turns.iter().any(|turn| turn.disrupts || turn.steps().any(|step| step.effect(turn) != Effect::Harmless))
    }

    /// Refuses the plan unless `allowed` covers everything that it destroys.
    pub fn check_losses(&self, allowed: &AllowedLosses) -> Result<()> {
        let mut without_flag: BTreeMap<Option<String>, BTreeSet<String>> = BTreeMap::new();
        for step in self.steps() {
            if step.losses.is_empty() && step.action.worst() == Effect::Destroying {
                let (action, target) = step.action.describe();
                without_flag.entry(None).or_default().insert(format!("{action} {target}"));
            }
            for loss in step.losses.iter().filter(|loss| !allowed.allow(loss)) {
                without_flag.entry(loss.advice()).or_default().insert(loss.what.clone());
            }
        }
        if without_flag.is_empty() {
            return Ok(());
        }
        // The losses of keys have nothing to do with the folder.
        let mut refused = self.steps().flat_map(|step| &step.losses).filter(|loss| !allowed.allow(loss));
        let of_keys = |loss: &Loss| matches!(loss.flag, Flag::InvalidateTokens | Flag::IgnorePods | Flag::OldKeys);
        let (harm, advice) = match !without_flag.contains_key(&None) && refused.all(of_keys) {
            true => ("changes keys in a way that affects these", "to go on all the same"),
            false => (
                "destroys what the inventory's folder cannot make again",
                "if you did not expect this, check that your checkout is current; to go on and lose these",
            ),
        };
        let error = Error::failed(format!("the plan {harm}; nothing was changed")).code(Code::NeedsFlag);
        let error = without_flag.values().flatten().fold(error, Error::evidence);
        let flags: Vec<String> = without_flag.into_keys().flatten().collect();
        Err(match flags.is_empty() {
            true => error,
            false => error.help(format!("{advice}, pass {}", flags.join(" "))),
        })
    }
}
