//! Applies objects whose live state the plan could not read, as in a restore or while the API was down. It reads them
//! first, and overwrites nothing that the plan would have needed a flag for.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::host::request::again;
use crate::host::{ClusterReader, Writer};
use crate::inventory::HostId;
use crate::plan::{ApiAction, Applying, deletes_claims, differs};
use crate::probe::objects::{Object, ObjectName};
use crate::probe::search::Search;

/// Performs an API action. An `Apply` marked `LookFirst` is checked against the live objects first, and any other
/// action goes straight to `Writer::call`.
pub async fn call(fleet: &(impl ClusterReader + Writer), master: HostId, action: &ApiAction) -> Result<()> {
    let ApiAction::Apply { objects, server_side, how: Applying::LookFirst, .. } = action else {
        return fleet.call(master, action).await;
    };
    let live =
        fleet.search(master, &Search::Named(objects.iter().map(ObjectName::of).collect())).await.map_err(again)?;
    let found = |wanted: &Value| ObjectName::of(wanted).find(&live);

    let refuse = |is_refused: &dyn Fn(&Object, &Value) -> bool, message: &str, flag: &str| {
        let refused = objects.iter().filter(|wanted| found(wanted).is_some_and(|live| is_refused(live, wanted)));
        let names: Vec<ObjectName> = refused.map(ObjectName::of).collect();
        if names.is_empty() {
            return Ok(());
        }
        let spelled = Vec::from_iter(names.iter().flat_map(|name| name.spellings().into_iter().take(1))).join(",");
        let error = names.iter().map(ToString::to_string).fold(Error::failed(message), Error::evidence);
        Err(error.help(format!("`kpush plan` shows how; to overwrite them, run `kpush up {flag} {spelled}`")))
    };
    let foreign = "the cluster has objects of these names that kpush did not make, and they differ";
    refuse(&|live, wanted| !live.is_own() && differs(live, wanted), foreign, "--take-over")?;

    // An edit with kubectl stays until the manifest changes, whether or not the API was up for the plan.
    let is_current = |live: &Object, wanted: &Value| live.is_own() && live.is(wanted) && !live.is_stopped_dns(wanted);
    let shrinks = |live: &Object, wanted: &Value| !is_current(live, wanted) && deletes_claims(live, wanted);
    refuse(&shrinks, "these would shrink, and delete the claims of the pods that go", "--delete-data")?;
    let due = objects.iter().filter(|wanted| !found(wanted).is_some_and(|live| is_current(live, wanted)));
    let objects: Vec<Value> = due.cloned().collect();
    if objects.is_empty() {
        return Ok(());
    }
    fleet.call(master, &ApiAction::Apply { objects, server_side: *server_side, how: Applying::Merge, diff: None }).await
}
