//! `clean` over several hosts: each lists its certain orphans, we ask once, and each ends its own.
//!
//! Both ends are here. We ask for samples while the orphans are watched, and the host follows those same
//! samples. A host decides for itself, with the code of its own `clean`, and decides again just
//! before it signals: it ends a victim only if that PID and start time is still a certain orphan.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::group::{Answers, Group, same_as};
use crate::monitor::action::kill::{self, Outcome};
use crate::monitor::action::plan::Plan;
use crate::monitor::cli::act::{CHANGED, confirm, grace, is_cleanable, survey, tell};
use crate::monitor::cli::args::{Clean, Options};
use crate::monitor::cli::failure::Done;
use crate::monitor::cli::output::{complain, conclude, print, print_json};
use crate::monitor::output::hosts::{aliases, on_host};
use crate::monitor::sample::Pid;
use crate::monitor::source::Scan;
use crate::monitor::source::monitor::Monitor;
use crate::monitor::source::remote::wire::{Request, Target};
use crate::monitor::text::{Text, count};
use crate::monitor::units::{Bytes, span};

/// Beyond the grace: a second look, the victims' teardown, and the wait for the driver's figure.
const ENDING: Duration = Duration::from_secs(15);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    Survey,
    End { victims: Vec<Target>, grace: Duration },
}

#[derive(Serialize, Deserialize)]
struct Survey {
    lines: Vec<Text>,
    victims: Vec<Target>,
    expected: Option<Bytes>,
}

/// The host's end.
pub fn serve(monitor: &Monitor, options: &Options, step: Value) -> Result<Value, String> {
    let step = serde_json::from_value(step).map_err(|_| "its vramscope is too old for this; upgrade it")?;
    let mut look = monitor.look(Scan::Thorough);
    if matches!(step, Step::Survey) && look.is_unsettled() {
        look = monitor.watched_look(is_cleanable, |_| {});
    }
    let (plan, lines) = survey(&look)?;
    let certain: Vec<Target> =
        plan.victims.iter().map(|victim| Target::of(&look.model.sample, victim.pid)).collect();
    match step {
        Step::Survey => {
            let lines = lines.iter().flat_map(|block| block.lines()).map(Into::into).collect();
            Ok(json!(Survey { lines, victims: certain, expected: plan.expected() }))
        }
        Step::End { victims, .. } if !victims.iter().all(|victim| certain.contains(victim)) => {
            Err(CHANGED.into())
        }
        Step::End { victims, grace } => {
            options.allow_actions().map_err(|refusal| refusal.to_string())?;
            let pids: Vec<Pid> = victims.iter().map(|victim| victim.pid).collect();
            Ok(json!(kill::execute(monitor, &Plan::new(&look, &pids)?, grace)))
        }
    }
}

pub fn clean(group: &Group, options: &Options, request: &Clean) -> Done {
    if !request.dry_run {
        options.allow_actions()?;
    }
    let (looks, idle_time) = (group.watch(is_cleanable), options.setup().idle_time);
    // A host watches for itself any orphan that has appeared meanwhile.
    let timeout = group.timeout + idle_time;
    let same_as = same_as(&looks);
    let mut surveys: Answers<Survey> = group.ask(idle_time, move |place, host| {
        let sees_descendants = looks[place].as_ref()?.model.sample.host.idle_time_ms > 0;
        let survey = host.remote.act(Request::Clean(json!(Step::Survey)), timeout, || true);
        let survey: Survey = survey.map_err(|failed| failed.why)?;
        if sees_descendants || survey.victims.is_empty() {
            Ok(survey)
        } else {
            Err("its vramscope is too old to tell whether its orphans are at work; upgrade it".into())
        }
    });
    leave_out_repeats(group, &mut surveys, &same_as);
    let doomed: Vec<&Survey> = surveys.iter().flatten().filter(|survey| !survey.victims.is_empty()).collect();
    let acts = !doomed.is_empty() && !request.dry_run;
    let listed = group
        .targets()
        .zip(&surveys)
        .filter_map(|(target, survey)| Some((target, &survey.as_ref().ok()?.lines)));
    let lines = listed.filter(|(_, lines)| !lines.is_empty()).flat_map(|(target, lines)| {
        std::iter::once(format!("── {target}")).chain(lines.iter().map(|line| on_host(target, line)))
    });
    tell(options, acts && !request.consent.yes, lines)?;
    let is_complete = group.report_missing(&surveys);
    let expected: Option<Bytes> = doomed.iter().map(|survey| survey.expected).sum();
    let promise = format!(
        "{} should come back.",
        expected.map_or("An unknown amount".into(), |bytes| bytes.to_string())
    );
    if !acts {
        let printed = match (options.json, doomed.is_empty()) {
            (true, _) if request.dry_run => print_json(&group.document(&surveys, |survey| {
                let pids: Vec<Pid> = survey.victims.iter().map(|victim| victim.pid).collect();
                json!({"would_end": pids, "expected": survey.expected})
            })),
            (true, _) => print_json(&group.document(&surveys, untouched)),
            (false, true)
                if is_complete && surveys.iter().flatten().all(|survey| survey.lines.is_empty()) =>
            {
                print("There are no certain orphans to end.\n")
            }
            (false, true) => print("Nothing was signalled.\n"),
            (false, false) => print(&format!("Nothing was signalled. {promise}\n")),
        };
        return conclude(printed, is_complete);
    }
    let who = count(doomed.iter().map(|survey| survey.victims.len()).sum(), "process");
    let (hosts, grace) = (count(doomed.len(), "host"), grace(&request.consent));
    let question =
        format!("End {who} on {hosts}? TERM first, KILL after {}. {promise}", span(grace.as_millis() as u64));
    confirm(&question, &request.consent)?;
    carry_out(group, options, Arc::new(surveys), grace)
}

/// Of two names for one machine, only one ends each victim. Two users may each have victims of their own there.
fn leave_out_repeats(group: &Group, surveys: &mut Answers<Survey>, same_as: &[Option<usize>]) {
    let machine = |place: usize| same_as[place].unwrap_or(place);
    // Root's list has everyone's, so the longest comes first.
    let mut places = Vec::from_iter(0..surveys.len());
    places.sort_by_key(|&place| Reverse(surveys[place].as_ref().map_or(0, |survey| survey.victims.len())));
    let mut kept: Vec<(usize, Vec<Target>)> = Vec::new();
    for place in places {
        let Ok(survey) = &mut surveys[place] else { continue };
        let repeats = |(other, victims): &&(usize, Vec<Target>)| {
            machine(*other) == machine(place)
                && (survey.victims.is_empty() || survey.victims.iter().any(|victim| victims.contains(victim)))
        };
        match kept.iter().find(repeats) {
            Some(&(other, _)) => {
                let line = aliases::sentence(&group.hosts[other].remote.target);
                let lines = Vec::from_iter((!survey.lines.is_empty()).then(|| line.into()));
                *survey = Survey { lines, victims: Vec::new(), expected: Some(Bytes::ZERO) };
            }
            None => kept.push((place, survey.victims.clone())),
        }
    }
}

fn untouched(survey: &Survey) -> Outcome {
    Outcome { returned: survey.expected, ..Outcome::default() }
}

fn carry_out(group: &Group, options: &Options, surveys: Arc<Answers<Survey>>, grace: Duration) -> Done {
    let (timeout, asked) = (group.timeout + grace + ENDING, Arc::clone(&surveys));
    // The request's own timeout comes first, as its message says that the outcome is unknown.
    let outcomes = group.ask(timeout, move |place, host| match asked[place].as_ref()? {
        survey if survey.victims.is_empty() => Ok(untouched(survey)),
        Survey { victims, .. } => {
            let step = Request::Clean(json!(Step::End { victims: victims.clone(), grace }));
            let mut outcome: Outcome =
                host.remote.act(step, timeout, || true).map_err(|failed| failed.outcome())?;
            outcome.failures.iter_mut().for_each(|failure| *failure = Text::from(&**failure).to_string());
            Ok(outcome)
        }
    });
    let mut text = String::new();
    for ((target, survey), outcome) in group.targets().zip(&*surveys).zip(&outcomes) {
        match outcome {
            _ if survey.as_ref().ok().is_none_or(|survey| survey.victims.is_empty()) => {}
            Err(why) => complain(&format!("{target}: {why}")),
            Ok(outcome) => {
                outcome.failures.iter().for_each(|failure| complain(&format!("{target}: {failure}")));
                text += &format!("{target}: {}\n", outcome.sentence());
            }
        }
    }
    let printed =
        if options.json { print_json(&group.document(&outcomes, |outcome| outcome)) } else { print(&text) };
    conclude(
        printed,
        outcomes.iter().all(|outcome| outcome.as_ref().is_ok_and(|outcome| outcome.failures.is_empty())),
    )
}
