//! The streams that have allocated, on every device.
//!
//! Each is kept alive while memory is cached for it. Otherwise the driver could give its handle to
//! a new stream, which would then reuse blocks with the old stream's work still in flight.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaStream, DriverError};

use super::driver::StreamId;
use super::handles::{Event, RawStream};
use super::sync::lock;

#[derive(Default)]
pub struct Streams {
    /// `None` is a bare handle, which its owner has promised to keep alive.
    known: Mutex<BTreeMap<RawStream, Option<Arc<CudaStream>>>>,
    /// Bare handles that their owners may destroy. They are never in `known`.
    external: Mutex<BTreeSet<StreamId>>,
    announced_captures: AtomicIsize,
}

impl Streams {
    pub fn remember(&self, stream: &Arc<CudaStream>) {
        // The first value stays: of several wrappers of one handle, it is the likeliest to own it.
        lock(&self.known).entry(RawStream::of(stream)).or_insert_with(|| Some(Arc::clone(stream)));
    }

    pub fn remember_borrowed(&self, stream: RawStream) {
        if !self.is_external(stream.id) {
            lock(&self.known).entry(stream).or_default();
        }
    }

    /// False for a stream that has allocated already, and so may have pages.
    pub fn add_external(&self, id: StreamId) -> bool {
        let is_new = !lock(&self.known).keys().any(|known| known.id == id);
        lock(&self.external).extend(is_new.then_some(id));
        is_new
    }

    pub fn is_external(&self, id: StreamId) -> bool {
        lock(&self.external).contains(&id)
    }

    /// Covers a capture from before it begins, and on streams that have not allocated yet.
    pub fn announce_capture(&self, open: bool) {
        self.announced_captures.fetch_add(if open { 1 } else { -1 }, Ordering::SeqCst);
    }

    pub fn any_capturing(&self) -> bool {
        self.announced_captures.load(Ordering::SeqCst) > 0 || self.is_capturing_among(|_| true)
    }

    pub fn is_capturing_in(&self, context: usize) -> bool {
        self.is_capturing_among(|stream| stream.context == context)
    }

    fn is_capturing_among(&self, chosen: impl Fn(RawStream) -> bool) -> bool {
        // A context that cannot answer is broken, and the free that follows will report that.
        lock(&self.known).keys().any(|&stream| chosen(stream) && stream.is_capturing().unwrap_or(false))
    }

    /// An event at the end of each chosen stream's queue, or `None` if one is capturing.
    pub fn mark(&self, chosen: impl Fn(RawStream) -> bool) -> Result<Option<Vec<Event>>, DriverError> {
        lock(&self.known)
            .keys()
            .filter(|&&stream| chosen(stream))
            .map(|&stream| Event::after(stream))
            .collect()
    }

    /// The streams of one context that the job has dropped, whose cache nothing can reuse.
    pub fn abandoned(&self, context: usize) -> Vec<StreamId> {
        let streams = lock(&self.known);
        let own = streams.iter().filter(|(raw, _)| raw.context == context && !raw.is_legacy());
        own.filter(|(_, stream)| is_abandoned(stream)).map(|(raw, _)| raw.id).collect()
    }

    /// Lets go of a stream that is abandoned and that `has_memory` denies.
    pub fn forget(&self, raw: RawStream, has_memory: impl FnOnce() -> bool) {
        // Both are checked under the lock, since the handle may have passed to a new stream.
        let mut streams = lock(&self.known);
        if streams.get(&raw).is_some_and(is_abandoned) && !has_memory() {
            streams.remove(&raw);
        }
    }
}

fn is_abandoned(stream: &Option<Arc<CudaStream>>) -> bool {
    stream.as_ref().is_some_and(|stream| Arc::strong_count(stream) == 1)
}
