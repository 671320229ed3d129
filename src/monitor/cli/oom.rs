//! `vramscope oom`: lists this user's reports, or prints one of them or of a file's. It needs no driver, so it works on a login node.

use std::collections::BTreeSet;
use std::path::Path;

use itertools::Itertools;
use serde_json::json;

use super::args::{Options, as_pid};
use super::{Done, Failure, complain, print, print_json};
use crate::channel::reports::PREFIX;
use crate::channel::unix_ms;
use crate::monitor::output::oom;
use crate::monitor::sample::Pid;
use crate::monitor::sample::oom::Report;
use crate::monitor::source::local::reports;
use crate::monitor::text::Text;

pub fn oom(options: &Options, which: Option<&Path>, job: Option<&str>, from: Option<&str>) -> Done {
    let is_chosen = |report: &Report| {
        from.is_none_or(|host| is_from(report, host)) && job.is_none_or(|id| is_of_job(report, id))
    };
    let of_job = job.map(|id| format!(" of job {}", Text::from(id))).unwrap_or_default();
    let of_host = from.map(|host| format!(" from {}", Text::from(host))).unwrap_or_default();
    let pid = which.and_then(as_pid);
    match which {
        Some(file) if pid.is_none() => sent(options, file, &is_chosen, &(of_job + &of_host)),
        _ => own(options, pid, &is_chosen, &(of_job + &of_host)),
    }
}

/// `chosen` words the condition that `is_chosen` tests.
fn sent(options: &Options, file: &Path, is_chosen: &dyn Fn(&Report) -> bool, chosen: &str) -> Done {
    let name = Text::from_os(file);
    let mut reports =
        reports::sent(file).map_err(|why| Failure::Failed(format!("{name} {}", Text::from(why))))?;
    reports.retain(is_chosen);
    if reports.is_empty() {
        return Err(Failure::Failed(format!("{name} holds no out-of-memory report{chosen}")));
    }
    if options.json {
        return print_json(&json!({"reports": reports}));
    }
    let this_host = this_host();
    print(&reports.iter().map(|report| oom::render(report, &this_host, unix_ms())).join("\n"))
}

fn this_host() -> Text {
    Text::from_os(&*rustix::system::uname().nodename().to_string_lossy())
}

fn own(options: &Options, pid: Option<Pid>, is_chosen: &dyn Fn(&Report) -> bool, chosen: &str) -> Done {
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
    reports.extend(pid.and_then(reports::of_running));
    reports.sort_by_key(|report| std::cmp::Reverse(report.oom.time_ms));
    reports.retain(is_chosen);
    let this_host = this_host();
    if pid.is_some() {
        keep_latest(&mut reports, &this_host);
    }
    let place = Text::from_os(&directory);
    let remedy = "a job leaves one for its own user, once it is attached as by `vramscope run`";
    match (pid, reports.first()) {
        (Some(_), None) if is_damaged => Err(Failure::Reported),
        (Some(pid), None) => {
            Err(Failure::Failed(format!("{pid} has no out-of-memory report{chosen} in {place}; {remedy}")))
        }
        _ if options.json => print_json(&json!({"reports": reports})),
        (None, None) => print(&format!("No out-of-memory reports{chosen} in {place}; {remedy}.\n")),
        (None, Some(_)) => print(&oom::list(&reports, unix_ms())),
        (Some(pid), Some(_)) if reports.len() > 1 => print(&oom::list_of_hosts(pid, &reports, unix_ms())),
        (Some(_), Some(report)) => print(&oom::render(report, &this_host, unix_ms())),
    }
}

fn is_of_job(report: &Report, id: &str) -> bool {
    let task = report.slurm_task.as_deref();
    [report.slurm_job.as_deref(), task, task.and_then(|task| task.split('_').next())].contains(&Some(id))
}

/// A host may be named without its domain.
fn is_from(report: &Report, host: &str) -> bool {
    let names = [&*report.host, report.host.split('.').next().unwrap_or_default()];
    names.iter().any(|name| name.eq_ignore_ascii_case(host))
}

/// Of one PID's reports, newest first, leaves this host's latest, or failing that each other host's.
fn keep_latest(reports: &mut Vec<Report>, this_host: &Text) {
    let has_own = reports.iter().any(|report| report.host == *this_host);
    let mut hosts = BTreeSet::new();
    reports.retain(|report| (report.host == *this_host || !has_own) && hosts.insert(report.host.clone()));
}
