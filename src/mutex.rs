//! Takes a mutex whatever became of its last holder. Every critical section in kpush leaves its
//! value whole, so poison means nothing.

use std::sync::{Mutex, MutexGuard, PoisonError};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
