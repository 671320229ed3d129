//! Asks a job's agent what keeps its live memory alive.
//!
//! The walk runs in the job, within a time limit. `output::holders` puts the reply into words.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::agent_of;
use crate::channel::mailbox::Ask;
use crate::monitor::channel::mailbox;
use crate::monitor::channel::replies::Report;
use crate::monitor::model::Look;
use crate::monitor::sample::Pid;

/// Mostly for a moment at which the job can be held. The walk itself takes 3 s at most.
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
/// This much fits in a request's flags.
const LONGEST_GROWTH: Duration = Duration::from_secs(86_400);
const WITH_GARBAGE: u32 = 1;
const WITH_LINES: u32 = 4;
/// A request's flags, shifted down by this much, are its argument.
pub(super) const ARGUMENT_SHIFT: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// The job searches further if memory is unaccounted for, unless that would stall it.
    Holders,
    /// It searches every object, as far as there is time.
    WithGarbage,
    /// It never searches further.
    Kinds,
    Growth {
        over: Duration,
        lines: bool,
    },
}

/// The job stops waiting for its moment as soon as `is_wanted` returns false, or this process ends.
pub fn ask(
    look: &Look,
    pid: Pid,
    question: Question,
    timeout: Option<Duration>,
    is_wanted: impl Fn() -> bool,
) -> Result<Report, String> {
    let timeout = timeout.unwrap_or(TIMEOUT);
    let (ask, flags, timeout) = match question {
        Question::Holders => (Ask::Holders, 0, timeout),
        Question::WithGarbage => (Ask::Holders, WITH_GARBAGE, timeout),
        Question::Kinds => (Ask::Kinds, 0, timeout),
        Question::Growth { over, lines } => {
            let over = over.min(LONGEST_GROWTH);
            let time = ((over.as_millis() / 10) as u32) << ARGUMENT_SHIFT;
            (Ask::Growth, time | if lines { WITH_LINES } else { 0 }, over + 2 * timeout)
        }
    };
    agent_of(look, pid)
        .and_then(|(process, agent)| mailbox::ask(process, agent, ask, flags, timeout, is_wanted))
        .map_err(|why| format!("cannot name the holders in {pid}: {why}"))
}
