//! Publishes the driver's own memory pool, for programs that allocate through plain cudarc.
//!
//! It shares only the channel with the caching allocator. It enters no context, waits for no stream and
//! changes no setting of a pool. The driver does not say what a trim would return, so that is a bound.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{self, CUdevice, CUmemPool_attribute as Attribute, CUmemoryPool};
use cudarc::driver::{DriverError, result};

use super::driver::PAGE;
use super::fork::ForkGeneration;
use super::handles::Entered;
use super::sync::lock;
use super::{Error, cuda, vmm};
use crate::channel::server::{Emptied, Publisher, Server};
use crate::channel::state::Pool;

static SERVER: Mutex<Option<Server>> = Mutex::new(None);
static ORIGIN: OnceLock<ForkGeneration> = OnceLock::new();

/// Attaches a program that allocates through cudarc, as candle does, until the process ends.
///
/// The monitor then shows the live and cached bytes of the driver's pool on each device that has a
/// primary context, and `vramscope empty-cache` trims those pools. Call it at any time, and as often as
/// you like. It creates no context, and adds no cost to an allocation.
///
/// ```no_run
/// vramscope::allocator::attach_driver_pool()?;
/// # Ok::<(), vramscope::allocator::Error>(())
/// ```
pub fn attach_driver_pool() -> Result<(), Error> {
    if !ORIGIN.get_or_init(ForkGeneration::here).is_here() {
        return Err(Error::Forked);
    }
    let mut server = lock(&SERVER);
    if server.is_none() {
        cuda::init()?;
        *server = Some(Server::start(DriverPools::default()).map_err(Error::Channel)?);
        // SAFETY: the handler takes no arguments and does not unwind.
        unsafe { libc::atexit(detach) };
    }
    Ok(())
}

/// Ends our thread at exit, so that it is not inside the driver while the driver shuts down.
extern "C" fn detach() {
    if ORIGIN.get().is_some_and(|origin| origin.is_here()) {
        drop(lock(&SERVER).take());
    }
}

#[derive(Default)]
struct DriverPools {
    /// Each device's latest record.
    latest: BTreeMap<CUdevice, Pool>,
}

impl Publisher for DriverPools {
    /// A pool that cannot be read is left out, which the monitor shows as unknown.
    fn pools(&mut self) -> Vec<Pool> {
        let read = |device| {
            let mut pool = record(device).ok()?;
            // The driver counts no allocations. Counting the changes seen tells the monitor of activity.
            let figures = |pool: &Pool| (pool.live, pool.peak_live);
            let before = self.latest.get(&device);
            pool.allocations =
                before.map_or(0, |old| old.allocations + u64::from(figures(old) != figures(&pool)));
            Some((device, pool))
        };
        self.latest = devices().filter_map(read).collect();
        self.latest.values().cloned().collect()
    }

    fn predict(&mut self) -> Result<u64, String> {
        Ok(self.pools().iter().map(|pool| pool.releasable).sum())
    }

    /// Nothing here waits, so the server's own check of the deadline is enough.
    fn empty_cache(&mut self, _deadline_ms: u64) -> Result<Emptied, String> {
        let predicted = self.predict()?;
        let returned = devices().map(trim).sum::<Result<u64, _>>();
        Ok(Emptied { predicted, returned: returned.map_err(|error| Error::from(error).to_string())? })
    }
}

/// The devices that have pools, and that the job is using.
fn devices() -> impl Iterator<Item = CUdevice> {
    let all =
        (0..result::device::get_count().unwrap_or(0)).filter_map(|ordinal| result::device::get(ordinal).ok());
    all.filter(|&device| {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the device came from the driver, and the pointers are to locals.
        unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut active) }.result().is_ok()
            && active != 0
            && vmm::has(device, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
    })
}

/// The default pool, which the driver owns. One that the job made could be destroyed while we used it.
fn default_pool(device: CUdevice) -> Result<CUmemoryPool, DriverError> {
    let mut pool = null_mut();
    // SAFETY: the device came from the driver, and `pool` is a valid place for the answer.
    unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, device) }.result().map(|()| pool)
}

fn bytes(pool: CUmemoryPool, attribute: Attribute) -> Result<u64, DriverError> {
    let mut value = 0u64;
    // SAFETY: a default pool cannot be destroyed, and every attribute that we ask for has 64 bits.
    unsafe { sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut value).cast()) }.result().map(|()| value)
}

fn record(device: CUdevice) -> Result<Pool, DriverError> {
    let _relaxed = Entered::new(0)?;
    let pool = default_pool(device)?;
    let live = bytes(pool, Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
    // The job runs on between these readings, and may have freed and synchronised.
    let held = bytes(pool, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
    let live = live.min(held);
    let releasable = held.saturating_sub(live.next_multiple_of(PAGE));
    Ok(Pool {
        device: cuda::uuid(device)?,
        ordinal: device as u32,
        backend: "driver pool".into(),
        live,
        cached: held - live,
        releasable,
        releasable_exact: releasable == 0,
        can_release: true,
        lacks_failure_counts: true,
        peak_live: bytes(pool, Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?.max(live),
        peak_held: bytes(pool, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?.max(held),
        ..Pool::default()
    })
}

/// Gives the measured drop in what the pool holds.
fn trim(device: CUdevice) -> Result<u64, DriverError> {
    let _relaxed = Entered::new(0)?;
    let pool = default_pool(device)?;
    let held = || bytes(pool, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
    let before = held()?;
    // SAFETY: the driver keeps whatever an allocation, or a free still in flight, is using.
    unsafe { sys::cuMemPoolTrimTo(pool, 0) }.result()?;
    Ok(before.saturating_sub(held()?))
}
