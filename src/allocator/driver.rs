//! What the policy needs from a device. Tests put a simulated one here.

use std::ops::Range;

use super::Error;

/// The driver maps memory, and charges for it, in these units.
pub const PAGE: u64 = 2 << 20;

/// Names a stream within one context, for as long as the cache holds memory for that stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(pub usize);

/// Names a graph's private pool. It is never used for a second one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolKey(pub u64);

/// Who may reuse a freed block at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub stream: StreamId,
    pub pool: Option<PoolKey>,
}

impl From<StreamId> for Owner {
    fn from(stream: StreamId) -> Self {
        Self { stream, pool: None }
    }
}

pub trait Driver {
    /// A point in some stream's work.
    type Event;

    /// Whether pages can be mapped for this stream. If not, only `alloc` and `free` give and take memory.
    fn has_paging(&self, stream: StreamId) -> bool;
    /// The start of a new range of addresses, or `None` if there is none so long.
    fn reserve(&self, bytes: u64) -> Result<Option<u64>, Error>;
    /// Returns a range that has no pages. A failure loses only addresses.
    fn unreserve(&self, range: Range<u64>);
    /// Backs pages from the range's start while the device has room, and gives their total size.
    /// After an error none is backed. Only the last try may have other jobs make room for a large range.
    fn map(&self, range: Range<u64>, is_last_try: bool) -> Result<u64, Error>;
    /// Frees one page, without waiting for work in flight.
    fn unmap(&self, page: u64) -> Result<(), Error>;
    /// Waits for the work queued so far on these streams. False if a capture prevents that.
    fn drain(&self, streams: &[StreamId]) -> Result<bool, Error>;
    /// The address of a new segment, or `None` if the device has no room.
    fn alloc(&self, bytes: u64) -> Result<Option<u64>, Error>;
    /// Returns a segment once the work in flight on it has finished, which can take long.
    fn free(&self, address: u64) -> Result<(), Error>;
    /// False when in doubt.
    fn is_done(&self, event: &Self::Event) -> bool;
    /// Whether only `wait` can find that it is done.
    fn needs_a_wait(&self, _event: &Self::Event) -> bool {
        false
    }
    fn wait(&self, event: &Self::Event);
    /// Whether any stream that the allocator knows, on any device, is capturing a graph.
    fn is_capturing(&self) -> bool;
}
