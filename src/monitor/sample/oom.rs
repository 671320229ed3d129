//! The report of an out-of-memory error, as `docs/json.md` specifies it, and the part of it that a sample carries.
//!
//! A job wrote it, so nothing in it is trusted. `model::oom` explains one that came with facts alone.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

/// A process's latest error. Field names are the recording format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Oom {
    pub pid: u32,
    /// Clock ticks from boot to the process's start.
    pub start: u64,
    pub time_ms: u64,
    pub command: Text,
    pub gpu_uuid: Text,
    pub fatal: bool,
    /// How many the process has had.
    pub errors: u64,
    pub requested: Option<Bytes>,
    /// A name such as `live`. It is text, so that a later version may add to them.
    #[serde(default)]
    pub cause: Text,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub culprit: Option<Culprit>,
    #[serde(default)]
    pub advice: Text,
    /// The monitor fills this in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<Text>,
}

/// What took the memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Culprit {
    pub id: Text,
    pub bytes: Bytes,
    /// A clause.
    pub text: Text,
}

/// Its serialised form is part of the JSON contract.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    #[serde(flatten)]
    pub oom: Oom,
    pub host: Text,
    pub rank: Option<u32>,
    pub slurm_job: Option<Text>,
    /// For a task of an array, its name in `squeue`, such as `4100_2`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm_task: Option<Text>,
    /// The GPU's number in the job.
    pub ordinal: u32,
    pub memory: Figures,
    /// `None` when the driver would not say, or the job could not find itself in the list.
    pub neighbours: Option<Vec<Neighbour>>,
    /// What the processes beyond those hold.
    #[serde(default)]
    pub more_neighbours: Bytes,
    /// `None` when the job was too young to tell.
    pub trend: Option<Trend>,
    /// The innermost line of the user's own.
    pub place: Option<Line>,
    pub stack: Vec<Line>,
    pub holders: Option<Value>,
    /// The summary for a person, a line at a time.
    #[serde(default)]
    pub text: Vec<Text>,
    /// The lines that only `vramscope oom` prints.
    #[serde(default)]
    pub details: Vec<Text>,
    /// What only the writer interprets, and whatever later versions add.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    pub live: Bytes,
    pub cached: Bytes,
    pub other: Option<Bytes>,
    pub free: Bytes,
    pub total: Bytes,
    /// What a memory fraction allows.
    pub limit: Option<Bytes>,
    /// The GPU shares the system's memory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unified: bool,
    /// The part of `free` that the kernel must first reclaim.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub page_cache: Bytes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Neighbour {
    pub pid: u32,
    pub used: Bytes,
    pub user: Option<Text>,
    pub command: Option<Text>,
    pub cached: Option<Bytes>,
    /// What it would lend under `--share`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub releasable: Option<Bytes>,
    /// The cache that it could return and would not take back.
    pub spare: Option<Bytes>,
    /// False when `spare` is an upper bound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spare_exact: Option<bool>,
    /// False when its figures were peeked at.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub is_attached: Option<bool>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Trend {
    /// Zero unless the floor of live memory rose steadily.
    pub rise: Bytes,
    pub over_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line {
    pub file: Text,
    /// 0 for a native function.
    pub line: u32,
    pub function: Text,
    /// For a native function that only allocates, the one that it does so for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<Text>,
}

impl Oom {
    /// Monitors leave an older error to `vramscope oom`.
    pub const RECENT_MS: u64 = 30 * 60_000;

    pub fn is_recent(&self, now_ms: u64) -> bool {
        now_ms.saturating_sub(self.time_ms) < Self::RECENT_MS
    }
}

fn is_zero(size: &Bytes) -> bool {
    *size == Bytes::ZERO
}
