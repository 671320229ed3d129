//! Asks a job's agent what keeps its live memory alive.
//!
//! The walk runs in the job, within a time limit. `output::holders` puts the reply into words.

use std::time::Duration;

use super::askable;
use crate::channel::mailbox::Ask;
use crate::monitor::channel::mailbox;
use crate::monitor::channel::replies::Report;
use crate::monitor::model::Look;
use crate::monitor::sample::{Pid, SplitSource};

/// The agent spends at most 85% of this, and says so if that was not enough.
const TIMEOUT: Duration = Duration::from_secs(30);
const WITH_GARBAGE: u32 = 1;

/// The job's walk stops as soon as `is_wanted` returns false, or this process ends.
pub fn ask(
    look: &Look,
    pid: Pid,
    garbage: bool,
    timeout: Option<Duration>,
    is_wanted: impl Fn() -> bool,
) -> Result<Report, String> {
    let ask = || {
        let process = askable(look, pid)?;
        let agent = process.channels.iter().find(|channel| channel.source == SplitSource::Agent);
        let agent =
            agent.ok_or("it has no Python agent, and its allocator does not know who owns a buffer")?;
        let flags = if garbage { WITH_GARBAGE } else { 0 };
        mailbox::ask(process, agent.descriptor, Ask::Holders, flags, timeout.unwrap_or(TIMEOUT), is_wanted)
    };
    ask().map_err(|why| format!("cannot name the holders in {pid}: {why}"))
}
