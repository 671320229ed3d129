//! Runs `vramscope for-job`, for the work that cannot be done inside the driver, and waits for it.
//!
//! The job must not see a child. So its parent is a go-between that shares the job's memory and descriptors, never
//! calls `exec`, and ends without a signal, which hides it from `wait`. Each of the two dies with its parent.
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_int};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::ledger::Ledger;
use crate::sys::{self, Call, SIGNAL_SET, SignalsBlocked};

const STACK: usize = 64 << 10;
const SHARE_MEMORY_AND_WAIT: c_int = 0x4100;
const SHARE_DESCRIPTORS: c_int = 0x400;
const SIGKILL: usize = 9;
const SIGCHLD: usize = 17;
const SET_PARENT_DEATH_SIGNAL: usize = 1;
const NO_HANG: usize = 1;
const ANY_KIND: usize = 0x4000_0000;
const MOST_NUMBERS: usize = 6;

/// The seccomp filters under which our calls are known to be safe.
static TRIED_FILTERS: AtomicU64 = AtomicU64::new(0);

unsafe extern "C" {
    fn clone(
        start: extern "C" fn(*mut Launch) -> c_int,
        stack: usize,
        flags: c_int,
        argument: *mut Launch,
        ...
    ) -> c_int;
    static environ: *const *const c_char;
}

#[repr(C)]
struct Launch {
    arguments: [usize; 4 + MOST_NUMBERS],
    stack: usize,
    deadline_ms: u64,
    /// Negative unless the helper exited.
    code: c_int,
}

pub fn allow_under(filters: u64) {
    TRIED_FILTERS.store(filters, Relaxed);
}

/// The helper's exit status. Its arguments are the task, this process's PID and `numbers`.
pub fn run(ledger: Ledger, task: &CStr, numbers: &[u64], timeout_ms: u64) -> Option<c_int> {
    (sys::filter_state() == TRIED_FILTERS.load(Relaxed)).then_some(())?;
    let (_blocked, stacks) = (SignalsBlocked::new(), sys::map(2 * STACK, None)?);
    let deadline_ms = sys::monotonic_ms() + timeout_ms;
    let mut launch = Launch { arguments: [0; _], stack: stacks + STACK, deadline_ms, code: -1 };
    let mut digits = [[0; 21]; MOST_NUMBERS];
    let numbers = [sys::pid() as u64].into_iter().chain(numbers.iter().copied());
    let numbers = numbers.zip(&mut digits).map(|(number, digits)| decimal(number, digits));
    let words = [ledger.program(), c"for-job".as_ptr() as usize, task.as_ptr() as usize];
    launch.arguments.iter_mut().zip(words.into_iter().chain(numbers)).for_each(|(to, word)| *to = word);
    // SAFETY: this thread stands still until the go-between has ended, so `launch` and the stacks outlive their use.
    unsafe {
        let child =
            clone(supervise, stacks + 2 * STACK, SHARE_MEMORY_AND_WAIT | SHARE_DESCRIPTORS, &raw mut launch);
        if child > 0 {
            sys::call(Call::Wait, [child as usize, 0, ANY_KIND]);
        }
        sys::call(Call::Munmap, [stacks, 2 * STACK]);
        Some((&raw const launch.code).read_volatile()).filter(|&code| code >= 0)
    }
}

/// The address of a C string, whose leading zeros do no harm.
fn decimal(mut number: u64, digits: &mut [u8; 21]) -> usize {
    for digit in digits.iter_mut().take(20).rev() {
        (*digit, number) = (b'0' + (number % 10) as u8, number / 10);
    }
    digits.as_ptr() as usize
}

extern "C" fn supervise(launch: *mut Launch) -> c_int {
    let (default_action, awaited, mut status) = ([0usize; 4], 1u64 << (SIGCHLD - 1), 0 as c_int);
    // SAFETY: `run` keeps `launch` valid. The signal's action is this process's own copy, and the child is its own.
    unsafe {
        sys::call(Call::Prctl, [SET_PARENT_DEATH_SIGNAL, SIGKILL]);
        sys::call(Call::Sigaction, [SIGCHLD, default_action.as_ptr() as usize, 0, SIGNAL_SET]);
        let Ok(child) = usize::try_from(clone(
            execute,
            (*launch).stack,
            SHARE_MEMORY_AND_WAIT | SIGCHLD as c_int,
            launch,
        )) else {
            return 0;
        };
        while sys::call(Call::Wait, [child, &raw mut status as usize, NO_HANG]) == Some(0) {
            let left_ms = (*launch).deadline_ms.saturating_sub(sys::monotonic_ms());
            if left_ms == 0 {
                sys::call(Call::Kill, [child, SIGKILL]);
                sys::call(Call::Wait, [child]);
                return 0;
            }
            let left = [left_ms / 1_000, left_ms % 1_000 * 1_000_000];
            sys::call(
                Call::Sigtimedwait,
                [&raw const awaited as usize, 0, left.as_ptr() as usize, SIGNAL_SET],
            );
        }
        if status & 0x7f == 0 {
            (*launch).code = status >> 8;
        }
    }
    0
}

extern "C" fn execute(launch: *mut Launch) -> c_int {
    // SAFETY: the descriptors are this process's own copies, and the arguments are C strings, ended by a null.
    unsafe {
        sys::call(Call::Prctl, [SET_PARENT_DEATH_SIGNAL, SIGKILL]);
        (0..3).for_each(|stream| _ = sys::call(Call::Close, [stream]));
        let arguments = &(*launch).arguments;
        sys::call(Call::Execve, [arguments[0], arguments.as_ptr() as usize, environ as usize]);
    }
    127
}
