//! Address ranges cut into blocks: best fit, splitting and merging. It calls no driver.
//!
//! An arena is a reserved range whose pages are mapped on demand or, on a device that cannot do
//! that, one plain segment. Its blocks form a list in address order. A free block is always mapped,
//! so a hit looks at no page, and the pages that can be released are those inside free blocks.

mod paging;

use std::ops::Range;

use super::bins::{Bins, class_of};
use super::driver::{Owner, PAGE, PoolKey, StreamId};

pub use paging::Piece;

/// Every block's size and offset is a multiple of this, which suits any CUDA type or library.
pub const ALIGNMENT: u64 = 512;
/// Blocks up to this size have arenas of their own, where long-lived ones strand little.
pub const LARGEST_SMALL_BLOCK: u64 = 1 << 20;
/// How many blocks of a class a hit compares. A miss looks at every block before it grows the pool.
const CANDIDATES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arena {
    pub base: u64,
    pub size: u64,
    /// False for a plain segment, which is backed whole and freed whole.
    pub paged: bool,
}

/// A range that is taken. It cannot be copied, so it cannot be given back twice.
#[derive(Debug)]
pub struct Block {
    address: u64,
    size: u64,
    node: u32,
}

impl Block {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.size
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Taken,
    Free,
    /// Whole pages with no memory behind them.
    Hole,
}

#[derive(Clone, Copy)]
struct Node {
    address: u64,
    size: u64,
    /// Neighbours in the arena.
    below: Option<u32>,
    above: Option<u32>,
    /// Neighbours in the size class, while free.
    previous: Option<u32>,
    next: Option<u32>,
    lane: u32,
    state: State,
    paged: bool,
}

impl Node {
    fn end(&self) -> u64 {
        self.address + self.size
    }

    /// The part of a free block that the driver could take back.
    fn spare(&self) -> Range<u64> {
        if self.paged {
            let start = self.address.next_multiple_of(PAGE);
            start..start.max(self.end() / PAGE * PAGE)
        } else if self.below.is_none() && self.above.is_none() {
            self.address..self.end()
        } else {
            0..0
        }
    }

    fn spare_bytes(&self) -> u64 {
        let spare = self.spare();
        spare.end - spare.start
    }
}

/// The blocks that may stand in for one another.
struct Lane {
    owner: Owner,
    small: bool,
    /// A graph may point at any of its memory.
    private: bool,
    /// Each with its lowest node, which splitting and merging keep.
    arenas: Vec<(Arena, u32)>,
    bins: Bins,
    spare: u64,
}

#[derive(Default)]
pub struct Blocks {
    nodes: Vec<Node>,
    /// Unused nodes, linked by `next`.
    vacant: Option<u32>,
    lanes: Vec<Lane>,
}

impl Blocks {
    /// The free block that fits best, cut to `size`, a multiple of [`ALIGNMENT`].
    pub fn take(&mut self, owner: Owner, size: u64) -> Option<Block> {
        let bins = &self.lanes[self.lane_of(owner, size)?].bins;
        let class = class_of(size);
        let id = self.best(bins.head(class), size).or_else(|| self.best(bins.head_above(class), size))?;
        self.unlist(id);
        if self.node(id).size > size {
            let rest = self.split(id, self.node(id).address + size);
            self.list(rest);
        }
        Some(self.lend(id))
    }

    pub fn give(&mut self, block: Block) {
        self.put(block.node, State::Free);
    }

    pub fn releasable(&self) -> u64 {
        self.lanes.iter().filter(|lane| !lane.private).map(|lane| lane.spare).sum()
    }

    pub fn serves(&self, stream: StreamId) -> bool {
        self.lanes.iter().any(|lane| lane.owner.stream == stream && !lane.arenas.is_empty())
    }

    pub fn dissolve(&mut self, pool: PoolKey) {
        self.lanes
            .iter_mut()
            .filter(|lane| lane.owner.pool == Some(pool))
            .for_each(|lane| lane.private = false);
    }

    fn lane_of(&self, owner: Owner, size: u64) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.owner == owner && lane.small == (size <= LARGEST_SMALL_BLOCK))
    }

    /// Ties go to the lowest address, so that a loop settles into one layout.
    fn best(&self, head: Option<u32>, size: u64) -> Option<u32> {
        let (mut best, mut least, mut cursor) = (None, (u64::MAX, 0), head);
        for _ in 0..CANDIDATES {
            let Some(id) = cursor else { break };
            let node = self.node(id);
            if node.size >= size && (node.size, node.address) < least {
                (best, least) = (cursor, (node.size, node.address));
            }
            cursor = node.next;
        }
        best
    }

    fn node(&self, id: u32) -> &Node {
        &self.nodes[id as usize]
    }

    fn node_mut(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    fn add(&mut self, node: Node) -> u32 {
        let Some(id) = self.vacant else {
            self.nodes.push(node);
            return (self.nodes.len() - 1) as u32;
        };
        self.vacant = std::mem::replace(self.node_mut(id), node).next;
        id
    }

    fn vacate(&mut self, id: u32) {
        self.node_mut(id).next = self.vacant.replace(id);
    }

    fn lend(&mut self, id: u32) -> Block {
        let node = self.node_mut(id);
        node.state = State::Taken;
        Block { address: node.address, size: node.size, node: id }
    }

    /// Cuts an unlisted node at an address inside it, and gives the upper part.
    fn split(&mut self, id: u32, at: u64) -> u32 {
        let node = *self.node(id);
        let upper = self.add(Node { address: at, size: node.end() - at, below: Some(id), ..node });
        if let Some(above) = node.above {
            self.node_mut(above).below = Some(upper);
        }
        let lower = self.node_mut(id);
        (lower.size, lower.above) = (at - node.address, Some(upper));
        upper
    }

    /// Makes one node of two unlisted neighbours.
    fn join(&mut self, lower: u32, upper: u32) {
        let Node { size, above, .. } = *self.node(upper);
        if let Some(above) = above {
            self.node_mut(above).below = Some(lower);
        }
        let node = self.node_mut(lower);
        (node.size, node.above) = (node.size + size, above);
        self.vacate(upper);
    }

    /// Makes an unlisted node free or a hole, merged with its like on either side.
    fn put(&mut self, mut id: u32, state: State) {
        self.node_mut(id).state = state;
        if let Some(above) = self.node(id).above.filter(|&above| self.node(above).state == state) {
            self.unlist(above);
            self.join(id, above);
        }
        if let Some(below) = self.node(id).below.filter(|&below| self.node(below).state == state) {
            self.unlist(below);
            self.join(below, id);
            id = below;
        }
        self.list(id);
    }

    /// Holes are in no class, so this and `unlist` pass them by.
    fn list(&mut self, id: u32) {
        let node = &mut self.nodes[id as usize];
        if node.state != State::Free {
            return;
        }
        let (lane, class) = (&mut self.lanes[node.lane as usize], class_of(node.size));
        lane.spare += node.spare_bytes();
        (node.previous, node.next) = (None, lane.bins.head(class));
        lane.bins.set_head(class, Some(id));
        if let Some(next) = node.next {
            self.node_mut(next).previous = Some(id);
        }
    }

    fn unlist(&mut self, id: u32) {
        let node = *self.node(id);
        if node.state != State::Free {
            return;
        }
        let lane = &mut self.lanes[node.lane as usize];
        lane.spare -= node.spare_bytes();
        match node.previous {
            Some(previous) => self.node_mut(previous).next = node.next,
            None => lane.bins.set_head(class_of(node.size), node.next),
        }
        if let Some(next) = node.next {
            self.node_mut(next).previous = node.previous;
        }
    }
}
