//! Answers the monitor, on the channel's thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::devices::Devices;
use super::oom::OomRecorder;
use super::{Error, Stats};
use crate::channel::server::{Emptied, Publisher};
use crate::channel::state::Pool;
use crate::channel::unix_ms;

/// The driver does not announce the end of a capture, so it is polled for.
const CAPTURE_POLL: Duration = Duration::from_millis(2);
/// A refusal is sent this long before the deadline, while the monitor is still listening.
const REPLY_MARGIN_MS: u64 = 100;

/// Set while another library's graph may point into the cache, which no monitor may then have emptied.
pub(crate) static KEEP_CACHE: AtomicBool = AtomicBool::new(false);

fn may_release() -> bool {
    !KEEP_CACHE.load(Ordering::SeqCst)
}

pub struct CachePublisher(pub Arc<Devices>, pub Arc<OomRecorder>);

impl Publisher for CachePublisher {
    fn pools(&mut self) -> Vec<Pool> {
        // A device with several contexts still has one record.
        let mut totals = BTreeMap::new();
        for device in self.0.iter() {
            let total: &mut Stats = totals.entry((device.context().ordinal(), device.uuid)).or_default();
            *total = total.plus(device.cache.stats());
        }
        let pools = totals.into_iter().map(|((ordinal, device), stats)| Pool {
            device,
            ordinal: ordinal as u32,
            backend: "vramscope".into(),
            live: stats.live,
            cached: stats.cached,
            releasable: if may_release() { stats.releasable } else { 0 },
            releasable_exact: true,
            can_release: may_release(),
            peak_live: stats.peak_live,
            peak_held: stats.peak_held,
            retries: stats.retries,
            ooms: stats.ooms,
            allocations: stats.allocations,
            ..Pool::default()
        });
        pools.collect()
    }

    fn oom(&mut self, pools: &[Pool]) -> Option<String> {
        self.1.beat(pools)
    }

    /// An open capture is no refusal here, because `empty_cache` waits for its end.
    fn predict(&mut self) -> Result<u64, String> {
        Ok(if may_release() { self.0.releasable() } else { 0 })
    }

    fn empty_cache(&mut self, deadline_ms: u64) -> Result<Emptied, String> {
        loop {
            let predicted = self.0.releasable();
            if unix_ms() > deadline_ms {
                return Err("the request expired before the job could start on it".into());
            }
            if !may_release() {
                return Err("a CuPy graph may point into its cache, and would break if that were freed; \
                    capture CuPy's graphs on CuPy's own pool"
                    .into());
            }
            match self.0.empty_cache() {
                Ok(returned) => return Ok(Emptied { predicted, returned }),
                Err(Error::Capturing) if unix_ms() + REPLY_MARGIN_MS < deadline_ms => {
                    std::thread::sleep(CAPTURE_POLL);
                }
                Err(error) => return Err(error.to_string()),
            }
        }
    }
}
