//! The work that the screen hands to another thread, and the question or result that comes back.
//!
//! A task that changes something is only ever started as the answer to a question. The work itself is in
//! `action`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::state::{Dialog, Holders, Mode, Task, Tone};
use crate::monitor::action::kill::{self, Manner};
use crate::monitor::action::plan::Plan;
use crate::monitor::action::{attach, empty, environment, holders, tidy};
use crate::monitor::model::Look;
use crate::monitor::sample::{Pid, Process};
use crate::monitor::source::Scan;
use crate::monitor::source::monitor::Monitor;
use crate::monitor::text::{agree, count, list};
use crate::monitor::units::Bytes;

impl Task {
    /// Blocks, and returns what the screen shows next.
    pub fn perform(self, monitor: &Monitor, timeout: Option<Duration>, is_wanted: impl Fn() -> bool) -> Mode {
        let dialog = match self {
            Self::OfferAttach(look, pids, then) => {
                let plan = attach::Plan::for_request(&with_new_channels(monitor, look, &pids), &pids);
                if plan.targets.is_empty() && plan.settled.len() < pids.len() {
                    return then.perform(monitor, timeout, is_wanted);
                }
                offer_to_attach(plan, then)
            }
            Self::Attach(plan, then) => match attach_refusals(&plan.execute(monitor, timeout)) {
                refusals if refusals.is_empty() => return then.perform(monitor, timeout, is_wanted),
                refusals => Dialog::notice("Attach", Tone::Bad, refusals),
            },
            Self::Holders { look, pid, question } => {
                let look = with_new_channels(monitor, look, &[pid]);
                match holders::ask(&look, pid, question, timeout, is_wanted) {
                    Ok(report) => {
                        let page = Holders { look, pid, report, cursor: 0, expanded: BTreeSet::new() };
                        return Mode::Holders(Box::new(page));
                    }
                    Err(refusal) => refused("Holders", refusal),
                }
            }
            Self::PlanTidy(look, pid) => {
                let look = with_new_channels(monitor, look, &[pid]);
                let plan = tidy::plan(&look, pid, timeout, is_wanted);
                let mut dialog = tidied(&plan, Tone::Plain);
                if plan.error.is_none() {
                    dialog.lines.extend([String::new(), format!("No variable is touched. Tidy {pid}?")]);
                    dialog.on_yes = Some(Task::Tidy(look, pid, plan.plan));
                }
                dialog
            }
            Self::Tidy(look, pid, plan) => tidied(&tidy::carry_out(&look, pid, plan, timeout), Tone::Good),
            Self::Predict(look, pids) => {
                let look = with_new_channels(monitor, look, &pids);
                offer_to_empty(&empty::predict(&look, &pids, timeout), look)
            }
            Self::Empty(look, pids) => {
                let outcomes = empty::empty(monitor, &look, &pids, timeout);
                let succeeded = outcomes.iter().all(|outcome| outcome.error.is_none());
                result("Empty cache", succeeded, sentences(&outcomes))
            }
            Self::Offered { .. } => refused("No actions", "that was another host's question".into()),
            Self::Environment(process) => match environment::lines(&process) {
                Ok(listing) => {
                    let caption = format!("As {} had it at its start. Secrets are masked.", process.pid);
                    Dialog { listing, ..Dialog::notice("Environment", Tone::Plain, vec![caption]) }
                }
                Err(refusal) => refused("Environment", refusal),
            },
            Self::PlanKill(seen, pids, manner) => {
                offer_to_kill(&seen, monitor.look(Scan::Thorough), &pids, manner)
            }
            Self::Kill(plan, Manner::Only(signal)) => {
                Dialog::notice("Signal", Tone::Plain, kill::send(monitor, &plan, signal))
            }
            Self::Kill(plan, Manner::End) => {
                let outcome = kill::execute(monitor, &plan, kill::GRACE);
                result("Kill", outcome.failures.is_empty(), outcome.sentences())
            }
        };
        Mode::Dialog(Box::new(dialog))
    }
}

/// A job may have attached since it was seen. A fresh look serves only if each PID is still the same process.
fn with_new_channels(monitor: &Monitor, seen: Arc<Look>, pids: &[Pid]) -> Arc<Look> {
    let was_attached = |pid| seen.model.sample.processes.get(pid).is_some_and(|job| !job.channels.is_empty());
    if pids.iter().all(was_attached) {
        return seen;
    }
    let now = monitor.look(Scan::Thorough);
    if first_changed(&seen, &now, pids).is_none() { Arc::new(now) } else { seen }
}

/// The first of these PIDs that no longer means what it did in `seen`.
fn first_changed(seen: &Look, now: &Look, pids: &[Pid]) -> Option<Pid> {
    let identity = |look: &Look, pid: &Pid| look.model.sample.processes.get(pid).map(Process::identity);
    pids.iter().copied().find(|pid| identity(seen, pid) != identity(now, pid))
}

fn result(title: &'static str, succeeded: bool, lines: Vec<String>) -> Dialog {
    Dialog::notice(title, if succeeded { Tone::Good } else { Tone::Bad }, lines)
}

fn refused(title: &'static str, refusal: String) -> Dialog {
    Dialog::notice(title, Tone::Bad, vec![as_sentence(refusal)])
}

fn tidied(outcome: &tidy::Outcome, tone: Tone) -> Dialog {
    let dialog = match outcome.refusal() {
        Some(refusal) => refused("Tidy", refusal),
        None => Dialog::notice("Tidy", tone, Vec::from_iter(outcome.sentence())),
    };
    Dialog { listing: outcome.listing().collect(), ..dialog }
}

fn sentences(outcomes: &[empty::Outcome]) -> Vec<String> {
    outcomes
        .iter()
        .flat_map(|outcome| outcome.sentence().into_iter().chain(outcome.refusal().map(as_sentence)))
        .collect()
}

fn as_sentence(message: String) -> String {
    let mut characters = message.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).chain(['.']).collect()
}

fn attach_refusals(outcomes: &[attach::Outcome]) -> Vec<String> {
    outcomes.iter().filter_map(attach::Outcome::refusal).map(as_sentence).collect()
}

fn offer_to_attach(plan: attach::Plan, then: Box<Task>) -> Dialog {
    let mut lines = attach_refusals(&plan.settled);
    if plan.targets.is_empty() {
        return Dialog::notice("Attach", Tone::Bad, lines);
    }
    lines.extend([attach::WHAT_IT_DOES.into(), String::new(), plan.question()]);
    let listing = plan.target_lines().collect();
    Dialog {
        listing,
        on_yes: Some(Task::Attach(Box::new(plan), then)),
        ..Dialog::notice("Attach", Tone::Plain, lines)
    }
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
    let plan = match first_changed(seen, &now, pids) {
        Some(pid) => Err(format!("cannot end {pid}: it has exited already")),
        None => Plan::new(&now, pids),
    };
    match plan {
        Err(refusal) => refused("Kill", refusal),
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
