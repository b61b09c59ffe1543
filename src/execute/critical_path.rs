//! Finds the steps that a plan's run had to wait for: those of the turn that ended last, of the turn whose end let that
//! one start, and so on back to the beginning.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::plan::{Action, ApiAction, Step, Turn};
use crate::timeline::{Mark, Spent};

/// A wait for the lock or in a queue gets a mark only from this length on.
pub const NOTABLE_WAIT: Duration = Duration::from_millis(10);

/// What is known of the turns that have ended, by their indexes.
#[derive(Default)]
pub struct CriticalPath {
    marks: BTreeMap<usize, Vec<Mark>>,
    /// For each turn, the last of its predecessors to end.
    released_by: BTreeMap<usize, usize>,
    last: Option<usize>,
}

impl CriticalPath {
    /// Notes the end of a turn that ran, or was skipped and so has no marks.
    pub fn ended(&mut self, turn: usize, marks: Vec<Mark>, successors: &[usize]) {
        self.released_by.extend(successors.iter().map(|later| (*later, turn)));
        self.marks.insert(turn, marks);
        self.last = Some(turn);
    }

    pub fn marks(mut self) -> Vec<Mark> {
        let path = Vec::from_iter(std::iter::successors(self.last, |turn| self.released_by.get(turn).copied()));
        path.iter().rev().flat_map(|turn| self.marks.remove(turn).unwrap_or_default()).collect()
    }
}

/// The marks for `steps`, which went in one request from `began` until now, and stood in a host's queue for `queued`.
pub fn marks(turn: &Turn, steps: &[Step], is_undo: bool, began: Instant, queued: Duration) -> Vec<Mark> {
    let shown = Vec::from_iter(steps.iter().filter(|step| !step.action.is_bookkeeping()));
    let step = shown.last().copied().unwrap_or(&steps[0]);
    let (action, target) = step.action.describe();
    let more = if shown.len() > 1 { format!(", after {} more", shown.len() - 1) } else { String::new() };
    let what = format!("{}{action} {target}{more}", if is_undo { "undo: " } else { "" });
    let spent = match step.action {
        Action::Stage { .. } | Action::Upload(_) => Spent::Transfer,
        Action::Gate(_)
        | Action::Guard(_)
        | Action::Await { .. }
        | Action::AwaitGone { .. }
        | Action::Until { .. }
        | Action::DnsGate(_)
        | Action::NetworkCheck(_)
        | Action::Machine(_)
        | Action::Reboot { .. }
        | Action::Api(ApiAction::Drain { .. } | ApiAction::Evict { .. } | ApiAction::Promote { .. }) => Spent::Waiting,
        Action::Host(_) | Action::Api(_) | Action::Helm(_) | Action::Hook(_) | Action::SaveInventory => Spent::Work,
    };
    let mark = |at, what, spent| Mark { at, host: turn.host.clone(), what, spent };
    if spent != Spent::Work || queued < NOTABLE_WAIT {
        return vec![mark(began, what, spent)];
    }
    let queue = mark(began, "another step on the host".to_owned(), Spent::Waiting);
    vec![queue, mark(began + queued.min(began.elapsed()), what, spent)]
}
