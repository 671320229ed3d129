//! Runs the feed and the actions, each on a thread of its own.
//!
//! Both report through the screen's one channel, so the screen never waits for a driver or a job.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::feed::{Feed, Link};
use super::state::{Control, Task};
use super::update::Event;
use crate::monitor::output::selection::Selection;
use crate::monitor::source::monitor::Monitor;

#[derive(Clone, Debug)]
pub struct Settings {
    /// `None` is a second when live, and the recorded pace in a replay.
    pub interval: Option<Duration>,
    pub readonly: bool,
    pub job_timeout: Option<Duration>,
    pub selection: Selection,
    pub ascii: bool,
    pub mouse: bool,
}

pub struct Workers {
    /// Stays empty in a replay, so that no task can run there.
    monitor: Arc<OnceLock<Monitor>>,
    events: SyncSender<Event>,
    controls: Sender<Control>,
    job_timeout: Option<Duration>,
    /// The ticket of the task that the screen is waiting for, or 0.
    awaited: Arc<AtomicU64>,
}

impl Workers {
    pub fn start(feed: Feed, settings: Settings, events: SyncSender<Event>) -> Self {
        let (controls, steered) = mpsc::channel();
        let monitor = Arc::new(OnceLock::new());
        let link = Link { events: events.clone(), controls: steered, interval: settings.interval };
        let shared = Arc::clone(&monitor);
        std::thread::spawn(move || link.run(feed, &shared));
        Self { monitor, events, controls, job_timeout: settings.job_timeout, awaited: Arc::default() }
    }

    pub fn steer(&self, control: Control) {
        // A feed that has ended has said why.
        let _ = self.controls.send(control);
    }

    pub fn work(&self, ticket: u64, task: Task) {
        let (monitor, events, timeout) = (Arc::clone(&self.monitor), self.events.clone(), self.job_timeout);
        let awaited = Arc::clone(&self.awaited);
        awaited.store(ticket, Ordering::Relaxed);
        std::thread::spawn(move || {
            let is_wanted = || awaited.load(Ordering::Relaxed) == ticket;
            events.send(Event::Finished(ticket, task.perform(monitor.get()?, timeout, is_wanted))).ok()
        });
    }

    /// Tells the task under way, if there is one, that nobody is waiting for it.
    pub fn cancel(&self) {
        self.awaited.store(0, Ordering::Relaxed);
    }
}
