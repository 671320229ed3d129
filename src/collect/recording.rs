//! Recordings: a header line, then one JSON sample a line, optionally gzipped.
//! `docs/recordings.md` describes the format.

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};

use crate::sample::Sample;
use crate::text::Text;

const VERSION: u32 = 1;
/// A thousand GPU processes make a line of about 3 MiB.
const LINE_LIMIT: usize = 16 << 20;
/// Each GPU costs a pass over the processes, so a line of nothing but GPUs could take hours.
const MOST_GPUS: usize = 256;
const DEMO: &[u8] = include_bytes!("../../assets/demo.jsonl.gz");

#[derive(Debug, Serialize, Deserialize)]
struct Header {
    vramscope_recording: u32,
    #[serde(default)]
    note: Option<Text>,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("is not a vramscope recording. Make one with `vramscope record FILE`")]
    Foreign,
    #[error("has format version {0}, and this vramscope reads version {VERSION}. Upgrade vramscope")]
    Newer(u32),
    #[error("holds no samples. Record for longer")]
    Empty,
    #[error(
        "is truncated in line {0}. Every sample before it was played; copy or record it again for the rest"
    )]
    Truncated(usize),
    #[error("is damaged in line {0} ({1}). Every sample before it was played; delete that line to play on")]
    Damaged(usize, Text),
}

/// Where a recording is, so that it can be opened again to seek.
#[derive(Clone, Debug)]
pub enum Origin {
    File(PathBuf),
    Demo,
}

/// Yields samples one at a time, in constant memory, and ends after the first fault.
pub struct Reader {
    input: Box<dyn BufRead + Send>,
    pub note: Option<Text>,
    line: Vec<u8>,
    number: usize,
    ended: bool,
}

impl Origin {
    pub fn open(&self) -> Result<Reader, Fault> {
        match self {
            Self::File(path) => {
                Reader::new(BufReader::new(std::fs::File::open(path).map_err(Fault::Unreadable)?))
            }
            Self::Demo => Reader::new(DEMO),
        }
    }

    pub fn name(&self) -> Text {
        match self {
            Self::File(path) => Text::from_os(path),
            Self::Demo => "the demo".into(),
        }
    }
}

impl Reader {
    pub fn new(mut input: impl BufRead + Send + 'static) -> Result<Self, Fault> {
        let is_gzip = input.fill_buf().map_err(Fault::Unreadable)?.starts_with(&[0x1f, 0x8b]);
        let input: Box<dyn BufRead + Send> =
            if is_gzip { Box::new(BufReader::new(MultiGzDecoder::new(input))) } else { Box::new(input) };
        let mut reader = Self { input, note: None, line: Vec::new(), number: 0, ended: false };
        let header: Header = match reader.parse_line() {
            Some(Ok(header)) => header,
            Some(Err(fault @ Fault::Unreadable(_))) => return Err(fault),
            _ => return Err(Fault::Foreign),
        };
        if header.vramscope_recording > VERSION {
            return Err(Fault::Newer(header.vramscope_recording));
        }
        reader.note = header.note;
        Ok(reader)
    }

    /// Skips up to `count` samples without parsing them. Returns how many it skipped.
    pub fn pass_over(&mut self, count: usize) -> usize {
        let skipped =
            (0..count).take_while(|_| self.input.skip_until(b'\n').is_ok_and(|length| length > 0)).count();
        self.number += skipped;
        skipped
    }

    fn checked(&self, sample: Sample) -> Result<Sample, Fault> {
        let damaged = |why: String| Err(Fault::Damaged(self.number, why.into()));
        let mut indices = BTreeSet::new();
        match sample.gpus.iter().find(|gpu| !indices.insert(gpu.index)) {
            Some(gpu) => damaged(format!("GPU {} is there twice", gpu.index)),
            None if indices.len() > MOST_GPUS => damaged(format!("more than {MOST_GPUS} GPUs")),
            None => Ok(sample),
        }
    }

    fn parse_line<T: for<'a> Deserialize<'a>>(&mut self) -> Option<Result<T, Fault>> {
        loop {
            self.line.clear();
            self.number += 1;
            let damaged = |why: String| Some(Err(Fault::Damaged(self.number, why.into())));
            match (&mut self.input).take(LINE_LIMIT as u64 + 1).read_until(b'\n', &mut self.line) {
                Ok(0) => return None,
                Ok(length) if length > LINE_LIMIT => return damaged("longer than 16 MiB".into()),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    return Some(Err(Fault::Truncated(self.number)));
                }
                Err(error) => return Some(Err(Fault::Unreadable(error))),
            }
            // An editor may have added a byte-order mark, blank lines or carriage returns.
            let line = self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line).trim_ascii();
            return match serde_json::from_slice(line) {
                _ if line.is_empty() => continue,
                Ok(value) => Some(Ok(value)),
                Err(_) if !self.line.ends_with(b"\n") => Some(Err(Fault::Truncated(self.number))),
                // Its own line number would always be 1.
                Err(error) => damaged(error.to_string().replace("line 1 ", "")),
            };
        }
    }
}

impl Iterator for Reader {
    type Item = Result<Sample, Fault>;

    fn next(&mut self) -> Option<Self::Item> {
        let sample = if self.ended { None } else { self.parse_line() };
        let sample = sample.map(|parsed| parsed.and_then(|sample| self.checked(sample)));
        self.ended = !matches!(sample, Some(Ok(_)));
        sample
    }
}

/// Writes whole lines and flushes each, so that a recorder that is killed loses nothing.
pub enum Writer {
    Plain(std::fs::File),
    Gzip(GzEncoder<std::fs::File>),
}

impl Writer {
    /// Compresses if the name ends in `.gz`. The file is private, as it holds command lines.
    pub fn create(path: &Path, overwrite: bool, note: Option<Text>) -> io::Result<Self> {
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .create_new(!overwrite)
            .mode(0o600)
            .open(path)?;
        let mut writer = match path.extension() {
            Some(extension) if extension == "gz" => Self::Gzip(GzEncoder::new(file, Compression::default())),
            _ => Self::Plain(file),
        };
        writer.write(&Header { vramscope_recording: VERSION, note })?;
        Ok(writer)
    }

    pub fn write(&mut self, value: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        let output: &mut dyn Write = match self {
            Self::Plain(file) => file,
            Self::Gzip(encoder) => encoder,
        };
        output.write_all(&line)?;
        output.flush()
    }

    pub fn finish(self) -> io::Result<()> {
        match self {
            Self::Plain(_) => Ok(()),
            Self::Gzip(encoder) => encoder.finish().map(drop),
        }
    }
}
