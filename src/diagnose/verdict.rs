//! One plain sentence on what a row's memory is, and what would free it.

use crate::model::{Row, Split};
use crate::text::list;
use crate::units::{Bytes, span};

/// Less than this is not worth a key press.
const TRIFLE: Bytes = Bytes::mib(64);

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
            let age = split.stale_ms.map(|ms| format!("As of {} ago, ", span(ms))).unwrap_or_default();
            age + &of_split(split, row.other().unwrap_or_default())
        }
        (_, why) => format!("The split is unknown: {}.", why.unwrap_or_default()),
    }
}

fn of_split(split: &Split, other: Bytes) -> String {
    let Split { live, cached, releasable, .. } = *split;
    let gain = match (releasable, split.releasable_exact) {
        (Bytes::ZERO, _) => "nothing".to_owned(),
        (size, true) => size.to_string(),
        (size, false) => format!("up to {size}"),
    };
    let has_agent = split.pools.iter().any(|pool| pool.backend.starts_with("pytorch"));
    let holders = if has_agent { "; press w to see what holds it" } else { "" };
    if other > live + cached && cached < TRIFLE.max(Bytes(other.0 / 4)) {
        format!("{other} is other: the CUDA context and libraries, which only exit frees. {live} is live.")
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
