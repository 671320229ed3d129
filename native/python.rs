//! Reads this thread's Python frames, which stand still while it is in a C call.
//!
//! The thread may not hold Python's lock, and must not wait for it. So the frames are read as plain memory, by each
//! release's layout, and nothing is counted or allocated. An unknown release has no frames.
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_void};

use crate::line_tables;
use crate::memory::Memory;
use crate::sys::number;

const MOST_FRAMES: usize = 256;

unsafe extern "C" {
    fn dlsym(library: *mut c_void, name: *const c_char) -> usize;
    safe fn dlerror() -> *const c_char;
}

#[derive(Clone, Copy)]
pub struct Python {
    minor: u64,
    is_free_threaded: bool,
    thread_state: extern "C" fn() -> usize,
    code_type: usize,
    string_type: usize,
}

#[derive(Clone, Copy)]
pub struct Frame {
    address: usize,
    code: usize,
}

impl Python {
    /// This takes the loader's lock.
    pub fn find() -> Option<Self> {
        // SAFETY: the name is a C string, and null stands for the program's global scope.
        let symbol =
            |name: &CStr| Some(unsafe { dlsym(core::ptr::null_mut(), name.as_ptr()) }).filter(|&at| at != 0);
        let found = || {
            // SAFETY: these are the types of the two functions, and the first gives a C string.
            let (version, thread_state) = unsafe {
                let version: extern "C" fn() -> *const c_char =
                    core::mem::transmute(symbol(c"Py_GetVersion")?);
                let state: extern "C" fn() -> usize =
                    core::mem::transmute(symbol(c"PyGILState_GetThisThreadState")?);
                (CStr::from_ptr(version()).to_bytes(), state)
            };
            Some(Self {
                minor: Some(number(version.strip_prefix(b"3.")?, 10).0)
                    .filter(|minor| (8..=15).contains(minor))?,
                is_free_threaded: symbol(c"_Py_DecRefShared").is_some(),
                thread_state,
                code_type: symbol(c"PyCode_Type")?,
                string_type: symbol(c"PyUnicode_Type")?,
            })
        };
        let python = found();
        // The job must not find our error there.
        dlerror();
        python
    }

    /// What an object's header has beyond the usual one.
    fn shift(self) -> usize {
        if self.is_free_threaded { 16 } else { 0 }
    }

    fn is_of_type(self, memory: &mut Memory, object: usize, wanted: usize) -> bool {
        memory.word(object + self.shift() + 8) == Some(wanted)
    }

    /// Visits the frames, innermost first, until `visit` gives a value.
    pub fn find_frame<T>(
        self,
        memory: &mut Memory,
        mut visit: impl FnMut(&mut Memory, Frame) -> Option<T>,
    ) -> Option<T> {
        let thread = (self.thread_state)();
        let (mut address, previous, code) = match self.minor {
            ..=10 => (memory.word(thread + 24)?, 24, 32),
            11 => (memory.word(thread + 56).and_then(|c_frame| memory.word(c_frame + 8))?, 48, 32),
            12 => (memory.word(thread + 56).and_then(|c_frame| memory.word(c_frame))?, 8, 0),
            _ => (memory.word(thread + 72)?, 8, 0),
        };
        for _ in 0..MOST_FRAMES {
            // From 3.14 the low bits are a tag.
            let frame = Frame { address, code: memory.word(address + code)? & !3 };
            if self.is_of_type(memory, frame.code, self.code_type)
                && let Some(found) = visit(memory, frame)
            {
                return Some(found);
            }
            address = memory.word(address + previous)?;
        }
        None
    }

    /// The field of a code object that is this many after its file's name.
    fn after_file(self, memory: &mut Memory, frame: Frame, fields: usize) -> Option<usize> {
        memory.word(frame.code + self.shift() + if self.minor <= 10 { 104 } else { 112 } + 8 * fields)
    }

    pub fn file<'a>(self, memory: &mut Memory, frame: Frame) -> Option<Str<'a>> {
        self.after_file(memory, frame, 0).and_then(|string| self.string(memory, string))
    }

    pub fn function<'a>(self, memory: &mut Memory, frame: Frame) -> Option<Str<'a>> {
        self.after_file(memory, frame, 1).and_then(|string| self.string(memory, string))
    }

    pub fn line(self, memory: &mut Memory, frame: Frame) -> Option<u32> {
        let table = self.after_file(memory, frame, if self.minor <= 10 { 2 } else { 3 })? + self.shift();
        let table = memory.word(table + 16).and_then(|length| memory.bytes(table + 32, length))?;
        let first_at = match self.minor {
            ..=10 => 40,
            11 => 72,
            _ => 68,
        };
        let first = memory.u32(frame.code + self.shift() + first_at)? as i32;
        let line = match self.minor {
            ..=9 => line_tables::of_3_8(table, memory.u32(frame.address + 104)?),
            10 => line_tables::of_3_10(table, memory.u32(frame.address + 96)? * 2)?,
            _ => {
                let offset =
                    memory.word(frame.address + 56)?.checked_sub(self.instructions(memory, frame)?)?;
                line_tables::of_3_11(table, offset / 2)?
            }
        };
        u32::try_from(first + line).ok().filter(|&line| line > 0)
    }

    fn instructions(self, memory: &mut Memory, frame: Frame) -> Option<usize> {
        if self.is_free_threaded && self.minor >= 14 {
            // Each thread has a copy of its own.
            let (copies, own) = (memory.word(frame.code + 224)?, memory.u32(frame.address + 72)?);
            return memory.word(copies + 8 + 8 * own as usize);
        }
        Some(frame.code + self.shift() + 184 + 8 * (self.minor.min(14) - 11) as usize)
    }

    fn string<'a>(self, memory: &mut Memory, object: usize) -> Option<Str<'a>> {
        self.is_of_type(memory, object, self.string_type).then_some(())?;
        let object = object + self.shift();
        let state = memory.u32(object + 32)? >> if self.is_free_threaded && self.minor >= 14 { 8 } else { 2 };
        let (width, is_compact, is_ascii) = ((state & 7) as usize, state & 8 != 0, state & 16 != 0);
        let start = match (self.minor <= 11, is_ascii) {
            (true, true) => 48,
            (true, false) => 72,
            (false, true) => 40,
            (false, false) => 56,
        };
        let length = memory.word(object + 16).filter(|_| is_compact)?;
        Some(Str {
            bytes: memory.bytes(object + start, length * width)?,
            width: if is_ascii { 0 } else { width },
        })
    }
}

/// A Python string, whose characters have this many bytes each, or with 0 are ASCII.
#[derive(Clone, Copy)]
pub struct Str<'a> {
    bytes: &'a [u8],
    width: usize,
}

impl<'a> Str<'a> {
    pub fn utf8(self, buffer: &'a mut [u8]) -> &'a [u8] {
        if self.width == 0 {
            return self.bytes;
        }
        let mut length = 0;
        for unit in self.bytes.chunks_exact(self.width) {
            let code = unit.iter().rev().fold(0, |sum, &byte| sum << 8 | u32::from(byte));
            let mut encoded = [0; 4];
            let encoded = char::from_u32(code).unwrap_or('?').encode_utf8(&mut encoded).as_bytes();
            crate::sys::copy(buffer.get_mut(length..).unwrap_or_default(), encoded);
            length += encoded.len();
        }
        buffer.get(..length).unwrap_or(buffer)
    }
}
