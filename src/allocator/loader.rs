//! Loads shared libraries into the job, and makes sure that cudarc finds the same CUDA driver.
//!
//! The driver is `libcuda.so.1`, but cudarc asks for `libcuda.so` first and cannot be told otherwise.
//! Where the toolkit's `stubs` directory is on the library path, that name is a stub whose every call
//! fails. The dynamic loader prefers a library that is loaded already to any file, so we load an
//! alias: a library with no code, which is named `libcuda.so` and depends on `libcuda.so.1`.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;

use libloading::os::unix::Library;
use rustix::fs::MemfdFlags;

use super::Error;

const DRIVER: &str = "libcuda.so.1";
const LINK_NAME: &str = "libcuda.so";

/// Call this before cudarc, which panics for lack of a driver.
pub fn load_driver() -> Result<(), Error> {
    open(DRIVER, 0).map_err(|_| Error::NoDriver)?;
    // A failure with no message means that the name leads to a file, and that file is not the driver just loaded.
    if let Err(libloading::Error::DlOpenUnknown) = open(LINK_NAME, libc::RTLD_NOLOAD) {
        // Without the alias, cudarc's first call reports that it has met a stub.
        let _ = load_alias();
    }
    Ok(())
}

/// The library is never closed, so pointers into it stay valid.
fn open(name: &str, flags: c_int) -> Result<ManuallyDrop<Library>, libloading::Error> {
    // SAFETY: the only code that this crate loads, and so runs, is NVIDIA's libraries and libstdc++.
    unsafe { Library::open(Some(name), libc::RTLD_LAZY | flags) }.map(ManuallyDrop::new)
}

/// A symbol of a library, which is loaded unless `flags` has `RTLD_NOLOAD`.
///
/// It is never inlined, so that a caller which throws a C++ exception has nothing to drop.
///
/// # Safety
///
/// `T` is the pointer type of the symbol.
#[inline(never)]
pub unsafe fn symbol<T: Copy>(library: &str, flags: c_int, name: &CStr) -> Option<T> {
    // SAFETY: the library stays open, and the caller vouches for the type.
    Some(*unsafe { open(library, flags).ok()?.get::<T>(name) }.ok()?)
}

fn load_alias() -> io::Result<()> {
    let mut file = File::from(rustix::fs::memfd_create("libcuda-alias", MemfdFlags::CLOEXEC)?);
    file.write_all(&alias())?;
    // The loader remembers this path. The dot keeps it apart from any that the job may load later.
    let path = format!("{}/./{}", std::fs::canonicalize("/proc/self/fd")?.display(), file.as_raw_fd());
    open(&path, 0).map(drop).map_err(io::Error::other)
}

/// The alias as a 64-bit little-endian ELF file: a header, three segments, and the dynamic section
/// with the two tables that it must point to.
fn alias() -> Vec<u8> {
    const DYNAMIC_AT: u64 = 64 + 3 * 56;
    const SYMBOLS_AT: u64 = DYNAMIC_AT + 7 * 16;
    const NAMES_AT: u64 = SYMBOLS_AT + 24;
    let names = format!("\0{DRIVER}\0{LINK_NAME}\0").into_bytes();
    let machine = if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 };

    let mut elf = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    elf.extend([libc::ET_DYN, machine].map(u16::to_le_bytes).concat());
    elf.extend(libc::EV_CURRENT.to_le_bytes());
    elf.extend([0, 64, 0].map(u64::to_le_bytes).concat()); // Offsets: entry point, segments, sections.
    elf.extend(0u32.to_le_bytes()); // Flags.
    elf.extend([64, 56, 3, 0, 0, 0].map(u16::to_le_bytes).concat()); // Sizes and counts of the headers.
    for (kind, start, size, alignment) in [
        (libc::PT_LOAD, 0, NAMES_AT + names.len() as u64, rustix::param::page_size() as u64),
        (libc::PT_DYNAMIC, DYNAMIC_AT, SYMBOLS_AT - DYNAMIC_AT, 8),
        // Without this segment the loader would make the job's stacks executable.
        (libc::PT_GNU_STACK, 0, 0, 16),
    ] {
        elf.extend([kind, libc::PF_R | libc::PF_W].map(u32::to_le_bytes).concat());
        elf.extend([start, start, start, size, size, alignment].map(u64::to_le_bytes).concat());
    }
    let dynamic = [
        [1, 1],                        // DT_NEEDED
        [14, 2 + DRIVER.len() as u64], // DT_SONAME
        [5, NAMES_AT],                 // DT_STRTAB
        [10, names.len() as u64],      // DT_STRSZ
        [6, SYMBOLS_AT],               // DT_SYMTAB
        [11, NAMES_AT - SYMBOLS_AT],   // DT_SYMENT
        [0, 0],                        // DT_NULL
    ];
    elf.extend(dynamic.into_iter().flatten().flat_map(u64::to_le_bytes));
    elf.resize(NAMES_AT as usize, 0);
    elf.extend(names);
    elf
}
