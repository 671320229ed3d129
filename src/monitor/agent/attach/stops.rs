//! Puts off Ctrl-Z while a thread of a job is borrowed, since that thread would stay stopped for as long as we did.
//! Ctrl-C and the like wait too, so that they leave nothing behind in the job.
//!
//! A signal mask would not do: any thread of this process can take the signal, and it stops them all.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::{Mutex, RwLock};

const DEFERRED: [i32; 7] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

/// Shared by the threads that are borrowing.
static BORROWING: RwLock<()> = RwLock::new(());
/// How many those are, and the actions that the first of them replaced.
static REPLACED: Mutex<(usize, Vec<libc::sigaction>)> = Mutex::new((0, Vec::new()));
/// A bit for each signal that has come.
static PENDING: AtomicU32 = AtomicU32::new(0);

/// A signal that would stop or end this process meanwhile takes effect afterwards.
pub fn without_stopping<T>(borrow: impl FnOnce() -> T) -> T {
    let _borrowing = BORROWING.read();
    let _deferral = Deferral::begin();
    borrow()
}

/// For code that stops this process itself. No thread is borrowed while `stop` runs.
pub fn between_borrows<T>(stop: impl FnOnce() -> T) -> T {
    let _alone = BORROWING.write();
    stop()
}

struct Deferral;

impl Deferral {
    fn begin() -> Self {
        let mut replaced = REPLACED.lock();
        if replaced.0 == 0 {
            // SAFETY: all zeros is a valid action, with an empty mask.
            let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
            (action.sa_sigaction, action.sa_flags) = (note as extern "C" fn(i32) as usize, libc::SA_RESTART);
            replaced.1 = DEFERRED.iter().map(|&signal| replace(signal, &action)).collect();
        }
        replaced.0 += 1;
        Self
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        let mut replaced = REPLACED.lock();
        replaced.0 -= 1;
        if replaced.0 == 0 {
            DEFERRED.iter().zip(&replaced.1).for_each(|(&signal, action)| _ = replace(signal, action));
            // With the lock held, so that no other thread begins to borrow before the stop has come.
            let pending = PENDING.swap(0, Ordering::SeqCst);
            for signal in DEFERRED.into_iter().filter(|signal| pending >> signal & 1 == 1) {
                let _ = signal_hook::low_level::raise(signal);
            }
        }
    }
}

extern "C" fn note(signal: i32) {
    PENDING.fetch_or(1 << signal, Ordering::SeqCst);
}

fn replace(signal: i32, action: &libc::sigaction) -> libc::sigaction {
    let mut before = *action;
    // SAFETY: the action is one that this process had, or `note`, which only sets a bit.
    unsafe { libc::sigaction(signal, action, &mut before) };
    before
}
