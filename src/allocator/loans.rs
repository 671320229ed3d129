//! The blocks that `raw` has lent on one device, by address, since its callers give back nothing else.

use rustc_hash::FxHashMap;

use super::blocks::Block;
use super::driver::StreamId;
use super::handles::RawStream;
use super::sync::{QuickGuard, QuickLock};

const TABLE_BITS: u32 = 8;

pub struct Loan {
    pub block: Block,
    pub stream: StreamId,
    /// It came from a graph's pool.
    pub is_private: bool,
    /// The other streams that use it. Few loans have any.
    #[expect(
        clippy::box_collection,
        reason = "a loan is moved twice for each allocation, so it is kept small"
    )]
    pub visitors: Option<Box<Vec<RawStream>>>,
}

impl Loan {
    pub fn visitors(&self) -> &[RawStream] {
        self.visitors.as_deref().map_or(&[], Vec::as_slice)
    }
}

pub struct Loans(Box<[QuickLock<FxHashMap<u64, Loan>>]>);

impl Loans {
    pub fn new() -> Self {
        Self((0..1 << TABLE_BITS).map(|_| QuickLock::default()).collect())
    }

    /// The table for a loan that starts here. Streams have gibibytes of addresses to themselves, so
    /// choosing by the gibibyte mostly keeps their threads apart.
    #[inline]
    pub fn table(&self, address: u64) -> QuickGuard<'_, FxHashMap<u64, Loan>> {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        self.0[((address >> 30).wrapping_mul(GOLDEN_RATIO) >> (64 - TABLE_BITS)) as usize].lock()
    }

    /// Searches every loan for the one that holds this address.
    pub fn around<T>(&self, address: u64, action: impl Fn(&mut Loan) -> T) -> Option<T> {
        let holds = |loan: &&mut Loan| loan.block.range().contains(&address);
        self.0.iter().find_map(|table| table.lock().values_mut().find(holds).map(&action))
    }
}
