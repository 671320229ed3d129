//! The functions of `include/vramscope.h`, which documents them.

// For `no_mangle`. SAFETY: every name has the library's own prefix, so none can clash.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use cudarc::driver::sys::CUstream;

use super::status::{self, CallError, Status, guarded};
use super::{ALLOCATOR, ordinal, started};
use crate::allocator::Stats;
use crate::allocator::raw::Raw;

/// A pointer through which to give a result. It may be null.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

const NULL_RESULT: CallError = CallError::Invalid("a pointer for a result is null");

// `Stats` is the header's `vramscope_stats`. A new field would need a new structure there.
const _: () = assert!(size_of::<Stats>() == size_of::<[u64; 8]>());

/// For calls that have nothing to do before the first allocation.
pub fn on_device(device: c_int, work: impl FnOnce(&Raw, usize)) -> Status {
    guarded(|| {
        let ordinal = ordinal(device)?;
        if let Some(allocator) = ALLOCATOR.get() {
            work(allocator, ordinal);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_abi_version() -> c_int {
    1
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_last_error() -> *const c_char {
    status::message()
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_alloc(buffer: Out<u64>, bytes: usize, device: c_int, stream: CUstream) -> Status {
    guarded(|| {
        let buffer = buffer.ok_or(NULL_RESULT)?.write(0);
        *buffer = started()?.alloc(bytes, ordinal(device)?, stream)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_free(buffer: u64, device: c_int) -> Status {
    on_device(device, |allocator, ordinal| allocator.free(buffer, ordinal))
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_record_stream(buffer: u64, stream: CUstream) -> Status {
    guarded(|| {
        if let Some(allocator) = ALLOCATOR.get() {
            allocator.record_stream(buffer, stream);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_external_stream(stream: CUstream) -> Status {
    guarded(|| match started()?.add_external_stream(stream)? {
        true => Ok(()),
        false => Err(CallError::Invalid("the stream has allocated already, and must not be destroyed")),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_base_allocation(address: u64, buffer: Out<u64>, bytes: Out<usize>) -> Status {
    guarded(|| {
        let (buffer, bytes) = buffer.zip(bytes).ok_or(NULL_RESULT)?;
        let found = ALLOCATOR.get().and_then(|allocator| allocator.base_allocation(address));
        let (start, size) = found.ok_or(CallError::Invalid("the address is in no live buffer"))?;
        buffer.write(start);
        bytes.write(size as usize);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_empty_cache(returned: Out<u64>) -> Status {
    guarded(|| {
        let returned = returned.map(|returned| returned.write(0));
        let bytes = ALLOCATOR.get().map_or(Ok(0), Raw::empty_cache)?;
        if let Some(returned) = returned {
            *returned = bytes;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_get_stats(device: c_int, stats: Out<Stats>) -> Status {
    guarded(|| {
        let ordinal = ordinal(device)?;
        let found = ALLOCATOR.get().map(|allocator| allocator.stats(ordinal)).unwrap_or_default();
        stats.ok_or(NULL_RESULT)?.write(found);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_reset_peaks(device: c_int) -> Status {
    on_device(device, Raw::reset_peaks)
}

/// PyTorch numbers its pools from 1 in one half and leaves the other 0, so these never meet its.
fn pool_id(pool: u64) -> (u64, u64) {
    (u64::MAX, pool)
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_begin_pool(device: c_int, pool: u64) -> Status {
    guarded(|| Ok(started()?.begin_pool(ordinal(device)?, pool_id(pool))?))
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_end_pool(device: c_int, pool: u64) -> Status {
    on_device(device, |allocator, ordinal| allocator.end_pool(ordinal, pool_id(pool)))
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_release_pool(device: c_int, pool: u64) -> Status {
    on_device(device, |allocator, ordinal| allocator.release_pool(ordinal, pool_id(pool)))
}
