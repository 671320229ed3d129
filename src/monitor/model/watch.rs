//! What is carried from one sample to the next. It holds nothing of a PID that has left the samples.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::breakdown::Part;
use super::oom::Tally;
use super::work::Work;
use super::{Activity, Model, Past, Presence, Row, Split, Unknown, build, orphans};
use crate::channel::floors::Floors as Rings;
use crate::monitor::sample::{Floors, Gpu, Identity, Pid, Sample};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

#[derive(Clone, Debug, Default)]
pub struct Watch {
    processes: HashMap<Identity, Work>,
    /// The image of each listed PID when it was last alive, by which its forks are known.
    images: HashMap<Pid, u32>,
    /// When each row, by PID and GPU, was first seen with its anomaly.
    anomaly_since: HashMap<(Pid, u32), u64>,
    /// By process, GPU and MIG instance.
    followers: BTreeMap<(Identity, u32, Option<Text>), Follower>,
    tally: Tally,
    last_uptime_ms: Option<u64>,
}

impl Watch {
    /// Interprets the next sample.
    pub fn observe(&mut self, sample: Sample) -> Model {
        if sample.restarts {
            *self = Self::default();
        }
        let last = self.last_uptime_ms.replace(sample.uptime_ms);
        if Some(sample.uptime_ms) < last {
            // A recording has started again.
            (self.followers, self.tally) = Default::default();
        }
        let elapsed_ms = last.map(|last| sample.uptime_ms.saturating_sub(last));
        let mut model = Model { elapsed_ms, ..build::model(sample, &self.images) };
        model.past = self.follow_processes(&model, elapsed_ms.unwrap_or(0));
        self.follow_activity(&mut model);
        self.follow_rows(&mut model);
        model.errors = self.tally.follow(&model);
        model.orphans = orphans::find(&model);
        model
    }

    fn follow_processes(&mut self, model: &Model, elapsed_ms: u64) -> BTreeMap<Pid, Past> {
        let now = model.sample.uptime_ms;
        let before = std::mem::take(&mut self.processes);
        let mut past = BTreeMap::new();
        for process in model.sample.processes.values() {
            let computes = model.rows_of(process.pid).any(|row| row.sm.is_some_and(|percent| percent > 0));
            let work = match before.get(&process.identity()) {
                Some(work) => work.next(process, computes, now, elapsed_ms),
                None => Work::first(process, now, elapsed_ms),
            };
            past.insert(process.pid, work.past(process, now));
            self.processes.insert(process.identity(), work);
        }
        past
    }

    fn follow_activity(&mut self, model: &mut Model) {
        let mut before = std::mem::take(&mut self.followers);
        let Model { sample, rows, .. } = model;
        for row in rows.iter_mut().filter(|row| row.presence == Presence::Living) {
            let Some((gpu, process)) = sample.gpu(row.gpu).zip(sample.processes.get(&row.pid)) else {
                continue;
            };
            let key = (process.identity(), row.gpu, row.mig_uuid.clone());
            let mut follower = before.remove(&key).unwrap_or_default();
            row.activity = follower.follow(sample.uptime_ms, gpu, row);
            self.followers.insert(key, follower);
        }
    }

    fn follow_rows(&mut self, model: &mut Model) {
        let now = model.sample.uptime_ms;
        let (images, anomaly_since) =
            (std::mem::take(&mut self.images), std::mem::take(&mut self.anomaly_since));
        for row in &mut model.rows {
            let living = model.sample.processes.get(&row.pid).filter(|_| row.presence == Presence::Living);
            let image = living.and_then(|process| process.image).or(images.get(&row.pid).copied());
            self.images.extend(image.map(|image| (row.pid, image)));
            if row.presence == Presence::Dead
                || row.disagrees()
                || matches!(row.split, Err(Unknown::Contradicted { .. }))
            {
                let since = anomaly_since.get(&(row.pid, row.gpu)).copied().unwrap_or(now);
                self.anomaly_since.insert((row.pid, row.gpu), since);
                row.anomaly_ms = Some(now.saturating_sub(since));
            }
        }
    }
}

/// Follows one row over time: its floors, when it last worked, and how long its cache has been stuck.
#[derive(Clone, Debug, Default)]
struct Follower {
    first_seen: Option<u64>,
    last_active: Option<u64>,
    stuck_since: Option<u64>,
    counters: Usage,
    live: Rings,
    other: Rings,
    used: Rings,
    /// Breakdowns with their times, which lie further apart the older they are.
    parts: Vec<(u64, Arc<[Part]>)>,
}

/// Used, live and the count of allocations: a change in any is work.
type Usage = (Option<Bytes>, Option<(Bytes, u64)>);

impl Follower {
    fn follow(&mut self, now: u64, gpu: &Gpu, row: &Row) -> Activity {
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
        row.parts().into_iter().for_each(|parts| self.remember(now, parts));
        self.stuck_since =
            split.filter(|split| split.is_much(split.stuck())).and(self.stuck_since.or(Some(now)));
        Activity {
            idle_ms: self.idle_ms(now, gpu, row),
            stuck_ms: self.stuck_since.map_or(0, |since| now.saturating_sub(since)),
            live: finished(&self.live),
            other: finished(&self.other),
            used: finished(&self.used),
            parts: self
                .parts
                .iter()
                .map(|(then, parts)| (now.saturating_sub(*then), parts.clone()))
                .collect(),
        }
    }

    fn remember(&mut self, now: u64, parts: &[Part]) {
        const SPACING_MS: u64 = 5_000;
        if self.parts.last().is_none_or(|(then, _)| now.saturating_sub(*then) >= SPACING_MS) {
            // The oldest of each doubling of age stays.
            self.parts.dedup_by_key(|(then, _)| now.saturating_sub(*then).checked_ilog2());
            self.parts.push((now, parts.into()));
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
