//! The allocator's figures, in the monitor's words.

/// One device's figures. Sizes are bytes, and a buffer counts as its length rounded up to 512.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(C)]
pub struct Stats {
    /// Held by buffers.
    pub live: u64,
    /// Taken from the driver and held by no buffer.
    pub cached: u64,
    /// The part of `cached` that [`empty_cache`](super::Allocator::empty_cache) would return now.
    pub releasable: u64,
    /// The highest that `live` has been.
    pub peak_live: u64,
    /// The highest that `live + cached` has been.
    pub peak_held: u64,
    /// Allocations served, not counting empty ones.
    pub allocations: u64,
    /// Allocations that found the device full and tried again after releasing the cache.
    pub retries: u64,
    /// Allocations that failed for lack of memory.
    pub ooms: u64,
}

impl Stats {
    /// Adds another context's figures. Their peaks may not have coincided, so those become bounds.
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            live: self.live + other.live,
            cached: self.cached + other.cached,
            releasable: self.releasable + other.releasable,
            peak_live: self.peak_live + other.peak_live,
            peak_held: self.peak_held + other.peak_held,
            allocations: self.allocations + other.allocations,
            retries: self.retries + other.retries,
            ooms: self.ooms + other.ooms,
        }
    }
}

/// What the cache has asked of the driver.
#[derive(Clone, Copy, Debug, Default)]
pub struct DriverUse {
    /// Bytes unmapped in one place so that they could be mapped in another.
    pub remapped: u64,
    /// One for each page mapped or unmapped, range or segment taken or returned, and wait.
    pub driver_calls: u64,
}
