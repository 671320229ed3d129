//! Gives back the pages of this executable and its libraries that only its start needed. Most are the driver's.
#![allow(unsafe_code)]

use procfs_core::process::{MMPermissions, MemoryMap};

use super::files::PROC;
use super::memory::read_maps;

/// Those that are still wanted come back from the page cache as they are used.
pub fn give_back() {
    // gVisor reports no private copies, whatever there are.
    if PROC.is_gvisor() {
        return;
    }
    let Ok(all) = read_maps(&PROC.path("self", "smaps")) else { return };
    let is_program = |file: &MemoryMap| {
        let is_its_code =
            |each: &MemoryMap| each.inode == file.inode && each.perms.contains(MMPermissions::EXECUTE);
        file.inode != 0 && all.iter().any(is_its_code)
    };
    let is_unchanged = |mapping: &MemoryMap| {
        !mapping.perms.intersects(MMPermissions::WRITE | MMPermissions::SHARED)
            && mapping.extension.map.get("Anonymous") == Some(&0)
            && mapping.extension.map.get("Swap") == Some(&0)
    };
    for mapping in all.iter().filter(|&it| is_unchanged(it) && is_program(it)) {
        let (start, end) = mapping.address;
        // SAFETY: no page of it is a private copy, and none can become one, so each is read again from the file.
        unsafe { libc::madvise(start as *mut _, (end - start) as usize, libc::MADV_DONTNEED) };
    }
    // SAFETY: this only returns free pages of the heap.
    unsafe { libc::malloc_trim(0) };
}
