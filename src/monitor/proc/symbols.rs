//! Looks an exported symbol up in a loaded ELF image, as the loader does.
//!
//! It reads the image in memory and never its file, which may be in another mount namespace,
//! replaced by an upgrade, or anything else that the process cares to name.

use super::memory::Memory;

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const MOST_ENTRIES: usize = 256;

/// The address of `name` in the image that starts at `base`.
pub fn find(memory: &impl Memory, base: u64, name: &str) -> Option<u64> {
    let header: [u64; 8] = memory.words(base, 8).try_into().ok()?;
    if header[0].to_le_bytes()[..6] != *b"\x7fELF\x02\x01" {
        return None;
    }
    let segments =
        memory.words(base.wrapping_add(header[4]), 7 * usize::from(header[7] as u16).min(MOST_ENTRIES));
    let address_of =
        |kind: u32| Some(segments.as_chunks::<7>().0.iter().find(|segment| segment[0] as u32 == kind)?[2]);
    let bias = base.wrapping_sub(address_of(PT_LOAD)? & !0xfff);

    let dynamic = memory.words(bias.wrapping_add(address_of(PT_DYNAMIC)?), 2 * MOST_ENTRIES);
    let table = |tag: u64| {
        let mut entries = dynamic.as_chunks::<2>().0.iter().take_while(|entry| entry[0] != 0);
        let address = entries.find(|entry| entry[0] == tag)?[1];
        // glibc relocates these in place, and musl does not.
        Some(if address < base { address.wrapping_add(bias) } else { address })
    };
    let (strings, symbols) = (table(DT_STRTAB)?, table(DT_SYMTAB)?);
    candidates(memory, table(DT_GNU_HASH)?, name)?.into_iter().find_map(|index| {
        let [info, value]: [u64; 2] = memory.words(symbols.wrapping_add(24 * index), 2).try_into().ok()?;
        let found = memory.string(strings.wrapping_add(info & 0xffff_ffff), name.len() + 1)?;
        let is_defined = info >> 48 != 0;
        (found == name && is_defined).then(|| bias.wrapping_add(value))
    })
}

/// The indices of the symbols whose hash is that of `name`.
fn candidates(memory: &impl Memory, table: u64, name: &str) -> Option<Vec<u64>> {
    let hash = name.bytes().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
    let half = |place: u64| {
        Some(u64::from(u32::from_le_bytes(memory.bytes(table.wrapping_add(4 * place), 4).try_into().ok()?)))
    };
    let (bucket_count, first_hashed, filter_words) = (half(0)?, half(1)?, half(2)?);
    let buckets = 4 + 2 * filter_words;
    let first = half(buckets + u64::from(hash).checked_rem(bucket_count)?)?;

    let mut found = Vec::new();
    for index in (first..).take(MOST_ENTRIES) {
        let entry = half(buckets + bucket_count + index.checked_sub(first_hashed)?)?;
        if entry | 1 == u64::from(hash) | 1 {
            found.push(index);
        }
        if entry & 1 == 1 {
            break;
        }
    }
    Some(found)
}
