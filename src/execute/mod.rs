//! Runs a plan: every turn as soon as those that it waits for have ended. The executor may wait,
//! refuse or run a planned undo. It never invents a step.

mod api;
mod apply;
mod critical_path;
pub mod distribution;
mod dns_gate;
mod drain;
pub mod gate;
mod helm;
mod hook;
pub mod lease;
mod machines;
pub mod network_check;
pub mod reboot;
pub mod run_log;
mod shared_read;
pub mod survey;
pub mod turn;

use std::collections::{BTreeMap, BTreeSet};

use critical_path::CriticalPath;
pub use distribution::Distribution;
use futures::StreamExt as _;
use futures::stream::FuturesUnordered;
pub use turn::Executor;
use turn::Stop;

use crate::error::{Code, Error, Result};
use crate::event::Event;
use crate::host::Fleet;
use crate::names::HostName;
use crate::plan::{Action, HostAction, Step, Turn, hooks};
use crate::timeline::Spent;

/// How many hosts an interrupted run lists.
const LISTED: usize = 20;

impl<F: Fleet> Executor<'_, F> {
    /// Runs the whole plan. A failed turn stops the turns that need it and, if it is part of a rollout, every batch
    /// that has not started. All failures are reported together.
    pub async fn execute(&self) -> Result<()> {
        let turns = async {
            let outcome = self.turns().await;
            self.distribution.finish();
            outcome
        };
        tokio::join!(turns, self.distribution.close_when_finished()).0
    }

    async fn turns(&self) -> Result<()> {
        let turns = &self.plan.turns;
        self.announce();
        let mut waiting: Vec<usize> = turns.iter().map(|turn| turn.needs.union(&turn.follows).count()).collect();
        let mut successors: Vec<Vec<usize>> = vec![Vec::new(); turns.len()];
        for (id, turn) in turns.iter().enumerate() {
            turn.needs.union(&turn.follows).for_each(|earlier| successors[*earlier].push(id));
        }

        let mut succeeded = vec![false; turns.len()];
        let (mut errors, mut skipped) = (BTreeMap::new(), BTreeSet::new());
        // For each turn that an interrupt cut short or kept from starting, how many of its steps are done.
        let mut unfinished = BTreeMap::new();
        let (mut ungated, mut critical_path) = (Vec::new(), CriticalPath::default());
        let mut ready: Vec<usize> = (0..turns.len()).filter(|id| waiting[*id] == 0).collect();
        let mut running = FuturesUnordered::new();
        let stages = |id: &usize| turns[*id].steps().any(|step| matches!(step.action, Action::Stage { .. }));
        let mut staging: BTreeSet<usize> = (0..turns.len()).filter(stages).collect();
        loop {
            for id in ready.drain(..) {
                // A release that has failed on one host goes to no other, whatever its pool.
                let halted =
                    turns[id].batch.is_some() && errors.keys().any(|failed: &usize| turns[*failed].batch.is_some());
                let may_run = !halted && turns[id].needs.iter().all(|earlier| succeeded[*earlier]);
                running.push(async move { (id, if may_run { Some(self.turn(&turns[id]).await) } else { None }) });
            }
            let Some((id, mut ending)) = running.next().await else {
                break;
            };
            let marks = ending.as_mut().map(|ending| std::mem::take(&mut ending.marks));
            if self.events.timeline.is_on() {
                critical_path.ended(id, marks.unwrap_or_default(), &successors[id]);
            }
            ungated.extend(ending.as_ref().filter(|ending| ending.ungated).map(|_| &turns[id]));
            let stopping = self.events.interrupt.is_requested() || self.held_lock.ended().is_some();
            match ending.map(|ending| ending.outcome) {
                Some(Ok(())) => succeeded[id] = true,
                Some(Err(Stop::Failed(error))) => drop(errors.insert(id, error)),
                Some(Err(Stop::Interrupted(done))) => drop(unfinished.insert(id, done)),
                None if stopping => drop(unfinished.insert(id, 0)),
                None => drop(skipped.insert(id)),
            }
            if staging.remove(&id) && staging.is_empty() {
                self.distribution.finish();
            }
            for later in &successors[id] {
                waiting[*later] -= 1;
                ready.extend((waiting[*later] == 0).then_some(*later));
            }
        }

        self.events.timeline.extend(critical_path.marks());
        self.events.timeline.begin("releasing the lock", Spent::Work);

        let failed: BTreeSet<_> = errors.keys().map(|id| &turns[*id].host).collect();
        let left = skipped
            .iter()
            .map(|id| &turns[*id])
            .filter(|turn| !failed.contains(&turn.host) && turn.steps().any(|step| step.playbook != "record"));
        let left: BTreeSet<&str> = left.filter_map(|turn| turn.host.as_ref().map(HostName::as_str)).collect();
        let mut errors: Vec<Error> = errors.into_values().collect();
        if let Some(last) = errors.last_mut() {
            if !left.is_empty() {
                last.evidence
                    .push(format!("steps that waited for this were not run on {}", Vec::from_iter(left).join(", ")));
            }
            last.help.get_or_insert_with(|| {
                "remove the cause and run the command again: it goes on from where this run stopped".to_owned()
            });
        }
        errors.extend(self.what_is_left(&unfinished));
        if let Some(last) = errors.last_mut().filter(|_| !ungated.is_empty()) {
            last.evidence.push(self.what_is_ungated(&ungated));
        }
        let cordoned = Vec::from_iter(self.cordoned.take().iter().map(HostName::to_string));
        if let Some(last) = errors.last_mut().filter(|_| !cordoned.is_empty()) {
            last.evidence.push(format!("left cordoned: {}", cordoned.join(", ")));
        }
        Error::all(errors)
    }

    /// A line for the final error that names every host left changed with a gate still to pass, and the command that
    /// finishes them.
    fn what_is_ungated(&self, turns: &[&Turn]) -> String {
        let hosts: BTreeSet<&str> = turns.iter().filter_map(|turn| turn.host.as_ref()).map(HostName::as_str).collect();
        let steps = || turns.iter().flat_map(|turn| turn.steps());
        // A narrowed `kpush up` cannot be suggested for a reboot, a restore or an unsaved edit of the inventory, which
        // `up` knows nothing of, nor for a removal, which may need its flag.
        let needs_more = |step: &Step| {
            matches!(step.action, Action::Reboot { .. } | Action::Upload(_) | Action::SaveInventory)
                || matches!(step.action, Action::Host(HostAction::Stamp { stamp: None, .. }))
        };
        let hosts = Vec::from_iter(hosts);
        let command = if turns.iter().all(|turn| turn.batch.is_some()) && !self.plan.steps().any(needs_more) {
            let names = steps().map(|step| step.playbook.as_str()).filter(|name| *name != hooks::LABEL);
            let playbooks = Vec::from_iter(BTreeSet::from_iter(names));
            format!("`kpush up --limit {} --only {}`", hosts.join(","), playbooks.join(","))
        } else {
            "the same command".to_owned()
        };
        format!("left changed, with a gate still to pass: {}; {command} finishes that", hosts.join(", "))
    }

    /// The error for a run that was interrupted or lost the lock, which lists the steps left on each host. `unfinished`
    /// has the number of steps done in each turn that did not finish.
    fn what_is_left(&self, unfinished: &BTreeMap<usize, usize>) -> Option<Error> {
        let mut left: BTreeMap<&str, Vec<&Step>> = BTreeMap::new();
        let turns = unfinished.iter().map(|(id, done)| (&self.plan.turns[*id], *done));
        for (turn, done) in turns.filter(|(turn, _)| !turn.is_barrier()) {
            let place = turn.host.as_ref().map_or("the cluster", HostName::as_str);
            left.entry(place).or_default().extend(turn.steps().skip(done));
        }
        let mut lines = Vec::new();
        for (place, steps) in &left {
            let shown: Vec<&&Step> = steps.iter().filter(|step| !step.action.is_bookkeeping()).collect();
            lines.push(match shown.first().map(|step| step.action.describe()) {
                Some((action, target)) if shown.len() == 1 => format!("{place}: {action} {target}"),
                Some((action, target)) => format!("{place}: {action} {target}, and {} more", shown.len() - 1),
                None => format!("{place}: only bookkeeping"),
            });
        }
        let unlisted = lines.split_off(lines.len().min(LISTED)).len();
        lines.extend((unlisted > 0).then(|| format!("and steps on {unlisted} more hosts")));
        (!lines.is_empty()).then(|| {
            let error = match self.held_lock.ended().filter(|_| !self.events.interrupt.is_requested()) {
                Some(why) => why.evidence("it stopped with these steps left:"),
                None => Error::failed("interrupted, with these steps left").code(Code::Interrupted),
            };
            error.evidence(lines.join("\n")).help("run the command again: it goes on from where this run stopped")
        })
    }

    fn announce(&self) {
        let (mut hosts, mut cluster) = (BTreeMap::new(), 0);
        for turn in &self.plan.turns {
            *turn.host.clone().map_or(&mut cluster, |host| hosts.entry(host).or_default()) += turn.steps().count();
        }
        self.events.send(Event::Begin { hosts, cluster });
    }
}
