//! `clean` over several hosts: each makes its own proposal, one question covers them all, and each commits its own.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::group::{self, Answers, Group, same_as};
use crate::monitor::action::clean::{Survey, is_cleanable};
use crate::monitor::action::jobs::Seen;
use crate::monitor::action::kill::Manner;
use crate::monitor::action::pipeline::{Host, Pipeline};
use crate::monitor::action::victims::Victims;
use crate::monitor::action::{Action, Call, Proposal, Request, Step};
use crate::monitor::cli::act::{confirm, tell};
use crate::monitor::cli::args::Options;
use crate::monitor::cli::failure::Done;
use crate::monitor::cli::output::{complain, conclude, print, print_json};
use crate::monitor::output::actions::{self, Line, Words, Writer};
use crate::monitor::output::hosts::aliases;
use crate::monitor::text::count;
use crate::monitor::units::Bytes;

/// Beyond the grace: a second look, the victims' teardown, and the wait for the driver's figure.
const ENDING: Duration = Duration::from_secs(15);

pub fn clean(group: &Group, options: &Options, request: Request) -> Done {
    let Request { action, consent, .. } = request;
    let Action::Clean(grace) = action else { unreachable!("only clean takes --hosts") };
    let (policy, idle_time, timeout) = (options.policy(), options.setup().idle_time, group.timeout);
    let call = move |host: &group::Host, call, extra| {
        let reply = Pipeline::new(Host::Remote(Arc::clone(&host.remote), timeout + extra), policy)
            .call(call, &|| true);
        reply.map_err(|refused| Writer { action, host: Some(&host.remote.target) }.refused(&refused))
    };
    let looks = group.watch(is_cleanable);
    let same_as = same_as(&looks);
    // A host watches for itself any orphan that has appeared meanwhile.
    let mut steps = group.ask(idle_time, move |place, host| {
        looks[place].as_ref()?;
        call(host, Call::Plan(request.clone()), idle_time)
    });
    let mut words = listing(group, action, &mut steps, &same_as);
    let is_complete = group.report_missing(&steps);
    let doomed =
        steps.iter().filter_map(survey).map(|survey| &survey.victims).filter(|each| !each.listed.is_empty());
    let all = Victims {
        listed: doomed.clone().flat_map(|each| each.listed.clone()).collect(),
        expected: doomed.clone().map(|each| each.expected).sum(),
        ..Victims::default()
    };
    let print_result = |steps: &Answers<Step>, text: String| match options.json {
        true => print_json(&group.document(steps, |step| actions::json(step, consent))),
        false => print(&text),
    };
    let is_open = |step: &Result<Step, String>| matches!(step, Ok(Step::Proposed(_, Some(_))));
    if !steps.iter().any(is_open) {
        let last = actions::nothing_signalled(&all, is_complete && words.lines.is_empty()) + "\n";
        return conclude(
            tell(options, false, &words.text()).and_then(|()| print_result(&steps, last)),
            is_complete,
        );
    }
    words.question =
        actions::kill_question(&all, Manner::End(grace), &format!(" on {}", count(doomed.count(), "host")));
    confirm(options, action, consent, &words)?;

    let proposed = steps.clone();
    // The call's own timeout comes first, as its message says that the outcome is unknown.
    let outcomes = group.ask(timeout + grace + ENDING, move |place, host| match proposed[place].clone()? {
        Step::Proposed(_, Some(token)) => call(host, Call::Commit(token), grace + ENDING),
        untouched => Ok(untouched),
    });
    let (mut text, mut has_failed) = (String::new(), !is_complete);
    for ((target, outcome), _) in group.targets().zip(&outcomes).zip(&steps).filter(|(_, step)| is_open(step))
    {
        let words = outcome.as_ref().map(|step| Writer { action, host: Some(target) }.words(step));
        text.extend(words.as_ref().map(|words| format!("{target}: {}", words.text())));
        for failure in words.map_or_else(|why| vec![why.clone()], |words| words.failures) {
            complain(&format!("{target}: {failure}"));
            has_failed = true;
        }
    }
    conclude(print_result(&outcomes, text), !has_failed)
}

fn survey(step: &Result<Step, String>) -> Option<&Survey> {
    if let Ok(Step::Proposed(Proposal::Clean(survey), _)) = step { Some(survey) } else { None }
}

/// Lists each host's proposal. Of two names for one machine, only one keeps a proposal to end a victim, although two
/// users may each have victims of their own there.
fn listing(group: &Group, action: Action, steps: &mut Answers<Step>, same_as: &[Option<usize>]) -> Words {
    let (targets, machine) =
        (Vec::from_iter(group.targets()), |place: usize| same_as[place].unwrap_or(place));
    let mut surveys: Vec<_> = steps
        .iter()
        .map(survey)
        .enumerate()
        .filter_map(|(place, survey)| Some((place, survey?.clone())))
        .collect();
    // Root's list has everyone's, so the longest comes first.
    surveys.sort_by_key(|(_, survey)| Reverse(survey.victims.listed.len()));
    let (mut kept, mut sections) = (Vec::new(), BTreeMap::new());
    for (place, survey) in surveys {
        let mut lines = Writer { action, host: Some(targets[place]) }.survey(&survey).lines;
        let victims = Vec::from_iter(survey.victims.listed.iter().map(|victim| victim.process));
        let repeats = |(other, theirs): &&(usize, Vec<Seen>)| {
            machine(*other) == machine(place)
                && (victims.is_empty() || victims.iter().any(|victim| theirs.contains(victim)))
        };
        if let Some(&(other, _)) = kept.iter().find(repeats) {
            let victims = Victims { expected: Some(Bytes::ZERO), ..Victims::default() };
            steps[place] = Ok(Step::Proposed(Proposal::Clean(Survey { victims, ..survey }), None));
            lines = Vec::from_iter(lines.first().map(|_| Line::Prose(aliases::sentence(targets[other]))));
        } else {
            kept.push((place, victims));
        }
        sections.extend((!lines.is_empty()).then_some((place, lines)));
    }
    let headed = |(place, lines): (usize, Vec<Line>)| {
        [Line::Prose(format!("── {}", targets[place]))].into_iter().chain(lines)
    };
    Words { lines: sections.into_iter().flat_map(headed).collect(), ..Words::default() }
}
