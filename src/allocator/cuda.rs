//! The allocator's CUDA calls, apart from those for pages, which are in `vmm`.
//!
//! Calls run in a context that the job made, so none is ever created here. They run in relaxed
//! capture mode, because allocating, freeing or querying an event in any other mode breaks a
//! global-mode capture on any thread.

#![allow(unsafe_code)]

use std::fmt::{self, Write};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus};
use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError, LaunchArgs, SyncOnDrop, result,
};
use uuid::Uuid;

use super::driver::{Driver, StreamId};
use super::streams::Streams;
use super::{Error, vmm};

/// Loads the driver, where cudarc would panic for lack of one. This creates no context.
pub fn init() -> Result<(), Error> {
    // SAFETY: this loads the library that cudarc's first call would load.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::NoDriver);
    }
    Ok(result::init()?)
}

/// Runs something of cudarc's that makes a context current, and puts back the one that was.
pub fn keeping_context<T>(action: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    let current = result::ctx::get_current()?.unwrap_or(null_mut());
    let mut entered = Entered::new(current as usize)?;
    entered.displaced = Some(current);
    action()
}

/// A stream's handles. They keep nothing alive: call methods only while the stream is borrowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RawStream {
    pub context: usize,
    pub id: StreamId,
}

impl RawStream {
    pub fn of(stream: &CudaStream) -> Self {
        Self { context: stream.context().cu_ctx() as usize, id: StreamId(stream.cu_stream() as usize) }
    }

    /// The stream that a launch is being built for.
    ///
    /// cudarc has no accessor for it, and shows it only at the start of the `Debug` text. Should
    /// that text change, this gives `None`, and the caller makes the launch fail.
    pub fn of_launch(launch: &LaunchArgs<'_>) -> Option<Self> {
        struct Prefix(String);
        impl Write for Prefix {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                let fits = self.0.len() + text.len() <= self.0.capacity();
                fits.then(|| self.0.push_str(text)).ok_or(fmt::Error)
            }
        }
        let mut prefix = Prefix(String::with_capacity(144));
        // The error is the writer cutting the text short.
        let _ = write!(prefix, "{launch:?}");
        let fields = prefix.0.strip_prefix("LaunchArgs { stream: CudaStream {")?;
        let handle = |name| usize::from_str_radix(fields.split_once(name)?.1.split_once(',')?.0, 16).ok();
        Some(Self { context: handle(" cu_ctx: 0x")?, id: StreamId(handle(" cu_stream: 0x")?) })
    }

    /// The same stream with the context that it really belongs to. Default streams keep theirs.
    pub fn at_home(self) -> Self {
        let mut context = null_mut();
        // SAFETY: the caller borrows the stream, and `context` is a place for the answer.
        let is_known =
            self.id.0 > 2 && unsafe { sys::cuStreamGetCtx(self.handle(), &mut context) }.result().is_ok();
        if is_known { Self { context: context as usize, ..self } } else { self }
    }

    /// The legacy default stream, which lasts as long as its context and cannot be captured.
    pub fn is_legacy(self) -> bool {
        self.id.0 <= 1
    }

    /// This one handle means a different stream on each thread.
    pub fn is_per_thread(self) -> bool {
        self.id.0 == 2
    }

    pub fn is_capturing(self) -> Result<bool, DriverError> {
        if self.is_legacy() {
            return Ok(false);
        }
        let _entered = Entered::new(self.context)?;
        // SAFETY: the caller borrows the stream.
        let status = unsafe { result::stream::is_capturing(self.handle()) }?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Orders this stream's later work after all that `other` has been given so far.
    pub fn follow(self, other: &CudaStream) -> Result<(), DriverError> {
        let _entered = Entered::new(Self::of(other).context)?;
        self.wait_for(other.record_event(None)?.cu_event())
    }

    pub fn wait(self, marker: &Marker) -> Result<(), DriverError> {
        self.wait_for(marker.event())
    }

    fn wait_for(self, event: sys::CUevent) -> Result<(), DriverError> {
        let _entered = Entered::new(self.context)?;
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the caller borrows the stream and the event's owner.
        unsafe { result::stream::wait_event(self.handle(), event, flags) }
    }

    fn handle(self) -> sys::CUstream {
        self.id.0 as sys::CUstream
    }
}

/// Makes a context current, in relaxed capture mode, and puts the thread back as it was when dropped.
struct Entered {
    displaced: Option<sys::CUcontext>,
    mode: CUstreamCaptureMode,
}

impl Entered {
    fn new(context: usize) -> Result<Self, DriverError> {
        let current = result::ctx::get_current()?.unwrap_or(null_mut());
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is a valid place for the old mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result()?;
        let entered = Self { displaced: (current as usize != context).then_some(current), mode };
        if entered.displaced.is_some() {
            // SAFETY: every caller owns or borrows something that keeps the context alive.
            unsafe { result::ctx::set_current(context as sys::CUcontext) }?;
        }
        Ok(entered)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: both values came from the driver, on this thread. Unlike the runtime's
        // `cudaSetDevice`, restoring a context, or none, never creates one.
        unsafe {
            let _ = sys::cuThreadExchangeStreamCaptureMode(&mut self.mode);
            let _ = self.displaced.map(|context| result::ctx::set_current(context));
        }
    }
}

/// An event that cudarc records after each use of one buffer on one stream.
///
/// A launch records only the events of cudarc's own slices. So a marker is such a slice, empty and
/// at the buffer's address, which is passed in the buffer's place.
pub struct Marker {
    slice: ManuallyDrop<CudaSlice<u8>>,
    event: usize,
}

impl Marker {
    pub fn slice(&self) -> &CudaSlice<u8> {
        &self.slice
    }

    fn event(&self) -> sys::CUevent {
        self.event as sys::CUevent
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        let _entered = Entered::new(self.slice.context().cu_ctx() as usize);
        // SAFETY: the slice is not used again. Leaking it destroys its events and frees nothing.
        unsafe { ManuallyDrop::take(&mut self.slice) }.leak();
    }
}

/// The point that a stream's queue had reached.
pub struct Event {
    context: usize,
    handle: usize,
}

impl Event {
    /// `None` if the stream is capturing, where an event would mark no real work.
    pub fn after(stream: RawStream) -> Result<Option<Self>, DriverError> {
        if stream.is_capturing()? {
            return Ok(None);
        }
        let _entered = Entered::new(stream.context)?;
        let handle = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        let event = Self { context: stream.context, handle: handle as usize };
        // SAFETY: the event is new, and the caller borrows the stream.
        unsafe { result::event::record(handle, stream.handle()) }?;
        // A capture may have just begun. Recording did it no harm, but waiting would break it.
        Ok((!stream.is_capturing()?).then_some(event))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _entered = Entered::new(self.context);
        // SAFETY: this owns the event.
        let _ = unsafe { result::event::destroy(self.handle as sys::CUevent) };
    }
}

/// What a freed block waits for.
pub enum Signal {
    Marker(Box<Marker>),
    Event(Event),
}

impl Signal {
    fn event(&self) -> sys::CUevent {
        match self {
            Self::Marker(marker) => marker.event(),
            Self::Event(event) => event.handle as sys::CUevent,
        }
    }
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

    /// Under MIG this names the instance, where the first version of the call names its parent.
    pub fn uuid(&self) -> Result<Uuid, DriverError> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: `uuid` is a valid place for the answer, and the device is the context's own.
        unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, self.context.cu_device()) }.result()?;
        Ok(Uuid::from_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])))
    }

    /// A marker for the buffer at `address`. It fails if cudarc's event tracking is off.
    pub fn marker(&self, address: u64) -> Result<Marker, DriverError> {
        let _entered = self.enter()?;
        let stream = match self.marker_stream.get() {
            Some(stream) => stream,
            None => {
                let stream = self.context.new_stream()?;
                self.marker_stream.get_or_init(|| stream)
            }
        };
        // `upgrade_device_ptr` panics if it cannot make an event, so meet that error here.
        drop(self.context.new_event(None)?);
        // SAFETY: the slice is empty, and `Marker` keeps it from ever freeing the address.
        let slice = ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(address, 0) });
        let mut marker = Marker { slice, event: 0 };
        let event = match &mut marker.slice.device_ptr(stream).1 {
            SyncOnDrop::Record(target) => target.take().map(|(event, _)| event.cu_event() as usize),
            SyncOnDrop::Sync(_) => None,
        };
        marker.event = event.ok_or(DriverError(CUresult::CUDA_ERROR_NOT_SUPPORTED))?;
        Ok(marker)
    }

    fn enter(&self) -> Result<Entered, DriverError> {
        Entered::new(self.context.cu_ctx() as usize)
    }
}

impl Driver for Cuda {
    type Event = Signal;

    fn has_paging(&self) -> bool {
        self.has_paging
    }

    fn reserve(&self, bytes: u64) -> Result<Option<u64>, Error> {
        let _entered = self.enter()?;
        Ok(vmm::reserve(bytes)?)
    }

    fn unreserve(&self, range: Range<u64>) {
        let _ = self.enter().and_then(|_entered| vmm::unreserve(range));
    }

    fn map(&self, range: Range<u64>) -> Result<u64, Error> {
        let _entered = self.enter()?;
        Ok(vmm::map(self.context.cu_device(), &self.peers, range)?)
    }

    fn unmap(&self, page: u64) -> Result<(), Error> {
        let _entered = self.enter()?;
        Ok(vmm::unmap(page)?)
    }

    /// By events where it can be, because synchronising breaks a capture that has just begun.
    fn drain(&self, streams: Option<&[StreamId]>) -> Result<bool, Error> {
        let context = self.context.cu_ctx() as usize;
        let chosen =
            |raw: RawStream| raw.context == context && streams.is_none_or(|ids| ids.contains(&raw.id));
        let Some(events) = self.streams.mark(chosen)? else { return Ok(false) };
        let _entered = self.enter()?;
        if streams.is_none() {
            // A graph may have been launched on a stream that we never met. Only callers that
            // announce their captures have graph pools, and they wait for a release to end.
            result::ctx::synchronize()?;
        }
        for event in &events {
            // SAFETY: `event` owns the handle.
            unsafe { result::event::synchronize(event.handle as sys::CUevent) }?;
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
        // SAFETY: the signal owns the event.
        self.enter().and_then(|_entered| unsafe { result::event::query(signal.event()) }).is_ok()
    }

    fn wait(&self, signal: &Signal) {
        // SAFETY: the signal owns the event. After a failure `is_done` stays false.
        let _ = self.enter().and_then(|_entered| unsafe { result::event::synchronize(signal.event()) });
    }

    fn is_capturing(&self) -> bool {
        self.streams.any_capturing()
    }
}
