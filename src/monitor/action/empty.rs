//! Asks attached jobs to return their caches to the driver.
//!
//! Live memory is never touched. The job's own measurement is reported beside the fall in the driver's
//! figure, since a working job refills its cache at once.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::jobs::{Answers, Jobs};
use super::pipeline::{Context, Next};
use super::refusal::{Refusal, check_askable};
use super::{Consent, Outcome, Proposal};
use crate::channel::mailbox::Ask;
use crate::monitor::channel::mailbox;
use crate::monitor::channel::replies::Emptied;
use crate::monitor::findings::cache::{cannot_release, taken_back};
use crate::monitor::model::{Look, Row, unlisted};
use crate::monitor::sample::Pid;
use crate::monitor::source::Scan;
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    pub predicted: Option<Bytes>,
    pub is_upper_bound: bool,
    /// The drop that the job's allocator measured.
    pub returned: Option<Bytes>,
    /// The drop in what the driver charges the job.
    pub driver_returned: Option<Bytes>,
    /// Why a part of the cache stays, or will soon be taken again.
    pub note: Option<Text>,
}

pub(super) fn plan(context: &Context, mut jobs: Jobs, consent: Consent) -> Next {
    if jobs.pids().is_ok_and(|pids| pids.is_empty()) {
        return Next::Done(Outcome::NoneAttached(unlisted::among(&jobs.look.model.sample.gpus)));
    }
    if consent == Consent::Given {
        return commit(context, &jobs);
    }
    let predictions = ask(context, &jobs, Ask::Predict);
    jobs.drop_refused(&predictions);
    let has_work = predictions.accepted().next().is_some();
    Next::propose(Proposal::EmptyCache(predictions), has_work, move |context| Ok(commit(context, &jobs)))
}

fn commit(context: &Context, jobs: &Jobs) -> Next {
    let before = context.monitor.look(Scan::Routine);
    let mut answers = ask(context, jobs, Ask::EmptyCache);
    let after = context.monitor.look(Scan::Routine);
    for answer in answers.each.iter_mut().filter(|answer| answer.value.returned.is_some()) {
        let used = |look| charged(look, answer.pid);
        answer.value.driver_returned = used(&before).zip(used(&after)).map(|(before, after)| before - after);
    }
    Next::Done(Outcome::Emptied(answers))
}

/// What the driver charges a process in all. `None` unless each of its GPUs gave a fresh figure.
fn charged(look: &Look, pid: Pid) -> Option<Bytes> {
    let is_fresh = |row: &Row| look.model.gpu(row.gpu).is_some_and(|gpu| gpu.error.is_none());
    let mut rows = look.model.rows_of(pid).peekable();
    rows.peek()?;
    rows.map(|row| row.used.filter(|_| is_fresh(row))).sum()
}

fn ask(context: &Context, jobs: &Jobs, ask: Ask) -> Answers<Cache> {
    jobs.ask(|job, cache: &mut Cache| {
        check_askable(&jobs.look, job)?;
        let rows = || jobs.look.model.rows_of(job.pid);
        rows().find_map(Row::disagreement).map_or(Ok(()), |how| Err(Refusal::Disagrees(how)))?;
        let pools = || job.channels.iter().flat_map(|channel| &channel.pools);
        cache.note = match cannot_release(pools()) {
            Some(why) if !pools().any(|pool| pool.can_release) => {
                return Err(Refusal::KeepsItsPool(why.into()));
            }
            Some(why) => Some(why.into()),
            None => rows().find_map(taken_back).map(|warning| format!("It {warning}").into()),
        };
        let mut asked = Ok(());
        // A job's pools add up. One whose channel has none has nothing to return.
        for channel in
            job.channels.iter().filter(|channel| job.channels.len() == 1 || !channel.pools.is_empty())
        {
            let timeout = context.timeout.unwrap_or(TIMEOUT);
            match mailbox::ask::<Emptied>(job, channel.descriptor, ask, 0, timeout, context.is_wanted) {
                Ok(reply) => {
                    cache.predicted = Some(cache.predicted.unwrap_or_default() + reply.predicted);
                    cache.is_upper_bound |= reply.exact == Some(false);
                    cache.returned = reply.returned.map(|bytes| bytes + cache.returned.unwrap_or_default());
                }
                Err(error) => asked = Err(error.into()),
            }
        }
        asked
    })
}
