//! The allocator in `libvramscope.so`: `plain` is the C interface of `include/vramscope.h`, and
//! `torch` holds the hooks that the agent gives to PyTorch.

mod cxx;
mod plain;
mod status;
mod torch;

use std::sync::{Mutex, OnceLock};

use self::status::CallError;
use crate::allocator::raw::Raw;

static ALLOCATOR: OnceLock<Raw> = OnceLock::new();

/// The process's allocator. It starts as late as it can, so that a job may fork until then.
fn started() -> Result<&'static Raw, CallError> {
    static STARTING: Mutex<()> = Mutex::new(());
    if let Some(allocator) = ALLOCATOR.get() {
        return Ok(allocator);
    }
    // Threads that raced would each open a channel.
    let _turn = STARTING.lock();
    match ALLOCATOR.get() {
        Some(allocator) => Ok(allocator),
        None => Ok(Raw::new().map(|allocator| ALLOCATOR.get_or_init(|| allocator))?),
    }
}

fn ordinal(device: std::ffi::c_int) -> Result<usize, CallError> {
    usize::try_from(device).map_err(|_| CallError::Invalid("the device number is negative"))
}
