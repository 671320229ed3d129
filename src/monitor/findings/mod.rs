//! Findings: what is wrong, the evidence for it, and what to do. No I/O, no clock.
//!
//! A false alarm is worse than a miss.

pub mod cache;
mod fragmented;
mod gpu_error;
mod growing;
mod idle_cache;
mod idle_holder;
mod orphan;
mod rise;
mod stopped;
mod stray_context;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::monitor::model::{Finding, Kind, Look, Model, Row, Severity};
use crate::monitor::sample::{Pid, Process};

/// Diagnoses a model. The gravest findings come first.
pub fn diagnose(model: Model) -> Look {
    let mut findings = [orphan::find(&model), stray_context::find(&model), stopped::find(&model)].concat();
    // That an orphan, a stray context or a stopped job is idle is no news.
    let explained: BTreeSet<_> = findings.iter().flat_map(|finding| finding.rows.clone()).collect();
    let idle = idle_cache::find(&model).into_iter().chain(idle_holder::find(&model));
    findings.extend(idle.filter(|finding| !finding.rows.iter().any(|row| explained.contains(row))));
    findings.extend([gpu_error::find, growing::find, fragmented::find].iter().flat_map(|find| find(&model)));
    findings.sort_by_key(|finding| (finding.severity, finding.kind, Reverse(finding.bytes)));
    Look::with(model, findings)
}

impl Finding {
    /// A finding about `rows`: their living PIDs, their GPUs and their used bytes. It has no words yet.
    fn about(kind: Kind, severity: Severity, model: &Model, rows: &[&Row]) -> Self {
        Self {
            kind,
            severity,
            pids: sorted(rows.iter().filter_map(|row| model.process(row)).map(|process| process.pid)),
            gpus: sorted(rows.iter().map(|row| row.gpu)),
            bytes: rows.iter().map(|row| row.used).sum(),
            evidence: String::new(),
            advice: String::new(),
            certain: None,
            growth: None,
            rows: rows.iter().map(|row| (row.pid, row.gpu)).collect(),
        }
    }

    /// `4.6 GiB on GPU 0`.
    fn size_and_place(&self) -> String {
        let size = self.bytes.map_or("Memory".into(), |bytes| bytes.to_string());
        format!("{size} on {}", crate::monitor::text::gpus(&self.gpus))
    }
}

fn by_process(model: &Model, is_wanted: impl Fn(&Process) -> bool) -> BTreeMap<Pid, Vec<&Row>> {
    let mut rows: BTreeMap<Pid, Vec<&Row>> = BTreeMap::new();
    for (row, _) in model.jobs().filter(|(_, process)| is_wanted(process)) {
        rows.entry(row.pid).or_default().push(row);
    }
    rows
}

fn sorted(numbers: impl Iterator<Item = u32>) -> Vec<u32> {
    numbers.collect::<BTreeSet<_>>().into_iter().collect()
}
