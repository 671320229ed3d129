//! Size classes for free blocks, with a bitmap that finds the next occupied class in constant time.

/// Each doubling of size is cut into `1 << STEP_BITS` classes.
const STEP_BITS: u32 = 5;
const WORDS: usize = 32;

/// The head of each class's list. The links are in the blocks.
pub struct Bins {
    heads: Box<[Option<u32>; WORDS * 64]>,
    occupied: [u64; WORDS],
    occupied_words: u64,
}

/// Larger sizes never get a lower class. `size` is at least 32.
pub fn class_of(size: u64) -> usize {
    let shift = size.ilog2() - STEP_BITS;
    ((shift as usize) << STEP_BITS) + (size >> shift) as usize
}

impl Bins {
    pub fn new() -> Self {
        Self { heads: Box::new([None; WORDS * 64]), occupied: [0; WORDS], occupied_words: 0 }
    }

    pub fn head(&self, class: usize) -> Option<u32> {
        self.heads[class]
    }

    pub fn set_head(&mut self, class: usize, head: Option<u32>) {
        self.heads[class] = head;
        let (word, bit) = (class / 64, class % 64);
        self.occupied[word] = self.occupied[word] & !(1 << bit) | u64::from(head.is_some()) << bit;
        self.occupied_words =
            self.occupied_words & !(1 << word) | u64::from(self.occupied[word] != 0) << word;
    }

    /// The head of the first occupied class above this one.
    pub fn head_above(&self, class: usize) -> Option<u32> {
        let mut word = class / 64;
        let mut bits = self.occupied[word] & (!1 << (class % 64));
        if bits == 0 {
            word = (self.occupied_words & (!1 << word)).trailing_zeros() as usize;
            bits = *self.occupied.get(word)?;
        }
        self.heads[word * 64 + bits.trailing_zeros() as usize]
    }
}
