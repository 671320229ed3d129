//! One plain sentence on what a row's memory is, and on the key that would free it.
//!
//! The process table and the page of details show it. What a cache is worth is for `findings::cache` to say.

use crate::monitor::findings::cache::{NEGLIGIBLE, cannot_release, taken_back};
use crate::monitor::model::{Look, Row, Split};
use crate::monitor::sample::SplitSource;
use crate::monitor::text::list;
use crate::monitor::units::{Bytes, span};

pub fn verdict(look: &Look, row: &Row) -> String {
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
        _ if let Some((live, other)) = row.own_buffers().zip(row.other()) => {
            format!(
                "{live} is in its buffers, and {other} in CUDA's context and libraries; press w to see where each was made."
            )
        }
        (_, why) => format!("The split is unknown: {}.", why.unwrap_or_default().on(look.model.ssh())),
    }
}

fn of_split(row: &Row, split: &Split) -> String {
    let other = row.other().unwrap_or_default();
    let Split { live, cached, releasable, .. } = *split;
    let gain = match (releasable, split.releasable_exact) {
        (Bytes::ZERO, _) => "nothing".to_owned(),
        (size, true) => size.to_string(),
        (size, false) => format!("up to {size}"),
    };
    let has_agent = split.source != SplitSource::Peek
        && split.pools.iter().any(|pool| pool.backend.starts_with("pytorch"));
    let holders = if has_agent { "; press w to see what holds it" } else { "" };
    let kept: u64 = split.pools.iter().filter(|pool| !pool.can_release).map(|pool| pool.cached.0).sum();
    let is_mostly_kept = Bytes(kept) >= cached - Bytes(kept);
    if other > live + cached && cached < NEGLIGIBLE.max(Bytes(other.0 / 4)) {
        let which = if row.parts().is_some() { "; press w to see which" } else { "" };
        format!("{other} is other: the CUDA context and libraries, outside any cache{which}. {live} is live.")
    } else if let Some(why) = cannot_release(&split.pools).filter(|_| is_mostly_kept) {
        let rest = if releasable >= NEGLIGIBLE {
            format!(" E would return {gain} of the rest.")
        } else {
            String::new()
        };
        format!("{live} is live and {cached} is cache, but {why}.{rest}")
    } else if let Some(warning) = taken_back(row) {
        format!("{live} is live. Emptying the cache would return {gain}, but it {warning}.")
    } else if cached > live && releasable >= NEGLIGIBLE && split.source == SplitSource::Peek {
        format!(
            "{cached} is cache and only {live} is live: emptying the cache would return {gain}. If it is Python, E attaches it and does that."
        )
    } else if cached > live && releasable >= NEGLIGIBLE {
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
        let verdict = super::verdict(&scene.look(), &scene.look().model.rows[0]);
        assert!(verdict.contains("JAX cannot release") && verdict.contains("PREALLOCATE=false"), "{verdict}");
    }
}
