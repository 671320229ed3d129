//! Finds a function's caller by the DWARF rules in `.eh_frame`.
//!
//! libgcc's unwinder would take the loader's lock on any glibc before 2.35, and may call `malloc`. This one knows
//! only the rules that compilers write for ordinary calls, and ends the walk at any other.
#![allow(unsafe_code)]

use crate::memory::{Memory, field};

#[cfg(target_arch = "x86_64")]
const NUMBERS: [usize; 3] = [7, 6, 16];
#[cfg(target_arch = "aarch64")]
const NUMBERS: [usize; 3] = [31, 29, 30];
const STACK_POINTER: usize = NUMBERS[0];
const FRAME_POINTER: usize = NUMBERS[1];
const RETURN_ADDRESS: usize = NUMBERS[2];
/// Arm may sign a return address in the bits above these.
const ADDRESS_BITS: usize = (1 << 48) - 1;
/// Version 1, then 32-bit relative addresses and a 32-bit count, as every linker writes.
const INDEX_FORMAT: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

#[derive(Clone, Copy)]
pub struct Registers {
    /// Inside the instruction that is running, or that made the call.
    pub place: usize,
    stack: usize,
    frame: usize,
}

/// How to get from one place in a function to its caller. Offsets are from the frame's address, and 0 is "not saved".
#[derive(Clone, Copy, Default)]
pub struct Rule {
    is_from_frame_pointer: bool,
    is_unknown: bool,
    offset: i32,
    frame_at: i32,
    return_at: i32,
}

impl Registers {
    /// Those of the function that this is written in.
    #[inline(always)]
    pub fn here() -> Self {
        let (place, stack, frame);
        // SAFETY: this only copies three registers.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            core::arch::asm!("lea rax, [rip]; mov rcx, rsp; mov rdx, rbp", out("rax") place, out("rcx") stack, out("rdx") frame);
            #[cfg(target_arch = "aarch64")]
            core::arch::asm!("adr x0, .; mov x1, sp; mov x2, x29", out("x0") place, out("x1") stack, out("x2") frame);
        }
        Self { place, stack, frame }
    }

    pub fn caller(self, rule: Rule, memory: &mut Memory) -> Option<Self> {
        let from = if rule.is_from_frame_pointer { self.frame } else { self.stack };
        let stack = from.wrapping_add_signed(rule.offset as isize);
        (stack > self.stack && !rule.is_unknown && rule.return_at != 0).then_some(())?;
        let mut saved = |at: i32| memory.word(stack.wrapping_add_signed(at as isize));
        let frame = if rule.frame_at == 0 { self.frame } else { saved(rule.frame_at)? };
        Some(Self { place: (saved(rule.return_at)? & ADDRESS_BITS).checked_sub(1)?, stack, frame })
    }
}

/// The rule for `place`, from the image whose `.eh_frame_hdr` is at `index`.
pub fn rule(memory: &mut Memory, index: usize, place: usize) -> Option<Rule> {
    let relative = |to: usize, offset: u32| to.wrapping_add_signed(offset as i32 as isize);
    memory.array(index).filter(|format| *format == INDEX_FORMAT)?;
    let (mut low, mut high) = (0, memory.u32(index + 8)? as usize);
    while high - low > 1 {
        let middle = usize::midpoint(low, high);
        let is_before = relative(index, memory.u32(index + 12 + 8 * middle)?) <= place;
        *if is_before { &mut low } else { &mut high } = middle;
    }
    let (start, entry) = (memory.u32(index + 12 + 8 * low)?, memory.u32(index + 16 + 8 * low)?);
    let (start, entry) = (relative(index, start), relative(index, entry));

    let mut record =
        |at: usize| memory.u32(at).and_then(|length| memory.bytes(at + 4, length as usize)).map(Input);
    let mut own = record(entry)?;
    let mut common = record(entry + 4 - field::<4>(own.take(4)?, 0))?;
    common.take(5)?;
    let augmentation = common.take(common.0.iter().position(|&byte| byte == 0)? + 1)?;
    let (code_unit, data_unit) = (common.unsigned()?, common.signed()?);
    common.unsigned()?;
    // The start is checked against the index's, which shows that the addresses have the usual encoding.
    let at = own.0.as_ptr() as usize;
    let (first, length) = (field::<4>(own.take(4)?, 0), field::<4>(own.take(4)?, 0));
    (relative(at, first as u32) == start && place - start < length).then_some(())?;
    if augmentation.starts_with(b"z") {
        common.block()?;
        own.block()?;
    }
    let mut machine = Machine { code_unit, data_unit, ahead: (place - start) as isize, ..Machine::default() };
    machine.run(common)?;
    machine.initial = machine.rule;
    machine.run(own)?;
    Some(machine.rule)
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    /// A LEB128 number, and how many bits it has.
    fn leb128(&mut self) -> Option<(usize, u32)> {
        let bytes = self.take(self.0.iter().take(9).position(|byte| byte & 0x80 == 0)? + 1)?;
        Some((
            bytes.iter().rev().fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f)),
            7 * bytes.len() as u32,
        ))
    }

    fn unsigned(&mut self) -> Option<usize> {
        Some(self.leb128()?.0)
    }

    fn signed(&mut self) -> Option<isize> {
        self.leb128().map(|(value, bits)| (value as isize) << (64 - bits) >> (64 - bits))
    }

    fn block(&mut self) -> Option<&'a [u8]> {
        self.unsigned().and_then(|length| self.take(length))
    }
}

#[derive(Default)]
struct Machine {
    code_unit: usize,
    data_unit: isize,
    /// How far the wanted place still is.
    ahead: isize,
    rule: Rule,
    initial: Rule,
    remembered: [Rule; 4],
    depth: usize,
}

impl Machine {
    /// The numbers are DWARF's `DW_CFA_` instructions.
    fn run(&mut self, mut input: Input) -> Option<()> {
        while self.ahead >= 0
            && let Some(&[code]) = input.take(1)
        {
            let low = usize::from(code & 0x3f);
            match code {
                0x40..=0x7f => self.advance(low),
                0x80..=0xbf => self.save(low, input.unsigned()? as isize),
                0xc0..=0xff => self.restore(low),
                0x00 | 0x2d => {}
                0x02 => self.advance(field::<1>(input.take(1)?, 0)),
                0x03 => self.advance(field::<2>(input.take(2)?, 0)),
                0x04 => self.advance(field::<4>(input.take(4)?, 0)),
                0x05 => self.save(input.unsigned()?, input.unsigned()? as isize),
                0x11 => self.save(input.unsigned()?, input.signed()?),
                0x06 => self.restore(input.unsigned()?),
                0x07 | 0x08 => self.save(input.unsigned()?, 0),
                0x0a => {
                    *self.remembered.get_mut(self.depth)? = self.rule;
                    self.depth += 1;
                }
                0x0b => {
                    self.depth -= 1;
                    self.rule = *self.remembered.get(self.depth)?;
                }
                0x0c => {
                    self.count_from(input.unsigned()?);
                    self.rule.offset = input.unsigned()? as i32;
                }
                0x0d => self.count_from(input.unsigned()?),
                0x0e => self.rule.offset = input.unsigned()? as i32,
                0x2e => _ = input.unsigned()?,
                _ => return None,
            }
        }
        Some(())
    }

    fn advance(&mut self, units: usize) {
        self.ahead -= (units * self.code_unit) as isize;
    }

    fn count_from(&mut self, register: usize) {
        self.rule.is_from_frame_pointer = register == FRAME_POINTER;
        self.rule.is_unknown = ![FRAME_POINTER, STACK_POINTER].contains(&register);
    }

    fn save(&mut self, register: usize, units: isize) {
        match register {
            FRAME_POINTER => self.rule.frame_at = (units * self.data_unit) as i32,
            RETURN_ADDRESS => self.rule.return_at = (units * self.data_unit) as i32,
            _ => {}
        }
    }

    fn restore(&mut self, register: usize) {
        match register {
            FRAME_POINTER => self.rule.frame_at = self.initial.frame_at,
            RETURN_ADDRESS => self.rule.return_at = self.initial.return_at,
            _ => {}
        }
    }
}
