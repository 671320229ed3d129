//! Asks a job's agent what keeps its live memory alive, and reads from its ledger what the rest is.
//!
//! The walk runs in the job, within a time limit. `output::holders` and `output::other` put the answers into words.

use std::time::{Duration, Instant};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Outcome;
use super::jobs::Jobs;
use super::pipeline::Context;
use super::refusal::{Refusal, agent_of};
use crate::channel::mailbox::Ask;
use crate::monitor::channel::mailbox;
use crate::monitor::channel::replies::Report;
use crate::monitor::model::breakdown::{self, Part, Withheld};
use crate::monitor::model::orphans::role;
use crate::monitor::sample::Process;
use crate::monitor::sample::ledger::What;
use crate::monitor::source::Scan;
use crate::monitor::units::Bytes;

/// Mostly for a moment at which the job can be held. The walk itself takes 3 s at most.
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
/// This much fits in a request's flags.
const LONGEST_GROWTH: Duration = Duration::from_secs(86_400);
const MOST_LOOKS: usize = 8;
const SETTLING: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holdings {
    /// `None` for a job with no Python agent.
    pub live: Option<Report>,
    /// `None` for a job with no native part.
    pub other: Option<Result<Vec<Part>, Withheld>>,
    /// The time between two looks.
    pub over_ms: Option<u64>,
    /// The native part was not there from the job's start.
    pub is_late: bool,
    /// No allocator reports, so `other` is all that it uses.
    pub has_no_pool: bool,
}

pub(super) fn ask(context: &Context, jobs: &Jobs, question: Question) -> Outcome {
    let timeout = context.timeout.unwrap_or(TIMEOUT);
    let (ask, flags, timeout, over) = match question {
        Question::Holders => (Ask::Holders, 0, timeout, None),
        Question::WithGarbage => (Ask::Holders, WITH_GARBAGE, timeout, None),
        Question::Kinds => (Ask::Kinds, 0, timeout, None),
        Question::Growth { over, lines } => {
            let over = over.min(LONGEST_GROWTH);
            let time = ((over.as_millis() / 10) as u32) << ARGUMENT_SHIFT;
            (Ask::Growth, time | if lines { WITH_LINES } else { 0 }, over + 2 * timeout, Some(over))
        }
    };
    let wants_other = question != Question::Kinds;
    Outcome::Holders(jobs.ask(|job, holdings| {
        let breakdown = || job.ledger.as_ref().filter(|_| wants_other).map(|_| settled_parts(context, job));
        let (before, started) = (over.and_then(|_| breakdown()), Instant::now());
        let live = if !job.is_attached() && job.files.is_some() && !role::is_python(job) {
            return Err(Refusal::NotAttached);
        } else if job.agent().is_some() || job.ledger.is_none() || !wants_other {
            Some(mailbox::ask(job, agent_of(&jobs.look, job)?, ask, flags, timeout, context.is_wanted)?)
        } else {
            while over.is_some_and(|over| started.elapsed() < over) {
                (context.is_wanted)().then_some(()).ok_or(mailbox::Error::Withdrawn)?;
                std::thread::sleep(POLL);
            }
            None
        };
        let over_ms = over.map(|_| started.elapsed().as_millis() as u64);
        let other = match (before.transpose()?, breakdown().transpose()?) {
            (Some(before), Some(after)) => {
                Some(before.and_then(|before| Ok(breakdown::compared(&before, &after?))))
            }
            (_, now) => now,
        };
        let is_late = job.ledger.as_ref().is_some_and(|ledger| !ledger.is_from_start);
        let has_no_pool = job.channels.iter().all(|channel| channel.pools.is_empty());
        *holdings = Some(Holdings { live, other, over_ms, is_late, has_no_pool });
        Ok(())
    }))
}

/// The breakdown over all of a job's GPUs. The driver, the allocator and the ledger are read one after another, so
/// this looks until two looks agree on what is unknown, and failing that takes the one with the least.
fn settled_parts(context: &Context, job: &Process) -> Result<Result<Vec<Part>, Withheld>, Refusal> {
    let unknown =
        |parts: &[Part]| parts.iter().filter(|part| part.what == What::Unknown).map(|part| part.bytes).sum();
    let (mut best, mut last): (Result<Vec<Part>, _>, Option<Bytes>) = (Err(Withheld::Unsettled), None);
    let (started, mut looks) = (Instant::now(), 0);
    while looks < MOST_LOOKS {
        let model = context.monitor.look(Scan::Routine).model;
        model
            .sample
            .process(job.pid)
            .filter(|now| now.start == job.start && !now.is_leaving())
            .ok_or(Refusal::Exited)?;
        let each =
            model.rows_of(job.pid).map(|row| row.breakdown.clone().unwrap_or(Err(Withheld::Unsettled)));
        let found = each
            .map_ok(|it| it.parts)
            .flatten_ok()
            .try_collect()
            .map(|parts: Vec<_>| breakdown::merged(parts, Part::key));
        let now = found.as_deref().ok().map(unknown);
        if now.is_some() && (now == Some(Bytes::ZERO) || now == last) {
            return Ok(found);
        } else if best.as_deref().map_or(true, |best| now.is_some_and(|now| now < unknown(best))) {
            best = found;
        }
        last = now;
        // While a job makes a communicator, say, its figures may disagree for longer than a few looks take.
        let may_settle = matches!(best, Err(Withheld::Unsettled | Withheld::Exceeds { .. }));
        if may_settle && started.elapsed() < SETTLING && (context.is_wanted)() {
            std::thread::sleep(POLL);
        } else {
            looks += 1;
        }
    }
    Ok(best)
}
