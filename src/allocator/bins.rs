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
        self.occupied[word] = with_bit(self.occupied[word], bit, head.is_some());
        self.occupied_words = with_bit(self.occupied_words, word, self.occupied[word] != 0);
    }

    /// The head of the first occupied class above this one.
    pub fn head_above(&self, class: usize) -> Option<u32> {
        let mut word = class / 64;
        let mut bits = bits_above(self.occupied[word], class % 64);
        if bits == 0 {
            word = bits_above(self.occupied_words, word).trailing_zeros() as usize;
            bits = *self.occupied.get(word)?;
        }
        self.heads[word * 64 + bits.trailing_zeros() as usize]
    }
}

fn with_bit(bits: u64, place: usize, set: bool) -> u64 {
    (bits & !(1 << place)) | (u64::from(set) << place)
}

fn bits_above(bits: u64, place: usize) -> u64 {
    bits & (!1 << place)
}
