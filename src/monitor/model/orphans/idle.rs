//! Whether leftovers have been idle for long enough. Work done by a process's descendants is its work.

use std::collections::BTreeSet;

use super::Doubt;
use crate::monitor::model::{Model, Row};
use crate::monitor::sample::{Pid, PoolStats, Process};

/// A job that has come back from a pause may be in another. It is given half as long again, up to this.
const LONGEST_PAUSE_MS: u64 = 600_000;
/// A job that has worked for this long since its last pause does not work in bursts.
const LONGEST_BURST_MS: u64 = 60_000;

/// `None` if these processes and all their descendants are idle, and have been for long enough.
pub fn doubt(model: &Model, pids: &BTreeSet<Pid>) -> Option<Doubt> {
    let sample = &model.sample;
    let is_included = |process: &&Process| pids.contains(&process.pid) || sample.descends_from(process, pids);
    let all = sample.processes.values().filter(is_included);
    let all: Vec<&Process> = all.filter(|process| !process.exiting && !process.has_ended()).collect();
    let needed_ms = sample.host.idle_time_ms;

    let working = || {
        let is_working = |process: &&&Process| {
            let past = model.past(process.pid);
            past.has_worked && past.idle_ms < needed_ms.max(wait_after(past.pause_ms))
        };
        let worker = all.iter().filter(is_working).min_by_key(|process| model.past(process.pid).idle_ms)?;
        Some(Doubt::Working { pid: worker.pid, ago_ms: model.past(worker.pid).idle_ms })
    };
    let may_compute =
        |row: &Row| row.sm.is_none() && model.gpu(row.gpu).is_none_or(|gpu| gpu.utilization != Some(0));
    let mut rows = all.iter().flat_map(|process| model.rows_of(process.pid));
    let watched_ms = all.iter().map(|process| model.past(process.pid).idle_ms).min().unwrap_or(0);
    let left_ms = needed_ms.saturating_sub(watched_ms);
    working()
        .or_else(|| rows.any(may_compute).then_some(Doubt::UnknownUtilization))
        .or_else(|| all.iter().find_map(|process| between_bursts(process, left_ms)))
        .or((left_ms > 0).then_some(Doubt::Unwatched { left_ms }))
}

fn wait_after(pause_ms: u64) -> u64 {
    pause_ms.saturating_add(pause_ms / 2).min(LONGEST_PAUSE_MS)
}

/// An attached job's own history reaches back before the watch, which has `left_ms` to go.
fn between_bursts(process: &Process, left_ms: u64) -> Option<Doubt> {
    let of_pool = |pool: &PoolStats| {
        let (idle_ms, pause) = pool.idle_ms.zip(pool.last_pause)?;
        let is_burst = pause.ago_ms.saturating_sub(idle_ms) <= LONGEST_BURST_MS.max(pause.length_ms);
        (is_burst && idle_ms.saturating_add(left_ms) < wait_after(pause.length_ms))
            .then_some(Doubt::BetweenBursts { pid: process.pid, idle_ms, pause_ms: pause.length_ms })
    };
    process.channels.iter().flat_map(|channel| &channel.pools).find_map(of_pool)
}
