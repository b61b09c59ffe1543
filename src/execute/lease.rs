//! The cluster's lock, which allows one writer at a time. A run takes a lease on each of its hosts, and every write
//! checks that lease on the host itself, so a run that has lost it cannot write again however long it has slept. A run
//! goes on only while it holds the leases of a majority of the masters.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::Notify;

use super::gate::Deadline;
use super::run_log::RunLog;
use crate::error::{Error, Kind, Result};
use crate::host::Writer;
use crate::host::fleet::{Claim, held_by};
use crate::interrupt::Interrupt;
use crate::inventory::HostId;
use crate::probe::Lease;

/// How often leases are renewed: a quarter of the minute after which `show_lease` in probe/read.sh calls one ended.
const HEARTBEAT: Duration = Duration::from_secs(15);
/// How long a run waits for masters that have stopped answering.
const SILENCE: Duration = Duration::from_secs(60);

/// A host on which the run needs a lease.
pub struct Leased {
    pub id: HostId,
    pub name: String,
    /// The lease that the probe found on the host, if any. Taking the lease fails if it has changed since.
    pub seen: Option<Lease>,
    /// How many masters make a majority if this host is a master, or None for a worker.
    pub majority: Option<usize>,
    /// Whether the run holds the lease from an earlier plan, and keeps it after this one.
    pub is_kept: bool,
}

/// Refuses a plan that was made while another run was writing.
pub fn check_free(hosts: &[Leased]) -> Result<()> {
    let mut live = hosts.iter().filter_map(|host| Some((host, host.seen.as_ref().filter(|lease| lease.live)?)));
    let Some((host, lease)) = live.next() else {
        return Ok(());
    };
    let has_ended = |host: &&Leased| host.seen.as_ref().is_some_and(|seen| seen.id == lease.id && !seen.live);
    let ended: Vec<usize> = hosts.iter().filter(has_ended).filter_map(|host| host.majority).collect();
    if ended.first().is_none_or(|majority| ended.len() < *majority) {
        return Err(held_by(&lease.holder));
    }
    Err(Error::locked(format!("{} is still busy with what an ended run left open: {}", host.name, lease.holder)).help(
        "wait for it with --lock-timeout; it frees itself within a minute, or when that run's command there ends",
    ))
}

/// The state of this run's lease on one host.
#[derive(Clone)]
enum Hold {
    /// The lease has not been taken yet, as when the host has not answered since the probe.
    Untaken,
    Held,
    /// The lease was taken, but the host did not answer the last heartbeat.
    Silent,
    /// Another run has taken the lease, so this run's plan for the host is stale for good.
    Lost(Error),
    /// The host's machine is being deleted, so its lease can be neither renewed nor taken by another run.
    GivenUp,
}

/// The lock as one run holds it: the state of its lease on each host.
pub struct HeldLock<'a, F> {
    fleet: &'a F,
    hosts: &'a [Leased],
    run: Lease,
    log: &'a RunLog,
    holds: RefCell<BTreeMap<HostId, Hold>>,
    /// Why the run must stop, once it must.
    end: RefCell<Option<Error>>,
    a_loss: Notify,
}

impl<'a, F: Writer> HeldLock<'a, F> {
    pub fn new(fleet: &'a F, hosts: &'a [Leased], run: Lease, log: &'a RunLog) -> Self {
        let holds = RefCell::new(hosts.iter().map(|host| (host.id, Hold::Untaken)).collect());
        Self { fleet, hosts, run, log, holds, end: RefCell::default(), a_loss: Notify::new() }
    }

    /// The id of this run's leases.
    pub fn id(&self) -> &str {
        &self.run.id
    }

    pub fn lease(&self) -> &Lease {
        &self.run
    }

    /// Whether the run has taken this host's lease, and has not lost it.
    pub fn has(&self, id: HostId) -> bool {
        matches!(self.holds.borrow().get(&id), Some(Hold::Held | Hold::Silent))
    }

    /// Stops renewing a host's lease while its machine is deleted, and for good unless the `deletion` fails.
    pub async fn give_up(&self, id: Option<HostId>, deletion: impl Future<Output = Result<()>>) -> Result<()> {
        let before =
            id.and_then(|id| Some((id, std::mem::replace(self.holds.borrow_mut().get_mut(&id)?, Hold::GivenUp))));
        deletion.await.inspect_err(|_| self.holds.borrow_mut().extend(before))
    }

    /// Takes the leases, renews them while `work` runs, and releases them. `work` is not cancelled when the lock is
    /// lost: it must check `ended` itself.
    pub async fn during(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let beat = async |host: &Leased| loop {
            tokio::time::sleep(HEARTBEAT).await;
            // The error can be dropped, since `claim` has already noted it in `holds`.
            self.claim(host).await.ok();
        };
        let first_line = self.log.first_line();
        let outcome = match tokio::join!(biased; self.take(), self.log.tell_unlocked(self.fleet, &first_line)).0 {
            Ok(()) => tokio::select! {
                biased;
                outcome = work => outcome,
                _ = async { tokio::join!(join_all(self.hosts.iter().map(beat)), std::future::pending::<()>()) } => Ok(()),
            },
            Err(error) => Err(error),
        };
        let last_line = self.log.last_line(&outcome);
        let releases = join_all(self.hosts.iter().map(|host| self.release(host, &last_line)));
        tokio::join!(biased; releases, self.log.tell_unlocked(self.fleet, &last_line));
        outcome
    }

    /// Ends the run on one host. The error can be dropped: a lease that cannot be released ends with the connection.
    async fn release(&self, host: &Leased, last_line: &str) -> Result<()> {
        let lines = self.log.owed_to(host.id).map(|owed| owed + last_line);
        match (self.has(host.id) && !host.is_kept, lines) {
            (true, Some(lines)) => self.fleet.lease_and_log(host.id, Claim::Release(&self.run), &lines).await.map(drop),
            (true, None) => self.fleet.lease(host.id, Claim::Release(&self.run)).await,
            // A run whose lock was broken has ended all the same.
            (false, Some(lines)) if self.is_lost(host.id) => self.fleet.log(host.id, &lines).await,
            (false, _) => Ok(()),
        }
    }

    async fn take(&self) -> Result<()> {
        let take = async |host: &Leased| match self.claim(host).await {
            Err(error) if error.kind == Kind::Unreachable => Ok(false),
            outcome => outcome.map(|()| true).map_err(|error| error.at(&host.name)),
        };
        // Of two runs that start together, one must win the first host outright, or each could block the other.
        let mut rest = self.hosts.iter();
        for host in rest.by_ref() {
            if take(host).await? {
                break;
            }
        }
        join_all(rest.map(take)).await.into_iter().try_for_each(|taken| taken.map(drop))?;
        self.check_majority(|hold| matches!(hold, Hold::Held)).map_err(|error| {
            error.evidence("nothing was changed").help("bring those masters back, and run the command again")
        })
    }

    fn hold(&self, id: HostId) -> Hold {
        // A host outside this run's list needs no lease, so it counts as held.
        self.holds.borrow().get(&id).cloned().unwrap_or(Hold::Held)
    }

    /// Takes or renews the lease on one host, and notes the outcome in `holds`.
    async fn claim(&self, host: &Leased) -> Result<()> {
        let claim = match self.hold(host.id) {
            Hold::Untaken => Claim::Take { run: &self.run, seen: host.seen.as_ref().map(|lease| lease.id.as_str()) },
            Hold::Held | Hold::Silent => Claim::Renew(&self.run),
            Hold::Lost(error) => return Err(error),
            Hold::GivenUp => return Ok(()),
        };
        let outcome = match claim {
            Claim::Take { .. } if host.majority.is_some() => {
                let copy = self.fleet.lease_and_log(host.id, claim, &self.log.first_line()).await;
                copy.map(|copy| self.log.has_begun_on(host.id, &copy))
            }
            _ => self.fleet.lease(host.id, claim).await,
        };
        match (&outcome, self.hold(host.id)) {
            (_, Hold::Lost(_) | Hold::GivenUp) => {}
            (Ok(()), _) => drop(self.holds.borrow_mut().insert(host.id, Hold::Held)),
            (Err(error), _) if error.kind == Kind::Locked => self.lose(host.id, error),
            // A host that is rebooting fails in many ways, and none of them gives the lease to another run.
            (Err(_), Hold::Held) => drop(self.holds.borrow_mut().insert(host.id, Hold::Silent)),
            (Err(_), _) => {}
        }
        outcome
    }

    /// Notes that another run has this host's lease, and ends this run if that costs it the majority of the masters.
    pub fn lose(&self, id: HostId, error: &Error) {
        self.holds.borrow_mut().insert(id, Hold::Lost(error.clone()));
        if let Err(error) = self.check_majority(|hold| !matches!(hold, Hold::Lost(_))) {
            self.end.borrow_mut().get_or_insert(error);
        }
        self.a_loss.notify_waiters();
    }

    /// Fails unless the leases of a majority of the masters satisfy `counts`. A run that was planned with fewer masters
    /// than a majority, such as a reset, needs all of the masters that it has.
    fn check_majority(&self, counts: impl Fn(&Hold) -> bool) -> Result<()> {
        let masters: Vec<&Leased> = self.hosts.iter().take_while(|host| host.majority.is_some()).collect();
        let need = masters.first().and_then(|master| master.majority).unwrap_or_default().min(masters.len());
        let missing: Vec<&&Leased> = masters.iter().filter(|master| !counts(&self.hold(master.id))).collect();
        let has = masters.len() - missing.len();
        if has >= need {
            return Ok(());
        }
        // The error is not `Locked`, which callers wait out: whoever took the lease meant this run to stop.
        let error = Error::failed(format!("this run needs the lock on {need} of the masters, and has it on {has}"));
        Err(missing.iter().fold(error, |error, master| match self.hold(master.id) {
            Hold::Lost(why) => error.evidence(format!("{}: {}", master.name, why.message)),
            _ => error.evidence(format!("{} does not answer", master.name)),
        }))
    }

    /// The reason why the run must start nothing more, or None while it may go on.
    pub fn ended(&self) -> Option<Error> {
        self.end.borrow().clone()
    }

    /// Waits until the run holds a majority of the masters' leases. Ends the run if that takes longer than `SILENCE`.
    pub async fn await_majority(&self, interrupt: &Interrupt) {
        let deadline = Deadline::new(SILENCE).until(interrupt);
        while let (None, Err(error)) =
            (self.ended(), self.check_majority(|hold| matches!(hold, Hold::Held | Hold::GivenUp)))
        {
            if !deadline.again().await {
                self.end.borrow_mut().get_or_insert(error);
            }
        }
    }

    /// Fails unless the run may write to this host. If the host was unreachable at the start, its lease is taken now.
    pub async fn secure(&self, id: HostId) -> Result<()> {
        match self.hold(id) {
            Hold::Held | Hold::Silent | Hold::GivenUp => Ok(()),
            Hold::Lost(error) => Err(error),
            Hold::Untaken => match self.hosts.iter().find(|host| host.id == id) {
                Some(host) => self.claim(host).await,
                None => Ok(()),
            },
        }
    }

    pub fn is_lost(&self, id: HostId) -> bool {
        matches!(self.hold(id), Hold::Lost(_))
    }

    /// Waits until another run has taken this host's lease, and returns the error that says so.
    pub async fn loss_of(&self, id: HostId) -> Error {
        self.after_a_loss(|| if let Hold::Lost(error) = self.hold(id) { Some(error) } else { None }).await
    }

    async fn after_a_loss(&self, found: impl Fn() -> Option<Error>) -> Error {
        loop {
            if let Some(error) = found() {
                return error;
            }
            self.a_loss.notified().await;
        }
    }
}

/// Runs `work` under the lock, and cancels it if the lock is lost. Use it only for work that leaves nothing half
/// changed when it is cancelled.
pub async fn hold(
    fleet: &impl Writer,
    hosts: &[Leased],
    run: &Lease,
    log: &RunLog,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let held_lock = HeldLock::new(fleet, hosts, run.clone(), log);
    let work = async {
        tokio::select! {
            outcome = work => outcome,
            error = held_lock.after_a_loss(|| held_lock.ended()) => Err(error),
        }
    };
    held_lock.during(work).await
}
