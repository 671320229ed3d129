//! Has an idle thread of the CUDA driver start a new thread in the job. Only x86-64 is supported.
//!
//! The job must survive our death at any instant, so nothing here is ever undone by us. Before the thread's
//! registers change, all of its state is written to the unused part of its stack, as the frame that the
//! kernel makes for a signal handler. Each call that it then makes for us is started by one write of its
//! registers, and returns into `rt_sigreturn`, as a handler does. So after every step the thread, if let go,
//! finishes that call and puts itself back into `poll`. The worst that can remain is one unused mapping.
//!
//! A thread that waits in `poll` holds none of the C library's locks, which is why no other is taken.
//! `tracee` makes the requests, and `payload` is what the new thread runs.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::payload::{PAGE, Payload};
use super::target::Target;
use super::tracee::{Registers, Tracee};
use crate::channel::signals::FAULTS;

/// Below the stack pointer, a function may use this much without saying so.
const RED_ZONE: u64 = 128;
/// Ample for the frame and for `pthread_create`.
const STACK_NEEDED: u64 = 64 << 10;
/// The kernel's result for a `poll` that was interrupted and is to go on.
const ERESTART_RESTARTBLOCK: i64 = -516;
/// The same for a call that is to be made anew.
const ERESTARTNOHAND: i64 = -514;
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

/// Has a stopped thread go on with a new `poll`. It would use `restart_syscall`, which a filter may forbid.
pub fn poll_again(tracee: &Tracee) -> io::Result<()> {
    let found = tracee.registers()?;
    if is_in_poll(&found) {
        tracee.set_registers(&Registers { rax: ERESTARTNOHAND as u64, ..found })?;
    }
    Ok(())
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
        if !is_in_poll(&found) || !target.is_writable(found.rsp.saturating_sub(STACK_NEEDED)..found.rsp) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        // `rt_sigreturn` forgets an interrupted call, so the thread goes back to the instruction that made it.
        let resumed = Registers { rip: found.rip - 2, rax: libc::SYS_poll as u64, ..found };
        let frame = write_frame(&target.memory, tracee, &resumed, target.sigreturn)?;
        // The kernel would restart the interrupted call on top of ours if it still knew that call's number.
        Ok(Self { tracee, target, registers: Registers { rsp: frame, orig_rax: u64::MAX, ..found } })
    }

    /// Points the thread at a call. From this one write on, the thread needs nothing more from us.
    fn begin(&self, rip: u64, rax: u64, [rdi, rsi, rdx, fourth, r8, r9]: [u64; 6]) -> io::Result<()> {
        // A function takes its fourth argument in rcx, and a system call in r10.
        let call = Registers { rip, rax, rdi, rsi, rdx, rcx: fourth, r10: fourth, r8, r9, ..self.registers };
        self.tracee.set_registers(&call)?;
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
            let number = self.tracee.step()?.orig_rax as i64;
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
    match registers.rax {
        FIRST_ERROR.. => Err(io::Error::from_raw_os_error(-(registers.rax as i32))),
        result => Ok(result),
    }
}

fn is_in_poll(registers: &Registers) -> bool {
    // A wait that was interrupted before, as by Ctrl-Z, goes on under another number and with the same
    // arguments. Of the waits that do so, only `poll` has a pointer and then a small count: the sleeps have a
    // clock or two pointers, and a futex has an operation, which is 0, 9, or 128 and more.
    let has_its_arguments = registers.rdi as i64 >= 1 << 16 && matches!(registers.rsi, 1..=8 | 10..=127);
    let number = registers.orig_rax as i64;
    registers.rax as i64 == ERESTART_RESTARTBLOCK
        && (number == libc::SYS_poll || number == libc::SYS_restart_syscall && has_its_arguments)
}

/// Writes the kernel's `rt_sigframe` below the thread's stack pointer, and returns its address.
fn write_frame(memory: &File, tracee: &Tracee, to: &Registers, sigreturn: u64) -> io::Result<u64> {
    let state = for_sigreturn(tracee.extended_state()?).ok_or(io::ErrorKind::Unsupported)?;
    let state_address = (to.rsp - RED_ZONE - state.len() as u64) & !63;
    let words = [
        // The return address, the flags and the link.
        &[sigreturn, 0, 0][..],
        // The kernel rejects an alternate signal stack of no size, and so keeps the one that the thread has.
        &[0; 3],
        &[to.r8, to.r9, to.r10, to.r11, to.r12, to.r13, to.r14, to.r15],
        &[to.rdi, to.rsi, to.rbp, to.rbx, to.rdx, to.rax, to.rcx, to.rsp, to.rip, to.eflags],
        &[to.cs | to.ss << 48, 0, 0, 0, 0, state_address],
        &[0; 8],
        &[tracee.blocked_signals()?],
    ]
    .concat();
    // As after a `call` instruction, the return address lies just below a multiple of 16.
    let frame = ((state_address - 8 * words.len() as u64) & !15) - 8;
    memory.write_all_at(&state, state_address)?;
    memory.write_all_at(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>(), frame)?;
    Ok(frame)
}

/// Adds the marks without which `rt_sigreturn` would restore only the oldest of the extended registers.
fn for_sigreturn(mut state: Vec<u8>) -> Option<Vec<u8>> {
    const NOTES: usize = 464;
    const HEADER: std::ops::Range<usize> = 512..576;
    const MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
    const AMX_TILES: u64 = 1 << 18;
    let word = |at: usize| Some(u64::from_le_bytes(*state.get(at..)?.first_chunk()?));
    // The kernel takes no more state than it keeps for this thread, and keeps tiles only for one that uses them.
    let features = word(NOTES)? & !AMX_TILES | word(HEADER.start)?;
    let parts =
        (2..64).filter(|bit| features >> bit & 1 == 1).map(|bit| std::arch::x86_64::__cpuid_count(0xd, bit));
    let size = parts.map(|part| part.ebx + part.eax).fold(HEADER.end as u32, u32::max);
    state.resize(size as usize, 0);
    let notes = [MAGIC[0], size + 4, features as u32, (features >> 32) as u32, size, 0, 0, 0, 0, 0, 0, 0];
    state[NOTES..HEADER.start].copy_from_slice(notes.map(u32::to_le_bytes).as_flattened());
    state.extend(MAGIC[1].to_le_bytes());
    Some(state)
}
