//! Notes where a command's time goes, for `--timings`. The spans follow each other without a gap: they are the command's
//! own stages and, while a plan runs, the steps on its critical path.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use crate::mutex::lock;
use crate::names::HostName;

/// What a span's time was spent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Spent {
    /// On a gate, a guard, a drain, the lock or the operator.
    Waiting,
    /// On moving artifacts and snapshots.
    Transfer,
    Work,
}

/// Something that began, and that lasts until the next one does.
#[derive(Clone, Debug)]
pub struct Mark {
    pub at: Instant,
    pub host: Option<HostName>,
    pub what: String,
    pub spent: Spent,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Span {
    /// The seconds from the start of the command.
    pub start: f64,
    pub seconds: f64,
    pub spent: Spent,
    pub host: Option<HostName>,
    pub what: String,
}

/// The marks of one command. The default notes nothing, so that a command which never ends does not grow.
#[derive(Default)]
pub struct Timeline(Option<Mutex<Vec<Mark>>>);

tokio::task_local! {
    /// How long the step that is being polled has stood in queues.
    static QUEUED: Cell<Duration>;
}

/// Awaits a place in a host's queue of requests, and notes the wait for `count_queueing`.
pub async fn in_queue<T>(wait: impl Future<Output = T>) -> T {
    let (began, place) = (Instant::now(), wait.await);
    QUEUED.try_with(|queued| queued.set(queued.get() + began.elapsed())).ok();
    place
}

/// Runs `step`, and also returns how long its requests waited for others to their hosts.
pub async fn count_queueing<T>(step: impl Future<Output = T>) -> (T, Duration) {
    QUEUED.scope(Cell::default(), async { (step.await, QUEUED.with(Cell::get)) }).await
}

impl Mark {
    pub fn now(host: Option<&HostName>, what: impl Into<String>, spent: Spent) -> Self {
        Self { at: Instant::now(), host: host.cloned(), what: what.into(), spent }
    }
}

impl Timeline {
    pub fn start() -> Self {
        Self(Some(Mutex::new(vec![Mark::now(None, "loading the folder", Spent::Work)])))
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// Notes that a stage of the command as a whole begins.
    pub fn begin(&self, what: &str, spent: Spent) {
        self.extend([Mark::now(None, what, spent)]);
    }

    pub fn extend(&self, marks: impl IntoIterator<Item = Mark>) {
        if let Some(all) = &self.0 {
            lock(all).extend(marks);
        }
    }

    /// The spans from the start until now, or None if nothing is being noted.
    pub fn spans(&self) -> Option<Vec<Span>> {
        let mut marks = lock(self.0.as_ref()?).clone();
        marks.sort_by_key(|mark| mark.at);
        marks.dedup_by(|next, mark| (&next.host, &next.what) == (&mark.host, &mark.what));
        let (first, ends) = (marks[0].at, marks.iter().skip(1).map(|next| next.at).chain([Instant::now()]));
        let span = |(Mark { at, host, what, spent }, end): (&Mark, Instant)| Span {
            start: (*at - first).as_secs_f64(),
            seconds: (end - *at).as_secs_f64(),
            spent: *spent,
            host: host.clone(),
            what: what.clone(),
        };
        Some(marks.iter().zip(ends).map(span).collect())
    }
}
