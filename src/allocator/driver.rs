//! What the policy needs from a device. Tests put a simulated one here.

use super::Error;

/// Names a stream within one context, for as long as the cache holds memory for that stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(pub usize);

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
