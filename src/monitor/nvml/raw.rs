//! The readings of a `Device` that the wrapper lacks, knows only in their newest version, or cuts short.
//!
//! These call the C functions directly, on the binding's structs. All of them only read.

#![allow(unsafe_code)]

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::*;

use super::device::{Device, Reading};
use crate::monitor::sample::Memory;
use crate::monitor::units::Bytes;

/// Calls an NVML function, if the driver has it, with the device's handle and these arguments.
macro_rules! call {
    ($device:expr, $name:ident, $($argument:expr),+) => {{
        let function = nvml_sym($device.inner.nvml().lib().$name.as_ref());
        let status = function.and_then(|function| nvml_try(function($device.inner.handle(), $($argument),+)));
        $device.logged(stringify!($name), status)
    }};
}

/// Defines a method for each call that fills in one value, and perhaps a period that nobody needs.
macro_rules! getters {
    ($($visibility:vis $method:ident -> $type:ty = $name:ident $(, $period:expr)?;)+) => {
        impl Device {$(
            $visibility fn $method(&self) -> Reading<$type> {
                // SAFETY: each of these types holds only integers, for which zeros are valid. The handle is
                // live, and the binding's signature holds each pointer to the type that the call fills in.
                unsafe {
                    let mut value = std::mem::zeroed();
                    call!(self, $name, &mut value $(, &mut $period)?).map(|()| value)
                }
            }
        )+}
    };
}

getters! {
    pub jpeg_utilization -> u32 = nvmlDeviceGetJpgUtilization, 0;
    pub ofa_utilization -> u32 = nvmlDeviceGetOfaUtilization, 0;
    pub own_max_link_generation -> u32 = nvmlDeviceGetGpuMaxPcieLinkGeneration;
    pub gpu_instance -> u32 = nvmlDeviceGetGpuInstanceId;
    pub compute_instance -> u32 = nvmlDeviceGetComputeInstanceId;
    pub protected_memory -> nvmlMemory_t = nvmlDeviceGetConfComputeProtectedMemoryUsage;
    // The wrapper drops the bits of these two that it does not know.
    pub throttle_reasons -> u64 = nvmlDeviceGetCurrentClocksThrottleReasons;
    pub supported_throttle_reasons -> u64 = nvmlDeviceGetSupportedClocksThrottleReasons;
    memory_v1 -> nvmlMemory_t = nvmlDeviceGetMemoryInfo;
}

impl Device {
    /// The memory, and the driver's reserve. It is `NotSupported` on a GPU that shares the host's.
    ///
    /// Drivers before 510 have only the first query, which does not tell the reserve. On later ones it counts
    /// the reserve as used, so it is no second choice there.
    pub fn memory(&self) -> Reading<(Memory, Option<Bytes>)> {
        let (sizes, reserve) = match self.logged("memory", self.inner.memory_info()) {
            Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
                self.memory_v1().map(|info| ([info.total, info.used, info.free], None))
            }
            newer => newer.map(|info| ([info.total, info.used, info.free], Some(Bytes(info.reserved)))),
        }?;
        let [total, used, free] = sizes.map(Bytes);
        (total > Bytes::ZERO)
            .then_some((Memory { total, used, free }, reserve))
            .ok_or(NvmlError::NotSupported)
    }

    /// Reads several fields of one scope in one call. The wrapper can neither set a scope nor read a signed value.
    pub fn fields<const N: usize>(&self, ids: [u32; N], scope: u32) -> Reading<[Reading<f64>; N]> {
        // SAFETY: the struct holds only integers and a union of numbers, for which zeros are valid.
        let blank: nvmlFieldValue_t = unsafe { std::mem::zeroed() };
        let mut fields = ids.map(|id| nvmlFieldValue_t { fieldId: id, scopeId: scope, ..blank });
        // SAFETY: the handle is live, and the count is the array's length.
        unsafe { call!(self, nvmlDeviceGetFieldValues, N as i32, fields.as_mut_ptr()) }?;
        Ok(fields.map(|field| {
            self.logged(format_args!("field {}", field.fieldId), nvml_try(field.nvmlReturn))?;
            number(field.valueType, field.value)
        }))
    }

    pub fn field(&self, id: u32, scope: u32) -> Reading<f64> {
        self.fields([id], scope).and_then(|[value]| value)
    }

    /// The driver's recent samples of one `nvmlSamplingType_t`, each with its time in microseconds.
    pub fn samples(&self, sampled: nvmlSamplingType_t) -> Reading<Vec<(u64, f64)>> {
        let (mut kind, mut count) = (0, 0);
        // SAFETY: the handle is live, and with a null buffer the call only writes the kind and the count.
        unsafe {
            call!(self, nvmlDeviceGetSamples, sampled, 0, &mut kind, &mut count, std::ptr::null_mut())
        }?;
        let blank = nvmlSample_t { timeStamp: 0, sampleValue: nvmlValue_t { ullVal: 0 } };
        let mut samples = vec![blank; count as usize];
        // SAFETY: the handle is live, and the buffer holds `count` samples.
        unsafe {
            call!(self, nvmlDeviceGetSamples, sampled, 0, &mut kind, &mut count, samples.as_mut_ptr())
        }?;
        samples.truncate(count as usize);
        samples.iter().map(|sample| Ok((sample.timeStamp, number(kind, sample.sampleValue)?))).collect()
    }

    /// Degrees left before the GPU slows down.
    pub fn temperature_margin(&self) -> Reading<i32> {
        // A structure's version is its size, with a number in the top byte.
        let version = size_of::<nvmlMarginTemperature_v1_t>() as u32 | 1 << 24;
        let mut margin = nvmlMarginTemperature_v1_t { version, marginTemperature: 0 };
        // SAFETY: the handle is live, and the pointer is to the struct that the call fills in.
        unsafe { call!(self, nvmlDeviceGetMarginTemperature, &mut margin) }.map(|()| margin.marginTemperature)
    }
}

/// Reads the member that `kind` names, in the order of `nvmlValueType_t`.
fn number(kind: nvmlValueType_t, value: nvmlValue_t) -> Reading<f64> {
    // SAFETY: all eight bytes of the union were initialised before the call, and any bits are valid in a number.
    Ok(unsafe {
        match kind {
            0 => value.dVal,
            1 => value.uiVal.into(),
            2 | 3 => value.ullVal as f64,
            4 => value.sllVal as f64,
            5 => value.siVal.into(),
            6 => value.usVal.into(),
            _ => return Err(NvmlError::NotSupported),
        }
    })
}
