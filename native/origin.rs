//! Finds out who made a request: the driver's call, the library that called it, and the place in the job's own code.

use crate::layout::{Origin, what};
use crate::ledger::Strings;
use crate::memory::Memory;
use crate::names::{self, Function, Library};
use crate::python::{self, Python};
use crate::stack::{Frame, Stacks};
use crate::sys::{File, after, before};
use crate::unwind::Registers;

const MOST_DRIVER_FRAMES: usize = 96;
const MOST_CALLERS: usize = 48;
/// A function that only allocates is put down to one of this many of its callers.
const MOST_WRAPPERS: usize = 8;
const LONGEST_SOURCE_LINE: usize = 200;
/// Parts of the paths of Python files that are not the user's. `_runtime/files.py` has the agent's rule.
const OF_LIBRARIES: [&str; 8] = [
    "-packages/",
    "/lib/python3",
    "/lib64/python3",
    "/torchinductor_",
    "<frozen",
    "<eval_with_key",
    "/vramscope/",
    "<vramscope>",
];

/// How a caching allocator came to make a request.
#[derive(Clone, Copy)]
pub struct Way {
    /// It stands for the innermost frames outside the driver.
    pub signature: usize,
    /// The caller is known to manage without it.
    pub is_optional: bool,
}

/// A walk up one thread's stack, which goes only as far as it is asked to.
pub struct Walk<'a> {
    stacks: &'a mut Stacks,
    pub strings: &'a mut Strings,
    memory: Memory,
    registers: Option<Registers>,
    /// The first frame outside the driver and the runtime.
    library: Option<Frame>,
}

impl<'a> Walk<'a> {
    pub fn new(registers: Registers, stacks: &'a mut Stacks, strings: &'a mut Strings) -> Self {
        Self { stacks, strings, memory: Memory::new(), registers: Some(registers), library: None }
    }

    fn next(&mut self) -> Option<Frame> {
        self.stacks.next(&mut self.registers, &mut self.memory, self.strings)
    }

    /// The origin as far as the library, and the address in the driver's outermost function.
    pub fn leave_driver(&mut self) -> (Origin, usize) {
        let mut entry = None;
        for _ in 0..MOST_DRIVER_FRAMES {
            let Some(frame) = self.next() else { break };
            match frame.module.kind {
                Library::Driver => entry = Some(frame),
                Library::Runtime => {}
                // Ours, and those of other hooks on the same slot.
                _ if entry.is_none() => {}
                _ => {
                    self.library = Some(frame);
                    break;
                }
            }
        }
        let call = entry.map_or(0, |entry| self.stacks.function(entry, &mut self.memory, self.strings).0);
        let library = self.library.map_or(0, |frame| frame.module.path);
        let origin =
            Origin { call, what: names::purpose(self.strings.get(call)), library, ..Origin::default() };
        (origin, entry.map_or(0, |entry| entry.address))
    }

    pub fn is_from_pool(&self) -> bool {
        self.library.is_some_and(|frame| frame.module.kind == Library::Pool)
    }

    pub fn way_into_pool(&mut self) -> Way {
        const IN_SIGNATURE: usize = 4;
        const SEARCHED: usize = 20;
        let registers = self.registers;
        let mut way = Way { signature: self.library.map_or(0, |frame| frame.address), is_optional: false };
        for depth in 0..SEARCHED {
            let Some(frame) = self.next() else { break };
            if depth < IN_SIGNATURE {
                way.signature = way.signature.rotate_left(17) ^ frame.address;
            }
            let name = self.stacks.function(frame, &mut self.memory, self.strings).0;
            way.is_optional |= names::tries_workspaces(self.strings.get(name));
        }
        self.registers = registers;
        way
    }

    pub fn add_place(&mut self, origin: &mut Origin, python: Option<Python>) {
        if python.and_then(|python| self.add_python_line(origin, python)).is_none() {
            self.add_function(origin);
        }
    }

    /// The innermost line that is not a library's, or else the innermost of all.
    fn add_python_line(&mut self, origin: &mut Origin, python: Python) -> Option<()> {
        let Self { stacks, strings, memory, .. } = self;
        let mut innermost = None;
        let own = python.find_frame(memory, |memory, frame| {
            let file = python.file(memory, frame)?.utf8(&mut stacks.buffer);
            let package = after(file, b"-packages/").map(|rest| before(rest, b'/'));
            if let Some(package) = package.filter(|&package| origin.package == 0 && package != b"cuda") {
                origin.package = strings.add(package);
            }
            let is_own =
                package.is_none() && OF_LIBRARIES.iter().all(|part| after(file, part.as_bytes()).is_none());
            let found = (frame, (is_own || innermost.is_none()).then(|| python.line(memory, frame))??);
            innermost.get_or_insert(found);
            is_own.then_some(found)
        });
        let (frame, line): (python::Frame, u32) = own.or(innermost)?;
        origin.function = strings.add(python.function(memory, frame)?.utf8(&mut stacks.buffer));
        origin.file = strings.add(python.file(memory, frame)?.utf8(&mut stacks.buffer));
        origin.line = line;
        if origin.what == what::CONTEXT {
            origin.source = source_line(strings, origin.file, line, &mut stacks.buffer).unwrap_or(0);
        }
        Some(())
    }

    fn add_function(&mut self, origin: &mut Origin) {
        let (mut next, mut wrappers) = (self.library, 0);
        for _ in 0..MOST_CALLERS {
            let Some(frame) = next.filter(|_| wrappers < MOST_WRAPPERS) else { break };
            if matches!(frame.module.kind, Library::Other | Library::Pool) {
                match self.stacks.function(frame, &mut self.memory, self.strings) {
                    (_, Function::Unnamed | Function::Plumbing) => {}
                    (name, _) if self.strings.get(name) == b"_start" => break,
                    (name, kind) if origin.function == 0 => {
                        (origin.file, origin.function) = (frame.module.path, name);
                        if kind == Function::Other {
                            break;
                        }
                    }
                    (_, Function::Allocator) => wrappers += 1,
                    (name, Function::Other) => return origin.caller = name,
                }
            }
            next = self.next();
        }
    }
}

fn source_line(strings: &mut Strings, file: u32, line: u32, buffer: &mut [u8]) -> Option<u32> {
    // The name may be `/dev/stdin` or a named pipe, which are the job's.
    strings.get(file).ends_with(b".py").then_some(())?;
    let mut number = 0;
    File::open(strings.with_zero(file))?.find_line(buffer, |text| {
        number += 1;
        let text = text.trim_ascii();
        (number == line).then(|| strings.add(text.get(..LONGEST_SOURCE_LINE).unwrap_or(text)))
    })
}
