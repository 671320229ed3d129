//! Recordings: a header line, then one JSON sample a line, optionally gzipped. Several may be joined.
//! `docs/json.md` describes the format.

use std::collections::HashMap;
use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};

use super::{Scan, Source};
use crate::channel::secrets::{mask, mask_command};
use crate::monitor::model::orphans;
use crate::monitor::sample::{IDLE_TIME_MS, ListError, Pid, Process, Sample};
use crate::monitor::text::Text;

const VERSION: u32 = 1;
/// The longest line that is written or read: 60,000 processes, each with the longest command.
const LINE_LIMIT: usize = 1 << 30;
/// A line is read beyond this only if it starts as JSON, so that a wrong file cannot fill the memory.
const FOREIGN_LINE_LIMIT: usize = 16 << 20;
/// As a file's name, this means standard input or output.
pub const STANDARD_STREAM: &str = "-";
const DEMO: &[u8] = include_bytes!("../../../assets/demo.jsonl.gz");

#[derive(Debug, Serialize, Deserialize)]
struct Header {
    vramscope_recording: u32,
    #[serde(default)]
    note: Option<Text>,
}

#[derive(Debug, thiserror::Error)]
pub enum RecordingError {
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
    Stdin,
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
    pub fn named(path: PathBuf) -> Self {
        if path.as_os_str() == STANDARD_STREAM { Self::Stdin } else { Self::File(path) }
    }

    /// A pipe can be read only once.
    pub fn can_reopen(&self) -> bool {
        match self {
            Self::File(path) => path.is_file(),
            Self::Stdin => false,
            Self::Demo => true,
        }
    }

    pub fn open(&self) -> Result<Reader, RecordingError> {
        match self {
            Self::File(path) => {
                Reader::new(BufReader::new(File::open(path).map_err(RecordingError::Unreadable)?))
            }
            Self::Stdin => Reader::new(BufReader::new(io::stdin())),
            Self::Demo => Reader::new(DEMO),
        }
    }

    pub fn name(&self) -> Text {
        match self {
            Self::File(path) => Text::from_os(path),
            Self::Stdin => "standard input".into(),
            Self::Demo => "the demo".into(),
        }
    }
}

impl Reader {
    pub fn new(input: impl BufRead + Send + 'static) -> Result<Self, RecordingError> {
        let input = Box::new(BufReader::new(Gunzip::new(input)));
        let mut reader = Self { input, note: None, line: Vec::new(), number: 0, ended: false };
        match reader.read_line().and_then(|_| reader.parse()) {
            Ok(header) => reader.begin(header).map(|()| reader),
            Err(fault @ RecordingError::Unreadable(_)) => Err(fault),
            Err(_) => Err(RecordingError::Foreign),
        }
    }

    fn begin(&mut self, header: Header) -> Result<(), RecordingError> {
        if header.vramscope_recording > VERSION {
            return Err(RecordingError::Newer(header.vramscope_recording));
        }
        self.note = header.note;
        Ok(())
    }

    /// Skips up to `count` samples without building them. Returns how many it skipped.
    pub fn pass_over(&mut self, count: usize) -> usize {
        let mut skipped = 0;
        while skipped < count && self.read_line().unwrap_or(false) {
            skipped += usize::from(self.parse::<Header>().is_err());
        }
        skipped
    }

    fn read_sample(&mut self) -> Result<Option<Sample>, RecordingError> {
        let mut restarts = false;
        while self.read_line()? {
            match self.parse::<Sample>() {
                Ok(sample) => {
                    return match sample.flaw() {
                        Some(why) => Err(RecordingError::Damaged(self.number, why.into())),
                        None => Ok(Some(upgrade(Sample { restarts, ..sample }))),
                    };
                }
                Err(fault) => self.begin(self.parse().map_err(|_| fault)?)?,
            }
            restarts = true;
        }
        Ok(None)
    }

    /// Reads the next line that is not blank. Returns false at the end.
    fn read_line(&mut self) -> Result<bool, RecordingError> {
        loop {
            self.line.clear();
            self.number += 1;
            if !self.read_within(FOREIGN_LINE_LIMIT)? {
                let damaged = |why: &str, number| Err(RecordingError::Damaged(number, why.into()));
                if !self.text().starts_with(b"{") {
                    return damaged("longer than 16 MiB, and not JSON", self.number);
                } else if !self.read_within(LINE_LIMIT)? {
                    return damaged("longer than 1 GiB", self.number);
                }
            }
            if self.line.is_empty() || !self.text().is_empty() {
                return Ok(!self.line.is_empty());
            }
        }
    }

    /// Reads on in the line. Returns whether it ended within `limit` bytes.
    fn read_within(&mut self, limit: usize) -> Result<bool, RecordingError> {
        match (&mut self.input).take((limit - self.line.len()) as u64).read_until(b'\n', &mut self.line) {
            Ok(_) => Ok(self.line.len() < limit || self.line.ends_with(b"\n")),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(RecordingError::Truncated(self.number))
            }
            Err(error) => Err(RecordingError::Unreadable(error)),
        }
    }

    /// The line, without the byte-order mark or carriage return that an editor may have added.
    fn text(&self) -> &[u8] {
        self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line).trim_ascii()
    }

    fn parse<T: for<'a> Deserialize<'a>>(&self) -> Result<T, RecordingError> {
        serde_json::from_slice(self.text()).map_err(|error| match self.line.last() {
            // The error's own line number would always be 1.
            Some(b'\n') => {
                RecordingError::Damaged(self.number, error.to_string().replace("line 1 ", "").into())
            }
            _ => RecordingError::Truncated(self.number),
        })
    }
}

/// Fills in what earlier releases did not record, so that nothing after this needs to know a sample's age.
pub fn upgrade(mut sample: Sample) -> Sample {
    if sample.host.idle_time_ms == 0 {
        sample.host.idle_time_ms = IDLE_TIME_MS;
    }
    for gpu in sample.gpus.iter_mut().filter(|gpu| gpu.listings.is_none() && gpu.error.is_none()) {
        gpu.list_error
            .get_or_insert(ListError { reason: "the driver did not list them".into(), is_fault: false });
    }
    // The first release judged orphans without their connections, which is to take them as having none.
    if !std::mem::replace(&mut sample.host.traces_connections, true) {
        let suspects = orphans::suspects(&sample);
        let is_traced =
            |process: &&Process| suspects.contains(&process.pid) || sample.descends_from(process, &suspects);
        let traced: Vec<Pid> =
            sample.processes.values().filter(is_traced).map(|process| process.pid).collect();
        for process in sample.processes.values_mut().filter(|process| traced.contains(&process.pid)) {
            process.connections.get_or_insert_default();
        }
    }
    sample
}

impl Source for Reader {
    /// `None` at the proper end.
    type End = Option<RecordingError>;

    fn sample(&mut self, _: Scan) -> Result<Sample, Self::End> {
        let sample = if self.ended { Ok(None) } else { self.read_sample() };
        self.ended = !matches!(sample, Ok(Some(_)));
        sample?.ok_or(None)
    }
}

/// Opens a file that only its owner can read. One that cannot be made so keeps its contents.
fn create_private(path: &Path, overwrite: bool) -> io::Result<File> {
    let mut options = OpenOptions::new();
    let file =
        options.write(true).create(true).truncate(false).create_new(!overwrite).mode(0o600).open(path)?;
    // The mode of a device, such as /dev/null, is not ours to change.
    if overwrite && file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(0o600)).map_err(|error| {
            io::Error::other(format!("it cannot be made private ({error}); choose another name"))
        })?;
        file.set_len(0)?;
    }
    Ok(file)
}

/// Writes whole lines and flushes each, so that a recorder that is killed loses nothing.
pub enum Writer {
    Plain(File),
    Gzip(GzEncoder<File>),
}

impl Writer {
    /// Compresses if the name ends in `.gz`. The file is private, as it holds command lines.
    pub fn create(path: &Path, overwrite: bool, note: Option<Text>) -> io::Result<Self> {
        let file = if path.as_os_str() == STANDARD_STREAM {
            io::stdout().as_fd().try_clone_to_owned()?.into()
        } else {
            create_private(path, overwrite)?
        };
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
        if line.len() > LINE_LIMIT {
            return Err(io::Error::other("a sample is larger than the 1 GiB that can be played"));
        }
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

/// JSON never holds the first of these bytes, so it can only start a compressed part.
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Reads text of which any parts are gzipped, as `cat night.jsonl.gz day.jsonl` makes it.
struct Gunzip<R>(Option<Member<R>>);

enum Member<R> {
    Plain(R),
    Gzip(Box<GzDecoder<R>>),
}

impl<R: BufRead> Gunzip<R> {
    fn new(input: R) -> Self {
        Self(Some(Member::Plain(input)))
    }
}

impl<R: BufRead> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(part) = self.0.as_mut().filter(|_| !buffer.is_empty()) {
            match part {
                Member::Gzip(decoder) => match decoder.read(buffer)? {
                    0 => {}
                    length => return Ok(length),
                },
                Member::Plain(input) => {
                    let ahead = input.fill_buf()?;
                    // The input's buffer may end between the two bytes.
                    if !ahead.starts_with(&GZIP_MAGIC) && ahead != &GZIP_MAGIC[..1] {
                        let rest = ahead.iter().take(buffer.len()).skip(1);
                        let length = 1 + rest.take_while(|&&byte| byte != GZIP_MAGIC[0]).count();
                        return input.read(&mut buffer[..length]);
                    }
                }
            }
            self.0 = self.0.take().map(|part| match part {
                Member::Plain(input) => Member::Gzip(Box::new(GzDecoder::new(input))),
                Member::Gzip(decoder) => Member::Plain(decoder.into_inner()),
            });
        }
        Ok(0)
    }
}

/// Masks the secrets in a sample that is to be recorded, since recordings are sent to other people.
///
/// It remembers the last sample's commands, since masking a long one takes milliseconds.
#[derive(Default)]
pub struct Masker(HashMap<Arc<str>, Text>);

impl Masker {
    pub fn apply(&mut self, sample: &mut Sample) {
        let mut before = std::mem::take(&mut self.0);
        for process in sample.processes.values_mut() {
            process.command = process.arguments.take().map(|arguments| {
                let masked = self.0.entry(arguments).or_insert_with_key(|arguments| {
                    before.remove(arguments).unwrap_or_else(|| mask_command(arguments).into())
                });
                masked.clone()
            });
            let contexts = process.channels.iter_mut().flat_map(|channel| &mut channel.contexts);
            contexts.flat_map(|context| &mut context.made_at.call).for_each(|call| *call = mask(call).into());
            if let Some(ledger) = &mut process.ledger {
                let at_failure =
                    ledger.failure.iter_mut().flat_map(|it| it.sites.iter_mut().chain([&mut it.request]));
                let places = ledger.sites.iter_mut().chain(at_failure).flat_map(|site| &mut site.place);
                places.flat_map(|place| &mut place.source).for_each(|source| *source = mask(source).into());
            }
        }
        // A job wrote these, and is not trusted to have masked them.
        for oom in &mut sample.ooms {
            (oom.command, oom.advice) = (mask(&oom.command).into(), mask(&oom.advice).into());
        }
    }
}
