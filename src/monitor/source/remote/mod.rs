//! Another host as a source: its own vramscope, reached through the user's `ssh`.
//!
//! Its samples pass through the model here, like any others. Its actions are carried out there, by
//! `vramscope stream`, and nothing here looks up or signals one of its PIDs. Asking for a sample reconnects,
//! with a growing pause between failures. Asking for an action never does.

mod link;
pub mod list;
mod ssh;
pub mod wire;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use self::link::Link;
pub use self::ssh::{LOGIN_PATH, remote_command};
use self::ssh::{Lost, Retry};
use self::wire::{Reply, Request};
use super::{Scan, Source};
use crate::channel::unix_ms;
use crate::monitor::sample::{HostId, Sample};
use crate::monitor::text::{Text, clip};
use crate::monitor::units::span;

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(300);
/// A host's clock is mentioned from this far out. No figure depends on it, but logs and certificates do.
const CLOCK_TOLERANCE_MS: u64 = 30_000;
/// The most processes, and the most listings, in one sample. More would hold up the screen.
const MOST_PROCESSES: usize = 20_000;

pub struct Remote {
    /// The host's name, as the user gave it.
    pub target: Text,
    pub id: HostId,
    command: String,
    /// How long a sample may take, with the login if there is one.
    timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    link: Option<Arc<Link>>,
    /// Since the last sample.
    failures: u32,
    /// The last failure, and until when it stands without another try.
    pause: Option<(String, Instant)>,
    notes: Vec<String>,
}

pub struct ActionError {
    pub why: String,
    /// The request may have reached the host.
    pub may_be_done: bool,
}

impl Remote {
    /// Connects only when the first sample is asked for.
    pub fn new(target: Text, place: usize, command: String, timeout: Duration) -> Arc<Self> {
        Arc::new(Self { target, id: HostId::Remote(place), command, timeout, state: Mutex::default() })
    }

    /// What is odd about a host that answers all the same, the gravest first.
    pub fn notes(&self) -> Vec<String> {
        self.state.lock().notes.clone()
    }

    /// What to say of it if the caller gives up after this long.
    pub fn silence(&self, time: Duration) -> String {
        let state = self.state.lock();
        match (&state.link, &state.pause) {
            (Some(link), _) => link.silence(time).why,
            (None, Some((why, _))) => why.clone(),
            (None, None) => "no answer in time".into(),
        }
    }

    /// Has the host carry out one step of an action.
    pub fn act<T: DeserializeOwned>(
        &self,
        call: &impl Serialize,
        timeout: Duration,
        is_wanted: impl Fn() -> bool,
    ) -> Result<T, ActionError> {
        let refused = |why: &str| ActionError { why: clip(why, 400), may_be_done: false };
        let unknown = |why: &str| ActionError { why: why.into(), may_be_done: true };
        let link = self.state.lock().link.clone().filter(|link| link.lost().is_none());
        let link = link.ok_or_else(|| refused("it is no longer connected, so nothing was done"))?;
        let done = match link
            .call(Request::Action(json!(call)), timeout, is_wanted)
            .map_err(|lost| unknown(&lost.why))?
        {
            Reply::Refused(why) => return Err(refused(&why)),
            Reply::Done(value) => serde_json::from_value(value).ok(),
            Reply::Sample(_) => None,
        };
        done.ok_or_else(|| unknown("its reply makes no sense"))
    }

    fn ask(&self, scan: Scan) -> Result<Sample, Lost> {
        let (known, asked_ms) = (self.state.lock().link.clone(), unix_ms());
        let restarts = known.is_none();
        let link = known.unwrap_or_else(|| Arc::new(Link::open(ssh::command(&self.target, &self.command))));
        self.state.lock().link = Some(Arc::clone(&link));
        let mut sample = match link.call(Request::Sample(scan), self.timeout, || true)? {
            Reply::Sample(sample) => *sample,
            Reply::Refused(why) => return Err(link.end(Lost::because(clip(&why, 400)))),
            Reply::Done(_) => return Err(link.end(Lost::because("it sent what is not a sample"))),
        };
        let listings: usize = sample.gpus.iter().map(|gpu| gpu.listings().len() + gpu.mig.len()).sum();
        let is_huge = listings.max(sample.processes.len()) > MOST_PROCESSES;
        if let Some(why) = sample.flaw().or(is_huge.then(|| format!("more than {MOST_PROCESSES} processes")))
        {
            return Err(link.end(Lost::because(format!("its sample cannot be used: {why}"))));
        }
        (sample.host.id, sample.host.target, sample.restarts) =
            (self.id, Some(self.target.clone()), restarts);
        sample.processes.values_mut().for_each(|process| process.host = self.id);

        let offsets = [
            (sample.time_ms.saturating_sub(unix_ms()), "ahead"),
            (asked_ms.saturating_sub(sample.time_ms), "behind"),
        ];
        let clock = offsets.into_iter().find(|&(ms, _)| ms >= CLOCK_TOLERANCE_MS);
        let clock = clock.map(|(ms, way)| format!("clock {} {way}", span(ms.saturating_add(5_000))));
        let banner = link.banner().map(|line| format!("login banner: {line}"));
        self.state.lock().notes = clock.into_iter().chain(banner).collect();
        Ok(sample)
    }
}

impl Source for Arc<Remote> {
    /// The cause and the remedy, to follow the host's name. A later sample may succeed.
    type End = String;

    fn sample(&mut self, scan: Scan) -> Result<Sample, String> {
        if let Some((why, _)) = self.state.lock().pause.as_ref().filter(|(_, until)| Instant::now() < *until)
        {
            return Err(why.clone());
        }
        let started = Instant::now();
        let Lost { why, retry } = loop {
            match self.ask(scan) {
                Ok(sample) => {
                    self.state.lock().failures = 0;
                    return Ok(sample);
                }
                Err(lost) if lost.retry == Retry::AtOnce && started.elapsed() < self.timeout / 2 => {
                    self.state.lock().link = None;
                    std::thread::sleep(spread(Duration::from_millis(200) + started.elapsed() / 4));
                }
                Err(lost) => break lost,
            }
        };
        let state = &mut *self.state.lock();
        let growing = Duration::from_secs(1 << state.failures.min(8)).min(LONGEST_PAUSE);
        let pause = if retry == Retry::Seldom { PAUSE_AFTER_REFUSAL } else { growing };
        let pause = Some((why.clone(), Instant::now() + spread(pause)));
        *state = State { failures: state.failures.saturating_add(1), pause, ..State::default() };
        Err(why)
    }
}

/// From half of `pause` to all of it, so that hosts which failed together do not come back together.
fn spread(pause: Duration) -> Duration {
    pause / 1000 * (500 + RandomState::new().hash_one(()) % 500) as u32
}
