//! The driver's virtual-memory calls. The caller has made the device's context current.

#![allow(unsafe_code)]

use std::ops::Range;

use cudarc::driver::sys::{self, CUdevice, CUresult};
use cudarc::driver::{DriverError, result};

use super::driver::PAGE;
use crate::channel::server::is_sharing;

/// From this size on, asking whether there is room is far cheaper than finding out page by page.
const WORTH_ASKING: u64 = 32 * PAGE;

/// Whether the device can map pages of our size.
pub fn is_supported(device: CUdevice) -> bool {
    let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let mut granularity = 0;
    // SAFETY: the device came from the driver, and the pointers are to locals.
    unsafe {
        has(device, attribute)
            && sys::cuMemGetAllocationGranularity(&mut granularity, &properties(device), minimum)
                .result()
                .is_ok()
            && PAGE.is_multiple_of(granularity as u64)
    }
}

/// Whether its memory is the system's, as on a GB10 or a Jetson. A GH200 has its own.
pub fn is_unified(device: CUdevice) -> bool {
    has(device, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)
}

/// A driver that is too old to know the attribute lacks the feature.
pub fn has(device: CUdevice, attribute: sys::CUdevice_attribute) -> bool {
    // SAFETY: the device came from the driver.
    unsafe { result::device::get_attribute(device, attribute) }.is_ok_and(|supported| supported != 0)
}

/// The other devices whose kernels could reach this one's memory.
pub fn peers(device: CUdevice) -> Vec<CUdevice> {
    let all =
        (0..result::device::get_count().unwrap_or(0)).filter_map(|ordinal| result::device::get(ordinal).ok());
    let reaches = |&peer: &CUdevice| {
        let mut able = 0;
        // SAFETY: both devices came from the driver, and `able` is a valid place for the answer.
        peer != device
            && unsafe { sys::cuDeviceCanAccessPeer(&mut able, peer, device) }.result().is_ok()
            && able != 0
    };
    all.filter(reaches).collect()
}

pub fn reserve(bytes: u64) -> Result<Option<u64>, DriverError> {
    let mut base = 0;
    // SAFETY: `base` is a valid place for the answer.
    match unsafe { sys::cuMemAddressReserve(&mut base, bytes as usize, PAGE as usize, 0, 0) } {
        // The second is the answer to a size beyond the address space.
        CUresult::CUDA_ERROR_OUT_OF_MEMORY | CUresult::CUDA_ERROR_INVALID_VALUE => Ok(None),
        outcome => outcome.result().map(|()| Some(base)),
    }
}

pub fn unreserve(range: Range<u64>) -> Result<(), DriverError> {
    // SAFETY: the cache passes a whole reservation, once, with nothing mapped in it.
    unsafe { sys::cuMemAddressFree(range.start, (range.end - range.start) as usize) }.result()
}

/// Backs the range from its start until the device is full, and gives the bytes backed.
pub fn map(
    device: CUdevice,
    peers: &[CUdevice],
    range: Range<u64>,
    is_last_try: bool,
) -> Result<u64, DriverError> {
    let wanted = range.end - range.start;
    if wanted >= WORTH_ASKING && most_to_be_had(device, wanted, is_last_try)? < wanted {
        return Ok(0);
    }
    let properties = properties(device);
    let (mut mapped, mut outcome) = (0, Ok(()));
    while mapped < wanted && outcome.is_ok() {
        outcome = map_page(&properties, range.start + mapped).map(|()| mapped += PAGE);
    }
    if outcome == Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) {
        outcome = Ok(());
    }
    if outcome.is_ok() && mapped > 0 {
        outcome = grant(device, range.start, mapped);
    }
    let Err(error) = outcome else {
        // Enabling peer access does not reach mapped pages, and the job does not say when it does so.
        // A peer that is refused here is no reason to fail a job that may never use it.
        peers.iter().filter(|_| mapped > 0).for_each(|&peer| _ = grant(peer, range.start, mapped));
        return Ok(mapped);
    };
    // No work has seen these pages. The first error is the one to report.
    (0..mapped / PAGE).for_each(|page| _ = unmap(range.start + page * PAGE));
    if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY { Ok(0) } else { Err(error) }
}

/// With unified memory the kernel makes room by dropping caches that the driver counts as used, so only a try tells.
/// In a job that shares, it is a refusal that has the neighbours make room.
fn most_to_be_had(device: CUdevice, wanted: u64, is_last_try: bool) -> Result<u64, DriverError> {
    let (free, total) = result::mem_get_info()?;
    let may_borrow = is_last_try && wanted > free as u64 && is_sharing();
    Ok(if may_borrow || is_unified(device) { total } else { free } as u64)
}

/// Frees the page too, since its mapping was the last reference to it.
pub fn unmap(page: u64) -> Result<(), DriverError> {
    // SAFETY: this is one whole mapping, which no block, graph or work in flight uses.
    unsafe { sys::cuMemUnmap(page, PAGE as usize) }.result()
}

fn grant(device: CUdevice, address: u64, bytes: u64) -> Result<(), DriverError> {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = sys::CUmemAccessDesc { location: properties(device).location, flags };
    // SAFETY: this covers whole mappings that were just made, and `access` is one description.
    unsafe { sys::cuMemSetAccess(address, bytes as usize, &access, 1) }.result()
}

/// A mapping cannot be undone in part, so each page is an allocation of its own.
fn map_page(properties: &sys::CUmemAllocationProp, address: u64) -> Result<(), DriverError> {
    let mut handle = 0;
    // SAFETY: the address is reserved and unmapped. A handle may be released while it is mapped.
    unsafe {
        sys::cuMemCreate(&mut handle, PAGE as usize, properties, 0).result()?;
        let mapped = sys::cuMemMap(address, PAGE as usize, 0, handle, 0);
        let _ = sys::cuMemRelease(handle);
        mapped.result()
    }
}

fn properties(device: CUdevice) -> sys::CUmemAllocationProp {
    // SAFETY: zero is valid in every field, and means no export and no flags.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    // A network card can register only pages that were made with this mark.
    let rdma = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    properties.allocFlags.gpuDirectRDMACapable = has(device, rdma).into();
    // SAFETY: a location is a kind and an `int`. Its fields' names vary with cudarc's CUDA version.
    properties.location = unsafe {
        std::mem::transmute::<[i32; 2], sys::CUmemLocation>([
            sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32,
            device,
        ])
    };
    properties
}
