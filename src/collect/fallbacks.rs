//! The readings for which the wrapper knows only the newest call, or drops part of the answer.

#![allow(unsafe_code)]

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::nvmlMemory_t;

use crate::sample::Memory;
use crate::units::Bytes;

/// The GPU's memory, and the driver's reserve. Drivers before 510 have only the first query, which
/// does not tell the reserve. On later ones it counts the reserve as used, so it is no second choice there.
pub fn memory(device: &Device) -> Result<(Memory, Option<Bytes>), NvmlError> {
    let sizes = |total, used, free| Memory { total: Bytes(total), used: Bytes(used), free: Bytes(free) };
    match device.memory_info() {
        Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
            let function = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
            let mut info = nvmlMemory_t { total: 0, free: 0, used: 0 };
            // SAFETY: the handle is live, and the pointer is to the struct that the call fills in.
            nvml_try(unsafe { function(device.handle(), &mut info) })?;
            Ok((sizes(info.total, info.used, info.free), None))
        }
        newer => newer.map(|info| (sizes(info.total, info.used, info.free), Some(Bytes(info.reserved)))),
    }
}

/// Every bit of the reasons for lower clocks. The wrapper drops those that it does not know.
pub fn throttle_reasons(device: &Device) -> Result<u64, NvmlError> {
    let function = nvml_sym(device.nvml().lib().nvmlDeviceGetCurrentClocksThrottleReasons.as_ref())?;
    let mut bits = 0;
    // SAFETY: the handle is live, and the pointer is to the one number that the call fills in.
    nvml_try(unsafe { function(device.handle(), &mut bits) })?;
    Ok(bits)
}

pub fn supported_throttle_reasons(device: &Device) -> Result<u64, NvmlError> {
    let function = nvml_sym(device.nvml().lib().nvmlDeviceGetSupportedClocksThrottleReasons.as_ref())?;
    let mut bits = 0;
    // SAFETY: the handle is live, and the pointer is to the one number that the call fills in.
    nvml_try(unsafe { function(device.handle(), &mut bits) })?;
    Ok(bits)
}
