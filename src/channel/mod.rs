//! The shared-memory channel between a job and its monitors.
//!
//! `docs/channel.md` is the specification. This module holds the byte layout and the job's side;
//! the monitor's side, which trusts none of it, is in `monitor::channel`.

// A build without the monitor writes the layout and never reads it back.
#![cfg_attr(not(feature = "monitor"), allow(dead_code))]

mod descriptor;
pub mod floors;
pub mod layout;
// Some of it is only for the native part.
#[allow(dead_code)]
pub mod ledger;
pub mod mailbox;
pub mod mapping;
pub mod reports;
pub mod secrets;
pub mod server;
pub mod signals;
pub mod state;
pub mod store;
#[cfg(all(test, feature = "monitor"))]
mod tests;

use std::time::{SystemTime, UNIX_EPOCH};

/// Milliseconds on the wall clock, the one clock that a time namespace does not shift.
pub fn unix_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}
