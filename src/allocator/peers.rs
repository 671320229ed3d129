//! Uses of a buffer by another device: a launch there, or a copy to it.
//!
//! cudarc gives us no moment after such work in which to record an event, and for a copy does not name the
//! stream. So whatever must follow the work waits for that device's whole context, on the job's own thread.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUdevice};
use cudarc::driver::{DriverError, result};

use super::handles::Entered;

/// The work that another device has been given. It keeps that device's primary context alive.
pub struct PeerWork {
    device: CUdevice,
    context: usize,
    is_done: AtomicBool,
}

impl PeerWork {
    /// `None` unless this is some device's primary context. It creates none.
    pub fn in_context(context: usize) -> Result<Option<Self>, DriverError> {
        for ordinal in 0..result::device::get_count()? {
            let (device, mut flags, mut active) = (result::device::get(ordinal)?, 0, 0);
            // SAFETY: the device came from the driver, and the pointers are to locals.
            unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut active) }.result()?;
            if active != 0 {
                // SAFETY: the device came from the driver, and `Drop` releases the context.
                let primary = unsafe { result::primary_ctx::retain(device) }? as usize;
                let work = Self { device, context: primary, is_done: false.into() };
                if primary == context {
                    return Ok(Some(work));
                }
            }
        }
        Ok(None)
    }

    pub fn context(&self) -> usize {
        self.context
    }

    pub fn is_done(&self) -> bool {
        self.is_done.load(Ordering::Acquire)
    }

    /// This would break a capture in that context, so the caller first checks that there is none.
    pub fn wait(&self) -> Result<(), DriverError> {
        let _entered = Entered::new(self.context)?;
        result::ctx::synchronize()?;
        self.is_done.store(true, Ordering::Release);
        Ok(())
    }
}

impl Drop for PeerWork {
    fn drop(&mut self) {
        // SAFETY: this owns one reference to the context.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}
