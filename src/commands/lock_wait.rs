//! Waits for another run to release the lock, for no longer than `--lock-timeout`.

use std::time::Duration;

use tokio::time::Instant;

use crate::error::{Error, Kind};
use crate::event::Events;
use crate::timeline::Spent;

const PAUSE: Duration = Duration::from_secs(2);

/// One command's wait for the lock, across all of its attempts.
pub struct LockWait {
    began: Instant,
    limit: Duration,
    told: bool,
}

impl LockWait {
    pub fn new(limit: Duration) -> Self {
        Self { began: Instant::now(), limit, told: false }
    }

    /// Whether to try again: true, after a pause, if `error` says that the lock is held and there is time left.
    pub async fn waits_out(&mut self, error: &Error, events: &Events) -> bool {
        if error.kind != Kind::Locked || self.began.elapsed() >= self.limit {
            return false;
        }
        if !std::mem::replace(&mut self.told, true) {
            events.warn(format!("{}; waiting up to {}", error.message, humantime::format_duration(self.limit)));
        }
        events.timeline.begin("another run's lock", Spent::Waiting);
        tokio::time::sleep(PAUSE).await;
        true
    }
}
