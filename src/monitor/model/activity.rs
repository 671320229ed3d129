//! Follows one row over time: its floors, when it last worked, and how long its cache has been stuck.

use super::{Activity, Row, Split};
use crate::channel::floors::Floors as Rings;
use crate::monitor::sample::{Floors, Gpu};
use crate::monitor::units::Bytes;

#[derive(Clone, Debug, Default)]
pub struct Follower {
    first_seen: Option<u64>,
    last_active: Option<u64>,
    stuck_since: Option<u64>,
    counters: Usage,
    live: Rings,
    other: Rings,
    used: Rings,
}

/// Used, live and the count of allocations: a change in any is work.
type Usage = (Option<Bytes>, Option<(Bytes, u64)>);

impl Follower {
    pub fn follow(&mut self, now: u64, gpu: &Gpu, row: &Row) -> Activity {
        let split = row.recent_split();
        if let Some(split) = split.filter(|split| split.history.is_empty()) {
            self.live.note(now, split.live.0);
        }
        if let Some(other) = split.and(row.other()) {
            self.other.note(now, other.0);
        }
        match row.used.filter(|_| row.split().is_none()) {
            Some(used) => self.used.note(now, used.0),
            None => self.used = Rings::default(),
        }
        self.stuck_since =
            split.filter(|split| split.is_much(split.stuck())).and(self.stuck_since.or(Some(now)));
        Activity {
            idle_ms: self.idle_ms(now, gpu, row),
            stuck_ms: self.stuck_since.map_or(0, |since| now.saturating_sub(since)),
            live: finished(&self.live),
            other: finished(&self.other),
            used: finished(&self.used),
        }
    }

    fn idle_ms(&mut self, now: u64, gpu: &Gpu, row: &Row) -> u64 {
        let counters = (row.used, row.split().map(|split| (split.live, split.allocations())));
        let has_changed =
            std::mem::replace(&mut self.counters, counters) != counters && self.first_seen.is_some();
        // Where the driver cannot say who is computing, a busy GPU may be this row's doing.
        if has_changed || gpu.error.is_some() || row.sm.or(gpu.utilization) != Some(0) {
            self.last_active = Some(now);
        }
        let watched = now.saturating_sub(*self.first_seen.get_or_insert(now));
        // The job's own figure reaches back before the first look, but misses a replayed CUDA graph.
        let longest = row.split().and_then(Split::idle_ms).unwrap_or(watched);
        self.last_active.map_or(longest, |then| longest.min(now.saturating_sub(then)))
    }
}

fn finished(rings: &Rings) -> Vec<Floors> {
    rings.scales().map(|(period_ms, mib)| Floors { period_ms, mib, ..Floors::default() }).collect()
}
