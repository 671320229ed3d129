//! The allocator's two kinds of lock: the standard one, and a quick one for the path of every allocation.

use std::ops::Deref;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use spin::mutex::SpinMutex;
pub use spin::mutex::SpinMutexGuard as QuickGuard;

/// Locks even after another thread's panic: buffers are dropped during unwinding, and must not abort.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value on cache lines of its own, so that writing it slows no thread that uses its neighbours.
#[derive(Default)]
#[repr(align(128))]
pub struct Padded<T>(pub T);

impl<T> Deref for Padded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// A lock for bookkeeping, never held while waiting for the GPU.
///
/// Unlocking wakes nobody, so it needs no atomic exchange, which halves the cost. Waiters poll instead.
#[derive(Default)]
pub struct QuickLock<T>(Padded<SpinMutex<T>>);

impl<T> QuickLock<T> {
    pub fn new(value: T) -> Self {
        Self(Padded(SpinMutex::new(value)))
    }

    #[inline]
    pub fn lock(&self) -> QuickGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> QuickGuard<'_, T> {
        const SPINS: usize = 1000;
        loop {
            for _ in 0..SPINS {
                if !self.0.is_locked()
                    && let Some(guard) = self.0.try_lock()
                {
                    return guard;
                }
                std::hint::spin_loop();
            }
            // The holder has lost its processor. Unlike yielding, sleeping lets it run whatever its priority.
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}
