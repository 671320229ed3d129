//! Spreads reads of `/proc` that never block over several cores. They are nearly all kernel time.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// More would take a shared machine's cores from its jobs, for little gain.
const MOST_THREADS: usize = 8;

static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// How many threads this many items deserve, if one is worth starting for `each` of them.
pub fn threads_for(items: usize, each: usize) -> usize {
    if items < 2 * each { 1 } else { (items / each).min(MOST_THREADS).min(*CORES) }
}

/// The results, in the order of the items. The calling thread does its share, or all if no other starts.
pub fn map<T: Sync, R: Send>(items: &[T], each: usize, read: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let work = || -> Vec<(usize, R)> {
        let places = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        places.map_while(|place| Some((place, read(items.get(place)?)))).collect()
    };
    let mut results = thread::scope(|scope| {
        let start = |_| thread::Builder::new().name("proc".into()).spawn_scoped(scope, work).ok();
        let others: Vec<_> = (1..threads_for(items.len(), each)).filter_map(start).collect();
        let mut results = work();
        for other in others {
            results.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|&(place, _)| place);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_item_is_read_once_and_keeps_its_place() {
        for count in [0, 1, 5_000] {
            let items = Vec::from_iter(0..count);
            assert_eq!(super::map(&items, 1, |item| item * 2), Vec::from_iter((0..2 * count).step_by(2)));
        }
    }
}
