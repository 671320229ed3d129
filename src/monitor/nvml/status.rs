//! The readings of a `Device` that come as a structure of their own: its place in the machine, and the health of
//! its memory and its fabric.
//!
//! Like those of `raw`, these call the C functions directly, and only read.

#![allow(unsafe_code)]

use std::ffi::c_char;

use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper_sys::bindings::*;
use uuid::Uuid;

use super::device::{Device, Reading};
use super::raw::call;
use super::states::{Addressing, FabricFault, FabricHealth, FabricState, Recovery};
use crate::monitor::text::Text;

/// Gives the structure that a call fills in, after it has been marked with its version.
macro_rules! versioned {
    ($device:expr, $name:ident, $type:ty, $version:literal) => {
        // SAFETY: each of these types holds only integers, for which zeros are valid. The handle is live, and
        // the version tells the driver the size of the structure.
        unsafe {
            let mut value: $type = std::mem::zeroed();
            value.version = version_of::<$type>($version);
            call!($device, $name, (&raw mut value).cast()).map(|()| value)
        }
    };
}

/// Where a module sits in a rack.
#[derive(Clone)]
pub struct Platform {
    pub chassis_serial: Text,
    pub slot: Option<u8>,
    pub tray: Option<u8>,
    pub host: Option<u8>,
    pub has_switch: bool,
    pub module: Option<u8>,
    pub fabric_guid: u64,
}

/// The GPU's membership of an NVLink fabric. Each part is `None` where the driver does not tell it.
#[derive(Clone)]
pub struct Fabric {
    pub state: FabricState,
    /// How the registration ended, as one of the driver's return codes.
    pub status: u32,
    pub clique: u32,
    pub cluster: Uuid,
    pub health: Option<FabricHealth>,
    pub is_degraded: Option<bool>,
    pub is_recovering_route: Option<bool>,
    pub has_unhealthy_route: Option<bool>,
    pub is_recovering_timeout: Option<bool>,
    pub fault: Option<FabricFault>,
    pub has_partition: Option<bool>,
}

/// The licence of a virtual GPU.
pub struct Licence {
    pub product: Text,
    pub is_held: bool,
    /// Year, month, day, hour, minute and second, in GMT.
    pub expiry: Option<[u32; 6]>,
}

impl Device {
    pub fn pci_class(&self) -> Reading<[u32; 2]> {
        versioned!(self, nvmlDeviceGetPciInfoExt, nvmlPciInfoExt_v1_t, 1)
            .map(|pci| [pci.baseClass, pci.subClass])
    }

    pub fn addressing(&self) -> Reading<Addressing> {
        Addressing::from_code(
            versioned!(self, nvmlDeviceGetAddressingMode, nvmlDeviceAddressingMode_v1_t, 1)?.value,
        )
    }

    /// The identifier that is burnt into the chip.
    pub fn chip_id(&self) -> Reading<u64> {
        versioned!(self, nvmlDeviceGetPdi, nvmlPdi_v1_t, 1).map(|pdi| pdi.value)
    }

    pub fn recovery(&self) -> Reading<Recovery> {
        Recovery::from_code(self.counter(field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, 0)?)
    }

    /// Whether a channel's repair awaits a reset, and whether a TPC's does.
    pub fn pending_repairs(&self) -> Reading<[bool; 2]> {
        let status = versioned!(self, nvmlDeviceGetRepairStatus, nvmlRepairStatus_v1_t, 1)?;
        Ok([status.bChannelRepairPending != 0, status.bTpcRepairPending != 0])
    }

    pub fn sram_errors(&self) -> Reading<nvmlEccSramErrorStatus_v1_t> {
        versioned!(self, nvmlDeviceGetSramEccErrorStatus, nvmlEccSramErrorStatus_v1_t, 1)
    }

    /// Degrees left before the GPU slows down.
    pub fn temperature_margin(&self) -> Reading<i32> {
        Ok(versioned!(self, nvmlDeviceGetMarginTemperature, nvmlMarginTemperature_v1_t, 1)?.marginTemperature)
    }

    pub fn has_extended_memory(&self) -> Reading<bool> {
        versioned!(self, nvmlDeviceGetCapabilities, nvmlDeviceCapabilities_v1_t, 1)
            .map(|has| has.capMask & 1 != 0)
    }

    pub fn has_mixed_vgpus(&self) -> Reading<bool> {
        versioned!(self, nvmlDeviceGetVgpuHeterogeneousMode, nvmlVgpuHeterogeneousMode_v1_t, 1)
            .map(|it| it.mode != 0)
    }

    /// Whether the memory is encrypted now, and whether it will be after a reboot.
    pub fn dram_encryption(&self) -> Reading<[bool; 2]> {
        let version = version_of::<nvmlDramEncryptionInfo_v1_t>(1);
        let [mut current, mut pending] = [nvmlDramEncryptionInfo_v1_t { version, encryptionState: 0 }; 2];
        // SAFETY: the handle is live, and the pointers are to the structures that the call fills in.
        unsafe { call!(self, nvmlDeviceGetDramEncryptionMode, &mut current, &mut pending) }?;
        Ok([current, pending].map(|mode| mode.encryptionState != 0))
    }

    /// The numbers of the requested power profiles, and of those in force.
    pub fn power_profiles(&self) -> Reading<[Vec<usize>; 2]> {
        type Profiles = nvmlWorkloadPowerProfileCurrentProfiles_v1_t;
        let profiles = versioned!(self, nvmlDeviceWorkloadPowerProfileGetCurrentProfiles, Profiles, 1)?;
        Ok([profiles.requestedProfilesMask, profiles.enforcedProfilesMask]
            .map(|set| (0..255).filter(|bit| set.mask[bit / 32] >> (bit % 32) & 1 != 0).collect()))
    }

    /// When the black box was last saved, in seconds since 1970, and how many microseconds that took.
    pub fn black_box_flush(&self) -> Reading<(u64, u64)> {
        let (mut time, mut duration) = (0, 0);
        // SAFETY: the handle is live, and the pointers are to the numbers that the call fills in.
        unsafe { call!(self, nvmlDeviceGetLastBBXFlushTime, &mut time, &mut duration) }
            .map(|()| (time, duration))
    }

    pub fn platform(&self) -> Reading<Platform> {
        let info = versioned!(self, nvmlDeviceGetPlatformInfo, nvmlPlatformInfo_v2_t, 2)?;
        let known = |number| Some(number).filter(|&number| number != u8::MAX);
        Ok(Platform {
            chassis_serial: until_null(&info.chassisSerialNumber),
            slot: known(info.slotNumber),
            tray: known(info.trayIndex),
            host: known(info.hostId),
            has_switch: info.peerType != 0,
            module: known(info.moduleId),
            fabric_guid: u128::from_le_bytes(info.ibGuid) as u64,
        })
    }

    /// Drivers before 580 know only the second version, which is the third without its last member.
    pub fn fabric(&self) -> Reading<Fabric> {
        // SAFETY: the structure holds only integers, for which zeros are valid, and has room for either version.
        // The handle is live.
        let read = |version| unsafe {
            let mut info = nvmlGpuFabricInfo_v3_t { version, ..std::mem::zeroed() };
            call!(self, nvmlDeviceGetGpuFabricInfoV, &mut info).map(|()| info)
        };
        let info = read(version_of::<nvmlGpuFabricInfo_v3_t>(3))
            .or_else(|_| read(version_of::<nvmlGpuFabricInfo_v2_t>(2)))?;
        let flag =
            |shift: u32| [None, Some(true), Some(false), None][(info.healthMask >> shift & 3) as usize];
        Ok(Fabric {
            state: FabricState::from_code(info.state)?,
            status: info.status,
            clique: info.cliqueId,
            cluster: Uuid::from_bytes(info.clusterUuid),
            health: FabricHealth::from_code(info.healthSummary).ok(),
            is_degraded: flag(0),
            is_recovering_route: flag(2),
            has_unhealthy_route: flag(4),
            is_recovering_timeout: flag(6),
            fault: FabricFault::from_code(info.healthMask >> 8 & 0xF).ok(),
            has_partition: flag(12),
        })
    }

    pub fn licence(&self) -> Reading<Licence> {
        let all = self.licensable_features()?;
        let mut features = all.gridLicensableFeatures.iter().take(all.licensableFeaturesCount as usize);
        let feature = features.find(|feature| all.isGridLicenseSupported != 0 && feature.featureEnabled != 0);
        let feature = feature.ok_or(NvmlError::NotSupported)?;
        let end = feature.licenseExpiry;
        let [month, day, hour, minute, second] =
            [end.month, end.day, end.hour, end.min, end.sec].map(u32::from);
        Ok(Licence {
            product: until_null(&feature.productName.map(c_char::to_ne_bytes).concat()),
            is_held: feature.featureState != 0,
            expiry: (u32::from(end.status) == NVML_GRID_LICENSE_EXPIRY_VALID)
                .then_some([end.year, month, day, hour, minute, second]),
        })
    }

    pub fn has_unrepairable_memory(&self) -> Reading<bool> {
        // SAFETY: the structure is a version and a flag.
        let [_, flag] = unsafe {
            self.unbound("nvmlDeviceGetUnrepairableMemoryFlag_v1", [version_of::<[u32; 2]>(1), 0])
        }?;
        Ok(flag != 0)
    }

    pub fn hostname(&self) -> Reading<Text> {
        // SAFETY: the structure is a buffer of 64 characters.
        unsafe { self.unbound("nvmlDeviceGetHostname_v1", [0_u8; 64]) }.map(|name| until_null(&name))
    }

    /// Calls a function that is newer than the binding.
    ///
    /// # Safety
    ///
    /// The function must take a device and a pointer to a structure that is laid out as `T`.
    unsafe fn unbound<T>(&self, name: &str, mut value: T) -> Reading<T> {
        type Function<T> = unsafe extern "C" fn(nvmlDevice_t, *mut T) -> nvmlReturn_t;
        // SAFETY: the caller vouches for the signature, and the handle is live.
        let status = unsafe {
            let function = self.inner.nvml().lib().__library.get::<Function<T>>(name.as_bytes());
            function.map(|function| function(self.inner.handle(), &mut value))
        };
        self.logged(name, status.map_or(Err(NvmlError::FunctionNotFound), nvml_try)).map(|()| value)
    }
}

/// A structure's version is its size, with a number in the top byte.
fn version_of<T>(number: u32) -> u32 {
    size_of::<T>() as u32 | number << 24
}

fn until_null(bytes: &[u8]) -> Text {
    Text::from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default())
}
