//! The driver's enumerations that the wrapper lacks. `status` and `links` read them.
//!
//! The variants have the numbers that `nvml.h` gives them. There, 0 often means "not supported", which here is
//! an error of the reading.

use nvml_wrapper::error::NvmlError;

use super::device::Reading;

macro_rules! states {
    ($($name:ident { $($variant:ident = $code:literal),+ })+) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant),+ }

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
    Addressing { Plain = 0, Hmm = 1, Ats = 2 }
    Recovery { Nothing = 0, Reset = 1, Reboot = 2, DrainPeers = 3, DrainAndReset = 4 }
    LinkState { Inactive = 0, Active = 1, Asleep = 2 }
    FabricState { NotStarted = 1, InProgress = 2, Completed = 3 }
    FabricHealth { Healthy = 1, Unhealthy = 2, Limited = 3 }
    FabricFault {
        Nothing = 1, SystemGuid = 2, ChassisSerial = 3, NoPartition = 4, TooFewLinks = 5, Firmware = 6,
        Location = 7, GpuState = 8
    }
}
