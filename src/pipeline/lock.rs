//! The cluster's lock, which is a lease on each host: this run's identity, the hosts to lease, and `kpush unlock`.
//! Every run lists the hosts in the same order, whatever its inventory's.

use std::collections::BTreeSet;
use std::time::SystemTime;

use futures::future::join_all;

use super::{Commands, ProbeResults, runs};
use crate::error::{Error, Kind, Result};
use crate::event::Events;
use crate::execute::lease::{self, Leased};
use crate::execute::run_log;
use crate::host::fleet::Claim;
use crate::host::{HostReader, Writer};
use crate::inventory::{ByHost, Host, HostId, Inventory, Role};
use crate::names::Digest;
use crate::plan::Scope;
use crate::probe::{HostState, Lease, Request};
use crate::project::Project;

/// Who runs kpush, as `USER@MACHINE`.
pub fn operator() -> String {
    let user = ["USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok().filter(|it| !it.is_empty()));
    let user = user.or_else(crate::ssh::account).unwrap_or_else(|| "someone".to_owned());
    let machine = gethostname::gethostname().to_string_lossy().into_owned();
    format!("{user}@{machine}").replace(char::is_control, " ")
}

/// A new lease for this run, which names the user, the machine and the process.
pub fn this_run() -> Lease {
    let (now, operator) = (SystemTime::now(), operator());
    let holder =
        format!("{operator} (process {}) since {}", std::process::id(), humantime::format_rfc3339_seconds(now));
    Lease { id: Digest::of(format!("{holder} {now:?}")).short().to_owned(), holder, live: true }
}

/// The hosts to lease: those that answered and that `wanted` accepts, masters first and then by address.
pub fn hosts(inventory: &Inventory, probed: &ProbeResults, wanted: impl Fn(&Host) -> bool) -> Vec<Leased> {
    leased(inventory, &probed.states, wanted)
}

fn leased(inventory: &Inventory, states: &ByHost<Option<HostState>>, wanted: impl Fn(&Host) -> bool) -> Vec<Leased> {
    let hosts = &inventory.hosts;
    let majority = hosts.iter().filter(|host| host.role == Role::Master).count() / 2 + 1;
    let all = states.of(hosts).filter(|(host, _)| wanted(host));
    let mut answered: Vec<_> = all.filter_map(|(host, state)| Some((host.id(), host, state.as_ref()?))).collect();
    answered.sort_by_key(|(_, host, _)| (host.role, &host.address, host.ssh.port));
    let leased = answered.into_iter().map(|(id, host, state)| Leased {
        id,
        name: host.label(),
        seen: state.lease.clone(),
        majority: (host.role == Role::Master).then_some(majority),
        is_kept: false,
    });
    leased.collect()
}

/// Returns `planned`, but blames a failure on another run if one holds the lock now: hosts that are being changed can
/// look broken.
pub async fn explain<T>(project: &Project, fleet: &impl HostReader, planned: Result<T>) -> Result<T> {
    let Some(error) = planned.as_ref().err().filter(|error| error.kind == Kind::Failed) else {
        return planned;
    };
    let request = Request::default();
    let probe = async |id: HostId| (id, fleet.probe(id, &request).await.ok());
    let states = ByHost::from_iter(join_all(project.playbooks.ids().map(probe)).await);
    let free = lease::check_free(&leased(&project.inventory, &states, |_| true));
    free.map_err(|locked| locked.evidence(format!("meanwhile: {}", error.message))).and(planned)
}

/// Breaks the lease on every host that answers, and returns who held it. Their runs cannot write again.
pub async fn unlock(
    project: &Project,
    fleet: &(impl HostReader + Writer),
    events: &Events,
) -> Result<BTreeSet<String>> {
    let probed = ProbeResults::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let hosts = hosts(&project.inventory, &probed, |_| true);
    let breaks = async {
        let each = async |host: &Leased| fleet.lease(host.id, Claim::Break).await.map_err(|it| it.at(&host.name));
        Error::gather(join_all(hosts.iter().map(each)).await)
    };
    runs::without_lock(&project.inventory, fleet, events, breaks, run_log::ending).await?;
    Ok(hosts.into_iter().filter_map(|host| host.seen).filter(|lease| lease.live).map(|lease| lease.holder).collect())
}
