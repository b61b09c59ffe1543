//! Shows progress as plain lines, at most one for each event, for logs and scripts.

use std::io;
use std::time::Instant;

use super::{Detail, Fit, Format, printable, say};
use crate::error::first_line;
use crate::event::{Event, Progress};
use crate::names::HostName;

pub struct Lines {
    format: Format,
    detail: Detail,
    fit: Fit,
    began: Instant,
}

/// The line that describes an event, or None if it is not shown at this level of detail.
pub fn describe(event: &Event, detail: Detail) -> Option<String> {
    match event {
        Event::Status { message } => (detail == Detail::Verbose).then(|| message.clone()),
        Event::Warning { message } => Some(format!("warning: {}", printable(message))),
        Event::Transfer { host: None, what, done, total } if Some(*done) == *total => {
            Some(format!("downloaded {what}"))
        }
        Event::Begin { .. } | Event::Transfer { .. } => None,
        Event::Step { host, phase, action, target, state, undo, bookkeeping, .. } => {
            let outcome = match (state, *action) {
                (Progress::Started, "gate" | "guard" | "drain" | "packages" | "reboot" | "create" | "destroy") => {
                    " ..."
                }
                (Progress::Started, _) => return None,
                (Progress::Done, _) if *bookkeeping && detail == Detail::Normal => return None,
                (Progress::Done, "gate" | "guard") => ": passed",
                (Progress::Done, _) => "",
                (Progress::Failed, _) => ": FAILED",
            };
            let (host, undo) = (host.as_ref().map_or("cluster", HostName::as_str), if *undo { "undo: " } else { "" });
            Some(format!("{host} [{phase}] {undo}{action} {}{outcome}", printable(&first_line(target))))
        }
    }
}

impl Lines {
    pub fn new(format: Format, detail: Detail) -> Self {
        let fit = if format == Format::Json { Fit::Whole } else { Fit::of(&io::stderr()) };
        Self { format, detail, fit, began: Instant::now() }
    }

    pub fn show(&self, event: &Event) {
        let line = match (self.format, event) {
            (_, Event::Transfer { done, total, .. }) if Some(*done) != *total => None,
            (Format::Json, _) => serde_json::to_string(event).ok(),
            (Format::Text, Event::Warning { .. }) => describe(event, self.detail),
            (Format::Text, _) => {
                describe(event, self.detail).map(|line| format!("{:>6.1}s {line}", self.began.elapsed().as_secs_f32()))
            }
        };
        line.iter().for_each(|line| say(&self.fit.lines(line)));
    }
}
