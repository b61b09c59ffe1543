//! One writer at a time. A run takes the lease on each of its hosts, and every write checks it on
//! the host itself, so a run that has lost it cannot write again however long it has slept.

use std::time::Duration;

use futures::future::{join_all, select_all};

use super::Fleet;
use crate::error::{Error, Kind, Result};
use crate::observe::Lease;

/// A quarter of the time after which `show_lease` in the shell lets a silent holder go.
const HEARTBEAT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug)]
pub enum Claim<'a> {
    /// Fails unless the host's lease is still the one that the probe saw: otherwise the plan is stale.
    Take {
        run: &'a Lease,
        seen: Option<&'a str>,
    },
    Renew(&'a Lease),
    Release(&'a Lease),
    /// Ends whatever lease there is.
    Break,
}

/// A host of the run, by its place in the inventory, with its name and the lease that its probe saw.
pub struct Leased {
    pub place: usize,
    pub name: String,
    pub seen: Option<Lease>,
}

pub fn held_by(holder: &str) -> Error {
    Error::locked(format!("the lock is held by {holder}"))
        .help("wait for it with --lock-timeout; it frees itself within a minute of its holder's end, and `kpush unlock` breaks it")
}

/// Refuses a plan that was made while another run was writing.
pub fn check_free(hosts: &[Leased]) -> Result<()> {
    let mut live = hosts.iter().filter_map(|host| host.seen.as_ref()).filter(|lease| lease.live);
    live.next().map_or(Ok(()), |lease| Err(held_by(&lease.holder)))
}

/// Runs `work` under the lease, and abandons it if the lease is lost.
pub async fn hold(
    fleet: &impl Fleet,
    hosts: &[Leased],
    run: &Lease,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let claim = async |host: &Leased, claim: Claim<'_>| match fleet.lease(host.place, claim).await {
        // The host's own steps will say so. Should it come back, they still check whose lease it has.
        Err(error) if error.kind == Kind::Unreachable => Ok(()),
        outcome => outcome.map_err(|error| error.at(&host.name)),
    };
    let take = async |host: &Leased| {
        claim(host, Claim::Take { run, seen: host.seen.as_ref().map(|lease| lease.id.as_str()) }).await
    };
    let Some((first, rest)) = hosts.split_first() else {
        return work.await;
    };
    // Of two runs that start together, one must win the first host outright, or each could block the other.
    take(first).await?;
    let outcome = match join_all(rest.iter().map(take)).await.into_iter().find_map(Result::err) {
        Some(error) => Err(error),
        None => {
            let beat = async |host: &Leased| loop {
                tokio::time::sleep(HEARTBEAT).await;
                // A host that is rebooting fails in other ways too, and none of them gives the lease to another run.
                if let Err(error) = claim(host, Claim::Renew(run)).await
                    && error.kind == Kind::Locked
                {
                    // Not `Locked`: that is waited out, and whoever took the lease meant this run to stop.
                    return Error { kind: Kind::Failed, ..error };
                }
            };
            tokio::select! {
                outcome = work => outcome,
                (lost, ..) = select_all(hosts.iter().map(|host| Box::pin(beat(host)))) => Err(lost),
            }
        }
    };
    // A lease that cannot be released ends with the connection.
    join_all(hosts.iter().map(|host| claim(host, Claim::Release(run)))).await;
    outcome
}
