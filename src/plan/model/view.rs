//! Describes a plan in words for the operator, with no secret in them. The plan's digest covers this description, and
//! also the content that the words leave out.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::json;
use sha2::{Digest as _, Sha256};

use super::effect::Effect;
use super::step::{Action, ApiAction, Guard, HostAction, Part, Plan, Recovery, Remains, Step, Turn, Verb};
use crate::names::{Digest, HostName};
use crate::plan::operations::reboot::When;
use crate::plan::{HelmAction, Resolver};
use crate::playbook::Phase;
use crate::probe::objects::ObjectName;
use crate::render::Visibility;
use crate::text::Text;

/// A plan as it is printed, as text or as JSON.
#[derive(Debug, Serialize)]
pub struct PlanView<'a> {
    pub digest: Digest,
    pub notes: &'a [String],
    pub unlisted: &'a [HostName],
    pub turns: Vec<TurnView<'a>>,
    pub steps: Vec<StepView<'a>>,
}

#[derive(Debug, Serialize)]
pub struct TurnView<'a> {
    pub host: Option<&'a HostName>,
    /// The turns that this one waits for, as indexes into `PlanView::turns`.
    pub after: Vec<usize>,
    pub batch: Option<&'a str>,
    pub disrupts: bool,
    /// Whether a failure of the turn puts back what the host had before.
    pub undoable: bool,
}

#[derive(Debug, Serialize)]
pub struct StepView<'a> {
    pub turn: usize,
    pub host: Option<&'a HostName>,
    pub playbook: &'a str,
    pub phase: Phase,
    pub action: &'static str,
    pub target: String,
    pub reason: &'a str,
    pub diff: Option<&'a Text>,
    pub effect: Effect,
    pub losses: Vec<LossView<'a>>,
}

#[derive(Debug, Serialize)]
pub struct LossView<'a> {
    pub what: &'a str,
    /// The flag that agrees to the loss, or None where the command itself does.
    pub flag: Option<String>,
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

impl Action {
    /// The action's name, and what it acts on.
    pub fn describe(&self) -> (&'static str, String) {
        match self {
            Self::Stage { label, .. } => ("stage", label.clone()),
            Self::Upload(_) => ("upload", "etcd's snapshot".to_owned()),
            Self::Host(action) => action.describe(),
            Self::Api(ApiAction::Apply { objects, .. }) => ("apply", list(objects.iter().map(ObjectName::of))),
            Self::Api(ApiAction::Prune(object, _)) => ("prune", object.to_string()),
            Self::Api(ApiAction::Patch(object, _)) => ("patch", object.to_string()),
            Self::Api(ApiAction::DropKeys(secret, keys)) => ("prune", format!("{} in {secret}", list(keys))),
            Self::Api(ApiAction::Node { name, .. }) => ("node", name.to_string()),
            Self::Api(ApiAction::Cordon(node)) => ("cordon", node.to_string()),
            Self::Api(ApiAction::Drain { node, .. }) => ("drain", node.to_string()),
            Self::Api(ApiAction::Evict { pod, .. }) => ("evict", pod.to_string()),
            Self::Api(ApiAction::Uncordon(node)) => ("uncordon", node.to_string()),
            Self::Api(ApiAction::OweHooks(node)) => ("mark", format!("{node} as owed after_ready")),
            Self::Api(ApiAction::MarkHooks { node, .. }) => ("mark", format!("{node} as past after_ready")),
            Self::Api(ApiAction::DeleteNode(node)) => ("delete", format!("Node {node}")),
            Self::Api(ApiAction::Unbind { what, .. }) => ("revoke", what.clone()),
            Self::Api(ApiAction::AddLearner { name, .. }) => ("join", format!("etcd member {name}")),
            Self::Api(ApiAction::Promote { name, .. }) => ("promote", format!("etcd member {name}")),
            Self::Api(ApiAction::RemoveMember { name, .. }) => ("expel", format!("etcd member {name}")),
            Self::Api(ApiAction::ReaddressMember { name, .. }) => ("readdress", format!("etcd member {name}")),
            Self::Api(ApiAction::RewriteSecrets { .. }) => ("rewrite", "every Secret".to_owned()),
            Self::Api(ApiAction::RestartPod { node, daemon_set }) => {
                ("restart", format!("{daemon_set}'s pod on {node}"))
            }
            Self::Gate(gate) if gate.units.is_empty() => match &gate.node {
                Some(node) => ("gate", format!("Node {}", node.name)),
                None => ("gate", list(&gate.checks)),
            },
            Self::Gate(gate) => ("gate", list(gate.units.keys())),
            Self::Guard(Guard::Masters { .. }) => ("guard", "the other masters".to_owned()),
            Self::Guard(Guard::OneHolder { address, .. }) => ("guard", format!("one holder of {address}")),
            Self::Guard(Guard::Pool { pool, .. }) => ("guard", format!("pool {pool}")),
            Self::Await { objects, .. } => ("gate", list(objects)),
            Self::AwaitGone { objects, .. } => ("gate", format!("the end of {}", list(objects))),
            Self::Until { awaited, .. } => ("gate", awaited.describe()),
            Self::DnsGate(gate) => match gate.resolver {
                Resolver::Trial(_) => ("gate", "a lookup at a trial pod".to_owned()),
                Resolver::Service(address) => ("gate", format!("a lookup at {address}")),
            },
            Self::Helm(action) => action.describe(),
            Self::Machine(action) => action.describe(),
            Self::Hook(run) => ("hook", run.describe()),
            Self::NetworkCheck(network_check) => {
                ("check", format!("pods on {}", list(BTreeSet::from_iter(&network_check.nodes))))
            }
            Self::Reboot { when: When::Always, .. } => ("reboot", "the host".to_owned()),
            Self::Reboot { when: When::Required, .. } => ("reboot", "the host, if required".to_owned()),
            Self::SaveInventory => ("save", "the inventory".to_owned()),
        }
    }

    /// Whether the action is only kpush's own housekeeping, which a printed plan shows only on request.
    pub fn is_bookkeeping(&self) -> bool {
        matches!(
            self,
            Self::Host(
                HostAction::Stamp { .. }
                    | HostAction::Keep { .. }
                    | HostAction::DaemonReload
                    | HostAction::LoadUnits(_)
            ) | Self::Api(ApiAction::OweHooks(_) | ApiAction::MarkHooks { .. })
        )
    }

    pub(super) fn diff(&self) -> Option<&Text> {
        match self {
            Self::Host(HostAction::Write { diff, .. } | HostAction::Block { diff, .. })
            | Self::Api(ApiAction::Apply { diff, .. }) => diff.as_ref(),
            Self::Helm(action) => action.diff(),
            _ => None,
        }
    }

    /// What the action does beyond its description, such as the digest of a file's content, for the plan's digest.
    pub(super) fn digest_input(&self) -> String {
        match self {
            Self::Stage { blob, .. } => blob.digest.to_string(),
            Self::Host(HostAction::Install { digest, .. } | HostAction::LoadImage { digest, .. }) => digest.to_string(),
            Self::Host(HostAction::Write { content, mode, owner, .. })
                if content.visibility != Visibility::Generated =>
            {
                format!("{mode} {owner} {}", content.text.digest())
            }
            Self::Host(HostAction::Block { content: Some(content), .. }) => content.text.digest().to_string(),
            Self::Host(action @ (HostAction::User { .. } | HostAction::Directory(..))) => format!("{action:?}"),
            // It may have a restore's epoch, which comes from the time.
            Self::Api(ApiAction::Unbind { .. }) => String::new(),
            Self::Api(action) => format!("{action:?}"),
            Self::Helm(HelmAction::Install(install)) => install.chart.digest(),
            Self::Machine(action) => action.digest_input(),
            Self::Hook(run) => run.family.to_string(),
            _ => String::new(),
        }
    }
}

impl HostAction {
    fn describe(&self) -> (&'static str, String) {
        let (name, target): (&str, &str) = match self {
            Self::Packages { names, .. } => return ("packages", list(names)),
            Self::Preserve(paths) => return ("preserve", list(paths)),
            Self::Sysctl { key, value } => return ("sysctl", format!("{key} = {value}")),
            Self::Verify { name, version, .. } => return ("verify", format!("{name} {version}")),
            Self::Archive { to, .. } => ("archive", to),
            Self::Module(name) => ("module", name),
            Self::SwapOff => ("swapoff", "all swap"),
            Self::Keep { playbook, .. } => ("keep", playbook),
            Self::Restore { playbook, .. } => ("restore", playbook),
            Self::Stamp { playbook, .. } => ("stamp", playbook),
            Self::Record { path, .. } => ("record", path),
            Self::Write { path, .. } | Self::Block { path, .. } => ("write", path),
            Self::Chmod { path, .. } => ("chmod", path),
            Self::Install { path, .. } => ("install", path),
            Self::Remove(path) => ("remove", path),
            Self::Run(shell) => ("run", &shell.command),
            Self::User { name, .. } => ("user", name),
            Self::DropUser { name, .. } => return ("remove", format!("the user {name}")),
            Self::Directory(path, _) => ("directory", path),
            Self::DropDirectory(path) => return ("remove", format!("{path}, if it is empty")),
            Self::Link { path, target } => return ("link", format!("{path} -> {target}")),
            Self::Delete(path) => ("delete", path),
            Self::DaemonReload | Self::LoadUnits(_) => ("daemon-reload", "systemd"),
            Self::LoadImage { label, .. } => ("load", label),
            Self::Pull(image) => ("pull", image),
            Self::Purge(daemon) => ("purge", daemon),
            Self::DropServiceRules => ("clean", "kube-proxy's rules"),
            Self::SetAsideEtcd => ("set-aside", "any old etcd data"),
            Self::Data(action) => action.describe(),
            Self::Space(action) => action.describe(),
            Self::HandOver(address) => return ("hand-over", address.to_string()),
            Self::StandBy(address) => return ("stand-by", address.to_string()),
            Self::Halt => ("halt", "any API server"),
            Self::Wipe(Remains::Keys) => ("wipe", "the cluster's keys"),
            Self::Wipe(Remains::Pods) => ("wipe", "the pods' folders and firewall rules"),
            Self::Wipe(Remains::Network { .. }) => ("wipe", "the pod network"),
            Self::Wipe(Remains::Etcd) => ("wipe", "etcd's data"),
            Self::Wipe(Remains::State) => ("wipe", "kpush's own state"),
            Self::GiveBack(_, unit) => ("give-back", unit),
            Self::Discard(digests) => return ("discard", list(digests.iter().map(Digest::short))),
            Self::Reboot => ("reboot", "the host"),
            Self::Unit(verb, unit) => (verb.name(), unit),
        };
        (name, target.to_owned())
    }
}

impl Verb {
    pub fn name(self) -> &'static str {
        match self {
            Self::Enable => "enable",
            Self::Start => "start",
            Self::Restart => "restart",
            Self::Reload => "reload",
            Self::Stop => "stop",
        }
    }
}

impl Plan {
    pub fn view(&self) -> PlanView<'_> {
        let (turns, steps) = (self.turns.iter().map(Turn::view).collect(), self.step_views().collect());
        PlanView { digest: self.digest(), notes: &self.notes, unlisted: &self.unlisted, turns, steps }
    }

    /// The view of each of `steps`, one at a time. All of a large plan's together take as much room as the plan.
    pub fn step_views(&self) -> impl Iterator<Item = StepView<'_>> {
        let numbered =
            self.turns.iter().enumerate().flat_map(|(number, turn)| turn.steps().map(move |step| (number, turn, step)));
        numbered.map(|(number, turn, step)| {
            let (action, target) = step.action.describe();
            StepView {
                turn: number,
                host: turn.host.as_ref(),
                playbook: &step.playbook,
                phase: step.phase,
                action,
                target,
                reason: &step.reason,
                diff: step.action.diff(),
                effect: step.effect(turn),
                losses: step.losses.iter().map(|loss| LossView { what: &loss.what, flag: loss.advice() }).collect(),
            }
        })
    }

    pub fn digest(&self) -> Digest {
        let mut hasher = Sha256::new_with_prefix("[");
        for (number, turn) in self.turns.iter().enumerate() {
            hasher.update(if number == 0 { "" } else { "," });
            hasher.update(json!(turn.view()).to_string());
        }
        hasher.update("]");
        for (view, step) in self.step_views().zip(self.steps()) {
            let StepView { turn, host, playbook, phase, action, target, reason, diff, effect, losses } = view;
            let (diff, input) = (diff.map(Text::digest), step.action.digest_input());
            let all = (turn, host, playbook, phase, action, target, reason, diff, input, effect, json!(losses));
            hasher.update(serde_json::to_vec(&all).expect("a view has only text keys"));
        }
        Digest::from_hasher(hasher)
    }
}

impl Turn {
    pub fn view(&self) -> TurnView<'_> {
        let undoes = |part: &Part| matches!(&part.on_failure, Recovery::Undo(steps) if steps.iter().any(restores));
        TurnView {
            host: self.host.as_ref(),
            after: self.needs.union(&self.follows).copied().collect(),
            batch: self.batch.as_deref(),
            disrupts: self.disrupts,
            undoable: self.parts.iter().any(undoes) || self.steps().any(rolls_back),
        }
    }
}

fn restores(step: &Step) -> bool {
    matches!(step.action, Action::Host(HostAction::Restore { .. }) | Action::Api(ApiAction::Apply { .. }))
}

fn rolls_back(step: &Step) -> bool {
    matches!(&step.action, Action::Helm(HelmAction::Install(install)) if install.history.deployed().is_some())
}
