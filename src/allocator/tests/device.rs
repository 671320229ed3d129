//! A simulated device that fails on request, and panics when it is misused.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

use crate::allocator::Error;
use crate::allocator::driver::{Driver, PAGE, StreamId};

pub const CAPACITY: u64 = 160 << 20;

#[derive(Default)]
pub struct Device {
    pub paging: bool,
    /// Reserved addresses, also packed together.
    pub ranges: RefCell<BTreeMap<u64, u64>>,
    /// Memory that work in flight may touch, by stream.
    pub in_flight: RefCell<Vec<(StreamId, Range<u64>)>>,
    pub fail_next_map: Cell<bool>,
    pub calls: Cell<u64>,
    /// Sizes of segments or pages, by address. They are packed, to catch a merge across two segments.
    pub segments: RefCell<BTreeMap<u64, u64>>,
    pub unfinished: RefCell<BTreeSet<usize>>,
    pub refusals: Cell<u8>,
    pub fail_next_free: Cell<bool>,
    pub capturing: Cell<bool>,
}

impl Device {
    fn refuses(&self) -> bool {
        self.refusals.replace(self.refusals.get().saturating_sub(1)) > 0
    }

    pub fn held(&self) -> u64 {
        self.segments.borrow().values().sum()
    }
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

fn place(taken: &RefCell<BTreeMap<u64, u64>>, bytes: u64) -> u64 {
    let mut address = PAGE;
    for (&base, &size) in taken.borrow().iter() {
        if address + bytes > base {
            address = base + size;
        }
    }
    taken.borrow_mut().insert(address, bytes);
    address
}

impl Driver for Rc<Device> {
    type Event = usize;

    fn has_paging(&self, _stream: StreamId) -> bool {
        self.paging
    }

    fn reserve(&self, bytes: u64) -> Result<Option<u64>, Error> {
        Ok((!self.refuses()).then(|| place(&self.ranges, bytes)))
    }

    fn unreserve(&self, range: Range<u64>) {
        assert_eq!(self.ranges.borrow_mut().remove(&range.start), Some(range.end - range.start));
        assert!(self.segments.borrow().range(range).next().is_none(), "a range had pages");
    }

    fn map(&self, range: Range<u64>, _: bool) -> Result<u64, Error> {
        self.calls.set(self.calls.get() + 1);
        assert!(
            self.ranges.borrow().iter().any(|(&base, size)| base <= range.start && range.end <= base + size)
        );
        assert_eq!((range.start % PAGE, range.end % PAGE), (0, 0));
        if self.fail_next_map.take() {
            return Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN).into());
        }
        let wanted = (range.end - range.start) / PAGE;
        let pages = if self.refuses() { wanted / 2 } else { wanted }.min((CAPACITY - self.held()) / PAGE);
        for page in 0..pages {
            assert!(
                self.segments.borrow_mut().insert(range.start + page * PAGE, PAGE).is_none(),
                "mapped twice"
            );
        }
        Ok(pages * PAGE)
    }

    fn unmap(&self, page: u64) -> Result<(), Error> {
        let in_use = self.in_flight.borrow().iter().any(|(_, range)| overlap(range, &(page..page + PAGE)));
        assert!(!in_use, "unmapped under work in flight");
        self.free(page)
    }

    fn drain(&self, streams: &[StreamId]) -> Result<bool, Error> {
        self.in_flight.borrow_mut().retain(|(stream, _)| !streams.contains(stream));
        Ok(true)
    }

    fn alloc(&self, bytes: u64) -> Result<Option<u64>, Error> {
        Ok((!self.refuses() && self.held() + bytes <= CAPACITY).then(|| place(&self.segments, bytes)))
    }

    fn free(&self, address: u64) -> Result<(), Error> {
        assert!(!self.capturing.get(), "freed during a capture");
        if self.fail_next_free.take() {
            return Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN).into());
        }
        self.segments.borrow_mut().remove(&address).expect("freed something that is not a segment");
        Ok(())
    }

    fn is_done(&self, event: &usize) -> bool {
        !self.unfinished.borrow().contains(event)
    }

    fn wait(&self, event: &usize) {
        self.unfinished.borrow_mut().remove(event);
    }

    fn is_capturing(&self) -> bool {
        self.capturing.get()
    }
}
