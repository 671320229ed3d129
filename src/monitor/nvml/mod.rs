//! The only code that calls the NVIDIA driver. `source::local` and `smi` both read GPUs through it.
//!
//! Each reading is one method, which makes its call when it is asked and keeps nothing, so a user pays only
//! for what it shows. A reading is a typed value or the reason that there is none, and that reason also goes
//! to the debug log. No call creates a CUDA context or changes a setting. Any call can block for ever, so
//! they are all made on a `Worker`.

mod device;
mod links;
mod pages;
mod processes;
mod raw;
mod states;
mod status;
mod watchdog;

pub use nvml_wrapper::bitmasks::device::ThrottleReasons;
pub use nvml_wrapper::enum_wrappers::device::*;
pub use nvml_wrapper::enums::device::{DeviceArchitecture, FirmwareVersion};
pub use nvml_wrapper::error::NvmlError;
pub use nvml_wrapper::struct_wrappers::device::{AccountingStats, BridgeChipInfo, ProcessUtilizationSample};
pub use nvml_wrapper::sys_exports::field_id;

pub use self::device::{Device, LIBRARY, Library, Reading, is_fatal, is_refusal, optional};
pub use self::links::Peer;
pub use self::processes::{List, Listed, Process};
pub use self::states::{FabricState, LinkState};
pub use self::status::Fabric;
pub use self::watchdog::Worker;
