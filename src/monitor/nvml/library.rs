//! Loads the driver's library, and opens its GPUs. What can be read from one is in `device`.
//!
//! The library is never shut down: a thread that is stuck in a call may hold it until the process ends.

use nvml_wrapper::Nvml;

use super::device::{Device, Reading, logged};

pub const LIBRARY: &str = "libnvidia-ml.so.1";

#[derive(Clone, Copy)]
pub struct Library {
    nvml: &'static Nvml,
    pub count: u32,
}

impl Library {
    /// Opens no GPU yet, as each takes milliseconds.
    pub fn start() -> Reading<Self> {
        let nvml = logged("the driver", "init", Nvml::builder().lib_path(LIBRARY.as_ref()).init())?;
        let nvml = Box::leak(Box::new(nvml));
        Ok(Self { count: logged("the driver", "device_count", nvml.device_count())?, nvml })
    }

    pub fn driver_version(self) -> Reading<String> {
        logged("the driver", "version", self.nvml.sys_driver_version())
    }

    /// `13.0`.
    pub fn cuda_version(self) -> Reading<String> {
        let version = logged("the driver", "cuda_version", self.nvml.sys_cuda_driver_version())?;
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    /// How many S-class enclosures and interface cards for them there are.
    pub fn enclosure_parts(self) -> u32 {
        [self.nvml.unit_count(), self.nvml.hic_count()].into_iter().flatten().sum()
    }

    pub fn has_mixed_vgpus(self) -> Reading<bool> {
        Ok(logged("the driver", "vgpu_capabilities", self.nvml.vgpu_driver_capabilities(0))? != 0)
    }

    pub fn device(self, index: u32) -> Reading<Device> {
        let inner = logged(format_args!("GPU {index}"), "handle", self.nvml.device_by_index(index))?;
        Ok(Device { inner, index })
    }
}
