//! Has an idle thread of the CUDA driver start a new thread in the job.
//!
//! The job must survive our death at any instant, so nothing here is ever undone by us. Before the thread's
//! registers change, all of its state is written to the unused part of its stack, as the frame that the
//! kernel makes for a signal handler. Each call that it then makes for us is started by one write of its
//! registers, and returns into `rt_sigreturn`, as a handler does. So after every step the thread, if let go,
//! finishes that call and puts itself back into `poll`. The worst that can remain is one unused mapping.
//!
//! A thread that waits in `poll` holds none of the C library's locks, which is why no other is taken.
//! `tracee` makes the requests, `processor` knows the registers and the frame, and `payload` is what the new thread runs.

use std::io;
use std::os::unix::fs::FileExt;

use super::payload::Payload;
use super::processor::{self, PAGE};
use super::target::Target;
use super::tracee::{Registers, Tracee};
use crate::channel::signals::FAULTS;

/// Ample for the frame and for `pthread_create`.
const STACK_NEEDED: u64 = 64 << 10;
/// A system call's results from here up are errors.
const FIRST_ERROR: u64 = -4095i64 as u64;
/// glibc's own two signals must reach every thread.
const OF_GLIBC: [i32; 2] = [32, 33];

/// Takes a thread that is stopped. Returns the address of the payload's mapping, once its thread exists.
///
/// `Interrupted` means that this thread was not idle or that a signal came, and another try may do.
pub fn start_thread(tracee: &Tracee, target: &Target, payload: &Payload) -> io::Result<u64> {
    let thread = Borrowed::new(tracee, target)?;
    let (size, private) = (payload.size(), (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64);
    let writable = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    let mapping = thread.system_call(libc::SYS_mmap, [0, size, writable, private, u64::MAX, 0])?;
    target.memory.write_all_at(payload.bytes(), mapping)?;
    // On Arm, the kernel also brings the instruction cache up to date when a new page first becomes code.
    let runnable = (libc::PROT_READ | libc::PROT_EXEC) as u64;
    if let Err(error) = thread.system_call(libc::SYS_mprotect, [mapping, PAGE, runnable, 0, 0, 0]) {
        // A policy may forbid code that no file holds. After any other error the thread is not ours to use.
        if error.kind() == io::ErrorKind::PermissionDenied {
            thread.system_call(libc::SYS_munmap, [mapping, size, 0, 0, 0, 0])?;
        }
        return Err(error);
    }
    let (id, entry, argument) = Payload::thread_arguments(mapping);
    thread.create_thread([id, 0, entry, argument, 0, 0])?;
    Ok(mapping)
}

/// A stopped thread whose way back is on its stack.
struct Borrowed<'a> {
    tracee: &'a Tracee,
    target: &'a Target,
    /// Its registers, with the stack pointer at the frame.
    registers: Registers,
}

impl<'a> Borrowed<'a> {
    fn new(tracee: &'a Tracee, target: &'a Target) -> io::Result<Self> {
        let found = tracee.registers()?;
        let stack = processor::stack_pointer(&found);
        if !processor::is_idle(tracee, &target.memory, &found)?
            || !target.is_writable(stack.saturating_sub(STACK_NEEDED)..stack)
        {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let registers = processor::write_frame(tracee, &target.memory, &found, target.sigreturn)?;
        Ok(Self { tracee, target, registers })
    }

    /// Points the thread at a call. From this one write on, the thread needs nothing more from us.
    fn begin(&self, address: u64, number: u64, arguments: [u64; 6]) -> io::Result<()> {
        self.tracee.set_registers(&processor::calling(&self.registers, address, number, arguments))?;
        // Only now, when the frame is sure to restore the mask. Signals go to the job's own threads meanwhile,
        // and the new thread inherits the mask.
        let never_blocked = FAULTS.iter().chain(&OF_GLIBC);
        self.tracee.block_signals(never_blocked.fold(u64::MAX, |mask, signal| mask & !(1 << (signal - 1))))
    }

    /// Leaves the thread stopped just after the call, where it can be given another.
    fn system_call(&self, number: i64, arguments: [u64; 6]) -> io::Result<u64> {
        self.begin(self.target.system_call, number as u64, arguments)?;
        self.tracee.step()?;
        result_of(&self.tracee.step()?)
    }

    /// Follows `pthread_create` to its end, since its result is lost on the way back.
    fn create_thread(&self, arguments: [u64; 6]) -> io::Result<()> {
        self.begin(self.target.pthread_create, 0, arguments)?;
        let mut outcome = Err(io::ErrorKind::OutOfMemory.into());
        loop {
            let number = processor::call_number(&self.tracee.step()?);
            let left = self.tracee.step()?;
            match number {
                libc::SYS_clone | libc::SYS_clone3 => outcome = result_of(&left).map(drop),
                libc::SYS_rt_sigreturn => return outcome,
                _ => {}
            }
        }
    }
}

fn result_of(registers: &Registers) -> io::Result<u64> {
    match processor::call_result(registers) {
        error @ FIRST_ERROR.. => Err(io::Error::from_raw_os_error(-(error as i32))),
        result => Ok(result),
    }
}
