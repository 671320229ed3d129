//! Each process's share of a GPU's time. The query costs more than all the others together, so
//! a monitor that keeps watching asks it only every few seconds.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

use crate::channel::unix_ms;
use crate::sample::{Gpu, Pid};

const EVERY: Duration = Duration::from_millis(4_500);
/// The looks on which a one-shot command rests its verdict are never given an old answer.
const ALWAYS_FRESH: u32 = 4;

#[derive(Default)]
pub struct Activity {
    queries: u32,
    last: Option<(Instant, BTreeMap<Pid, Option<u32>>)>,
}

impl Activity {
    pub fn fill(&mut self, device: &Device, gpu: &mut Gpu) {
        let pids: Vec<Pid> = gpu.listings().iter().map(|listing| listing.pid).collect();
        // An idle GPU answers for everyone.
        if pids.is_empty() || gpu.utilization == Some(0) {
            self.last = None;
            return gpu.listings.iter_mut().flatten().for_each(|listing| listing.sm = Some(0));
        }
        let is_recent = self.last.as_ref().is_some_and(|(then, known)| {
            then.elapsed() < EVERY && pids.iter().all(|pid| known.contains_key(pid))
        });
        if !is_recent || self.queries < ALWAYS_FRESH {
            self.queries = self.queries.saturating_add(1);
            // No samples means that nobody computed, on a GPU that measures such things at all.
            let samples = match device.process_utilization_stats(unix_ms().saturating_sub(1_000) * 1_000) {
                Err(NvmlError::NotFound) if gpu.utilization.is_some() => Some(Vec::new()),
                samples => samples.ok(),
            };
            let share = |pid: Pid| {
                let latest = samples
                    .as_ref()?
                    .iter()
                    .filter(|sample| sample.pid == pid)
                    .max_by_key(|sample| sample.timestamp);
                Some(latest.map_or(0, |sample| sample.sm_util)).filter(|&percent| percent <= 100)
            };
            self.last = Some((Instant::now(), pids.into_iter().map(|pid| (pid, share(pid))).collect()));
        }
        for listing in gpu.listings.iter_mut().flatten() {
            listing.sm = self.last.as_ref().and_then(|(_, known)| *known.get(&listing.pid)?);
        }
    }
}
