//! `oom`: a job has run out of memory lately, or vanished from a nearly full GPU.
//!
//! A report gives the cause. A job that leaves none may still have a count, and otherwise nothing is claimed.

use crate::monitor::model::oom::{Vanished, because};
use crate::monitor::model::{Departed, Finding, Kind, Model, Row, Severity};
use crate::monitor::sample::oom::Oom;
use crate::monitor::text::clip;
use crate::monitor::units::span;

const COMMAND_WIDTH: usize = 40;

pub fn find(model: &Model) -> Vec<Finding> {
    let mut findings: Vec<Finding> =
        model.sample.ooms.iter().filter_map(|oom| reported(model, oom)).collect();
    let has_report = |pid| model.sample.ooms.iter().any(|oom| oom.pid == pid);
    findings.extend(
        model.jobs().filter(|(row, _)| !has_report(row.pid)).filter_map(|(row, _)| counted(model, row)),
    );
    let unexplained = model.errors.vanished.iter().rev().filter(|last| !has_report(last.pid));
    findings.extend(unexplained.map(|last| vanished(model, last)));
    findings
}

fn times(count: u64) -> String {
    if count == 1 { "once".into() } else { format!("{count} times") }
}

fn reported(model: &Model, oom: &Oom) -> Option<Finding> {
    let gpu = model.sample.gpu_with(&oom.gpu_uuid)?.index;
    let is_alive = model
        .sample
        .process(oom.pid)
        .is_some_and(|process| process.start == oom.start && !process.is_leaving());
    let rows: Vec<&Row> =
        model.rows_of(oom.pid).filter(|row| is_alive && !oom.fatal && row.gpu == gpu).collect();
    let (pid, command, because) = (oom.pid, clip(&oom.command, COMMAND_WIDTH), because(oom));
    let (ago, times) = (span(model.sample.time_ms.saturating_sub(oom.time_ms)), times(oom.errors));
    let evidence = match (oom.fatal, is_alive) {
        (true, _) => format!("{pid} ({command}) died out of memory on GPU {gpu} {ago} ago: {because}."),
        (false, true) => {
            format!("{pid} has run out of memory {times}, last on GPU {gpu} {ago} ago: {because}.")
        }
        (false, false) => format!(
            "{pid} ({command}) ran out of memory {times}, last on GPU {gpu} {ago} ago, and has since ended: {because}."
        ),
    };
    let severity = if !rows.is_empty() && oom.errors > 1 { Severity::Problem } else { Severity::Note };
    Some(Finding {
        gpus: vec![gpu],
        bytes: oom.requested,
        evidence,
        advice: format!("{} `vramscope oom {pid}` has the report.", oom.advice),
        departed: rows.is_empty().then(|| Departed { pid, user: oom.user.clone() }),
        ..Finding::about(Kind::Oom, severity, model, &rows)
    })
}

/// For a job that is only peeked at, or that an earlier release attached.
fn counted(model: &Model, row: &Row) -> Option<Finding> {
    let split = row.split()?;
    let (_, errors) = split.failures().filter(|&(_, errors)| errors > 0)?;
    let is_recent = model.errors.recent.contains(&(row.pid, row.gpu));
    // Had an attached job's errors been recent, its report would be in the sample.
    if !is_recent && (errors == 1 || !model.process(row)?.channels.is_empty()) {
        return None;
    }
    let when = if is_recent { "lately" } else { "at times unknown" };
    let severity = if is_recent && errors > 1 { Severity::Problem } else { Severity::Note };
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
    Finding {
        gpus: vec![last.gpu],
        bytes: last.used,
        evidence: format!(
            "{} ({}) left GPU {} about {} ago. When last seen {held}{} of {} was free.",
            last.pid,
            clip(&last.command, COMMAND_WIDTH),
            last.gpu,
            span(model.sample.uptime_ms.saturating_sub(last.uptime_ms)),
            last.memory.free,
            last.memory.total,
        ),
        advice: "It was not attached, so why it ended is not known: it may simply have finished. A PyTorch job under \
                 `vramscope run` leaves a report if memory runs out."
            .into(),
        departed: Some(Departed { pid: last.pid, user: Some(last.user.clone()) }),
        ..Finding::about(Kind::Oom, Severity::Note, model, &[])
    }
}
