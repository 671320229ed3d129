//! Has attached jobs drop the tracebacks, outputs and garbage that hold GPU memory, and empty their caches.
//!
//! The job keeps the list that was proposed, and drops only that. No variable of the user's is touched.

use serde::{Deserialize, Serialize};

use super::holders::{ARGUMENT_SHIFT, TIMEOUT};
use super::jobs::{Answers, Jobs};
use super::pipeline::{Context, Next};
use super::refusal::{Refusal, agent_of};
use super::{Outcome, Proposal};
use crate::channel::mailbox::Ask;
use crate::monitor::channel::mailbox;
use crate::monitor::channel::replies::{Dropped, Emptied, Note, Tidied};
use crate::monitor::units::Bytes;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tidy {
    pub predicted: Option<Bytes>,
    pub returned: Option<Bytes>,
    /// What is dropped, or would be.
    pub items: Vec<Dropped>,
    /// What stays, and why.
    pub notes: Vec<Note>,
    /// Those of them that the proposal did not have.
    pub new_notes: Vec<Note>,
    /// The number by which the job knows this list.
    plan: u32,
}

pub(super) fn plan(context: &Context, mut jobs: Jobs) -> Next {
    let plans = ask(context, &jobs, None);
    jobs.drop_refused(&plans);
    let has_work = plans.accepted().next().is_some();
    Next::propose(Proposal::Tidy(plans.clone()), has_work, move |context| {
        Ok(Next::Done(Outcome::Tidied(ask(context, &jobs, Some(&plans)))))
    })
}

/// Asks for each job's list or, given those, has it dropped.
fn ask(context: &Context, jobs: &Jobs, plans: Option<&Answers<Tidy>>) -> Answers<Tidy> {
    let (timeout, is_wanted) = (context.timeout.unwrap_or(TIMEOUT), context.is_wanted);
    let (of_agent, of_allocator) =
        if plans.is_some() { (Ask::Tidy, Ask::EmptyCache) } else { (Ask::PlanTidy, Ask::Predict) };
    jobs.ask(|job, tidy| {
        let agent = agent_of(&jobs.look, job)?;
        let planned = plans
            .and_then(|plans| plans.each.iter().find(|plan| plan.pid == job.pid))
            .map(|plan| &plan.value);
        let flags = planned.map_or(0, |planned| planned.plan << ARGUMENT_SHIFT);
        let Tidied { mut predicted, items, plan, notes, returned, not_emptied } =
            mailbox::ask(job, agent, of_agent, flags, timeout, is_wanted)?;
        let is_new = |note: &&Note| {
            planned.is_some_and(|planned| planned.notes.iter().all(|told| told.cause != note.cause))
        };
        let new_notes = notes.iter().filter(is_new).cloned().collect();
        *tidy = Tidy { predicted: Some(predicted), returned, items, notes, new_notes, plan };
        not_emptied.map_or(Ok(()), |why| Err(Refusal::NotEmptied(why)))?;
        // Under `run --allocator` the cache is the allocator's, which has a channel of its own.
        for channel in job.channels.iter().filter(|channel| channel.descriptor != agent) {
            let reply: Emptied = mailbox::ask(job, channel.descriptor, of_allocator, 0, timeout, is_wanted)?;
            // Once they are dropped, the allocator counts among its cache what the agent has predicted too.
            predicted =
                if plans.is_some() { predicted.max(reply.predicted) } else { predicted + reply.predicted };
            tidy.predicted = Some(predicted);
            tidy.returned = tidy.returned.zip(reply.returned).map(|(agent, allocator)| agent + allocator);
        }
        Ok(())
    })
}
