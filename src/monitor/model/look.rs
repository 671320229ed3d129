//! A look: the model of one sample with its findings, which is all that any output reads.
//!
//! These are only the types. The rules that make findings, and their words, are in `findings`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::breakdown::Part;
use super::{Model, Row};
use crate::monitor::advice::Advice;
use crate::monitor::sample::{Pid, Place};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, strum::Display, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    GpuError,
    Orphan,
    StrayContext,
    Oom,
    Crowded,
    Growing,
    Stopped,
    Trading,
    Fragmented,
    IdleCache,
    IdleHolder,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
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
    #[serde(serialize_with = "Advice::serialize_text")]
    pub advice: Advice,
    /// For an orphan: whether it is certain, and so safe to end unasked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certain: Option<bool>,
    /// For `growing`: what grows, and how fast.
    #[serde(flatten)]
    pub growth: Option<Growth>,
    /// For `growing`: the part outside any allocator that accounts for most of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grows_in: Option<Part>,
    /// For `stray_context`: the lines that made the contexts, in jobs that were attached at the time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub made_at: Vec<MadeAt>,
    /// For `oom`: the process, once it has no row.
    #[serde(flatten)]
    pub departed: Option<Departed>,
    /// The rows that it is about, by PID and GPU.
    #[serde(skip)]
    pub rows: Vec<(Pid, u32)>,
}

#[derive(Clone, Debug, Serialize)]
pub struct MadeAt {
    pub pid: Pid,
    #[serde(flatten)]
    pub place: Place,
}

#[derive(Clone, Debug, Serialize)]
pub struct Departed {
    /// It is kept out of `pids`, since by now it may be another process's.
    #[serde(rename = "dead_pid")]
    pub pid: Pid,
    /// Where one finding stands for several processes: all of them, the latest first.
    #[serde(rename = "dead_pids", skip_serializing_if = "Vec::is_empty")]
    pub all: Vec<Pid>,
    #[serde(skip)]
    pub user: Option<Text>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Growth {
    pub part: GrowingPart,
    pub bytes_per_minute: Bytes,
    /// `None` when the driver gives no figure for free memory.
    pub seconds_until_full: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum GrowingPart {
    Live,
    Other,
    /// All of it, for a process with no split.
    Used,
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
        let is_new = |row: &Row| row.anomaly_ms.is_some() && !row.has_lasting_anomaly();
        self.model.rows.iter().any(is_new)
            || self.findings.iter().any(|finding| finding.certain == Some(false))
    }
}
