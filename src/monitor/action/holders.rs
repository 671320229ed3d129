//! Asks a job's agent what keeps its live memory alive.

use std::time::Duration;

use super::{askable, mailbox};
use crate::channel::mailbox::Ask;
use crate::monitor::findings::Look;
use crate::monitor::output::holders::Report;
use crate::monitor::sample::{Pid, Source};

/// The agent spends at most 85% of this, and says so if that was not enough.
const PATIENCE: Duration = Duration::from_secs(30);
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
        let agent = process.channels.iter().find(|channel| channel.source == Source::Agent);
        let agent =
            agent.ok_or("it has no Python agent, and its allocator does not know who owns a buffer")?;
        let flags = if garbage { WITH_GARBAGE } else { 0 };
        mailbox::ask(process, agent.descriptor, Ask::Holders, flags, timeout.unwrap_or(PATIENCE), is_wanted)
    };
    ask().map_err(|why| format!("cannot name the holders in {pid}: {why}"))
}
