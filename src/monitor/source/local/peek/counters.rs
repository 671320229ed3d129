//! One device's counters as PyTorch lays them out, and the invariants by which they are recognised.
//!
//! A counter is four words: current, peak, total in and total out. A group is three counters: all,
//! small and large. Four groups of counts come first, then allocated and reserved bytes, then
//! after a gap that varies by release, active, inactive-split and requested bytes.

const GROUP: usize = 12;
/// A gap of a whole group would let one group pass for the next.
pub const GAPS: [usize; 3] = [0, 4, 8];
/// The words after the last group that are read too.
const TAIL: usize = 24;
/// Enough words for any layout.
pub const LENGTH: usize = 9 * GROUP + GAPS[GAPS.len() - 1] + TAIL;

const MIB: u64 = 1 << 20;
const BLOCK: u64 = 512;
const LARGEST_SIZE: u64 = 1 << 48;
/// In the releases that we know, how many words after the last group `max_split_size` is.
const KNOWN_TAILS: [usize; 3] = [10, 13, 14];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub live: u64,
    pub held: u64,
    /// The most that `empty_cache` could return.
    pub releasable_bound: u64,
    pub peak_live: u64,
    pub peak_held: u64,
    pub allocations: u64,
    pub expandable: bool,
    /// Retries and out-of-memory errors. No invariant checks them, so they are read only in a known layout.
    pub failures: Option<(u64, u64)>,
    /// How many words after the last group `max_split_size` is, if it can be recognised.
    pub split_limit_at: Option<usize>,
    /// A job that has never freed reads `X X X 0`, and one that has freed and released it all reads
    /// `0 X X X`: each looks like the other when read one word off. Resets make more such cases.
    /// Counters that show both a free and memory held fit at only one offset.
    pub is_ambiguous: bool,
}

#[derive(Clone, Copy)]
struct Counter {
    current: u64,
    peak: u64,
    total_in: u64,
    total_out: u64,
}

/// A group's `all` counter, if the group is sound.
fn group(words: &[u64], unit: u64) -> Option<Counter> {
    let [all, small, large] = words.get(..GROUP)?.as_chunks::<4>().0 else { return None };
    let is_sound = |&&[current, peak, total_in, total_out]: &&[u64; 4]| {
        // What is left when the totals are taken off is the value at their last reset.
        let flows =
            total_in < 1 << 63 && total_out < 1 << 63 && current.saturating_add(total_out) >= total_in;
        current <= peak
            && peak < LARGEST_SIZE
            && flows
            && (current | peak | total_in | total_out).is_multiple_of(unit)
    };
    let adds_up = |place: usize| small[place].checked_add(large[place]) == Some(all[place]);
    let peaks_fit = || all[1] >= small[1].max(large[1]) && all[1] <= small[1] + large[1];
    let is_group =
        [all, small, large].iter().all(is_sound) && [0, 2, 3].into_iter().all(adds_up) && peaks_fit();
    is_group.then_some(Counter { current: all[0], peak: all[1], total_in: all[2], total_out: all[3] })
}

impl Counters {
    /// `None` if the words are not counters, or were caught in the middle of an update.
    pub fn parse(words: &[u64], gap: usize) -> Option<Self> {
        let at = |place: usize, unit: u64| {
            group(words.get(place * GROUP + if place < 6 { 0 } else { gap }..)?, unit)
        };
        let (blocks, segments, active_blocks, _) = (at(0, 1)?, at(1, 1)?, at(2, 1)?, at(3, 1)?);
        let (live, held) = (at(4, BLOCK)?, at(5, 2 * MIB)?);
        let (active, split, requested) = (at(6, BLOCK)?, at(7, BLOCK)?, at(8, 1)?);

        let nests = live.current <= active.current && active.current + split.current <= held.current;
        let counts_agree = blocks.current <= active_blocks.current
            && blocks.current * BLOCK <= live.current
            && (blocks.current == 0) == (live.current == 0)
            && segments.current <= held.current / (2 * MIB);
        if !nests || !counts_agree || requested.current > active.current || live.peak > held.peak {
            return None;
        }
        let tail = &words[9 * GROUP + gap..];
        // `max_split_size` is all ones, or what the user chose. The counts before it are small.
        let is_split_limit =
            |&word: &u64| word >= i64::MAX as u64 - MIB || (word >= 20 * MIB && word.is_multiple_of(MIB));
        let split_limit_at = tail.iter().take(TAIL).position(is_split_limit);
        let cached = held.current - live.current;
        Some(Self {
            live: live.current,
            held: held.current,
            // Blocks that wait for another stream can complete a split segment, and so free all of it.
            releasable_bound: if active.current == live.current { cached - split.current } else { cached },
            peak_live: live.peak,
            peak_held: held.peak,
            allocations: blocks.total_in,
            expandable: held.current > 0 && segments.current == 0,
            failures: split_limit_at.filter(|place| KNOWN_TAILS.contains(place)).map(|_| (tail[0], tail[1])),
            split_limit_at,
            is_ambiguous: held.current == 0 || live.total_out == 0,
        })
    }
}
