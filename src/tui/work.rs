//! Runs the feed and the actions, each on a thread of its own.

use std::sync::mpsc::{self, Sender, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Settings;
use super::feed::{Control, Feed, Link};
use super::task::Task;
use super::update::Event;
use crate::monitor::Monitor;

pub struct Workers {
    /// Stays empty in a replay, so that no task can run there.
    monitor: Arc<OnceLock<Monitor>>,
    events: SyncSender<Event>,
    controls: Sender<Control>,
    job_patience: Option<Duration>,
}

impl Workers {
    pub fn start(feed: Feed, settings: Settings, events: SyncSender<Event>) -> Self {
        let (controls, steered) = mpsc::channel();
        let monitor = Arc::new(OnceLock::new());
        let link = Link { events: events.clone(), controls: steered, interval: settings.interval };
        let shared = Arc::clone(&monitor);
        std::thread::spawn(move || link.run(feed, &shared));
        Self { monitor, events, controls, job_patience: settings.job_patience }
    }

    pub fn steer(&self, control: Control) {
        // A feed that has ended has said why.
        let _ = self.controls.send(control);
    }

    pub fn work(&self, ticket: u64, task: Task) {
        let (monitor, events, patience) = (Arc::clone(&self.monitor), self.events.clone(), self.job_patience);
        std::thread::spawn(move || {
            events.send(Event::Finished(ticket, task.perform(monitor.get()?, patience))).ok()
        });
    }
}
