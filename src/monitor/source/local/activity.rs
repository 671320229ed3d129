//! Each process's share of a GPU's time. The query costs more than all the others together, so
//! a monitor that keeps watching asks it only every few seconds. `reader` calls it once the GPU's
//! listings are known. The driver has no such figures under MIG.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::channel::unix_ms;
use crate::monitor::nvml::{Device, ProcessUtilizationSample};
use crate::monitor::sample::{Gpu, Listing, Pid};

const EVERY: Duration = Duration::from_millis(4_500);
/// The looks on which a one-shot command rests its verdict are never given an old answer.
const ALWAYS_FRESH: u32 = 4;

#[derive(Default)]
pub struct SmShares {
    queries: u32,
    last: Option<(Instant, BTreeMap<Pid, Option<u32>>)>,
}

impl SmShares {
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
            let samples = device.process_utilization_stats(unix_ms().saturating_sub(1_000) * 1_000);
            self.last = Some((Instant::now(), shares(gpu, &samples.unwrap_or_default())));
        }
        for listing in gpu.listings.iter_mut().flatten() {
            listing.sm = self.last.as_ref().and_then(|(_, known)| *known.get(&listing.pid)?);
        }
    }
}

/// The driver gives no sample for a process that ran no kernel. On a busy GPU that proves a process idle
/// only if the work is all put down to other listed processes, and none of them works on its behalf, as
/// the MPS server does for its clients. Inside a container, samples may bear the host's PIDs.
fn shares(gpu: &Gpu, samples: &[ProcessUtilizationSample]) -> BTreeMap<Pid, Option<u32>> {
    let mut busy = samples.iter().filter(|sample| sample.sm_util > 0).peekable();
    let is_explained = busy.peek().is_some()
        && busy.all(|sample| gpu.listings().iter().any(|listing| listing.pid == sample.pid));
    let share = |listing: &Listing| {
        let (pid, index) = (listing.pid, gpu.index);
        let latest = samples.iter().filter(|sample| sample.pid == pid).max_by_key(|sample| sample.timestamp);
        let percent = latest.map(|sample| sample.sm_util).or(is_explained.then_some(0));
        let percent = percent.filter(|&percent| percent <= 100 && (percent > 0 || !listing.mps));
        if percent.is_none() {
            let why =
                if listing.mps { "it may compute through MPS" } else { "no sample explains the GPU's work" };
            log_once!("GPU {index}: {pid} has no utilisation: {why}");
        }
        (pid, percent)
    };
    gpu.listings().iter().map(share).collect()
}
