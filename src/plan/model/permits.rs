//! Tells whether one plan is only what is left of another. The two cannot be compared step by step: a run that stopped
//! leaves other reasons, batches and gates, and shorter lists of packages and objects. So each step is broken into the
//! permits that it needs, and approving a plan grants those of all its steps.

use std::collections::BTreeSet;

use serde_json::json;

use super::effect::Effect;
use super::step::{Action, ApiAction, HostAction, Plan, Step, Turn, Verb};
use crate::names::Digest;
use crate::plan::HelmAction;
use crate::probe::KUBELET_JOINING_PATH;
use crate::probe::cluster::Owned;

/// The hexadecimal digits that are kept of a permit's digest, so that a large cluster's permits fit in one probe.
const DIGITS: usize = 16;
const JOIN: &str = "join as a node";

impl Plan {
    /// All that approving this plan permits, as digests.
    pub fn permits(&self) -> BTreeSet<String> {
        let granted = self.turns_and_steps().flat_map(|(turn, step)| {
            needs(turn, step).into_iter().chain(implies(&step.action)).map(|words| permit(turn, &words))
        });
        granted.collect()
    }

    /// The steps that need anything beyond `permits`, each with its turn.
    pub fn beyond<'a>(&'a self, permits: &BTreeSet<String>) -> Vec<(&'a Turn, &'a Step)> {
        let lacks = |turn, step| needs(turn, step).iter().any(|words| !permits.contains(&permit(turn, words)));
        self.turns_and_steps().filter(|(turn, step)| lacks(turn, step)).collect()
    }

    fn turns_and_steps(&self) -> impl Iterator<Item = (&Turn, &Step)> {
        self.turns.iter().flat_map(|turn| turn.steps().map(move |step| (turn, step)))
    }
}

fn permit(turn: &Turn, words: &str) -> String {
    Digest::of(json!([turn.host, words]).to_string()).as_str()[..DIGITS].to_owned()
}

fn interruption(unit: &str) -> String {
    format!("interrupt {unit}")
}

fn expulsion(peer_url: &str) -> String {
    format!("expel {peer_url}")
}

/// What a run that stops near this action may leave to be done, beyond the action itself.
fn implies(action: &Action) -> Vec<String> {
    match action {
        // Once a first install has founded the cluster, the nodes that are left join it as newcomers do.
        Action::Host(HostAction::Unit(Verb::Start, unit)) if unit == "kubelet.service" => {
            vec![interruption(unit), JOIN.to_owned()]
        }
        // A unit owes a restart if the run stopped before it had noted the start.
        Action::Host(HostAction::Unit(Verb::Start | Verb::Restart, unit)) => vec![interruption(unit)],
        // A learner that never started is taken out, and added again.
        Action::Api(ApiAction::AddLearner { peer_url, .. }) => vec![expulsion(peer_url)],
        _ => Vec::new(),
    }
}

/// What a step needs on its turn's host, in words. An action that is not listed here needs a permit for exactly itself.
fn needs(turn: &Turn, step: &Step) -> Vec<String> {
    let mut needs = match &step.action {
        // These only wait, test, keep copies, or tidy up after kpush itself.
        Action::Gate(_)
        | Action::Guard(_)
        | Action::Await { .. }
        | Action::AwaitGone { .. }
        | Action::Until { .. }
        | Action::NetworkCheck(_)
        | Action::Api(ApiAction::Uncordon(_) | ApiAction::OweHooks(_) | ApiAction::MarkHooks { .. })
        | Action::Host(
            HostAction::Keep { .. }
            | HostAction::Archive { .. }
            | HostAction::Preserve(_)
            | HostAction::Discard(_)
            | HostAction::DaemonReload
            | HostAction::LoadUnits(_),
        ) => Vec::new(),
        // The revocation was approved when it was recorded.
        Action::Api(ApiAction::Unbind { .. }) => Vec::new(),
        Action::Host(HostAction::Write { path, .. } | HostAction::Remove(path)) if path == KUBELET_JOINING_PATH => {
            vec![JOIN.to_owned()]
        }
        // With no labels or taints to give, this step lifts the taint that a node joins with.
        Action::Api(ApiAction::Node { wanted, .. }) if *wanted == Owned::default() => vec![JOIN.to_owned()],
        Action::Hook(run) => vec![format!("hooks {}", run.family)],
        // A member is known by its URL only until its first start.
        Action::Api(ApiAction::RemoveMember { name, .. }) if name.starts_with("https://") => vec![expulsion(name)],
        // A release's diff depends on how far Helm has got, and is missing until a master has Helm.
        Action::Helm(HelmAction::Install(install)) => {
            vec![format!("release {} {}", install.chart.release, install.chart.digest())]
        }
        Action::Host(HostAction::Unit(verb, unit)) if *verb != Verb::Stop => {
            let interrupts = *verb == Verb::Restart && step.effect(turn) != Effect::Harmless;
            [format!("keep {unit} running")].into_iter().chain(interrupts.then(|| interruption(unit))).collect()
        }
        Action::Host(HostAction::Packages { names, .. }) => names.iter().map(|it| format!("package {it}")).collect(),
        Action::Api(ApiAction::Apply { objects, .. }) => objects.iter().map(|it| format!("apply {it}")).collect(),
        action => {
            // The diff counts, since overwriting somebody's later edit of a file is not what was approved.
            let diff = action.diff().map(|diff| diff.digest());
            vec![json!([action.describe(), action.digest_input(), diff]).to_string()]
        }
    };
    needs.extend(step.losses.iter().map(|loss| format!("destroy {}", loss.what)));
    needs
}
