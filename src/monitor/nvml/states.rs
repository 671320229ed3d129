//! The driver's enumerations that the wrapper lacks. `status` and `links` read them.
//!
//! The variants have the numbers that `nvml.h` gives them, and are displayed in nvidia-smi's words. In `nvml.h`, 0
//! often means "not supported", which here is an error of the reading.

use nvml_wrapper::error::NvmlError;

use super::device::Reading;

macro_rules! states {
    ($($name:ident { $($variant:ident = $code:literal $(=> $words:literal)?),+ })+) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
        pub enum $name { $($(#[strum(to_string = $words)])? $variant),+ }

        impl $name {
            pub(super) fn from_code(code: impl Into<u64>) -> Reading<Self> {
                match code.into() {
                    $($code => Ok(Self::$variant),)+
                    _ => Err(NvmlError::NotSupported),
                }
            }
        }
    )+};
}

states! {
    Addressing { Plain = 0 => "None", Hmm = 1 => "HMM", Ats = 2 => "ATS" }
    Recovery {
        Nothing = 0 => "None",
        Reset = 1,
        Reboot = 2,
        DrainPeers = 3 => "Drain P2P",
        DrainAndReset = 4 => "Drain and Reset"
    }
    LinkState { Inactive = 0, Active = 1, Asleep = 2 }
    FabricState { NotStarted = 1 => "Not Started", InProgress = 2 => "In Progress", Completed = 3 }
    FabricHealth { Healthy = 1, Unhealthy = 2, Limited = 3 => "Limited Capacity" }
    FabricFault {
        Nothing = 1 => "None",
        SystemGuid = 2 => "Incorrect SystemGUID",
        ChassisSerial = 3 => "Incorrect Chassis Serial Number",
        NoPartition = 4 => "No Partition",
        TooFewLinks = 5 => "Insufficient NVLink Resources",
        Firmware = 6 => "Incompatible Gpu Firmware",
        Location = 7 => "Invalid Location",
        GpuState = 8 => "GPU State Invalid"
    }
}
