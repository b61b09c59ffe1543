//! Says who runs what, for the log of runs: of a run under the lock, a command of several such runs, or one without it.

use super::lock;
use crate::error::Result;
use crate::event::{Events, Series};
use crate::execute::lease::Leased;
use crate::execute::run_log::{self, RunLog};
use crate::host::Writer;
use crate::inventory::{HostId, Inventory, Role};
use crate::state::runs::{Ending, Run};

fn masters(inventory: &Inventory) -> Vec<HostId> {
    inventory.hosts.iter().filter(|host| host.role == Role::Master).map(|host| host.id()).collect()
}

/// The command, as it begins now on these hosts.
pub fn begun(fleet: &impl Writer, hosts: impl IntoIterator<Item = HostId>, events: &Events) -> Run {
    Run {
        began: run_log::now(),
        id: lock::this_run().id,
        operator: lock::operator(),
        login: run_log::logins(fleet, hosts),
        command: events.command.words.clone(),
        result: Ending::Unfinished,
        ended: None,
    }
}

/// The log for a run that is about to take these leases.
pub fn under_lock(inventory: &Inventory, fleet: &impl Writer, leased: &[Leased], events: &Events) -> RunLog {
    let mut run = begun(fleet, leased.iter().map(|host| host.id), events);
    let mut series = events.command.series();
    match &*series {
        Series::None => {}
        Series::Open => *series = Series::Begun { began: run.began.clone(), id: run.id.clone() },
        Series::Begun { began, id } => (run.began, run.id) = (began.clone(), id.clone()),
    }
    let locks_a_master = leased.iter().any(|host| host.majority.is_some());
    RunLog::new(run, *series != Series::None, if locks_a_master { Vec::new() } else { masters(inventory) })
}

/// Does `work`, whose runs under the lock are logged as one, so that a kill between two of them is no success. Returns
/// its outcome, with the line that `close` must then write unless it never took the lock.
pub async fn as_one<T>(events: &Events, work: impl Future<Output = Result<T>>) -> (Result<T>, Option<Closing>) {
    *events.command.series() = Series::Open;
    let outcome = work.await;
    let closing = match std::mem::take(&mut *events.command.series()) {
        Series::Begun { began, id } => Some(Closing { began, id, result: run_log::ending(&outcome) }),
        _ => None,
    };
    (outcome, closing)
}

/// The end of a command of several runs, which the masters have not been told yet.
pub struct Closing {
    began: String,
    id: String,
    result: Ending,
}

impl Closing {
    pub async fn close(self, inventory: &Inventory, fleet: &impl Writer, events: &Events) {
        let Self { began, id, result } = self;
        let run = Run { began, id, ..begun(fleet, inventory.hosts.iter().map(|host| host.id()), events) };
        run_log::tell(fleet, &masters(inventory), &run_log::last_line(&run, result)).await;
    }
}

/// Logs a command that takes no lock: before `work` begins, and with what `ending` makes of its result.
pub async fn without_lock<T>(
    inventory: &Inventory,
    fleet: &impl Writer,
    events: &Events,
    work: impl Future<Output = T>,
    ending: impl FnOnce(&T) -> Ending,
) -> T {
    let (run, masters) = (begun(fleet, inventory.hosts.iter().map(|host| host.id()), events), masters(inventory));
    let is_logged = run_log::tell(fleet, &masters, &run.line()).await;
    let result = work.await;
    if !run_log::tell(fleet, &masters, &run_log::last_line(&run, ending(&result))).await && !is_logged {
        events.warn("no master could be told of this command, so `kpush history` will not show it");
    }
    result
}
