//! Carries the screen's tasks to the host that owns the process, and their dialogs back.
//!
//! Both ends are here. The host runs the very task that its own screen would, so the questions and the
//! measurements are the same. What a yes would start stays on the host, under a token that is good for one
//! answer on one connection. A task that `Order` does not name is refused, and never runs locally.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::state::{Dialog, Holders, Mode, Task, Tone};
use crate::monitor::action::holders::Question;
use crate::monitor::action::kill::{Manner, SIGNALS};
use crate::monitor::channel::replies::Report;
use crate::monitor::model::Look;
use crate::monitor::output::hosts::on_host;
use crate::monitor::sample::Pid;
use crate::monitor::source::Scan;
use crate::monitor::source::monitor::Monitor;
use crate::monitor::source::remote::Remote;
use crate::monitor::source::remote::wire::{Request, Target};
use crate::monitor::text::{Text, clip};

/// Longer than any task takes with the usual timeouts. A dead connection is noticed much sooner.
const TIMEOUT: Duration = Duration::from_secs(120);
/// A dialog is laid out for every frame, so a host must not be able to make it huge.
const MOST_LINES: usize = 4_096;
const MOST_SENTENCES: usize = 256;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Predict(Vec<Target>),
    /// With no signal's name, TERM and then KILL.
    PlanKill(Vec<Target>, Option<String>),
    Environment(Target),
    Holders {
        target: Target,
        question: Question,
    },
    PlanTidy(Target),
    OfferAttach(Vec<Target>, Box<Order>),
    Accept(u64),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Shown {
    Holders(Pid, Report),
    Dialog {
        title: Text,
        tone: Tone,
        listing: Vec<Text>,
        lines: Vec<Text>,
        on_yes: Option<u64>,
        on_launcher: Option<u64>,
    },
}

/// The monitor's end. Blocks, and returns what the screen shows next.
pub fn send(remote: &Remote, task: Task, timeout: Option<Duration>, is_wanted: impl Fn() -> bool) -> Mode {
    let host = &remote.target;
    let timeout = TIMEOUT + timeout.unwrap_or_default();
    let shown = order(remote, &task).and_then(|order| {
        let shown = remote.act(Request::Task(json!(order)), timeout, is_wanted);
        shown.map_err(|failed| {
            if matches!(task, Task::Offered { acts: true, .. }) { failed.outcome() } else { failed.why }
        })
    });
    let dialog = match (shown, seen(&task)) {
        (Ok(Shown::Holders(pid, mut report)), Some(look)) => {
            report.holders.truncate(MOST_LINES);
            return Mode::Holders(Box::new(Holders {
                look,
                pid,
                report,
                cursor: 0,
                expanded: BTreeSet::new(),
            }));
        }
        (Ok(Shown::Dialog { title, tone, listing, lines, on_yes, on_launcher }), look) => {
            let lines = lines.iter().take(MOST_SENTENCES).map(|line| on_host(host, &clip(line, 2_000)));
            Dialog {
                listing: listing.iter().take(MOST_LINES).map(|line| clip(line, 16 << 10)).collect(),
                on_yes: on_yes.map(|token| Task::Offered { token, acts: true, look: look.clone() }),
                on_launcher: on_launcher.map(|token| Task::Offered { token, acts: false, look }),
                ..Dialog::notice(&format!("{} on {host}", clip(&title, 20)), tone, lines.collect())
            }
        }
        (failed, _) => {
            let why = failed.err().unwrap_or("its reply makes no sense".into());
            Dialog::notice(host, Tone::Bad, vec![on_host(host, &format!("{host}: {why}."))])
        }
    };
    Mode::Dialog(Box::new(dialog))
}

/// The look that the user chose from, by which a later step knows its process.
fn seen(task: &Task) -> Option<Arc<Look>> {
    match task {
        Task::Holders { look, .. } | Task::OfferAttach(look, ..) => Some(Arc::clone(look)),
        Task::Offered { look, .. } => look.clone(),
        _ => None,
    }
}

fn order(remote: &Remote, task: &Task) -> Result<Order, String> {
    let target = |look: &Look, pid: Pid| Target::of(&look.model.sample, pid);
    let targets = |look: &Look, pids: &[Pid]| pids.iter().map(|&pid| target(look, pid)).collect();
    let is_its = |look: &Look| look.model.sample.host.id == remote.id;
    Ok(match task {
        Task::Predict(look, pids) if is_its(look) => Order::Predict(targets(look, pids)),
        Task::PlanKill(look, pids, Manner::End) if is_its(look) => Order::PlanKill(targets(look, pids), None),
        Task::PlanKill(look, pids, Manner::Only(signal)) if is_its(look) => {
            Order::PlanKill(targets(look, pids), Some(signal.name.into()))
        }
        Task::Environment(process) if process.host == remote.id => {
            Order::Environment(Target { pid: process.pid, start: Some(process.start) })
        }
        Task::Holders { look, pid, question } if is_its(look) => {
            Order::Holders { target: target(look, *pid), question: *question }
        }
        Task::PlanTidy(look, pid) if is_its(look) => Order::PlanTidy(target(look, *pid)),
        Task::OfferAttach(look, pids, then) if is_its(look) => {
            Order::OfferAttach(targets(look, pids), Box::new(order(remote, then)?))
        }
        Task::Offered { token, .. } => Order::Accept(*token),
        _ => return Err("this cannot be done from another host; run vramscope there".into()),
    })
}

/// The host's end.
pub struct Relay {
    is_readonly: bool,
    timeout: Option<Duration>,
    /// What the answers to the latest question would start, by token.
    offers: Mutex<Vec<(u64, Task)>>,
}

impl Relay {
    pub fn new(is_readonly: bool, timeout: Option<Duration>) -> Self {
        Self { is_readonly, timeout, offers: Mutex::default() }
    }

    pub fn serve(
        &self,
        monitor: &Monitor,
        order: Value,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Value, String> {
        let order =
            serde_json::from_value(order).map_err(|_| "its vramscope is too old for this; upgrade it")?;
        if self.is_readonly && !matches!(order, Order::Environment(_) | Order::Holders { .. }) {
            return Err("--readonly allows no actions".into());
        }
        let shown = match self.task(monitor, order)?.perform(monitor, self.timeout, &is_wanted) {
            Mode::Holders(page) => Shown::Holders(page.pid, page.report),
            Mode::Dialog(dialog) if is_wanted() => {
                let Dialog { title, tone, listing, lines, on_yes, on_launcher, .. } = *dialog;
                let [on_yes, on_launcher] =
                    [on_yes, on_launcher].map(|task| task.map(|task| self.offer(task)));
                let [listing, lines] =
                    [listing, lines].map(|lines| lines.into_iter().map(Into::into).collect());
                Shown::Dialog { title: title.into(), tone, listing, lines, on_yes, on_launcher }
            }
            _ => return Err("the request was withdrawn".into()),
        };
        Ok(json!(shown))
    }

    fn offer(&self, task: Task) -> u64 {
        let token = RandomState::new().hash_one(());
        self.offers.lock().unwrap_or_else(PoisonError::into_inner).push((token, task));
        token
    }

    fn task(&self, monitor: &Monitor, order: Order) -> Result<Task, String> {
        let offers = std::mem::take(&mut *self.offers.lock().unwrap_or_else(PoisonError::into_inner));
        let find = |targets: &[Target]| {
            let look = monitor.look(Scan::Thorough);
            match targets.iter().find(|&&target| target != Target::of(&look.model.sample, target.pid)) {
                Some(target) => Err(format!("{} has exited already, so nothing was done", target.pid)),
                None => Ok((Arc::new(look), targets.iter().map(|target| target.pid).collect::<Vec<_>>())),
            }
        };
        match order {
            Order::Predict(targets) => find(&targets).map(|(look, pids)| Task::Predict(look, pids)),
            Order::PlanKill(targets, name) => {
                let named = |name| SIGNALS.iter().find(|signal| signal.name == name).map(Manner::Only);
                let manner =
                    name.as_deref().map_or(Some(Manner::End), named).ok_or("it knows no such signal")?;
                find(&targets).map(|(look, pids)| Task::PlanKill(look, pids, manner))
            }
            Order::Environment(target) => {
                let process = find(&[target])?.0.model.sample.process(target.pid).cloned();
                Ok(Task::Environment(Box::new(process.ok_or("there is no such process")?)))
            }
            Order::Holders { target, question } => {
                Ok(Task::Holders { look: find(&[target])?.0, pid: target.pid, question })
            }
            Order::PlanTidy(target) => Ok(Task::PlanTidy(find(&[target])?.0, target.pid)),
            Order::OfferAttach(targets, then) => {
                let (look, pids) = find(&targets)?;
                Ok(Task::OfferAttach(look, pids, Box::new(self.task(monitor, *then)?)))
            }
            Order::Accept(token) => {
                let offered = offers.into_iter().find(|(each, _)| *each == token).map(|(_, task)| task);
                offered.ok_or("the connection was made again after the question, so nothing was done".into())
            }
        }
    }
}
