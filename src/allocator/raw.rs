//! The allocator by address, for callers that hold no Rust values: C, and PyTorch through it.
//!
//! It works in each device's primary context, and leaves the thread's current context as it was.
//! A stream that is passed here must outlive the allocator, which has no way to keep it alive, unless it
//! was first declared external.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::{CUresult, CUstream};
use cudarc::driver::{CudaContext, DriverError};
use rustc_hash::FxHashMap;

use super::blocks::Block;
use super::cache::Hold;
use super::cuda::Signal;
use super::devices::Device;
use super::driver::{Owner, PoolKey, StreamId};
use super::handles::{Event, RawStream, keeping_context};
use super::shared::Shared;
use super::sync::{QuickGuard, QuickLock, lock};
use super::{Error, Stats};

const MAX_DEVICES: usize = 64;

pub(crate) struct Raw {
    states: [OnceLock<DeviceState>; MAX_DEVICES],
    shared: Shared,
}

/// One device's live allocations and graph pools.
struct DeviceState {
    device: Arc<Device>,
    live: Allocations,
    graphs: Mutex<GraphPools>,
    /// Mirrors `graphs`, to spare ordinary allocations its lock.
    pool_is_open: AtomicBool,
    /// Freed while one of their extra streams was capturing, when no event could be recorded.
    deferred: Mutex<Vec<Allocation>>,
    /// Freed during the capture into a pool, and not the pool's own. Its graph may point at them.
    parked: Mutex<Vec<(PoolKey, Allocation)>>,
}

impl Raw {
    /// Loads the driver and opens the channel to the monitor. It creates no context.
    pub fn new() -> Result<Self, Error> {
        Ok(Self { states: [const { OnceLock::new() }; MAX_DEVICES], shared: Shared::start()? })
    }

    /// The address of `size` bytes, ready for work on `stream`. Size 0 gives address 0.
    #[inline]
    pub fn alloc(&self, size: usize, ordinal: usize, stream: CUstream) -> Result<u64, Error> {
        if let Some(state) = self.state(ordinal)
            && (1..=isize::MAX as usize).contains(&size)
            && !state.pool_is_open.load(Ordering::Acquire)
            && let stream = state.stream(stream)
            && !stream.is_per_thread()
            && let Some(block) = state.device.cache.reuse(stream.id.into(), size as u64)
        {
            return Ok(state.register(block, stream.id.into()));
        }
        self.alloc_slowly(size, ordinal, stream)
    }

    /// Handles every case. `alloc` is only a short cut for a hit outside a capture.
    #[cold]
    fn alloc_slowly(&self, size: usize, ordinal: usize, stream: CUstream) -> Result<u64, Error> {
        if size == 0 {
            return Ok(0);
        }
        isize::try_from(size).map_err(|_| Error::TooLong)?;
        let state = self.state_or_add(ordinal)?;
        let stream = state.stream(stream);
        if stream.is_per_thread() {
            return Err(Error::PerThreadStream);
        }
        let mut owner = Owner::from(stream.id);
        if state.pool_is_open.load(Ordering::Acquire) && stream.is_capturing()? {
            owner.pool = lock(&state.graphs).current();
        }
        let block = match state.device.cache.reuse(owner, size as u64) {
            Some(block) => block,
            None => {
                state.device.streams.remember_borrowed(stream);
                state.retry_deferred();
                let block = state.device.cache.allocate(owner, size as u64);
                block.inspect_err(|error| self.shared.report(&state.device, error, None))?
            }
        };
        Ok(state.register(block, owner))
    }

    /// Ignores 0, and any other address that is not a live allocation of this device.
    #[inline]
    pub fn free(&self, address: u64, ordinal: usize) {
        let Some(state) = self.state(ordinal) else { return };
        let Some(allocation) = state.live.table(address).remove(&address) else { return };
        match (state.open_pool().filter(|_| !allocation.is_private), &allocation.extra_streams) {
            (None, None) => state.device.cache.free_now(allocation.block),
            (pool, _) => state.free_later(allocation, pool),
        }
    }

    /// Once freed, the allocation around `address` is not reused until `stream` has done the work
    /// that it had by then. Foreign addresses are ignored.
    pub fn record_stream(&self, address: u64, stream: CUstream) {
        self.find_live(address, |state, allocation| {
            let own = RawStream { id: allocation.stream, ..state.stream(stream) };
            // The default stream's handle does not say whose it is, so every device's counts.
            let is_default = state.stream(stream).is_legacy();
            let others = is_default.then(|| self.states()).into_iter().flatten();
            for each in others.chain([state]) {
                let extra = each.stream(stream).at_home();
                if extra != own && !allocation.extra_streams().contains(&extra) {
                    allocation.extra_streams.get_or_insert_default().push(extra);
                }
            }
        });
    }

    /// Lets the caller destroy `stream` at any time. False if it is too late, as the stream has allocated.
    pub fn add_external_stream(&self, stream: CUstream) -> Result<bool, Error> {
        let raw = RawStream { context: 0, id: StreamId(stream as usize) };
        Ok(raw.is_legacy() || self.shared.devices()?.streams.add_external(raw.id))
    }

    /// Returns every device's releasable memory to the driver, and gives the number of bytes.
    pub fn empty_cache(&self) -> Result<u64, Error> {
        self.states().for_each(DeviceState::retry_deferred);
        self.shared.devices()?.empty_cache()
    }

    pub fn stats(&self, ordinal: usize) -> Stats {
        self.state(ordinal).map(|state| state.device.cache.stats()).unwrap_or_default()
    }

    pub fn reset_peaks(&self, ordinal: usize) {
        if let Some(state) = self.state(ordinal) {
            state.device.cache.reset_peaks();
        }
    }

    /// The address and rounded size of the live allocation around `address`.
    pub fn base_allocation(&self, address: u64) -> Option<(u64, u64)> {
        self.find_live(address, |_, allocation| (allocation.block.address(), allocation.block.size()))
    }

    /// Until `end_pool`, capturing streams allocate from this pool, and nothing is released.
    /// Each call takes a reference, which `release_pool` gives back.
    pub fn begin_pool(&self, ordinal: usize, pool_id: PoolId) -> Result<(), Error> {
        let state = self.state_or_add(ordinal)?;
        state.change_pools(|graphs| graphs.begin(pool_id));
        // A release that began earlier must not run on into the capture.
        state.device.cache.await_release();
        Ok(())
    }

    pub fn end_pool(&self, ordinal: usize, pool_id: PoolId) {
        if let Some(state) = self.state(ordinal) {
            state.change_pools(|graphs| graphs.end(pool_id));
            state.retry_deferred();
        }
    }

    /// With the last reference, the pool's free memory becomes releasable.
    pub fn release_pool(&self, ordinal: usize, pool_id: PoolId) {
        if let Some(state) = self.state(ordinal)
            && let Some(pool) = state.change_pools(|graphs| graphs.release(pool_id))
        {
            state.device.cache.dissolve(pool);
            let unparked: Vec<_> = lock(&state.parked).extract_if(.., |(key, _)| *key == pool).collect();
            unparked.into_iter().for_each(|(_, allocation)| state.await_extra_streams(allocation));
        }
    }

    /// A forked child has none: its locks may belong to threads that it lacks.
    #[inline]
    fn state(&self, ordinal: usize) -> Option<&DeviceState> {
        self.states.get(ordinal)?.get().filter(|_| !self.shared.is_inherited())
    }

    fn states(&self) -> impl Iterator<Item = &DeviceState> {
        (0..MAX_DEVICES).filter_map(|ordinal| self.state(ordinal))
    }

    fn state_or_add(&self, ordinal: usize) -> Result<&DeviceState, Error> {
        if let Some(state) = self.state(ordinal) {
            return Ok(state);
        }
        let devices = self.shared.devices()?;
        let place = self.states.get(ordinal).ok_or(DriverError(CUresult::CUDA_ERROR_INVALID_DEVICE))?;
        let device = keeping_context(|| {
            let context = CudaContext::new(ordinal)?;
            devices.get_or_add(&context).cloned()
        })?;
        Ok(place.get_or_init(|| DeviceState::new(device)))
    }

    fn find_live<T>(&self, address: u64, action: impl Fn(&DeviceState, &mut Allocation) -> T) -> Option<T> {
        let exact = |state: &DeviceState| {
            state.live.table(address).get_mut(&address).map(|found| action(state, found))
        };
        // Callers nearly always give an allocation's start, so the rest can afford a search.
        let interior = |state: &DeviceState| state.live.around(address, |found| action(state, found));
        self.states().find_map(exact).or_else(|| self.states().find_map(interior))
    }
}

impl DeviceState {
    fn new(device: Arc<Device>) -> Self {
        Self {
            device,
            live: Allocations::new(),
            graphs: Mutex::default(),
            pool_is_open: AtomicBool::new(false),
            deferred: Mutex::default(),
            parked: Mutex::default(),
        }
    }

    fn stream(&self, handle: CUstream) -> RawStream {
        RawStream::borrowed(self.device.context(), handle)
    }

    #[inline]
    fn register(&self, block: Block, owner: Owner) -> u64 {
        let address = block.address();
        let allocation =
            Allocation { block, stream: owner.stream, is_private: owner.pool.is_some(), extra_streams: None };
        self.live.table(address).insert(address, allocation);
        address
    }

    /// For an allocation that has extra streams, or that the graph being captured into `pool` may point at.
    #[cold]
    fn free_later(&self, allocation: Allocation, pool: Option<PoolKey>) {
        self.device.cache.count_freed(&allocation.block);
        match pool {
            Some(pool) => lock(&self.parked).push((pool, allocation)),
            None => self.await_extra_streams(allocation),
        }
    }

    /// The pool that a capture is allocating from.
    #[inline]
    fn open_pool(&self) -> Option<PoolKey> {
        if self.pool_is_open.load(Ordering::Acquire) { lock(&self.graphs).current() } else { None }
    }

    fn change_pools<T>(&self, change: impl FnOnce(&mut GraphPools) -> T) -> T {
        let mut graphs = lock(&self.graphs);
        let outcome = change(&mut graphs);
        let open = graphs.current().is_some();
        if self.pool_is_open.swap(open, Ordering::AcqRel) != open {
            self.device.streams.announce_capture(open);
        }
        outcome
    }

    fn await_extra_streams(&self, allocation: Allocation) {
        let event_after = |&stream| Ok(Event::after(stream)?.map(Signal::Event));
        match allocation.extra_streams().iter().map(event_after).collect() {
            Ok(Some(events)) => self.device.cache.hold(allocation.block, Hold { events, pinned: false }),
            Ok(None) | Err(DriverError(_)) => lock(&self.deferred).push(allocation),
        }
    }

    fn retry_deferred(&self) {
        let deferred = std::mem::take(&mut *lock(&self.deferred));
        deferred.into_iter().for_each(|allocation| self.await_extra_streams(allocation));
    }
}

const TABLE_BITS: u32 = 8;

struct Allocation {
    block: Block,
    stream: StreamId,
    /// It came from a graph's pool.
    is_private: bool,
    /// The other streams that use it. Few allocations have any.
    #[expect(clippy::box_collection, reason = "this is moved twice for each allocation, so it stays small")]
    extra_streams: Option<Box<Vec<RawStream>>>,
}

impl Allocation {
    fn extra_streams(&self) -> &[RawStream] {
        self.extra_streams.as_deref().map_or(&[], Vec::as_slice)
    }
}

/// One device's live allocations by address, which is all that a caller gives back.
struct Allocations(Box<[QuickLock<FxHashMap<u64, Allocation>>]>);

impl Allocations {
    fn new() -> Self {
        Self((0..1 << TABLE_BITS).map(|_| QuickLock::default()).collect())
    }

    /// The table for an allocation that starts here. Streams have gibibytes of addresses to themselves, so
    /// choosing by the gibibyte mostly keeps their threads apart.
    #[inline]
    fn table(&self, address: u64) -> QuickGuard<'_, FxHashMap<u64, Allocation>> {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        self.0[((address >> 30).wrapping_mul(GOLDEN_RATIO) >> (64 - TABLE_BITS)) as usize].lock()
    }

    /// Searches every allocation for the one that holds this address.
    fn around<T>(&self, address: u64, action: impl Fn(&mut Allocation) -> T) -> Option<T> {
        let holds = |allocation: &&mut Allocation| allocation.block.range().contains(&address);
        self.0.iter().find_map(|table| table.lock().values_mut().find(holds).map(&action))
    }
}

/// The caller's name for a pool. It may be used again once that pool is gone.
pub type PoolId = (u64, u64);

/// Which private pools exist on one device, and which one a capture allocates from.
#[derive(Default)]
struct GraphPools {
    /// Each pool's key and reference count.
    pools: BTreeMap<PoolId, (PoolKey, usize)>,
    open: Vec<(PoolId, ThreadId)>,
    made: u64,
}

impl GraphPools {
    fn begin(&mut self, id: PoolId) {
        self.made += 1;
        self.pools.entry(id).or_insert((PoolKey(self.made), 0)).1 += 1;
        self.open.push((id, thread::current().id()));
    }

    fn end(&mut self, id: PoolId) {
        if let Some(place) = self.open.iter().rposition(|&(open, _)| open == id) {
            self.open.remove(place);
        }
    }

    /// Gives the pool's key if this was its last reference.
    fn release(&mut self, id: PoolId) -> Option<PoolKey> {
        let (_, references) = self.pools.get_mut(&id)?;
        *references -= 1;
        if *references > 0 {
            return None;
        }
        // A capture that failed may never have been ended.
        self.open.retain(|&(open, _)| open != id);
        self.pools.remove(&id).map(|(key, _)| key)
    }

    /// The pool that this thread opened last, or else any thread: a backward pass has its own.
    fn current(&self) -> Option<PoolKey> {
        let own = self.open.iter().rfind(|(_, opener)| *opener == thread::current().id());
        let (id, _) = own.or(self.open.last())?;
        self.pools.get(id).map(|&(key, _)| key)
    }
}
