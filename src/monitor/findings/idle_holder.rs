//! `idle_holder`: a process has long done nothing with memory that emptying its cache would not return.

use super::subject::by_process;
use crate::monitor::advice::{Advice, Program::*};
use crate::monitor::model::{Finding, Kind, Model, Row, Severity, Use};
use crate::monitor::units::{Bytes, span};

const IDLE_MS: u64 = 600_000;
const LEAST: Bytes = Bytes::mib(1_024);

pub fn find(model: &Model) -> Vec<Finding> {
    let kept = |row: &&Row| row.used.unwrap_or_default() - row.releasable().unwrap_or_default();
    let mut findings = Vec::new();
    for (pid, rows) in by_process(model, |_| true) {
        // Work on any GPU makes it a working process.
        let idle_ms = model.rows_of(pid).map(|row| row.activity.idle_ms).min().unwrap_or(0);
        if idle_ms < IDLE_MS
            || rows.iter().map(kept).sum::<Bytes>() < LEAST
            || rows.iter().any(|row| row.kind == Use::Graphics)
        {
            continue;
        }
        let mut finding = Finding::about(Kind::IdleHolder, Severity::Note, model, &rows);
        finding.evidence = format!(
            "{pid} holds {} and has shown no GPU{} activity for {}.",
            finding.size_and_place(),
            if model.past(pid).idle_ms >= idle_ms { " or CPU" } else { "" },
            span(idle_ms)
        );
        let kill = Vramscope.run("kill", &[pid]);
        finding.advice =
            advice!["It may be waiting for work. If it is no longer wanted, end it with ", kill, "."];
        findings.push(finding);
    }
    findings
}
