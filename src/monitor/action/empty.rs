//! Asks attached jobs to return their caches to the driver.
//!
//! Live memory is never touched. The job's own measurement is reported beside the fall in the driver's
//! figure, since a working job refills its cache at once.

use std::time::Duration;

use serde::Serialize;

use super::askable;
use super::ranks::{ANY, in_parallel};
use crate::channel::mailbox::Ask;
use crate::monitor::channel::mailbox;
use crate::monitor::channel::replies::Emptied;
use crate::monitor::findings::cache::{cannot_release, taken_back};
use crate::monitor::model::{Look, Row};
use crate::monitor::sample::Pid;
use crate::monitor::source::Scan;
use crate::monitor::source::monitor::Monitor;
use crate::monitor::units::Bytes;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Its serialised form is part of the JSON contract.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Outcome {
    pub pid: Pid,
    pub predicted: Option<Bytes>,
    /// False when `predicted` is an upper bound.
    predicted_exact: Option<bool>,
    /// The drop that the job's allocator measured.
    pub returned: Option<Bytes>,
    /// The drop in what the driver charges the job.
    driver_returned: Option<Bytes>,
    /// Why a part of the cache stays, or will soon be taken again.
    #[serde(skip)]
    note: Option<String>,
    pub error: Option<String>,
}

/// Every attached job that this user may ask.
pub fn attached(look: &Look) -> Vec<Pid> {
    let processes = look.model.sample.processes.values();
    let jobs = processes
        .filter(|process| !process.channels.is_empty() && look.model.rows_of(process.pid).next().is_some());
    jobs.map(|process| process.pid).collect()
}

/// What each job would return. Nothing is freed.
pub fn predict(look: &Look, pids: &[Pid], timeout: Option<Duration>) -> Vec<Outcome> {
    ask_all(look, pids, Ask::Predict, timeout)
}

/// Empties the caches of the processes that had these PIDs in `seen`.
pub fn empty(monitor: &Monitor, seen: &Look, pids: &[Pid], timeout: Option<Duration>) -> Vec<Outcome> {
    let before = monitor.look(Scan::Routine);
    let mut outcomes = ask_all(seen, pids, Ask::EmptyCache, timeout);
    let after = monitor.look(Scan::Routine);
    for outcome in outcomes.iter_mut().filter(|outcome| outcome.returned.is_some()) {
        let used = |look| charged(look, outcome.pid);
        outcome.driver_returned = used(&before).zip(used(&after)).map(|(before, after)| before - after);
    }
    outcomes
}

/// What the driver charges a process in all. `None` unless each of its GPUs gave a fresh figure.
fn charged(look: &Look, pid: Pid) -> Option<Bytes> {
    let is_fresh = |row: &Row| look.model.gpu(row.gpu).is_some_and(|gpu| gpu.error.is_none());
    let mut rows = look.model.rows_of(pid).peekable();
    rows.peek()?;
    rows.map(|row| row.used.filter(|_| is_fresh(row))).sum()
}

fn ask_all(look: &Look, pids: &[Pid], ask: Ask, timeout: Option<Duration>) -> Vec<Outcome> {
    in_parallel(pids, |&pid| ask_one(look, pid, ask, timeout))
}

fn ask_one(look: &Look, pid: Pid, ask: Ask, timeout: Option<Duration>) -> Outcome {
    let mut outcome = Outcome { pid, ..Outcome::default() };
    let process = match askable(look, pid) {
        Ok(process) => process,
        Err(error) => return Outcome { error: Some(error), ..outcome },
    };
    if let Some(how) = look.model.rows_of(pid).find_map(Row::disagreement) {
        return Outcome { error: Some(format!("{how}; try again when it is awake")), ..outcome };
    }
    let pools = || process.channels.iter().flat_map(|channel| &channel.pools);
    match cannot_release(pools()) {
        Some(why) if !pools().any(|pool| pool.can_release) => {
            return Outcome { error: Some(why.into()), ..outcome };
        }
        why => outcome.note = why.map(Into::into),
    }
    let warning = look.model.rows_of(pid).find_map(taken_back);
    outcome.note = outcome.note.or(warning.map(|warning| format!("It {warning}")));
    // A job's pools add up. One whose channel has none has nothing to return.
    for channel in
        process.channels.iter().filter(|channel| process.channels.len() == 1 || !channel.pools.is_empty())
    {
        match mailbox::ask::<Emptied>(process, channel.descriptor, ask, 0, timeout.unwrap_or(TIMEOUT), || {
            true
        }) {
            Ok(answer) => {
                outcome.predicted = Some(outcome.predicted.unwrap_or_default() + answer.predicted);
                outcome.predicted_exact =
                    Some(outcome.predicted_exact != Some(false) && answer.exact != Some(false));
                outcome.returned = answer.returned.map(|bytes| bytes + outcome.returned.unwrap_or_default());
            }
            Err(error) => outcome.error = Some(error),
        }
    }
    outcome
}

impl Outcome {
    /// The same outcome, in the form whose words `Targets::once_each` takes.
    pub fn of_any(&self) -> Self {
        Self { pid: ANY, ..self.clone() }
    }

    /// `5.7 GiB`, or `up to 5.7 GiB`.
    fn promise(&self) -> Option<String> {
        let bound = if self.predicted_exact == Some(false) { "up to " } else { "" };
        Some(format!("{bound}{}", self.predicted?))
    }

    pub fn refusal(&self) -> Option<String> {
        Some(format!("cannot empty the cache of {}: {}", self.pid, self.error.as_ref()?))
    }

    /// What was measured or predicted, in a sentence. `None` if the job gave no figure.
    pub fn sentence(&self) -> Option<String> {
        let (pid, promise) = (self.pid, self.promise()?);
        let note = self.note.as_ref().map(|note| format!(" {note}.")).unwrap_or_default();
        let Some(returned) = self.returned else {
            return Some(format!("{pid} would return {promise}.{note}"));
        };
        let driver = match self.driver_returned {
            Some(fell) if fell + Bytes::mib(2) < returned => {
                format!("; the driver's figure fell by {fell}, as the job is refilling its cache")
            }
            Some(fell) => format!("; the driver's figure fell by {fell}"),
            None => String::new(),
        };
        Some(format!("{pid} returned {returned} (predicted {promise}){driver}.{note}"))
    }
}
