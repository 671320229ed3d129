//! One cache for each context that the job has allocated in, and no other.

use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, CudaStream};
use uuid::Uuid;

use super::Error;
use super::cache::{Cache, lock};
use super::cuda::{Cuda, RawStream};
use super::driver::StreamId;
use super::segments::Block;
use super::streams::Streams;

#[derive(Default)]
pub struct Devices {
    devices: Mutex<Vec<Arc<Device>>>,
    streams: Arc<Streams>,
}

impl Devices {
    pub fn get_or_add(&self, context: &Arc<CudaContext>) -> Result<Arc<Device>, Error> {
        let mut devices = lock(&self.devices);
        if let Some(device) = devices.iter().find(|device| device.context() == &**context) {
            return Ok(Arc::clone(device));
        }
        let cuda = Cuda::new(Arc::clone(context), Arc::clone(&self.streams));
        let streams = Arc::clone(&self.streams);
        let device = Arc::new(Device { uuid: cuda.uuid()?, cache: Cache::new(cuda), streams });
        devices.push(Arc::clone(&device));
        Ok(device)
    }

    pub fn all(&self) -> Vec<Arc<Device>> {
        lock(&self.devices).clone()
    }

    pub fn releasable(&self) -> u64 {
        self.all().iter().map(|device| device.cache.stats().releasable).sum()
    }

    pub fn empty_cache(&self) -> Result<u64, Error> {
        let mut returned = 0;
        for device in self.all() {
            returned += device.cache.release()?;
            device.forget(&self.streams.abandoned(device.context().cu_ctx() as usize));
        }
        // A capture that began midway cut the release short, and what came back still counts.
        if returned == 0 && self.streams.any_capturing() { Err(Error::Capturing) } else { Ok(returned) }
    }
}

pub struct Device {
    pub uuid: Uuid,
    pub cache: Cache<Cuda>,
    streams: Arc<Streams>,
}

impl Device {
    pub fn context(&self) -> &CudaContext {
        self.cache.driver().context()
    }

    /// `bytes` is from 1 to `isize::MAX`.
    pub fn allocate(&self, stream: &Arc<CudaStream>, bytes: u64) -> Result<Block, Error> {
        let raw = RawStream::of(stream);
        if let Some(block) = self.cache.reuse(raw.id, bytes) {
            return Ok(block);
        }
        self.streams.remember(stream);
        // Without this, a job that makes a stream for each task would grow until the device is full.
        let mut abandoned = self.streams.abandoned(raw.context);
        abandoned.retain(|&id| id != raw.id);
        if !abandoned.is_empty() {
            self.cache.release_streams(&abandoned)?;
            self.forget(&abandoned);
        }
        self.cache.allocate(raw.id, bytes)
    }

    fn forget(&self, streams: &[StreamId]) {
        let context = self.context().cu_ctx() as usize;
        for &id in streams {
            self.streams.forget(RawStream { context, id }, || self.cache.serves(id));
        }
    }
}
