//! `oom`: a job has run out of memory lately, or vanished from a nearly full GPU.
//!
//! A report gives the cause. A job that leaves none may still have a count, and otherwise nothing is claimed.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::monitor::advice::{Advice, Program::*};
use crate::monitor::model::oom::{Vanished, because};
use crate::monitor::model::{Departed, Finding, Kind, Model, Row, Severity, Split};
use crate::monitor::sample::oom::Oom;
use crate::monitor::sample::{Pid, Sample};
use crate::monitor::text::{self, clip, list};
use crate::monitor::units::{Bytes, span};

const COMMAND_WIDTH: usize = 40;
/// From this many, one user's ended jobs share a finding.
const SEVERAL: usize = 3;
/// A job that has had no error for this long has recovered.
const RECOVERED_MS: u64 = 60_000;
/// What a failed step allocated and freed may be noticed this long after its error.
const NOTICED_MS: u64 = 1_000;

pub fn find(model: &Model) -> Vec<Finding> {
    let (living, ended): (Vec<&Oom>, Vec<&Oom>) =
        model.sample.ooms.iter().partition(|oom| !oom.fatal && is_alive(model, oom));
    let mut findings: Vec<Finding> = living.into_iter().filter_map(|oom| reported(model, oom)).collect();
    for ooms in BTreeMap::from_iter(ended.into_iter().into_group_map_by(|oom| &oom.user)).into_values() {
        if ooms.len() < SEVERAL {
            findings.extend(ooms.into_iter().filter_map(|oom| reported(model, oom)));
        } else {
            findings.extend(several_reported(model, &ooms));
        }
    }
    let has_report = |pid| model.sample.ooms.iter().any(|oom| oom.pid == pid);
    findings.extend(
        model.jobs().filter(|(row, _)| !has_report(row.pid)).filter_map(|(row, _)| counted(model, row)),
    );
    let unexplained = model.errors.vanished.iter().rev().filter(|last| !has_report(last.pid));
    for gone in BTreeMap::from_iter(unexplained.into_group_map_by(|last| &last.user)).into_values() {
        let pids = gone.iter().map(|last| last.pid).unique().collect_vec();
        if pids.len() < SEVERAL {
            findings.extend(gone.into_iter().map(|last| vanished(model, last)));
        } else {
            let latest = vanished(model, gone[0]);
            let evidence = format!("{} So did {} before it.", latest.evidence, list(&pids[1..]));
            findings.push(for_all(Finding { evidence, ..latest }, pids, gone.iter().map(|last| last.gpu)));
        }
    }
    findings
}

/// Makes the finding about the latest of these processes stand for them all.
fn for_all(latest: Finding, all: Vec<Pid>, gpus: impl Iterator<Item = u32>) -> Finding {
    let departed = latest.departed.clone().map(|departed| Departed { all, ..departed });
    Finding { gpus: gpus.sorted().dedup().collect(), departed, ..latest }
}

fn is_alive(model: &Model, oom: &Oom) -> bool {
    model.sample.process(oom.pid).is_some_and(|process| process.start == oom.start && !process.is_leaving())
}

/// Its last error is old, it has allocated since, or the request that failed would now fit.
fn has_recovered(model: &Model, row: &Row, ago_ms: u64, requested: Option<Bytes>) -> bool {
    let room = model.memory_for(row).map(|memory| memory.free + row.releasable().unwrap_or_default());
    ago_ms >= RECOVERED_MS
        || row
            .split()
            .and_then(Split::idle_ms)
            .is_some_and(|idle_ms| idle_ms.saturating_add(NOTICED_MS) < ago_ms)
        || requested.zip(room).is_some_and(|(requested, room)| requested <= room)
}

/// `ooms` has the latest first.
fn several_reported(model: &Model, ooms: &[&Oom]) -> Option<Finding> {
    let gpus = ooms.iter().filter_map(|oom| Some(model.sample.gpu_with(&oom.gpu_uuid)?.index));
    let (latest, pids) = (ooms[0], ooms.iter().map(|oom| oom.pid).collect());
    let finding = for_all(reported(model, latest)?, pids, gpus);
    let at_least = if model.sample.ooms.len() >= Sample::MOST_OOMS { "At least " } else { "" };
    let fate =
        if ooms.iter().all(|oom| oom.fatal) { "died out of memory" } else { "ran out of memory and ended" };
    let evidence = format!(
        "{at_least}{} jobs {fate} on {}. The latest was {} ({}), {} ago: {}.",
        ooms.len(),
        text::gpus(&finding.gpus),
        latest.pid,
        clip(&latest.command, COMMAND_WIDTH),
        span(model.sample.time_ms.saturating_sub(latest.time_ms)),
        because(latest)
    );
    let [report, all] = [&[latest.pid][..], &[]].map(|pids| Vramscope.run("oom", pids));
    let advice = advice![report, " has its report, and ", all, " lists them all."];
    Some(Finding { evidence, advice, ..finding })
}

fn times(count: u64) -> String {
    if count == 1 { "once".into() } else { format!("{count} times") }
}

fn reported(model: &Model, oom: &Oom) -> Option<Finding> {
    let gpu = model.sample.gpu_with(&oom.gpu_uuid)?.index;
    let is_alive = is_alive(model, oom);
    let rows: Vec<&Row> =
        model.rows_of(oom.pid).filter(|row| is_alive && !oom.fatal && row.gpu == gpu).collect();
    let (pid, title, because) = (oom.pid, clip(&oom.command, COMMAND_WIDTH), because(oom));
    let ago_ms = model.sample.time_ms.saturating_sub(oom.time_ms);
    let (ago, times) = (span(ago_ms), times(oom.errors));
    let evidence = match (oom.fatal, is_alive) {
        (true, _) => format!("{pid} ({title}) died out of memory on GPU {gpu} {ago} ago: {because}."),
        (false, true) => {
            format!("{pid} has run out of memory {times}, last on GPU {gpu} {ago} ago: {because}.")
        }
        (false, false) => format!(
            "{pid} ({title}) ran out of memory {times}, last on GPU {gpu} {ago} ago, and has since ended: {because}."
        ),
    };
    let is_stuck = rows.iter().any(|row| !has_recovered(model, row, ago_ms, oom.requested));
    let severity = if is_stuck && oom.errors > 1 { Severity::Problem } else { Severity::Note };
    Some(Finding {
        gpus: vec![gpu],
        bytes: oom.requested,
        evidence,
        advice: advice![oom.advice.clone(), " ", Vramscope.run("oom", &[pid]), " has the report."],
        departed: rows.is_empty().then(|| Departed { pid, all: Vec::new(), user: oom.user.clone() }),
        ..Finding::about(Kind::Oom, severity, model, &rows)
    })
}

/// For a job that counts its errors and leaves no report, as one that is only peeked at.
fn counted(model: &Model, row: &Row) -> Option<Finding> {
    let split = row.split()?;
    let (_, errors) = split.failures().filter(|&(_, errors)| errors > 0)?;
    let ago_ms =
        model.errors.recent.get(&(row.pid, row.gpu)).map(|&ms| model.sample.uptime_ms.saturating_sub(ms));
    let is_recent = ago_ms.is_some();
    // Had an attached job's errors been recent, its report would be in the sample.
    if !is_recent && (errors == 1 || !model.process(row)?.channels.is_empty()) {
        return None;
    }
    let when = if is_recent { "lately" } else { "at times unknown" };
    let is_stuck = ago_ms.is_some_and(|ago_ms| !has_recovered(model, row, ago_ms, None));
    let severity = if is_stuck && errors > 1 { Severity::Problem } else { Severity::Note };
    Some(Finding {
        bytes: None,
        evidence: format!(
            "{} has run out of memory on GPU {} {}, {when}, and gone on. Its peak was {}.",
            row.pid,
            row.gpu,
            times(errors),
            split.peak_live
        ),
        advice: "It leaves no reports, so the cause is not known. Under `vramscope run` it would.".into(),
        ..Finding::about(Kind::Oom, severity, model, &[row])
    })
}

fn vanished(model: &Model, last: &Vanished) -> Finding {
    let live = last.live.map(|live| format!(", {live} of it live")).unwrap_or_default();
    let held = last.used.map(|used| format!("it held {used}{live}, and ")).unwrap_or_default();
    let whose = if model.is_unified(last.gpu) { " of system memory" } else { "" };
    Finding {
        gpus: vec![last.gpu],
        bytes: last.used,
        evidence: format!(
            "{} ({}) left GPU {} about {} ago. When last seen {held}{} of {}{whose} was free.",
            last.pid,
            clip(&last.command, COMMAND_WIDTH),
            last.gpu,
            span(model.sample.uptime_ms.saturating_sub(last.uptime_ms)),
            last.memory.free,
            last.memory.total,
        ),
        advice:
            "It was not attached, so why it ended is not known: it may simply have finished. A job under \
                 `vramscope run` leaves a report if memory runs out."
                .into(),
        departed: Some(Departed { pid: last.pid, all: Vec::new(), user: Some(last.user.clone()) }),
        ..Finding::about(Kind::Oom, Severity::Note, model, &[])
    }
}
