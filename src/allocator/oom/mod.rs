//! Leaves a report when an allocation fails, as `docs/json.md` specifies it.
//!
//! It writes only the facts, and the monitor adds the cause and the advice when it reads them. Under PyTorch
//! the Python agent writes the report instead, since it can name the holders. Nothing here prints or fails.

mod exit;
mod nvml;
mod system;

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use uuid::Uuid;

use super::Stats;
use super::devices::Device;
use super::sync::lock;
use super::vmm;
use crate::channel::floors::Floors;
use crate::channel::server::{identity, own_start};
use crate::channel::state::Pool;
use crate::channel::{reports, store, unix_ms};

/// Takes the device, the request, the device's total and what is free, as PyTorch's observers do.
pub(crate) type Observer = extern "C" fn(i64, i64, i64, i64);

/// Once this is set, it is told of errors and no report is written here.
pub(crate) static OBSERVER: OnceLock<Observer> = OnceLock::new();

/// Errors that come faster than this share one list of neighbours and one write of the file.
const PACE: Duration = Duration::from_millis(250);
const MOST_NEIGHBOURS: usize = 8;

/// A process has one report, however many allocators it has.
static LATEST: Mutex<Option<LastError>> = Mutex::new(None);

struct LastError {
    report: Value,
    errors: u64,
    device: Weak<Device>,
    /// The device's count of allocations at the error. `None` once the job is known to have gone on.
    allocations: Option<u64>,
    listing: nvml::GpuProcesses,
    saved: Instant,
    is_saved: bool,
}

impl LastError {
    fn note_progress(&mut self) {
        if let Some(device) = self.device.upgrade() {
            self.allocations = self.allocations.filter(|&then| then == device.cache.allocations());
        }
    }

    fn save(&mut self) {
        if !std::mem::replace(&mut self.is_saved, true) {
            // A full or read-only disk loses only the file.
            let _ = store::save(&self.report);
            self.saved = Instant::now();
        }
    }
}

/// One allocator's part: the floors of its devices, from which a report's trend comes.
pub struct OomRecorder {
    started: Instant,
    floors: Mutex<BTreeMap<Uuid, Floors>>,
}

impl OomRecorder {
    pub fn new() -> Self {
        Self { started: Instant::now(), floors: Mutex::default() }
    }

    /// For the channel's thread, each time it publishes. Returns the report to publish.
    pub fn beat(&self, pools: &[Pool]) -> Option<String> {
        let now = self.started.elapsed().as_millis() as u64;
        pools.iter().for_each(|pool| lock(&self.floors).entry(pool.device).or_default().note(now, pool.live));
        let mut latest = lock(&LATEST);
        let latest = latest.as_mut()?;
        latest.note_progress();
        latest.save();
        Some(latest.report.to_string())
    }

    pub fn record(&self, device: &Arc<Device>, requested: u64, stats: Stats, caller: Option<&Location>) {
        let Ok((free, total)) = device.cache.driver().memory() else { return };
        let ordinal = device.context().ordinal();
        if let Some(observer) = OBSERVER.get() {
            return observer(ordinal as i64, requested as i64, total as i64, free as i64);
        }
        let most = (total as u64).saturating_sub(stats.live + stats.cached);
        let unified = vmm::is_unified(device.context().cu_device());
        let page_cache = if unified { system::page_cache(most, free as u64) } else { 0 };
        let trend = lock(&self.floors).get(&device.uuid).and_then(|floors| trend(floors, stats.live));
        let mut latest = lock(&LATEST);
        let errors = latest.as_ref().map_or(0, |latest| latest.errors) + 1;
        let is_recent =
            |last: &LastError| last.saved.elapsed() < PACE && last.device.as_ptr() == Arc::as_ptr(device);
        let recent = latest.take().filter(is_recent).map(|last| (last.listing, last.saved));
        let is_due = recent.is_none();
        let (listing, saved) = recent.unwrap_or_else(|| (nvml::list(device.uuid), Instant::now()));
        let (other, mut neighbours) = divide(&listing, stats).unzip();
        let beyond = neighbours.iter_mut().flat_map(|all| all.split_off(all.len().min(MOST_NEIGHBOURS)));
        let more_neighbours: u64 = beyond.filter_map(|each| each["used"].as_u64()).sum();
        let place = caller.map(|at| json!({"file": at.file(), "line": at.line(), "function": ""}));
        let process = identity();
        let report = json!({
            "version": 1,
            "pid": std::process::id(),
            "start": own_start().unwrap_or_default(),
            "rank": process.rank,
            "slurm_job": std::env::var("SLURM_JOB_ID").ok(),
            "slurm_task": reports::slurm_task(),
            "host": rustix::system::uname().nodename().to_string_lossy(),
            "time_ms": unix_ms(),
            "command": process.command.chars().take(1024).collect::<String>(),
            "gpu_uuid": listing.uuid,
            "ordinal": ordinal,
            "backend": "vramscope",
            "fatal": false,
            "errors": errors,
            "requested": requested,
            "memory": {
                "live": stats.live,
                "cached": stats.cached,
                "other": other,
                "free": free as u64 + page_cache,
                "total": total,
                "unified": unified,
                "page_cache": page_cache,
            },
            "neighbours": neighbours,
            "more_neighbours": more_neighbours,
            "trend": trend,
            "stack": place.as_slice(),
            "place": place,
        });
        let (device, allocations) = (Arc::downgrade(device), Some(stats.allocations));
        let latest =
            latest.insert(LastError { report, errors, device, allocations, listing, saved, is_saved: false });
        if is_due {
            latest.save();
        }
        exit::call_at_exit(conclude);
    }
}

/// The job died of its last error if it allocated nothing more, and exits with a failure.
fn conclude(status: i32) {
    if let Some(latest) = lock(&LATEST).as_mut() {
        latest.note_progress();
        if status != 0 && latest.allocations.is_some() {
            (latest.report["fatal"], latest.is_saved) = (true.into(), false);
        }
        latest.save();
    }
}

/// What the driver charges this process beyond its allocator, and the others, largest first.
fn divide(listing: &nvml::GpuProcesses, stats: Stats) -> Option<(u64, Vec<Value>)> {
    let mut processes = listing.processes.clone()?;
    let own = processes.iter().position(|&(pid, _)| pid == std::process::id())?;
    let other = processes.swap_remove(own).1.saturating_sub(stats.live + stats.cached);
    processes.sort_by_key(|&(_, used)| std::cmp::Reverse(used));
    Some((other, processes.iter().map(|(pid, used)| json!({"pid": pid, "used": used})).collect()))
}

/// The largest steady rise of the floor, at any scale. Loading a model is one step, and so is not steady.
fn trend(floors: &Floors, live: u64) -> Option<Value> {
    const PARTS: usize = 4;
    let scales = floors.scales().filter(|(_, mib)| mib.len() >= PARTS).map(|(period_ms, mib)| {
        let length = mib.len() / PARTS;
        let parts = mib[mib.len() - length * PARTS..].chunks(length);
        let lows: Vec<u64> = parts.filter_map(|part| Some(u64::from(*part.iter().min()?) << 20)).collect();
        let rise = lows[PARTS - 1].saturating_sub(lows[0]);
        let is_steady = lows.windows(2).all(|pair| pair[1].saturating_sub(pair[0]) * 10 >= rise);
        (
            if is_steady && rise * 10 >= live { rise } else { 0 },
            (length * (PARTS - 1)) as u64 * u64::from(period_ms),
        )
    });
    scales.max().map(|(rise, over_ms)| json!({"rise": rise, "over_ms": over_ms}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leak_is_a_rise_and_loading_a_model_is_not() {
        let rise = |mib: fn(u64) -> u64| {
            let mut floors = Floors::default();
            (0..=8).for_each(|second| floors.note(second * 1_000, mib(second) << 20));
            trend(&floors, mib(8) << 20).unwrap()
        };
        assert_eq!(rise(|second| 100 * second), json!({"rise": 600 << 20, "over_ms": 6_000}));
        assert_eq!(rise(|second| if second < 3 { 0 } else { 800 })["rise"], 0);
    }
}
