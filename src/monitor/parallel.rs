//! Maps a function over a slice on several threads. The results keep the order of the items.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

const MOST_BLOCKING_THREADS: usize = 64;
/// More would take a shared machine's cores from its jobs, for little gain.
const MOST_BUSY_THREADS: usize = 8;

static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// For work that may block, such as a request to a job. Up to 64 items run at once, so none waits for another.
pub fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    map_on(items.len().min(MOST_BLOCKING_THREADS), items, work)
}

/// The number of threads for work that never blocks, if one is worth starting for every `per_thread` items.
pub fn threads_for(items: usize, per_thread: usize) -> usize {
    if items < 2 * per_thread { 1 } else { (items / per_thread).min(MOST_BUSY_THREADS).min(*CORES) }
}

/// The calling thread is one of the `threads`, and does all the work if no other can be started.
pub fn map_on<T: Sync, R: Send>(threads: usize, items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take_items = || -> Vec<(usize, R)> {
        let places = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        places.map_while(|place| Some((place, work(items.get(place)?)))).collect()
    };
    let mut results = thread::scope(|scope| {
        let start = |_| thread::Builder::new().name("parallel".into()).spawn_scoped(scope, take_items).ok();
        let others: Vec<_> = (1..threads).filter_map(start).collect();
        let mut results = take_items();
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
            assert_eq!(super::map_on(2, &items, |item| item * 2), Vec::from_iter((0..2 * count).step_by(2)));
        }
    }

    #[test]
    fn items_that_block_do_not_wait_for_each_other() {
        let (started, changed) = (std::sync::Mutex::new(0), std::sync::Condvar::new());
        let sees_all_start = |_: &()| {
            *started.lock().unwrap() += 1;
            changed.notify_all();
            let limit = std::time::Duration::from_secs(60);
            !changed
                .wait_timeout_while(started.lock().unwrap(), limit, |count| *count < 64)
                .unwrap()
                .1
                .timed_out()
        };
        assert_eq!(super::map(&[(); 64], sees_all_start), [true; 64]);
    }
}
