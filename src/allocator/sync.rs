//! The one way in which the allocator waits for a lock.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks even after another thread's panic: buffers are dropped during unwinding, and must not abort.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
