//! Learns the process's exit status, which glibc's `on_exit` tells and `atexit` does not.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

unsafe extern "C" {
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// With the process that registered it, since a fork inherits the registration.
static HANDLER: OnceLock<(fn(i32), u32)> = OnceLock::new();

/// Only the first call counts.
pub fn call_at_exit(handler: fn(i32)) {
    extern "C" fn call(status: c_int, _: *mut c_void) {
        if let Some((handler, _)) = HANDLER.get().filter(|(_, pid)| *pid == std::process::id()) {
            handler(status);
        }
    }
    if HANDLER.set((handler, std::process::id())).is_ok() {
        // SAFETY: `call` ignores its argument. Its code stays loaded, as the channel's thread needs it too.
        unsafe { on_exit(call, std::ptr::null_mut()) };
    }
}
