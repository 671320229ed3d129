//! Asks a job's agent what keeps its live memory alive.
//!
//! The walk runs in the job, within a time limit. `output::holders` puts the reply into words.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Outcome;
use super::jobs::Jobs;
use super::pipeline::Context;
use super::refusal::agent_of;
use crate::channel::mailbox::Ask;
use crate::monitor::channel::mailbox;

/// Mostly for a moment at which the job can be held. The walk itself takes 3 s at most.
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
/// This much fits in a request's flags.
const LONGEST_GROWTH: Duration = Duration::from_secs(86_400);
const WITH_GARBAGE: u32 = 1;
const WITH_LINES: u32 = 4;
/// A request's flags, shifted down by this much, are its argument.
pub(super) const ARGUMENT_SHIFT: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

pub(super) fn ask(context: &Context, jobs: &Jobs, question: Question) -> Outcome {
    let timeout = context.timeout.unwrap_or(TIMEOUT);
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
    Outcome::Holders(jobs.ask(|job, report| {
        *report =
            Some(mailbox::ask(job, agent_of(&jobs.look, job)?, ask, flags, timeout, context.is_wanted)?);
        Ok(())
    }))
}
