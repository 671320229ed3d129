//! A job's own channel, mapped into its memory.
//!
//! A write through a mapping cannot land in a file that has taken over the channel's descriptor.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU8, Ordering};

use memmap2::MmapRaw;

pub struct Mapping(MmapRaw);

impl Mapping {
    pub fn new(file: &File) -> io::Result<Self> {
        MmapRaw::map_raw(file).map(Self)
    }

    fn bytes_from(&self, offset: u64) -> &[AtomicU8] {
        // SAFETY: the mapping is writable, has this length and lives as long as `self`. Monitors
        // write to it at any moment, which atomics allow. A channel is sealed against shrinking.
        let bytes = unsafe { std::slice::from_raw_parts(self.0.as_mut_ptr().cast(), self.0.len()) };
        bytes.get(offset as usize..).unwrap_or_default()
    }
}

impl FileExt for Mapping {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let bytes = self.bytes_from(offset);
        buffer.iter_mut().zip(bytes).for_each(|(to, from)| *to = from.load(Ordering::Relaxed));
        Ok(buffer.len().min(bytes.len()))
    }

    fn write_at(&self, buffer: &[u8], offset: u64) -> io::Result<usize> {
        let bytes = self.bytes_from(offset);
        buffer.iter().zip(bytes).for_each(|(from, to)| to.store(*from, Ordering::Relaxed));
        Ok(buffer.len().min(bytes.len()))
    }
}
