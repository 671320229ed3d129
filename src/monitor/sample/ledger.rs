//! What a job's native part has counted: the GPU memory that the driver took for it, by origin.

use serde::{Deserialize, Serialize};

use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    pub descriptor: i32,
    /// It has seen every request that the job has made.
    pub is_from_start: bool,
    /// It has missed one, so its counts may be too high.
    pub has_missed: bool,
    /// The UUID of each GPU that it has used, without a prefix. `None` where the driver would not say.
    pub devices: Vec<Option<Text>>,
    /// Those that hold memory, largest first.
    pub sites: Vec<Site>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sharing: Option<Sharing>,
}

/// The blocks that have one origin.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    /// Its place in `Ledger::devices`.
    pub device: usize,
    pub what: What,
    /// The driver's function.
    pub call: Text,
    /// The path of the library or program that called it.
    pub library: Text,
    /// The innermost Python package on the stack.
    pub package: Text,
    pub place: Option<Location>,
    pub bytes: Bytes,
    pub blocks: u64,
}

/// What memory outside an allocator is for. Its names are part of the JSON contract.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum What {
    Context,
    Stacks,
    Code,
    Graphs,
    Streams,
    Buffers,
    #[default]
    #[serde(other)]
    Unknown,
}

/// A Python line, or a native function. Its serialised form is part of the JSON contract.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Location {
    /// For a native function, its library or program.
    pub file: Text,
    pub line: Option<u32>,
    pub function: Text,
    /// For a native function that only allocates, the one that it does so for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller: Option<Text>,
    /// For a context, the text of the line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Text>,
}

/// The last request that the GPU had no room for, if nothing has been allocated since.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    pub errors: u64,
    pub time_ms: u64,
    /// Its `bytes` are those that were asked for.
    pub request: Site,
    /// What the job held then.
    pub sites: Vec<Site>,
}

/// A job that lends its cache and borrows. Its serialised form is part of the JSON contract.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sharing {
    pub longest_wait_ms: u64,
    /// How many of its requests were served after room was made, and how many were not.
    pub rooms_made: u64,
    pub rooms_refused: u64,
    pub waited_ms: u64,
    /// How much of the last minute or half minute it has spent waiting.
    pub recent_wait_percent: u32,
    pub waiting: Option<Waiting>,
    /// The last time that no room could be made for it.
    pub refusal: Option<NoRoom>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Waiting {
    pub since_ms: u64,
    pub bytes: Bytes,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NoRoom {
    pub time_ms: u64,
    /// Who was asked, and why that was not enough.
    pub text: Text,
}

impl Ledger {
    /// The places in `devices` that are this GPU. One with no UUID is the process's only GPU, if it has but one.
    pub fn devices_of(&self, uuid: Option<&Text>, is_only_gpu: bool) -> Vec<usize> {
        let bare = uuid.and_then(|uuid| uuid.get(4..));
        let is_it = |own: &Option<Text>| {
            own.as_ref().map_or(is_only_gpu, |own| bare.is_some_and(|it| own.eq_ignore_ascii_case(it)))
        };
        (0..self.devices.len()).filter(|&place| is_it(&self.devices[place])).collect()
    }
}

impl std::fmt::Display for Location {
    /// `at train.py:40`, or `in grow, for main`.
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match (self.line, &self.caller) {
            (Some(line), _) => write!(out, "at {}:{line}", self.file),
            (None, Some(caller)) => write!(out, "in {}, for {caller}", self.function),
            (None, None) => write!(out, "in {}", self.function),
        }
    }
}
