//! What passes between a monitor and `vramscope stream` on another host: one JSON value a line.
//!
//! The host greets, and from then on sends one reply for each request and nothing else, so a slow monitor is
//! never flooded. The two may be of different releases: add names with defaults, and rename none.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::monitor::sample::{Pid, Process, Sample};
use crate::monitor::source::Scan;
use crate::monitor::text::Text;

/// A line with this and the protocol's version ends whatever the login printed.
pub const GREETING: &str = "vramscope stream ";
pub const VERSION: u32 = 1;
/// The monitor sends an empty line this often. A host that misses several takes it for gone, and exits.
pub const HEARTBEAT: Duration = Duration::from_secs(10);
pub const LINE_LIMIT: u64 = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Message<T> {
    /// A reply has the number of its request.
    pub id: u64,
    pub body: T,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Sample(Scan),
    /// A step of an action on the screen, as `tui::relay` defines it.
    Task(Value),
    /// A step of `clean`, as `cli::hosts::clean` defines it.
    Clean(Value),
    /// Nobody waits for the task with this number any more. It has no reply.
    Cancel,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Sample(Box<Sample>),
    Done(Value),
    Refused(Text),
}

/// A process of the host that reads this. `start` is `None` for a listed PID with no process behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub pid: Pid,
    pub start: Option<u64>,
}

impl Target {
    pub fn of(sample: &Sample, pid: Pid) -> Self {
        Self { pid, start: sample.process(pid).map(|process: &Process| process.start) }
    }
}
