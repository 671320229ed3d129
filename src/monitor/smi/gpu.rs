//! One GPU in one round, and those of its values that take more than one reading or are kept for the round.
//!
//! It borrows its device from the `session`. The table in `fields` gives the values their names.

use std::any::{Any, TypeId};
use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::thread::{self, JoinHandle};

use super::session::Session;
use super::value::{Cell, Gap, MIB, Value, text, watts};
use crate::monitor::nvml::{
    ComputeMode, Device, PcieUtilCounter, PerformanceState, Reading, ThrottleReasons,
};
use crate::monitor::sample::Memory;
use crate::monitor::units::Bytes;

pub struct Gpu<'a> {
    pub session: &'a Session,
    pub device: &'a Device,
    /// The results of `once`, under the type of the function that gave each.
    kept: RefCell<HashMap<TypeId, Box<dyn Any>>>,
    measuring: RefCell<Option<[Measuring; 2]>>,
    traffic: OnceCell<[Result<u32, Gap>; 2]>,
}

type Measuring = std::io::Result<JoinHandle<Reading<u32>>>;

/// The chosen GPUs, with nothing kept that an earlier round read.
pub fn round(session: &Session) -> Vec<Gpu<'_>> {
    let gpu = |device| {
        let (kept, measuring, traffic) = Default::default();
        Gpu { session, device, kept, measuring, traffic }
    };
    session.devices.iter().map(gpu).collect()
}

/// nvidia-smi makes these add up, unlike those of the main memory.
pub fn bar1(device: &Device) -> Result<Memory, Gap> {
    let bar1 = device.bar1_memory_info()?;
    let [total, used] = [bar1.total.div_ceil(MIB), bar1.used / MIB].map(Bytes::mib);
    Ok(Memory { total, used, free: total - used })
}

impl Gpu<'_> {
    /// Makes a reading that several fields share only once in the round, so that they agree and cost one call.
    pub fn once<T, E, F>(&self, read: F) -> Result<T, Gap>
    where
        T: Clone + 'static,
        E: Into<Gap>,
        F: Fn(&Device) -> Result<T, E> + 'static,
    {
        const { assert!(size_of::<F>() == 0, "the function's type must identify the reading") };
        let mut kept = self.kept.borrow_mut();
        let first = || Box::new(read(self.device).map_err(Into::<Gap>::into)) as Box<dyn Any>;
        let reading = kept.entry(TypeId::of::<F>()).or_insert_with(first);
        reading.downcast_ref().cloned().expect("a function has one type of result")
    }

    /// The driver takes 20 ms to measure each direction, so a report starts all its GPUs' measurements at once.
    pub fn start_traffic(&self) {
        let (library, index) = (self.session.library, self.device.index);
        let start =
            |counter| thread::Builder::new().spawn(move || library.device(index)?.pcie_throughput(counter));
        let mut measuring = self.measuring.borrow_mut();
        measuring.get_or_insert_with(|| [PcieUtilCounter::Send, PcieUtilCounter::Receive].map(start));
    }

    /// The kilobytes a second that are sent and received over PCIe.
    pub fn traffic(&self) -> [Result<u32, Gap>; 2] {
        let wait = |thread: Measuring| {
            Ok(thread.ok().and_then(|thread| thread.join().ok()).ok_or(Gap::Unknown)??)
        };
        *self.traffic.get_or_init(|| {
            self.start_traffic();
            self.measuring.take().expect("they have just been started").map(wait)
        })
    }

    pub fn power(&self, id: u32, scope: u32) -> Cell {
        watts(self.device.field(id, scope)?)
    }

    pub fn is_slowed_by(&self, reason: ThrottleReasons) -> Cell {
        Ok(Value::Flag(self.once(Device::throttle_reasons)? & reason.bits() != 0, ["Active", "Not Active"]))
    }

    pub fn slowed_us(&self, id: u32) -> Cell {
        Ok(Value::Count(self.device.throttled_ns(id)? / 1_000))
    }

    pub fn pstate(&self) -> Cell {
        match self.device.performance_state()? {
            PerformanceState::Unknown => Err(Gap::Unavailable),
            state => text(format!("P{}", state.as_c())),
        }
    }

    pub fn compute_mode(&self) -> Cell {
        match self.device.compute_mode()? {
            ComputeMode::Default => text("Default"),
            ComputeMode::ExclusiveThread => Ok(Value::Abbreviated("Exclusive_Thread", "E. Thread")),
            ComputeMode::Prohibited => text("Prohibited"),
            ComputeMode::ExclusiveProcess => Ok(Value::Abbreviated("Exclusive_Process", "E. Process")),
        }
    }

    pub fn is_mig(&self) -> bool {
        self.device.is_mig().unwrap_or(false)
    }

    pub fn instances(&self) -> Vec<(u32, Device)> {
        if self.is_mig() { self.device.instances().unwrap_or_default() } else { Vec::new() }
    }
}
