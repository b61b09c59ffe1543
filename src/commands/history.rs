//! Reads the log of runs from every master, and merges the copies. It needs neither the API nor a record.

use futures::future::join_all;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::HostReader;
use crate::inventory::{Inventory, Role};
use crate::probe::Request;
use crate::state::runs::{Log, PATH, Run};

/// The result of `kpush history`.
#[derive(Serialize)]
pub struct History {
    /// Oldest first.
    pub runs: Vec<Run>,
    /// How many earlier runs were left out.
    pub earlier: usize,
    /// The masters that could not be read, and may know of other runs.
    pub unreachable: Vec<String>,
    pub notes: Vec<String>,
}

/// The `last` runs. Fails only if no master can be read.
pub async fn history(inventory: &Inventory, fleet: &impl HostReader, last: usize, events: &Events) -> Result<History> {
    events.status("reading the masters' history");
    let request = Request { files: [PATH.to_owned()].into(), ..Request::default() };
    let masters = Vec::from_iter(inventory.hosts.iter().filter(|host| host.role == Role::Master));
    let answers = join_all(masters.iter().map(|host| fleet.probe(host.id(), &request))).await;
    let (mut log, mut notes, mut errors) = (Log::default(), Vec::new(), Vec::new());
    for (name, answer) in masters.iter().map(|host| host.label()).zip(answers) {
        match answer.as_ref().map(|state| (state.files.contains_key(PATH), state.content(PATH))) {
            Err(error) => errors.push(error.clone().at(name)),
            Ok((true, None)) => notes.push(format!("{name}: {PATH} is too large or is no file, and was skipped")),
            Ok((_, content)) => match log.add(content.unwrap_or_default()) {
                0 => {}
                damaged => notes.push(format!("{name}: {PATH} has damaged lines, which were skipped: {damaged}")),
            },
        }
    }
    if errors.len() == masters.len() {
        Error::all(errors.clone())?;
    }
    if let newer @ 1.. = log.newer() {
        notes.push(format!("a newer kpush wrote lines that only it can show: {newer}"));
    }
    let mut runs = log.runs();
    let earlier = runs.drain(..runs.len().saturating_sub(last)).len();
    Ok(History { runs, earlier, unreachable: errors.into_iter().map(|error| error.message).collect(), notes })
}
