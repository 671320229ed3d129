//! Size classes for free blocks, with a bitmap that finds the next occupied class in constant time.

use std::num::NonZeroU32;

/// Each doubling of size is cut into `1 << STEP_BITS` classes.
const STEP_BITS: u32 = 5;
const WORDS: usize = 32;
const CLASSES: usize = WORDS * 64;

/// A node's place in its table, counted from 1 so that a link that may be absent takes no more room.
pub type NodeId = NonZeroU32;

/// The head of each class's list. The links are in the blocks.
///
/// Every class is below `CLASSES`. Taking the remainder only spares the hit path its bounds checks.
pub struct Bins {
    heads: Box<[Option<NodeId>; CLASSES]>,
    occupied: [u64; WORDS],
    occupied_words: u64,
}

/// Larger sizes never get a lower class. `size` is at least 32.
#[inline]
pub fn class_of(size: u64) -> usize {
    let shift = (size | 1 << STEP_BITS).ilog2() - STEP_BITS;
    ((shift as usize) << STEP_BITS) + (size >> shift) as usize
}

impl Bins {
    pub fn new() -> Self {
        Self { heads: Box::new([None; CLASSES]), occupied: [0; WORDS], occupied_words: 0 }
    }

    #[inline]
    pub fn head(&self, class: usize) -> Option<NodeId> {
        self.heads[class % CLASSES]
    }

    /// Gives the old head.
    #[inline]
    pub fn push(&mut self, class: usize, head: NodeId) -> Option<NodeId> {
        let class = class % CLASSES;
        self.occupied[class / 64] |= 1 << (class % 64);
        self.occupied_words |= 1 << (class / 64);
        self.heads[class].replace(head)
    }

    /// Replaces the head of an occupied class with its successor.
    #[inline]
    pub fn pop(&mut self, class: usize, next: Option<NodeId>) {
        let class = class % CLASSES;
        self.heads[class] = next;
        let word = &mut self.occupied[class / 64];
        *word &= !(u64::from(next.is_none()) << (class % 64));
        self.occupied_words &= !(u64::from(*word == 0) << (class / 64));
    }

    /// The first occupied class above this one.
    #[inline]
    pub fn class_above(&self, class: usize) -> Option<usize> {
        let mut word = class % CLASSES / 64;
        let mut bits = bits_above(self.occupied[word], class % 64);
        if bits == 0 {
            word = bits_above(self.occupied_words, word).trailing_zeros() as usize;
            bits = *self.occupied.get(word)?;
        }
        Some(word * 64 + bits.trailing_zeros() as usize)
    }
}

fn bits_above(bits: u64, place: usize) -> u64 {
    bits & (!1 << place)
}
