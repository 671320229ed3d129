//! The commands that explain: `doctor` and `holders`.

use std::cell::RefCell;
use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::args::{Holders, Options};
use super::progress::watched_look;
use super::view::require_gpus;
use super::{Done, conclude, job, print, print_json};
use crate::monitor::action::holders::{self, Question};
use crate::monitor::channel::replies::Report;
use crate::monitor::model::{Look, Severity};
use crate::monitor::output::selection::Selection;
use crate::monitor::output::{self, json, table};
use crate::monitor::sample::Pid;
use crate::monitor::source::{Scan, sleep, ticks};

pub fn doctor(options: &Options, watch: Option<Duration>, selection: &Selection) -> Done {
    let monitor = options.monitor()?;
    let until = Instant::now() + watch.unwrap_or_default();
    let left = || until.saturating_duration_since(Instant::now());
    let ticks = ticks(options.pace(), |rest| sleep(rest.min(left())));
    for () in ticks.take_while(|()| !left().is_zero()) {
        require_gpus(selection, &monitor.look(Scan::Routine))?;
    }
    let look = watched_look(&monitor, |look, orphans| selection.shows_orphans(look, orphans));
    require_gpus(selection, &look)?;
    let printed = if options.json {
        print_json(&json::document(&look, selection))
    } else {
        print(&table::diagnosis(&look, selection))
    };
    conclude(printed, selection.findings(&look).all(|finding| finding.severity != Severity::Problem))
}

pub fn holders(options: &Options, request: &Holders) -> Done {
    // Ranks whose answers agree are shown once, with the longest of their pauses.
    let longest = AtomicU64::new(0);
    let ask = |look: &Look, pid| {
        let found = ask(look, pid, options, request)?;
        longest.fetch_max(found.held_ms.unwrap_or_default(), Ordering::Relaxed);
        Ok(found)
    };
    job::ask(options, request.pid, ask, |pid, found| {
        let held_ms = found.held_ms.map(|_| longest.load(Ordering::Relaxed));
        output::holders::render(pid, &Report { held_ms, ..found.clone() }, request.expand)
    })
}

fn ask(look: &Look, pid: Pid, options: &Options, request: &Holders) -> Result<Report, String> {
    let Some(over) = request.growth else {
        let question = if request.garbage { Question::WithGarbage } else { Question::Holders };
        return holders::ask(look, pid, question, options.timeout, || true);
    };
    let (started, shown) = (Instant::now(), RefCell::new(String::new()));
    let show = |text: String| {
        if *shown.borrow() != text && std::io::stderr().is_terminal() {
            let _ = write!(std::io::stderr(), "\r\x1b[K{text}");
        }
        shown.replace(text);
        true
    };
    let question = Question::Growth { over, lines: request.lines };
    let progress = || show(output::holders::progress(started.elapsed(), over));
    let found = holders::ask(look, pid, question, options.timeout, progress);
    show(String::new());
    found
}
