//! The C calls that have no safe wrapper. All of them only read.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_uint};

use nvml_wrapper::Device;
use nvml_wrapper::error::nvml_try;

use super::gpu::Gap;

/// Calls an NVML function, if the driver has it, with the device and these arguments.
macro_rules! call {
    ($device:expr, $name:ident, $($argument:expr),+) => {
        match $device.nvml().lib().$name.as_ref() {
            Ok(function) => nvml_try(function($device.handle(), $($argument),+)).map_err(Gap::from),
            Err(_) => Err(Gap::Unavailable),
        }
    };
}

/// Defines a function for a call that fills in numbers, and returns the first.
macro_rules! getter {
    ($function:ident, $name:ident $(, $ignored:expr)?) => {
        pub fn $function(device: &Device) -> Result<u32, Gap> {
            let mut value = 0;
            // SAFETY: the handle is live, and each pointer is to one unsigned int, as the call expects.
            unsafe { call!(device, $name, &mut value $(, &mut $ignored)?) }?;
            Ok(value)
        }
    };
}

getter!(jpeg_utilization, nvmlDeviceGetJpgUtilization, 0);
getter!(ofa_utilization, nvmlDeviceGetOfaUtilization, 0);
getter!(own_max_link_generation, nvmlDeviceGetGpuMaxPcieLinkGeneration);
getter!(gpu_instance, nvmlDeviceGetGpuInstanceId);
getter!(compute_instance, nvmlDeviceGetComputeInstanceId);

/// `nvmlValue_t`, a union that `nvmlValueType_t` tells how to read.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct Value([u8; 8]);

impl Value {
    fn read(self, kind: c_uint) -> Result<f64, Gap> {
        let [a, b, c, d, ..] = self.0;
        Ok(match kind {
            0 => f64::from_ne_bytes(self.0),
            1 => u32::from_ne_bytes([a, b, c, d]).into(),
            2 | 3 => u64::from_ne_bytes(self.0) as f64,
            4 => i64::from_ne_bytes(self.0) as f64,
            5 => i32::from_ne_bytes([a, b, c, d]).into(),
            6 => u16::from_ne_bytes([a, b]).into(),
            _ => return Err(Gap::Unavailable),
        })
    }
}

/// The wrapper can neither set a scope nor read a signed value.
pub fn field(device: &Device, id: u32, scope: u32) -> Result<f64, Gap> {
    #[derive(Default)]
    #[repr(C)]
    struct FieldValue {
        id: c_uint,
        scope: c_uint,
        times: [i64; 2],
        kind: c_uint,
        result: c_uint,
        value: Value,
    }
    let mut field = FieldValue { id, scope, ..FieldValue::default() };
    // SAFETY: the handle is live, and the pointer is to one value laid out as `nvmlFieldValue_t`.
    unsafe { call!(device, nvmlDeviceGetFieldValues, 1, (&raw mut field).cast()) }?;
    nvml_try(field.result)?;
    field.value.read(field.kind)
}

/// The driver's recent samples of one `nvmlSamplingType_t`, each with its time in microseconds.
pub fn samples(device: &Device, sampled: c_uint) -> Result<Vec<(u64, f64)>, Gap> {
    #[derive(Clone, Copy, Default)]
    #[repr(C)]
    struct Sample(u64, Value);
    let (mut kind, mut count) = (0, 0);
    // SAFETY: the handle is live, and with a null buffer the call only writes the kind and the count.
    unsafe { call!(device, nvmlDeviceGetSamples, sampled, 0, &mut kind, &mut count, std::ptr::null_mut()) }?;
    let mut samples = vec![Sample::default(); count as usize];
    let buffer = samples.as_mut_ptr().cast();
    // SAFETY: the handle is live, and the buffer has `count` values laid out as `nvmlSample_t`.
    unsafe { call!(device, nvmlDeviceGetSamples, sampled, 0, &mut kind, &mut count, buffer) }?;
    samples.iter().take(count as usize).map(|sample| Ok((sample.0, sample.1.read(kind)?))).collect()
}

/// Degrees left before the GPU slows down.
pub fn temperature_margin(device: &Device) -> Result<i32, Gap> {
    // A structure's version is its size, with a number in the top byte.
    let mut margin: [i32; 2] = [8 | 1 << 24, 0];
    // SAFETY: the handle is live, and the array is laid out as `nvmlMarginTemperature_v1_t`.
    unsafe { call!(device, nvmlDeviceGetMarginTemperature, margin.as_mut_ptr().cast()) }?;
    Ok(margin[1])
}

/// Total, free and used bytes of confidential computing's memory.
pub fn protected_memory(device: &Device) -> Result<[u64; 3], Gap> {
    let mut memory = [0_u64; 3];
    // SAFETY: the handle is live, and the array is laid out as `nvmlMemory_t`.
    unsafe { call!(device, nvmlDeviceGetConfComputeProtectedMemoryUsage, memory.as_mut_ptr().cast()) }?;
    Ok(memory)
}

/// The standard library knows no time zones.
pub fn local_time(unix_ms: u64, format: &CStr) -> String {
    let (seconds, mut text) = ((unix_ms / 1_000) as _, [0_u8; 64]);
    // SAFETY: zeros are a valid `tm`, the format ends in a null, and the buffer's true length is given.
    let length = unsafe {
        let mut parts: libc::tm = std::mem::zeroed();
        libc::localtime_r(&seconds, &mut parts);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &parts)
    };
    String::from_utf8_lossy(&text[..length]).into()
}
