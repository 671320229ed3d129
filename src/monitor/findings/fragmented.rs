//! `fragmented`: much of the cache can be neither returned nor used for a large tensor.

use super::cache::{AT_REST_MS, high_peak};
use crate::monitor::model::{Finding, Kind, Model, Row, Severity, Split};
use crate::monitor::sample::{PoolStats, SplitSource};

const LASTING_MS: u64 = 30_000;

pub fn find(model: &Model) -> Vec<Finding> {
    model
        .jobs()
        .filter_map(|(row, _)| {
            Some(describe(model, row, row.split().filter(|split| is_fragmented(row, split))?))
        })
        .collect()
}

fn is_fragmented(row: &Row, split: &Split) -> bool {
    // In the middle of a step, much cache lies beside activations that are about to be freed.
    let is_more_than_a_moment = split.idle_ms().is_some_and(|ms| ms >= AT_REST_MS)
        || row.activity.stuck_ms >= LASTING_MS
        || split.is_much(split.held() - split.peak_live);
    // JAX takes its pool in advance and keeps it, however little is in it, and a job keeps a cache that a CuPy
    // graph may point into. A peek can release nothing, but for another reason.
    let is_kept =
        |pool: &&PoolStats| pool.releasable_exact && !pool.can_release && split.source != SplitSource::Peek;
    let stuck = split.pools.iter().filter(is_kept).fold(split.stuck(), |stuck, pool| stuck - pool.cached);
    split.is_much(stuck) && is_more_than_a_moment && !row.disagrees()
}

/// Counters do not show expandable segments beside ordinary ones, which a private pool may have.
fn asks_for_expandable(model: &Model, row: &Row) -> bool {
    let process = model.sample.processes.get(&row.pid);
    let names = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
    let settings = names.into_iter().find_map(|name| process?.variable(name));
    settings.is_some_and(|settings| settings.replace(' ', "").contains("expandable_segments:True"))
}

fn describe(model: &Model, row: &Row, split: &Split) -> Finding {
    let (severity, harm) = match split.failures() {
        None => (Severity::Note, "Its counts of retries and failures cannot be read.".into()),
        Some((0, 0)) => (Severity::Note, "No allocation has been retried or has failed.".into()),
        Some((retries, ooms)) => {
            (Severity::Problem, format!("Allocation retries: {retries}; out-of-memory errors: {ooms}."))
        }
    };
    let evidence = format!(
        "{}{} of {}'s cache on GPU {} is stuck beside live blocks or in private pools, with {} live{}. {harm}",
        if split.releasable_exact { "" } else { "At least " },
        split.stuck(),
        row.pid,
        row.gpu,
        split.live,
        high_peak(split).map(|peak| format!(" and {peak} at its peak")).unwrap_or_default(),
    );
    let lacks_expandable = split.pools.iter().any(|pool| &*pool.backend == "pytorch" && !pool.expandable);
    let remedy = if lacks_expandable && !asks_for_expandable(model, row) {
        "Start the job with `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
    } else {
        "Allocate what lives long first, and use fewer distinct sizes."
    };
    let advice: String = if split.pools.iter().any(|pool| pool.mostly_graph_pools) {
        "Most of it is in the pools of CUDA graphs. Delete the graphs and their outputs, or after \
         mode=\"reduce-overhead\" call `torch.compiler.reset()`; then empty the cache."
            .into()
    } else if split.pools.iter().any(|pool| pool.mostly_private_pools) {
        "Most of it is in private pools, such as a `torch.cuda.MemPool`. Only allocations into a pool can use \
         its cache, which returns once the pool is deleted."
            .into()
    } else {
        format!(
            "{remedy} A private pool returns only once its `torch.cuda.MemPool` or CUDA graph is deleted."
        )
    };
    Finding { evidence, advice: advice.into(), ..Finding::about(Kind::Fragmented, severity, model, &[row]) }
}
