//! Random operations on the cache, over a simulated device, checked against a shadow model.

mod device;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use device::{CAPACITY, Device, overlap};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Error;
use super::blocks::Block;
use super::cache::{Cache, Hold};
use super::driver::{Driver, Owner, PoolKey, StreamId};

const MIB: u64 = 1 << 20;
const STREAM: Owner = Owner { stream: StreamId(0), pool: None };

#[derive(Clone, Debug)]
enum Step {
    Allocate { stream: usize, bytes: u64 },
    Free { which: usize, events: usize, pinned: bool },
    FinishEvent(usize),
    RefuseAllocations(u8),
    FailNextFree,
    FailNextMap,
    Capture(bool),
    Unpin,
    ResetPeaks,
    EmptyCache,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let bytes = prop_oneof![1..4096u64, 1..2 * MIB, MIB - 1..MIB + 2, 1..50 * MIB];
    let events = prop_oneof![2 => Just(0), 1 => 1..3usize];
    let step = prop_oneof![
        10 => (0..3usize, bytes).prop_map(|(stream, bytes)| Step::Allocate { stream, bytes }),
        9 => (any::<usize>(), events, prop::bool::weighted(0.1))
            .prop_map(|(which, events, pinned)| Step::Free { which, events, pinned }),
        3 => any::<usize>().prop_map(Step::FinishEvent),
        1 => (1..4u8).prop_map(Step::RefuseAllocations),
        1 => Just(Step::FailNextFree),
        1 => prop::bool::weighted(0.3).prop_map(Step::Capture),
        1 => Just(Step::FailNextMap),
        1 => Just(Step::Unpin),
        1 => Just(Step::ResetPeaks),
        2 => Just(Step::EmptyCache),
    ];
    prop::collection::vec(step, 1..150)
}

/// The cache, beside what the test knows without looking inside it.
struct Model {
    device: Rc<Device>,
    cache: Cache<Rc<Device>>,
    live: Vec<Block>,
    dropped: Vec<(Range<u64>, Hold<usize>)>,
    /// The stream that each segment has served.
    owners: BTreeMap<u64, usize>,
    /// The stream of each block, by address.
    streams: BTreeMap<u64, usize>,
    events: usize,
    allocations: u64,
    ooms: u64,
    peak_live: u64,
}

impl Model {
    fn new(paging: bool) -> Self {
        let device = Rc::new(Device { paging, ..Device::default() });
        let cache = Cache::new(Rc::clone(&device));
        let (live, dropped, owners, streams) = Default::default();
        Self {
            device,
            cache,
            live,
            dropped,
            owners,
            streams,
            events: 0,
            allocations: 0,
            ooms: 0,
            peak_live: 0,
        }
    }

    /// The ranges that must be neither handed out nor freed.
    fn busy(&self) -> Vec<Range<u64>> {
        let held = |hold: &Hold<usize>| hold.pinned || !hold.events.iter().all(|e| self.device.is_done(e));
        let dropped = self.dropped.iter().filter(|(_, hold)| held(hold)).map(|(range, _)| range.clone());
        self.live.iter().map(Block::range).chain(dropped).collect()
    }

    /// The segment or pages behind a block.
    fn segments_of(&self, range: &Range<u64>) -> Vec<u64> {
        let segments = self.device.segments.borrow();
        let touching = segments.iter().map(|(&base, size)| base..base + size).filter(|it| overlap(it, range));
        let touching: Vec<_> = touching.collect();
        let covered: u64 = touching.iter().map(|it| it.end.min(range.end) - it.start.max(range.start)).sum();
        assert_eq!(covered, range.end - range.start, "a block is not wholly backed");
        assert!(self.device.paging || touching.len() == 1, "a block spans segments");
        touching.into_iter().map(|it| it.start).collect()
    }

    fn allocate(&mut self, stream: usize, bytes: u64) {
        let (before, retries) = (self.device.segments.borrow().clone(), self.cache.stats().retries);
        let refusing = self.device.refusals.get() > 0;
        let outcome = self.cache.allocate(StreamId(stream).into(), bytes);
        // A retry may free a segment and get its address again.
        let retried = self.cache.stats().retries > retries;
        self.owners.retain(|base, _| !retried && before.contains_key(base));
        match outcome {
            Ok(block) => {
                assert_eq!((block.size(), block.address() % 512), (bytes.next_multiple_of(512), 0));
                assert!(!self.busy().iter().any(|busy| overlap(busy, &block.range())), "blocks overlap");
                for segment in self.segments_of(&block.range()) {
                    assert_eq!(
                        *self.owners.entry(segment).or_insert(stream),
                        stream,
                        "reused across streams"
                    );
                }
                self.streams.insert(block.address(), stream);
                self.live.push(block);
                self.allocations += 1;
            }
            Err(Error::OutOfMemory { stats, .. }) => {
                self.ooms += 1;
                assert!(stats.releasable == 0 || self.device.capturing.get(), "gave up with cache to spare");
                assert!(refusing || self.device.held() + bytes > CAPACITY, "gave up with room to spare");
            }
            Err(error) => assert!(matches!(error, Error::Driver(_))),
        }
    }

    fn free(&mut self, which: usize, events: usize, pinned: bool) {
        let block = self.live.swap_remove(which % self.live.len());
        let events: Vec<_> = (self.events..self.events + events).collect();
        self.events += events.len();
        self.device.unfinished.borrow_mut().extend(&events);
        let stream = StreamId(self.streams[&block.address()]);
        self.device.in_flight.borrow_mut().push((stream, block.range()));
        self.dropped.push((block.range(), Hold { events: events.clone(), pinned }));
        self.cache.free(block, Hold { events, pinned });
    }

    fn empty_cache(&mut self) {
        // From the model, so that the cache has to notice finished events by itself.
        let predicted = if self.device.capturing.get() { 0 } else { self.releasable() };
        let (held, failing) = (self.device.held(), self.device.fail_next_free.get());
        match self.cache.release() {
            Ok(returned) => assert_eq!((returned, held - self.device.held()), (predicted, predicted)),
            Err(_) => assert!(failing),
        }
    }

    fn releasable(&self) -> u64 {
        let occupied: BTreeSet<_> = self.busy().iter().flat_map(|range| self.segments_of(range)).collect();
        let segments = self.device.segments.borrow();
        segments.iter().filter(|(base, _)| !occupied.contains(base)).map(|(_, size)| size).sum()
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::Allocate { stream, bytes } => self.allocate(stream, bytes),
            Step::Free { .. } if self.live.is_empty() => {}
            Step::Free { which, events, pinned } => self.free(which, events, pinned),
            // These two return early, because `check` would do the cache's noticing for it.
            Step::FinishEvent(which) => return self.device.wait(&(which % self.events.max(1))),
            Step::Unpin => {
                self.dropped.iter_mut().for_each(|(_, hold)| hold.pinned = false);
                return self.cache.unpin();
            }
            Step::RefuseAllocations(count) => self.device.refusals.set(count),
            Step::FailNextFree => self.device.fail_next_free.set(true),
            Step::FailNextMap => self.device.fail_next_map.set(true),
            Step::Capture(open) => self.device.capturing.set(open),
            Step::ResetPeaks => {
                self.cache.reset_peaks();
                self.peak_live = 0;
            }
            Step::EmptyCache => self.empty_cache(),
        }
        self.check();
    }

    fn check(&mut self) {
        let live = self.live.iter().map(Block::size).sum();
        self.peak_live = self.peak_live.max(live);
        let stats = self.cache.stats();
        assert_eq!((stats.live, stats.cached), (live, self.device.held() - live));
        assert_eq!(stats.releasable, self.releasable());
        assert_eq!((stats.allocations, stats.ooms), (self.allocations, self.ooms));
        assert_eq!(stats.peak_live, self.peak_live);
        assert!((self.device.held()..=CAPACITY).contains(&stats.peak_held));
    }
}

fn repeatable(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(repeatable(400))]

    #[test]
    fn the_cache_agrees_with_the_model_and_leaks_nothing(steps in steps(), paging: bool) {
        let mut model = Model::new(paging);
        for step in steps.into_iter().chain([Step::Capture(false), Step::Unpin]) {
            model.apply(step);
        }
        while !model.live.is_empty() {
            model.free(0, 1, false);
        }
        model.device.fail_next_free.set(false);
        drop(model.cache);
        prop_assert_eq!((model.device.held(), model.device.ranges.borrow().len()), (0, 0));
    }
}

#[test]
fn streams_beyond_the_shards_share_them_and_not_their_blocks() {
    let mut model = Model::new(true);
    for stream in (0..2 * super::accounting::SHARDS + 3).chain(0..9) {
        model.apply(Step::Allocate { stream: stream * 16, bytes: 1 + stream as u64 * 512 });
        if stream % 8 != 0 {
            model.apply(Step::Free { which: model.live.len() - 1, events: 0, pinned: false });
        }
    }
    model.apply(Step::EmptyCache);
}

fn free_now(cache: &Cache<Rc<Device>>, block: Block) {
    cache.free(block, Hold { events: Vec::new(), pinned: false });
}

#[test]
fn freed_neighbours_merge_into_a_block_that_neither_could_serve() {
    let Model { cache, device, .. } = Model::new(false);
    let [first, second, _third] = [6, 6, 8].map(|mib| cache.allocate(STREAM, mib * MIB).unwrap());
    let address = first.address();
    free_now(&cache, second);
    free_now(&cache, first);
    assert_eq!(cache.reuse(STREAM, 12 * MIB).unwrap().address(), address);
    assert_eq!(device.held(), 20 * MIB);
}

#[test]
fn the_smallest_block_that_fits_is_chosen() {
    let Model { cache, .. } = Model::new(false);
    let blocks = [40, 12, 30].map(|mib| cache.allocate(STREAM, mib * MIB).unwrap());
    let best = blocks[2].address();
    blocks.into_iter().for_each(|block| free_now(&cache, block));
    assert_eq!(cache.reuse(STREAM, 30 * MIB).unwrap().address(), best);
}

#[test]
fn a_small_block_does_not_strand_a_large_segment() {
    let Model { cache, .. } = Model::new(false);
    free_now(&cache, cache.allocate(STREAM, 100 * MIB).unwrap());
    let _small = cache.allocate(STREAM, 1).unwrap();
    assert_eq!(cache.stats().releasable, 100 * MIB);
}

#[test]
fn a_private_pool_is_kept_apart_until_it_is_dissolved() {
    for paging in [true, false] {
        let Model { cache, .. } = Model::new(paging);
        let graph = Owner { pool: Some(PoolKey(1)), ..STREAM };
        free_now(&cache, cache.allocate(graph, 30 * MIB).unwrap());
        assert!(cache.reuse(STREAM, 30 * MIB).is_none());
        assert_eq!((cache.stats().releasable, cache.release().unwrap()), (0, 0));
        free_now(&cache, cache.reuse(graph, 30 * MIB).unwrap());
        cache.dissolve(PoolKey(1));
        assert_eq!((cache.stats().releasable, cache.release().unwrap()), (30 * MIB, 30 * MIB));
    }
}

proptest! {
    #![proptest_config(repeatable(50))]

    #[test]
    fn a_steady_loop_stops_calling_the_driver(turns in prop::collection::vec((0..5usize, 1..16 * MIB), 1..40)) {
        let Model { cache, device, .. } = Model::new(true);
        let step = || {
            let mut live = [const { None }; 5];
            for &(place, bytes) in &turns {
                live[place].take().into_iter().for_each(|block| free_now(&cache, block));
                live[place] = Some(cache.allocate(STREAM, bytes).unwrap());
            }
            live.into_iter().flatten().for_each(|block| free_now(&cache, block));
            device.calls.get()
        };
        let calls: Vec<_> = (0..60).map(|_| step()).collect();
        prop_assert_eq!(calls[40], calls[59]);
    }
}
