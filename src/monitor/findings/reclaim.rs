//! What could be had back from a row, given its findings. The metrics and the overview of hosts add it up.

use super::cache::spare;
use crate::monitor::model::{Kind, Look, Row, Severity};
use crate::monitor::units::Bytes;

/// What a row could give back with no work lost: why, how much, and whether that is exact.
pub fn reclaimable(look: &Look, row: &Row) -> Option<(&'static str, Bytes, bool)> {
    let found = |kind| look.findings_on(row).find(|finding| finding.kind == kind);
    // A mere note is a kernel that someone may come back to, or a guess from a context's size.
    let problem = |kind| found(kind).filter(|finding| finding.severity == Severity::Problem);
    if let Some(orphan) = problem(Kind::Orphan) {
        // A probable orphan may be at work, and then none of its memory is to be had.
        let is_certain = orphan.certain == Some(true);
        return Some((if is_certain { "orphan" } else { "probable_orphan" }, row.used?, is_certain));
    }
    if problem(Kind::StrayContext).is_some() {
        return Some(("stray_context", row.used?, true));
    }
    let reason = if found(Kind::IdleCache).is_some() { "idle_cache" } else { "cache" };
    let is_exact = row.fresh_split()?.releasable_exact;
    // What a working job would take straight back is not to be had.
    Some(spare(row).map_or((reason, row.releasable()?, is_exact), |spare| (reason, spare, false)))
}
