//! Where the screen's looks come from: the machine, or a recording.

use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::trends;
use super::update::Event;
use crate::monitor::model::Watch;
use crate::monitor::source::local::{Scan, Setup};
use crate::monitor::source::monitor::{Monitor, interpret};
use crate::monitor::source::recording::{Origin, Reader, RecordingError};

const USUAL_PACE: Duration = Duration::from_secs(1);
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

/// The screen has gone, and so the feed stops.
pub struct Closed;

/// The feed's ends of the channels to the screen.
pub struct Link {
    pub events: SyncSender<Event>,
    pub controls: Receiver<Control>,
    pub interval: Option<Duration>,
}

impl Link {
    pub fn run(&self, feed: Feed, monitor: &OnceLock<Monitor>) -> Result<(), Closed> {
        match feed {
            Feed::Live(setup) => match Monitor::start(setup) {
                Ok(started) => self.watch(monitor.get_or_init(|| started)),
                Err(no_driver) => self.send(Event::NoDriver(no_driver)),
            },
            Feed::Recording { origin, reader } => {
                Player { link: self, origin, reader, watch: Watch::default(), position: 0, pace: None }.play()
            }
        }
    }

    fn send(&self, event: Event) -> Result<(), Closed> {
        self.events.send(event).map_err(|_| Closed)
    }

    /// A control, or `None` when the time is up.
    fn wait(&self, time: Duration) -> Result<Option<Control>, Closed> {
        match self.controls.recv_timeout(time) {
            Err(RecvTimeoutError::Disconnected) => Err(Closed),
            control => Ok(control.ok()),
        }
    }

    fn watch(&self, monitor: &Monitor) -> Result<(), Closed> {
        let mut scan = Scan::Routine;
        loop {
            let started = Instant::now();
            self.send(Event::Look(Arc::new(monitor.look(scan))))?;
            let rest = self.interval.unwrap_or(USUAL_PACE).saturating_sub(started.elapsed());
            if let Some(Control::Workers(wanted)) = self.wait(rest)? {
                scan = if wanted { Scan::WithWorkers } else { Scan::Routine };
            }
        }
    }
}

struct Player<'a> {
    link: &'a Link,
    origin: Origin,
    reader: Reader,
    watch: Watch,
    /// How many samples have been read.
    position: usize,
    /// The recorded time between the last two of them. `None` at the end.
    pace: Option<Duration>,
}

impl Player<'_> {
    fn play(&mut self) -> Result<(), Closed> {
        let is_demo = matches!(self.origin, Origin::Demo);
        let opening = if is_demo { DEMO_OPENING } else { 1 };
        self.advance_to(opening)?;
        if self.position == 0 {
            return self.link.send(Event::Quit);
        }
        let mut is_paused = false;
        loop {
            let time = match self.pace {
                Some(pace) if !is_paused => self.link.interval.unwrap_or(pace),
                _ => Duration::MAX,
            };
            match self.link.wait(time)? {
                Some(Control::Pause(paused)) => {
                    is_paused = paused;
                    // A seek may have reached the end during the pause.
                    if !paused && self.pace.is_none() {
                        self.end(None)?;
                    }
                }
                Some(Control::Seek(by)) => self.seek(self.position.saturating_add_signed(by).max(1))?,
                Some(Control::Refresh | Control::Workers(_)) => {}
                None => self.advance_to(self.position + 1)?,
            }
            if is_demo && self.pace.is_none() {
                self.seek(opening)?;
            }
        }
    }

    /// Shows every sample up to `target`.
    fn advance_to(&mut self, target: usize) -> Result<(), Closed> {
        self.pace = Some(USUAL_PACE);
        while self.position < target {
            let sample = match self.reader.next() {
                Some(Ok(sample)) => sample,
                Some(Err(fault)) => return self.end(Some(fault)),
                None => return self.end((self.position == 0).then_some(RecordingError::Empty)),
            };
            self.position += 1;
            if self.reader.has_restarted {
                self.watch = Watch::default();
                self.link.send(Event::Rewound)?;
            }
            if let Some(before) = self.watch.last_uptime_ms() {
                let gap = Duration::from_millis(sample.uptime_ms.saturating_sub(before));
                self.pace = Some(gap.min(LONGEST_PAUSE));
            }
            self.link.send(Event::Look(Arc::new(interpret(&mut self.watch, sample))))?;
        }
        Ok(())
    }

    fn end(&mut self, fault: Option<RecordingError>) -> Result<(), Closed> {
        self.pace = None;
        self.link.send(Event::RecordingEnded(fault))
    }

    /// Going back reads the file again, which keeps memory constant however long it is.
    fn seek(&mut self, target: usize) -> Result<(), Closed> {
        if target < self.position {
            if !self.origin.can_reopen() {
                return Ok(());
            }
            self.reader = match self.origin.open() {
                Ok(reader) => reader,
                Err(fault) => return self.end(Some(fault)),
            };
            self.watch = Watch::default();
            self.position = self.reader.pass_over(target.saturating_sub(trends::LENGTH));
            self.link.send(Event::Rewound)?;
        }
        self.advance_to(target)
    }
}
