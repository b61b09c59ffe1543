//! Writes one run into the masters' log of runs. Under the lock, its lines travel with the leases: taking a master's
//! lease says that the run has begun and brings back that master's log, and releasing it says how the run ended and
//! adds what the master lacks. A log that cannot be written never stops a run, which may be the one that frees the disk.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use futures::future::join_all;

use crate::error::{Code, Result};
use crate::host::Writer;
use crate::inventory::HostId;
use crate::state::runs::{Ending, Log, Run};

pub struct RunLog {
    run: Run,
    /// Whether the command goes on after this lock, and so will say itself how it ended.
    is_part: bool,
    /// The masters that are told without a lease, since the run locks none.
    unlocked: Vec<HostId>,
    /// The lines of every copy that has been seen.
    all: RefCell<Log>,
    /// What each master had once the run had begun there.
    copies: RefCell<BTreeMap<HostId, Log>>,
}

pub fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

pub fn ending<T>(outcome: &Result<T>) -> Ending {
    match outcome {
        Ok(_) => Ending::Succeeded,
        Err(error) if error.code == Code::Interrupted => Ending::Interrupted,
        Err(_) => Ending::Failed,
    }
}

pub fn last_line(run: &Run, result: Ending) -> String {
    Run { result, ended: Some(now()), ..run.clone() }.line()
}

/// The users as whom kpush is logged in to these hosts.
pub fn logins(fleet: &impl Writer, hosts: impl IntoIterator<Item = HostId>) -> String {
    Vec::from_iter(BTreeSet::from_iter(hosts.into_iter().filter_map(|id| fleet.login(id)))).join(",")
}

/// Gives the lines to each of the masters, and returns whether any took them.
pub async fn tell(fleet: &impl Writer, masters: &[HostId], lines: &str) -> bool {
    join_all(masters.iter().map(|id| fleet.log(*id, lines))).await.iter().any(Result::is_ok)
}

impl RunLog {
    pub fn new(run: Run, is_part: bool, unlocked: Vec<HostId>) -> Self {
        Self { run, is_part, unlocked, all: RefCell::default(), copies: RefCell::default() }
    }

    /// Adds lines that the masters may lack, as those of a backup.
    pub fn inherit(&self, log: &Log) {
        self.all.borrow_mut().add(log.text().as_bytes());
    }

    /// All that the masters had when their leases were taken.
    pub fn text(&self) -> String {
        self.all.borrow().text()
    }

    pub(super) fn first_line(&self) -> String {
        self.run.line()
    }

    pub(super) fn has_begun_on(&self, master: HostId, copy: &[u8]) {
        self.all.borrow_mut().add(copy);
        self.copies.borrow_mut().insert(master, Log::of(copy));
    }

    /// How the run ended, or nothing if the command goes on.
    pub(super) fn last_line(&self, outcome: &Result<()>) -> String {
        if self.is_part { String::new() } else { last_line(&self.run, ending(outcome)) }
    }

    /// The lines that this master lacks, or None if the run has not begun there.
    pub(super) fn owed_to(&self, master: HostId) -> Option<String> {
        Some(self.all.borrow().beyond(self.copies.borrow().get(&master)?))
    }

    pub(super) async fn tell_unlocked(&self, fleet: &impl Writer, lines: &str) {
        tell(fleet, &self.unlocked, lines).await;
    }
}
