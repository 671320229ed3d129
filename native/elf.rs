//! Reads a loaded library or program: its segments from memory, and its functions' names from its file.

use crate::memory::{Memory, field};
use crate::sys::{File, before};

const LOAD: usize = 1;
pub const DYNAMIC: usize = 2;
pub const UNWIND_INDEX: usize = 0x6474_e550;
pub const READ_ONLY_AFTER_LOADING: usize = 0x6474_e552;
const ALL_SYMBOLS: usize = 2;
const EXPORTED_SYMBOLS: usize = 11;
const FUNCTION: usize = 2;
const SEGMENT: usize = 56;
const SECTION: usize = 64;
const SYMBOL: usize = 24;
/// A longer table would hold the job up for too long, so only the exported names are searched then.
const LONGEST_TABLE: usize = 8 << 20;
/// This much of an image's start tells it from another, and as a rule includes its build's id.
const IDENTITY: usize = 1024;

#[derive(Clone, Copy)]
pub struct Image {
    pub base: usize,
    /// What the loader added to its addresses.
    pub bias: usize,
}

impl Image {
    pub fn at(memory: &mut Memory, base: usize) -> Option<Self> {
        memory.array::<5>(base).filter(|magic| magic == b"\x7fELF\x02")?;
        let first = Self { base, bias: 0 }.segment(memory, LOAD)?.0;
        Some(Self { base, bias: base - (first & !0xfff) })
    }

    /// The address and the length of its first segment of this kind.
    pub fn segment(self, memory: &mut Memory, kind: usize) -> Option<(usize, usize)> {
        let header = memory.bytes(self.base, 64)?;
        let table = memory.bytes(self.base + field::<8>(header, 32), SEGMENT * field::<2>(header, 56))?;
        let found = table.as_chunks::<SEGMENT>().0.iter().find(|entry| field::<4>(*entry, 0) == kind)?;
        Some((self.bias + field::<8>(found, 16), field::<8>(found, 40)))
    }

    /// A number that as good as surely differs once another image has taken its place.
    pub fn fingerprint(self, memory: &mut Memory) -> Option<usize> {
        let header = memory.bytes(self.base, 64)?;
        Some(field::<8>(header, 24) ^ field::<8>(header, 40).rotate_left(24))
    }

    /// Opens `path`, unless that has been replaced since it was loaded.
    pub fn open(self, memory: &mut Memory, path: &[u8], buffer: &mut [u8]) -> Option<File> {
        let (loaded, file) = (memory.bytes(self.base, IDENTITY)?, File::open(path)?);
        (file.read_at(buffer.get_mut(..IDENTITY)?, 0) == loaded).then_some(file)
    }

    /// The symbol of the function that has this address.
    pub fn function<'a>(self, file: &File, address: usize, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let mut header = [0; 64];
        let header = file.read_at(&mut header, 0);
        let sections = file.read_at(buffer, field::<8>(header, 40)).as_chunks::<SECTION>().0;
        let table = |kind| {
            let mut listed = sections.iter().take(field::<2>(header, 60));
            let found = listed.find(|section| field::<4>(*section, 4) == kind)?;
            let strings = field::<8>(sections.get(field::<4>(found, 40))?, 24);
            Some((field::<8>(found, 24), field::<8>(found, 32), strings)).filter(|it| it.1 <= LONGEST_TABLE)
        };
        let (mut place, length, strings) = table(ALL_SYMBOLS).or(table(EXPORTED_SYMBOLS))?;
        let (end, wanted) = (place + length, address - self.bias);
        let holds = |symbol: &&[u8; SYMBOL]| {
            field::<1>(*symbol, 4) & 0xf == FUNCTION
                && wanted - field::<8>(*symbol, 8) < field::<8>(*symbol, 16)
        };
        let name = loop {
            let room = (end - place).min(buffer.len());
            let symbols = file.read_at(buffer.get_mut(..room)?, place).as_chunks::<SYMBOL>().0;
            symbols.first()?;
            match symbols.iter().find(holds) {
                Some(symbol) => break field::<4>(symbol, 0),
                None => place += SYMBOL * symbols.len(),
            }
        };
        Some(before(file.read_at(buffer.get_mut(..1024)?, strings + name), 0))
    }
}
