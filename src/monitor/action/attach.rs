//! Attaches jobs that are already running, has them share if asked, and reports the figures that they then give.
//!
//! Planning only reads. `agent::attach` does the work in the job.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::jobs::{Answers, Jobs, Listed};
use super::pipeline::{Context, Next};
use super::refusal::{Refusal, Refused, held_by_another, is_containers_user};
use super::{Consent, Outcome, Proposal};
use crate::monitor::agent::attach::{self, Parts};
use crate::monitor::agent::native;
use crate::monitor::model::orphans::role;
use crate::monitor::model::{Row, Unknown};
use crate::monitor::sample::Process;
use crate::monitor::source::Scan;
use crate::monitor::units::Bytes;

const TIMEOUT: Duration = Duration::from_secs(5);
/// An agent that has started publishes as soon as it has the interpreter.
const FIGURES_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attached {
    pub attached: bool,
    pub already: bool,
    /// It has the native part.
    pub native: bool,
    pub sharing: bool,
    /// On all of its GPUs.
    pub live: Option<Bytes>,
    pub cached: Option<Bytes>,
}

/// What `inject` did for one job.
#[derive(Clone, Copy, Default)]
struct Injected {
    was_attached: bool,
    has_new_agent: bool,
}

pub(super) fn plan(context: &Context, jobs: Jobs, share: Option<Duration>, consent: Consent) -> Next {
    let is_wanted =
        |job: &Process| lacks(&jobs, job).is_any() || (share.is_some() && job.sharing().is_none());
    let chosen = choose(&jobs, is_wanted, consent != Consent::Given);
    let commit = move |context: &Context, mut jobs, chosen| {
        Next::Done(Outcome::Attached(inject(context, &mut jobs, &chosen, share)))
    };
    match listing(&jobs, &chosen) {
        listed if listed.is_empty() || consent == Consent::Given => commit(context, jobs, chosen),
        listed => Next::propose(Proposal::Attach(listed, chosen.clone()), true, move |context| {
            Ok(commit(context, jobs, chosen))
        }),
    }
}

/// Proposes to attach those jobs that are Pythons with no agent, or with `is_for_any` have nothing of ours.
/// `then` follows, without any that could not be.
pub(super) fn offer(
    context: &Context,
    mut jobs: Jobs,
    is_for_any: bool,
    then: impl FnOnce(&Context, Jobs) -> Result<Next, Refused> + Send + 'static,
) -> Result<Next, Refused> {
    let is_wanted = |job: &Process| {
        let is_on_gpu = jobs.look.model.rows_of(job.pid).next().is_some();
        let would_gain =
            if is_for_any { job.ledger.is_none() } else { role::is_python(job) && lacks(&jobs, job).agent };
        is_on_gpu && job.channels.is_empty() && job.files.is_some() && would_gain
    };
    let chosen = choose(&jobs, is_wanted, true);
    let listed = listing(&jobs, &chosen);
    jobs.drop_refused(&chosen);
    if listed.is_empty() {
        return then(context, jobs);
    }
    Ok(Next::propose(Proposal::Attach(listed, chosen.clone()), true, move |context| {
        inject(context, &mut jobs, &chosen, None);
        then(context, jobs)
    }))
}

/// What a job could still be given. Any program may embed a Python, so only a ledger shows that it needs no agent.
fn lacks(jobs: &Jobs, job: &Process) -> Parts {
    let has_no_allocator = jobs.look.model.rows_of(job.pid).all(|row| row.own_buffers().is_some());
    let needs_no_agent = job.ledger.is_some() && (!role::is_python(job) || has_no_allocator);
    Parts { agent: job.agent().is_none() && !needs_no_agent, native: job.ledger.is_none() }
}

/// Whether each job is to be attached. If someone will be asked, it is checked first, so that nobody is asked in vain.
fn choose(jobs: &Jobs, is_wanted: impl Fn(&Process) -> bool + Sync, will_ask: bool) -> Answers<bool> {
    jobs.ask(|job, is_chosen| {
        let parts = lacks(jobs, job);
        // A frozen thread cannot be borrowed, and its state does not show that.
        let check = || match held_by_another(&jobs.look, job) {
            Some(held) => Err(held),
            None if will_ask || job.agent().is_some() => {
                attach::check(job.identity(), parts).map_err(|why| refusal(job, why))
            }
            None => Ok(()),
        };
        match (is_wanted(job) && parts.is_any()).then(check) {
            // One whose agent works is attached, though it cannot have the native part.
            Some(Err(_)) if job.agent().is_some() => {}
            Some(Err(refusal)) => return Err(refusal),
            _ => *is_chosen = is_wanted(job),
        }
        Ok(())
    })
}

fn listing(jobs: &Jobs, chosen: &Answers<bool>) -> Vec<Listed> {
    let pids = chosen.each.iter().filter(|answer| answer.value).map(|answer| answer.pid);
    pids.filter_map(|pid| jobs.look.model.sample.process(pid).map(Listed::of)).collect()
}

/// A job that is under `run` already is not told to use it.
fn refusal(job: &Process, why: attach::Refusal) -> Refusal {
    if job.is_under_run() && why.advises_run() {
        Refusal::Unknown(Unknown::SilentUnderRun)
    } else if why == attach::Refusal::NotYours && is_containers_user(job) {
        Refusal::ContainersUser
    } else {
        Refusal::Attach(why)
    }
}

/// Afterwards `jobs` has a look with the new agents' figures, and lacks the jobs that refused.
fn inject(
    context: &Context,
    jobs: &mut Jobs,
    chosen: &Answers<bool>,
    share: Option<Duration>,
) -> Answers<Attached> {
    jobs.drop_refused(chosen);
    let injected: Answers<Injected> = jobs.ask(|job, Injected { was_attached, has_new_agent }| {
        let parts = lacks(jobs, job);
        if parts.is_any() && chosen.each.iter().any(|answer| answer.pid == job.pid && answer.value) {
            let timeout = context.timeout.unwrap_or(TIMEOUT);
            *has_new_agent =
                attach::inject(job.identity(), parts, timeout).map_err(|why| refusal(job, why))?;
        }
        *was_attached = job.agent().is_some() || (job.ledger.is_some() && !*has_new_agent);
        native::set_up(job, share).map_err(|why| Refusal::NotSharing(why.to_string().into()))
    });
    jobs.drop_refused(&injected);
    let done = |job: &Process| {
        injected
            .each
            .iter()
            .find(|it| it.pid == job.pid)
            .map_or(Injected { was_attached: true, has_new_agent: false }, |it| it.value)
    };
    let deadline = Instant::now() + FIGURES_TIMEOUT;
    loop {
        jobs.renew(context.monitor.look(Scan::Thorough));
        let answers = jobs.ask(|job, attached| figures(jobs, job, done(job), attached));
        let mut pairs = answers.each.iter().zip(&injected.each);
        let is_awaited = pairs.any(|(now, then)| {
            then.value.has_new_agent && then.refusal.is_none() && now.value.live.is_none()
        });
        if !is_awaited || Instant::now() > deadline {
            jobs.drop_refused(&answers);
            return answers;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn figures(
    jobs: &Jobs,
    job: &Process,
    Injected { was_attached, has_new_agent }: Injected,
    attached: &mut Attached,
) -> Result<(), Refusal> {
    if has_new_agent && job.agent().is_none() {
        return Err(Refusal::Attach(attach::Refusal::NoChannel));
    } else if job.agent().is_none() && job.ledger.is_none() {
        return Err(refusal(job, attach::Refusal::NoNativePart));
    }
    let splits = || jobs.look.model.rows_of(job.pid).filter_map(Row::split);
    *attached = Attached {
        attached: true,
        already: was_attached,
        native: job.ledger.is_some(),
        sharing: job.sharing().is_some(),
        live: splits().map(|split| split.live).reduce(|sum, live| sum + live),
        cached: splits().map(|split| split.cached).reduce(|sum, cached| sum + cached),
    };
    let fault = job.channels.iter().find_map(|channel| channel.fault.clone().or(channel.damage.clone()));
    fault.map_or(Ok(()), |fault| Err(Refusal::Attach(attach::Refusal::NoFigures(fault))))
}
