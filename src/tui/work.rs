//! Runs the feed and the actions, each on a thread of its own.

use std::sync::mpsc::{self, Sender, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Settings;
use super::feed::{Control, Feed, Line};
use super::state::{Dialog, Holders, Mode, Tone};
use super::update::Event;
use crate::action::kill::{self, Manner};
use crate::action::plan::Plan;
use crate::action::{empty, environment, holders};
use crate::collect::Care;
use crate::diagnose::Look;
use crate::monitor::Monitor;
use crate::sample::{Pid, Process};
use crate::text::{agree, count, list};
use crate::units::Bytes;

/// Each task carries the look that the user chose from. A PID means the process that had it there.
#[derive(Clone, Debug)]
pub enum Task {
    Predict(Arc<Look>, Vec<Pid>),
    Empty(Arc<Look>, Vec<Pid>),
    PlanKill(Arc<Look>, Vec<Pid>, Manner),
    Kill(Box<Plan>, Manner),
    Environment(Box<Process>),
    Holders { look: Arc<Look>, pid: Pid, garbage: bool },
}

pub struct Workers {
    /// Stays empty in a replay, so that no task can run there.
    monitor: Arc<OnceLock<Monitor>>,
    events: SyncSender<Event>,
    controls: Sender<Control>,
    job_patience: Option<Duration>,
}

impl Workers {
    pub fn start(feed: Feed, settings: Settings, events: SyncSender<Event>) -> Self {
        let (controls, steered) = mpsc::channel();
        let monitor = Arc::new(OnceLock::new());
        let line = Line { events: events.clone(), controls: steered, interval: settings.interval };
        let shared = Arc::clone(&monitor);
        std::thread::spawn(move || line.run(feed, &shared));
        Self { monitor, events, controls, job_patience: settings.job_patience }
    }

    pub fn steer(&self, control: Control) {
        // A feed that has ended has said why.
        let _ = self.controls.send(control);
    }

    pub fn work(&self, ticket: u64, task: Task) {
        let (monitor, events, patience) = (Arc::clone(&self.monitor), self.events.clone(), self.job_patience);
        std::thread::spawn(move || {
            events.send(Event::Finished(ticket, perform(monitor.get()?, task, patience))).ok()
        });
    }
}

fn perform(monitor: &Monitor, task: Task, patience: Option<Duration>) -> Mode {
    let dialog = match task {
        Task::Holders { look, pid, garbage } => match holders::ask(&look, pid, garbage, patience) {
            Ok(report) => {
                return Mode::Holders(Box::new(Holders {
                    look,
                    pid,
                    report,
                    cursor: 0,
                    expanded: Default::default(),
                }));
            }
            Err(refusal) => Dialog::notice("Holders", Tone::Bad, vec![capitalised(refusal)]),
        },
        Task::Predict(look, pids) => offer_to_empty(&empty::predict(&look, &pids, patience), look),
        Task::Empty(look, pids) => {
            let outcomes = empty::empty(monitor, &look, &pids, patience);
            let tone =
                if outcomes.iter().all(|outcome| outcome.error.is_none()) { Tone::Good } else { Tone::Bad };
            Dialog::notice("Empty cache", tone, sentences(&outcomes))
        }
        Task::Environment(process) => match environment::lines(&process) {
            Ok(listing) => Dialog {
                listing,
                ..Dialog::notice(
                    "Environment",
                    Tone::Plain,
                    vec![format!("As {} had it at its start. Secrets are masked.", process.pid)],
                )
            },
            Err(refusal) => Dialog::notice("Environment", Tone::Bad, vec![capitalised(refusal)]),
        },
        Task::PlanKill(seen, pids, manner) => {
            offer_to_kill(&seen, monitor.look(Care::Thorough), &pids, manner)
        }
        Task::Kill(plan, Manner::Only(signal)) => {
            Dialog::notice("Signal", Tone::Plain, kill::send(monitor, &plan, signal))
        }
        Task::Kill(plan, Manner::End) => {
            let outcome = kill::execute(monitor, &plan, kill::GRACE);
            let tone = if outcome.failures.is_empty() { Tone::Good } else { Tone::Bad };
            Dialog::notice("Kill", tone, outcome.sentences())
        }
    };
    Mode::Dialog(Box::new(dialog))
}

fn sentences(outcomes: &[empty::Outcome]) -> Vec<String> {
    outcomes
        .iter()
        .flat_map(|outcome| outcome.sentence().into_iter().chain(outcome.refusal().map(capitalised)))
        .collect()
}

fn capitalised(message: String) -> String {
    let mut characters = message.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).chain(['.']).collect()
}

fn offer_to_empty(outcomes: &[empty::Outcome], look: Arc<Look>) -> Dialog {
    let willing: Vec<Pid> =
        outcomes.iter().filter(|outcome| outcome.error.is_none()).map(|outcome| outcome.pid).collect();
    let mut lines = sentences(outcomes);
    if willing.is_empty() {
        return Dialog::notice("Empty cache", Tone::Bad, lines);
    }
    lines.push(if outcomes.iter().all(|outcome| outcome.predicted.unwrap_or_default() == Bytes::ZERO) {
        "The rest is live, or stuck beside live blocks or in graph pools.".into()
    } else {
        "Live tensors are not touched. A job that needs the memory again will take it back.".into()
    });
    lines.push(String::new());
    lines.push(format!("Empty the {} of {}?", agree(willing.len(), "cache", "caches"), list(&willing)));
    Dialog { on_yes: Some(Task::Empty(look, willing)), ..Dialog::notice("Empty cache", Tone::Plain, lines) }
}

fn offer_to_kill(seen: &Look, now: Look, pids: &[Pid], manner: Manner) -> Dialog {
    let start = |look: &Look, pid: &Pid| look.model.sample.processes.get(pid).map(|process| process.start);
    let plan = match pids.iter().find(|pid| start(seen, pid) != start(&now, pid)) {
        Some(pid) => Err(format!("cannot end {pid}: it has exited already")),
        None => Plan::new(&now, pids),
    };
    match plan {
        Err(refusal) => Dialog::notice("Kill", Tone::Bad, vec![capitalised(refusal)]),
        Ok(plan) => {
            let question = match manner {
                Manner::End => plan.question(kill::GRACE),
                Manner::Only(signal) => {
                    format!("Send {} to {}?", signal.name, count(plan.victims.len(), "process"))
                }
            };
            let lines = [plan.warnings.clone(), vec![question]].concat();
            Dialog {
                listing: plan.victim_lines().collect(),
                on_launcher: plan
                    .launcher
                    .as_ref()
                    .map(|launcher| Task::PlanKill(Arc::new(now), vec![launcher.pid], manner)),
                on_yes: Some(Task::Kill(Box::new(plan), manner)),
                ..Dialog::notice("Kill", Tone::Bad, lines)
            }
        }
    }
}
