//! What passes between a monitor and `vramscope stream` on another host: one JSON value a line.
//!
//! The host greets, and from then on sends one reply for each request and nothing else, so a slow monitor is
//! never flooded. Any change to what passes, the values of `action` included, needs a new `VERSION`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::monitor::sample::Sample;
use crate::monitor::source::Scan;
use crate::monitor::text::Text;

/// A line with this and the protocol's version ends whatever the login printed.
pub const GREETING: &str = "vramscope stream ";
pub const VERSION: u32 = 3;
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
    /// An `action::Call`, whose `action::Reply` comes back as `Done`.
    Action(Value),
    /// Nobody waits for the step with this number any more. It has no reply.
    Cancel,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Sample(Box<Sample>),
    Done(Value),
    Refused(Text),
}
