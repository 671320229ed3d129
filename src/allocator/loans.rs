//! The blocks that `raw` has lent on one device, by address, since its callers give back nothing else.

use rustc_hash::FxHashMap;

use super::blocks::Block;
use super::driver::StreamId;
use super::handles::RawStream;
use super::sync::{QuickGuard, QuickLock};

const TABLE_BITS: u32 = 8;

pub struct Allocation {
    pub block: Block,
    pub stream: StreamId,
    /// It came from a graph's pool.
    pub is_private: bool,
    /// The other streams that use it. Few allocations have any.
    #[expect(
        clippy::box_collection,
        reason = "this is moved twice for each allocation, so it is kept small"
    )]
    pub extra_streams: Option<Box<Vec<RawStream>>>,
}

impl Allocation {
    pub fn extra_streams(&self) -> &[RawStream] {
        self.extra_streams.as_deref().map_or(&[], Vec::as_slice)
    }
}

/// One device's live allocations by address, which is all that a caller gives back.
pub struct Allocations(Box<[QuickLock<FxHashMap<u64, Allocation>>]>);

impl Allocations {
    pub fn new() -> Self {
        Self((0..1 << TABLE_BITS).map(|_| QuickLock::default()).collect())
    }

    /// The table for an allocation that starts here. Streams have gibibytes of addresses to themselves, so
    /// choosing by the gibibyte mostly keeps their threads apart.
    #[inline]
    pub fn table(&self, address: u64) -> QuickGuard<'_, FxHashMap<u64, Allocation>> {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        self.0[((address >> 30).wrapping_mul(GOLDEN_RATIO) >> (64 - TABLE_BITS)) as usize].lock()
    }

    /// Searches every allocation for the one that holds this address.
    pub fn around<T>(&self, address: u64, action: impl Fn(&mut Allocation) -> T) -> Option<T> {
        let holds = |allocation: &&mut Allocation| allocation.block.range().contains(&address);
        self.0.iter().find_map(|table| table.lock().values_mut().find(holds).map(&action))
    }
}
