//! One plain sentence on what a row's memory is, and what would free it.

use crate::monitor::model::{Row, Split};
use crate::monitor::sample::{Pool, Source};
use crate::monitor::text::list;
use crate::monitor::units::{Bytes, span};

/// Less than this is not worth a key press.
const TRIFLE: Bytes = Bytes::mib(64);
/// A job that has done nothing for this long may be between steps, but is not in one.
pub(super) const AT_REST_MS: u64 = 2_000;
/// After this long it is idle, and its peak no longer says what it is about to need.
pub(super) const IDLE_MS: u64 = 60_000;

pub fn verdict(row: &Row) -> String {
    match (row.split(), row.why_unknown()) {
        _ if !row.held_by.is_empty() => {
            format!(
                "{} has exited, and its memory returns only when its forks do. K ends {}.",
                row.pid,
                list(&row.held_by)
            )
        }
        (Some(split), _) if !row.disagrees() => {
            let age =
                split.stale_ms.map(|ms| format!("As of {} ago, ", span(ms.max(1_000)))).unwrap_or_default();
            age + &of_split(row, split)
        }
        (_, why) => format!("The split is unknown: {}.", why.unwrap_or_default()),
    }
}

/// Why one of these pools keeps its cache whatever it is asked, and the remedy.
pub fn cannot_release<'a>(pools: impl IntoIterator<Item = &'a Pool>) -> Option<&'static str> {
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
pub fn spare(row: &Row) -> Option<Bytes> {
    let (split, releasable) = (row.split()?, row.releasable()?);
    let spare = releasable.min(split.held() - high_peak(split)?);
    // A job that made one large tensor, dropped it and stopped has a peak too, but no steps. Steps
    // show in cache beyond the peak, or in work that is still going on.
    let is_working = row.activity.idle_ms < if spare >= TRIFLE { IDLE_MS } else { AT_REST_MS };
    (is_working && releasable - spare >= TRIFLE).then_some(spare)
}

/// Warns that emptying this row's cache would gain less than it returns.
pub fn taken_back(row: &Row) -> Option<String> {
    let (spare, peak) = (spare(row)?, row.split()?.peak_live);
    let rest = if spare >= TRIFLE { format!("about {spare} is spare") } else { "little is spare".into() };
    Some(format!("needs {peak} at its peak and would take that back; {rest}"))
}

fn of_split(row: &Row, split: &Split) -> String {
    let other = row.other().unwrap_or_default();
    let Split { live, cached, releasable, .. } = *split;
    let gain = match (releasable, split.releasable_exact) {
        (Bytes::ZERO, _) => "nothing".to_owned(),
        (size, true) => size.to_string(),
        (size, false) => format!("up to {size}"),
    };
    let has_agent =
        split.source != Source::Peek && split.pools.iter().any(|pool| pool.backend.starts_with("pytorch"));
    let holders = if has_agent { "; press w to see what holds it" } else { "" };
    let kept: u64 = split.pools.iter().filter(|pool| !pool.can_release).map(|pool| pool.cached.0).sum();
    let is_mostly_kept = Bytes(kept) >= cached - Bytes(kept);
    if other > live + cached && cached < TRIFLE.max(Bytes(other.0 / 4)) {
        format!("{other} is other: the CUDA context and libraries, which only exit frees. {live} is live.")
    } else if let Some(why) = cannot_release(&split.pools).filter(|_| is_mostly_kept) {
        let rest =
            if releasable >= TRIFLE { format!(" E would return {gain} of the rest.") } else { String::new() };
        format!("{live} is live and {cached} is cache, but {why}.{rest}")
    } else if let Some(warning) = taken_back(row) {
        format!("{live} is live. Emptying the cache would return {gain}, but it {warning}.")
    } else if cached > live && releasable >= TRIFLE && split.source == Source::Peek {
        format!(
            "{cached} is cache and only {live} is live: `torch.cuda.empty_cache()` in the job would return {gain}."
        )
    } else if cached > live && releasable >= TRIFLE {
        format!("{cached} is cache and only {live} is live: emptying the cache (E) would return {gain}.")
    } else if cached > live {
        format!(
            "{cached} is cache, stuck beside live blocks or in graph pools: emptying it would return {gain}."
        )
    } else {
        format!("{live} is live: emptying the cache would return {gain}{holders}.")
    }
}

#[cfg(test)]
mod tests {
    use crate::monitor::scene::Scene;

    #[test]
    fn jax_is_told_how_to_limit_its_pool() {
        let mut scene = Scene::new(1);
        let job = scene.process(100, 50, "python train.py").pool(0, [100, 60_000, 0]);
        job.with_pool(|pool| (pool.backend, pool.can_release) = ("jax".into(), false));
        assert!(scene.look().findings.is_empty());
        let verdict = super::verdict(&scene.look().model.rows[0]);
        assert!(verdict.contains("JAX cannot release") && verdict.contains("PREALLOCATE=false"), "{verdict}");
    }
}
