//! The hooks of PyTorch's `CUDAPluggableAllocator`, with its C++ signatures.
//!
//! PyTorch checks no result, so a failure is thrown. Hooks that its destructors call never throw.

// SAFETY of `no_mangle`: every name has the library's own prefix, so none can clash.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use cudarc::driver::sys::CUstream;

use super::plain::{self, Out, on_device};
use super::status::{self, CallError, Status, guarded, guarded_with};
use super::{cxx, ordinal, started};
use crate::allocator::{Error, oom};

/// `c10::MempoolId_t`, a `std::pair` that is passed in two registers.
#[repr(C)]
pub struct PoolId(u64, u64);

/// The whole body of a hook that may throw.
///
/// An exception must pass through no function with anything to drop or catch. A manylinux build has
/// an unwinder of its own, which crashes when C++'s unwinder calls on it. So `work` runs behind a
/// call that is never inlined, and has returned by the time of the throw.
#[inline(never)]
fn or_throw(work: &mut dyn FnMut() -> Status) {
    #[inline(never)]
    fn apart(work: &mut dyn FnMut() -> Status) -> (Status, *const c_char) {
        match work() {
            Status::Ok => (Status::Ok, std::ptr::null()),
            failed => (failed, status::message()),
        }
    }
    // SAFETY: the message is a C string that the thread owns, and the frames above the hook are PyTorch's.
    unsafe {
        match apart(work) {
            (Status::Ok, _) => {}
            (Status::OutOfMemory, message) => cxx::throw_out_of_memory(message),
            (_, message) => cxx::throw_runtime_error(message),
        }
    }
}

/// Libraries that shrink their batch until it fits look for PyTorch's opening words.
fn describe(failure: &CallError, device: c_int) -> String {
    let size = |bytes: u64| match bytes as f64 / f64::from(1 << 20) {
        mib if mib < 1024.0 => format!("{mib:.2} MiB"),
        mib => format!("{:.2} GiB", mib / 1024.0),
    };
    match failure {
        CallError::Allocator(Error::OutOfMemory { requested, stats, .. }) => format!(
            "CUDA out of memory. Tried to allocate {}. On GPU {device}, vramscope's allocator has {} live \
             and {} cached that it cannot return. `vramscope holders {}` names what is live.",
            size(*requested),
            size(stats.live),
            size(stats.cached),
            std::process::id()
        ),
        other => format!("vramscope's allocator: {other}"),
    }
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn vramscope_torch_alloc(bytes: usize, device: c_int, stream: CUstream) -> u64 {
    let mut address = 0;
    let mut allocate = || {
        address = started()?.alloc(bytes, ordinal(device)?, stream)?;
        Ok(())
    };
    or_throw(&mut || guarded_with(&mut allocate, |failure| describe(failure, device)));
    address
}

/// PyTorch refuses observers of a plugged-in allocator, so the agent gives its own here. Only the first counts.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_torch_observe_errors(observer: oom::Observer) {
    oom::OBSERVER.get_or_init(|| observer);
}

/// The agent sees CuPy's captures, and tells here whether one of those graphs may point into the cache.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_torch_keep_cache(keep: c_int) {
    crate::allocator::publish::KEEP_CACHE.store(keep != 0, std::sync::atomic::Ordering::SeqCst);
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_torch_free(buffer: u64, _bytes: usize, device: c_int, _stream: CUstream) {
    plain::vramscope_free(buffer, device);
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn vramscope_torch_record_stream(buffer: u64, stream: CUstream) {
    or_throw(&mut || plain::vramscope_record_stream(buffer, stream));
}

/// During a capture it does nothing, as PyTorch's own does.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn vramscope_torch_empty_cache() {
    or_throw(&mut || match plain::vramscope_empty_cache(None) {
        Status::Capturing => Status::Ok,
        status => status,
    });
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn vramscope_torch_base_allocation(address: u64, bytes: Out<usize>) -> u64 {
    let (mut start, mut unwanted) = (MaybeUninit::new(0), MaybeUninit::uninit());
    let bytes = bytes.unwrap_or(&mut unwanted);
    or_throw(&mut || plain::vramscope_base_allocation(address, Some(&mut start), Some(&mut *bytes)));
    // SAFETY: it was initialised above, and has only been overwritten with an address.
    unsafe { start.assume_init() }
}

/// The filter is a `std::function`, passed by address and destroyed by the caller. A graph's filter
/// accepts the streams of its capture, which the allocator learns from the driver.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn vramscope_torch_begin_pool(device: c_int, pool: PoolId, _filter: *const c_void) {
    or_throw(&mut || guarded(|| Ok(started()?.begin_pool(ordinal(device)?, (pool.0, pool.1))?)));
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_torch_end_pool(device: c_int, pool: PoolId) {
    on_device(device, |allocator, ordinal| allocator.end_pool(ordinal, (pool.0, pool.1)));
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_torch_release_pool(device: c_int, pool: PoolId) {
    on_device(device, |allocator, ordinal| allocator.release_pool(ordinal, (pool.0, pool.1)));
}
