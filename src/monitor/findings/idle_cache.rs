//! `idle_cache`: a job that is doing nothing keeps cache that it could give back.

use super::cache::{IDLE_MS, high_peak};
use super::subject::after_attaching;
use crate::monitor::advice::{Advice, Program::*};
use crate::monitor::model::{Finding, Kind, Model, Severity};
use crate::monitor::units::{Bytes, span};

const LEAST: Bytes = Bytes::mib(1_024);

pub fn find(model: &Model) -> Vec<Finding> {
    let idle = model.jobs().map(|(row, _)| row).filter(|row| row.activity.idle_ms >= IDLE_MS);
    idle.filter_map(|row| {
        let (split, releasable) = (row.split()?, row.releasable().filter(|&size| size >= LEAST)?);
        let evidence = format!(
            "{} has been idle on GPU {} for {} and keeps {}{releasable} of cache that it could return.",
            row.pid,
            row.gpu,
            span(row.activity.idle_ms),
            if split.releasable_exact { "" } else { "up to " },
        );
        let empty = Vramscope.run("empty-cache", &[row.pid]);
        let remedy = if split.pools.iter().any(|pool| pool.can_release) {
            advice![empty, " returns it, and the job keeps its tensors."]
        } else if let Some(after) = after_attaching(model, row) {
            advice!["The job can keep its tensors: ", after, empty, " returns the cache."]
        } else {
            "Empty the cache from inside the job: in PyTorch, `torch.cuda.empty_cache()`.".into()
        };
        let need = high_peak(split).map(|peak| format!(" If it resumes, it needs {peak} at its peak."));
        let advice = advice![remedy, need.unwrap_or_default()];
        let finding = Finding::about(Kind::IdleCache, Severity::Note, model, &[row]);
        Some(Finding { evidence, advice, bytes: Some(releasable), ..finding })
    })
    .collect()
}
