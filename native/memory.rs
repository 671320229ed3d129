//! Reads this process's memory at addresses that may be wrong, without a fault.
#![allow(unsafe_code)]

use crate::sys::{self, Call, SIGNAL_SET};

const PAGE: usize = 4096;
const EINVAL: i32 = 22;
/// More than any string or table that is read in one piece.
const LONGEST: usize = 1 << 20;

/// It remembers which pages were readable, so it must not outlive the request that it was made for.
/// Only what this thread is using is read: its stack, the libraries on that, and its Python frames.
pub struct Memory {
    readable: [usize; 32],
}

impl Memory {
    pub fn new() -> Self {
        Self { readable: [0; 32] }
    }

    fn is_readable(&mut self, page: usize) -> bool {
        let Some(known) = self.readable.get_mut(page % 32).filter(|_| page != 0) else { return false };
        // SAFETY: the kernel reads the set before it finds that the operation is invalid, and then changes nothing.
        let probe = || unsafe { sys::call(Call::Sigmask, [usize::MAX, page * PAGE, 0, SIGNAL_SET]) };
        if *known != page && probe().is_none() && sys::errno() == EINVAL {
            *known = page;
        }
        *known == page
    }

    pub fn bytes<'a>(&mut self, address: usize, length: usize) -> Option<&'a [u8]> {
        let last = address.checked_add(length.max(1) - 1).filter(|_| length <= LONGEST)?;
        (address / PAGE..last / PAGE + 1).all(|page| self.is_readable(page)).then_some(())?;
        // SAFETY: every page of it is readable, and stays so while this thread is inside the driver.
        Some(unsafe { core::slice::from_raw_parts(address as *const u8, length) })
    }

    pub fn array<const N: usize>(&mut self, address: usize) -> Option<[u8; N]> {
        self.bytes(address, N)?.first_chunk().copied()
    }

    pub fn word(&mut self, address: usize) -> Option<usize> {
        self.array(address).map(usize::from_le_bytes)
    }

    pub fn u32(&mut self, address: usize) -> Option<u32> {
        self.array(address).map(u32::from_le_bytes)
    }
}

/// The little-endian number of `N` bytes at this place, or 0 past the end.
pub fn field<const N: usize>(bytes: &[u8], place: usize) -> usize {
    let found = bytes.get(place..).and_then(<[u8]>::first_chunk::<N>);
    found.map_or(0, |found| found.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
}
