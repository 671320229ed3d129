//! Finds loaded files in the kernel's list of mappings.
//!
//! The loader's own list needs its lock, which a thread may hold while it waits for Python's, as under threadpoolctl.

use crate::sys::{File, before, number};

pub struct Mapping<'a> {
    pub start: usize,
    pub end: usize,
    /// Where its file's first page is, or 0.
    pub base: usize,
    pub path: &'a [u8],
}

/// Visits each mapping until `visit` gives a value.
pub fn find<T>(buffer: &mut [u8], mut visit: impl FnMut(Mapping) -> Option<T>) -> Option<T> {
    let mut first = (0, 0);
    File::open(b"/proc/thread-self/maps\0")?.find_line(buffer, |line| {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let (range, offset, inode) = (fields.next()?, fields.nth(1)?, number(fields.nth(1)?, 10).0);
        let (start, rest) = number(range, 16);
        if inode != 0 && number(offset, 16).0 == 0 {
            first = (inode, start as usize);
        }
        visit(Mapping {
            start: start as usize,
            end: number(rest.get(1..)?, 16).0 as usize,
            base: if first.0 == inode { first.1 } else { 0 },
            path: fields.next().unwrap_or_default().trim_ascii_start(),
        })
    })
}

/// Whether a memfd of this name is mapped.
pub fn has_memfd(buffer: &mut [u8], name: &[u8]) -> bool {
    find(buffer, |mapping| (before(mapping.path.strip_prefix(b"/memfd:")?, b' ') == name).then_some(()))
        .is_some()
}

pub fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}
