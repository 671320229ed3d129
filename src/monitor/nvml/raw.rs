//! The readings of a `Device` that the wrapper lacks, knows only in their newest version, or cuts short.
//!
//! These call the C functions directly, on the binding's structs. All of them only read.

#![allow(unsafe_code)]

use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper_sys::bindings::*;

use super::device::{Device, Reading};
use crate::monitor::sample::Memory;
use crate::monitor::units::Bytes;

/// Calls an NVML function, if the driver has it, with the device's handle and these arguments.
macro_rules! call {
    ($device:expr, $name:ident, $($argument:expr),+) => {{
        let function = nvml_wrapper::error::nvml_sym($device.inner.nvml().lib().$name.as_ref());
        let status = function.and_then(|function| nvml_try(function($device.inner.handle(), $($argument),+)));
        $device.logged(stringify!($name), status)
    }};
}

pub(super) use call;

/// Defines a method for each call that fills in one value. Before the value it may take an argument, and after
/// it a period that nobody needs.
macro_rules! getters {
    ($($visibility:vis $method:ident $(($argument:ident))? -> $type:ty = $name:ident $(, $period:expr)?;)+) => {
        impl Device {$(
            $visibility fn $method(&self $(, $argument: u32)?) -> Reading<$type> {
                // SAFETY: each of these types holds only integers, for which zeros are valid. The handle is
                // live, and the binding's signature holds each pointer to the type that the call fills in.
                unsafe {
                    let mut value = std::mem::zeroed();
                    call!(self, $name, $($argument,)? &mut value $(, &mut $period)?).map(|()| value)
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
    pub module_id -> u32 = nvmlDeviceGetModuleId;
    pub remap_histogram -> nvmlRowRemapperHistogramValues_t = nvmlDeviceGetRowRemapperHistogram;
    pub vgpu_capability(capability) -> u32 = nvmlDeviceGetVgpuCapabilities;
    pub(super) link_peer_type(link) -> u32 = nvmlDeviceGetNvLinkRemoteDeviceType;
    pub(super) licensable_features -> nvmlGridLicensableFeatures_t = nvmlDeviceGetGridLicensableFeatures_v4;
    chip_to_chip -> nvmlC2cModeInfo_v1_t = nvmlDeviceGetC2cModeInfoV;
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
        Ok(self
            .field_values(ids, scope)?
            .map(|field| field.and_then(|field| number(field.valueType, field.value))))
    }

    /// A field that counts. It may pass 2^53, where `field` would round it.
    pub fn counter(&self, id: u32, scope: u32) -> Reading<u64> {
        let [field] = self.field_values([id], scope)?;
        field.and_then(|field| match field.valueType {
            // SAFETY: these two kinds name this member, and the whole union is initialised.
            2 | 3 => Ok(unsafe { field.value.ullVal }),
            kind => number(kind, field.value).map(|number| number as u64),
        })
    }

    fn field_values<const N: usize>(
        &self,
        ids: [u32; N],
        scope: u32,
    ) -> Reading<[Reading<nvmlFieldValue_t>; N]> {
        // SAFETY: the struct holds only integers and a union of numbers, for which zeros are valid.
        let blank: nvmlFieldValue_t = unsafe { std::mem::zeroed() };
        let mut fields = ids.map(|id| nvmlFieldValue_t { fieldId: id, scopeId: scope, ..blank });
        // SAFETY: the handle is live, and the count is the array's length.
        unsafe { call!(self, nvmlDeviceGetFieldValues, N as i32, fields.as_mut_ptr()) }?;
        Ok(fields.map(|field| {
            self.logged(format_args!("field {}", field.fieldId), nvml_try(field.nvmlReturn)).map(|()| field)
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

    pub fn has_chip_to_chip(&self) -> Reading<bool> {
        Ok(self.chip_to_chip()?.isC2cEnabled != 0)
    }

    /// The graphics clocks that go with one memory clock, in MHz. The wrapper has room for 128 and gives zeros
    /// when there are more, as there are on most desktop GPUs.
    pub fn supported_graphics_clocks(&self, memory_clock: u32) -> Reading<Vec<u32>> {
        let mut clocks = vec![0; 2048];
        let mut count = clocks.len() as u32;
        // SAFETY: the handle is live, and the buffer holds `count` clocks.
        unsafe {
            call!(self, nvmlDeviceGetSupportedGraphicsClocks, memory_clock, &mut count, clocks.as_mut_ptr())
        }?;
        clocks.truncate(count as usize);
        Ok(clocks)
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
