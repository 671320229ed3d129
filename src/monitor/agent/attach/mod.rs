//! Starts the agent in a Python that is already running. Nothing else in vramscope writes to a process.
//!
//! `target` finds the addresses that are needed, and with `sandbox`, `limits` and `filters` decides whether it is safe.
//! `borrow` has an idle thread of the CUDA driver copy `payload` in and start a thread on it, in steps that the job
//! survives without us. None of the job's own threads is stopped. `action::attach` asks for this, and only after a yes.

#[cfg(target_arch = "x86_64")]
mod borrow;
#[cfg(target_arch = "x86_64")]
mod filters;
#[cfg(target_arch = "x86_64")]
mod inject;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
mod limits;
#[cfg(target_arch = "x86_64")]
mod payload;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
mod refusal;
#[cfg(target_arch = "x86_64")]
mod sandbox;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
mod stops;
#[cfg(target_arch = "x86_64")]
mod target;
#[cfg(target_arch = "x86_64")]
mod tracee;

#[cfg(target_arch = "x86_64")]
pub use self::inject::{check, inject};
pub use self::refusal::Refusal;
pub use self::stops::between_borrows;
#[cfg(not(target_arch = "x86_64"))]
pub use self::unsupported::{check, inject};

#[cfg(not(target_arch = "x86_64"))]
mod unsupported {
    use super::Refusal;
    use crate::monitor::sample::Identity;

    pub fn check(_: Identity) -> Result<(), Refusal> {
        Err(Refusal::Architecture)
    }

    pub fn inject(process: Identity, _: std::time::Duration) -> Result<(), Refusal> {
        check(process)
    }
}
