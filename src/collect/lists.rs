//! Fetches the driver's lists of a GPU's processes.

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;

/// How often to fetch a list again when it grew after it was counted.
const ATTEMPTS: usize = 8;

type Fetched = Result<Vec<ProcessInfo>, NvmlError>;

#[derive(Clone, Copy, Debug)]
pub enum List {
    Compute,
    Graphics,
    Mps,
}

impl List {
    /// Tries each version of the call in turn, as older drivers lack the newer ones.
    pub fn fetch(self, device: &Device<'static>) -> Fetched {
        let versions: &[fn(&Device<'static>) -> Fetched] = match self {
            Self::Compute => &[Device::running_compute_processes, Device::running_compute_processes_v2],
            Self::Graphics => &[Device::running_graphics_processes, Device::running_graphics_processes_v2],
            Self::Mps => &[Device::mps_running_compute_processes],
        };
        for version in versions {
            for _ in 0..ATTEMPTS {
                match version(device) {
                    Err(NvmlError::InsufficientSize(_)) => {}
                    Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => break,
                    result => return result,
                }
            }
        }
        Err(NvmlError::NotSupported)
    }
}
