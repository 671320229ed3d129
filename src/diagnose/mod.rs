//! Findings: what is wrong, the evidence for it, and what to do. No I/O, no clock.
//!
//! A false alarm is worse than a miss.

pub mod lineage;
mod orphan;
mod stray_context;
#[cfg(test)]
mod tests;
pub mod verdict;

use std::cmp::Reverse;

use serde::Serialize;

use crate::model::{Model, Row};
use crate::sample::Pid;
use crate::units::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Orphan,
    StrayContext,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Problem,
    Note,
}

/// Its serialised form is part of the JSON contract.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    /// Living processes only.
    pub pids: Vec<Pid>,
    pub gpus: Vec<u32>,
    /// `None` when the driver gives no figure.
    pub bytes: Option<Bytes>,
    pub evidence: String,
    pub advice: String,
    /// For an orphan: whether it is certain, and so safe to end unasked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certain: Option<bool>,
    /// The rows that it is about, by PID and GPU.
    #[serde(skip)]
    pub rows: Vec<(Pid, u32)>,
}

/// A model with its findings: all that any output shows.
#[derive(Clone, Debug, Default)]
pub struct Look {
    pub model: Model,
    pub findings: Vec<Finding>,
}

impl Look {
    pub fn of(model: Model) -> Self {
        let mut findings = [orphan::find(&model), stray_context::find(&model)].concat();
        findings.sort_by_key(|finding| (finding.severity, finding.kind, Reverse(finding.bytes)));
        Self { model, findings }
    }

    pub fn findings_on<'a>(&'a self, row: &Row) -> impl Iterator<Item = &'a Finding> + use<'a> {
        let key = (row.pid, row.gpu);
        self.findings.iter().filter(move |finding| finding.rows.contains(&key))
    }

    /// Whether a second look, a moment later, could settle something that this one cannot.
    pub fn is_unsettled(&self) -> bool {
        let is_new = |row: &Row| row.odd_ms.is_some() && !row.is_lastingly_odd();
        self.model.rows.iter().any(is_new)
            || self.findings.iter().any(|finding| finding.certain == Some(false))
    }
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
            rows: rows.iter().map(|row| (row.pid, row.gpu)).collect(),
        }
    }

    /// `4.6 GiB on GPU 0`.
    fn size_and_place(&self) -> String {
        let size = self.bytes.map_or("Memory".into(), |bytes| bytes.to_string());
        format!("{size} on {}", crate::text::gpus(&self.gpus))
    }
}

fn sorted(numbers: impl Iterator<Item = u32>) -> Vec<u32> {
    numbers.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
