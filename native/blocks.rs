//! The blocks that are allocated, by their handles: a hash table in memory of its own.
#![allow(unsafe_code)]

use crate::requests::Handle;
use crate::sys::{self, Call};

const FIRST_CAPACITY: usize = 1 << 10;
/// 48 MiB, which is reached only by a job that holds over a terabyte in the smallest pages.
const LARGEST_CAPACITY: usize = 1 << 21;

/// A slot with no bytes is empty.
#[derive(Clone, Copy)]
pub struct Block {
    pub handle: Handle,
    pub bytes: u64,
    pub site: u16,
    /// The number of its parent in the book.
    pub parent: u16,
}

/// All zeros is an empty one.
pub struct Blocks {
    address: usize,
    capacity: usize,
    count: usize,
}

impl Blocks {
    fn slots(&mut self) -> &mut [Block] {
        match self.capacity {
            0 => &mut [],
            // SAFETY: this is the mapping that `grow` made, and any bytes are a valid block.
            capacity => unsafe { core::slice::from_raw_parts_mut(self.address as *mut Block, capacity) },
        }
    }

    fn home(&self, handle: Handle) -> usize {
        (handle.object ^ handle.client).wrapping_mul(0x9e37_79b9) as usize >> 8 & (self.capacity - 1)
    }

    /// The handle's slot, or the empty one that it would take.
    fn slot_of(&mut self, handle: Handle) -> Option<usize> {
        let (home, capacity, slots) = (self.home(handle), self.capacity, self.slots());
        let is_it = |slot: &usize| slots.get(*slot).is_some_and(|it| it.bytes == 0 || it.handle == handle);
        (home..home + capacity).map(|slot| slot & (capacity - 1)).find(is_it)
    }

    /// `None` if there is no room. The handle must not be there already.
    pub fn insert(&mut self, block: Block) -> Option<()> {
        if 2 * self.count >= self.capacity {
            self.grow()?;
        }
        let slot = self.slot_of(block.handle)?;
        *self.slots().get_mut(slot)? = block;
        self.count += 1;
        Some(())
    }

    pub fn remove(&mut self, handle: Handle) -> Option<Block> {
        let mut gap = self.slot_of(handle)?;
        let removed = self.slots().get(gap).copied().filter(|block| block.bytes > 0)?;
        // Each block after it that would be cut off from its home moves up.
        let (mask, mut slot) = (self.capacity - 1, gap);
        loop {
            slot = (slot + 1) & mask;
            let Some(block) = self.slots().get(slot).copied().filter(|block| block.bytes > 0) else { break };
            if (slot - self.home(block.handle)) & mask >= (slot - gap) & mask {
                *self.slots().get_mut(gap)? = block;
                gap = slot;
            }
        }
        self.slots().get_mut(gap)?.bytes = 0;
        self.count -= 1;
        Some(removed)
    }

    pub fn remove_under(&mut self, parent: u16, mut removed: impl FnMut(Block)) {
        for slot in 0..self.capacity {
            while let Some(&block) = self.slots().get(slot).filter(|it| it.bytes > 0 && it.parent == parent)
                && self.remove(block.handle).is_some()
            {
                removed(block);
            }
        }
    }

    fn grow(&mut self) -> Option<()> {
        let capacity = Some(FIRST_CAPACITY.max(2 * self.capacity)).filter(|&it| it <= LARGEST_CAPACITY)?;
        let address = sys::map(capacity * size_of::<Block>(), None)?;
        let mut old = core::mem::replace(self, Self { address, capacity, count: 0 });
        old.slots().iter().filter(|block| block.bytes > 0).for_each(|&block| _ = self.insert(block));
        // SAFETY: nothing refers to the old table. If there was none, this fails.
        unsafe { sys::call(Call::Munmap, [old.address, old.capacity * size_of::<Block>()]) };
        Some(())
    }
}
