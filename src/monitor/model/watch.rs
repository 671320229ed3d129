//! What is carried from one sample to the next. It holds nothing of a PID that has left the samples.

use std::collections::{BTreeMap, HashMap};

use super::activity::Follower;
use super::oom::Tally;
use super::{Model, Past, Presence, Unknown, build, orphans};
use crate::monitor::sample::{Identity, Pid, Process, Sample};
use crate::monitor::text::Text;

/// The threads that serve a channel or watch over collectives wake even in an idle job. They take
/// less than one part in this many of a core.
const CHANNEL_SHARE: u64 = 100;
/// CPU time is counted in ticks, and its user and system halves may each round up at once.
const TWO_TICKS_MS: u64 = 20;

#[derive(Clone, Debug, Default)]
pub struct Watch {
    processes: HashMap<Identity, Seen>,
    /// The image of each listed PID when it was last alive, by which its forks are known.
    images: HashMap<Pid, u32>,
    /// When each row, by PID and GPU, was first seen with its anomaly.
    anomaly_since: HashMap<(Pid, u32), u64>,
    /// By process, GPU and MIG instance.
    followers: BTreeMap<(Identity, u32, Option<Text>), Follower>,
    tally: Tally,
    last_uptime_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
struct Seen {
    first_parent: Pid,
    cpu_ms: u64,
    /// CPU time of late that serving a channel does not account for.
    excess_ms: u64,
    allocations: u64,
    still_since: u64,
}

impl Seen {
    fn first(process: &Process, now: u64) -> Self {
        let pools = process.channels.iter().flat_map(|channel| &channel.pools);
        let allocations = pools.map(|pool| pool.allocations).fold(0, u64::wrapping_add);
        Self {
            first_parent: process.parent,
            cpu_ms: process.cpu_ms,
            excess_ms: 0,
            allocations,
            still_since: now,
        }
    }

    fn next(self, process: &Process, computes: bool, now: u64, elapsed_ms: u64) -> Self {
        let fresh = Self { first_parent: self.first_parent, ..Self::first(process, now) };
        let spent = process.cpu_ms.abs_diff(self.cpu_ms);
        // Idle time earns no credit, or an hour's rest would excuse a burst of work.
        let excess_ms =
            self.excess_ms.saturating_add(spent).saturating_sub(elapsed_ms.div_ceil(CHANNEL_SHARE));
        let uses_cpu = if process.channels.is_empty() && !orphans::runs_collectives(process) {
            spent > 0
        } else {
            // The state is the main thread's, which is none of those.
            excess_ms > TWO_TICKS_MS || process.state == 'R'
        };
        // State D is usually a write to disk: perhaps a checkpoint.
        if computes || uses_cpu || process.state == 'D' || fresh.allocations != self.allocations {
            Self { excess_ms: excess_ms.min(TWO_TICKS_MS), ..fresh }
        } else {
            Self { excess_ms, still_since: self.still_since, ..fresh }
        }
    }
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
            let seen = match before.get(&process.identity()) {
                Some(seen) => seen.next(process, computes, now, elapsed_ms),
                None => Seen::first(process, now),
            };
            let lost_parent = Some(seen.first_parent).filter(|&first| first != process.parent);
            past.insert(process.pid, Past { lost_parent, still_ms: now.saturating_sub(seen.still_since) });
            self.processes.insert(process.identity(), seen);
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
