//! One context's cache: when a block may be reused, when to grow, and when to release.
//!
//! Where blocks lie, and what they add up to, is in `accounting`. The lock that an allocation needs is never held across
//! a driver call, so a slow free on one thread does not stop cache hits on another.

use std::sync::Mutex;

use super::accounting::Accounting;
use super::blocks::{ALIGNMENT, Arena, Block, LARGEST_SMALL_BLOCK, Piece};
use super::driver::{Driver, Owner, PAGE, PoolKey, StreamId};
use super::stats::DriverUse;
use super::sync::lock;
use super::{Error, Stats};

/// What must happen before a dropped buffer's block is reused.
pub struct Hold<E> {
    /// Other streams must reach these events.
    pub events: Vec<E>,
    /// A graph may point at the block, and only the job knows when that graph is gone.
    pub pinned: bool,
}

/// Dropped blocks, each with the events that it waits for.
type Held<E> = Vec<(Block, Vec<E>)>;

/// Locks are taken in the order `releasing`, `waiting`, `accounting`.
pub struct Cache<D: Driver> {
    driver: D,
    /// Held throughout a release, so that an allocation short of memory can wait for its end.
    releasing: Mutex<()>,
    waiting: Mutex<Held<D::Event>>,
    pinned: Mutex<Held<D::Event>>,
    accounting: Accounting,
}

impl<D: Driver> Cache<D> {
    pub fn new(driver: D) -> Self {
        Self {
            driver,
            releasing: Mutex::default(),
            waiting: Mutex::default(),
            pinned: Mutex::default(),
            accounting: Accounting::new(),
        }
    }

    pub fn driver(&self) -> &D {
        &self.driver
    }

    /// A block from the cache, with no driver call. `bytes` is from 1 to `isize::MAX`.
    #[inline(always)]
    pub fn reuse(&self, owner: Owner, bytes: u64) -> Option<Block> {
        self.accounting.take(owner, bytes.next_multiple_of(ALIGNMENT))
    }

    /// A block from the cache or else the driver. `bytes` is from 1 to `isize::MAX`.
    pub fn allocate(&self, owner: Owner, bytes: u64) -> Result<Block, Error> {
        let size = bytes.next_multiple_of(ALIGNMENT);
        self.await_peers();
        if let Some(block) = self.reuse(owner, size) {
            return Ok(block);
        }
        if let Some(block) = self.grow(owner, size, false)? {
            return Ok(block);
        }
        if let Some(block) = self.retry(owner, size)? {
            return Ok(block);
        }
        self.accounting.totals().ooms += 1;
        Err(Error::OutOfMemory { requested: bytes, stats: self.stats() })
    }

    pub fn free(&self, block: Block, hold: Hold<D::Event>) {
        if hold.events.is_empty() && !hold.pinned {
            return self.free_now(block);
        }
        self.count_freed(&block);
        self.hold(block, hold);
    }

    /// For a block that nothing holds back.
    #[inline]
    pub fn free_now(&self, block: Block) {
        let mut shard = self.accounting.shard_holding(&block);
        self.accounting.count_freed(&mut shard, block.size());
        shard.pool.give(block);
    }

    /// The first half of `free`, for a block whose events are not known yet. `hold` is the second.
    pub fn count_freed(&self, block: &Block) {
        self.accounting.count_freed(&mut self.accounting.shard_holding(block), block.size());
    }

    pub fn hold(&self, block: Block, hold: Hold<D::Event>) {
        lock(if hold.pinned { &self.pinned } else { &self.waiting }).push((block, hold.events));
    }

    pub fn unpin(&self) {
        let unpinned = std::mem::take(&mut *lock(&self.pinned));
        lock(&self.waiting).extend(unpinned);
    }

    pub fn stats(&self) -> Stats {
        self.collect_finished();
        self.accounting.snapshot().stats()
    }

    /// Unlike `stats`, this makes no driver call.
    pub fn allocations(&self) -> u64 {
        self.accounting.snapshot().allocations()
    }

    /// Whether any memory belongs to this stream.
    pub fn serves(&self, stream: StreamId) -> bool {
        self.accounting.shard_of(stream).pool.serves(stream)
    }

    pub fn traffic(&self) -> DriverUse {
        self.accounting.totals().traffic
    }

    pub fn reset_peaks(&self) {
        self.accounting.reset_peaks();
    }

    /// Makes a private pool's memory releasable, now that its graphs are gone.
    pub fn dissolve(&self, pool: PoolKey) {
        self.accounting.shards().for_each(|mut shard| shard.pool.dissolve(pool));
    }

    pub fn await_release(&self) {
        drop(lock(&self.releasing));
    }

    /// Returns the releasable memory to the driver, and gives its size.
    ///
    /// It stops short if a capture is open or begins.
    pub fn release(&self) -> Result<u64, Error> {
        let _releasing = lock(&self.releasing);
        let returned = self.release_chosen(|_| true, u64::MAX)?;
        self.accounting.reset_budget();
        Ok(returned)
    }

    /// The same for some streams only. Rather than wait for a release in progress, it does nothing.
    pub fn release_streams(&self, streams: &[StreamId]) -> Result<u64, Error> {
        let Ok(_releasing) = self.releasing.try_lock() else { return Ok(0) };
        self.release_chosen(|owner| streams.contains(&owner.stream), u64::MAX)
    }

    /// `wanted` applies to each shard, so limit it only when choosing one stream.
    fn release_chosen(&self, chosen: impl Fn(Owner) -> bool, wanted: u64) -> Result<u64, Error> {
        self.collect_finished();
        if self.driver.is_capturing() {
            return Ok(0);
        }
        // Taken before the wait, so that no work queued after it can touch them.
        let mut pieces: Vec<_> =
            self.accounting.shards().flat_map(|mut shard| shard.pool.claim_spare(&chosen, wanted)).collect();
        let outcome = self.free_pieces(&mut pieces);
        let returned = pieces.iter().map(Piece::unbacked).sum();
        pieces.into_iter().for_each(|piece| self.accounting.shard_holding(&piece.block).pool.restore(piece));
        let empty: Vec<_> =
            self.accounting.shards().flat_map(|mut shard| shard.pool.detach_empty()).collect();
        self.accounting.totals().traffic.driver_calls += empty.len() as u64;
        empty.into_iter().for_each(|arena| self.driver.unreserve(arena.base..arena.base + arena.size));
        outcome.map(|()| returned)
    }

    /// Frees the memory behind the pieces, and leaves in `backed` what it did not get to.
    fn free_pieces(&self, pieces: &mut [Piece]) -> Result<(), Error> {
        let streams: Vec<_> =
            pieces.iter().filter(|piece| piece.paged).map(|piece| piece.owner.stream).collect();
        if !streams.is_empty() {
            self.accounting.totals().traffic.driver_calls += 1;
            if !self.driver.drain(&streams)? {
                return Ok(());
            }
        }
        // Freeing a graph's segment waits for its last launch, which may use pages that were freed in its capture.
        pieces.sort_by_key(|piece| piece.paged);
        for piece in pieces {
            while piece.backed > 0 {
                if self.driver.is_capturing() {
                    return Ok(());
                }
                let step = if piece.paged { PAGE } else { piece.backed };
                let address = piece.block.address() + piece.backed - step;
                if piece.paged { self.driver.unmap(address) } else { self.driver.free(address) }?;
                piece.backed -= step;
                let mut totals = self.accounting.totals();
                totals.held -= step;
                totals.traffic.driver_calls += 1;
            }
        }
        Ok(())
    }

    /// `minimal` asks for the smallest arena that holds the block.
    fn grow(&self, owner: Owner, size: u64, minimal: bool) -> Result<Option<Block>, Error> {
        let Some(mut room) = self.find_room(owner, size, minimal)? else { return Ok(None) };
        let outcome = self.back(owner, size, &mut room, minimal);
        let mut shard = self.accounting.shard_of(owner.stream);
        if let Ok(true) = outcome {
            let block = shard.pool.occupy(&room, size);
            self.accounting.count(shard, &block);
            return Ok(Some(block));
        }
        room.into_iter().for_each(|piece| shard.pool.restore(piece));
        outcome.map(|_| None)
    }

    fn find_room(&self, owner: Owner, size: u64, minimal: bool) -> Result<Option<Vec<Piece>>, Error> {
        if let Some(room) = self.accounting.shard_of(owner.stream).pool.claim_room(owner, size) {
            return Ok(Some(room));
        }
        // A graph's last launch may be on any stream. Freeing a segment waits for that by itself, while pages
        // would need the context synchronised, which breaks any other library's capture.
        let paged = owner.pool.is_none() && self.driver.has_paging(owner.stream);
        let bytes = match (minimal, paged) {
            (true, _) => smallest_arena(size),
            (false, true) => reservation_size(size),
            (false, false) => segment_size(size),
        };
        let base = if paged { self.driver.reserve(bytes) } else { self.driver.alloc(bytes) }?;
        let Some(base) = base else { return Ok(None) };
        self.accounting.totals().gain(if paged { 0 } else { bytes }, 1);
        let mut shard = self.accounting.shard_of(owner.stream);
        shard.pool.attach(Arena { base, size: bytes, paged }, owner, size);
        Ok(shard.pool.claim_room(owner, size))
    }

    /// Maps what the room lacks. False if the device is full.
    fn back(&self, owner: Owner, size: u64, room: &mut [Piece], is_last_try: bool) -> Result<bool, Error> {
        self.trim_to_budget(owner, size, room.iter().map(Piece::unbacked).sum())?;
        for piece in room.iter_mut().filter(|piece| piece.backed == 0) {
            piece.backed = self.driver.map(piece.block.range(), is_last_try)?;
            self.accounting.totals().gain(piece.backed, piece.backed / PAGE);
            if piece.backed < piece.block.size() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Gives up free pages elsewhere, as far as `growth` would take the pool over its budget.
    fn trim_to_budget(&self, owner: Owner, size: u64, growth: u64) -> Result<(), Error> {
        if growth == 0 {
            return Ok(());
        }
        let all = self.accounting.snapshot();
        let budget = budget(all.totals.recent_peak.max(all.live + size), all.totals.recently_moved);
        let excess = (all.totals.held + growth).saturating_sub(budget).min(growth);
        drop(all);
        if excess == 0 {
            return Ok(());
        }
        let Ok(_releasing) = self.releasing.try_lock() else { return Ok(()) };
        // Another stream's pages, or a graph's, would mean waiting for work that may be waiting for ours.
        let moved =
            self.release_chosen(|other| other.stream == owner.stream && other.pool.is_none(), excess)?;
        let mut totals = self.accounting.totals();
        totals.recently_moved += moved;
        totals.traffic.remapped += moved;
        Ok(())
    }

    /// The device is full: try each remedy, the cheapest first.
    fn retry(&self, owner: Owner, size: u64) -> Result<Option<Block>, Error> {
        self.accounting.totals().retries += 1;
        self.await_events(|_| true);
        if let Some(block) = self.reuse(owner, size) {
            return Ok(Some(block));
        }
        self.release()?;
        for minimal in [false, true] {
            if let Some(block) = self.grow(owner, size, minimal)? {
                return Ok(Some(block));
            }
        }
        // The attempts may have left pages, which whatever handles the failure could need.
        self.release().map(|_| None)
    }

    /// Frees the blocks that other streams have finished with.
    fn collect_finished(&self) {
        lock(&self.waiting)
            .extract_if(.., |(_, events)| events.iter().all(|event| self.driver.is_done(event)))
            .for_each(|(block, _events)| self.accounting.shard_holding(&block).pool.give(block));
    }

    /// As `collect_finished`, after waiting for the work that cannot be polled. Only the job's own threads call this.
    pub fn await_peers(&self) {
        self.await_events(|event| self.driver.needs_a_wait(event));
    }

    fn await_events(&self, chosen: impl Fn(&D::Event) -> bool) {
        // Out of the list meanwhile, so that a long kernel holds up no other thread.
        let waiting: Held<_> =
            lock(&self.waiting).extract_if(.., |(_, events)| events.iter().any(&chosen)).collect();
        let events = waiting.iter().flat_map(|(_, events)| events);
        events.filter(|event| chosen(event)).for_each(|event| self.driver.wait(event));
        lock(&self.waiting).extend(waiting);
        self.collect_finished();
    }
}

impl<D: Driver> Drop for Cache<D> {
    /// Pages with pinned blocks stay until the context ends: their graphs may outlive the cache.
    fn drop(&mut self) {
        self.await_events(|_| true);
        // Nobody is left to tell, and the context's end frees whatever remains.
        let _ = self.release();
    }
}

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// Large blocks of under half this size share a segment; bigger ones get their own.
const SHARED_SEGMENT: u64 = 20 * MIB;

/// The smallest arena that holds a block.
fn smallest_arena(block_size: u64) -> u64 {
    block_size.next_multiple_of(PAGE)
}

/// The plain segment to ask for when no free block fits.
fn segment_size(block_size: u64) -> u64 {
    let shares = block_size > LARGEST_SMALL_BLOCK && block_size < SHARED_SEGMENT / 2;
    if shares { SHARED_SEGMENT } else { smallest_arena(block_size) }
}

/// The addresses to reserve. They cost no memory, and blocks merge only within one range.
fn reservation_size(block_size: u64) -> u64 {
    smallest_arena(block_size).max(if block_size <= LARGEST_SMALL_BLOCK { GIB } else { 128 * GIB })
}

/// The most to hold. Beyond it, free pages elsewhere are unmapped before new ones are mapped.
///
/// Moving pages takes time, so the budget grows with the bytes moved, and much faster once those are twice
/// the peak. A loop that keeps moving pages therefore gets the room that it needs, and stops.
fn budget(peak_live: u64, moved: u64) -> u64 {
    let slack = moved / 128 + moved.saturating_sub(peak_live.saturating_mul(2)) / 8;
    peak_live + (peak_live / 64).max(32 * MIB) + slack
}
