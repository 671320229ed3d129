//! Address ranges cut into blocks: best fit, splitting and merging. It calls no driver.
//!
//! An arena is a reserved range whose pages are mapped on demand or, on a device that cannot do
//! that, one plain segment. Its blocks form a list in address order. A free block is always mapped,
//! so a hit looks at no page, and the pages that can be released are those inside free blocks.

mod paging;

use std::hint::select_unpredictable;
use std::iter::successors;
use std::ops::Range;

use super::bins::{Bins, NodeId, class_of};
use super::driver::{Owner, PAGE, PoolKey, StreamId};

pub use paging::Piece;

/// Every block's size and offset is a multiple of this, which suits any CUDA type or library.
pub const ALIGNMENT: u64 = 512;
/// Blocks up to this size have arenas of their own, so that a long-lived one cannot pin a large free range.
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
    node: NodeId,
    shard: u32,
}

impl Block {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn shard(&self) -> usize {
        self.shard as usize
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.size
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Taken,
    Free,
    /// Whole pages with no memory behind them.
    Hole,
}

#[derive(Clone, Copy, Default)]
struct Node {
    address: u64,
    size: u64,
    /// Neighbours in the arena.
    below: Option<NodeId>,
    above: Option<NodeId>,
    /// Neighbours in the size class, while free.
    previous: Option<NodeId>,
    next: Option<NodeId>,
    lane: u32,
    /// Its size class, while free.
    class: u16,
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

/// The blocks of one owner and size range, any of which may serve its requests.
struct Lane {
    owner: Owner,
    small: bool,
    /// A graph may point at any of its memory.
    private: bool,
    /// Each with its lowest node, which splitting and merging keep.
    arenas: Vec<(Arena, NodeId)>,
    bins: Bins,
}

pub struct Blocks {
    /// Its place among the cache's shards, which its blocks carry.
    shard: u32,
    nodes: Vec<Node>,
    /// Unused nodes, linked by `next`.
    vacant: Option<NodeId>,
    lanes: Vec<Lane>,
}

impl Blocks {
    pub fn new(shard: u32) -> Self {
        Self { shard, nodes: Vec::new(), vacant: None, lanes: Vec::new() }
    }

    /// The free block that fits best, cut to `size`, a multiple of [`ALIGNMENT`].
    #[inline(always)]
    pub fn take(&mut self, owner: Owner, size: u64) -> Option<Block> {
        let lane = self.lane_of(owner, size)?;
        let (bins, nodes) = (&mut self.lanes[lane].bins, &mut self.nodes[..]);
        let class = class_of(size);
        let id = best(nodes, bins.head(class), size)
            .or_else(|| best(nodes, bins.head(bins.class_above(class)?), size))?;
        unlist(nodes, bins, id);
        let Node { address, size: whole, .. } = nodes[at(id)];
        if whole > size {
            let rest = self.split(id, address + size);
            list(&mut self.nodes, &mut self.lanes[lane].bins, rest);
        }
        // Not read back from the node: a load that spans a fresh store stalls.
        Some(Block { address, size, ..self.hand_out(id) })
    }

    #[inline]
    pub fn give(&mut self, block: Block) {
        self.put(block.node, State::Free);
    }

    /// This visits each free block of a page or more, so that hits need keep no count.
    pub fn releasable(&self) -> u64 {
        let shared = self.lanes.iter().filter(|lane| !lane.private);
        shared.flat_map(|lane| self.large_free(lane)).map(Node::spare_bytes).sum()
    }

    fn large_free<'a>(&'a self, lane: &'a Lane) -> impl Iterator<Item = &'a Node> {
        let classes = successors(Some(class_of(PAGE)), |&class| lane.bins.class_above(class));
        let node = |id: Option<NodeId>| Some(self.node(id?));
        classes.flat_map(move |class| successors(node(lane.bins.head(class)), move |free| node(free.next)))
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

    #[inline]
    fn lane_of(&self, owner: Owner, size: u64) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.owner == owner && lane.small == (size <= LARGEST_SMALL_BLOCK))
    }

    fn node(&self, id: NodeId) -> &Node {
        &self.nodes[at(id)]
    }

    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[at(id)]
    }

    #[inline(always)]
    fn add(&mut self, node: Node) -> NodeId {
        let Some(id) = self.vacant else {
            self.nodes.push(node);
            return NodeId::new(self.nodes.len() as u32).expect("a GPU holds fewer than 2^32 blocks");
        };
        self.vacant = std::mem::replace(self.node_mut(id), node).next;
        id
    }

    #[inline]
    fn hand_out(&mut self, id: NodeId) -> Block {
        let node = self.node_mut(id);
        node.state = State::Taken;
        Block { address: node.address, size: node.size, node: id, shard: self.shard }
    }

    /// Cuts an unlisted node at an address inside it, and gives the upper part.
    #[inline(always)]
    fn split(&mut self, id: NodeId, cut: u64) -> NodeId {
        let node = *self.node(id);
        let upper = self.add(Node { address: cut, size: node.end() - cut, below: Some(id), ..node });
        if let Some(above) = node.above {
            self.node_mut(above).below = Some(upper);
        }
        let lower = self.node_mut(id);
        (lower.size, lower.above) = (cut - node.address, Some(upper));
        upper
    }

    /// Makes an unlisted node free or a hole, merged with neighbours in the same state.
    #[inline(always)]
    fn put(&mut self, mut id: NodeId, state: State) {
        let nodes = &mut self.nodes[..];
        let node = &mut nodes[at(id)];
        node.state = state;
        let (above, below, bins) = (node.above, node.below, &mut self.lanes[node.lane as usize].bins);
        if let Some(above) = above.filter(|&above| nodes[at(above)].state == state) {
            if state == State::Free {
                unlist(nodes, bins, above);
            }
            join(nodes, &mut self.vacant, id, above);
        }
        if let Some(below) = below.filter(|&below| nodes[at(below)].state == state) {
            if state == State::Free {
                unlist(nodes, bins, below);
            }
            join(nodes, &mut self.vacant, below, id);
            id = below;
        }
        if state == State::Free {
            list(nodes, bins, id);
        }
    }

    /// Holes are in no class, so this and `unlist` ignore them.
    fn list(&mut self, id: NodeId) {
        if let Node { state: State::Free, lane, .. } = *self.node(id) {
            list(&mut self.nodes, &mut self.lanes[lane as usize].bins, id);
        }
    }

    fn unlist(&mut self, id: NodeId) {
        if let Node { state: State::Free, lane, .. } = *self.node(id) {
            unlist(&mut self.nodes, &mut self.lanes[lane as usize].bins, id);
        }
    }
}

// These take the parts of `Blocks` that they need, so that a hit looks up its lane only once.

fn at(id: NodeId) -> usize {
    id.get() as usize - 1
}

/// Ties go to the lowest address, so that a loop settles into one layout.
#[inline(always)]
fn best(nodes: &[Node], head: Option<NodeId>, size: u64) -> Option<NodeId> {
    let (mut best, mut least, mut cursor) = (None, u128::MAX, head);
    for _ in 0..CANDIDATES {
        let Some(id) = cursor else { break };
        let node = &nodes[at(id)];
        // As one number, the comparison needs no branch. The outcome is random, so one would be mispredicted.
        let rank = u128::from(node.size) << 64 | u128::from(node.address);
        let is_better = (node.size >= size) & (rank < least);
        best = select_unpredictable(is_better, cursor, best);
        least = select_unpredictable(is_better, rank, least);
        cursor = node.next;
    }
    best
}

#[inline(always)]
fn list(nodes: &mut [Node], bins: &mut Bins, id: NodeId) {
    let node = &mut nodes[at(id)];
    let class = class_of(node.size);
    let next = bins.push(class, id);
    (node.previous, node.next, node.class) = (None, next, class as u16);
    if let Some(next) = next {
        nodes[at(next)].previous = Some(id);
    }
}

#[inline(always)]
fn unlist(nodes: &mut [Node], bins: &mut Bins, id: NodeId) {
    let Node { previous, next, class, .. } = nodes[at(id)];
    match previous {
        Some(previous) => nodes[at(previous)].next = next,
        None => bins.pop(class.into(), next),
    }
    if let Some(next) = next {
        nodes[at(next)].previous = previous;
    }
}

/// Makes one node of two unlisted neighbours.
#[inline(always)]
fn join(nodes: &mut [Node], vacant: &mut Option<NodeId>, lower: NodeId, upper: NodeId) {
    let gone = &mut nodes[at(upper)];
    gone.next = vacant.replace(upper);
    let Node { size, above, .. } = *gone;
    if let Some(above) = above {
        nodes[at(above)].below = Some(lower);
    }
    let node = &mut nodes[at(lower)];
    (node.size, node.above) = (node.size + size, above);
}
