//! Shows on the terminal how far a wait has come, on one line that is erased at the end.

use std::io::Write;

use parking_lot::Mutex;

use super::output::can_redraw;
use crate::monitor::model::Look;
use crate::monitor::model::orphans::Orphans;
use crate::monitor::output::bar;
use crate::monitor::source::monitor::{Monitor, Progress};
use crate::monitor::text::count;

/// What is shown. `None` if nothing is to be, or nothing more.
pub struct ProgressLine(Mutex<Option<String>>);

impl ProgressLine {
    pub fn new() -> Self {
        Self(Mutex::new(can_redraw(std::io::stderr()).then(String::new)))
    }

    pub fn show(&self, text: String) {
        if let Some(shown) = self.0.lock().as_mut().filter(|shown| **shown != text) {
            // The command goes on without its progress.
            let _ = write!(std::io::stderr(), "\r\x1b[K{text}");
            *shown = text;
        }
    }

    pub fn erase(&self) {
        self.show(String::new());
        *self.0.lock() = None;
    }

    pub fn show_watch(&self, Progress { processes, left, total }: Progress) {
        self.show(format!("Watching {} for work {}", count(processes, "orphan"), bar::progress(left, total)));
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        self.erase();
    }
}

/// A look at this host, after watching the orphans that `is_wanted`.
pub fn watched_look(monitor: &Monitor, is_wanted: impl Fn(&Look, &Orphans) -> bool) -> Look {
    let line = ProgressLine::new();
    monitor.watched_look(is_wanted, |progress| line.show_watch(progress))
}
