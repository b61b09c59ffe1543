//! Adds to a plan what must come before a key is given up: the rewriting of Secrets, or the operator's consent.

use crate::pki::keys::Keys;
use crate::plan::{Action, ApiAction, HostAction, Loss, Part, Plan, Step, Turn};
use crate::playbook::Phase;
use crate::probe::KEYS_PATH;
use crate::state::encryption;

/// Makes the whole plan wait until etcd has every Secret under the key that is in use.
pub fn rewrite_first(plan: &mut Plan, keys: &Keys) {
    for turn in &mut plan.turns {
        turn.needs = turn.needs.iter().map(|id| id + 1).chain([0]).collect();
        turn.follows = turn.follows.iter().map(|id| id + 1).collect();
    }
    let action = ApiAction::RewriteSecrets { prefix: encryption::stored_prefix(keys) };
    let step = Step::new("rotation", Phase::Pki, action, "nothing in etcd may need the old key");
    plan.turns.insert(0, Turn { parts: vec![Part::plain(vec![step])], ..Turn::default() });
}

/// Adds `losses` to the first step that replaces a master's keys.
pub fn lose_with_keys(plan: &mut Plan, losses: impl IntoIterator<Item = Loss>) {
    let mut steps = plan.turns.iter_mut().flat_map(|turn| &mut turn.parts).flat_map(|part| &mut part.steps);
    if let Some(step) = steps.find(|it| matches!(it.action, Action::Host(HostAction::Record { path: KEYS_PATH, .. }))) {
        step.losses.extend(losses);
    }
}
