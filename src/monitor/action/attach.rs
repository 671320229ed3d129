//! Attaches jobs that are already running, and reports the figures that they then give.
//!
//! A `Plan` only reads, and is what the question shows. `agent::attach` does the work in the job.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::gpu_process;
use super::ranks::in_parallel;
use crate::monitor::agent::attach;
use crate::monitor::model::orphans::role;
use crate::monitor::model::{Look, Row, Unknown};
use crate::monitor::sample::{Pid, Process, SplitSource};
use crate::monitor::source::Scan;
use crate::monitor::source::monitor::Monitor;
use crate::monitor::text::{agree, list};
use crate::monitor::units::Bytes;

const TIMEOUT: Duration = Duration::from_secs(5);
/// An agent that has started publishes as soon as it has the interpreter.
const FIGURES_TIMEOUT: Duration = Duration::from_secs(2);

pub const WHAT_IT_DOES: &str = "Attaching runs vramscope's agent inside the job, on one more thread, until the job ends. \
    It is put there with ptrace, through an idle thread of the CUDA driver. None of the job's own threads is stopped.";

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub targets: Vec<Process>,
    /// Those that are attached already, or cannot be.
    pub settled: Vec<Outcome>,
}

/// Its serialised form is part of the JSON contract.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Outcome {
    pub pid: Pid,
    pub attached: bool,
    pub already: bool,
    /// On all of its GPUs.
    pub live: Option<Bytes>,
    pub cached: Option<Bytes>,
    pub error: Option<String>,
}

fn has_agent(process: &Process) -> bool {
    process.channels.iter().any(|channel| channel.source == SplitSource::Agent)
}

impl Plan {
    pub fn new(look: &Look, pids: &[Pid]) -> Self {
        let mut plan = Self::default();
        for &pid in pids {
            match gpu_process(look, pid) {
                Ok(process) if has_agent(process) => {
                    plan.settled.push(Outcome { already: true, ..Outcome::seen(look, pid) })
                }
                Ok(process) => plan.targets.push(process.clone()),
                Err(why) => plan.settled.push(Outcome::failed(pid, why)),
            }
        }
        plan
    }

    /// Settles the targets that would be refused, so that nobody is asked in vain.
    pub fn checked(mut self) -> Self {
        self.targets.retain(|job| {
            let refusal = attach::check(job.identity()).err();
            self.settled.extend(refusal.as_ref().map(|why| Outcome::refused(job, why)));
            refusal.is_none()
        });
        self
    }

    /// For a request that needs an agent: those of these jobs that are Pythons without one.
    pub fn for_request(look: &Look, pids: &[Pid]) -> Self {
        let lacks_one = |pid: &Pid| {
            let mut processes = look.model.rows_of(*pid).filter_map(|row| look.model.process(row));
            processes.any(|process| {
                process.channels.is_empty() && process.files.is_some() && role::is_python(process)
            })
        };
        Self::new(look, &pids.iter().copied().filter(lacks_one).collect::<Vec<Pid>>()).checked()
    }

    pub fn target_lines(&self) -> impl Iterator<Item = String> {
        self.targets.iter().map(|job| format!("{:>7}  {}  {}", job.pid, job.user_name(), job.title()))
    }

    pub fn question(&self) -> String {
        let pids: Vec<Pid> = self.targets.iter().map(|job| job.pid).collect();
        format!(
            "{} {} not attached. Attach {} now?",
            list(&pids),
            agree(pids.len(), "is", "are"),
            agree(pids.len(), "it", "them")
        )
    }

    /// One outcome for each target.
    pub fn execute(&self, monitor: &Monitor, timeout: Option<Duration>) -> Vec<Outcome> {
        if self.targets.is_empty() {
            return Vec::new();
        }
        let results =
            in_parallel(&self.targets, |job| attach::inject(job.identity(), timeout.unwrap_or(TIMEOUT)));
        let outcomes = |look: &Look| -> Vec<Outcome> {
            let outcome = |(job, result): (&Process, &Result<(), attach::Refusal>)| match result {
                Err(why) => Outcome::refused(job, why),
                Ok(())
                    if look.model.sample.processes.get(&job.pid).map(Process::identity)
                        != Some(job.identity()) =>
                {
                    Outcome::failed(job.pid, attach::Refusal::Exiting.to_string())
                }
                Ok(()) => Outcome::seen(look, job.pid),
            };
            self.targets.iter().zip(&results).map(outcome).collect()
        };
        let started = Instant::now();
        loop {
            let outcomes = outcomes(&monitor.look(Scan::Thorough));
            let is_awaited =
                |(outcome, result): (&Outcome, &Result<_, _>)| result.is_ok() && outcome.live.is_none();
            if !outcomes.iter().zip(&results).any(is_awaited) || started.elapsed() > FIGURES_TIMEOUT {
                return outcomes;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Outcome {
    fn failed(pid: Pid, why: String) -> Self {
        Self { pid, error: Some(why), ..Self::default() }
    }

    fn refused(job: &Process, refusal: &attach::Refusal) -> Self {
        let is_circular = job.is_under_run() && refusal.advises_run();
        Self::failed(
            job.pid,
            if is_circular { Unknown::SilentUnderRun.to_string() } else { refusal.to_string() },
        )
    }

    fn seen(look: &Look, pid: Pid) -> Self {
        let Some(process) = look.model.sample.processes.get(&pid).filter(|process| has_agent(process)) else {
            let why = "no channel has appeared, as when a job has closed the one it had; keep it from closing \
                       descriptors that it did not open, and restart it";
            return Self::failed(pid, why.into());
        };
        let splits = || look.model.rows_of(pid).filter_map(Row::split);
        let fault =
            process.channels.iter().find_map(|channel| channel.fault.as_ref().or(channel.damage.as_ref()));
        Self {
            pid,
            attached: true,
            already: false,
            live: splits().map(|split| split.live).reduce(|sum, live| sum + live),
            cached: splits().map(|split| split.cached).reduce(|sum, cached| sum + cached),
            error: fault.map(|fault| format!("its agent runs, but has no figures: {fault}")),
        }
    }

    pub fn refusal(&self) -> Option<String> {
        Some(format!("cannot attach {}: {}", self.pid, self.error.as_ref()?))
    }

    pub fn sentence(&self) -> Option<String> {
        let state = if self.already { "was attached already" } else { "is attached" };
        let figures = match self.live.zip(self.cached) {
            Some((live, cached)) => format!(": {live} live, {cached} cached"),
            None => ", and has no figures yet".into(),
        };
        self.error.is_none().then(|| format!("{} {state}{figures}.", self.pid))
    }
}
