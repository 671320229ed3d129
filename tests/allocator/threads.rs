//! The counters stay exact while threads allocate on streams of their own.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::standin::*;

const THREADS: u64 = 6;
const TURNS: u64 = 5000;

#[test]
fn the_peak_is_one_that_really_occurred() {
    with_paging(|| {
        let (allocator, first) = job(0);
        // One count runs behind the allocator's live bytes and one ahead, so their peaks enclose its peak.
        let [behind, ahead, least, most] = [const { AtomicU64::new(0) }; 4];
        let work = |thread: u64, barrier: &Barrier| {
            let stream = first.context().new_stream().unwrap();
            barrier.wait();
            for turn in 0..TURNS {
                let size = (1 + (turn * 7 + thread) % 5) * 8 * MIB;
                most.fetch_max(ahead.fetch_add(size, SeqCst) + size, SeqCst);
                let buffer = bytes(&allocator, &stream, size);
                least.fetch_max(behind.fetch_add(size, SeqCst) + size, SeqCst);
                std::thread::yield_now();
                behind.fetch_sub(size, SeqCst);
                drop(buffer);
                ahead.fetch_sub(size, SeqCst);
            }
        };
        // First each thread alone, where the sum of the streams' peaks would be far too high.
        (0..THREADS).for_each(|thread| work(thread, &Barrier::new(1)));
        assert_eq!(allocator.stats(0).peak_live, 40 * MIB);

        let (work, barrier) = (&work, &Barrier::new(THREADS as usize));
        std::thread::scope(|scope| {
            (0..THREADS).for_each(|thread| _ = scope.spawn(move || work(thread, barrier)))
        });
        let stats = allocator.stats(0);
        assert!((least.into_inner()..=most.into_inner()).contains(&stats.peak_live), "{stats:?}");
        assert_eq!((stats.live, stats.cached, stats.allocations), (0, held(0), 2 * THREADS * TURNS));
    });
}
