//! One GPU in one round, and its values in nvidia-smi's words.

use std::cell::OnceCell;
use std::fmt::Display;

use nvml_wrapper::Device;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{ComputeMode, OperationMode, PerformanceState};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;

use super::session::Session;
use super::{fields, raw};
use crate::collect::fallbacks;
use crate::sample::Memory;
use crate::text::Text;
use crate::units::Bytes;

pub const MIB: u64 = 1 << 20;

/// A value without its unit.
pub type Reading = Result<String, Gap>;

/// Why there is no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Gap {
    #[error("N/A")]
    Unavailable,
    #[error("Not Found")]
    NotFound,
    #[error("Insufficient Permissions")]
    Forbidden,
    #[error("GPU is lost")]
    Lost,
    #[error("GPU requires reset")]
    NeedsReset,
    #[error("Unknown Error")]
    Unknown,
    #[error("Requested functionality has been deprecated")]
    Deprecated,
}

impl From<NvmlError> for Gap {
    fn from(error: NvmlError) -> Self {
        match error {
            NvmlError::NotFound => Self::NotFound,
            NvmlError::NoPermission => Self::Forbidden,
            NvmlError::GpuLost => Self::Lost,
            NvmlError::ResetRequired => Self::NeedsReset,
            NvmlError::Unknown => Self::Unknown,
            _ => Self::Unavailable,
        }
    }
}

/// A lesser memory, in MiB.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub total: u64,
    pub used: u64,
    pub free: u64,
}

pub struct Gpu<'a> {
    pub session: &'a Session,
    pub index: u32,
    pub device: &'a Device<'static>,
    /// Read once, so that a row's figures add up.
    pub memory: OnceCell<Result<(Memory, Option<Bytes>), Gap>>,
}

impl Gpu<'_> {
    /// Reads a field of `--query-gpu`, which the other reports are made of.
    pub fn read(&self, name: &str) -> Reading {
        (fields::find(fields::GPU, name).expect("reports name fields of the table").read)(self)
    }

    /// `part` is given the memory and the driver's reserve.
    pub fn memory(&self, part: fn(Memory, Option<Bytes>) -> Option<Bytes>) -> Reading {
        let (memory, reserve) = (*self.memory.get_or_init(|| Ok(fallbacks::memory(self.device)?)))?;
        // A GPU that shares the host's memory may report a total of 0.
        let size = part(memory, reserve).filter(|_| memory.total > Bytes::ZERO);
        Ok(mib(size.ok_or(Gap::Unavailable)?.0))
    }

    /// nvidia-smi makes these add up, unlike those of the main memory.
    pub fn bar1(&self) -> Result<Sizes, Gap> {
        let bar1 = self.device.bar1_memory_info()?;
        let (total, used) = (bar1.total.div_ceil(MIB), bar1.used / MIB);
        Ok(Sizes { total, used, free: total.saturating_sub(used) })
    }

    pub fn protected_memory(&self) -> Result<Sizes, Gap> {
        let [total, free, used] = raw::protected_memory(self.device)?.map(|bytes| bytes.div_ceil(MIB));
        Ok(Sizes { total, used, free })
    }

    pub fn power(&self, id: u32, scope: u32) -> Reading {
        Ok(watts(raw::field(self.device, id, scope)?))
    }

    pub fn is_slowed_by(&self, reason: ThrottleReasons) -> Reading {
        either(self.device.current_throttle_reasons()?.contains(reason), "Active", "Not Active")
    }

    /// Drivers disagree on these counters' ids, and the wrapper translates them.
    pub fn slowed_us(&self, id: u32) -> Reading {
        match self.device.field_values_for(&[FieldId(id)])?.pop().ok_or(Gap::Unavailable)??.value? {
            SampleValue::U64(nanoseconds) => plain(nanoseconds / 1_000),
            _ => Err(Gap::Unavailable),
        }
    }

    pub fn pstate(&self) -> Reading {
        match self.device.performance_state()? {
            PerformanceState::Unknown => Err(Gap::Unavailable),
            state => Ok(format!("P{}", state.as_c())),
        }
    }

    pub fn compute_mode(&self) -> Reading {
        plain(match self.device.compute_mode()? {
            ComputeMode::Default => "Default",
            ComputeMode::ExclusiveThread => "Exclusive_Thread",
            ComputeMode::Prohibited => "Prohibited",
            ComputeMode::ExclusiveProcess => "Exclusive_Process",
        })
    }

    pub fn is_mig(&self) -> bool {
        self.device.mig_mode().is_ok_and(|mode| mode.current == 1)
    }

    pub fn instances(&self) -> Vec<(u32, Device<'static>)> {
        let most = if self.is_mig() { self.device.mig_device_count().unwrap_or(0).min(64) } else { 0 };
        (0..most).filter_map(|index| Some((index, self.device.mig_device_by_index(index).ok()?))).collect()
    }
}

pub fn plain(value: impl Display) -> Reading {
    Ok(Text::from(value.to_string()).to_string())
}

pub fn either(condition: bool, yes: &str, no: &str) -> Reading {
    plain(if condition { yes } else { no })
}

pub fn enabled(condition: bool) -> Reading {
    either(condition, "Enabled", "Disabled")
}

pub fn yes(condition: bool) -> Reading {
    either(condition, "Yes", "No")
}

pub fn operation_mode(mode: OperationMode) -> Reading {
    plain(match mode {
        OperationMode::AllOn => "All On",
        OperationMode::Compute => "Compute",
        OperationMode::LowDP => "Low Double Precision",
    })
}

pub fn mib(bytes: u64) -> String {
    bytes.div_ceil(MIB).to_string()
}

pub fn watts(milliwatts: impl Into<f64>) -> String {
    format!("{:.2}", milliwatts.into() / 1_000.0)
}

pub fn or_unavailable(number: Option<u32>) -> String {
    number.map_or_else(|| Gap::Unavailable.to_string(), |number| number.to_string())
}

/// Drops the fraction, as the table and dmon do.
pub fn whole(value: String) -> String {
    value.split('.').next().unwrap_or_default().into()
}

/// The value and its unit, or the reason that there is none.
pub fn shown(reading: Reading, unit: &str) -> String {
    reading.map_or_else(|gap| gap.to_string(), |value| value + unit)
}
