//! Locking a mutex.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No user code runs under these locks, so poison would only spread one panic to every task.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
