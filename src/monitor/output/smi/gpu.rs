//! One GPU in one round, and those of its values that take more than one reading or are kept for the round.
//!
//! It borrows its device from the `session`. The table in `fields` gives the values their names.

use std::cell::OnceCell;

use super::session::Session;
use super::value::{Cell, Gap, MIB, Value, text, watts};
use crate::monitor::nvml::{ComputeMode, Device, PerformanceState, ThrottleReasons};
use crate::monitor::sample::Memory;
use crate::monitor::units::Bytes;

pub struct Gpu<'a> {
    pub session: &'a Session,
    pub device: &'a Device,
    /// Read once, so that a row's figures add up.
    memory: OnceCell<Result<(Memory, Option<Bytes>), Gap>>,
}

/// The chosen GPUs, with nothing kept that an earlier round read.
pub fn round(session: &Session) -> Vec<Gpu<'_>> {
    session.devices.iter().map(|device| Gpu { session, device, memory: OnceCell::new() }).collect()
}

impl Gpu<'_> {
    /// `part` is given the memory and the driver's reserve.
    pub fn memory(&self, part: fn(Memory, Option<Bytes>) -> Option<Bytes>) -> Cell {
        let (memory, reserve) = (*self.memory.get_or_init(|| Ok(self.device.memory()?)))?;
        part(memory, reserve).map(Value::Size).ok_or(Gap::Unavailable)
    }

    /// nvidia-smi makes these add up, unlike those of the main memory.
    pub fn bar1(&self) -> Result<Memory, Gap> {
        let bar1 = self.device.bar1_memory_info()?;
        let [total, used] = [bar1.total.div_ceil(MIB), bar1.used / MIB].map(Bytes::mib);
        Ok(Memory { total, used, free: total - used })
    }

    pub fn protected_memory(&self) -> Result<Memory, Gap> {
        let memory = self.device.protected_memory()?;
        Ok(Memory { total: Bytes(memory.total), used: Bytes(memory.used), free: Bytes(memory.free) })
    }

    pub fn power(&self, id: u32, scope: u32) -> Cell {
        watts(self.device.field(id, scope)?)
    }

    pub fn is_slowed_by(&self, reason: ThrottleReasons) -> Cell {
        Ok(Value::Flag(self.device.throttle_reasons()? & reason.bits() != 0, ["Active", "Not Active"]))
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
        text(match self.device.compute_mode()? {
            ComputeMode::Default => "Default",
            ComputeMode::ExclusiveThread => "Exclusive_Thread",
            ComputeMode::Prohibited => "Prohibited",
            ComputeMode::ExclusiveProcess => "Exclusive_Process",
        })
    }

    pub fn is_mig(&self) -> bool {
        self.device.is_mig().unwrap_or(false)
    }

    pub fn instances(&self) -> Vec<(u32, Device)> {
        if self.is_mig() { self.device.instances().unwrap_or_default() } else { Vec::new() }
    }
}
