//! The driver, and the GPUs that the user chose with `-i`. It lasts for all the rounds, and each `gpu` borrows it.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::time::Instant;

use super::exit::Exit;
use super::value::{Cell, Gap, text};
use crate::monitor::model::Model;
use crate::monitor::nvml::{Device, Library};
use crate::monitor::source::monitor::Monitor;

pub struct Session {
    pub library: Library,
    pub devices: Vec<Device>,
    /// A GPU that could not be opened or listed. The others are still reported.
    pub trouble: RefCell<Option<Exit>>,
    /// For `dmon`: when each GPU's counters of slowed time were last read, and their values, by index and field.
    pub slowed: RefCell<HashMap<(u32, u32), (Instant, u64)>>,
    /// Whether `split` may read other processes' memory.
    pub peeks: bool,
    /// For `split`: the monitor, once it is needed, and its look in this round.
    pub monitor: OnceCell<Option<Monitor>>,
    pub model: OnceCell<Model>,
}

impl Session {
    /// Opens no GPU yet, as each takes milliseconds.
    pub fn start(peeks: bool) -> Result<Self, Exit> {
        let library = Library::start().map_err(|error| Exit::no_driver(&error))?;
        let (devices, trouble, slowed, monitor, model) = Default::default();
        Ok(Self { library, devices, trouble, slowed, peeks, monitor, model })
    }

    /// With `skips_absent`, a name that no GPU has is an error only if all of them are.
    pub fn choose(&mut self, ids: Option<&str>, skips_absent: bool) -> Result<(), Exit> {
        let indices: Vec<u32> = match ids {
            Some(ids) => {
                let found = ids.split(',').map(|id| self.index_of(id.trim()));
                found.filter(|found| found.is_ok() || !skips_absent).collect::<Result<_, _>>()?
            }
            None => (0..self.library.count).collect(),
        };
        for index in indices {
            if self.devices.iter().all(|opened| opened.index != index) {
                match self.library.device(index) {
                    Ok(device) => self.devices.push(device),
                    Err(error) => *self.trouble.get_mut() = Some(Exit::unreachable(index, &error)),
                }
            }
        }
        if self.devices.is_empty() {
            return Err(self.trouble.take().unwrap_or_else(Exit::no_devices));
        }
        Ok(())
    }

    fn index_of(&self, id: &str) -> Result<u32, Exit> {
        let is_named = |device: Device| match bus_address(id) {
            Some(address) => device.pci_info().is_ok_and(|pci| bus_address(&pci.bus_id) == Some(address)),
            None if id.starts_with("GPU-") => device.uuid().is_ok_and(|uuid| uuid.eq_ignore_ascii_case(id)),
            None => device.serial().is_ok_and(|serial| serial == id),
        };
        let index = id.parse().ok().filter(|&index| index < self.library.count);
        index
            .or_else(|| (0..self.library.count).find(|&index| self.library.device(index).is_ok_and(is_named)))
            .ok_or_else(Exit::no_devices)
    }

    pub fn driver(&self) -> Cell {
        text(self.library.driver_version()?)
    }

    pub fn cuda(&self) -> Cell {
        self.library.cuda_version().map_or(Err(Gap::Unavailable), text)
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
