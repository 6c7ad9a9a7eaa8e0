//! Locking.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex without a way to panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
