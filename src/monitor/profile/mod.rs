//! A profile: what is live at a job's peak. `docs/json.md` specifies it.
//!
//! A job's agent writes one. For a snapshot of PyTorch's, `pickle` reads the file, `trace` its events, and `snapshot`
//! makes the profile. Nothing in either file is trusted.

pub mod diff;
mod pickle;
mod snapshot;
mod trace;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

const VERSION: u64 = 1;
const MOST_JSON: u64 = 16 << 20;
const BUFFER: usize = 1 << 20;

/// Its serialised form is the file, and part of the JSON contract.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    pub version: u64,
    pub command: Option<Text>,
    /// The GPU's number in the job.
    pub device: u32,
    pub peak: Peak,
    pub phase: Option<Text>,
    /// The whole steps that were recorded.
    pub steps: u64,
    pub by_kind: BTreeMap<Text, Bytes>,
    pub rows: Vec<Row>,
    pub timeline: Vec<Column>,
    pub batch: Batch,
    pub remedies: Vec<Remedy>,
    /// PyTorch's own figure, since the job began or last reset it.
    pub counter_peak: Option<Bytes>,
    /// The job trains, but no backward pass follows the pass that has the peak.
    #[serde(default)]
    pub is_in_evaluation: bool,
    /// It was made of one of PyTorch's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Snapshot>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted: Option<Predicted>,
    /// Whatever later versions add.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub devices: Vec<u32>,
    /// Its trace began with memory in use, and has no whole step.
    pub is_partial: bool,
    /// The last request for which there was no memory.
    pub failed: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Peak {
    pub live: Bytes,
    pub held: Bytes,
    pub used: Option<Bytes>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Row {
    pub name: Option<Text>,
    pub kind: Text,
    pub file: Option<Text>,
    pub line: Option<u32>,
    pub function: Option<Text>,
    pub bytes: Bytes,
    pub count: u64,
    pub shape: Option<Vec<u64>>,
    pub dtype: Option<Text>,
    /// How many of its blocks have that shape.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub of_shape: Option<u64>,
}

/// The highest moment of one stretch of the step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Column {
    pub phase: Text,
    pub by_kind: BTreeMap<Text, Bytes>,
    pub is_peak: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub size: Option<u64>,
    pub fits: Option<u64>,
    /// The GPU shares the system's memory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unified: bool,
    /// The job's memory fraction decides what fits, and not the GPU.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub limited: bool,
    /// The peak at any batch is the highest of these.
    #[serde(default)]
    pub lines: Vec<Line>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Line {
    pub fixed: Bytes,
    /// At the recorded batch.
    pub with_batch: Bytes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remedy {
    pub id: Text,
    pub text: Text,
    pub needs: Bytes,
    pub changes: Value,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Predicted {
    pub batch: u64,
    pub live: Bytes,
}

/// Each follows the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("is empty")]
    Empty,
    #[error("is cut short; copy or dump it again")]
    Truncated,
    #[error("is neither a vramscope profile nor a snapshot from `torch.cuda.memory._dump_snapshot`")]
    Foreign,
    #[error(
        "is a zip archive, as `torch.save` writes; a snapshot comes from `torch.cuda.memory._dump_snapshot`"
    )]
    Archive,
    #[error("is a pickle with objects or code in it, which a snapshot never has; nothing in it was run")]
    Objects,
    #[error("is too large: it has more than {0}")]
    TooLarge(&'static str),
    #[error("is damaged ({0})")]
    Damaged(Text),
    #[error("has format version {0}, and this vramscope reads version {VERSION}; upgrade vramscope")]
    Newer(u64),
    #[error("has no GPU memory in it")]
    NoMemory,
    #[error("has no device {0}")]
    NoDevice(u32),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Truncated } else { Self::Unreadable(error) }
    }
}

impl Profile {
    /// Opens a profile or a snapshot, gzipped or not. Of a snapshot's devices it takes the highest, unless told.
    pub fn open(path: &Path, device: Option<u32>) -> Result<Self, Error> {
        let source: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut input = BufReader::with_capacity(BUFFER, source);
        if input.fill_buf()?.starts_with(b"\x1f\x8b") {
            input = BufReader::with_capacity(BUFFER, Box::new(MultiGzDecoder::new(input)));
        }
        let profile = match input.fill_buf()? {
            [] => return Err(Error::Empty),
            [b'P', b'K', ..] => return Err(Error::Archive),
            start if start.trim_ascii_start().starts_with(b"{") => Self::from_json(input)?,
            _ => snapshot::profile(&pickle::read(input)?, device)?,
        };
        device
            .filter(|&wanted| wanted != profile.device)
            .map_or(Ok(profile), |absent| Err(Error::NoDevice(absent)))
    }

    fn from_json(input: impl Read) -> Result<Self, Error> {
        let mut json = Vec::new();
        if input.take(MOST_JSON + 1).read_to_end(&mut json)? as u64 > MOST_JSON {
            return Err(Error::TooLarge("16 MiB of JSON"));
        }
        let whole: Value = serde_json::from_slice(&json)
            .map_err(|error| if error.is_eof() { Error::Truncated } else { Error::Foreign })?;
        match whole["version"].as_u64().filter(|_| whole.get("peak").is_some()) {
            None => Err(Error::Foreign),
            Some(version) if version > VERSION => Err(Error::Newer(version)),
            Some(_) => {
                serde_json::from_value(whole).map_err(|error| Error::Damaged(error.to_string().into()))
            }
        }
    }

    /// `None` if the recorded batch is not known.
    pub fn predict(&self, batch: u64) -> Option<Predicted> {
        let recorded = self.batch.size.filter(|&size| size > 0)?;
        let at = |line: &Line| {
            line.fixed + Bytes((line.with_batch.0 as f64 * batch as f64 / recorded as f64) as u64)
        };
        Some(Predicted { batch, live: self.batch.lines.iter().map(at).max()? })
    }
}

impl Row {
    /// The file's name without its folders.
    pub fn file_name(&self) -> Option<&str> {
        self.file.as_deref()?.rsplit('/').next()
    }
}
