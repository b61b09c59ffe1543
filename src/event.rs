//! The events that a run reports as it works. The working code never prints; a display in `ui` listens.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::Serialize;

use crate::interrupt::Interrupt;
use crate::names::HostName;
use crate::timeline::{Spent, Timeline};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Event {
    /// What the run as a whole is busy with.
    Status {
        message: String,
    },
    Warning {
        message: String,
    },
    /// Execution begins, with this many steps for each host and for the cluster as a whole.
    Begin {
        hosts: BTreeMap<HostName, usize>,
        cluster: usize,
    },
    Step {
        host: Option<HostName>,
        phase: &'static str,
        playbook: String,
        action: &'static str,
        target: String,
        state: Progress,
        /// Whether the step is part of an undo after a failure.
        undo: bool,
        #[serde(skip)]
        bookkeeping: bool,
    },
    /// The progress of an upload or download. `what` tells transfers apart; the last report has `done == total`.
    Transfer {
        /// The receiver, or none for a download to this machine.
        host: Option<HostName>,
        what: String,
        done: u64,
        total: Option<u64>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Progress {
    Started,
    Done,
    Failed,
}

/// The command that the operator gave, for the log of runs.
#[derive(Default)]
pub struct Invocation {
    /// Its command line, without anything that may be secret.
    pub words: String,
    series: Mutex<Series>,
}

/// Whether the command is logging several runs under the lock as one, and that one's identity once it has begun.
#[derive(Default, PartialEq, Eq)]
pub enum Series {
    #[default]
    None,
    Open,
    Begun {
        began: String,
        id: String,
    },
}

impl Invocation {
    pub fn series(&self) -> MutexGuard<'_, Series> {
        crate::mutex::lock(&self.series)
    }
}

/// A handle that sends events to the display, and carries the operator's command and interrupt to the work. Cheap to clone.
#[derive(Clone)]
pub struct Events {
    listener: Arc<dyn Fn(Event) + Send + Sync>,
    pub interrupt: Interrupt,
    pub command: Arc<Invocation>,
    pub timeline: Arc<Timeline>,
}

impl Events {
    pub fn new(listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        let (interrupt, command, timeline) = Default::default();
        Self { listener: Arc::new(listener), interrupt, command, timeline }
    }

    pub fn of_command(self, words: impl Into<String>) -> Self {
        Self { command: Arc::new(Invocation { words: words.into(), series: Mutex::default() }), ..self }
    }

    /// These events, which from now on also note where the time goes.
    pub fn timed(self) -> Self {
        Self { timeline: Arc::new(Timeline::start()), ..self }
    }

    pub fn discard() -> Self {
        Self::new(drop)
    }

    pub fn send(&self, event: Event) {
        (self.listener)(event);
    }

    pub fn status(&self, message: impl Into<String>) {
        self.status_as(message, Spent::Work);
    }

    /// Like `status`, for a stage whose time does not go to work.
    pub fn status_as(&self, message: impl Into<String>, spent: Spent) {
        let message = message.into();
        self.timeline.begin(&message, spent);
        self.send(Event::Status { message });
    }

    pub fn warn(&self, message: impl Into<String>) {
        self.send(Event::Warning { message: message.into() });
    }
}
