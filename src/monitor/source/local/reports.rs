//! Reads the reports of out-of-memory errors: this user's from their files, and anyone's from their channels.
//!
//! An exporter cannot read other users' homes, and a job may die between two samples. So each attached job's
//! channel stays mapped, and its last state is read once the job has gone.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{Mode, OFlags};
use serde_json::Value;

use super::slow::Lookups;
use super::{Collector, Setup, sharers};
use crate::channel::layout::STATE;
use crate::channel::mapping::ReadOnlyMapping;
use crate::channel::reports::{self, MOST_FILES};
use crate::channel::state::State;
use crate::channel::store;
use crate::monitor::channel::descriptor::Channel;
use crate::monitor::channel::ledger::Ledger;
use crate::monitor::model::LASTING_MS;
use crate::monitor::model::oom::{native, parse, parse_brief};
use crate::monitor::sample::ledger::Failure;
use crate::monitor::sample::oom::{Oom, Report};
use crate::monitor::sample::{Identity, Pid, Process, Sample};
use crate::monitor::source::{Scan, Source};
use crate::monitor::text::Text;

/// Our writers keep to a quarter of this.
const MOST_BYTES: u64 = 1 << 20;
const MOST_SENT_BYTES: u64 = 64 << 20;

/// A report's file, and its contents or why it cannot be read.
pub type Stored = (PathBuf, Result<Report, String>);

/// The folder of this user's reports, and those in it. Having none is no error.
pub fn stored() -> Result<(PathBuf, Vec<Stored>), String> {
    let directory =
        reports::directory().ok_or("neither XDG_STATE_HOME nor HOME says where reports are; set one")?;
    match files(&directory) {
        Ok(files) => Ok((directory, files.map(|(path, _)| (path.clone(), read(&path))).collect())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok((directory, Vec::new())),
        Err(error) => Err(format!("{} cannot be read: {error}", Text::from_os(&directory))),
    }
}

fn files(directory: &Path) -> io::Result<impl Iterator<Item = (PathBuf, SystemTime)> + use<>> {
    let whole = reports::files(directory)?
        .into_iter()
        .filter(|(path, _)| path.extension().is_some_and(|end| end == "json"));
    Ok(whole.take(2 * MOST_FILES))
}

fn read(path: &Path) -> Result<Report, String> {
    let load = || {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::NOCTTY;
        let (file, mut json) = (File::from(rustix::fs::open(path, flags, Mode::empty())?), Vec::new());
        let found = file.metadata()?;
        if !found.is_file() || found.len() > MOST_BYTES {
            return Err(io::Error::other("a report is a plain file of at most 1 MiB"));
        }
        file.take(MOST_BYTES).read_to_end(&mut json).map(|_| json)
    };
    parse(&load().map_err(|error| format!("it cannot be read ({error})"))?)
}

/// The reports in a file that someone sent: one as its job stored it, or what `vramscope oom --json` printed.
/// The error follows the file's name.
pub fn sent(path: &Path) -> Result<Vec<Report>, String> {
    let load = || {
        let input: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut json = Vec::new();
        input.take(MOST_SENT_BYTES + 1).read_to_end(&mut json).map(|_| json)
    };
    let json = load().map_err(|error| format!("is no PID, and cannot be read as a file: {error}"))?;
    if json.len() as u64 > MOST_SENT_BYTES {
        return Err(format!("is no out-of-memory report: it has more than {} MiB", MOST_SENT_BYTES >> 20));
    }
    let remedy = "ask for what `vramscope oom PID --json` prints";
    let mut whole: Value = serde_json::from_slice(&json)
        .map_err(|error| format!("is not JSON, or not all of it ({error}); {remedy}"))?;
    let listed = match whole.get_mut("reports").map(Value::take) {
        Some(Value::Array(reports)) => reports,
        _ if whole.get("gpu_uuid").is_some() => vec![whole],
        _ => return Err(format!("is no out-of-memory report; {remedy}")),
    };
    listed
        .iter()
        .map(|each| parse(each.to_string().as_bytes()).map_err(|why| format!("cannot be opened: {why}")))
        .collect()
}

/// Stores the report of a job that is dying, and whose native part has run this process.
pub fn write_fatal(job: Process, ledger: &Ledger) -> Option<()> {
    let sample = quick_sample()?;
    // Once CUDA has shut down in it, the driver no longer lists it.
    let listed = sample.process(job.pid).cloned();
    let job = Process { ledger: Some(ledger.read().ok()?.into()), ..listed.unwrap_or(job) };
    let mut facts = native::facts(&sample, &job, true)?;
    facts["slurm_job"] = std::env::var("SLURM_JOB_ID").ok().into();
    facts["slurm_task"] = reports::slurm_task().into();
    store::save(&facts).ok()
}

/// The report of an error that a running job has caught, which only its ledger has.
pub fn of_running(pid: Pid) -> Option<Report> {
    sharers::ledger_of(pid, OFlags::RDONLY)?.1.read().ok()?.failure?;
    let sample = quick_sample()?;
    parse(native::facts(&sample, sample.process(pid)?, false)?.to_string().as_bytes()).ok()
}

fn quick_sample() -> Option<Sample> {
    let setup = Setup { peeks: false, sensors: false, traces: false, ..Setup::default() };
    Collector::start(setup).ok()?.sample(Scan::Routine).ok()
}

/// The recent files by path, each with the time at which it was written.
type Recent = BTreeMap<PathBuf, (SystemTime, Option<Oom>)>;

/// Only a file that has changed is read again.
fn recent(mut before: Recent) -> Recent {
    let files = reports::directory().and_then(|directory| files(&directory).ok()).into_iter().flatten();
    let is_recent =
        |written: &SystemTime| written.elapsed().unwrap_or_default() < Duration::from_millis(Oom::RECENT_MS);
    (files.take_while(|(_, written)| is_recent(written)))
        .map(|(path, written)| {
            let known = before.remove(&path).filter(|(then, _)| *then == written);
            let entry = known.unwrap_or_else(|| (written, read(&path).ok().map(|report| report.oom)));
            (path, entry)
        })
        .collect()
}

#[derive(Default)]
pub struct Reports {
    /// A home may be on a network file system that has stopped answering.
    lookups: Lookups<Recent>,
    is_reading: bool,
    files: Recent,
    user: Option<Text>,
    /// By process and descriptor, with the process's user.
    channels: BTreeMap<(Identity, i32), (ReadOnlyMapping, Text)>,
    heard: BTreeMap<Identity, Oom>,
}

impl Reports {
    /// Starts on the files, so that they are read while the rest of a sample is.
    pub fn begin(&mut self) {
        if !std::mem::replace(&mut self.is_reading, true) {
            let before = self.files.clone();
            self.lookups.add(move || recent(before));
            self.lookups.start(1);
        }
    }

    pub fn fill(&mut self, sample: &mut Sample) {
        if let Some(files) = self.lookups.finish().pop() {
            (self.files, self.is_reading) = (files, false);
        }
        self.listen(sample);
        self.heard.retain(|_, oom| oom.is_recent(sample.time_ms));
        let mut ooms: Vec<Oom> = self.heard.values().cloned().collect();
        // Nodes may share a home, and have the same PIDs.
        let is_here = |oom: &Oom| sample.gpu_with(&oom.gpu_uuid).is_some();
        for filed in self.files.values().filter_map(|(_, oom)| oom.as_ref()).filter(|oom| is_here(oom)) {
            // A job in a container knows itself by another PID.
            let is_same = |oom: &&mut Oom| {
                oom.start == filed.start && (oom.pid == filed.pid || oom.time_ms == filed.time_ms)
            };
            match ooms.iter_mut().find(is_same) {
                Some(oom) => oom.fatal |= filed.fatal,
                None => {
                    let user = self.user.get_or_insert_with(|| own_name(sample.host.uid)).clone();
                    ooms.push(Oom { user: Some(user), ..filed.clone() });
                }
            }
        }
        ooms.retain(|oom| oom.is_recent(sample.time_ms) && is_here(oom));
        ooms.sort_by_key(|oom| std::cmp::Reverse(oom.time_ms));
        ooms.truncate(Sample::MOST_OOMS);
        sample.ooms = ooms;
    }

    fn listen(&mut self, sample: &mut Sample) {
        let mut gone = std::mem::take(&mut self.channels);
        // Whose error it is comes from the kernel, and not from what the job says.
        let mut hear = |process: Identity, user: Text, oom: Oom| {
            self.heard
                .insert(process, Oom { pid: process.pid, start: process.start, user: Some(user), ..oom });
        };
        // The driver and many programs answer a refusal at once with a request that is served.
        let has_lasted = |failure: &Failure| sample.time_ms.saturating_sub(failure.time_ms) >= LASTING_MS;
        for job in sample.processes.values().filter(|job| job.channels.is_empty()) {
            if job.ledger.as_ref().and_then(|ledger| ledger.failure.as_ref()).is_some_and(has_lasted)
                && let Some(oom) =
                    native::facts(sample, job, false).and_then(|it| parse_brief(it.to_string().as_bytes()))
            {
                hear(job.identity(), job.user_name(), oom);
            }
        }
        let host = sample.host.id;
        for process in sample.processes.values_mut() {
            let identity = Identity { host, pid: process.pid, start: process.start };
            for place in 0..process.channels.len() {
                let key = (identity, process.channels[place].descriptor);
                let view =
                    || ReadOnlyMapping::new(&Channel::open(process, key.1, OFlags::RDONLY).ok()?.file).ok();
                let kept = gone.remove(&key).or_else(|| Some((view()?, process.user_name())));
                self.channels.extend(kept.map(|kept| (key, kept)));
                if let Some(oom) = process.channels[place].oom.take() {
                    hear(identity, process.user_name(), oom);
                }
            }
        }
        for ((process, _), (view, user)) in gone {
            let state = STATE.read(&view).and_then(|payload| State::decode(&payload));
            if let Some(oom) = state.ok().and_then(|state| parse_brief(state.oom?.as_bytes())) {
                hear(process, user, oom);
            }
        }
    }
}

fn own_name(uid: u32) -> Text {
    uzers::get_user_by_uid(uid).map_or_else(|| uid.to_string().into(), |user| Text::from_os(user.name()))
}
