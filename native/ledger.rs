//! The job's side of its ledger: the file, its header, and its tables of strings and of sites.
#![allow(unsafe_code)]

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::layout::{
    self, Field, LONGEST_STRING, MOST_SITES, Origin, PROGRAM_AT, SITES_AT, SIZE, Site, TEXT_AT,
};
use crate::sys::{self, Call, File, before};

/// Sites beyond this many have no place, so that there is always room for a new library.
const MOST_WITH_PLACE: usize = MOST_SITES - 512;
const STRING_SLOTS: usize = 16 << 10;
const SITE_SLOTS: usize = 2 * MOST_SITES;

static ADDRESS: AtomicUsize = AtomicUsize::new(0);
/// A fork has no ledger, and is told by this.
static OWNER: AtomicUsize = AtomicUsize::new(0);

/// This process's mapping of its own ledger.
#[derive(Clone, Copy)]
pub struct Ledger(usize);

impl Ledger {
    pub fn own() -> Option<Self> {
        (OWNER.load(Acquire) == sys::pid()).then(|| Self(ADDRESS.load(Relaxed)))
    }

    /// `fill` sets it up before any monitor or request can see it. Its descriptor is never used again.
    pub fn create(fill: impl FnOnce(Self)) -> Option<()> {
        const CLOEXEC_AND_SEALING: usize = 3;
        const ADD_SEALS: usize = 1033;
        const SEAL_SHRINK_GROW: usize = 7;
        const DONT_FORK: usize = 10;
        // A larger file would kill the job with SIGXFSZ, and the last descriptors are the job's.
        (limit(Resource::FileSize)? >= SIZE).then_some(())?;
        // SAFETY: the name is a C string, the descriptor is new, and the mapping is that of the whole file.
        unsafe {
            let file = File(sys::call(Call::Memfd, [layout::NAME.as_ptr() as usize, CLOEXEC_AND_SEALING])?);
            (file.0 + 32 < limit(Resource::Descriptors)?).then_some(())?;
            sys::call(Call::Fchmod, [file.0, 0o600])?;
            sys::call(Call::Ftruncate, [file.0, SIZE])?;
            let ledger = Self(sys::map(SIZE, Some(file.0))?);
            sys::call(Call::Madvise, [ledger.0, SIZE, DONT_FORK]);
            ledger.set(Field::Magic, layout::MAGIC);
            ledger.set(Field::Pid, sys::pid() as u64);
            ledger.set(Field::TextLength, 1);
            fill(ledger);
            sys::call(Call::Fcntl, [file.0, ADD_SEALS, SEAL_SHRINK_GROW])?;
            core::mem::forget(file);
            ADDRESS.store(ledger.0, Relaxed);
        }
        OWNER.store(sys::pid(), Release);
        Some(())
    }

    fn word(self, place: usize) -> &'static AtomicU64 {
        // SAFETY: the place is within the header, which is aligned and never unmapped.
        unsafe { AtomicU64::from_ptr((self.0 as *mut u64).add(place % layout::HEADER_FIELDS)) }
    }

    pub fn get(self, field: Field) -> u64 {
        self.word(field as usize).load(Acquire)
    }

    pub fn set(self, field: Field, value: u64) {
        self.word(field as usize).store(value, Release);
    }

    pub fn add(self, field: Field, more: u64) {
        self.word(field as usize).fetch_add(more, Release);
    }

    pub fn set_uuid(self, device: usize, uuid: u128) {
        let place = Field::Devices as usize + 2 * device;
        self.word(place).store(uuid as u64, Release);
        self.word(place + 1).store((uuid >> 64) as u64, Release);
    }

    /// The address of a C string. The page after it is never written.
    pub fn program(self) -> usize {
        self.0 + PROGRAM_AT
    }

    /// Only for `create`.
    pub fn set_program(self, path: &[u8]) {
        // SAFETY: the region is in the mapping, and nobody else has that yet.
        sys::copy(
            unsafe { core::slice::from_raw_parts_mut(self.program() as *mut u8, LONGEST_STRING - 1) },
            path,
        );
    }
}

enum Resource {
    FileSize = 1,
    Descriptors = 7,
}

fn limit(resource: Resource) -> Option<usize> {
    let mut limits = [0; 2];
    // SAFETY: it sets nothing, and writes two words.
    unsafe { sys::call(Call::Prlimit, [0, resource as usize, 0, limits.as_mut_ptr() as usize]) }?;
    Some(limits[0])
}

/// The slots to try for a key with these parts.
fn slots<const COUNT: usize>(parts: impl Iterator<Item = u32>) -> impl Iterator<Item = usize> {
    let first = parts.fold(0u32, |hash, part| (hash.rotate_left(5) ^ part).wrapping_mul(0x9e37_79b9)) >> 12;
    (first as usize..).take(64).map(|slot| slot % COUNT)
}

/// Each string is kept once. There is one of these, in the `Book`, and all zeros is an empty one.
pub struct Strings {
    length: usize,
    index: [u32; STRING_SLOTS],
}

impl Strings {
    fn text(&self) -> &'static mut [u8] {
        // SAFETY: the region is in the mapping, which exists before any `Book` is used. Only the holder of the book's
        // lock comes here, and bytes that have been given out are never written again.
        unsafe {
            core::slice::from_raw_parts_mut((ADDRESS.load(Relaxed) + TEXT_AT) as *mut u8, SIZE - TEXT_AT)
        }
    }

    /// The string and what follows it.
    pub fn with_zero(&self, string: u32) -> &'static [u8] {
        self.text().get(string as usize..).unwrap_or_default()
    }

    pub fn get(&self, string: u32) -> &'static [u8] {
        before(self.with_zero(string), 0)
    }

    /// It gives the empty string once there is no room.
    pub fn add(&mut self, text: &[u8]) -> u32 {
        let text = before(text.get(..LONGEST_STRING).unwrap_or(text), 0);
        let is_usable =
            |slot: &usize| self.index.get(*slot).is_some_and(|&it| it == 0 || self.get(it) == text);
        let slot = slots::<STRING_SLOTS>(text.iter().map(|&byte| byte.into())).find(is_usable);
        let (start, end) = (self.length + 1, self.length + 1 + text.len());
        let room = self.text().get_mut(start..end + 1).filter(|_| !text.is_empty());
        let Some(string) = slot.and_then(|slot| self.index.get_mut(slot)) else { return 0 };
        if let (0, Some(room)) = (*string, room) {
            sys::copy(room, text);
            (*string, self.length) = (start as u32, end);
            Ledger(ADDRESS.load(Relaxed)).set(Field::TextLength, end as u64 + 1);
        }
        *string
    }
}

/// There is one of these too. A slot holds a site's number plus one.
pub struct Sites {
    count: usize,
    index: [u16; SITE_SLOTS],
}

impl Sites {
    pub fn all(&mut self) -> &mut [Site] {
        // SAFETY: as for `Strings::text`. Any bytes are a valid site, and the count is at most `MOST_SITES`.
        unsafe {
            core::slice::from_raw_parts_mut((ADDRESS.load(Relaxed) + SITES_AT) as *mut Site, self.count)
        }
    }

    pub fn number_of(&mut self, origin: Origin) -> Option<u16> {
        let placeless = Origin { file: 0, line: 0, function: 0, caller: 0, source: 0, ..origin };
        self.find_or_add(origin, MOST_WITH_PLACE).or_else(|| self.find_or_add(placeless, MOST_SITES))
    }

    fn find_or_add(&mut self, origin: Origin, most: usize) -> Option<u16> {
        let Origin { device, what, call, library, file, line, function, caller, .. } = origin;
        for slot in
            slots::<SITE_SLOTS>([device, what, call, library, file, line, function, caller].into_iter())
        {
            match self.index.get(slot)?.checked_sub(1) {
                Some(number) if self.all().get(usize::from(number))?.origin == origin => return Some(number),
                Some(_) => {}
                None => {
                    self.count = Some(self.count + 1).filter(|&count| count <= most)?;
                    self.all().last_mut()?.origin = origin;
                    *self.index.get_mut(slot)? = self.count as u16;
                    Ledger(ADDRESS.load(Relaxed)).set(Field::Sites, self.count as u64);
                    return Some(self.count as u16 - 1);
                }
            }
        }
        None
    }
}
