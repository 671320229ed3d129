//! The screen's part in an action: whom a key is for, and what the reply looks like. No I/O.

use std::collections::BTreeSet;

use super::line::Line as TableLine;
use super::state::{Dialog, Holders, Mode, Page, State, Tone};
use crate::monitor::action::jobs::{Seen, Targets};
use crate::monitor::action::kill::Manner;
use crate::monitor::action::refusal::{Refusal, Refused};
use crate::monitor::action::{Action, Outcome, Proposal, Reply, Step};
use crate::monitor::advice::Ssh;
use crate::monitor::model::{Kind, Look};
use crate::monitor::output::actions::{Line, Words, names};
use crate::monitor::output::holders;
use crate::monitor::sample::Pid;
use crate::monitor::text::clip;

/// A dialog is laid out for every frame, so another host must not be able to make it huge.
const MOST_ROWS: usize = 4_096;
const MOST_SENTENCES: usize = 256;

/// Whom an action is for. `None`, perhaps with a notice, if nobody.
pub fn targets(state: &mut State, action: Action) -> Option<Targets> {
    if !state.can_answer(action) {
        state.notify(
            "No actions",
            "This is a recording, so it has no actions. Its processes are not on this machine.".into(),
        );
        return None;
    }
    if std::mem::take(&mut state.table.has_lost_tags) {
        state.notify(
            "No actions",
            "The tagged processes have gone from the table, so nothing was done.".into(),
        );
        return None;
    }
    // The page of GPUs shows no selection to act on.
    let line = state.table.selected().filter(|_| !matches!(state.page, Page::Gpus { .. }))?;
    let look = state.look.as_ref()?;
    let lines = if state.page == Page::Details { vec![line] } else { state.table.targets(look) };
    let pids: BTreeSet<Pid> = match action {
        Action::Kill(_) => lines.iter().flat_map(|line| victims(look, line)).collect(),
        Action::EmptyCache => lines.iter().map(|line| line.pid).collect(),
        Action::Environment => [line.subject(look).process?.pid].into(),
        _ => [line.pid].into(),
    };
    Some(Targets::Seen(pids.into_iter().map(|pid| Seen::in_look(look, pid)).collect()))
}

/// For an orphan its whole family, since ending part of one may return nothing.
fn victims(look: &Look, line: &TableLine) -> Vec<Pid> {
    let mut findings = line.subject(look).row.into_iter().flat_map(|row| look.findings_on(row));
    let family = findings.find(|finding| finding.kind == Kind::Orphan && !finding.pids.is_empty());
    family.map_or(vec![line.pid], |finding| finding.pids.clone())
}

/// What the screen shows for a reply to the latest request.
pub fn shown(state: &State, action: Action, reply: Reply) -> Mode {
    let host = state.connection.as_ref().map(|connection| &connection.target);
    let program = state.look.as_ref().and_then(|look| look.model.sample.host.program.clone());
    let words = Words::of(action, host.map(|target| Ssh { target: target.clone(), program }), &reply);
    let (mut listing, mut lines) = (Vec::new(), Vec::new());
    for line in words.lines {
        match line {
            Line::Row(row) => listing.extend((listing.len() < MOST_ROWS).then(|| clip(&row, 16 << 10))),
            Line::Prose(sentence) => lines.push(sentence),
        }
    }
    let is_neutral = matches!(action, Action::Environment | Action::Kill(Manner::Only(_)));
    let tone = if !words.failures.is_empty() {
        Tone::Bad
    } else if is_neutral {
        Tone::Plain
    } else {
        Tone::Good
    };
    lines.extend(words.failures.into_iter().map(as_sentence));
    lines = lines.iter().take(MOST_SENTENCES).map(|line| clip(line, 2_000)).collect();
    let mut dialog = Dialog { listing, ..Dialog::notice(names(action).title, tone, lines) };
    match reply {
        Ok(Step::Done(Outcome::Holders(answers)))
            if answers.each.iter().any(|answer| answer.value.is_some()) =>
        {
            let mut groups = holders::grouped(&answers, true);
            for (_, holdings) in &mut groups {
                holdings.live.iter_mut().for_each(|report| report.holders.truncate(MOST_ROWS));
                holdings.other.iter_mut().flatten().for_each(|parts| parts.truncate(MOST_SENTENCES));
            }
            return Mode::Holders(Box::new(Holders { groups, refusals: dialog.lines, ..Holders::default() }));
        }
        Ok(Step::Proposed(proposal, Some(token))) => {
            let action = if matches!(proposal, Proposal::Attach(..)) { Action::Attach(None) } else { action };
            (dialog.title, dialog.tone, dialog.on_yes) =
                (names(action).title.into(), Tone::Plain, Some((action, token)));
            if let Proposal::Kill(victims, _) = proposal {
                (dialog.tone, dialog.launcher) = (Tone::Bad, victims.launcher);
            }
            dialog.lines.extend(words.caveat.map(String::from));
            dialog.lines.extend((!dialog.lines.is_empty()).then(String::new));
            dialog.lines.push(words.question);
        }
        Err(Refused { why: Refusal::ReadOnly, .. }) => dialog.title = "No actions".into(),
        _ => {}
    }
    dialog.title.extend(host.map(|host| format!(" on {host}")));
    Mode::Dialog(Box::new(dialog))
}

fn as_sentence(message: String) -> String {
    let mut characters = message.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).chain(['.']).collect()
}
