//! `growing`: the floor of live or of other memory is rising, or of all of it where there is no split.

use super::rise::{self, Climb, Rise};
use super::subject::after_attaching;
use crate::monitor::advice::{Advice, Program::*};
use crate::monitor::model::breakdown::{self, Part};
use crate::monitor::model::{Finding, GrowingPart, Growth, Kind, Model, Row, Severity};
use crate::monitor::sample::ledger::What;
use crate::monitor::units::{Bytes, span};

/// A rise that takes longer than this to run out of room will outlast most jobs.
const DISTANT_S: u64 = 7 * 86_400;
/// A climb that outlasts this is not the loading of a model.
const LONGEST_LOAD_MS: u64 = 10 * 60_000;
/// Weights come faster than this even over a slow network, in MiB a second.
const SLOWEST_LOAD: f64 = 30.0;
/// A job that also frees memory, as one that converts its weights does, is given the doubt only from this pace.
const USUAL_LOAD: f64 = 100.0;

pub fn find(model: &Model) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (row, _) in model.jobs() {
        let rise = row.used.and_then(|used| rise::find(&row.activity.used, used.gib() * 1024.0));
        if let Some((rise, used)) = rise.zip(row.used) {
            let climb = rise::climb(&row.activity.used, rise);
            let may_be_loading =
                culprit(row, rise).is_some() && may_be_loading(rise, climb, used.gib() * 1024.0, false);
            findings.push(describe(model, row, GrowingPart::Used, rise, may_be_loading));
        }
        let Some(split) = row.recent_split() else { continue };
        let live = if split.history.is_empty() { &row.activity.live } else { &split.history };
        // The steps of a job free their activations, and leave it below its peak.
        let is_at_peak = split.peak_live <= split.live + Bytes::mib(1);
        for (part, rings, now, only_gains) in [
            (GrowingPart::Live, live, Some(split.live), is_at_peak),
            (GrowingPart::Other, &row.activity.other, row.other(), false),
        ] {
            let Some(now_mib) = now.map(|now| now.gib() * 1024.0) else { continue };
            let Some(rise) = rise::find(rings, now_mib) else { continue };
            let may_be_loading = may_be_loading(rise, rise::climb(rings, rise), now_mib, only_gains);
            findings.push(describe(model, row, part, rise, may_be_loading));
        }
    }
    findings
}

fn may_be_loading(rise: Rise, climb: Climb, now_mib: f64, only_gains: bool) -> bool {
    let pace = rise.mib_per_minute / 60.0;
    let is_first = climb.fills_history || climb.mib >= 0.75 * now_mib;
    climb.ms < LONGEST_LOAD_MS && ((only_gains && pace >= SLOWEST_LOAD) || (is_first && pace >= USUAL_LOAD))
}

/// The part outside any allocator that accounts for most of a rise.
fn culprit(row: &Row, rise: Rise) -> Option<Part> {
    let (age_ms, before) =
        row.activity.parts.iter().min_by_key(|(age_ms, _)| age_ms.abs_diff(rise.over_ms))?;
    let expected_mib = rise.mib_per_minute * rise.over_ms.min(*age_ms) as f64 / 60_000.0;
    let is_most =
        |part: &Part| part.grown.is_some_and(|grown| grown > 0 && 2.0 * (grown >> 20) as f64 >= expected_mib);
    // A pool that does not report may only be filling.
    let has_silent_pool = row.breakdown.as_ref()?.as_ref().ok()?.has_silent_pool;
    let first = breakdown::compared(before, row.parts()?).into_iter().next();
    first.filter(|part| is_most(part) && part.what != What::Unknown && !has_silent_pool)
}

/// How much further a part can grow, and the job's own limit if that is what stops it.
fn room(model: &Model, row: &Row, part: GrowingPart) -> Option<(Bytes, Option<Bytes>)> {
    let free = model.memory_for(row)?.free;
    // Only what is live can use up the job's cache, and only that is held to its limit.
    let Some(split) = row.recent_split().filter(|_| part == GrowingPart::Live) else {
        return Some((free, None));
    };
    // A limit that was lowered below what is held leaves nothing more, but the cache can still be used.
    let allowed = |limit: Bytes| limit - split.held();
    let limit = split.limit().filter(|&limit| allowed(limit) < free);
    Some((split.cached + limit.map_or(free, allowed), limit))
}

fn describe(model: &Model, row: &Row, part: GrowingPart, rise: Rise, may_be_loading: bool) -> Finding {
    let rate = Bytes((rise.mib_per_minute * Bytes::mib(1).0 as f64) as u64);
    let (room, limit) = room(model, row, part).unzip();
    let seconds = room.map(|room| room.0.saturating_mul(60) / rate.0.max(1));
    let is_distant = seconds.is_some_and(|seconds| seconds > DISTANT_S);
    let culprit = culprit(row, rise).filter(|_| part != GrowingPart::Live);
    // With no split and no name, a cache that is still filling looks the same as a leak.
    let severity = if is_distant || may_be_loading || (part == GrowingPart::Used && culprit.is_none()) {
        Severity::Note
    } else {
        Severity::Problem
    };
    let outlook = seconds.map_or(String::new(), |seconds| {
        let premise = if may_be_loading { "If that goes on," } else { "At that rate" };
        let end = match limit.flatten() {
            Some(limit) => format!("it reaches its own limit of {limit}"),
            None if model.is_unified(row.gpu) => "system memory is full".into(),
            None => "the GPU is full".into(),
        };
        format!(" {premise} {end} in about {}.", span(seconds.saturating_mul(1_000)))
    });
    let holders = Vramscope.run(&format!("holders {} --growth 10", row.pid), &[]);
    let advice = match part {
        _ if let Some(culprit) = &culprit => {
            advice![
                culprit.remedy().map(|remedy| format!("{remedy} ")).unwrap_or_default(),
                holders,
                " shows all that grows."
            ]
        }
        GrowingPart::Live => advice![
            after_attaching(model, row).unwrap_or_default(),
            holders,
            " names what is growing, and --lines adds the lines that allocate it. Emptying the cache will not help."
        ],
        GrowingPart::Used => advice![
            "It may be a leak, or only an allocator's cache that is still filling and would be reused. There is no \
             split to tell by: ",
            row.why_unknown().unwrap_or_default(),
            "."
        ],
        GrowingPart::Other if row.breakdown.is_some() => {
            advice!["It is outside the allocator: ", holders, " shows it by library."]
        }
        GrowingPart::Other => advice![
            "It is outside the allocator, as process groups, CUDA graphs and library handles are. After ",
            Vramscope.run("attach", &[row.pid]),
            ", ",
            holders,
            " names the library and the line."
        ],
    };
    let named =
        culprit.as_ref().map(|culprit| format!(" It is in {}.", culprit.description())).unwrap_or_default();
    Finding {
        evidence: format!(
            "The floor of {}'s {part} memory on GPU {} has risen by {rate} a minute for the last {}.{named}{outlook}",
            row.pid,
            row.gpu,
            span(rise.over_ms)
        ),
        advice: if may_be_loading {
            advice!["It may only be loading a model. If not: ", advice]
        } else {
            advice
        },
        growth: Some(Growth { part, bytes_per_minute: rate, seconds_until_full: seconds }),
        grows_in: culprit,
        ..Finding::about(Kind::Growing, severity, model, &[row])
    }
}
