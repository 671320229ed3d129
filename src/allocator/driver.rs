//! What the policy needs from a device. Tests put a simulated one here.

use super::Error;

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

    /// The address of a new segment, or `None` if the device has no room.
    fn alloc(&self, bytes: u64) -> Result<Option<u64>, Error>;
    /// Returns a segment once the work in flight on it has finished, which can take long.
    fn free(&self, address: u64) -> Result<(), Error>;
    /// False when in doubt.
    fn is_done(&self, event: &Self::Event) -> bool;
    fn wait(&self, event: &Self::Event);
    /// Whether any stream that the allocator knows, on any device, is capturing a graph.
    fn is_capturing(&self) -> bool;
}
