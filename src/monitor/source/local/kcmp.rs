//! Asks the kernel whether two processes share one open file, which only inheritance brings about.

#![allow(unsafe_code)]

use std::cmp::Ordering;

use crate::monitor::sample::Pid;

const KCMP_FILE: libc::c_long = 0;

/// Orders two descriptors so that those on one open file are equal. `None` where the kernel will
/// not say, as under Docker's default filter.
pub fn compare_files(first: (Pid, i32), second: (Pid, i32)) -> Option<Ordering> {
    let pids = [first.0, second.0].map(libc::c_long::from);
    let descriptors = [first.1, second.1].map(libc::c_long::from);
    // SAFETY: with KCMP_FILE every argument is a plain integer, and no memory is read or written.
    let order =
        unsafe { libc::syscall(libc::SYS_kcmp, pids[0], pids[1], KCMP_FILE, descriptors[0], descriptors[1]) };
    [Ordering::Equal, Ordering::Less, Ordering::Greater].get(usize::try_from(order).ok()?).copied()
}
