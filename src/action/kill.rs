//! Ends GPU processes: exactly those that a plan lists, and never their groups or children.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::signal::Handle;
use super::{gpu_process, not_yours};
use crate::collect::Care;
use crate::diagnose::{Kind, Look, lineage};
use crate::model::{Presence, Row, role};
use crate::monitor::Monitor;
use crate::sample::{Identity, Pid, Process};
use crate::text::{agree, count, list};
use crate::units::{Bytes, span};

pub const GRACE: Duration = Duration::from_secs(5);
/// How long the kernel and the driver get to tear a killed process down.
const TEARDOWN: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);

/// What a confirmation shows.
#[derive(Clone, Debug)]
pub struct Plan {
    pub victims: Vec<Process>,
    /// What should come back. `None` when the driver gives no figure.
    pub expected: Option<Bytes>,
    pub warnings: Vec<String>,
    /// A living launcher of a victim, which is the better thing to end.
    pub launcher: Option<Process>,
    /// The PIDs under which the driver lists the memory at stake.
    listed: BTreeSet<Pid>,
}

/// Its serialised form is what `--json` prints.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Outcome {
    pub ended: Vec<Pid>,
    /// Those of `ended` that ignored TERM.
    pub forced: Vec<Pid>,
    /// What the driver no longer charges. `None` when it gives no figure.
    pub returned: Option<Bytes>,
    /// Sentences on what is still held, and why.
    pub failures: Vec<String>,
}

/// Plans to end the processes that had these PIDs in `look`. Refuses all if it must refuse one.
pub fn plan(look: &Look, pids: &[Pid]) -> Result<Plan, String> {
    let sample = &look.model.sample;
    let launchers =
        || look.model.rows.iter().filter_map(|row| lineage::launcher(sample, look.model.process(row)?));
    let mut victims = Vec::new();
    for &pid in &BTreeSet::from_iter(pids.iter().copied()) {
        let refuse = |why: String| format!("cannot end {pid}: {why}");
        let process =
            gpu_process(look, pid).or_else(|why| launchers().find(|launcher| launcher.pid == pid).ok_or(why));
        let process = process.map_err(refuse)?;
        match Handle::open(process.identity()) {
            None => return Err(refuse("it has exited already".into())),
            Some(handle) if !handle.is_permitted() => return Err(refuse(not_yours(process))),
            Some(_) => victims.push(process.clone()),
        }
    }
    Ok(foresee(look, victims))
}

fn foresee(look: &Look, victims: Vec<Process>) -> Plan {
    let (model, sample) = (&look.model, &look.model.sample);
    let pids: BTreeSet<Pid> = victims.iter().map(|victim| victim.pid).collect();
    let launcher_of = |row: &Row| lineage::launcher(sample, model.process(row)?);
    let (mut warnings, mut listed, mut expected) = (Vec::new(), BTreeSet::new(), Some(Bytes::ZERO));
    let mut warn = |warning: String| {
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    };
    for row in &model.rows {
        let through_launcher = launcher_of(row).filter(|launcher| pids.contains(&launcher.pid));
        let spared: Vec<Pid> = row.held_by.iter().copied().filter(|pid| !pids.contains(pid)).collect();
        let is_victim = model.process(row).is_some() && pids.contains(&row.pid);
        if !(is_victim || through_launcher.is_some() || spared.len() < row.held_by.len()) {
            continue;
        }
        listed.insert(row.pid);
        if spared.is_empty() {
            expected = expected.zip(row.used).map(|(sum, used)| sum + used);
        } else {
            warn(format!(
                "{} also {} the memory of {}, so none of that will come back.",
                list(&spared),
                agree(spared.len(), "holds", "hold"),
                row.pid
            ));
        }
        if let Some(launcher) = through_launcher {
            warn(format!("{} is a launcher. It will end its ranks itself.", launcher.pid));
        }
        if look.findings_on(row).any(|finding| finding.kind == Kind::StrayContext) {
            warn(format!(
                "{} is at work on another GPU. A stray context is fixed in code, not by a kill.",
                row.pid
            ));
        }
        if look.findings_on(row).any(|finding| finding.certain == Some(false)) {
            warn("This is a probable orphan, not a certain one: it may be writing a checkpoint.".into());
        }
    }
    let mut offered = None;
    for victim in &victims {
        let is_its_fork = |process: &&Process| {
            process.parent == victim.pid && process.forked && process.holds(None) == Some(true)
        };
        let forks: Vec<Pid> = sample
            .processes
            .values()
            .filter(is_its_fork)
            .map(|fork| fork.pid)
            .filter(|pid| !pids.contains(pid))
            .collect();
        if !forks.is_empty() && listed.contains(&victim.pid) {
            warn(format!(
                "{} has forks ({}) that get no signal. Its memory returns when they exit too.",
                victim.pid,
                list(forks)
            ));
        }
        if role::is_infrastructure(victim) {
            warn(format!("{} ({}) serves the whole machine.", victim.pid, victim.name));
        }
        if let Some(launcher) =
            lineage::launcher(sample, victim).filter(|launcher| !pids.contains(&launcher.pid))
        {
            let reaction = match victim.variable("TORCHELASTIC_MAX_RESTARTS").map(|restarts| &**restarts) {
                Some("0") => "will end the other ranks rather than restart it",
                _ => "would restart it",
            };
            warn(format!(
                "{} is a rank, and its launcher {} {reaction}. To stop the job, end the launcher.",
                victim.pid, launcher.pid
            ));
            offered = Some(launcher.clone());
        }
    }
    Plan { victims, expected, warnings, launcher: offered, listed }
}

impl Plan {
    pub fn question(&self, grace: Duration) -> String {
        let size = self.expected.map_or("An unknown amount".into(), |bytes| bytes.to_string());
        let (who, grace) = (count(self.victims.len(), "process"), span(grace.as_millis() as u64));
        format!("End {who}? TERM first, KILL after {grace}. {size} should come back.")
    }

    /// One line for each process that will be signalled.
    pub fn victim_lines(&self) -> impl Iterator<Item = String> {
        self.victims
            .iter()
            .map(|victim| format!("{:>7}  {}  {}", victim.pid, victim.user_name(), victim.title()))
    }
}

pub fn execute(monitor: &Monitor, plan: &Plan, grace: Duration) -> Outcome {
    let before = monitor.look(Care::Routine);
    let mut outcome = Outcome::default();
    let mut handles: Vec<(Identity, Handle)> = Vec::new();
    for victim in &plan.victims {
        let Some(handle) = Handle::open(victim.identity()) else {
            outcome.failures.push(format!("{} had exited already, and no signal was sent.", victim.pid));
            continue;
        };
        match handle.send(Signal::TERM) {
            Ok(()) => {
                // A stopped process sees TERM only once it runs.
                if handle.stat().is_some_and(|stat| stat.state == 'T') {
                    let _ = handle.send(Signal::CONT);
                }
                handles.push((victim.identity(), handle));
            }
            Err(error) => outcome.failures.push(format!("{} could not be signalled: {error}.", victim.pid)),
        }
    }
    let all_ended = || handles.iter().all(|(_, handle)| handle.stat().is_none());
    if !wait_until(grace, all_ended) {
        // KILL would stop a launcher from ending its ranks, and leave them as orphans.
        let is_launcher = |pid: Pid| {
            before.model.rows.iter().filter_map(|row| before.model.process(row)).any(|process| {
                lineage::launcher(&before.model.sample, process).is_some_and(|launcher| launcher.pid == pid)
            })
        };
        for (identity, handle) in &handles {
            if handle.stat().is_some_and(|stat| !stat.exiting || stat.state == 'Z')
                && !is_launcher(identity.pid)
                && handle.send(Signal::KILL).is_ok()
            {
                outcome.forced.push(identity.pid);
            }
        }
        wait_until(TEARDOWN, all_ended);
    }
    for (identity, handle) in &handles {
        match handle.stat() {
            None => outcome.ended.push(identity.pid),
            Some(stat) => outcome.failures.push(survival(
                identity.pid,
                stat.state,
                outcome.forced.contains(&identity.pid),
            )),
        }
    }
    outcome.forced.retain(|pid| outcome.ended.contains(pid));
    measure(monitor, plan, &before, outcome)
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

/// Waits for the driver to drop the memory, and says what became of it.
fn measure(monitor: &Monitor, plan: &Plan, before: &Look, mut outcome: Outcome) -> Outcome {
    let at_stake = |look: &Look| -> Vec<Row> {
        plan.listed.iter().flat_map(|&pid| look.model.rows_of(pid).cloned()).collect()
    };
    let mut after = monitor.look(Care::Thorough);
    if !outcome.ended.is_empty() && outcome.failures.is_empty() {
        // Memory that no living fork accounts for is on its way back.
        wait_until(TEARDOWN, || {
            let is_settled = at_stake(&after).iter().all(|row| !row.held_by.is_empty());
            if !is_settled {
                after = monitor.look(Care::Thorough);
            }
            is_settled
        });
    }
    let (was, left) = (at_stake(before), at_stake(&after));
    let sum = |rows: &[Row]| rows.iter().map(|row| row.used).sum::<Option<Bytes>>();
    let is_readable = was
        .iter()
        .all(|row| after.model.gpu(row.gpu).is_some_and(|gpu| gpu.error.is_none() && gpu.listings.is_some()));
    outcome.returned = sum(&was).zip(sum(&left)).map(|(was, left)| was - left).filter(|_| is_readable);
    for row in &left {
        let size = row.used.map_or("Memory".into(), |bytes| bytes.to_string());
        if !row.held_by.is_empty() {
            outcome.failures.push(format!(
                "{size} on GPU {} is still held by {}.",
                row.gpu,
                list(&row.held_by)
            ));
        } else if row.presence != Presence::Living || outcome.failures.is_empty() {
            outcome.failures.push(format!("{size} on GPU {} is still held under PID {}.", row.gpu, row.pid));
        }
    }
    outcome
}

fn wait_until(patience: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + patience;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

impl Outcome {
    pub fn sentence(&self) -> String {
        let forced = match &self.forced[..] {
            [] => String::new(),
            pids => format!(" ({} needed KILL)", list(pids)),
        };
        let ended = if self.ended.is_empty() { "nothing".into() } else { list(&self.ended) };
        match self.returned {
            Some(bytes) => format!("Ended {ended}{forced}; returned {bytes}."),
            None => format!("Ended {ended}{forced}; the driver gives no figure for what came back."),
        }
    }
}
