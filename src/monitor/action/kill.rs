//! Ends exactly the processes that a plan lists, and measures what came back.
//!
//! No group or child is ever signalled. `victims` has chosen the victims, and `source::local::signal` makes
//! sure that each is still the same process.

use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::Signal as Raw;
use serde::{Deserialize, Serialize};

use super::jobs::Jobs;
use super::pipeline::Next;
use super::refusal::{Refusal, Refused};
use super::victims::Plan;
use super::{Outcome, Proposal};
use crate::monitor::model::{Look, Presence, Row};
use crate::monitor::sample::{Pid, Process};
use crate::monitor::source::Scan;
use crate::monitor::source::local::signal::Handle;
use crate::monitor::source::monitor::Monitor;
use crate::monitor::text::list;
use crate::monitor::units::Bytes;

pub const GRACE: Duration = Duration::from_secs(5);
/// How long the kernel and the driver get to tear a killed process down. It also covers
/// DataLoader workers, which look for their parent every five seconds.
const TEARDOWN: Duration = Duration::from_secs(6);
/// How long a lone signal is given to show its effect.
const REACTION: Duration = Duration::from_millis(1_500);
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Signal {
    Term,
    Int,
    Hup,
    Kill,
    Stop,
    Cont,
    Usr1,
    Usr2,
}

/// The signal menu, in the order of `Signal`, with what each is for.
pub const SIGNALS: [(Signal, Raw, &str); 8] = [
    (Signal::Term, Raw::TERM, "ask it to end"),
    (Signal::Int, Raw::INT, "as Ctrl-C does"),
    (Signal::Hup, Raw::HUP, "as a closed terminal does"),
    (Signal::Kill, Raw::KILL, "end it at once, saving nothing"),
    (Signal::Stop, Raw::STOP, "suspend it; it keeps its memory"),
    (Signal::Cont, Raw::CONT, "resume it"),
    (Signal::Usr1, Raw::USR1, "ends a job that does not handle it"),
    (Signal::Usr2, Raw::USR2, "likewise"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Manner {
    /// TERM, and after this long KILL.
    End(Duration),
    Only(Signal),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ended {
    pub ended: Vec<Pid>,
    /// Those of `ended` that ignored TERM.
    pub forced: Vec<Pid>,
    /// Victims that had exited by themselves, and got no signal.
    pub gone: Vec<Pid>,
    /// What the driver no longer charges. `None` when it gives no figure.
    pub returned: Option<Bytes>,
    pub failures: Vec<Failure>,
}

/// What is still held, and why.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    #[error("{pid} could not be signalled: {}", std::io::Error::from_raw_os_error(*errno))]
    Undelivered { pid: Pid, errno: i32 },
    #[error("{pid} has not ended and its memory is still held: {}", why_alive(*state, *was_forced))]
    Survived { pid: Pid, state: char, was_forced: bool },
    #[error(
        "{} on GPU {gpu} is still held {}",
        size.map_or("Memory".into(), |size| size.to_string()),
        if by.is_empty() { format!("under PID {pid}") } else { format!("by {}", list(by)) }
    )]
    Held { pid: Pid, gpu: u32, size: Option<Bytes>, by: Vec<Pid> },
}

/// What came of a lone signal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reaction {
    /// It had exited, and got none.
    Gone,
    Failed(Failure),
    Ended,
    Stopped,
    Running,
}

pub(super) fn plan(jobs: &Jobs, manner: Manner) -> Result<Next, Refused> {
    let plan = Plan::new(&jobs.look, &jobs.pids()?)?;
    if let Some(&launcher) = plan.launchers.first().filter(|_| manner == Manner::Only(Signal::Kill)) {
        return Err(Refusal::WouldOrphanRanks.of(launcher));
    }
    Ok(Next::propose(Proposal::Kill(plan.shown.clone(), manner), true, move |context| {
        Ok(Next::Done(match manner {
            Manner::End(grace) => Outcome::Ended(end(context.monitor, &plan, grace)),
            Manner::Only(signal) => send(context.monitor, &plan, signal),
        }))
    }))
}

pub(super) fn end(monitor: &Monitor, plan: &Plan, grace: Duration) -> Ended {
    let before = monitor.look(Scan::Routine);
    let mut outcome = Ended::default();
    let mut handles: Vec<(Pid, Handle)> = Vec::new();
    for victim in &plan.victims {
        match deliver(victim, Raw::TERM) {
            None => outcome.gone.push(victim.pid),
            Some(Ok(handle)) => handles.push((victim.pid, handle)),
            Some(Err(failure)) => outcome.failures.push(failure),
        }
    }
    let all_ended = || handles.iter().all(|(_, handle)| handle.stat().is_none());
    if !wait_until(grace, all_ended) {
        // KILL would stop a launcher from ending its ranks, and leave them as orphans.
        for (pid, handle) in handles.iter().filter(|(pid, _)| !plan.launchers.contains(pid)) {
            let resists = handle.stat().is_some_and(|stat| !stat.exiting || stat.state == 'Z');
            if resists && handle.send(Raw::KILL).is_ok() {
                outcome.forced.push(*pid);
            }
        }
        wait_until(TEARDOWN, all_ended);
    }
    for (pid, handle) in &handles {
        match handle.stat() {
            None => outcome.ended.push(*pid),
            Some(stat) => outcome.failures.push(Failure::Survived {
                pid: *pid,
                state: stat.state,
                was_forced: outcome.forced.contains(pid),
            }),
        }
    }
    outcome.forced.retain(|pid| outcome.ended.contains(pid));
    measure(monitor, plan, &before, outcome)
}

fn send(monitor: &Monitor, plan: &Plan, signal: Signal) -> Outcome {
    let before = monitor.look(Scan::Routine);
    let sent: Vec<Delivery> =
        plan.victims.iter().map(|victim| deliver(victim, SIGNALS[signal as usize].1)).collect();
    let reaction = |sent: &Delivery| match sent {
        None => Reaction::Gone,
        Some(Err(failure)) => Reaction::Failed(failure.clone()),
        Some(Ok(handle)) => match handle.stat().map(|stat| stat.state) {
            None => Reaction::Ended,
            Some('T') => Reaction::Stopped,
            Some(_) => Reaction::Running,
        },
    };
    wait_until(REACTION, || {
        !sent.iter().any(|sent| matches!(reaction(sent), Reaction::Stopped | Reaction::Running))
    });
    let pids = plan.victims.iter().map(|victim| victim.pid);
    if sent.iter().all(|sent| matches!(reaction(sent), Reaction::Ended)) {
        return Outcome::Ended(measure(
            monitor,
            plan,
            &before,
            Ended { ended: pids.collect(), ..Ended::default() },
        ));
    }
    Outcome::Signalled(signal, pids.zip(sent.iter().map(reaction)).collect())
}

/// `None` if the process had exited, and so got no signal.
type Delivery = Option<Result<Handle, Failure>>;

fn deliver(victim: &Process, signal: Raw) -> Delivery {
    let handle = Handle::open(victim.identity())?;
    let sent = if signal == Raw::TERM { terminate(&handle) } else { handle.send(signal) };
    Some(
        sent.map(|()| handle)
            .map_err(|error| Failure::Undelivered { pid: victim.pid, errno: error.raw_os_error() }),
    )
}

fn terminate(handle: &Handle) -> Result<(), Errno> {
    handle.send(Raw::TERM)?;
    // A stopped process sees TERM only once it runs.
    if handle.stat().is_some_and(|stat| stat.state == 'T') { handle.send(Raw::CONT) } else { Ok(()) }
}

fn why_alive(state: char, was_forced: bool) -> &'static str {
    match state {
        'Z' => "it is a zombie whose other threads are stuck in the kernel",
        'D' => "it is in uninterruptible sleep (state D), usually in the driver or a network file system",
        _ if was_forced => "the kernel is still tearing it down",
        _ => "it is still shutting down",
    }
}

/// The plan's rows as a later look has them. `None` if a GPU of theirs would not list its processes.
fn at_stake(plan: &Plan, look: &Look) -> Option<Vec<Row>> {
    let mut rows = Vec::new();
    for planned in &plan.rows {
        look.model.gpu(planned.gpu).filter(|gpu| gpu.has_sound_listings())?;
        let is_same = |row: &&Row| (row.gpu, &row.mig_uuid) == (planned.gpu, &planned.mig_uuid);
        // A new process may have been given the PID.
        let is_heir = |row: &&Row| {
            let victim = plan.victims.iter().find(|victim| victim.pid == row.pid);
            look.model.process(row).zip(victim).is_some_and(|(now, then)| now.start != then.start)
        };
        rows.extend(look.model.rows_of(planned.pid).filter(is_same).filter(|row| !is_heir(row)).cloned());
    }
    Some(rows)
}

/// Waits for the driver to drop the memory, and says what became of it.
fn measure(monitor: &Monitor, plan: &Plan, before: &Look, mut outcome: Ended) -> Ended {
    let mut left = None;
    // Memory is on its way back unless something holds it that is not expected to go.
    let is_staying = |row: &Row| row.held_by.iter().any(|pid| !plan.forks.contains(pid));
    wait_until(TEARDOWN, || {
        left = at_stake(plan, &monitor.look(Scan::Thorough));
        !outcome.failures.is_empty() || left.iter().flatten().all(is_staying)
    });
    let sum = |rows: &[Row]| rows.iter().map(|row| row.used).sum::<Option<Bytes>>();
    let was = at_stake(plan, before).as_deref().and_then(sum);
    outcome.returned = was.zip(left.as_deref().and_then(sum)).map(|(was, left)| was - left);
    for row in left.iter().flatten() {
        if !row.held_by.is_empty() || row.presence != Presence::Living || outcome.failures.is_empty() {
            outcome.failures.push(Failure::Held {
                pid: row.pid,
                gpu: row.gpu,
                size: row.used,
                by: row.held_by.clone(),
            });
        }
    }
    outcome
}

fn wait_until(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_signal_is_sent_as_itself() {
        for (signal, raw, _) in SIGNALS {
            assert_eq!(SIGNALS[signal as usize].0, signal);
            assert_eq!(signal_hook::low_level::signal_name(raw.as_raw()), Some(&*format!("SIG{signal}")));
        }
    }

    #[test]
    fn a_survivor_of_kill_is_said_to_hold_its_memory_and_why() {
        for (state, why) in [('D', "uninterruptible sleep"), ('Z', "zombie whose other threads")] {
            let sentence = Failure::Survived { pid: 7, state, was_forced: true }.to_string();
            assert!(sentence.contains("still held") && sentence.contains(why), "{sentence}");
        }
    }
}
