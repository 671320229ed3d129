//! How a `Device` is connected: its NVLinks, and the processors and memory that are near it.
//!
//! The wrapper's link type is used where it suffices, and the per-link fields of `raw` elsewhere.

use std::ffi::c_ulong;

use nvml_wrapper::enum_wrappers::device::TopologyLevel;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::sys_exports::field_id::*;
use nvml_wrapper_sys::bindings::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH as SWITCH;

use super::device::{Device, Reading, optional};
use super::states::LinkState;

/// The most links that any GPU has.
const MAX_LINKS: u32 = 36;
/// Room for the 8,192 processors that Linux can have.
const MASK_WORDS: usize = 128;

/// What is at the other end of a link.
#[derive(PartialEq, Eq)]
pub enum Peer {
    Switch,
    /// The device with this PCI address.
    Device(String),
}

impl Device {
    /// The links that the GPU has, each with its number. Most GPUs have none.
    pub fn links(&self) -> Reading<Vec<(u32, LinkState)>> {
        let mut links = Vec::new();
        for link in 0..MAX_LINKS {
            let Some(is_active) = optional(self.inner.link_wrapper_for(link).is_active())? else { continue };
            // Only the field tells a sleeping link from a dead one, and older drivers lack it.
            let state = self.counter(NVML_FI_DEV_NVLINK_GET_STATE, link).and_then(LinkState::from_code);
            links.push((
                link,
                state.unwrap_or(if is_active { LinkState::Active } else { LinkState::Inactive }),
            ));
        }
        Ok(links)
    }

    /// In megabytes a second.
    pub fn link_speed(&self, link: u32) -> Reading<u64> {
        self.counter(NVML_FI_DEV_NVLINK_GET_SPEED, link)
            .or_else(|_| self.counter(NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON, 0))
    }

    pub fn link_peer(&self, link: u32) -> Reading<Peer> {
        if self.link_peer_type(link).is_ok_and(|kind| kind == SWITCH) {
            return Ok(Peer::Switch);
        }
        let pci = self.logged("link_peer", self.inner.link_wrapper_for(link).remote_pci_info())?;
        Ok(Peer::Device(pci.bus_id))
    }

    /// The nearest part of the PCIe tree that both GPUs are under.
    pub fn common_ancestor(&self, other: &Self) -> Reading<TopologyLevel> {
        let level = self.inner.nvml().topology_common_ancestor(&self.inner, &other.inner);
        self.logged("common_ancestor", level)
    }

    pub fn near_processors(&self) -> Reading<Vec<usize>> {
        members(self.logged("cpu_affinity", self.inner.cpu_affinity(MASK_WORDS))?)
    }

    pub fn near_memory_nodes(&self) -> Reading<Vec<usize>> {
        members(self.logged("memory_affinity", self.inner.memory_affinity(MASK_WORDS, 0))?)
    }
}

/// The numbers of the bits that are set. An empty mask means that the driver does not know.
fn members(mask: Vec<c_ulong>) -> Reading<Vec<usize>> {
    let bits = c_ulong::BITS as usize;
    let set: Vec<usize> =
        (0..mask.len() * bits).filter(|bit| mask[bit / bits] >> (bit % bits) & 1 != 0).collect();
    if set.is_empty() { Err(NvmlError::NotSupported) } else { Ok(set) }
}
