//! One cache for each context that the job has allocated in, and no other.

use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, CudaStream};
use uuid::Uuid;

use super::Error;
use super::blocks::Block;
use super::cache::Cache;
use super::cuda::{self, Cuda};
use super::driver::StreamId;
use super::handles::RawStream;
use super::streams::Streams;

#[derive(Default)]
pub struct Devices {
    /// A list that only grows, so that an allocation finds its device without a lock.
    first: OnceLock<Arc<Device>>,
    pub streams: Arc<Streams>,
}

impl Devices {
    #[inline]
    pub fn get_or_add(&self, context: &Arc<CudaContext>) -> Result<&Arc<Device>, Error> {
        self.iter().find(|device| device.context() == &**context).map_or_else(|| self.add(context), Ok)
    }

    #[cold]
    fn add(&self, context: &Arc<CudaContext>) -> Result<&Arc<Device>, Error> {
        let (mut link, mut place) = (&self.first, 0);
        loop {
            match link.get() {
                Some(device) if device.context() == &**context => return Ok(device),
                Some(device) => (link, place) = (&device.next, place + 1),
                None => {
                    let cuda = Cuda::new(Arc::clone(context), Arc::clone(&self.streams));
                    let (uuid, streams) = (cuda::uuid(context.cu_device())?, Arc::clone(&self.streams));
                    let device =
                        Device { place, uuid, cache: Cache::new(cuda), streams, next: OnceLock::new() };
                    // If another thread got there first, the next turn looks at its device.
                    let _ = link.set(Arc::new(device));
                }
            }
        }
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Device>> {
        std::iter::successors(self.first.get(), |device| device.next.get())
    }

    pub fn releasable(&self) -> u64 {
        self.iter().map(|device| device.cache.stats().releasable).sum()
    }

    pub fn empty_cache(&self) -> Result<u64, Error> {
        let mut returned = 0;
        for device in self.iter() {
            returned += device.cache.release()?;
            device.forget(&self.streams.abandoned(device.context().cu_ctx() as usize));
        }
        // A capture that began midway cut the release short, and what came back still counts.
        if returned == 0 && self.streams.any_capturing() { Err(Error::Capturing) } else { Ok(returned) }
    }
}

pub struct Device {
    /// Its place in the list.
    pub place: usize,
    pub uuid: Uuid,
    pub cache: Cache<Cuda>,
    pub streams: Arc<Streams>,
    next: OnceLock<Arc<Device>>,
}

impl Device {
    pub fn context(&self) -> &CudaContext {
        self.cache.driver().context()
    }

    /// `bytes` is from 1 to `isize::MAX`.
    #[inline]
    pub fn allocate(&self, stream: &Arc<CudaStream>, bytes: u64) -> Result<Block, Error> {
        let raw = RawStream::of(stream);
        self.cache.reuse(raw.id.into(), bytes).map_or_else(|| self.miss(stream, raw, bytes), Ok)
    }

    #[cold]
    fn miss(&self, stream: &Arc<CudaStream>, raw: RawStream, bytes: u64) -> Result<Block, Error> {
        self.streams.remember(stream);
        // Without this, a job that makes a stream for each task would grow until the device is full.
        let mut abandoned = self.streams.abandoned(raw.context);
        abandoned.retain(|&id| id != raw.id);
        if !abandoned.is_empty() {
            self.cache.release_streams(&abandoned)?;
            self.forget(&abandoned);
        }
        self.cache.allocate(raw.id.into(), bytes)
    }

    fn forget(&self, streams: &[StreamId]) {
        let context = self.context().cu_ctx() as usize;
        for &id in streams {
            self.streams.forget(RawStream { context, id }, || self.cache.serves(id));
        }
    }
}
