//! Spares the driver's library the page faults of its start.
//!
//! `nvmlInit` clears all 13 MiB of the library's zeroed data, and takes a fault for every 4 KiB. So this asks for huge
//! pages there, and has other cores map them meanwhile.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;

use crate::monitor::parallel;

const NAME: &[u8] = b"libnvidia-ml.so";
/// One huge page.
const PIECE: usize = 2 << 20;
/// With the library's own. More only wait for each other.
const MOST_THREADS: usize = 4;
/// A library with more than this may well not use it all.
const MOST: usize = 32 << 20;
/// Kernels before 5.14 refuse it.
const MADV_POPULATE_WRITE: c_int = 23;

/// Loads the library for good, and does not wait for its pages.
pub(super) fn prepare() {
    // SAFETY: it is the library that the wrapper is about to load anyway, which also reports any failure.
    std::mem::forget(unsafe { libloading::Library::new(super::LIBRARY) });
    let mut data: Range<usize> = 0..0;
    // SAFETY: `find` takes the pointer for what it is, and the range outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(find), (&raw mut data).cast()) };
    let first = data.start.next_multiple_of(PIECE);
    // From the far end, since the library begins at the near one.
    let pieces = Vec::from_iter((first..data.end.saturating_sub(PIECE)).step_by(PIECE).rev());
    if pieces.is_empty() || data.len() > MOST {
        return;
    }
    // SAFETY: neither piece of advice changes a byte, and the library is never unloaded.
    let advise = |start: usize, length, advice| unsafe { libc::madvise(start as *mut _, length, advice) };
    advise(first, pieces.len() * PIECE, libc::MADV_HUGEPAGE);
    let helpers = parallel::threads_for(pieces.len(), 1).min(MOST_THREADS) - 1;
    let populate =
        move || parallel::map_on(helpers, &pieces, |&start| advise(start, PIECE, MADV_POPULATE_WRITE));
    // With no helper, the library faults them in by itself.
    let _ = (helpers > 0).then(|| std::thread::Builder::new().spawn(populate));
}

unsafe extern "C" fn find(object: *mut libc::dl_phdr_info, _: usize, data: *mut c_void) -> c_int {
    // SAFETY: the loader gives a valid record, with a name and this many headers. `data` is that of `prepare`.
    let (object, name, headers, data) = unsafe {
        let headers = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
        (&*object, CStr::from_ptr((*object).dlpi_name), headers, &mut *data.cast::<Range<usize>>())
    };
    let zeroed =
        headers.iter().find(|header| header.p_type == libc::PT_LOAD && header.p_memsz > header.p_filesz);
    let Some(zeroed) = zeroed.filter(|_| memchr::memmem::find(name.to_bytes(), NAME).is_some()) else {
        return 0;
    };
    let start = object.dlpi_addr + zeroed.p_vaddr;
    *data = (start + zeroed.p_filesz) as usize..(start + zeroed.p_memsz) as usize;
    1
}
