//! What `tally` has found so far, as the model carries it.

use std::collections::BTreeMap;

use crate::monitor::sample::{Memory, Pid};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

#[derive(Clone, Debug, Default)]
pub struct Errors {
    /// For each GPU, the errors and the deaths since watching began.
    pub totals: BTreeMap<u32, (u64, u64)>,
    /// The uptime at which a row's count was last seen to rise, if that is recent. By PID and GPU.
    pub recent: BTreeMap<(Pid, u32), u64>,
    /// Oldest first.
    pub vanished: Vec<Vanished>,
}

/// A process as it was last seen on a nearly full GPU.
#[derive(Clone, Debug)]
pub struct Vanished {
    pub pid: Pid,
    pub gpu: u32,
    pub user: Text,
    pub command: Text,
    pub used: Option<Bytes>,
    pub live: Option<Bytes>,
    pub memory: Memory,
    pub uptime_ms: u64,
}
