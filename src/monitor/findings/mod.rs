//! Findings: what is wrong, the evidence for it, and what to do. No I/O, no clock.
//!
//! A false alarm is worse than a miss.
//!
//! Each kind has a file with one `find`, which reads the model. The words appear in every output, so they
//! name commands and never keys of the screen.

pub mod cache;
mod crowded;
mod fragmented;
mod gpu_error;
mod growing;
mod idle_cache;
mod idle_holder;
mod oom;
mod orphan;
pub mod reclaim;
mod rise;
mod stopped;
mod stray_context;
mod subject;
#[cfg(test)]
mod tests;
mod trading;
mod worker_contexts;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::monitor::model::{Look, Model};

/// Diagnoses a model. The gravest findings come first.
pub fn diagnose(model: Model) -> Look {
    let mut findings = [
        orphan::find(&model),
        stray_context::find(&model),
        worker_contexts::find(&model),
        stopped::find(&model),
    ]
    .concat();
    // That an orphan, a stray context or a stopped job is idle is no news.
    let explained: BTreeSet<_> = findings.iter().flat_map(|finding| finding.rows.clone()).collect();
    let idle =
        idle_cache::find(&model).into_iter().chain(idle_holder::find(&model)).chain(crowded::find(&model));
    findings.extend(idle.filter(|finding| !finding.rows.iter().any(|row| explained.contains(row))));
    findings.extend(
        [gpu_error::find, oom::find, growing::find, trading::find, fragmented::find]
            .iter()
            .flat_map(|find| find(&model)),
    );
    findings.sort_by_key(|finding| (finding.severity, finding.kind, Reverse(finding.bytes)));
    for finding in &mut findings {
        finding.advice = std::mem::take(&mut finding.advice).on(model.ssh());
    }
    Look::with(model, findings)
}
