//! A reading on its way to a report, and nvidia-smi's words for it, which are made only when it is printed.
//!
//! `fields` and `gpu` make these from the readings of `nvml`. Units belong to the reports, which place them
//! differently.

use std::borrow::Borrow;
use std::fmt;

use crate::monitor::nvml::{NvmlError, OperationMode};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

pub const MIB: u64 = 1 << 20;

/// What a report has for one of its places: a value, or why there is none.
pub type Cell = Result<Value, Gap>;

#[derive(Clone)]
pub enum Value {
    Count(u64),
    Real(f64),
    /// A number and how many decimals it is given.
    Fixed(f64, usize),
    /// A number and how many digits it is given.
    Hex(u64, usize),
    Size(Bytes),
    AtMost(Bytes),
    Milliwatts(f64),
    /// A state, and the words for true and false.
    Flag(bool, [&'static str; 2]),
    /// A word, and the shorter one that the table has for it.
    Abbreviated(&'static str, &'static str),
    Text(Text),
}

/// Why there is no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Gap {
    #[error("N/A")]
    Unavailable,
    /// The same, for the few fields whose CSV has it without brackets.
    #[error("N/A")]
    Absent,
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

impl Gap {
    pub fn or_absent(self) -> Self {
        if self == Self::Unavailable { Self::Absent } else { self }
    }
}

/// `NVML_ERROR_DEPRECATED`, which the wrapper has no name for.
const DEPRECATED: u32 = 26;

impl<E: Borrow<NvmlError>> From<E> for Gap {
    fn from(error: E) -> Self {
        match error.borrow() {
            NvmlError::NotFound => Self::NotFound,
            NvmlError::NoPermission => Self::Forbidden,
            NvmlError::GpuLost => Self::Lost,
            NvmlError::ResetRequired => Self::NeedsReset,
            NvmlError::Unknown => Self::Unknown,
            NvmlError::UnexpectedVariant(DEPRECATED) => Self::Deprecated,
            _ => Self::Unavailable,
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Real(real) => write!(f, "{real}"),
            Self::Fixed(real, decimals) => write!(f, "{real:.decimals$}"),
            Self::Hex(bits, digits) => write!(f, "0x{bits:0digits$X}"),
            Self::Size(size) => write!(f, "{}", size.0.div_ceil(MIB)),
            Self::AtMost(size) => write!(f, "<={}", Self::Size(size)),
            Self::Milliwatts(power) => write!(f, "{:.2}", power / 1_000.0),
            Self::Flag(state, [yes, no]) => f.write_str(if state { yes } else { no }),
            Self::Abbreviated(word, _) => f.write_str(word),
            Self::Text(ref text) => f.write_str(text),
        }
    }
}

pub fn count(count: impl Into<u64>) -> Cell {
    Ok(Value::Count(count.into()))
}

pub fn fixed(real: f64, decimals: usize) -> Cell {
    Ok(Value::Fixed(real, decimals))
}

pub fn hex(bits: impl Into<u64>, digits: usize) -> Cell {
    Ok(Value::Hex(bits.into(), digits))
}

pub fn known<T>(value: Option<T>) -> Result<T, Gap> {
    value.ok_or(Gap::Unavailable)
}

pub fn size(size: Bytes) -> Cell {
    Ok(Value::Size(size))
}

pub fn text(text: impl Into<Text>) -> Cell {
    Ok(Value::Text(text.into()))
}

pub fn watts(milliwatts: impl Into<f64>) -> Cell {
    Ok(Value::Milliwatts(milliwatts.into()))
}

pub fn enabled(state: bool) -> Cell {
    Ok(Value::Flag(state, ["Enabled", "Disabled"]))
}

pub fn yes(state: bool) -> Cell {
    Ok(Value::Flag(state, ["Yes", "No"]))
}

pub fn operation_mode(mode: OperationMode) -> Cell {
    text(match mode {
        OperationMode::AllOn => "All On",
        OperationMode::Compute => "Compute",
        OperationMode::LowDP => "Low Double Precision",
    })
}

/// The value as the table and dmon show it, which have no room for fractions or long words.
pub fn brief(value: Value) -> Value {
    match value {
        Value::Milliwatts(_) => Value::Text(value.to_string().split('.').next().unwrap_or_default().into()),
        Value::Flag(state, _) => Value::Flag(state, ["On", "Off"]),
        Value::Abbreviated(_, short) => Value::Text(short.into()),
        other => other,
    }
}

pub fn or_unavailable(number: Option<u32>) -> String {
    shown(number.ok_or(Gap::Unavailable), "")
}

/// The value and its unit, or the reason that there is none.
pub fn shown(reading: Result<impl fmt::Display, impl Into<Gap>>, unit: &str) -> String {
    reading.map_or_else(|gap| gap.into().to_string(), |value| format!("{value}{unit}"))
}
