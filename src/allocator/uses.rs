//! Orders the uses of one buffer across streams, and decides when its block may be reused.
//!
//! The stream that allocated the buffer is its owner, and needs no events of its own. Any other is an extra
//! stream: it waits for the owner's earlier work, and records an event, its marker, after each use. The marker is
//! recorded then, and not at the drop, because by the drop that stream may have been destroyed.
//! A stream of another device cannot record a marker, so `peers` waits for that device instead.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::thread::ThreadId;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaStream, DriverError, result};

use super::cache::Hold;
use super::cuda::{Cuda, Signal};
use super::handles::{Marker, RawStream};
use super::peers::PeerWork;
use super::sync::lock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// What the caller must do once it has queued its work.
pub enum Afterwards<'a> {
    Nothing,
    Record(&'a Marker),
    /// The stream is of another context, where a marker cannot be recorded: synchronise it, or `note_peer`.
    Untracked,
}

#[derive(Default)]
pub struct Uses {
    /// A list that only grows, so that markers can be borrowed through a shared reference.
    extra_streams: OnceLock<Box<StreamUse>>,
    pinned: AtomicBool,
    /// Boxed, since few buffers have any and every buffer is moved.
    peers: OnceLock<Box<Mutex<Vec<PeerUse>>>>,
}

struct PeerUse {
    work: PeerWork,
    /// `None` if it is not known, or there are several.
    stream: Option<RawStream>,
    wrote: bool,
}

struct StreamUse {
    /// The stream, with its thread if it is the per-thread one.
    key: (RawStream, Option<ThreadId>),
    marker: Marker,
    wrote: AtomicBool,
    next: OnceLock<Box<StreamUse>>,
}

impl Uses {
    /// Makes `user` wait for the earlier work that its access must follow.
    pub fn begin(
        &self,
        cuda: &Cuda,
        range: Range<u64>,
        owner: &CudaStream,
        user: RawStream,
        access: Access,
    ) -> Result<Afterwards<'_>, DriverError> {
        if user.is_capturing()? {
            // The graph keeps the address. It may not wait on events from outside the capture.
            self.pin();
            return Ok(Afterwards::Nothing);
        }
        // A job that has turned tracking off has promised cudarc to order its streams itself.
        if !cuda.context().is_event_tracking() {
            return Ok(Afterwards::Nothing);
        }
        self.await_peers(cuda, user, access)?;
        let key = (user, user.is_per_thread().then(|| std::thread::current().id()));
        for extra in self.extra_streams() {
            // A stream waits on its own marker too. That costs nothing, unless the handle has
            // passed to a new stream: then recording again would lose the old stream's work.
            if access == Access::Write || extra.wrote.load(Ordering::Relaxed) || extra.key == key {
                user.wait(&extra.marker)?;
            }
        }
        let raw_owner = RawStream::of(owner);
        if user == raw_owner {
            return Ok(Afterwards::Nothing);
        }
        // Following a capturing stream would draw this one into its capture.
        if !raw_owner.is_capturing()? {
            user.follow(owner)?;
        }
        if user.context != raw_owner.context {
            return Ok(Afterwards::Untracked);
        }
        let extra = self.find_or_add(key, || cuda.marker(range.clone()))?;
        extra.wrote.fetch_or(access == Access::Write, Ordering::Relaxed);
        Ok(Afterwards::Record(&extra.marker))
    }

    /// Notes a use by another device, which cannot be followed by an event.
    pub fn note_peer(
        &self,
        context: usize,
        stream: Option<RawStream>,
        access: Access,
    ) -> Result<(), DriverError> {
        let (mut peers, wrote) = (lock(self.peers.get_or_init(Box::default)), access == Access::Write);
        if let Some(known) = peers.iter_mut().find(|known| known.work.context() == context) {
            (known.stream, known.wrote) = (stream.filter(|_| known.stream == stream), known.wrote || wrote);
        } else if let Some(work) = PeerWork::in_context(context)? {
            peers.push(PeerUse { work, stream, wrote });
        } else {
            self.pin();
        }
        Ok(())
    }

    /// To copy between devices, cudarc makes the destination's context current, and then asks for the source
    /// as if its own stream were to read it.
    pub fn note_copy_to_peer(&self, cuda: &Cuda) -> Result<(), DriverError> {
        let own = cuda.context();
        let current = result::ctx::get_current()?.filter(|&current| current != own.cu_ctx());
        let Some(peer) = current.map(|current| current as usize) else { return Ok(()) };
        if cuda.is_capturing_in(peer) {
            self.pin();
        } else if own.is_event_tracking() {
            self.note_peer(peer, None, Access::Read)?;
        }
        Ok(())
    }

    fn await_peers(&self, cuda: &Cuda, user: RawStream, access: Access) -> Result<(), DriverError> {
        let Some(peers) = self.peers.get() else { return Ok(()) };
        let mut peers = lock(peers);
        for peer in
            peers.iter().filter(|peer| (access == Access::Write || peer.wrote) && peer.stream != Some(user))
        {
            if cuda.is_capturing_in(peer.work.context()) {
                // A wait would break the capture, and going on without one would be a race.
                return Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
            }
            peer.work.wait()?;
        }
        peers.retain(|peer| !peer.work.is_done());
        Ok(())
    }

    pub fn pin(&self) {
        self.pinned.store(true, Ordering::Relaxed);
    }

    /// Whether the block may be reused at once.
    #[inline]
    pub fn hold_nothing(&mut self) -> bool {
        self.extra_streams.get().is_none() && self.peers.get().is_none() && !*self.pinned.get_mut()
    }

    #[cold]
    pub fn finish(self) -> Hold<Signal> {
        let mut markers = Vec::new();
        let mut next = self.extra_streams.into_inner();
        while let Some(extra) = next {
            markers.push(Signal::Marker(Box::new(extra.marker)));
            next = extra.next.into_inner();
        }
        if let Some(peers) = self.peers.get() {
            markers.extend(lock(peers).drain(..).map(|peer| Signal::Peer(peer.work)));
        }
        Hold { events: markers, pinned: self.pinned.into_inner() }
    }

    fn extra_streams(&self) -> impl Iterator<Item = &StreamUse> {
        std::iter::successors(self.extra_streams.get(), |extra| extra.next.get()).map(Box::as_ref)
    }

    fn find_or_add(
        &self,
        key: (RawStream, Option<ThreadId>),
        marker: impl Fn() -> Result<Marker, DriverError>,
    ) -> Result<&StreamUse, DriverError> {
        let mut link = &self.extra_streams;
        loop {
            match link.get() {
                Some(extra) if extra.key == key => return Ok(extra),
                Some(extra) => link = &extra.next,
                None => {
                    let extra =
                        StreamUse { key, marker: marker()?, wrote: false.into(), next: OnceLock::new() };
                    // If another thread got there first, the next turn looks at its entry.
                    let _ = link.set(Box::new(extra));
                }
            }
        }
    }
}
