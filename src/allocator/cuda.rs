//! The [`Driver`] for one of the job's CUDA contexts. The calls for pages are in `vmm`.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};
use uuid::Uuid;

use super::driver::{Driver, StreamId};
use super::handles::{Entered, Event, Marker, RawStream};
use super::peers::PeerWork;
use super::streams::Streams;
use super::{Error, loader, vmm};

/// Loads the driver, where cudarc would panic for lack of one. This creates no context.
pub fn init() -> Result<(), Error> {
    loader::load_driver()?;
    Ok(result::init()?)
}

/// Under MIG this names the instance, where the first version of the call names its parent.
pub fn uuid(device: sys::CUdevice) -> Result<Uuid, DriverError> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: `uuid` is a valid place for the answer, and the device came from the driver.
    unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) }.result()?;
    Ok(Uuid::from_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])))
}

/// What a freed block waits for.
pub enum Signal {
    Marker(Box<Marker>),
    Event(Event),
    Peer(PeerWork),
}

/// One of the job's contexts.
pub struct Cuda {
    context: Arc<CudaContext>,
    streams: Arc<Streams>,
    has_paging: bool,
    peers: Vec<sys::CUdevice>,
    /// Owns the markers. Leaking a slice makes its stream wait, which would break a job's capture.
    marker_stream: OnceLock<Arc<CudaStream>>,
}

impl Cuda {
    pub fn new(context: Arc<CudaContext>, streams: Arc<Streams>) -> Self {
        Self {
            has_paging: vmm::is_supported(context.cu_device()),
            peers: vmm::peers(context.cu_device()),
            context,
            streams,
            marker_stream: OnceLock::new(),
        }
    }

    pub fn context(&self) -> &CudaContext {
        &self.context
    }

    /// The device's free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize), DriverError> {
        let _entered = self.enter()?;
        result::mem_get_info()
    }

    /// A marker for the buffer at these addresses.
    pub fn marker(&self, range: Range<u64>) -> Result<Marker, DriverError> {
        let _entered = self.enter()?;
        let stream = match self.marker_stream.get() {
            Some(stream) => stream,
            None => {
                let stream = self.context.new_stream()?;
                self.marker_stream.get_or_init(|| stream)
            }
        };
        Marker::new(stream, range)
    }

    /// Whether a stream that has allocated is capturing in that context.
    pub fn is_capturing_in(&self, context: usize) -> bool {
        self.streams.is_capturing_in(context)
    }

    fn enter(&self) -> Result<Entered, DriverError> {
        Entered::new(self.context.cu_ctx() as usize)
    }
}

impl Driver for Cuda {
    type Event = Signal;

    fn has_paging(&self, stream: StreamId) -> bool {
        // Before pages go, an event is recorded on their stream, and an external one may be gone by then.
        self.has_paging && !self.streams.is_external(stream)
    }

    fn reserve(&self, bytes: u64) -> Result<Option<u64>, Error> {
        let _entered = self.enter()?;
        Ok(vmm::reserve(bytes)?)
    }

    fn unreserve(&self, range: Range<u64>) {
        let _ = self.enter().and_then(|_entered| vmm::unreserve(range));
    }

    fn map(&self, range: Range<u64>, is_last_try: bool) -> Result<u64, Error> {
        let _entered = self.enter()?;
        Ok(vmm::map(self.context.cu_device(), &self.peers, range, is_last_try)?)
    }

    fn unmap(&self, page: u64) -> Result<(), Error> {
        let _entered = self.enter()?;
        Ok(vmm::unmap(page)?)
    }

    /// By events, because synchronising breaks a capture that has just begun.
    fn drain(&self, streams: &[StreamId]) -> Result<bool, Error> {
        let context = self.context.cu_ctx() as usize;
        let chosen = |raw: RawStream| raw.context == context && streams.contains(&raw.id);
        let Some(events) = self.streams.mark(chosen)? else { return Ok(false) };
        let _entered = self.enter()?;
        for event in &events {
            // SAFETY: `event` owns the handle.
            unsafe { result::event::synchronize(event.handle()) }?;
        }
        Ok(true)
    }

    fn alloc(&self, bytes: u64) -> Result<Option<u64>, Error> {
        let _entered = self.enter()?;
        // SAFETY: the memory is only handed on as an address.
        match unsafe { result::malloc_sync(bytes as usize) } {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    fn free(&self, address: u64) -> Result<(), Error> {
        let _entered = self.enter()?;
        // SAFETY: the cache frees a segment once, when no buffer or graph holds any of it.
        // `cuMemFree` itself waits for the work in flight.
        Ok(unsafe { result::free_sync(address) }?)
    }

    fn is_done(&self, signal: &Signal) -> bool {
        let event = match signal {
            Signal::Marker(marker) => marker.event(),
            Signal::Event(event) => event.handle(),
            Signal::Peer(work) => return work.is_done(),
        };
        // SAFETY: the signal owns the event.
        self.enter().and_then(|_entered| unsafe { result::event::query(event) }).is_ok()
    }

    fn needs_a_wait(&self, signal: &Signal) -> bool {
        matches!(signal, Signal::Peer(_))
    }

    fn wait(&self, signal: &Signal) {
        // SAFETY: the signal owns the event.
        let wait = |event| self.enter().and_then(|_entered| unsafe { result::event::synchronize(event) });
        // After a failure `is_done` stays false.
        let _ = match signal {
            Signal::Marker(marker) => wait(marker.event()),
            Signal::Event(event) => wait(event.handle()),
            Signal::Peer(work) if self.is_capturing_in(work.context()) => Ok(()),
            Signal::Peer(work) => work.wait(),
        };
    }

    fn is_capturing(&self) -> bool {
        self.streams.any_capturing()
    }
}
