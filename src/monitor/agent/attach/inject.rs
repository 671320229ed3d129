//! One attachment from start to end: the checks, the tries at borrowing a thread, and the wait for the outcome.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use super::payload::Payload;
use super::refusal::Refusal;
use super::target::Target;
use super::tracee::Tracee;
use super::{Parts, borrow, filters, limits, processor, sandbox, stops};
use crate::monitor::proc::{CONTROL_GROUPS, PROC};
use crate::monitor::sample::Identity;

/// The driver's threads are busy for microseconds, and another monitor holds one for a millisecond.
const BORROW_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(1);

/// Whether `inject` would try. This only reads.
pub fn check(process: Identity, parts: Parts) -> Result<(), Refusal> {
    examine(process, parts).map(drop)
}

/// Returns whether an agent has been started. If `timeout` passes first, it may still start later.
pub fn inject(process: Identity, parts: Parts, timeout: Duration) -> Result<bool, Refusal> {
    let target = examine(process, parts)?;
    let payload = Payload::new(&target);
    let mapping = start_thread(&target, &payload)?;
    let started = Instant::now();
    loop {
        match payload.outcome(&target.memory, mapping) {
            Some(outcome) => {
                return outcome
                    .and_then(|has_agent| target.check_state().map(|()| has_agent && target.has_python));
            }
            None if started.elapsed() > timeout => return Err(Refusal::Busy),
            None => std::thread::sleep(POLL),
        }
    }
}

fn examine(process: Identity, parts: Parts) -> Result<Target, Refusal> {
    if sandbox::is_imitation(PROC) {
        return Err(Refusal::Sandbox);
    }
    let target = Target::examine(PROC, process, parts)?;
    match limits::shortage(PROC, process.pid, Path::new(CONTROL_GROUPS)) {
        Some(shortage) => Err(Refusal::NearLimit(shortage)),
        None => Ok(target),
    }
}

fn start_thread(target: &Target, payload: &Payload) -> Result<u64, Refusal> {
    let deadline = Instant::now() + BORROW_TIMEOUT;
    let mut refusal = Refusal::NoIdleThread;
    while Instant::now() < deadline {
        target.check_state()?;
        for &thread in target.threads.iter().filter(|&&thread| target.may_be_idle(thread)) {
            // On a thread of ours that ends at once, since that is what lets the job's thread go.
            let tried = stops::without_stopping(|| {
                std::thread::scope(|scope| scope.spawn(|| try_thread(target, payload, thread)).join())
            });
            let error = match tried.unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                Ok(outcome) => return outcome,
                Err(error) => error,
            };
            log::debug!("{}: thread {thread}: {error}", target.process.pid);
            refusal = match error.kind() {
                ErrorKind::Interrupted | ErrorKind::TimedOut => Refusal::NoIdleThread,
                // Another monitor may have the thread just now.
                ErrorKind::ResourceBusy => target.why_not_seized(thread),
                _ => return target.check_state().and(Err(Refusal::Kernel(error.to_string().into()))),
            };
        }
        std::thread::sleep(10 * POLL);
    }
    Err(refusal)
}

fn try_thread(target: &Target, payload: &Payload, thread: u32) -> io::Result<Result<u64, Refusal>> {
    let deadline = Instant::now() + BORROW_TIMEOUT;
    let tracee = Tracee::seize(thread, deadline).map_err(|_| ErrorKind::ResourceBusy)?;
    // A traced thread keeps its id, so from here on this cannot be a stranger that was given the same one.
    if !target.still_has(thread) {
        return Err(ErrorKind::Interrupted.into());
    }
    tracee.interrupt()?;
    if processor::has_shadow_stack(&tracee)? {
        return Ok(Err(Refusal::ShadowStack));
    }
    match filters::check(PROC, target.process.pid, thread, &tracee) {
        Ok(()) => borrow::start_thread(&tracee, target, payload).map(Ok),
        Err(refusal) => processor::poll_again(&tracee).map(|()| Err(refusal)),
    }
}
