//! `vramscope doctor`: the findings, and an exit code that says whether any is a problem.

use std::time::Duration;

use super::args::Options;
use super::progress::watched_look;
use super::view::require_gpus;
use super::{Done, conclude, print, print_json};
use crate::monitor::model::Severity;
use crate::monitor::output::selection::Selection;
use crate::monitor::output::{json, table};
use crate::monitor::source::{Scan, ticks_for};

pub fn doctor(options: &Options, watch: Option<Duration>, selection: &Selection) -> Done {
    let monitor = options.monitor()?;
    for () in ticks_for(watch.unwrap_or_default(), options.pace()) {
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
