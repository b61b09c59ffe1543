//! Applies objects that the plan could not see, as in a restore or while the API was down. It looks first, and
//! overwrites nothing that the plan would have needed a flag for.

use serde_json::Value;

use super::Fleet;
use super::request::again;
use crate::error::{Error, Result};
use crate::observe::objects::{Object, ObjectName};
use crate::observe::search::Search;
use crate::plan::{ApiAction, Applying, differs};

/// Like `Fleet::call`, to which it passes any other action.
pub(super) async fn call(fleet: &impl Fleet, master: usize, action: &ApiAction) -> Result<()> {
    let ApiAction::Apply { objects, server_side, how: Applying::LookFirst, .. } = action else {
        return fleet.call(master, action).await;
    };
    let live =
        fleet.search(master, &Search::Named(objects.iter().map(ObjectName::of).collect())).await.map_err(again)?;
    let found = |wanted: &Value| ObjectName::of(wanted).find(&live);

    let foreign =
        objects.iter().filter(|wanted| found(wanted).is_some_and(|live| !live.is_own() && differs(live, wanted)));
    let foreign: Vec<ObjectName> = foreign.map(ObjectName::of).collect();
    if !foreign.is_empty() {
        let flags = foreign.iter().flat_map(|name| name.spellings().into_iter().take(1));
        let error = Error::failed("the cluster has objects of these names that kpush did not make, and they differ");
        return Err(foreign.iter().map(ToString::to_string).fold(error, Error::evidence).help(format!(
            "`kpush plan` shows how; to overwrite them, run `kpush up --take-over {}`",
            Vec::from_iter(flags).join(",")
        )));
    }

    // An edit with kubectl stays until the manifest changes, whether or not the API was up for the plan.
    let is_current = |live: &Object, wanted: &Value| live.is_own() && live.is(wanted) && !live.is_stopped_dns(wanted);
    let due = objects.iter().filter(|wanted| !found(wanted).is_some_and(|live| is_current(live, wanted)));
    let objects: Vec<Value> = due.cloned().collect();
    if objects.is_empty() {
        return Ok(());
    }
    fleet.call(master, &ApiAction::Apply { objects, server_side: *server_side, how: Applying::Merge, diff: None }).await
}
