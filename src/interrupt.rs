//! The operator's request that a run stop. Work that writes heeds it, and ends where that is safe.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// Clones share one request. A new one has had none.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<State>);

#[derive(Default)]
struct State {
    requested: AtomicBool,
    heeders: AtomicUsize,
}

/// While this lives, a request is left to the work. At any other time there is nothing to finish.
pub struct Heeding<'a>(&'a State);

impl Interrupt {
    pub fn request(&self) {
        self.0.requested.store(true, Ordering::SeqCst);
    }

    pub fn is_requested(&self) -> bool {
        self.0.requested.load(Ordering::SeqCst)
    }

    pub fn heed(&self) -> Heeding<'_> {
        self.0.heeders.fetch_add(1, Ordering::SeqCst);
        Heeding(&self.0)
    }

    pub fn is_heeded(&self) -> bool {
        self.0.heeders.load(Ordering::SeqCst) > 0
    }
}

impl Drop for Heeding<'_> {
    fn drop(&mut self) {
        self.0.heeders.fetch_sub(1, Ordering::SeqCst);
    }
}
