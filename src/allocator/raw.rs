//! The allocator by address, for callers that hold no Rust values: C, and PyTorch through it.
//!
//! It works in each device's primary context, and leaves the thread's current context as it was.
//! A stream that is passed here must outlive the allocator, which has no way to keep it alive, unless it
//! was first declared external.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys::{CUresult, CUstream};
use cudarc::driver::{CudaContext, DriverError};

use super::blocks::Block;
use super::cache::Hold;
use super::cuda::Signal;
use super::devices::Device;
use super::driver::{Owner, PoolKey, StreamId};
use super::graphs::{GraphPools, PoolId};
use super::handles::{Event, RawStream, keeping_context};
use super::loans::{Loan, Loans};
use super::shared::Shared;
use super::sync::lock;
use super::{Error, Stats};

const MAX_DEVICES: usize = 64;

pub(crate) struct Raw {
    ledgers: [OnceLock<Ledger>; MAX_DEVICES],
    shared: Shared,
}

/// What has been lent on one device.
struct Ledger {
    device: Arc<Device>,
    loans: Loans,
    graphs: Mutex<GraphPools>,
    /// Mirrors `graphs`, to spare ordinary allocations its lock.
    pool_is_open: AtomicBool,
    /// Freed while a visitor was capturing, when no event could be recorded.
    deferred: Mutex<Vec<Loan>>,
    /// Freed during the capture into a pool, and not the pool's own. Its graph may point at them.
    parked: Mutex<Vec<(PoolKey, Loan)>>,
}

impl Raw {
    /// Loads the driver and opens the channel to the monitor. It creates no context.
    pub fn new() -> Result<Self, Error> {
        Ok(Self { ledgers: [const { OnceLock::new() }; MAX_DEVICES], shared: Shared::start()? })
    }

    /// The address of `size` bytes, ready for work on `stream`. Size 0 gives address 0.
    #[inline]
    pub fn alloc(&self, size: usize, ordinal: usize, stream: CUstream) -> Result<u64, Error> {
        if let Some(ledger) = self.ledger(ordinal)
            && (1..=isize::MAX as usize).contains(&size)
            && !ledger.pool_is_open.load(Ordering::Acquire)
            && let stream = ledger.stream(stream)
            && !stream.is_per_thread()
            && let Some(block) = ledger.device.cache.reuse(stream.id.into(), size as u64)
        {
            return Ok(ledger.lend(block, stream.id.into()));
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
        let ledger = self.ledger_or_add(ordinal)?;
        let stream = ledger.stream(stream);
        if stream.is_per_thread() {
            return Err(Error::PerThreadStream);
        }
        let mut owner = Owner::from(stream.id);
        if ledger.pool_is_open.load(Ordering::Acquire) && stream.is_capturing()? {
            owner.pool = lock(&ledger.graphs).current();
        }
        let block = match ledger.device.cache.reuse(owner, size as u64) {
            Some(block) => block,
            None => {
                ledger.device.streams.remember_borrowed(stream);
                ledger.retry_deferred();
                let block = ledger.device.cache.allocate(owner, size as u64);
                block.inspect_err(|error| self.shared.report(&ledger.device, error, None))?
            }
        };
        Ok(ledger.lend(block, owner))
    }

    /// Ignores 0, and any other address that is not a live allocation of this device.
    #[inline]
    pub fn free(&self, address: u64, ordinal: usize) {
        let Some(ledger) = self.ledger(ordinal) else { return };
        let Some(loan) = ledger.loans.table(address).remove(&address) else { return };
        match (ledger.open_pool().filter(|_| !loan.is_private), &loan.visitors) {
            (None, None) => ledger.device.cache.free_now(loan.block),
            (pool, _) => ledger.free_later(loan, pool),
        }
    }

    /// Once freed, the allocation around `address` is not reused until `stream` has done the work
    /// that it had by then. Foreign addresses are ignored.
    pub fn record_stream(&self, address: u64, stream: CUstream) {
        self.with_loan(address, |ledger, loan| {
            let own = RawStream { id: loan.stream, ..ledger.stream(stream) };
            // The default stream's handle does not say whose it is, so every device's counts.
            let is_default = ledger.stream(stream).is_legacy();
            let others = is_default.then(|| self.ledgers()).into_iter().flatten();
            for each in others.chain([ledger]) {
                let visitor = each.stream(stream).at_home();
                if visitor != own && !loan.visitors().contains(&visitor) {
                    loan.visitors.get_or_insert_default().push(visitor);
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
        self.ledgers().for_each(Ledger::retry_deferred);
        self.shared.devices()?.empty_cache()
    }

    pub fn stats(&self, ordinal: usize) -> Stats {
        self.ledger(ordinal).map(|ledger| ledger.device.cache.stats()).unwrap_or_default()
    }

    pub fn reset_peaks(&self, ordinal: usize) {
        if let Some(ledger) = self.ledger(ordinal) {
            ledger.device.cache.reset_peaks();
        }
    }

    /// The address and rounded size of the live allocation around `address`.
    pub fn base_allocation(&self, address: u64) -> Option<(u64, u64)> {
        self.with_loan(address, |_, loan| (loan.block.address(), loan.block.size()))
    }

    /// Until `end_pool`, capturing streams allocate from this pool, and nothing is released.
    /// Each call takes a reference, which `release_pool` gives back.
    pub fn begin_pool(&self, ordinal: usize, pool_id: PoolId) -> Result<(), Error> {
        let ledger = self.ledger_or_add(ordinal)?;
        ledger.change_pools(|graphs| graphs.begin(pool_id));
        // A release that began earlier must not run on into the capture.
        ledger.device.cache.await_release();
        Ok(())
    }

    pub fn end_pool(&self, ordinal: usize, pool_id: PoolId) {
        if let Some(ledger) = self.ledger(ordinal) {
            ledger.change_pools(|graphs| graphs.end(pool_id));
            ledger.retry_deferred();
        }
    }

    /// With the last reference, the pool's free memory becomes releasable.
    pub fn release_pool(&self, ordinal: usize, pool_id: PoolId) {
        if let Some(ledger) = self.ledger(ordinal)
            && let Some(pool) = ledger.change_pools(|graphs| graphs.release(pool_id))
        {
            ledger.device.cache.dissolve(pool);
            let unparked: Vec<_> = lock(&ledger.parked).extract_if(.., |(key, _)| *key == pool).collect();
            unparked.into_iter().for_each(|(_, loan)| ledger.await_visitors(loan));
        }
    }

    /// A forked child has none: its locks may belong to threads that it lacks.
    #[inline]
    fn ledger(&self, ordinal: usize) -> Option<&Ledger> {
        self.ledgers.get(ordinal)?.get().filter(|_| !self.shared.is_inherited())
    }

    fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        (0..MAX_DEVICES).filter_map(|ordinal| self.ledger(ordinal))
    }

    fn ledger_or_add(&self, ordinal: usize) -> Result<&Ledger, Error> {
        if let Some(ledger) = self.ledger(ordinal) {
            return Ok(ledger);
        }
        let devices = self.shared.devices()?;
        let place = self.ledgers.get(ordinal).ok_or(DriverError(CUresult::CUDA_ERROR_INVALID_DEVICE))?;
        let device = keeping_context(|| {
            let context = CudaContext::new(ordinal)?;
            devices.get_or_add(&context).cloned()
        })?;
        Ok(place.get_or_init(|| Ledger::new(device)))
    }

    fn with_loan<T>(&self, address: u64, action: impl Fn(&Ledger, &mut Loan) -> T) -> Option<T> {
        let exact =
            |ledger: &Ledger| ledger.loans.table(address).get_mut(&address).map(|loan| action(ledger, loan));
        // Callers nearly always give an allocation's start, so the rest can afford a search.
        let interior = |ledger: &Ledger| ledger.loans.around(address, |loan| action(ledger, loan));
        self.ledgers().find_map(exact).or_else(|| self.ledgers().find_map(interior))
    }
}

impl Ledger {
    fn new(device: Arc<Device>) -> Self {
        Self {
            device,
            loans: Loans::new(),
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
    fn lend(&self, block: Block, owner: Owner) -> u64 {
        let address = block.address();
        let loan = Loan { block, stream: owner.stream, is_private: owner.pool.is_some(), visitors: None };
        self.loans.table(address).insert(address, loan);
        address
    }

    /// For a loan that has visitors, or that the graph being captured into `pool` may point at.
    #[cold]
    fn free_later(&self, loan: Loan, pool: Option<PoolKey>) {
        self.device.cache.count_freed(&loan.block);
        match pool {
            Some(pool) => lock(&self.parked).push((pool, loan)),
            None => self.await_visitors(loan),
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

    fn await_visitors(&self, loan: Loan) {
        let events: Result<Option<Vec<_>>, _> =
            loan.visitors().iter().map(|&visitor| Ok(Event::after(visitor)?.map(Signal::Event))).collect();
        match events {
            Ok(Some(events)) => self.device.cache.hold(loan.block, Hold { events, pinned: false }),
            Ok(None) | Err(DriverError(_)) => lock(&self.deferred).push(loan),
        }
    }

    fn retry_deferred(&self) {
        let deferred = std::mem::take(&mut *lock(&self.deferred));
        deferred.into_iter().for_each(|loan| self.await_visitors(loan));
    }
}
