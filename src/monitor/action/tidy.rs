//! Has attached jobs drop the tracebacks, outputs and garbage that hold GPU memory, and empty their caches.
//!
//! `plan` changes nothing. `carry_out` drops only what that listed. No variable of the user's is touched.

use std::time::Duration;

use serde::Serialize;

use super::agent_of;
use super::holders::{ARGUMENT_SHIFT, TIMEOUT};
use crate::channel::mailbox::Ask;
use crate::monitor::channel::mailbox;
use crate::monitor::channel::replies::{Dropped, Emptied, Note, Tidied};
use crate::monitor::model::Look;
use crate::monitor::sample::Pid;
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

/// Its serialised form is part of the JSON contract.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Outcome {
    pub pid: Pid,
    pub predicted: Option<Bytes>,
    pub returned: Option<Bytes>,
    /// In a plan, what would be dropped.
    dropped: Vec<Text>,
    /// The same, each with the live memory that it holds.
    items: Vec<Dropped>,
    /// What stays, and why.
    notes: Vec<Note>,
    pub error: Option<String>,
    /// The number by which the job knows this list.
    #[serde(skip)]
    pub plan: u32,
}

pub fn plan(look: &Look, pid: Pid, timeout: Option<Duration>, is_wanted: impl Fn() -> bool) -> Outcome {
    ask(look, pid, Ask::PlanTidy, 0, timeout.unwrap_or(TIMEOUT), is_wanted)
}

pub fn carry_out(look: &Look, pid: Pid, plan: u32, timeout: Option<Duration>) -> Outcome {
    ask(look, pid, Ask::Tidy, plan << ARGUMENT_SHIFT, timeout.unwrap_or(TIMEOUT), || true)
}

fn ask(
    look: &Look,
    pid: Pid,
    ask: Ask,
    flags: u32,
    timeout: Duration,
    is_wanted: impl Fn() -> bool,
) -> Outcome {
    let mut outcome = Outcome { pid, ..Outcome::default() };
    let mut fill = || -> Result<(), String> {
        let (process, agent) = agent_of(look, pid)?;
        let reply: Tidied = mailbox::ask(process, agent, ask, flags, timeout, &is_wanted)?;
        outcome.dropped = reply.items.iter().map(|item| item.name.clone()).collect();
        (outcome.predicted, outcome.returned, outcome.items) =
            (Some(reply.predicted), reply.returned, reply.items);
        (outcome.plan, outcome.notes) = (reply.plan, reply.notes);
        if let Some(why) = reply.not_emptied {
            return Err(format!("what was listed is dropped, but its cache stays, as {why}"));
        }
        // Under `run --allocator` the cache is the allocator's, which has a channel of its own.
        for channel in process.channels.iter().filter(|channel| channel.descriptor != agent) {
            let ask = if ask == Ask::Tidy { Ask::EmptyCache } else { Ask::Predict };
            let reply: Emptied = mailbox::ask(process, channel.descriptor, ask, 0, timeout, &is_wanted)?;
            // Once they are dropped, the allocator counts among its cache what the agent has predicted too.
            let predicted = outcome.predicted.unwrap_or_default();
            outcome.predicted = Some(if ask == Ask::Predict {
                predicted + reply.predicted
            } else {
                predicted.max(reply.predicted)
            });
            outcome.returned =
                outcome.returned.zip(reply.returned).map(|(agent, allocator)| agent + allocator);
        }
        Ok(())
    };
    let error = fill().err();
    Outcome { error, ..outcome }
}

impl Outcome {
    pub fn refusal(&self) -> Option<String> {
        Some(format!("cannot tidy {}: {}", self.pid, self.error.as_ref()?))
    }

    /// One line for each thing that is dropped, and then those of `staying`.
    pub fn listing(&self) -> impl Iterator<Item = String> {
        let items = self.items.iter().map(|item| format!("{:>9}  {}", item.bytes, item.name));
        items.chain(self.staying(&Outcome::default()))
    }

    /// A line for what stays, unless the `earlier` listing has told of it.
    pub fn staying(&self, earlier: &Outcome) -> Vec<String> {
        let is_new = |note: &&Note| earlier.notes.iter().all(|told| told.cause != note.cause);
        self.notes.iter().filter(is_new).map(|note| format!("{:>9}  {}", note.bytes, note.text)).collect()
    }

    /// What was measured or predicted. `None` if the job gave no figure.
    pub fn sentence(&self) -> Option<String> {
        let (pid, predicted) = (self.pid, self.predicted.filter(|_| self.error.is_none())?);
        let live: Bytes = self.items.iter().map(|item| item.bytes).sum();
        Some(match (self.returned, self.items.is_empty()) {
            (Some(returned), _) => format!("{pid} returned {returned} (predicted {predicted})."),
            (None, true) => format!("{pid} has nothing to drop. Its cache would return {predicted}."),
            (None, false) => {
                format!("{pid} would drop {live} of live memory, and return {predicted} with its cache.")
            }
        })
    }
}
