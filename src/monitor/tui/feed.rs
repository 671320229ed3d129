//! Where the screen's looks come from: the machine, or a recording.
//!
//! It runs on a thread of its own, sends each look as an event, and is steered by `Control`s. A
//! recording is read as it is played, so memory does not depend on its length.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::state::{Control, Effect};
use super::trends;
use super::update::Event;
use crate::monitor::action::pipeline::{Host, Pipeline, Policy};
use crate::monitor::source::local::Setup;
use crate::monitor::source::monitor::Monitor;
use crate::monitor::source::recording::{Origin, Reader, RecordingError};
use crate::monitor::source::{Scan, ticks};

const USUAL_PACE: Duration = Duration::from_secs(1);
/// A gap in a recording is played no longer than this.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The demo opens this far in, so that its graphs have something to show.
const DEMO_OPENING: usize = 96;

pub enum Feed {
    Live(Setup),
    Recording { origin: Origin, reader: Reader },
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
    pub fn run(&self, feed: Feed, policy: Policy, pipeline: &OnceLock<Arc<Pipeline>>) -> Result<(), Closed> {
        match feed {
            Feed::Live(setup) => match Monitor::start(setup).map(Arc::new) {
                Ok(monitor) => {
                    pipeline
                        .get_or_init(|| Arc::new(Pipeline::new(Host::Local(Arc::clone(&monitor)), policy)));
                    self.watch(&monitor)
                }
                Err(no_driver) => self.send(Event::NoDriver(no_driver)),
            },
            Feed::Recording { origin, reader } => {
                Player { link: self, origin, recording: Monitor::of(reader), position: 0, pace: None }.play()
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
        let scan = Cell::new(Scan::Routine);
        let wait = |rest| {
            let control = self.wait(rest);
            if let Ok(Some(Control::Workers(wanted))) = control {
                scan.set(if wanted { Scan::WithWorkers } else { Scan::Routine });
            }
            control.is_ok()
        };
        let mut ticks = ticks(self.interval.unwrap_or(USUAL_PACE), wait);
        ticks.try_for_each(|()| self.send(Event::Look(Arc::new(monitor.look(scan.get())))))
    }
}

struct Player<'a> {
    link: &'a Link,
    origin: Origin,
    recording: Monitor<Reader>,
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
            return self.link.send(Event::Demand(Effect::Quit));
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
            let look = match self.recording.next_look(Scan::Routine) {
                Ok(look) => look,
                Err(fault) => {
                    return self.end(fault.or((self.position == 0).then_some(RecordingError::Empty)));
                }
            };
            self.position += 1;
            match look.model.elapsed_ms {
                Some(gap) => self.pace = Some(Duration::from_millis(gap).min(LONGEST_PAUSE)),
                None => self.link.send(Event::Rewound)?,
            }
            self.link.send(Event::Look(Arc::new(look)))?;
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
            let mut reader = match self.origin.open() {
                Ok(reader) => reader,
                Err(fault) => return self.end(Some(fault)),
            };
            self.position = reader.pass_over(target.saturating_sub(trends::LENGTH));
            self.recording = Monitor::of(reader);
        }
        self.advance_to(target)
    }
}
