//! Starts the native part in a job that is already running, and the agent too in a Python. Nothing else in vramscope writes to a process.
//!
//! `target` finds the addresses that are needed, and with `sandbox`, `limits` and `filters` decides whether it is safe.
//! `borrow` has an idle thread of the CUDA driver copy `payload` in and start a thread on it, in steps that the job
//! survives without us. None of the job's own threads is stopped. `action::attach` asks for this, and only after a yes.
//! All that depends on the processor is in `processor`, which is `x86_64` or `aarch64`.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
mod borrow;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
mod filters;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
mod inject;
#[cfg_attr(not(any(target_arch = "aarch64", target_arch = "x86_64")), allow(dead_code))]
mod limits;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
mod payload;
#[cfg_attr(not(any(target_arch = "aarch64", target_arch = "x86_64")), allow(dead_code))]
mod refusal;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
mod sandbox;
#[cfg_attr(not(any(target_arch = "aarch64", target_arch = "x86_64")), allow(dead_code))]
mod stops;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
mod table;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
mod target;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
mod tracee;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use self::aarch64 as processor;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
pub use self::inject::{check, inject};
pub use self::refusal::Refusal;
pub use self::stops::between_borrows;
#[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
pub use self::unsupported::{check, inject};
#[cfg(target_arch = "x86_64")]
use self::x86_64 as processor;

/// What is to be started in a job.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    pub agent: bool,
    pub native: bool,
}

impl Parts {
    pub fn is_any(self) -> bool {
        self.agent || self.native
    }
}

#[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
mod unsupported {
    use super::{Parts, Refusal};
    use crate::monitor::sample::Identity;

    pub fn check(_: Identity, _: Parts) -> Result<(), Refusal> {
        Err(Refusal::Architecture)
    }

    pub fn inject(_: Identity, _: Parts, _: std::time::Duration) -> Result<bool, Refusal> {
        Err(Refusal::Architecture)
    }
}
