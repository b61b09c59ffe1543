//! Who this run is, on which hosts it needs the lease, and breaking another's.

use std::collections::BTreeSet;
use std::time::SystemTime;

use futures::future::join_all;

use super::{Commands, ProbeResults};
use crate::error::{Error, Kind, Result};
use crate::event::Events;
use crate::execute::lease::{self, Leased};
use crate::host::fleet::Claim;
use crate::host::{HostReader, Writer};
use crate::inventory::{ByHost, HostId, Inventory, Role};
use crate::names::Digest;
use crate::plan::Scope;
use crate::probe::{HostState, Lease, Request};
use crate::project::Project;

pub fn this_run() -> Lease {
    let now = SystemTime::now();
    let user = std::env::var("USER").or_else(|_| std::env::var("LOGNAME")).unwrap_or_else(|_| "someone".to_owned());
    let machine = gethostname::gethostname().to_string_lossy().into_owned();
    let holder =
        format!("{user}@{machine} (process {}) since {}", std::process::id(), humantime::format_rfc3339_seconds(now));
    Lease {
        id: Digest::of(format!("{holder} {now:?}")).short().to_owned(),
        holder: holder.replace(char::is_control, " "),
        live: true,
    }
}

/// The hosts that answered and that `wanted` accepts, masters first. Their order does not depend on the inventory's.
pub fn hosts(inventory: &Inventory, probed: &ProbeResults, wanted: impl Fn(HostId) -> bool) -> Vec<Leased> {
    leased(inventory, &probed.states, wanted)
}

fn leased(inventory: &Inventory, states: &ByHost<Option<HostState>>, wanted: impl Fn(HostId) -> bool) -> Vec<Leased> {
    let hosts = &inventory.hosts;
    let majority = hosts.iter().filter(|host| host.role == Role::Master).count() / 2 + 1;
    let all = states.of(hosts).map(|(host, value)| (host.id(), (host, value))).filter(|(id, _)| wanted(*id));
    let mut answered: Vec<_> = all.filter_map(|(id, (host, state))| Some((id, host, state.as_ref()?))).collect();
    answered.sort_by_key(|(_, host, _)| (host.role, &host.address, host.ssh.port));
    let leased = answered.into_iter().map(|(id, host, state)| Leased {
        id,
        name: host.label(),
        seen: state.lease.clone(),
        majority: (host.role == Role::Master).then_some(majority),
    });
    leased.collect()
}

/// Hosts that another run is changing can look broken, so a refusal is put down to that run if there is one.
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

/// Returns those who held it. They cannot write again.
pub async fn unlock(
    project: &Project,
    fleet: &(impl HostReader + Writer),
    events: &Events,
) -> Result<BTreeSet<String>> {
    let probed = ProbeResults::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let hosts = hosts(&project.inventory, &probed, |_| true);
    let breaks =
        hosts.iter().map(async |host| fleet.lease(host.id, Claim::Break).await.map_err(|error| error.at(&host.name)));
    Error::gather(join_all(breaks).await)?;
    Ok(hosts.into_iter().filter_map(|host| host.seen).filter(|lease| lease.live).map(|lease| lease.holder).collect())
}
