//! Finds the counters inside PyTorch's allocator by their invariants, whatever the release.
//!
//! The allocator holds a vector with a pointer for each CUDA ordinal, and each of those objects
//! holds the counters. Where more than one place fits, the answer is "unknown".

use super::Failure;
use super::counters::{Counters, GAPS, LENGTH};
use super::memory::Memory;

/// How far into the allocator, and into a device's object, to look. Both are in words.
const ALLOCATOR_REACH: usize = 8 << 10;
const DEVICE_REACH: usize = 128;
const MOST_DEVICES: u64 = 64;
const MOST_VECTORS: usize = 64;
/// The offset, gap and landmark of PyTorch 2.1, 2.3, 2.12, 2.13 and 2.16, and so of those between.
/// These only ever break a tie.
pub const KNOWN: [(usize, usize, usize); 5] = [(5, 0, 10), (5, 0, 13), (5, 0, 14), (5, 4, 14), (8, 4, 14)];
const BEYOND_ANY_CONTEXT: u64 = 2 << 30;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The address of each ordinal's counters.
    pub devices: Vec<u64>,
    pub gap: usize,
}

struct Candidate {
    layout: Layout,
    offset: usize,
    held: u64,
    landmark: Option<usize>,
}

/// The class name of the active backend, given the address of the pointer to it, and its address.
fn backend(memory: &impl Memory, symbol: u64) -> Option<(String, u64)> {
    let object = memory.word(symbol)?;
    let type_info = memory.word(memory.word(object)?.wrapping_sub(8))?;
    Some((memory.string(memory.word(type_info.wrapping_add(8))?, 200)?, object))
}

/// `used` is all that the driver charges the process, if it says.
pub fn locate(memory: &impl Memory, symbol: u64, used: Option<u64>) -> Result<Layout, Failure> {
    let (name, allocator) = backend(memory, symbol).ok_or(Failure::Unrecognised)?;
    match name {
        _ if name.contains("NativeCachingAllocator") => {}
        _ if name.contains("MallocAsync") => return Err(Failure::AsyncBackend),
        _ => return Err(Failure::OtherBackend),
    }
    let (mut candidates, mut is_blank) = (Vec::new(), false);
    let vectors = vectors(memory, allocator);
    for objects in &vectors {
        let words: Vec<Vec<u64>> =
            objects.iter().map(|&object| memory.words(object, DEVICE_REACH + LENGTH)).collect();
        for offset in 0..DEVICE_REACH {
            let parse = |gap| {
                words
                    .iter()
                    .map(|words| Counters::parse(words.get(offset..)?, gap))
                    .collect::<Option<Vec<_>>>()
            };
            // Two gaps fit only while everything after them is zero, and then they say the same.
            let Some((gap, counters)) = GAPS.into_iter().find_map(|gap| Some((gap, parse(gap)?))) else {
                continue;
            };
            // Zeros fit anywhere, and prove nothing.
            let Some(busy) = counters.iter().find(|each| each.peak_held > 0) else {
                is_blank = true;
                continue;
            };
            let devices = objects.iter().map(|object| object + 8 * offset as u64).collect();
            let held = counters.iter().map(|each| each.held).sum();
            candidates.push(Candidate {
                layout: Layout { devices, gap },
                offset,
                held,
                landmark: busy.landmark,
            });
        }
    }
    match &candidates[..] {
        [] if is_blank || vectors.is_empty() => Err(Failure::NothingYet),
        [] => Err(Failure::Unrecognised),
        [only] => Ok(only.layout.clone()),
        [lower, higher] if lower.layout.devices[0] + 8 == higher.layout.devices[0] => {
            break_tie(lower, higher, used).map(|chosen| chosen.layout.clone()).ok_or(Failure::Ambiguous)
        }
        _ => Err(Failure::Ambiguous),
    }
}

/// The contents of everything in the allocator that looks like a vector of distinct pointers.
fn vectors(memory: &impl Memory, allocator: u64) -> Vec<Vec<u64>> {
    let is_pointer = |word: u64| word.is_multiple_of(8) && (1 << 12..1 << 57).contains(&word);
    let contents = |&[begin, end, limit]: &[u64; 3]| {
        let is_vector = [begin, end, limit].into_iter().all(is_pointer)
            && begin < end
            && end <= limit
            && limit - begin <= 16 * MOST_DEVICES;
        let count = is_vector.then(|| (end - begin) as usize / 8)?;
        let objects = memory.words(begin, count);
        let are_distinct =
            objects.iter().enumerate().all(|(place, object)| !objects[..place].contains(object));
        (objects.len() == count && are_distinct && objects.iter().copied().all(is_pointer)).then_some(objects)
    };
    let words = memory.words(allocator, ALLOCATOR_REACH);
    let mut vectors: Vec<_> = words.array_windows().filter_map(contents).take(MOST_VECTORS).collect();
    vectors.sort();
    vectors.dedup();
    vectors
}

/// A job that has allocated and never freed reads `X X X 0`, and one that has then freed and
/// released it all reads `0 X X X`. Each is the other, one word along, so the counters alone cannot
/// tell "holds X" from "holds nothing". The job's next free or allocation ends the doubt.
fn break_tie<'a>(lower: &'a Candidate, higher: &'a Candidate, used: Option<u64>) -> Option<&'a Candidate> {
    let is_known = |candidate: &Candidate| {
        let place = (candidate.offset, candidate.layout.gap);
        KNOWN.iter().any(|&(offset, gap, landmark)| {
            (offset, gap) == place && candidate.landmark.is_none_or(|found| found == landmark)
        })
    };
    // Nothing else in a job would happen to be as large as this, and most of what it uses.
    let rest = used.and_then(|used| used.checked_sub(higher.held));
    let is_borne_out =
        higher.held >= BEYOND_ANY_CONTEXT && rest.is_some_and(|rest| rest < BEYOND_ANY_CONTEXT);
    if is_known(lower) && lower.landmark.is_some() {
        Some(lower)
    } else {
        (is_borne_out || is_known(higher)).then_some(higher)
    }
}
