//! What work reports while it runs. Work never prints; a display in `ui` listens.

use std::sync::Arc;

use serde::Serialize;

use crate::names::HostName;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Event {
    /// What the run as a whole is busy with.
    Status { message: String },
    Warning { message: String },
    /// Bytes on the move. `what` tells transfers apart; the last report has `done == total`.
    Transfer {
        /// The receiver, or none for a download to this machine.
        host: Option<HostName>,
        what: String,
        done: u64,
        total: Option<u64>,
    },
}

/// Where events go. Cheap to clone.
#[derive(Clone)]
pub struct Events(Arc<dyn Fn(Event) + Send + Sync>);

impl Events {
    pub fn new(listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self(Arc::new(listener))
    }

    #[cfg(test)]
    pub fn discard() -> Self {
        Self::new(drop)
    }

    pub fn send(&self, event: Event) {
        (self.0)(event);
    }

    pub fn status(&self, message: impl Into<String>) {
        self.send(Event::Status {
            message: message.into(),
        });
    }

    pub fn warn(&self, message: impl Into<String>) {
        self.send(Event::Warning {
            message: message.into(),
        });
    }
}
