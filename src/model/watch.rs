//! What is carried from one sample to the next. It holds nothing of a PID that has left the samples.

use std::collections::{BTreeMap, HashMap};

use super::{Model, Past, Presence};
use crate::sample::{Identity, Pid, Sample};

#[derive(Clone, Debug, Default)]
pub struct Watch {
    processes: HashMap<Identity, Seen>,
    /// The image of each listed PID when it was last alive, by which its forks are known.
    images: HashMap<Pid, u32>,
    /// When each row, by PID and GPU, entered an odd state.
    odd_since: HashMap<(Pid, u32), u64>,
    last_uptime_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
struct Seen {
    first_parent: Pid,
    cpu_ms: u64,
    still_since: u64,
}

impl Watch {
    /// Interprets the next sample.
    pub fn observe(&mut self, sample: Sample) -> Model {
        self.last_uptime_ms = Some(sample.uptime_ms);
        let mut model = Model::new(sample, self);
        model.past = self.follow_processes(&model);
        self.follow_rows(&mut model);
        model
    }

    pub fn last_uptime_ms(&self) -> Option<u64> {
        self.last_uptime_ms
    }

    pub(super) fn image_of(&self, pid: Pid) -> Option<u32> {
        self.images.get(&pid).copied()
    }

    fn follow_processes(&mut self, model: &Model) -> BTreeMap<Pid, Past> {
        let now = model.sample.uptime_ms;
        let before = std::mem::take(&mut self.processes);
        let mut past = BTreeMap::new();
        for process in model.sample.processes.values() {
            let fresh = Seen { first_parent: process.parent, cpu_ms: process.cpu_ms, still_since: now };
            let mut seen = before.get(&process.identity()).copied().unwrap_or(fresh);
            let computes = model.rows_of(process.pid).any(|row| row.sm.is_some_and(|percent| percent > 0));
            // State D is usually a write to disk: perhaps a checkpoint.
            if computes || process.cpu_ms != seen.cpu_ms || process.state == 'D' {
                seen = Seen { first_parent: seen.first_parent, ..fresh };
            }
            let lost_parent = Some(seen.first_parent).filter(|&first| first != process.parent);
            past.insert(process.pid, Past { lost_parent, still_ms: now.saturating_sub(seen.still_since) });
            self.processes.insert(process.identity(), seen);
        }
        past
    }

    fn follow_rows(&mut self, model: &mut Model) {
        let now = model.sample.uptime_ms;
        let (images, odd_since) = (std::mem::take(&mut self.images), std::mem::take(&mut self.odd_since));
        for row in &mut model.rows {
            let living = model.sample.processes.get(&row.pid).filter(|_| row.presence == Presence::Living);
            let image = living.and_then(|process| process.image).or(images.get(&row.pid).copied());
            self.images.extend(image.map(|image| (row.pid, image)));
            if row.presence == Presence::Dead || row.disagrees() {
                let since = odd_since.get(&(row.pid, row.gpu)).copied().unwrap_or(now);
                self.odd_since.insert((row.pid, row.gpu), since);
                row.odd_ms = Some(now.saturating_sub(since));
            }
        }
    }
}
