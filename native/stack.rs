//! Walks this thread's native stack, and remembers each library and each place that it has met.

use crate::elf::{Image, UNWIND_INDEX};
use crate::ledger::Strings;
use crate::maps;
use crate::memory::Memory;
use crate::names::{self, Function, Library};
use crate::unwind::{self, Registers, Rule};

const MOST_MODULES: usize = 256;
const MOST_PLACES: usize = 4096;
/// How many neighbouring entries a place may take.
const WAYS: usize = 4;

/// One mapping of a library's or the program's code.
#[derive(Clone, Copy)]
pub struct Module {
    start: usize,
    end: usize,
    image: Image,
    fingerprint: usize,
    unwind_index: usize,
    pub path: u32,
    pub kind: Library,
}

#[derive(Clone, Copy)]
struct Place {
    address: usize,
    module: usize,
    rule: Rule,
    is_named: bool,
    name: u32,
    kind: Function,
}

#[derive(Clone, Copy)]
pub struct Frame {
    pub address: usize,
    pub module: Module,
    entry: usize,
}

/// All zeros is an empty one.
pub struct Stacks {
    modules: [Module; MOST_MODULES],
    module_count: usize,
    places: [Place; MOST_PLACES],
    pub buffer: [u8; 24 << 10],
}

impl Stacks {
    /// The frame that `registers` are in. They then become its caller's, or `None` where the walk ends.
    pub fn next(
        &mut self,
        registers: &mut Option<Registers>,
        memory: &mut Memory,
        strings: &mut Strings,
    ) -> Option<Frame> {
        let now = registers.take()?;
        let entry = self.entry_for(now.place);
        if self.places.get(entry)?.address != now.place {
            let module = self.module_of(now.place, memory, strings).unwrap_or(usize::MAX);
            let index = self.modules.get(module).map(|module| module.unwind_index);
            let rule = index.and_then(|index| unwind::rule(memory, index, now.place)).unwrap_or_default();
            *self.places.get_mut(entry)? =
                Place { address: now.place, module, rule, is_named: false, name: 0, kind: Function::Unnamed };
        }
        let place = *self.places.get(entry)?;
        let module = *self.modules.get(place.module)?;
        if module.image.fingerprint(memory) != Some(module.fingerprint) {
            // A library was unloaded, and another has its addresses.
            self.forget();
            *registers = Some(now);
            return self.next(registers, memory, strings);
        }
        *registers = now.caller(place.rule, memory);
        Some(Frame { address: now.place, module, entry })
    }

    /// The symbol of a frame's function, which is looked up only the first time.
    pub fn function(&mut self, frame: Frame, memory: &mut Memory, strings: &mut Strings) -> (u32, Function) {
        let known = self.places.get_mut(frame.entry).filter(|place| place.address == frame.address);
        if let Some(place) = known.as_ref().filter(|place| place.is_named) {
            return (place.name, place.kind);
        }
        let (image, buffer) = (frame.module.image, &mut self.buffer);
        // The second finds a program that has been rebuilt while it runs.
        let paths = [strings.with_zero(frame.module.path), b"/proc/thread-self/exe\0"];
        let file = paths.iter().find_map(|path| image.open(memory, path, buffer));
        let symbol = file.and_then(|file| image.function(&file, frame.address, buffer)).unwrap_or_default();
        let (name, kind) = (strings.add(symbol), names::function(symbol));
        if let Some(place) = known {
            (place.is_named, place.name, place.kind) = (true, name, kind);
        }
        (name, kind)
    }

    fn entry_for(&self, address: usize) -> usize {
        let first = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let is_usable =
            |entry: &usize| self.places.get(*entry).is_some_and(|it| [address, 0].contains(&it.address));
        (first..first + WAYS).map(|entry| entry % MOST_PLACES).find(is_usable).unwrap_or(first % MOST_PLACES)
    }

    fn module_of(&mut self, address: usize, memory: &mut Memory, strings: &mut Strings) -> Option<usize> {
        let mut known = self.modules.iter().take(self.module_count);
        if let Some(found) = known.position(|module| (module.start..module.end).contains(&address)) {
            return Some(found);
        }
        let found = maps::find(&mut self.buffer, |maps::Mapping { start, end, base, path }| {
            (address < end).then(|| {
                let image = Image::at(memory, base).filter(|_| start <= address)?;
                Some(Module {
                    start,
                    end,
                    image,
                    fingerprint: image.fingerprint(memory)?,
                    unwind_index: image.segment(memory, UNWIND_INDEX).map_or(0, |(address, _)| address),
                    path: strings.add(path.strip_suffix(b" (deleted)").unwrap_or(path)),
                    kind: names::library(path),
                })
            })
        })??;
        if self.module_count == MOST_MODULES {
            self.forget();
        }
        *self.modules.get_mut(self.module_count)? = found;
        self.module_count += 1;
        Some(self.module_count - 1)
    }

    fn forget(&mut self) {
        self.module_count = 0;
        self.places.iter_mut().for_each(|place| place.address = 0);
    }
}
