//! The cache alone, on a simulated device or a real one, for `examples/replay.rs`.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

use super::blocks::Block;
use super::cache::Cache;
use super::devices::Device;
use super::driver::{Driver, PAGE, StreamId};
use super::shared::Shared;
use super::{Error, Stats};

pub use super::stats::DriverUse;

/// Serves a trace's allocations.
pub struct Replay(Target);

/// A live allocation of a [`Replay`].
pub struct Allocation(Block);

enum Target {
    Simulated(Box<Cache<Simulated>>),
    Gpu { context: Arc<CudaContext>, streams: Vec<Arc<CudaStream>>, device: Arc<Device>, _publisher: Shared },
}

impl Replay {
    /// On a device that never fills.
    pub fn simulated() -> Self {
        Self(Target::Simulated(Box::new(Cache::new(Simulated { next: Cell::new(PAGE) }))))
    }

    /// On the first CUDA device.
    pub fn gpu() -> Result<Self, Error> {
        let shared = Shared::start()?;
        let context = CudaContext::new(0)?;
        let device = Arc::clone(shared.devices()?.get_or_add(&context)?);
        Ok(Self(Target::Gpu { context, streams: Vec::new(), device, _publisher: shared }))
    }

    /// Streams are numbered from 0. No bytes give no allocation.
    pub fn alloc(&mut self, bytes: u64, stream: usize) -> Result<Option<Allocation>, Error> {
        if isize::try_from(bytes).map_err(|_| Error::TooLong)? == 0 {
            return Ok(None);
        }
        let block = match &mut self.0 {
            Target::Simulated(cache) => cache.allocate(StreamId(stream).into(), bytes)?,
            Target::Gpu { context, streams, device, .. } => {
                while streams.len() <= stream {
                    streams.push(context.new_stream()?);
                }
                device.allocate(&streams[stream], bytes)?
            }
        };
        Ok(Some(Allocation(block)))
    }

    /// Returns an allocation to the cache.
    pub fn free(&self, Allocation(block): Allocation) {
        match &self.0 {
            Target::Simulated(cache) => cache.free_now(block),
            Target::Gpu { device, .. } => device.cache.free_now(block),
        }
    }

    /// The figures so far.
    pub fn figures(&self) -> (Stats, DriverUse) {
        match &self.0 {
            Target::Simulated(cache) => (cache.stats(), cache.traffic()),
            Target::Gpu { device, .. } => (device.cache.stats(), device.cache.traffic()),
        }
    }
}

/// Hands out 128 TiB of addresses, as a real driver can, and nothing behind them.
struct Simulated {
    next: Cell<u64>,
}

impl Driver for Simulated {
    type Event = ();

    fn has_paging(&self, _stream: StreamId) -> bool {
        true
    }

    fn reserve(&self, bytes: u64) -> Result<Option<u64>, Error> {
        let end = self.next.get().checked_add(bytes).filter(|&end| end <= 1 << 47);
        Ok(end.map(|end| self.next.replace(end)))
    }

    fn unreserve(&self, _range: Range<u64>) {}

    fn map(&self, range: Range<u64>, _: bool) -> Result<u64, Error> {
        Ok(range.end - range.start)
    }

    fn unmap(&self, _page: u64) -> Result<(), Error> {
        Ok(())
    }

    fn drain(&self, _streams: &[StreamId]) -> Result<bool, Error> {
        Ok(true)
    }

    fn alloc(&self, _bytes: u64) -> Result<Option<u64>, Error> {
        Ok(None)
    }

    fn free(&self, _address: u64) -> Result<(), Error> {
        Ok(())
    }

    fn is_done(&self, (): &()) -> bool {
        true
    }

    fn wait(&self, (): &()) {}

    fn is_capturing(&self) -> bool {
        false
    }
}
