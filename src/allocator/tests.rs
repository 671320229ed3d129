//! Random operations on the cache, over a simulated device, checked against a shadow model.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Error;
use super::cache::{Cache, Hold};
use super::driver::{Driver, StreamId};
use super::segments::Block;

const MIB: u64 = 1 << 20;
const CAPACITY: u64 = 160 * MIB;
const STREAM: super::driver::Owner = super::driver::Owner { stream: StreamId(0), pool: None };

#[derive(Default)]
struct Device {
    /// Sizes by address. Segments are packed together, to catch a merge across two of them.
    segments: RefCell<BTreeMap<u64, u64>>,
    unfinished: RefCell<BTreeSet<usize>>,
    refusals: Cell<u8>,
    fail_next_free: Cell<bool>,
    capturing: Cell<bool>,
}

impl Device {
    fn held(&self) -> u64 {
        self.segments.borrow().values().sum()
    }
}

impl Driver for Rc<Device> {
    type Event = usize;

    fn alloc(&self, bytes: u64) -> Result<Option<u64>, Error> {
        let refused = self.refusals.replace(self.refusals.get().saturating_sub(1)) > 0;
        if refused || self.held() + bytes > CAPACITY {
            return Ok(None);
        }
        let mut segments = self.segments.borrow_mut();
        let mut address = 2 * MIB;
        for (&base, &size) in segments.iter() {
            if address + bytes > base {
                address = base + size;
            }
        }
        segments.insert(address, bytes);
        Ok(Some(address))
    }

    fn free(&self, address: u64) -> Result<(), Error> {
        assert!(!self.capturing.get(), "freed during a capture");
        if self.fail_next_free.take() {
            return Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN).into());
        }
        self.segments.borrow_mut().remove(&address).expect("freed something that is not a segment");
        Ok(())
    }

    fn is_done(&self, event: &usize) -> bool {
        !self.unfinished.borrow().contains(event)
    }

    fn wait(&self, event: &usize) {
        self.unfinished.borrow_mut().remove(event);
    }

    fn is_capturing(&self) -> bool {
        self.capturing.get()
    }
}

#[derive(Clone, Debug)]
enum Step {
    Allocate { stream: usize, bytes: u64 },
    Free { which: usize, events: usize, pinned: bool },
    FinishEvent(usize),
    RefuseAllocations(u8),
    FailNextFree,
    Capture(bool),
    Unpin,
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
        1 => Just(Step::Unpin),
        2 => Just(Step::EmptyCache),
    ];
    prop::collection::vec(step, 1..150)
}

fn range(block: &Block) -> Range<u64> {
    block.address()..block.address() + block.size()
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// The cache, beside what the test knows without looking inside it.
struct Model {
    device: Rc<Device>,
    cache: Cache<Rc<Device>>,
    live: Vec<Block>,
    dropped: Vec<(Range<u64>, Hold<usize>)>,
    /// The stream that each segment has served.
    owners: BTreeMap<u64, usize>,
    events: usize,
    allocations: u64,
    ooms: u64,
    peak_live: u64,
}

impl Model {
    fn new() -> Self {
        let device = Rc::new(Device::default());
        let cache = Cache::new(Rc::clone(&device));
        let (live, dropped, owners) = Default::default();
        Self { device, cache, live, dropped, owners, events: 0, allocations: 0, ooms: 0, peak_live: 0 }
    }

    /// The ranges that must be neither handed out nor freed.
    fn busy(&self) -> Vec<Range<u64>> {
        let held = |hold: &Hold<usize>| hold.pinned || !hold.events.iter().all(|e| self.device.is_done(e));
        let dropped = self.dropped.iter().filter(|(_, hold)| held(hold)).map(|(range, _)| range.clone());
        self.live.iter().map(range).chain(dropped).collect()
    }

    fn segment_of(&self, range: &Range<u64>) -> u64 {
        let segments = self.device.segments.borrow();
        let (&base, &size) = segments.range(..=range.start).next_back().expect("a block has no segment");
        assert!(range.end <= base + size, "a block lies outside its segment");
        base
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
                assert!(!self.busy().iter().any(|busy| overlap(busy, &range(&block))), "blocks overlap");
                let segment = self.segment_of(&range(&block));
                assert_eq!(*self.owners.entry(segment).or_insert(stream), stream, "reused across streams");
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
        self.dropped.push((range(&block), Hold { events: events.clone(), pinned }));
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
        let occupied: BTreeSet<_> = self.busy().iter().map(|range| self.segment_of(range)).collect();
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
            Step::Capture(open) => self.device.capturing.set(open),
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

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_cache_agrees_with_the_model_and_leaks_nothing(steps in steps()) {
        let mut model = Model::new();
        for step in steps.into_iter().chain([Step::Capture(false), Step::Unpin]) {
            model.apply(step);
        }
        while !model.live.is_empty() {
            model.free(0, 1, false);
        }
        model.device.fail_next_free.set(false);
        drop(model.cache);
        prop_assert_eq!(model.device.held(), 0);
    }
}

fn free_now(cache: &Cache<Rc<Device>>, block: Block) {
    cache.free(block, Hold { events: Vec::new(), pinned: false });
}

#[test]
fn freed_neighbours_merge_into_a_block_that_neither_could_serve() {
    let Model { cache, device, .. } = Model::new();
    let [first, second, _third] = [6, 6, 8].map(|mib| cache.allocate(STREAM, mib * MIB).unwrap());
    let address = first.address();
    free_now(&cache, second);
    free_now(&cache, first);
    assert_eq!(cache.reuse(STREAM, 12 * MIB).unwrap().address(), address);
    assert_eq!(device.held(), 20 * MIB);
}

#[test]
fn the_smallest_block_that_fits_is_chosen() {
    let Model { cache, .. } = Model::new();
    let blocks = [40, 12, 30].map(|mib| cache.allocate(STREAM, mib * MIB).unwrap());
    let best = blocks[2].address();
    blocks.into_iter().for_each(|block| free_now(&cache, block));
    assert_eq!(cache.reuse(STREAM, 30 * MIB).unwrap().address(), best);
}

#[test]
fn a_small_block_does_not_strand_a_large_segment() {
    let Model { cache, .. } = Model::new();
    free_now(&cache, cache.allocate(STREAM, 100 * MIB).unwrap());
    let _small = cache.allocate(STREAM, 1).unwrap();
    assert_eq!(cache.stats().releasable, 100 * MIB);
}
