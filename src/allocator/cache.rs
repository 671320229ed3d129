//! One context's cache: when a block may be reused, when to grow, and when to release.
//!
//! Where blocks lie is the pool's business. The lock that an allocation needs is never held across
//! a driver call, so a slow free on one thread does not stop cache hits on another.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::driver::{Driver, Owner, PoolKey, StreamId};
use super::segments::{ALIGNMENT, Block, Segment, SegmentPool};
use super::{Error, Stats};

/// Locks even after another thread's panic: buffers are dropped during unwinding, and must not abort.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What must happen before a dropped buffer's block is reused.
pub struct Hold<E> {
    /// Other streams must reach these events.
    pub events: Vec<E>,
    /// A graph may point at the block, and only the job knows when that graph is gone.
    pub pinned: bool,
}

/// Dropped blocks, each with the events that it waits for.
type Held<E> = Vec<(Block, Vec<E>)>;

/// Locks are taken in the order `releasing`, `waiting`, `books`.
pub struct Cache<D: Driver> {
    driver: D,
    /// Held throughout a release, so that an allocation short of memory can wait for its end.
    releasing: Mutex<()>,
    waiting: Mutex<Held<D::Event>>,
    pinned: Mutex<Held<D::Event>>,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    pool: SegmentPool,
    /// Bytes that the driver has given and not yet taken back.
    held: u64,
    /// `cached` and `releasable` are worked out on reading.
    counters: Stats,
}

impl Books {
    fn take(&mut self, stream: StreamId, size: u64) -> Option<Block> {
        let block = self.pool.take(stream, size)?;
        self.counters.live += block.size();
        self.counters.peak_live = self.counters.peak_live.max(self.counters.live);
        self.counters.allocations += 1;
        Some(block)
    }
}

impl<D: Driver> Cache<D> {
    pub fn new(driver: D) -> Self {
        Self {
            driver,
            releasing: Mutex::default(),
            waiting: Mutex::default(),
            pinned: Mutex::default(),
            books: Mutex::default(),
        }
    }

    pub fn driver(&self) -> &D {
        &self.driver
    }

    /// A block from the cache, with no driver call. `bytes` is from 1 to `isize::MAX`.
    pub fn reuse(&self, owner: Owner, bytes: u64) -> Option<Block> {
        let stream = owner.stream;
        lock(&self.books).take(stream, bytes.next_multiple_of(ALIGNMENT))
    }

    /// A block from the cache or else the driver. `bytes` is from 1 to `isize::MAX`.
    pub fn allocate(&self, owner: Owner, bytes: u64) -> Result<Block, Error> {
        let stream = owner.stream;
        let size = bytes.next_multiple_of(ALIGNMENT);
        self.settle();
        if let Some(block) = self.reuse(stream.into(), size) {
            return Ok(block);
        }
        if let Some(block) = self.grow(stream, size, Segment::preferred_size(size))? {
            return Ok(block);
        }
        if let Some(block) = self.retry(stream, size)? {
            return Ok(block);
        }
        lock(&self.books).counters.ooms += 1;
        Err(Error::OutOfMemory { requested: bytes, stats: self.stats() })
    }

    pub fn free(&self, block: Block, hold: Hold<D::Event>) {
        let mut books = lock(&self.books);
        books.counters.live -= block.size();
        if hold.events.is_empty() && !hold.pinned {
            return books.pool.give(block);
        }
        drop(books);
        self.hold(block, hold);
    }

    pub fn count_freed(&self, block: &Block) {
        lock(&self.books).counters.live -= block.size();
    }

    pub fn reset_peaks(&self) {}

    pub fn dissolve(&self, _pool: PoolKey) {}

    pub fn await_release(&self) {
        drop(lock(&self.releasing));
    }

    pub fn hold(&self, block: Block, hold: Hold<D::Event>) {
        lock(if hold.pinned { &self.pinned } else { &self.waiting }).push((block, hold.events));
    }

    pub fn unpin(&self) {
        let unpinned = std::mem::take(&mut *lock(&self.pinned));
        lock(&self.waiting).extend(unpinned);
    }

    pub fn stats(&self) -> Stats {
        self.settle();
        let books = lock(&self.books);
        let cached = books.held - books.counters.live;
        Stats { cached, releasable: books.pool.releasable(), ..books.counters }
    }

    /// Whether any memory belongs to this stream.
    pub fn serves(&self, stream: StreamId) -> bool {
        lock(&self.books).pool.serves(stream)
    }

    /// Returns the free segments to the driver, and gives their total size.
    ///
    /// It stops short if a capture is open or begins.
    pub fn release(&self) -> Result<u64, Error> {
        let _releasing = lock(&self.releasing);
        self.release_chosen(|_| true)
    }

    /// The same for some streams only. Rather than wait for a release in progress, it does nothing.
    pub fn release_streams(&self, streams: &[StreamId]) -> Result<u64, Error> {
        let Ok(_releasing) = self.releasing.try_lock() else { return Ok(0) };
        self.release_chosen(|stream| streams.contains(&stream))
    }

    fn release_chosen(&self, chosen: impl Fn(StreamId) -> bool) -> Result<u64, Error> {
        self.settle();
        // A list made now bounds the work, however fast the job frees more.
        let segments: Vec<_> =
            lock(&self.books).pool.free_segments().filter(|segment| chosen(segment.stream())).collect();
        let mut returned = 0;
        for segment in segments {
            if self.driver.is_capturing() {
                break;
            }
            if !lock(&self.books).pool.detach(segment) {
                continue;
            }
            if let Err(error) = self.driver.free(segment.base) {
                lock(&self.books).pool.attach(segment);
                return Err(error);
            }
            lock(&self.books).held -= segment.size;
            returned += segment.size;
        }
        Ok(returned)
    }

    fn grow(&self, stream: StreamId, size: u64, segment_size: u64) -> Result<Option<Block>, Error> {
        let Some(base) = self.driver.alloc(segment_size)? else { return Ok(None) };
        let mut books = lock(&self.books);
        books.held += segment_size;
        books.counters.peak_held = books.counters.peak_held.max(books.held);
        books.pool.attach(Segment::new(base, segment_size, stream, size));
        Ok(books.take(stream, size))
    }

    /// The device is full: try each remedy, the cheapest first.
    fn retry(&self, stream: StreamId, size: u64) -> Result<Option<Block>, Error> {
        lock(&self.books).counters.retries += 1;
        self.await_events();
        if let Some(block) = self.reuse(stream.into(), size) {
            return Ok(Some(block));
        }
        self.release()?;
        let (preferred, least) = (Segment::preferred_size(size), Segment::least_size(size));
        match self.grow(stream, size, preferred)? {
            None if least < preferred => self.grow(stream, size, least),
            outcome => Ok(outcome),
        }
    }

    /// Frees the blocks that other streams have finished with.
    fn settle(&self) {
        lock(&self.waiting)
            .extract_if(.., |(_, events)| events.iter().all(|event| self.driver.is_done(event)))
            .for_each(|(block, _events)| lock(&self.books).pool.give(block));
    }

    fn await_events(&self) {
        // Out of the list meanwhile, so that a long kernel holds up no other thread.
        let waiting = std::mem::take(&mut *lock(&self.waiting));
        waiting.iter().flat_map(|(_, events)| events).for_each(|event| self.driver.wait(event));
        lock(&self.waiting).extend(waiting);
        self.settle();
    }
}

impl<D: Driver> Drop for Cache<D> {
    /// Segments with pinned blocks stay until the context ends: their graphs may outlive the cache.
    fn drop(&mut self) {
        self.await_events();
        // Nobody is left to tell, and the context's end frees whatever remains.
        let _ = self.release();
    }
}
