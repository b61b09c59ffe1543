//! Waiting for a condition. The deadline only bounds a failure; a passing test never spends it.

use std::thread;
use std::time::{Duration, Instant};

const DEADLINE: Duration = Duration::from_secs(180);
const INTERVAL: Duration = Duration::from_millis(500);

/// Repeats `attempt` until it succeeds. At the deadline, fails with what it last saw.
#[track_caller]
pub fn until<T>(what: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(seen) if began.elapsed() > DEADLINE => {
                panic!("waited {DEADLINE:?} until {what}; last seen: {seen}")
            }
            Err(_) => thread::sleep(INTERVAL),
        }
    }
}

/// Waits until `read` gives this text.
#[track_caller]
pub fn until_equal(what: &str, expected: &str, mut read: impl FnMut() -> Result<String, String>) {
    until(what, || match read()? {
        seen if seen == expected => Ok(()),
        seen => Err(format!("{seen:?} instead of {expected:?}")),
    });
}
