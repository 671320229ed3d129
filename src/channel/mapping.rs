//! A channel mapped into memory: a job's own, or one that a monitor must still read after its job has exited.
//!
//! A write through a mapping cannot land in a file that has taken over the channel's descriptor.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use memmap2::{MmapOptions, MmapRaw};

use super::layout::SIZE;

const WORD: usize = size_of::<usize>();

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

/// Another process's channel or ledger, which stays readable after that process has ended and takes no descriptor.
pub struct ReadOnlyMapping(MmapRaw);

impl ReadOnlyMapping {
    /// `file` is a verified channel, and so is long enough and sealed against shrinking.
    pub fn new(file: &File) -> io::Result<Self> {
        // A hole in a file of huge pages can raise SIGBUS, where one in an ordinary memfd reads as zeros.
        if rustix::fs::fstatfs(file)?.f_type != libc::TMPFS_MAGIC as rustix::fs::FsWord {
            return Err(io::Error::other("it is not an ordinary memfd"));
        }
        MmapOptions::new().len(SIZE as usize).map_raw_read_only(file).map(Self)
    }
}

impl FileExt for ReadOnlyMapping {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        // SAFETY: the mapping is aligned, has this length and lives as long as `self`. Its writer may change it at
        // any moment, which atomics allow, and relaxed loads of words are allowed on read-only memory.
        let words: &[AtomicUsize] =
            unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / WORD) };
        // Whole words, so that a counter is never seen half changed.
        let (first, skipped) = (offset as usize / WORD, offset as usize % WORD);
        let wanted = words.iter().skip(first).take((skipped + buffer.len()).div_ceil(WORD));
        let loaded = Vec::from_iter(wanted.map(|word| word.load(Ordering::Relaxed).to_ne_bytes()));
        loaded.as_flattened().get(skipped..).unwrap_or_default().read(buffer)
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<usize> {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_only_mapping_reads_as_its_file_does() {
        let file = File::from(rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::empty()).unwrap());
        file.write_all_at(&Vec::from_iter((0..SIZE).map(|place| (place % 251) as u8)), 0).unwrap();
        let mapping = ReadOnlyMapping::new(&file).unwrap();
        for offset in (0..17).chain(SIZE - 17..SIZE + 17) {
            for length in 0..20 {
                let (mut ours, mut theirs) = (vec![0; length], vec![0; length]);
                let counts =
                    (mapping.read_at(&mut ours, offset).unwrap(), file.read_at(&mut theirs, offset).unwrap());
                assert_eq!((counts.0, ours), (counts.1, theirs));
            }
        }
    }
}
