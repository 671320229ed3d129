//! Gives back the pages of this executable that only its start needed.
#![allow(unsafe_code)]

use itertools::Itertools;
use procfs_core::process::MMPermissions;

use super::files::PROC;
use super::memory::{file_name, mappings};

/// Those that are still wanted come back from the page cache as they are used.
pub fn give_back() {
    let Ok(all) = mappings(&PROC.path("self", "")) else { return };
    let here = give_back as *const () as u64;
    let Some(code) = all.iter().find(|mapping| (mapping.address.0..mapping.address.1).contains(&here)) else {
        return;
    };
    // What the loader has written to comes after the code.
    let of_file = all.iter().filter(|mapping| mapping.inode == code.inode && file_name(mapping).is_some());
    for mapping in of_file.take_while_inclusive(|mapping| mapping.address != code.address) {
        if !mapping.perms.contains(MMPermissions::WRITE) {
            let (start, end) = mapping.address;
            // SAFETY: these pages have never been written, so they are read again from the file unchanged.
            unsafe { libc::madvise(start as *mut _, (end - start) as usize, libc::MADV_DONTNEED) };
        }
    }
    // SAFETY: this only returns free pages of the heap.
    unsafe { libc::malloc_trim(0) };
}
