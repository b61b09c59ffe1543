//! Ctrl-C and SIGTERM. The first asks a run that is writing to stop; any other ends the process.

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use crate::error::{Error, Result};
use crate::event::Events;

/// `timeout` signals its command and then the command's group, which is one request and not two.
const ECHO: Duration = Duration::from_millis(100);

/// What it means for a command to be stopped while it writes nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stopping {
    CutsItShort,
    IsHowItEnds,
}

/// The listener is a task of its own, as the command's thread may be waiting at a prompt.
pub fn listen(events: &Events, stopping: Stopping) -> Result<()> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()];
    let open = |kind| signal(kind).map_err(|error| Error::failed(format!("cannot listen for signals: {error}")));
    let (mut interrupts, mut terminations, events) = (open(kinds[0])?, open(kinds[1])?, events.clone());
    tokio::spawn(async move {
        let mut first: Option<std::time::Instant> = None;
        loop {
            let kind = tokio::select! {
                _ = interrupts.recv() => kinds[0],
                _ = terminations.recv() => kinds[1],
            };
            events.interrupt.request();
            match first {
                Some(first) if first.elapsed() < ECHO => {}
                None if events.interrupt.is_heeded() => {
                    first = Some(std::time::Instant::now());
                    events.warn("stopping once the steps in flight have ended; interrupt again to leave at once");
                }
                None if stopping == Stopping::IsHowItEnds => std::process::exit(0),
                // What a shell reports of a process that the signal has killed.
                _ => std::process::exit(128 + kind.as_raw_value()),
            }
        }
    });
    Ok(())
}
