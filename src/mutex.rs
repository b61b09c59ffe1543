//! Locks a mutex even if its last holder panicked. Every critical section in kpush leaves its value consistent, so
//! poisoning can be ignored.

use std::sync::{Mutex, MutexGuard, PoisonError};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
