//! The commands that explain: `doctor` and `holders`.

use std::time::{Duration, Instant};

use super::args::{Holders, Options};
use super::view::require_gpus;
use super::{Done, conclude, job, print, print_json};
use crate::monitor::action::holders;
use crate::monitor::model::{Look, Severity};
use crate::monitor::output::selection::Selection;
use crate::monitor::output::{self, json, table};
use crate::monitor::source::{Scan, sleep, ticks};

pub fn doctor(options: &Options, watch: Option<Duration>, selection: &Selection) -> Done {
    let monitor = options.monitor()?;
    let until = Instant::now() + watch.unwrap_or_default();
    let left = || until.saturating_duration_since(Instant::now());
    let ticks = ticks(options.pace(), |rest| sleep(rest.min(left())));
    for () in ticks.take_while(|()| !left().is_zero()) {
        require_gpus(selection, &monitor.look(Scan::Routine))?;
    }
    let look = monitor.settled_look();
    require_gpus(selection, &look)?;
    let printed = if options.json {
        print_json(&json::document(&look, selection))
    } else {
        print(&table::diagnosis(&look, selection))
    };
    conclude(printed, selection.findings(&look).all(|finding| finding.severity != Severity::Problem))
}

pub fn holders(options: &Options, request: &Holders) -> Done {
    let ask = |look: &Look, pid| holders::ask(look, pid, request.garbage, options.timeout, || true);
    job::ask(options, request.pid, ask, |pid, found| output::holders::render(pid, found, request.expand))
}
