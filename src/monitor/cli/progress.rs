//! Shows on the terminal how far a watch over orphans has come, on one line that is erased at the end.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::sync::{Mutex, PoisonError};

use crate::monitor::model::Look;
use crate::monitor::model::orphans::Orphans;
use crate::monitor::source::monitor::{Monitor, Progress};
use crate::monitor::text::count;
use crate::monitor::units::span;

const CELLS: usize = 20;

/// A look at this host, after watching the orphans that `is_wanted`.
pub fn watched_look(monitor: &Monitor, is_wanted: impl Fn(&Look, &Orphans) -> bool) -> Look {
    let line = WatchLine::new();
    let look = monitor.watched_look(is_wanted, |progress| line.show(0, progress));
    line.erase();
    look
}

pub struct WatchLine {
    /// By host. `None` if nothing is to be shown, or nothing more.
    hosts: Mutex<Option<BTreeMap<usize, Progress>>>,
}

impl WatchLine {
    pub fn new() -> Self {
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self { hosts: Mutex::new((std::io::stderr().is_terminal() && !is_dumb).then(BTreeMap::new)) }
    }

    /// `host` is its place in `--hosts`, or 0.
    pub fn show(&self, host: usize, progress: Progress) {
        let Some(hosts) = &mut *self.hosts.lock().unwrap_or_else(PoisonError::into_inner) else { return };
        hosts.insert(host, progress);
        let who = count(hosts.values().map(|each| each.processes).sum(), "orphan");
        let Progress { left, total, .. } = progress;
        let done = CELLS - ((left.div_duration_f64(total).min(1.0) * CELLS as f64) as usize);
        let left = span((left.as_millis() as u64).next_multiple_of(1_000));
        write(&format!(
            "Watching {who} for work [{}{}] {left} left",
            "#".repeat(done),
            "-".repeat(CELLS - done)
        ));
    }

    pub fn erase(&self) {
        if self
            .hosts
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
            .is_some_and(|hosts| !hosts.is_empty())
        {
            write("");
        }
    }
}

fn write(line: &str) {
    // The command goes on without its progress.
    let _ = write!(std::io::stderr(), "\r\x1b[K{line}");
}
