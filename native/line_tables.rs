//! Decodes CPython's three formats of line table. Each gives an instruction's line, less its code object's first.

/// Pairs of steps, in bytes and in lines, each to the start of a line.
pub fn of_3_8(table: &[u8], offset: u32) -> i32 {
    let (mut start, mut line) = (0, 0);
    for &[bytes, lines] in table.as_chunks().0 {
        start += u32::from(bytes);
        if start > offset {
            break;
        }
        line += i32::from(lines as i8);
    }
    line
}

/// Pairs of a range's length in bytes and its step in lines, where -128 is no line.
pub fn of_3_10(table: &[u8], offset: u32) -> Option<i32> {
    let (mut end, mut line) = (0, 0);
    for &[bytes, lines] in table.as_chunks().0 {
        let has_line = lines as i8 != i8::MIN;
        (end, line) = (end + u32::from(bytes), line + if has_line { i32::from(lines as i8) } else { 0 });
        if end > offset {
            return has_line.then_some(line);
        }
    }
    None
}

/// Entries whose first byte, alone of their bytes, has its top bit set. It holds a form and a number of instructions.
pub fn of_3_11(table: &[u8], instruction: usize) -> Option<i32> {
    const NO_LINE: u8 = 15;
    let (mut end, mut line) = (0, 0);
    for (place, &first) in table.iter().enumerate().filter(|(_, byte)| *byte & 0x80 != 0) {
        let form = first >> 3 & 15;
        line += match form {
            10..=12 => i32::from(form - 10),
            13 | 14 => signed(table.get(place + 1..)?)?,
            _ => 0,
        };
        end += usize::from(first & 7) + 1;
        if end > instruction {
            return (form != NO_LINE).then_some(line);
        }
    }
    None
}

/// Six bits in each byte, the lowest first, and then the sign in the lowest bit of all.
fn signed(bytes: &[u8]) -> Option<i32> {
    let bytes = bytes.get(..bytes.iter().position(|byte| byte & 0x40 == 0)? + 1)?;
    let value = bytes.iter().rev().fold(0, |sum, byte| sum << 6 | i32::from(byte & 0x3f));
    Some(if value & 1 == 1 { -(value >> 1) } else { value >> 1 })
}
