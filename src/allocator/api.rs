//! The allocator as a job sees it.

// Two methods are unsafe to call, and one safe method wraps the first.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};

use super::accounting::SHARDS;
use super::blocks::Block;
use super::devices::{Device, Devices};
use super::home::{OnStream, Owned};
use super::shared::{Handle, Shared};
use super::sync::Padded;
use super::{Buffer, Error, Stats};

/// A caching allocator for any number of devices, streams and threads.
///
/// Clones share one cache. It is returned to the driver, and the channel to the monitor is closed,
/// when the last clone and the last buffer have been dropped.
#[derive(Clone)]
pub struct Allocator {
    shared: Arc<Shared>,
    handles: Arc<[Handle; SHARDS]>,
}

impl Allocator {
    /// Loads the driver and starts the thread that answers the monitor. It creates no context.
    ///
    /// Call this before cudarc, which panics where this gives [`Error::NoDriver`].
    pub fn new() -> Result<Self, Error> {
        let shared = Arc::new(Shared::start()?);
        let handles = Arc::new(std::array::from_fn(|_| Arc::new(Padded(Arc::clone(&shared)))));
        Ok(Self { shared, handles })
    }

    /// Allocates `len` elements on the stream's device, ready for work on that stream.
    ///
    /// # Safety
    ///
    /// The contents are arbitrary, and may not be valid values of `T`. Write them before reading.
    #[inline]
    #[track_caller]
    pub unsafe fn alloc<T: DeviceRepr>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<Buffer<T>, Error> {
        let on_stream = self.on(stream)?;
        let block = on_stream.block::<T>(len)?;
        let allocator = Arc::clone(&self.handles[block.as_ref().map_or(0, Block::shard)]);
        let home = Owned { allocator, device: on_stream.device.place, stream: Arc::clone(stream) };
        Ok(Buffer::new(home, block, len))
    }

    /// For a hot loop: allocates on one stream, and more quickly, since its buffers borrow the allocator and the stream.
    #[inline]
    pub fn on<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Result<OnStream<'a>, Error> {
        OnStream::new(&self.shared, stream)
    }

    /// Allocates `len` elements and queues their zeroing on the stream.
    #[track_caller]
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<Buffer<T>, Error> {
        // SAFETY: every later use is ordered after the zeroing, and zero is a valid `T`.
        unsafe { self.alloc(stream, len) }?.zeroed()
    }

    /// The figures for the device with this CUDA ordinal: all zero if nothing was allocated there,
    /// or in a forked child.
    pub fn stats(&self, ordinal: usize) -> Stats {
        let chosen = self.devices().filter(|device| device.context().ordinal() == ordinal);
        chosen.map(|device| device.cache.stats()).fold(Stats::default(), Stats::plus)
    }

    /// Returns every device's releasable memory to the driver, and gives the number of bytes.
    ///
    /// It first waits for work in flight. During a capture this gives [`Error::Capturing`].
    pub fn empty_cache(&self) -> Result<u64, Error> {
        self.devices().for_each(|device| device.cache.await_peers());
        self.shared.devices()?.empty_cache()
    }

    /// Makes ordinary cache of the dropped buffers that were used during a graph capture.
    ///
    /// Until this is called their memory is neither reused nor freed, as a graph may point at it.
    ///
    /// # Safety
    ///
    /// No graph that uses a buffer dropped before this call may be running, or be launched again.
    pub unsafe fn release_graph_memory(&self) {
        for device in self.devices() {
            device.cache.unpin();
        }
    }

    /// A forked child has none.
    fn devices(&self) -> impl Iterator<Item = &Arc<Device>> {
        self.shared.devices().into_iter().flat_map(Devices::iter)
    }
}

impl fmt::Debug for Allocator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Allocator").finish_non_exhaustive()
    }
}
