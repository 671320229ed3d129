//! Where the screen's looks come from: this host, another, or a recording.
//!
//! Each feed runs on a thread of its own, so none can hold up another or the keyboard. A recording is read as it is
//! played, so memory does not depend on its length.

use std::cell::Cell;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::state::{Access, Connection, Control, Effect, State};
use super::theme::Theme;
use super::update::Event;
use super::{Settings, trends};
use crate::monitor::action::pipeline::{Host, Pipeline, Policy};
use crate::monitor::output::selection::Selection;
use crate::monitor::source::local::Setup;
use crate::monitor::source::monitor::Monitor;
use crate::monitor::source::recording::{Origin, Reader, RecordingError};
use crate::monitor::source::remote::Remote;
use crate::monitor::source::{Scan, ticks};

pub const USUAL_PACE: Duration = Duration::from_secs(1);
/// Longer than any step of an action takes with the usual timeouts. A dead connection is noticed much sooner.
const STEP_TIMEOUT: Duration = Duration::from_secs(120);
/// A gap in a recording is played no longer than this.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The demo opens this far in, so that its graphs have something to show.
const DEMO_OPENING: usize = 96;

pub enum Feed {
    Live(Setup),
    Remote(Arc<Remote>),
    Recording { origin: Origin, reader: Reader },
}

/// The screen's hold on a feed that is running.
pub struct Running {
    pub controls: Sender<Control>,
    /// It stays empty for a recording, so that no action can run there.
    pub pipeline: Arc<OnceLock<Pipeline>>,
}

/// The screen has gone, and so the feed stops.
struct Closed;

/// The feed's ends of the channels to the screen.
struct Link {
    place: usize,
    events: SyncSender<Event>,
    controls: Receiver<Control>,
    interval: Option<Duration>,
}

impl Feed {
    pub(super) fn first_state(&self, is_readonly: bool, theme: Theme, selection: Selection) -> State {
        let mut state =
            State::new(if is_readonly { Access::ReadOnly } else { Access::Full }, theme, selection);
        match self {
            Self::Live(_) => {}
            Self::Remote(remote) => {
                state.connection = Some(Connection { target: remote.target.clone(), trouble: None })
            }
            Self::Recording { origin, reader } => {
                state.access = Access::Recording {
                    name: origin.name(),
                    note: reader.note.clone(),
                    is_demo: matches!(origin, Origin::Demo),
                }
            }
        }
        state
    }

    pub(super) fn start(self, place: usize, settings: &Settings, events: SyncSender<Event>) -> Running {
        let ((controls, steered), pipeline, policy) = (mpsc::channel(), Arc::default(), settings.policy);
        let (link, shared) =
            (Link { place, events, controls: steered, interval: settings.interval }, Arc::clone(&pipeline));
        std::thread::spawn(move || link.run(self, policy, &shared));
        Running { controls, pipeline }
    }
}

impl Link {
    fn run(&self, feed: Feed, policy: Policy, pipeline: &OnceLock<Pipeline>) -> Result<(), Closed> {
        match feed {
            Feed::Live(setup) => match Monitor::start(setup).map(Arc::new) {
                Ok(monitor) => {
                    pipeline.get_or_init(|| Pipeline::new(Host::Local(Arc::clone(&monitor)), policy));
                    self.watch(|scan| self.send(Event::Look(Arc::new(monitor.look(scan)))))
                }
                Err(no_driver) => self.send(Event::NoDriver(no_driver)),
            },
            Feed::Remote(remote) => {
                let timeout = STEP_TIMEOUT + policy.timeout.unwrap_or_default();
                pipeline.get_or_init(|| Pipeline::new(Host::Remote(Arc::clone(&remote), timeout), policy));
                let (monitor, mut notes) = (Monitor::of(Arc::clone(&remote)), Vec::new());
                self.watch(|scan| match monitor.next_look(scan) {
                    Err(why) => self.send(Event::Lost(why)),
                    Ok(look) => {
                        if look.model.elapsed_ms.is_none() {
                            self.send(Event::Rewound)?;
                        }
                        if std::mem::replace(&mut notes, remote.notes()) != notes {
                            self.send(Event::Notes(notes.clone()))?;
                        }
                        self.send(Event::Look(Arc::new(look)))
                    }
                })
            }
            Feed::Recording { origin, reader } => {
                if let Origin::Demo = origin {
                    pipeline.get_or_init(|| Pipeline::new(Host::Demo, policy));
                }
                Player { link: self, origin, recording: Monitor::of(reader), position: 0, pace: None }.play()
            }
        }
    }

    fn send(&self, event: Event) -> Result<(), Closed> {
        self.events.send(Event::Host(self.place, Box::new(event))).map_err(|_| Closed)
    }

    /// A control, or `None` when the time is up.
    fn wait(&self, time: Duration) -> Result<Option<Control>, Closed> {
        match self.controls.recv_timeout(time) {
            Err(RecvTimeoutError::Disconnected) => Err(Closed),
            control => Ok(control.ok()),
        }
    }

    fn watch(&self, mut look: impl FnMut(Scan) -> Result<(), Closed>) -> Result<(), Closed> {
        let scan = Cell::new(Scan::Routine);
        let wait = |rest| {
            let control = self.wait(rest);
            if let Ok(Some(Control::Workers(wanted))) = control {
                scan.set(if wanted { Scan::WithWorkers } else { Scan::Routine });
            }
            control.is_ok()
        };
        ticks(self.interval.unwrap_or(USUAL_PACE), wait).try_for_each(|()| look(scan.get()))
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
        self.advance_to(if matches!(self.origin, Origin::Demo) { DEMO_OPENING } else { 1 })?;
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
