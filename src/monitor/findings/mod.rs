//! Findings: what is wrong, the evidence for it, and what to do. No I/O, no clock.
//!
//! A false alarm is worse than a miss.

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
pub mod verdict;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::monitor::model::{Model, Row};
use crate::monitor::sample::{Pid, Process};
use crate::monitor::units::Bytes;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    GpuError,
    Orphan,
    StrayContext,
    Growing,
    Stopped,
    Fragmented,
    IdleCache,
    IdleHolder,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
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
    /// For `growing`: what grows, and how fast.
    #[serde(flatten)]
    pub growth: Option<growing::Growth>,
    /// The rows that it is about, by PID and GPU.
    #[serde(skip)]
    pub rows: Vec<(Pid, u32)>,
}

/// A model with its findings: all that any output shows.
#[derive(Clone, Debug, Default)]
pub struct Look {
    pub model: Model,
    pub findings: Vec<Finding>,
    /// The places in `findings` of those about each row, by PID and GPU.
    places: BTreeMap<(Pid, u32), BTreeSet<usize>>,
}

impl Look {
    pub fn of(model: Model) -> Self {
        let mut findings =
            [orphan::find(&model), stray_context::find(&model), stopped::find(&model)].concat();
        // That an orphan, a stray context or a stopped job is idle is no news.
        let explained: BTreeSet<_> = findings.iter().flat_map(|finding| finding.rows.clone()).collect();
        let idle = idle_cache::find(&model).into_iter().chain(idle_holder::find(&model));
        findings.extend(idle.filter(|finding| !finding.rows.iter().any(|row| explained.contains(row))));
        findings
            .extend([gpu_error::find, growing::find, fragmented::find].iter().flat_map(|find| find(&model)));
        findings.sort_by_key(|finding| (finding.severity, finding.kind, Reverse(finding.bytes)));
        Self::with(model, findings)
    }

    /// Findings are indexed by row, so a look with other findings is made anew and not edited.
    pub fn with(model: Model, findings: Vec<Finding>) -> Self {
        let mut places: BTreeMap<_, BTreeSet<usize>> = BTreeMap::new();
        for (place, finding) in findings.iter().enumerate() {
            for &row in &finding.rows {
                places.entry(row).or_default().insert(place);
            }
        }
        Self { model, findings, places }
    }

    pub fn findings_on<'a>(&'a self, row: &Row) -> impl Iterator<Item = &'a Finding> + use<'a> {
        self.places
            .get(&(row.pid, row.gpu))
            .into_iter()
            .flatten()
            .filter_map(|&place| self.findings.get(place))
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
