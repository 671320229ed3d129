//! The driver, and the GPUs that the user chose.

use std::cell::{OnceCell, RefCell};

use nvml_wrapper::{Device, Nvml};

use super::failure::Failure;
use super::gpu::{Gap, Gpu, Reading, plain};
use super::split::Splits;
use crate::collect::nvml;

pub struct Session {
    nvml: &'static Nvml,
    pub count: u32,
    pub splits: Splits,
    devices: Vec<(u32, Device<'static>)>,
    /// A GPU that could not be opened or listed. The others are still reported.
    pub trouble: RefCell<Option<Failure>>,
}

impl Session {
    /// Opens no GPU yet, as each takes milliseconds.
    pub fn start() -> Result<Self, Failure> {
        let nvml = nvml::start().map_err(|error| Failure::no_driver(&error))?;
        let count = nvml.device_count().map_err(|error| Failure::no_driver(&error))?;
        Ok(Self { nvml, count, splits: Splits::default(), devices: Vec::new(), trouble: RefCell::default() })
    }

    pub fn choose(&mut self, ids: Option<&str>) -> Result<(), Failure> {
        let indices: Vec<u32> = match ids {
            Some(ids) => ids.split(',').map(|id| self.index_of(id.trim())).collect::<Result<_, _>>()?,
            None => (0..self.count).collect(),
        };
        for index in indices {
            if self.devices.iter().all(|(opened, _)| *opened != index) {
                match self.nvml.device_by_index(index) {
                    Ok(device) => self.devices.push((index, device)),
                    Err(error) => *self.trouble.get_mut() = Some(Failure::unreachable(index, &error)),
                }
            }
        }
        if self.devices.is_empty() {
            return Err(self.trouble.take().unwrap_or_else(Failure::no_devices));
        }
        Ok(())
    }

    fn index_of(&self, id: &str) -> Result<u32, Failure> {
        let is_named = |device: Device| match bus_address(id) {
            Some(address) => device.pci_info().is_ok_and(|pci| bus_address(&pci.bus_id) == Some(address)),
            None if id.starts_with("GPU-") => device.uuid().is_ok_and(|uuid| uuid.eq_ignore_ascii_case(id)),
            None => device.serial().is_ok_and(|serial| serial == id),
        };
        let index = id.parse().ok().filter(|&index| index < self.count);
        index
            .or_else(|| (0..self.count).find(|&index| self.nvml.device_by_index(index).is_ok_and(is_named)))
            .ok_or_else(Failure::no_devices)
    }

    /// Begins a round: nothing that an earlier one read is kept.
    pub fn gpus(&mut self) -> Vec<Gpu<'_>> {
        self.splits.forget();
        let session = &*self;
        let gpu = |(index, device)| Gpu { session, index, device, memory: OnceCell::new() };
        session.devices.iter().map(|(index, device)| gpu((*index, device))).collect()
    }

    pub fn driver(&self) -> Reading {
        plain(self.nvml.sys_driver_version()?)
    }

    pub fn cuda(&self) -> Reading {
        nvml::cuda_version(self.nvml).ok_or(Gap::Unavailable)
    }
}

/// Reads `[domain:]bus:device[.function]`, in which any number may have leading zeros.
fn bus_address(id: &str) -> Option<[u32; 4]> {
    let (place, function) = id.split_once('.').unwrap_or((id, "0"));
    let numbers = place.split(':').chain([function]).map(|digits| u32::from_str_radix(digits, 16).ok());
    match numbers.collect::<Option<Vec<_>>>()?[..] {
        [bus, device, function] => Some([0, bus, device, function]),
        [domain, bus, device, function] => Some([domain, bus, device, function]),
        _ => None,
    }
}
