//! `vramscope for-job`, which a job's native part runs with no standard streams. Only its exit status is heard.

use std::time::Duration;

use rustix::fs::OFlags;

use super::args::ForJob;
use super::{Done, Failure};
use crate::monitor::action::make_room::make_room;
use crate::monitor::source::local::{reports, sharers};
use crate::monitor::units::Bytes;

pub fn for_job(task: &ForJob) -> Done {
    let (ForJob::Report { pid } | ForJob::Room { pid, .. }) = *task;
    let (job, ledger) = sharers::caller(pid, OFlags::RDWR)
        .ok_or_else(|| Failure::Usage("only a job's native part runs this command".into()))?;
    let is_done = match *task {
        ForJob::Report { .. } => reports::write_fatal(job, &ledger).is_some(),
        ForJob::Room { device, bytes, wait_ms, .. } => {
            make_room(job, &ledger, device, Bytes(bytes), Duration::from_millis(wait_ms))
        }
    };
    if is_done { Ok(()) } else { Err(Failure::Reported) }
}
