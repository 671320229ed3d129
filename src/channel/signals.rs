//! Keeps a job's signals away from the channel's thread.
//!
//! The kernel gives a signal to any thread that does not block it. A job that blocks SIGTERM in its
//! own threads, to collect it with `sigwait`, would be killed through ours.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};

/// A thread raises these itself. If they were blocked, a crash would bypass the job's handlers.
pub const FAULTS: [libc::c_int; 7] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];

/// Blocks signals in this thread until it is dropped. A thread started meanwhile inherits the mask,
/// and so has no moment at which it could take one.
pub struct Blocked(libc::sigset_t);

impl Blocked {
    pub fn all_but_faults() -> Self {
        let (mut blocked, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both sets are valid places, and all zeros is a valid set.
        unsafe {
            libc::sigfillset(blocked.as_mut_ptr());
            for fault in FAULTS {
                libc::sigdelset(blocked.as_mut_ptr(), fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
            Self(before.assume_init())
        }
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // SAFETY: the set is the one that the kernel gave back, and the old mask is not asked for.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
    }
}
