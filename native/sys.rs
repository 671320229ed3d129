//! System calls, and the few functions of the C library that take no lock.
//!
//! Calls go through `syscall`, since the usual wrappers are points at which a thread can be cancelled.
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_int, c_long};

#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
#[derive(Clone, Copy)]
pub enum Call {
    Close = 3, Mmap = 9, Mprotect = 10, Munmap = 11, Sigaction = 13, Sigmask = 14, Pread = 17, Madvise = 28,
    Nanosleep = 35, Getpid = 39, Execve = 59, Wait = 61, Kill = 62, Fcntl = 72, Ftruncate = 77, Fchmod = 91,
    Sigtimedwait = 128, Prctl = 157, Gettid = 186, Tgkill = 234, Openat = 257, Prlimit = 302, Memfd = 319,
}

#[cfg(target_arch = "aarch64")]
#[rustfmt::skip]
#[derive(Clone, Copy)]
pub enum Call {
    Close = 57, Mmap = 222, Mprotect = 226, Munmap = 215, Sigaction = 134, Sigmask = 135, Pread = 67, Madvise = 233,
    Nanosleep = 101, Getpid = 172, Execve = 221, Wait = 260, Kill = 129, Fcntl = 25, Ftruncate = 46, Fchmod = 52,
    Sigtimedwait = 137, Prctl = 167, Gettid = 178, Tgkill = 131, Openat = 56, Prlimit = 261, Memfd = 279,
}

pub const READABLE: usize = 1;
pub const WRITABLE: usize = 3;
const SHARED: usize = 1;
const PRIVATE_ANONYMOUS: usize = 0x22;
/// The size of the kernel's set of signals.
pub const SIGNAL_SET: usize = 8;

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    safe fn __errno_location() -> *mut c_int;
    fn getenv(name: *const c_char) -> *const c_char;
    safe fn clock_gettime(clock: c_int, time: &mut [i64; 2]) -> c_int;
    pub safe fn getpagesize() -> c_int;
    safe fn abort() -> !;
}

/// Nothing can reach this, and a test shows that by the absence of `abort` from the library's imports.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}

/// `None` for an error.
///
/// # Safety
/// The arguments must be valid for the call.
pub unsafe fn call<const N: usize>(call: Call, given: [usize; N]) -> Option<usize> {
    let [a, b, c, d, e, f] = core::array::from_fn(|place| given.get(place).copied().unwrap_or(0));
    // SAFETY: the caller's promise.
    usize::try_from(unsafe { syscall(call as c_long, a, b, c, d, e, f) }).ok()
}

pub fn errno() -> c_int {
    // SAFETY: the C library gives the address of this thread's own variable.
    unsafe { *__errno_location() }
}

pub fn set_errno(value: c_int) {
    // SAFETY: as above.
    unsafe { *__errno_location() = value }
}

pub fn pid() -> usize {
    // SAFETY: it takes no arguments.
    unsafe { call(Call::Getpid, []) }.unwrap_or(0)
}

pub fn thread() -> usize {
    // SAFETY: it takes no arguments.
    unsafe { call(Call::Gettid, []) }.unwrap_or(0)
}

fn clock_ms(clock: c_int) -> u64 {
    let mut time = [0; 2];
    clock_gettime(clock, &mut time);
    time[0] as u64 * 1_000 + time[1] as u64 / 1_000_000
}

pub fn unix_ms() -> u64 {
    clock_ms(0)
}

pub fn monotonic_ms() -> u64 {
    clock_ms(1)
}

pub fn sleep_us(microseconds: u64) {
    let time = [0, microseconds * 1_000];
    // SAFETY: the kernel only reads the time.
    unsafe { call(Call::Nanosleep, [time.as_ptr() as usize]) };
}

/// Empty if it is not set. Use it at once, since the job may change it.
pub fn variable(name: &CStr) -> &[u8] {
    // SAFETY: the name is a C string, and so is a value that is not null.
    unsafe { getenv(name.as_ptr()).as_ref().map_or(&[], |value| CStr::from_ptr(value).to_bytes()) }
}

/// The number at the start of `text`, and what follows it.
pub fn number(text: &[u8], radix: u32) -> (u64, &[u8]) {
    let digits = text.iter().map_while(|&byte| char::from(byte).to_digit(radix.clamp(2, 16)));
    let add = |(sum, count): (u64, usize), digit| (sum * u64::from(radix) + u64::from(digit), count + 1);
    let (value, length) = digits.fold((0, 0), add);
    (value, text.get(length..).unwrap_or_default())
}

/// What follows the first `part` of `text`.
pub fn after<'a>(text: &'a [u8], part: &[u8]) -> Option<&'a [u8]> {
    let first = part.first()?;
    let mut starts = text.iter().enumerate().filter(|(_, byte)| *byte == first);
    starts.find_map(|(place, _)| text.get(place..)?.strip_prefix(part))
}

/// What comes before the first `end` of `text`, or all of it.
pub fn before(text: &[u8], end: u8) -> &[u8] {
    text.split(|&byte| byte == end).next().unwrap_or_default()
}

/// Copies as much as fits.
pub fn copy(to: &mut [u8], from: &[u8]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
}

/// Maps a file for writing, or with none gives new zeroed memory.
pub fn map(length: usize, file: Option<usize>) -> Option<usize> {
    let flags = if file.is_some() { SHARED } else { PRIVATE_ANONYMOUS };
    // SAFETY: a mapping with no fixed address replaces nothing.
    unsafe { call(Call::Mmap, [0, length, WRITABLE, flags, file.unwrap_or(usize::MAX)]) }
}

pub struct File(pub usize);

impl File {
    /// `path` is ended by a zero. Nothing waits, and no terminal is acquired, whatever it names.
    pub fn open(path: &[u8]) -> Option<Self> {
        const HERE: usize = -100isize as usize;
        const CLOEXEC_NONBLOCK_NOCTTY: usize = 0o2_000_000 | 0o4_000 | 0o400;
        path.contains(&0).then_some(())?;
        // SAFETY: the path has its zero.
        unsafe { call(Call::Openat, [HERE, path.as_ptr() as usize, CLOEXEC_NONBLOCK_NOCTTY]) }.map(Self)
    }

    /// The part of `buffer` that was filled. A pipe gives nothing, and so loses nothing.
    pub fn read_at<'a>(&self, buffer: &'a mut [u8], offset: usize) -> &'a [u8] {
        // SAFETY: the kernel writes at most the buffer's length.
        let filled =
            unsafe { call(Call::Pread, [self.0, buffer.as_mut_ptr() as usize, buffer.len(), offset]) };
        buffer.get(..filled.unwrap_or(0)).unwrap_or_default()
    }

    /// Visits each line until `visit` gives a value. A line that is longer than `buffer` ends the search.
    pub fn find_line<T>(&self, buffer: &mut [u8], mut visit: impl FnMut(&[u8]) -> Option<T>) -> Option<T> {
        let (mut offset, mut kept) = (0, 0);
        loop {
            let read = self.read_at(buffer.get_mut(kept..)?, offset).len();
            let filled = buffer.get(..kept + read)?;
            if read == 0 {
                return (kept < buffer.len()).then(|| visit(filled))?;
            }
            let mut whole = 0;
            for line in
                filled.split_inclusive(|&byte| byte == b'\n').filter_map(|line| line.strip_suffix(b"\n"))
            {
                if let Some(found) = visit(line) {
                    return Some(found);
                }
                whole += line.len() + 1;
            }
            (offset, kept) = (offset + read, kept + read - whole);
            for place in 0..kept {
                *buffer.get_mut(place)? = *buffer.get(whole + place)?;
            }
        }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { call(Call::Close, [self.0]) };
    }
}

/// Keeps the job's signal handlers off this thread until it is dropped. Those of faults stay.
pub struct SignalsBlocked(u64);

impl SignalsBlocked {
    pub fn new() -> Self {
        const BLOCK: usize = 0;
        // SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV and SIGSYS.
        let blocked = [4, 5, 7, 8, 11, 31].iter().fold(u64::MAX, |mask, signal| mask & !(1 << (signal - 1)));
        let mut before = 0;
        // SAFETY: both sets are valid places.
        unsafe {
            call(Call::Sigmask, [BLOCK, &raw const blocked as usize, &raw mut before as usize, SIGNAL_SET])
        };
        Self(before)
    }
}

impl Drop for SignalsBlocked {
    fn drop(&mut self) {
        const SET: usize = 2;
        // SAFETY: the set is the one that the kernel gave.
        unsafe { call(Call::Sigmask, [SET, &raw const self.0 as usize, 0, SIGNAL_SET]) };
    }
}

/// A number that changes when this thread gains a seccomp filter, and is 0 with none. `agent::seccomp` has the same.
pub fn filter_state() -> u64 {
    let mut state = 0;
    let add = |line: &[u8]| {
        let value = line.strip_prefix(b"Seccomp:\t").or(line.strip_prefix(b"Seccomp_filters:\t"));
        state += value.map_or(0, |value| number(value, 10).0);
        None::<()>
    };
    File::open(b"/proc/thread-self/status\0").map(|status| status.find_line(&mut [0; 2048], add));
    state
}
