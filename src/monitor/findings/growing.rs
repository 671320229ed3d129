//! `growing`: the floor of live or of other memory is rising, or of all of it where there is no split.

use super::rise::{self, Rise};
use super::subject::after_attaching;
use crate::monitor::model::{Finding, GrowingPart, Growth, Kind, Model, Row, Severity};
use crate::monitor::units::{Bytes, span};

/// A rise that takes longer than this to fill the GPU will outlast most jobs.
const DISTANT_S: u64 = 7 * 86_400;

pub fn find(model: &Model) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (row, _) in model.jobs() {
        let rise = row.used.and_then(|used| rise::find(&row.activity.used, used.gib() * 1024.0));
        findings.extend(rise.map(|rise| describe(model, row, GrowingPart::Used, rise)));
        let Some(split) = row.recent_split() else { continue };
        let live = if split.history.is_empty() { &row.activity.live } else { &split.history };
        for (part, rings, now) in [
            (GrowingPart::Live, live, Some(split.live)),
            (GrowingPart::Other, &row.activity.other, row.other()),
        ] {
            let rise = now.and_then(|now| rise::find(rings, now.gib() * 1024.0));
            findings.extend(rise.map(|rise| describe(model, row, part, rise)));
        }
    }
    findings
}

/// What is free, and the job's own cache, which it uses up before it asks the driver for more.
fn room(model: &Model, row: &Row) -> Option<Bytes> {
    Some(model.memory_for(row)?.free + row.split().map_or(Bytes::ZERO, |split| split.cached))
}

fn describe(model: &Model, row: &Row, part: GrowingPart, rise: Rise) -> Finding {
    let rate = Bytes((rise.mib_per_minute * Bytes::mib(1).0 as f64) as u64);
    let seconds = room(model, row).map(|room| room.0.saturating_mul(60) / rate.0.max(1));
    let is_distant = seconds.is_some_and(|seconds| seconds > DISTANT_S);
    // With no split, a cache that is still filling looks the same as a leak.
    let severity = if is_distant || part == GrowingPart::Used { Severity::Note } else { Severity::Problem };
    let outlook = seconds.map_or(String::new(), |seconds| {
        format!(" At that rate the GPU is full in about {}.", span(seconds.saturating_mul(1_000)))
    });
    let (name, advice) = match part {
        GrowingPart::Live => (
            "live",
            format!(
                "{}`vramscope holders {} --growth 10` names what is growing, and --lines adds the lines that \
                 allocate it. Emptying the cache will not help.",
                after_attaching(model, row).unwrap_or_default(),
                row.pid
            ),
        ),
        GrowingPart::Used => (
            "used",
            format!(
                "It may be a leak, or only an allocator's cache that is still filling and would be reused. There \
                 is no split to tell by: {}.",
                row.why_unknown().unwrap_or_default()
            ),
        ),
        GrowingPart::Other => (
            "other",
            "It is outside the allocator: look for process groups, CUDA graphs or library handles that are \
             made again and again and never destroyed."
                .into(),
        ),
    };
    Finding {
        evidence: format!(
            "The floor of {}'s {name} memory on GPU {} has risen by {rate} a minute for the last {}.{outlook}",
            row.pid,
            row.gpu,
            span(rise.over_ms)
        ),
        advice,
        growth: Some(Growth { part, bytes_per_minute: rate, seconds_until_full: seconds }),
        ..Finding::about(Kind::Growing, severity, model, &[row])
    }
}
