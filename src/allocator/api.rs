//! The allocator as a job sees it.

// Two methods are unsafe to call, and one safe method wraps the first.
#![allow(unsafe_code)]

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};

use super::accounting::SHARDS;
use super::blocks::Block;
use super::devices::{Device, Devices};
use super::handles::RawStream;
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
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
        let bytes = bytes.ok_or(Error::TooLong)? as u64;
        if RawStream::of(stream).is_per_thread() {
            return Err(Error::PerThreadStream);
        }
        let device = self.shared.devices()?.get_or_add(stream.context())?;
        let caller = Location::caller();
        let block = (bytes > 0).then(|| device.allocate(stream, bytes)).transpose();
        let block = block.inspect_err(|error| self.shared.report(device, error, Some(caller)))?;
        let handle = Arc::clone(&self.handles[block.as_ref().map_or(0, Block::shard)]);
        Ok(Buffer::new(handle, device.place, Arc::clone(stream), block, len))
    }

    /// Allocates `len` elements and queues their zeroing on the stream.
    #[track_caller]
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<Buffer<T>, Error> {
        // SAFETY: every later use is ordered after the zeroing, and zero is a valid `T`.
        let mut buffer = unsafe { self.alloc(stream, len) }?;
        if len > 0 && size_of::<T>() > 0 {
            stream.memset_zeros(&mut buffer)?;
        }
        Ok(buffer)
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
