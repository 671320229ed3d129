//! The requests that libcuda makes of the kernel's resource manager, as `nvos.h` of the open kernel modules has them.
//!
//! They are no stable interface. One is read only after the kernel has accepted it, and only if its size and the
//! driver's release match a layout of releases 515 to 595. Any other is passed over, and its memory shows as unknown.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::memory::{Memory, field};
use crate::slot;

const FREE: u32 = 0x29;
const CONTROL: u32 = 0x2a;
const ALLOCATE: u32 = 0x2b;
/// The older way to allocate and free.
const HEAP: u32 = 0x4a;
const VIDEO_MEMORY: usize = 0x40;
const OUT_OF_MEMORY: usize = 0x51;
pub const LONGEST: usize = 184;

/// From the name of libcuda's file, or 0.
pub static RELEASE: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle {
    pub client: u32,
    pub object: u32,
}

#[derive(Clone, Copy)]
pub enum Event {
    Allocated {
        parent: Handle,
        block: Handle,
        bytes: u64,
    },
    Freed(Handle),
    /// There was no room for this much. An object other than memory, such as a channel, has neither size nor device.
    Refused(Option<(Handle, u64)>),
}

#[derive(Clone, Copy)]
pub struct Request {
    number: u32,
    pub address: usize,
    pub length: usize,
}

const fn code(number: u32, length: usize) -> u32 {
    const BOTH_WAYS: u32 = 3 << 30;
    BOTH_WAYS | (length as u32) << 16 | (b'F' as u32) << 8 | number
}

impl Request {
    /// `None` for one that has nothing to do with memory.
    pub fn of(given: u32, address: usize) -> Option<Self> {
        let (number, length) = (given & 0xff, (given >> 16 & 0x3fff) as usize);
        let is_known = matches!((number, length), (FREE, 16) | (ALLOCATE, 32 | 40 | 48) | (HEAP, LONGEST));
        (is_known && given == code(number, length)).then_some(Self { number, address, length })
    }

    /// What the kernel's answer says.
    pub fn event(self) -> Option<Event> {
        let mut memory = Memory::new();
        let bytes = memory.bytes(self.address, self.length)?;
        let word = |place| field::<4>(bytes, place);
        let handle = |place| Handle { client: word(0) as u32, object: word(place) as u32 };
        let allocation = |status, block, bytes: usize| match status {
            0 => Some(Event::Allocated { parent: handle(4), block, bytes: bytes as u64 }),
            OUT_OF_MEMORY => Some(Event::Refused(Some((handle(4), bytes as u64)))),
            _ => None,
        };
        match self.number {
            FREE => (word(12) == 0).then_some(Event::Freed(handle(8))),
            ALLOCATE => match (word(self.status_place()?), word(12)) {
                (status @ (0 | OUT_OF_MEMORY), VIDEO_MEMORY) => {
                    allocation(status, handle(8), memory.word(field::<8>(bytes, 16) + 64)?)
                }
                (status, _) => (status == OUT_OF_MEMORY).then_some(Event::Refused(None)),
            },
            _ => {
                const ALLOCATE_SIZE: usize = 2;
                const HEAP_FREE: usize = 3;
                const VIRTUAL: usize = 1 << 19;
                const NOT_VIDEO: usize = 3 << 25;
                match word(8) {
                    ALLOCATE_SIZE if word(52) & VIRTUAL == 0 && word(56) & NOT_VIDEO == 0 => {
                        allocation(word(20), handle(44), field::<8>(bytes, 88))
                    }
                    HEAP_FREE if word(20) == 0 => Some(Event::Freed(handle(44))),
                    _ => None,
                }
            }
        }
    }

    fn status_place(self) -> Option<usize> {
        match (self.length, RELEASE.load(Relaxed)) {
            (48, _) => Some(40),
            (32, 535..) => Some(28),
            (32, 515..535) => Some(24),
            (40, 525..535) => Some(36),
            (40, 515..525) => Some(32),
            _ => None,
        }
    }
}

/// Asks which GPU a device or a subdevice is. Both questions only read, and the kernel checks their sizes.
pub fn uuid_of(descriptor: i32, device: Handle) -> Option<u128> {
    const FIND_SUBDEVICE: u32 = 0x0080_0293;
    const GET_UUID: u32 = 0x2080_014a;
    const BINARY: u32 = 2;
    let control = |object: u32, command: u32, parameters: &mut [u32]| {
        let address = parameters.as_mut_ptr() as usize;
        let (low, high, length) = (address as u32, (address >> 32) as u32, 4 * parameters.len() as u32);
        let mut request = [device.client, object, command, 0, low, high, length, u32::MAX];
        let result = slot::next()(descriptor, code(CONTROL, 32) as usize, request.as_mut_ptr() as usize);
        (result == 0 && request[7] == 0).then_some(())
    };
    let mut found = [0, 0];
    let subdevice = control(device.object, FIND_SUBDEVICE, &mut found).map_or(device.object, |()| found[1]);
    let mut answer = [0; 67];
    answer[1] = BINARY;
    control(subdevice, GET_UUID, &mut answer).filter(|_| answer[2] == 16)?;
    Some(answer[3..7].iter().rev().fold(0, |sum, &word| sum << 32 | u128::from(word)))
}
