//! Counts each block under its site. All that the native part remembers is here, behind one lock.
#![allow(unsafe_code)]

use core::mem::MaybeUninit;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::blocks::{Block, Blocks};
use crate::layout::{Field, MOST_DEVICES, Origin, what};
use crate::ledger::{Ledger, Sites, Strings};
use crate::names::may_resize_stacks;
use crate::origin::{Walk, Way};
use crate::python::Python;
use crate::requests::{self, Handle};
use crate::stack::Stacks;
use crate::sys::{self, SignalsBlocked};
use crate::unwind::Registers;

/// Its holder waits for nothing but the disk, so this is reached only if that thread is stopped.
const LONGEST_WAIT_MS: u64 = 5_000;
const MOST_PARENTS: usize = 128;
/// Kernels' stacks take more than this, and code comes in smaller blocks.
const SMALLEST_STACKS: u64 = 16 << 20;

/// All zeros is an empty one.
pub struct Book {
    pub python: MaybeUninit<Python>,
    pub has_python: bool,
    pub stacks: Stacks,
    pub sites: Sites,
    strings: Strings,
    blocks: Blocks,
    parents: [Parent; MOST_PARENTS],
    devices: [Device; MOST_DEVICES],
    device_count: usize,
    /// That of the latest allocation.
    pub last_device: u32,
}

/// An object that blocks are allocated under. An entry with no client is free.
#[derive(Clone, Copy)]
struct Parent {
    handle: Handle,
    device: u32,
}

struct Device {
    uuid: u128,
    bytes: u64,
    /// The place in the driver through which its context was made.
    context_entry: usize,
    /// The block of kernels' stacks may have gone, which the driver frees before it replaces it.
    has_freed_stacks: bool,
}

/// Who made a request.
pub struct Asker {
    pub origin: Origin,
    /// For a caching allocator's request that was refused.
    pub way_into_pool: Option<Way>,
    parent: u16,
}

/// `None` if the lock could not be had. The ledger then says that its counts cannot be trusted.
pub fn with<T>(ledger: Ledger, work: impl FnOnce(&mut Book) -> T) -> Option<T> {
    static HOLDER: AtomicUsize = AtomicUsize::new(0);
    static mut BOOK: MaybeUninit<Book> = MaybeUninit::zeroed();
    let (_blocked, this, mut deadline) = (SignalsBlocked::new(), sys::thread(), None);
    while let Err(holder) = HOLDER.compare_exchange(0, this, Acquire, Relaxed) {
        let deadline = *deadline.get_or_insert(sys::monotonic_ms() + LONGEST_WAIT_MS);
        if holder == this || ledger.get(Field::HasMissed) == 1 || sys::monotonic_ms() > deadline {
            ledger.set(Field::HasMissed, 1);
            return None;
        }
        sys::sleep_us(10);
    }
    // SAFETY: the lock is held, and all zeros is a valid book.
    let done = work(unsafe { &mut *(&raw mut BOOK).cast::<Book>() });
    HOLDER.store(0, Release);
    Some(done)
}

impl Book {
    /// A caching allocator's blocks are its own business, so they get a place only if `is_refused`.
    #[inline(never)]
    pub fn asker(
        &mut self,
        ledger: Ledger,
        descriptor: i32,
        parent: Handle,
        bytes: u64,
        is_refused: bool,
    ) -> Option<Asker> {
        let (parent, number) = self.parent(ledger, descriptor, parent)?;
        let device = self.devices.get_mut(number as usize)?;
        let mut walk = Walk::new(Registers::here(), &mut self.stacks, &mut self.strings);
        let (mut origin, entry) = walk.leave_driver();
        origin.device = number;
        // A runtime may make the context through a call that has no name. Nothing else can come first.
        let is_first = device.bytes == 0 && ledger.get(Field::IsFromStart) == 1;
        if origin.call == 0 && (is_first || entry == device.context_entry) && entry != 0 {
            (origin.what, device.context_entry) = (what::CONTEXT, entry);
        } else if device.has_freed_stacks
            && bytes >= SMALLEST_STACKS
            && may_resize_stacks(walk.strings.get(origin.call))
        {
            origin.what = what::STACKS;
        }
        let is_pooled = walk.is_from_pool() && origin.what == what::BUFFERS;
        let way_into_pool = (is_pooled && is_refused).then(|| walk.way_into_pool());
        if !is_pooled || is_refused {
            // SAFETY: `has_python` is set only once it has been written.
            walk.add_place(&mut origin, self.has_python.then(|| unsafe { self.python.assume_init() }));
        }
        Some(Asker { origin, way_into_pool, parent })
    }

    /// A block that cannot be counted shows as unknown.
    pub fn allocated(&mut self, ledger: Ledger, asker: Asker, handle: Handle, bytes: u64) -> Option<()> {
        // The handle is free again, so a block that still has it went in a way that was not seen.
        if let Some(stale) = self.blocks.remove(handle) {
            self.uncount(stale);
        }
        let number = self.sites.number_of(asker.origin).filter(|_| bytes > 0)?;
        self.blocks.insert(Block { handle, bytes, site: number, parent: asker.parent })?;
        let site = self.sites.all().get_mut(usize::from(number))?;
        (site.bytes, site.blocks) = (site.bytes + bytes, site.blocks + 1);
        let device = self.devices.get_mut(asker.origin.device as usize)?;
        device.bytes += bytes;
        // Other threads may allocate before the stacks are replaced. After a late start, that they went is only a guess.
        device.has_freed_stacks &= asker.origin.what > what::STACKS && ledger.get(Field::IsFromStart) == 1;
        self.last_device = asker.origin.device;
        Some(())
    }

    /// Freeing a parent or a client frees what is under it.
    pub fn freed(&mut self, ledger: Ledger, handle: Handle) {
        if let Some(block) = self.blocks.remove(handle) {
            self.uncount(block);
            return;
        }
        if ledger.get(Field::IsFromStart) == 0 {
            self.devices.iter_mut().for_each(|device| device.has_freed_stacks = true);
        }
        for number in 0..MOST_PARENTS {
            let is_gone = |parent: &&mut Parent| {
                parent.handle == handle
                    || (parent.handle.client == handle.client && handle.object == handle.client)
            };
            if let Some(parent) = self.parents.get_mut(number).filter(is_gone) {
                parent.handle.client = 0;
                let Self { blocks, sites, devices, .. } = self;
                blocks.remove_under(number as u16, |block| _ = uncount(sites, devices, block));
            }
        }
    }

    fn uncount(&mut self, block: Block) {
        uncount(&mut self.sites, &mut self.devices, block);
    }

    /// The numbers of a parent and of its device.
    fn parent(&mut self, ledger: Ledger, descriptor: i32, handle: Handle) -> Option<(u16, u32)> {
        if let Some((number, known)) = self.parents.iter().enumerate().find(|(_, it)| it.handle == handle) {
            return Some((number as u16, known.device));
        }
        let (number, free) = self.parents.iter_mut().enumerate().find(|(_, it)| it.handle.client == 0)?;
        let uuid = requests::uuid_of(descriptor, handle);
        let known = self.devices.iter().take(self.device_count).position(|device| Some(device.uuid) == uuid);
        let device = known.unwrap_or(self.device_count);
        if known.is_none() {
            self.devices.get_mut(device)?.uuid = uuid.unwrap_or(0);
            self.device_count += 1;
            ledger.set_uuid(device, uuid.unwrap_or(0));
        }
        *free = Parent { handle, device: device as u32 };
        Some((number as u16, device as u32))
    }

    pub fn string(&self, string: u32) -> &[u8] {
        self.strings.get(string)
    }
}

fn uncount(sites: &mut Sites, devices: &mut [Device], block: Block) -> Option<()> {
    let site = sites.all().get_mut(usize::from(block.site))?;
    (site.bytes, site.blocks) = (site.bytes - block.bytes, site.blocks - 1);
    let device = devices.get_mut(site.origin.device as usize)?;
    device.bytes -= block.bytes;
    device.has_freed_stacks |= site.origin.what <= what::STACKS && block.bytes >= SMALLEST_STACKS;
    Some(())
}
