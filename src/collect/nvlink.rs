//! NVLink's traffic counters, summed over all links. nvml-wrapper can ask only for the first link's.

#![allow(unsafe_code)]

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::struct_wrappers::device::FieldValueSample;
use nvml_wrapper_sys::bindings::field_id::{
    NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
};
use nvml_wrapper_sys::bindings::nvmlFieldValue_t;

const ALL_LINKS: u32 = u32::MAX;

/// KiB received and sent so far.
pub fn totals(device: &Device) -> Option<[u64; 2]> {
    let query = device.nvml().lib().nvmlDeviceGetFieldValues.as_ref().ok()?;
    let mut fields =
        [NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX].map(|field| {
            // SAFETY: the struct holds only integers and a union of numbers, for which zeros are valid.
            let blank: nvmlFieldValue_t = unsafe { std::mem::zeroed() };
            nvmlFieldValue_t { fieldId: field, scopeId: ALL_LINKS, ..blank }
        });
    // SAFETY: the handle is that of a live device, and the count is the array's length.
    if unsafe { query(device.handle(), fields.len() as i32, fields.as_mut_ptr()) } != 0 {
        return None;
    }
    let [received, sent] = fields.map(|field| match FieldValueSample::try_from(field).ok()?.value.ok()? {
        SampleValue::U64(total) => Some(total),
        _ => None,
    });
    Some([received?, sent?])
}
