//! The commands that explain: `doctor` and `holders`.

use std::time::{Duration, Instant};

use super::args::{Holders, Options};
use super::view::require_gpus;
use super::{Done, Failure, conclude, print, print_json};
use crate::monitor::action::holders;
use crate::monitor::model::Severity;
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
    let look = options.monitor()?.look(Scan::Routine);
    let found = holders::ask(&look, request.pid, request.garbage, options.timeout, || true)
        .map_err(Failure::Failed)?;
    if options.json {
        print_json(&found)
    } else {
        print(&output::holders::render(request.pid, &found, request.expand))
    }
}
