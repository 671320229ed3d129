//! One cache's blocks and counters, kept so that threads on different streams do not wait for each other.
//!
//! Each stream's blocks are in one shard, and a hit locks only that. `cache` decides what to do; this counts.
//!
//! The peak is exact without a shared count of live bytes. The distance from live memory up to the peak is
//! handed out as credit. An allocation that has credit cannot set a new peak. One that cannot get enough
//! locks every shard and adds them up. So live bytes, all credit and `spare` always sum to the lower peak.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};

use super::Stats;
use super::blocks::{Block, Blocks};
use super::driver::{Owner, StreamId};
use super::stats::DriverUse;
use super::sync::{Padded, QuickGuard, QuickLock, lock};

/// The first streams get a shard each, and later ones share those.
pub const SHARDS: usize = 32;
/// A shard may always keep this much credit.
const LEAST_LIMIT: u64 = 32 << 20;

/// `totals` is locked before any shard, and shards in their order.
pub struct Accounting {
    /// The stream that first used each shard. Entries below `used` never change.
    streams: [AtomicUsize; SHARDS],
    /// It rises only while `totals` is locked.
    used: AtomicUsize,
    shards: Box<[QuickLock<Shard>; SHARDS]>,
    /// Credit that no shard has. It changes only while a shard is locked.
    spare: Padded<AtomicU64>,
    totals: Mutex<Totals>,
}

pub struct Shard {
    pub pool: Blocks,
    live: u64,
    allocations: u64,
    credit: u64,
    /// With more credit than this, the shard gives some back.
    limit: u64,
}

/// The figures that no hit changes.
#[derive(Default)]
pub struct Totals {
    /// Bytes that the driver has given and not yet taken back.
    pub held: u64,
    pub retries: u64,
    pub ooms: u64,
    pub traffic: DriverUse,
    /// This and `recent_peak` are what `cache::budget` goes by. Both start afresh when the cache is emptied.
    pub recently_moved: u64,
    pub recent_peak: u64,
    peak_live: u64,
    peak_held: u64,
}

impl Totals {
    pub fn gain(&mut self, bytes: u64, calls: u64) {
        self.held += bytes;
        self.peak_held = self.peak_held.max(self.held);
        self.traffic.driver_calls += calls;
    }
}

/// All the counters at one moment, with every lock held.
pub struct Snapshot<'a> {
    shards: Vec<QuickGuard<'a, Shard>>,
    pub totals: MutexGuard<'a, Totals>,
    pub live: u64,
}

impl Snapshot<'_> {
    pub fn allocations(&self) -> u64 {
        self.shards.iter().map(|shard| shard.allocations).sum()
    }

    pub fn stats(&self) -> Stats {
        let Totals { held, peak_live, peak_held, retries, ooms, .. } = *self.totals;
        let releasable = self.shards.iter().map(|shard| shard.pool.releasable()).sum();
        let (live, allocations) = (self.live, self.allocations());
        Stats { live, cached: held - live, releasable, peak_live, peak_held, allocations, retries, ooms }
    }
}

impl Accounting {
    pub fn new() -> Self {
        let shard =
            |place| Shard { pool: Blocks::new(place as u32), live: 0, allocations: 0, credit: 0, limit: 0 };
        Self {
            streams: Default::default(),
            used: AtomicUsize::new(0),
            shards: Box::new(std::array::from_fn(|place| QuickLock::new(shard(place)))),
            spare: Padded::default(),
            totals: Mutex::default(),
        }
    }

    pub fn totals(&self) -> MutexGuard<'_, Totals> {
        lock(&self.totals)
    }

    #[inline]
    pub fn shard_of(&self, stream: StreamId) -> QuickGuard<'_, Shard> {
        self.shards[self.place_of(stream).unwrap_or_else(|| self.add(stream)) % SHARDS].lock()
    }

    #[inline]
    pub fn shard_holding(&self, block: &Block) -> QuickGuard<'_, Shard> {
        self.shards[block.shard() % SHARDS].lock()
    }

    /// The shards that are in use, each locked when its turn comes.
    pub fn shards(&self) -> impl Iterator<Item = QuickGuard<'_, Shard>> {
        self.shards[..self.used.load(Ordering::Acquire)].iter().map(QuickLock::lock)
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        let totals = self.totals();
        let shards: Vec<_> = self.shards().collect();
        Snapshot { live: shards.iter().map(|shard| shard.live).sum(), shards, totals }
    }

    /// A free block of this size, now counted as live.
    #[inline(always)]
    pub fn take(&self, owner: Owner, size: u64) -> Option<Block> {
        let mut shard = self.shard_of(owner.stream);
        let block = shard.pool.take(owner, size)?;
        self.count(shard, &block);
        Some(block)
    }

    /// Counts a block that was just taken from this shard.
    #[inline]
    pub fn count(&self, mut shard: QuickGuard<'_, Shard>, block: &Block) {
        let size = block.size();
        if shard.credit < size && !self.borrow(&mut shard, size) {
            drop(shard);
            return self.count_near_peak(block.shard(), size);
        }
        shard.credit -= size;
        shard.live += size;
        shard.allocations += 1;
    }

    #[inline]
    pub fn count_freed(&self, shard: &mut Shard, size: u64) {
        shard.live -= size;
        shard.credit += size;
        if shard.credit > shard.limit {
            self.spare.fetch_add(shard.credit - shard.limit / 2, Ordering::Relaxed);
            shard.credit = shard.limit / 2;
        }
    }

    pub fn reset_peaks(&self) {
        let mut all = self.snapshot();
        (all.totals.peak_live, all.totals.peak_held) = (all.live, all.totals.held);
        self.reclaim_credit(all);
    }

    pub fn reset_budget(&self) {
        let mut all = self.snapshot();
        (all.totals.recent_peak, all.totals.recently_moved) = (all.live, 0);
        self.reclaim_credit(all);
    }

    #[inline]
    fn place_of(&self, stream: StreamId) -> Option<usize> {
        let used = self.used.load(Ordering::Acquire);
        let own = self.streams.iter().take(used).position(|first| first.load(Ordering::Relaxed) == stream.0);
        // Handles are aligned addresses, which a prime spreads evenly.
        own.or_else(|| (used == SHARDS).then_some(stream.0 % 31))
    }

    #[cold]
    fn add(&self, stream: StreamId) -> usize {
        let totals = self.totals();
        let place = self.place_of(stream).unwrap_or_else(|| {
            let place = self.used.load(Ordering::Relaxed);
            self.streams[place].store(stream.0, Ordering::Relaxed);
            self.used.store(place + 1, Ordering::Release);
            place
        });
        drop(totals);
        // The limits depend on the number of shards.
        self.reclaim_credit(self.snapshot());
        place
    }

    /// Takes enough spare credit for `size` bytes, and some for the next allocations.
    #[cold]
    fn borrow(&self, shard: &mut Shard, size: u64) -> bool {
        let (needed, mut taken) = (size - shard.credit, 0);
        let outcome = self.spare.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |spare| {
            taken = needed + (spare.checked_sub(needed)? / 8).min(shard.limit / 2);
            Some(spare - taken)
        });
        outcome.map(|_| shard.credit += taken).is_ok()
    }

    #[cold]
    fn count_near_peak(&self, place: usize, size: u64) {
        let mut all = self.snapshot();
        all.shards[place].live += size;
        all.shards[place].allocations += 1;
        all.live += size;
        all.totals.peak_live = all.totals.peak_live.max(all.live);
        all.totals.recent_peak = all.totals.recent_peak.max(all.live);
        self.reclaim_credit(all);
    }

    fn reclaim_credit(&self, mut all: Snapshot<'_>) {
        let peak = all.totals.peak_live.min(all.totals.recent_peak);
        self.spare.store(peak - all.live, Ordering::Relaxed);
        // Together the shards keep up to an eighth of the peak. A lone one has nobody to share with.
        let limit = match all.shards.len() as u64 {
            0 | 1 => u64::MAX,
            shards => (peak / 8 / shards).max(LEAST_LIMIT),
        };
        all.shards.iter_mut().for_each(|shard| (shard.credit, shard.limit) = (0, limit));
    }
}
