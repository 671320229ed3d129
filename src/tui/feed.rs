//! Where the screen's looks come from: the machine, or a recording.

use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::trends;
use super::update::Event;
use crate::collect::recording::{Fault, Origin, Reader};
use crate::collect::{Care, Setup};
use crate::model::Watch;
use crate::monitor::{Monitor, interpret};

/// A gap in a recording is played no longer than this.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The demo opens this far in, so that its graphs have something to show.
const DEMO_OPENING: usize = 60;

pub enum Feed {
    Live(Setup),
    Recording { origin: Origin, reader: Reader },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// Look now, as an action has just changed things.
    Refresh,
    Pause(bool),
    /// Whether to look for the workers of living jobs.
    Workers(bool),
    /// Move by this many samples in a recording.
    Seek(isize),
}

/// The feed's ends of the channels to the screen. Its methods return `None` once the screen has gone.
pub struct Line {
    pub events: SyncSender<Event>,
    pub controls: Receiver<Control>,
    pub interval: Option<Duration>,
}

impl Line {
    pub fn run(&self, feed: Feed, monitor: &OnceLock<Monitor>) -> Option<()> {
        match feed {
            Feed::Live(setup) => match Monitor::start(setup) {
                Ok(started) => self.watch(monitor.get_or_init(|| started)),
                Err(no_driver) => self.send(Event::NoDriver(no_driver)),
            },
            Feed::Recording { origin, reader } => {
                Player { line: self, origin, reader, watch: Watch::default(), position: 0 }.play()
            }
        }
    }

    fn send(&self, event: Event) -> Option<()> {
        self.events.send(event).ok()
    }

    /// A control, or `Some(None)` when the time is up.
    fn wait(&self, time: Duration) -> Option<Option<Control>> {
        match self.controls.recv_timeout(time) {
            Err(RecvTimeoutError::Disconnected) => None,
            control => Some(control.ok()),
        }
    }

    fn watch(&self, monitor: &Monitor) -> Option<()> {
        let mut care = Care::Routine;
        loop {
            let started = Instant::now();
            self.send(Event::Look(Arc::new(monitor.look(care))))?;
            let rest = self.interval.unwrap_or(Duration::from_secs(1)).saturating_sub(started.elapsed());
            if let Some(Control::Workers(wanted)) = self.wait(rest)? {
                care = if wanted { Care::WithWorkers } else { Care::Routine };
            }
        }
    }
}

struct Player<'a> {
    line: &'a Line,
    origin: Origin,
    reader: Reader,
    watch: Watch,
    /// How many samples have been read.
    position: usize,
}

impl Player<'_> {
    fn play(&mut self) -> Option<()> {
        let opening = if matches!(self.origin, Origin::Demo) { DEMO_OPENING } else { 1 };
        let (mut is_paused, mut pace) = (false, self.advance_to(opening)?);
        if self.position == 0 {
            return self.line.send(Event::Quit);
        }
        loop {
            let time =
                pace.filter(|_| !is_paused).map_or(Duration::MAX, |pace| self.line.interval.unwrap_or(pace));
            match self.line.wait(time)? {
                Some(Control::Pause(paused)) => is_paused = paused,
                Some(Control::Seek(by)) => {
                    pace = self.seek(self.position.saturating_add_signed(by).max(1))?
                }
                Some(Control::Refresh | Control::Workers(_)) => {}
                None => pace = self.advance_to(self.position + 1)?,
            }
            if pace.is_none() && matches!(self.origin, Origin::Demo) {
                pace = self.seek(opening)?;
            }
        }
    }

    /// Shows every sample up to `target`. Returns the recorded pace, or `Some(None)` at the end.
    fn advance_to(&mut self, target: usize) -> Option<Option<Duration>> {
        let mut pace = Duration::from_secs(1);
        while self.position < target {
            let sample = match self.reader.next() {
                Some(Ok(sample)) => sample,
                Some(Err(fault)) => return self.end(Some(fault)),
                None => return self.end((self.position == 0).then_some(Fault::Empty)),
            };
            self.position += 1;
            if let Some(before) = self.watch.last_uptime_ms() {
                pace = Duration::from_millis(sample.uptime_ms.saturating_sub(before)).min(LONGEST_PAUSE);
            }
            self.line.send(Event::Look(Arc::new(interpret(&mut self.watch, sample))))?;
        }
        Some(Some(pace))
    }

    fn end(&self, fault: Option<Fault>) -> Option<Option<Duration>> {
        self.line.send(Event::RecordingEnded(fault)).map(|()| None)
    }

    /// Going back reads the file again, which keeps memory constant however long it is.
    fn seek(&mut self, target: usize) -> Option<Option<Duration>> {
        if target < self.position {
            self.reader = match self.origin.open() {
                Ok(reader) => reader,
                Err(fault) => return self.end(Some(fault)),
            };
            self.watch = Watch::default();
            self.position = self.reader.pass_over(target.saturating_sub(trends::LENGTH));
            self.line.send(Event::Rewound)?;
        }
        self.advance_to(target)
    }
}
