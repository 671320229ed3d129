//! `vramscope oom`: lists this user's reports, or prints one. It needs no driver, so it works on a login node.

use std::path::Path;

use serde_json::json;

use super::args::Options;
use super::{Done, Failure, complain, print, print_json};
use crate::channel::reports::PREFIX;
use crate::channel::unix_ms;
use crate::monitor::output::oom;
use crate::monitor::sample::Pid;
use crate::monitor::source::local::reports;
use crate::monitor::text::Text;

pub fn oom(options: &Options, pid: Option<Pid>) -> Done {
    let (directory, stored) = reports::stored().map_err(Failure::Failed)?;
    let is_named = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        pid.is_none_or(|pid| name.starts_with(&format!("{PREFIX}{pid}-")))
    };
    let (mut reports, mut is_damaged) = (Vec::new(), false);
    for (path, report) in stored {
        match report {
            Ok(report) if pid.is_none_or(|pid| pid == report.oom.pid) => reports.push(report),
            Err(why) if is_named(&path) => {
                complain(&format_args!(
                    "the report {} is left out: {}",
                    Text::from_os(&path),
                    Text::from(why)
                ));
                is_damaged = true;
            }
            _ => {}
        }
    }
    reports.sort_by_key(|report| std::cmp::Reverse(report.oom.time_ms));
    reports.truncate(if pid.is_some() { 1 } else { usize::MAX });
    let place = Text::from_os(&directory);
    let remedy = "a job leaves one for its own user, once it is attached as by `vramscope run`";
    match (pid, reports.first()) {
        (Some(_), None) if is_damaged => Err(Failure::Reported),
        (Some(pid), None) => {
            Err(Failure::Failed(format!("{pid} has no out-of-memory report in {place}; {remedy}")))
        }
        _ if options.json => print_json(&json!({"reports": reports})),
        (None, None) => print(&format!("No out-of-memory reports in {place}; {remedy}.\n")),
        (None, Some(_)) => print(&oom::list(&reports, unix_ms())),
        (Some(_), Some(report)) => print(&oom::render(report, unix_ms())),
    }
}
