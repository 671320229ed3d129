//! What is carried from one sample to the next. It holds nothing of a PID that has left the samples.

use std::collections::{BTreeMap, HashMap};

use super::activity::Follower;
use super::oom::Tally;
use super::work::Work;
use super::{Model, Past, Presence, Unknown, build, orphans};
use crate::monitor::sample::{Identity, Pid, Sample};
use crate::monitor::text::Text;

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
