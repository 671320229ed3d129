//! A pool of whole driver allocations, cut into blocks: best fit, splitting and merging.
//!
//! This is bookkeeping on addresses, and calls no driver. A segment serves one stream and one size
//! class for life, so a freed block can be reused at once, in stream order, and small long-lived
//! blocks do not strand large segments.

use std::collections::{BTreeMap, BTreeSet};

use super::driver::StreamId;

const MIB: u64 = 1 << 20;
/// Every block's size and offset is a multiple of this, which suits any CUDA type or library.
pub const ALIGNMENT: u64 = 512;
/// The driver charges for memory in these units.
const PAGE: u64 = 2 * MIB;
const LARGEST_SMALL_BLOCK: u64 = MIB;
/// Large blocks of under half this size share a segment; bigger ones get their own.
const SHARED_SEGMENT: u64 = 20 * MIB;

/// The blocks that may stand in for one another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Lane {
    stream: StreamId,
    small: bool,
}

impl Lane {
    fn new(stream: StreamId, size: u64) -> Self {
        Self { stream, small: size <= LARGEST_SMALL_BLOCK }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub base: u64,
    pub size: u64,
    lane: Lane,
}

impl Segment {
    /// A segment fresh from the driver, for blocks like this one.
    pub fn new(base: u64, size: u64, stream: StreamId, block_size: u64) -> Self {
        Self { base, size, lane: Lane::new(stream, block_size) }
    }

    /// The size of segment to ask for when no free block fits.
    pub fn preferred_size(block_size: u64) -> u64 {
        let shares = block_size > LARGEST_SMALL_BLOCK && block_size < SHARED_SEGMENT / 2;
        if shares { SHARED_SEGMENT } else { Self::least_size(block_size) }
    }

    pub fn least_size(block_size: u64) -> u64 {
        block_size.next_multiple_of(PAGE)
    }

    pub fn stream(&self) -> StreamId {
        self.lane.stream
    }
}

/// A range of one segment. It cannot be copied, so it cannot be given back twice.
#[derive(Debug)]
pub struct Block {
    address: u64,
    size: u64,
    segment: Segment,
}

impl Block {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn range(&self) -> std::ops::Range<u64> {
        self.address..self.end()
    }

    fn end(&self) -> u64 {
        self.address + self.size
    }

    fn is_whole(&self) -> bool {
        self.size == self.segment.size
    }

    fn fit_key(&self) -> (Lane, u64, u64) {
        (self.segment.lane, self.size, self.address)
    }
}

#[derive(Debug, Default)]
pub struct SegmentPool {
    /// Free blocks by address, for merging.
    free: BTreeMap<u64, Block>,
    /// The same blocks by lane, size and address, for best fit.
    fits: BTreeSet<(Lane, u64, u64)>,
    segment_counts: BTreeMap<StreamId, usize>,
    releasable: u64,
}

impl SegmentPool {
    /// The smallest free block that fits, cut to `size`, a multiple of [`ALIGNMENT`].
    pub fn take(&mut self, stream: StreamId, size: u64) -> Option<Block> {
        let lane = Lane::new(stream, size);
        let &(_, _, address) = self.fits.range((lane, size, 0)..=(lane, u64::MAX, u64::MAX)).next()?;
        let mut block = self.unlist(address)?;
        if block.size > size {
            self.list(Block { address: address + size, size: block.size - size, segment: block.segment });
            block.size = size;
        }
        Some(block)
    }

    pub fn give(&mut self, mut block: Block) {
        // Two segments can be neighbours in the address space, and must still be freed apart.
        let segment = block.segment;
        let before = self.free.range(segment.base..block.address).next_back();
        let touching = before.filter(|(_, before)| before.end() == block.address).map(|(&at, _)| at);
        if let Some(before) = touching.and_then(|address| self.unlist(address)) {
            block.address = before.address;
            block.size += before.size;
        }
        if block.end() < segment.base + segment.size
            && let Some(after) = self.unlist(block.end())
        {
            block.size += after.size;
        }
        self.list(block);
    }

    pub fn attach(&mut self, segment: Segment) {
        *self.segment_counts.entry(segment.stream()).or_default() += 1;
        self.list(Block { address: segment.base, size: segment.size, segment });
    }

    /// Takes a segment out of the pool, if it is still there and wholly free.
    pub fn detach(&mut self, segment: Segment) -> bool {
        if !self.free.get(&segment.base).is_some_and(|free| free.segment == segment && free.is_whole()) {
            return false;
        }
        self.unlist(segment.base);
        match self.segment_counts.get_mut(&segment.stream()) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.segment_counts.remove(&segment.stream()),
        }
        true
    }

    pub fn free_segments(&self) -> impl Iterator<Item = Segment> {
        self.free.values().filter(|block| block.is_whole()).map(|block| block.segment)
    }

    /// The total size of [`Self::free_segments`].
    pub fn releasable(&self) -> u64 {
        self.releasable
    }

    pub fn serves(&self, stream: StreamId) -> bool {
        self.segment_counts.contains_key(&stream)
    }

    fn list(&mut self, block: Block) {
        if block.is_whole() {
            self.releasable += block.size;
        }
        self.fits.insert(block.fit_key());
        self.free.insert(block.address, block);
    }

    fn unlist(&mut self, address: u64) -> Option<Block> {
        let block = self.free.remove(&address)?;
        self.fits.remove(&block.fit_key());
        if block.is_whole() {
            self.releasable -= block.size;
        }
        Some(block)
    }
}
