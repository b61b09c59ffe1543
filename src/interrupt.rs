//! The operator's request to stop a run. Work that writes to hosts checks for it, and stops only where that is safe.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// A flag that is set when the operator asks to stop. Clones share it.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<State>);

#[derive(Default)]
struct State {
    requested: AtomicBool,
    heeders: AtomicUsize,
}

/// Marks work that will stop by itself when asked. While none exists, a signal ends the process at once.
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
