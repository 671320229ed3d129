//! Ends exactly the processes that a plan lists, and measures what came back.
//!
//! No group or child is ever signalled. `plan` has chosen the victims, and `source::local::signal` makes
//! sure that each is still the same process.

use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::plan::Plan;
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

#[derive(Debug)]
pub struct Named {
    signal: Signal,
    pub name: &'static str,
    pub meaning: &'static str,
}

pub const TERM: Named = Named { signal: Signal::TERM, name: "TERM", meaning: "ask it to end" };

/// The signal menu.
pub static SIGNALS: [Named; 8] = [
    TERM,
    Named { signal: Signal::INT, name: "INT", meaning: "as Ctrl-C does" },
    Named { signal: Signal::HUP, name: "HUP", meaning: "as a closed terminal does" },
    Named { signal: Signal::KILL, name: "KILL", meaning: "end it at once, saving nothing" },
    Named { signal: Signal::STOP, name: "STOP", meaning: "suspend it; it keeps its memory" },
    Named { signal: Signal::CONT, name: "CONT", meaning: "resume it" },
    Named { signal: Signal::USR1, name: "USR1", meaning: "ends a job that does not handle it" },
    Named { signal: Signal::USR2, name: "USR2", meaning: "likewise" },
];

#[derive(Clone, Copy, Debug)]
pub enum Manner {
    /// TERM, and then KILL.
    End,
    Only(&'static Named),
}

/// Its serialised form is what `--json` prints.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub ended: Vec<Pid>,
    /// Those of `ended` that ignored TERM.
    pub forced: Vec<Pid>,
    /// Victims that had exited by themselves, and got no signal.
    pub gone: Vec<Pid>,
    /// What the driver no longer charges. `None` when it gives no figure.
    pub returned: Option<Bytes>,
    /// Sentences on what is still held, and why.
    pub failures: Vec<String>,
}

pub fn execute(monitor: &Monitor, plan: &Plan, grace: Duration) -> Outcome {
    let before = monitor.look(Scan::Routine);
    let mut outcome = Outcome::default();
    let mut handles: Vec<(Pid, Handle)> = Vec::new();
    for victim in &plan.victims {
        match deliver(victim, Signal::TERM) {
            None => outcome.gone.push(victim.pid),
            Some(Ok(handle)) => handles.push((victim.pid, handle)),
            Some(Err(error)) => outcome.failures.push(undelivered(victim.pid, error)),
        }
    }
    let all_ended = || handles.iter().all(|(_, handle)| handle.stat().is_none());
    if !wait_until(grace, all_ended) {
        // KILL would stop a launcher from ending its ranks, and leave them as orphans.
        for (pid, handle) in handles.iter().filter(|(pid, _)| !plan.launchers.contains(pid)) {
            let resists = handle.stat().is_some_and(|stat| !stat.exiting || stat.state == 'Z');
            if resists && handle.send(Signal::KILL).is_ok() {
                outcome.forced.push(*pid);
            }
        }
        wait_until(TEARDOWN, all_ended);
    }
    for (pid, handle) in &handles {
        match handle.stat() {
            None => outcome.ended.push(*pid),
            Some(stat) => outcome.failures.push(survival(*pid, stat.state, outcome.forced.contains(pid))),
        }
    }
    outcome.forced.retain(|pid| outcome.ended.contains(pid));
    measure(monitor, plan, &before, outcome)
}

/// Sends one signal to each victim, and says in sentences what came of it.
pub fn send(monitor: &Monitor, plan: &Plan, named: &Named) -> Vec<String> {
    let before = monitor.look(Scan::Routine);
    let sent: Vec<(Pid, Delivery)> =
        plan.victims.iter().map(|victim| (victim.pid, deliver(victim, named.signal))).collect();
    let is_running = |sent: &Delivery| matches!(sent, Some(Ok(handle)) if handle.stat().is_some());
    let all_ended = wait_until(REACTION, || !sent.iter().any(|(_, sent)| is_running(sent)));
    if all_ended && sent.iter().all(|(_, sent)| matches!(sent, Some(Ok(_)))) {
        let ended = sent.iter().map(|(pid, _)| *pid).collect();
        return measure(monitor, plan, &before, Outcome { ended, ..Outcome::default() }).sentences();
    }
    let sentence = |(pid, sent): &(Pid, Delivery)| match sent {
        None => format!("{pid} had exited already, and got no signal."),
        Some(Err(error)) => undelivered(*pid, *error),
        Some(Ok(handle)) => match handle.stat().map(|stat| stat.state) {
            None => format!("{pid} got {} and has ended.", named.name),
            Some('T') => format!("{pid} got {} and is stopped, with its memory.", named.name),
            Some(_) => format!("{pid} got {} and is still running, with its memory.", named.name),
        },
    };
    sent.iter().map(sentence).collect()
}

/// `None` if the process had exited, and so got no signal.
type Delivery = Option<Result<Handle, Errno>>;

fn deliver(victim: &Process, signal: Signal) -> Delivery {
    let handle = Handle::open(victim.identity())?;
    let sent = if signal == Signal::TERM { terminate(&handle) } else { handle.send(signal) };
    Some(sent.map(|()| handle))
}

fn terminate(handle: &Handle) -> Result<(), Errno> {
    handle.send(Signal::TERM)?;
    // A stopped process sees TERM only once it runs.
    if handle.stat().is_some_and(|stat| stat.state == 'T') { handle.send(Signal::CONT) } else { Ok(()) }
}

fn undelivered(pid: Pid, error: Errno) -> String {
    format!("{pid} could not be signalled: {error}.")
}

fn survival(pid: Pid, state: char, was_forced: bool) -> String {
    let why = match state {
        'Z' => "it is a zombie whose other threads are stuck in the kernel",
        'D' => "it is in uninterruptible sleep (state D), usually in the driver or a network file system",
        _ if was_forced => "the kernel is still tearing it down",
        _ => "it is still shutting down",
    };
    format!("{pid} has not ended and its memory is still held: {why}.")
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
fn measure(monitor: &Monitor, plan: &Plan, before: &Look, mut outcome: Outcome) -> Outcome {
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
        let size = row.used.map_or("Memory".into(), |bytes| bytes.to_string());
        let held = format!("{size} on GPU {} is still held", row.gpu);
        if !row.held_by.is_empty() {
            outcome.failures.push(format!("{held} by {}.", list(&row.held_by)));
        } else if row.presence != Presence::Living || outcome.failures.is_empty() {
            outcome.failures.push(format!("{held} under PID {}.", row.pid));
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

impl Outcome {
    /// What came back, and then what did not.
    pub fn sentences(self) -> Vec<String> {
        [vec![self.sentence()], self.failures].concat()
    }

    pub fn sentence(&self) -> String {
        let aside = |pids: &[Pid], words: &str| {
            if pids.is_empty() { String::new() } else { format!(" ({} {words})", list(pids)) }
        };
        let asides = aside(&self.forced, "needed KILL") + &aside(&self.gone, "had exited already");
        let ended = if self.ended.is_empty() { "nothing".into() } else { list(&self.ended) };
        match self.returned {
            Some(bytes) => format!("Ended {ended}{asides}; returned {bytes}."),
            None => format!("Ended {ended}{asides}; the driver gives no figure for what came back."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_survivor_of_kill_is_said_to_hold_its_memory_and_why() {
        for (state, why) in [('D', "uninterruptible sleep"), ('Z', "zombie whose other threads")] {
            let sentence = survival(7, state, true);
            assert!(sentence.contains("still held") && sentence.contains(why), "{sentence}");
        }
    }
}
