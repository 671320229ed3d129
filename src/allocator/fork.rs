//! Tells a forked child from its parent, with no system call.
//!
//! A child inherits locks that other threads held at the fork, and a driver that it cannot use.

#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// The fork count of the process in which something was made. A forked child has a higher one.
#[derive(Clone, Copy, Debug)]
pub struct ForkGeneration(u32);

impl ForkGeneration {
    pub fn here() -> Self {
        static REGISTER: Once = Once::new();
        // SAFETY: the handler only adds to an atomic, which is allowed after a fork.
        REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn is_here(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}
