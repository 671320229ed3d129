//! What an allocator's clones and buffers keep alive: the caches, and the channel that reports on them.

use std::panic::Location;
use std::sync::Arc;

use super::devices::{Device, Devices};
use super::fork::ForkGeneration;
use super::oom::OomRecorder;
use super::publish::CachePublisher;
use super::sync::Padded;
use super::{Error, cuda};
use crate::channel::server::Server;

/// Keeps the allocator alive for a buffer. Each shard has its own, because threads that all counted
/// references to `Shared` itself would wait for that one cache line.
pub type Handle = Arc<Padded<Arc<Shared>>>;

pub struct Shared {
    /// Its thread shares `devices`. A forked child lacks that thread, so there they are never dropped.
    server: Server,
    recorder: Arc<OomRecorder>,
    devices: Arc<Devices>,
    origin: ForkGeneration,
}

impl Shared {
    /// Loads the driver and starts the thread that answers the monitor. It creates no context.
    pub fn start() -> Result<Self, Error> {
        cuda::init()?;
        let devices = Arc::new(Devices::default());
        let recorder = Arc::new(OomRecorder::new());
        let server = Server::start(CachePublisher(Arc::clone(&devices), Arc::clone(&recorder)))
            .map_err(Error::Channel)?;
        Ok(Self { server, recorder, devices, origin: ForkGeneration::here() })
    }

    /// Leaves a report, if the error is for lack of memory. Call it with no lock held.
    #[cold]
    pub fn report(&self, device: &Arc<Device>, error: &Error, caller: Option<&Location>) {
        if let Error::OutOfMemory { requested, stats } = *error {
            self.recorder.record(device, requested, stats, caller);
            self.server.wake();
        }
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.origin.is_here()
    }

    #[inline]
    pub fn device(&self, place: usize) -> &Device {
        self.devices.iter().nth(place).expect("devices are never removed")
    }

    #[inline]
    pub fn devices(&self) -> Result<&Devices, Error> {
        if self.is_inherited() { Err(Error::Forked) } else { Ok(&self.devices) }
    }
}
