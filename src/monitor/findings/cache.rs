//! What emptying a job's cache would really gain, given its allocator and its peak.
//!
//! Findings, actions, metrics and the screen all ask here, so that they give the same advice.

use crate::monitor::model::{Row, Split};
use crate::monitor::sample::PoolStats;
use crate::monitor::units::Bytes;

/// Less than this is not worth asking a job for.
pub const NEGLIGIBLE: Bytes = Bytes::mib(64);
/// A job that has done nothing for this long may be between steps, but is not in one.
pub(super) const AT_REST_MS: u64 = 2_000;
/// After this long it is idle, and its peak no longer says what it is about to need.
pub(super) const IDLE_MS: u64 = 60_000;

/// Why one of these pools keeps its cache whatever it is asked, and the remedy.
pub fn cannot_release<'a>(pools: impl IntoIterator<Item = &'a PoolStats>) -> Option<&'static str> {
    pools.into_iter().any(|pool| &*pool.backend == "jax" && !pool.can_release).then_some(
        "JAX cannot release its pool; to limit it, start the job with \
         XLA_PYTHON_CLIENT_PREALLOCATE=false or a lower XLA_CLIENT_MEM_FRACTION",
    )
}

/// The job's peak, if that is far enough above what is live now to change any advice on its cache.
pub(super) fn high_peak(split: &Split) -> Option<Bytes> {
    Some(split.peak_live).filter(|&peak| peak - split.live >= Bytes::mib(1_024))
}

/// The releasable cache that a working job would not take back at its next peak. `None` where that
/// is about all of it, or the job is not at work.
///
/// `tests/data/spare-cases.json` holds this and the agent's `oom/survey.py` to the same answers.
pub fn spare(row: &Row) -> Option<Bytes> {
    let (split, releasable) = (row.split()?, row.releasable()?);
    let spare = releasable.min(split.held() - high_peak(split)?);
    // A job that made one large tensor, dropped it and stopped has a peak too, but no steps. Steps
    // show in cache beyond the peak, or in work that is still going on.
    // Only allocating takes cache back, so the job's own clock decides where it has one, and not how busy the
    // GPU is. That is also all that a neighbour's out-of-memory report can read.
    let idle_ms = split.idle_ms().unwrap_or(row.activity.idle_ms);
    let is_working = idle_ms < if spare >= NEGLIGIBLE { IDLE_MS } else { AT_REST_MS };
    (is_working && releasable - spare >= NEGLIGIBLE).then_some(spare)
}

/// Warns that emptying this row's cache would gain less than it returns.
pub fn taken_back(row: &Row) -> Option<String> {
    let (spare, peak) = (spare(row)?, row.split()?.peak_live);
    let rest = if spare >= NEGLIGIBLE { format!("about {spare} is spare") } else { "little is spare".into() };
    Some(format!("needs {peak} at its peak and would take that back; {rest}"))
}
