//! Points libcuda's import of `ioctl` at our hook. That is one aligned write to its offset table, and patches no code.
#![allow(unsafe_code)]

use core::ffi::c_int;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::elf::{DYNAMIC, Image, READ_ONLY_AFTER_LOADING};
use crate::memory::{Memory, field};
use crate::sys::{self, Call, number};
use crate::{hook, maps, requests};

const STRINGS: usize = 5;
const SYMBOLS: usize = 6;
/// The tags of the address and the length of the relocations for calls, and of the rest.
const RELOCATIONS: [(usize, usize); 2] = [(23, 2), (7, 8)];

unsafe extern "C" {
    fn ioctl(descriptor: c_int, code: usize, ...) -> c_int;
}

static NEXT: AtomicUsize = AtomicUsize::new(0);

/// What the slot held before: the C library's function, or another hook. Only for calls that came through the slot.
pub fn next() -> extern "C" fn(c_int, usize, usize) -> c_int {
    // SAFETY: `take` stores a function of this type there before it points the slot at the hook.
    unsafe { core::mem::transmute(NEXT.load(Acquire)) }
}

pub struct Slot {
    driver: Image,
    /// Where the driver's last mapping ends.
    end: usize,
    address: usize,
}

impl Slot {
    /// `None` in a process that has not loaded the driver.
    pub fn find(buffer: &mut [u8]) -> Option<Self> {
        let (mut base, mut end) = (0, 0);
        maps::find(buffer, |mapping| {
            let version = maps::file_name(mapping.path).strip_prefix(b"libcuda.so")?;
            if base == 0 || base == mapping.base {
                (base, end) = (mapping.base, mapping.end);
                requests::RELEASE.store(number(version.get(1..)?, 10).0, Relaxed);
            }
            None::<()>
        });
        let memory = &mut Memory::new();
        let driver = Image::at(memory, base)?;
        let dynamic = driver.segment(memory, DYNAMIC).and_then(|(at, length)| memory.bytes(at, length))?;
        let value = |tag| {
            let found = dynamic.as_chunks::<16>().0.iter().find(|entry| field::<8>(*entry, 0) == tag)?;
            Some(field::<8>(found, 8))
        };
        // glibc relocates these in place, unless they are read-only.
        let table = |tag| value(tag).map(|at| if at < base { at + driver.bias } else { at });
        let (strings, symbols) = (table(STRINGS)?, table(SYMBOLS)?);
        let address = RELOCATIONS.iter().find_map(|&(start, length)| {
            let start = table(start)?;
            (0..value(length)? / 24).find_map(|entry| {
                let entry = memory.bytes(start + 24 * entry, 24)?;
                let name = strings + memory.u32(symbols + 24 * field::<4>(entry, 12))? as usize;
                (memory.array(name)? == *b"ioctl\0").then_some(driver.bias + field::<8>(entry, 0))
            })
        })?;
        Some(Self { driver, end, address })
    }

    pub fn take(self) -> Option<()> {
        let size = sys::getpagesize() as usize;
        let page = self.address & !(size - 1);
        let protected = self.driver.segment(&mut Memory::new(), READ_ONLY_AFTER_LOADING);
        let is_protected =
            protected.is_some_and(|(at, length)| at <= self.address && page + size <= at + length);
        // SAFETY: the page holds only the driver's table, and stays readable throughout.
        let protect = |access| unsafe { sys::call(Call::Mprotect, [page, size, access]) };
        if is_protected {
            protect(sys::WRITABLE)?;
        }
        // SAFETY: the loader itself writes an aligned address there, and the page is writable.
        let slot = unsafe { AtomicUsize::from_ptr(self.address as *mut usize) };
        let _ = slot.try_update(AcqRel, Acquire, |before| {
            // A slot that has never been used points into the driver, at code that would overwrite it.
            let is_unbound = (self.driver.base..self.end).contains(&before);
            NEXT.store(if is_unbound { ioctl as *const () as usize } else { before }, Release);
            Some(hook::ioctl as *const () as usize)
        });
        if is_protected {
            protect(sys::READABLE)?;
        }
        Some(())
    }
}
