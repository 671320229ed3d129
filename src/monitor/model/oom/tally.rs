//! Counts errors across samples, and remembers the unattached processes that vanish from a nearly full GPU.
//!
//! An error can show in a job's counters and in its report, and is counted once. `Watch` owns the tally.

use std::collections::BTreeMap;

use super::{Errors, Vanished};
use crate::monitor::model::{Model, Use};
use crate::monitor::sample::oom::Oom;
use crate::monitor::sample::{Gpu, Memory, Pid};

/// A dying Python frees its tensors first, so the GPU need only have been full this shortly before it goes.
const DYING_MS: u64 = 5_000;
/// Nobody can say whether it matters, so it is shown for less long than a report.
const VANISHED_MS: u64 = 10 * 60_000;
const MOST_VANISHED: usize = 8;

/// A PID, its start and a GPU.
type Key = (Pid, u64, u32);

#[derive(Clone, Copy, Debug, Default)]
struct Counted {
    errors: u64,
    is_dead: bool,
    rose_ms: Option<u64>,
    seen_ms: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    errors: Errors,
    counted: BTreeMap<Key, Counted>,
    on_full_gpus: BTreeMap<Key, Vanished>,
    has_begun: bool,
}

impl Tally {
    pub fn follow(&mut self, model: &Model) -> Errors {
        self.count_errors(model);
        self.notice_departures(model);
        self.errors.clone()
    }

    fn count_errors(&mut self, model: &Model) {
        let (sample, now) = (&model.sample, model.sample.uptime_ms);
        for oom in &sample.ooms {
            if let Some(gpu) = sample.gpu_with(&oom.gpu_uuid) {
                self.count((oom.pid, oom.start, gpu.index), oom.errors, oom.fatal, now, true);
            }
        }
        for (row, process) in model.jobs() {
            if let Some((_, errors @ 1..)) = row.split().and_then(|split| split.failures()) {
                // Those that a job had before the first look may be weeks old.
                self.count((row.pid, process.start, row.gpu), errors, false, now, self.has_begun);
            }
        }
        self.has_begun = true;
        self.counted.retain(|_, counted| now.saturating_sub(counted.seen_ms) < Oom::RECENT_MS);
        let is_recent =
            |counted: &Counted| counted.rose_ms.is_some_and(|ms| now.saturating_sub(ms) < Oom::RECENT_MS);
        let recent = self.counted.iter().filter(|(_, counted)| is_recent(counted));
        self.errors.recent =
            recent.filter_map(|(&(pid, _, gpu), counted)| Some(((pid, gpu), counted.rose_ms?))).collect();
    }

    fn notice_departures(&mut self, model: &Model) {
        let now = model.sample.uptime_ms;
        let is_gone = |&(pid, start, gpu): &Key| {
            let is_alive = model.sample.process(pid).is_some_and(|it| it.start == start && !it.has_ended());
            !is_alive && model.gpu(gpu).is_some_and(Gpu::has_sound_listings)
        };
        let vanished = &mut self.errors.vanished;
        vanished.extend(self.on_full_gpus.extract_if(.., |key, _| is_gone(key)).map(|(_, last)| last));
        vanished.retain(|last| now.saturating_sub(last.uptime_ms) < VANISHED_MS);
        vanished.drain(..vanished.len().saturating_sub(MOST_VANISHED));

        self.on_full_gpus.retain(|_, last| now.saturating_sub(last.uptime_ms) < DYING_MS);
        for (row, process) in
            model.jobs().filter(|(row, process)| !process.is_attached() && row.kind != Use::Graphics)
        {
            if let Some(memory) = model.memory_for(row).filter(Memory::is_nearly_full) {
                let (user, command) = (process.user_name(), process.title().clone());
                let (used, live) = (row.used, row.split().map(|split| split.live));
                let last = Vanished {
                    pid: row.pid,
                    gpu: row.gpu,
                    user,
                    command,
                    used,
                    live,
                    memory,
                    uptime_ms: now,
                };
                self.on_full_gpus.insert((row.pid, process.start, row.gpu), last);
            }
        }
    }

    fn count(&mut self, key: Key, errors: u64, is_fatal: bool, now: u64, is_news: bool) {
        let counted = self.counted.entry(key).or_default();
        let (total, deaths) = self.errors.totals.entry(key.2).or_default();
        if is_news && errors > counted.errors {
            (*total, counted.rose_ms) = (total.saturating_add(errors - counted.errors), Some(now));
        }
        *deaths += u64::from(is_fatal && !counted.is_dead);
        *counted = Counted {
            errors: errors.max(counted.errors),
            is_dead: is_fatal || counted.is_dead,
            seen_ms: now,
            ..*counted
        };
    }
}
