//! Keeps a run from ending a floating address that is still needed.

use std::collections::BTreeSet;

use crate::error::{Error, Result};
use crate::host::HostReader;
use crate::inventory::Inventory;
use crate::plan::{Plan, vip};
use crate::probe::health::{Check, HealthRequest};
use crate::state::Member;

/// Refuses to issue certificates without a floating address that masters serve at, in a run that is not there to apply
/// the inventory. Its holder would give the address up.
pub fn check_kept(inventory: &Inventory, members: &[Member<'_>]) -> Result<()> {
    let mut running = members.iter().filter_map(|member| member.state?.running_vip());
    let Some(address) = running.find(|address| Some(*address) != inventory.cluster.api_vip) else { return Ok(()) };
    let message = format!(
        "the masters have the floating address {address} and the inventory does not, so new certificates would end it"
    );
    Err(Error::failed(message)
        .help("check that your checkout is current; if the address is to go, run `kpush up` first"))
}

/// Refuses a plan that ends a floating address through which hosts reach the API, now or afterwards. A master is asked
/// what their names for the API stand for, since the laptop may have other name servers.
pub async fn check_unused(
    fleet: &impl HostReader,
    inventory: &Inventory,
    members: &[Member<'_>],
    plan: &Plan,
) -> Result<()> {
    let states = || members.iter().filter_map(|member| member.state);
    for address in vip::ended(inventory, states(), plan) {
        let wanted = inventory.cluster.api_endpoint.iter().map(|endpoint| endpoint.host.as_str());
        let names = BTreeSet::from_iter(wanted.chain(states().filter_map(|state| state.api_host())));
        let check = |name: &str| Check::Resolves { name: name.to_owned(), address };
        let question = HealthRequest { checks: names.iter().copied().map(check).collect(), ..HealthRequest::default() };
        let Some(master) = members.iter().find(|it| it.state.is_some_and(|state| state.floats(address))) else {
            continue;
        };
        let health = fleet.health(master.id, &question).await.map_err(|error| error.at(&master.name))?;
        if let Some(name) = names.iter().find(|name| health.passes(&check(name))) {
            return Err(Error::failed(format!(
                "the floating address {address} would go, and hosts need it for the API"
            ))
            .evidence(format!("their api_endpoint is {name}"))
            .help(
                "keep `api_vip` as it was, remove or change `api_endpoint` and run `kpush up`; then edit `api_vip`",
            ));
        }
    }
    Ok(())
}
