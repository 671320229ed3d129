//! Notes a request that the GPU had no room for, and has a report written if the job dies of it.
//!
//! It has died of it if it allocates nothing more, and soon exits with a failure or aborts. Nothing is printed.
//! A caching allocator retries by itself, and a job that has a channel writes its own reports, so both are left alone.
#![allow(unsafe_code)]

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use crate::book::{Asker, Book};
use crate::layout::Field;
use crate::ledger::Ledger;
use crate::sys::{self, Call};
use crate::{helper, maps};

/// A job that has lived this long after the error died of something else.
const FATAL_WITHIN_MS: u64 = 10_000;
/// The driver sends a request again at once if it is refused.
const SAME_ERROR_MS: u64 = 200;
const REPORT_TIMEOUT_MS: u64 = 5_000;
const SIGABRT: c_int = 6;
const DEFAULT: usize = 0;

static FAILED_MS: AtomicU64 = AtomicU64::new(0);
static HAS_CHANNEL: AtomicBool = AtomicBool::new(false);

/// glibc's `struct sigaction`, whose first word is the handler.
type Action = [usize; 19];

unsafe extern "C" {
    safe fn on_exit(function: extern "C" fn(c_int, usize), argument: usize) -> c_int;
    safe fn sigaction(signal: c_int, new: Option<&Action>, old: Option<&mut Action>) -> c_int;
}

pub fn follow_exit() {
    extern "C" fn exiting(status: c_int, _: usize) {
        if status & 0xff != 0 {
            report();
        }
    }
    on_exit(exiting, 0);
}

pub fn note(ledger: Ledger, book: &mut Book, asker: Asker, bytes: u64) -> Option<()> {
    let is_new = ledger.get(Field::IsFailing) == 0;
    (asker.way_into_pool.is_none() && !HAS_CHANNEL.load(Relaxed)).then_some(())?;
    if is_new && maps::has_memfd(&mut book.stacks.buffer, b"vramscope") {
        HAS_CHANNEL.store(true, Relaxed);
        return None;
    }
    let (site, now) = (book.sites.number_of(asker.origin)?, sys::monotonic_ms());
    let is_repeat =
        now - FAILED_MS.swap(now, Relaxed) < SAME_ERROR_MS && ledger.get(Field::FailedBytes) == bytes;
    book.sites.all().iter_mut().for_each(|site| site.bytes_at_failure = site.bytes);
    ledger.add(Field::Errors, (is_new || !is_repeat).into());
    ledger.set(Field::FailedMs, sys::unix_ms());
    ledger.set(Field::FailedBytes, bytes);
    ledger.set(Field::FailedSite, site.into());
    ledger.set(Field::IsFailing, 1);
    // An uncaught C++ exception and a failed assertion end in `abort`, which runs no exit handler.
    replace_abort_handler(DEFAULT, aborting as *const () as usize);
    Some(())
}

/// The job has gone on.
pub fn forget(ledger: Ledger) {
    if ledger.get(Field::IsFailing) == 1 {
        ledger.set(Field::IsFailing, 0);
        replace_abort_handler(aborting as *const () as usize, DEFAULT);
    }
}

/// A handler of the job's own stays.
fn replace_abort_handler(expected: usize, handler: usize) {
    let mut action = [0; _];
    if sigaction(SIGABRT, None, Some(&mut action)) == 0 && action[0] == expected {
        action[0] = handler;
        sigaction(SIGABRT, Some(&action), None);
    }
}

extern "C" fn aborting(_: c_int) {
    report();
    sigaction(SIGABRT, Some(&[DEFAULT; _]), None);
    // SAFETY: this takes no pointer. The signal ends the process once the handler returns, as it would have.
    unsafe { sys::call(Call::Tgkill, [sys::pid(), sys::thread(), SIGABRT as usize]) };
}

fn report() -> Option<c_int> {
    let ledger = Ledger::own().filter(|ledger| ledger.get(Field::IsFailing) == 1)?;
    (sys::monotonic_ms() - FAILED_MS.load(Relaxed) <= FATAL_WITHIN_MS).then_some(())?;
    helper::run(ledger, c"report", &[], REPORT_TIMEOUT_MS)
}
