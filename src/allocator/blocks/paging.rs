//! The pool's slow paths: where to map new pages, and which to give up.
//!
//! A range that the driver is to work on is first taken, like any block, so that the pool's lock
//! can be dropped meanwhile.

use std::ops::Range;

use super::{Arena, Bins, Block, Blocks, LARGEST_SMALL_BLOCK, Lane, Node, NodeId, Owner, PAGE, State, join};

/// A block that is taken for the driver to map or release.
pub struct Piece {
    pub block: Block,
    pub owner: Owner,
    pub paged: bool,
    /// How many of its bytes, from its start, have memory behind them.
    pub backed: u64,
}

impl Piece {
    pub fn unbacked(&self) -> u64 {
        self.block.size - self.backed
    }
}

impl Blocks {
    /// Adds an arena for blocks like this one.
    pub fn attach(&mut self, arena: Arena, owner: Owner, block_size: u64) {
        let lane = self.lane_of(owner, block_size).unwrap_or_else(|| {
            let (small, private) = (block_size <= LARGEST_SMALL_BLOCK, owner.pool.is_some());
            let lane = Lane { owner, small, private, arenas: Vec::new(), bins: Bins::new() };
            match self.lanes.iter().position(|lane| lane.arenas.is_empty()) {
                Some(unused) => {
                    self.lanes[unused] = lane;
                    unused
                }
                None => {
                    self.lanes.push(lane);
                    self.lanes.len() - 1
                }
            }
        });
        let Arena { base: address, size, paged } = arena;
        let state = if paged { State::Hole } else { State::Free };
        let id = self.add(Node { address, size, lane: lane as u32, state, paged, ..Node::default() });
        self.lanes[lane].arenas.push((arena, id));
        self.list(id);
    }

    /// Takes the adjoining free blocks and holes that hold `size` bytes with the fewest new pages.
    pub fn claim_room(&mut self, owner: Owner, size: u64) -> Option<Vec<Piece>> {
        let lane = &self.lanes[self.lane_of(owner, size)?];
        let starts = lane.arenas.iter().flat_map(|&(_, first)| self.upwards(first));
        let rooms = starts.filter_map(|id| Some((id, self.missing(id, size)?)));
        let (first, _) = rooms.min_by_key(|&(_, missing)| missing)?;
        let end = self.node(first).address + size;
        let ids: Vec<_> = self.upwards(first).take_while(|&id| self.node(id).address < end).collect();
        let claim = |id| {
            let node = *self.node(id);
            let end = if node.state == State::Hole { end.next_multiple_of(PAGE) } else { end };
            self.claim(id, node.address..end.min(node.end()))
        };
        Some(ids.into_iter().map(claim).collect())
    }

    /// Makes a block of `size` bytes from claimed room, now that all of it is backed.
    pub fn occupy(&mut self, room: &[Piece], size: u64) -> Block {
        let id = room[0].block.node;
        room[1..].iter().for_each(|piece| join(&mut self.nodes, &mut self.vacant, id, piece.block.node));
        if self.node(id).size > size {
            let rest = self.split(id, self.node(id).address + size);
            self.put(rest, State::Free);
        }
        self.hand_out(id)
    }

    /// Takes releasable memory of the chosen owners, until it has `wanted` bytes.
    ///
    /// The smallest free blocks go first, since they are the least likely to serve a request.
    pub fn claim_spare(&mut self, chosen: impl Fn(Owner) -> bool, mut wanted: u64) -> Vec<Piece> {
        let lanes = self.lanes.iter().filter(|lane| !lane.private && chosen(lane.owner));
        let ids = lanes.flat_map(|lane| &lane.arenas).flat_map(|&(_, first)| self.upwards(first));
        let has_spare = |node: &Node| node.state == State::Free && node.spare_bytes() > 0;
        let mut ids: Vec<_> = ids.filter(|&id| has_spare(self.node(id))).collect();
        ids.sort_by_key(|&id| self.node(id).size);
        let mut pieces = Vec::new();
        for id in ids {
            if wanted == 0 {
                break;
            }
            let mut spare = self.node(id).spare();
            if self.node(id).paged && wanted < spare.end - spare.start {
                spare.start = spare.end - wanted.next_multiple_of(PAGE);
            }
            wanted = wanted.saturating_sub(spare.end - spare.start);
            pieces.push(self.claim(id, spare));
        }
        pieces
    }

    /// Gives a piece back: what is backed as a free block, and the rest as a hole.
    pub fn restore(&mut self, Piece { block, backed, paged, .. }: Piece) {
        if backed == block.size {
            self.put(block.node, State::Free);
        } else if !paged {
            self.detach(block.node);
        } else if backed == 0 {
            self.put(block.node, State::Hole);
        } else {
            let rest = self.split(block.node, block.address + backed);
            self.put(rest, State::Hole);
            self.put(block.node, State::Free);
        }
    }

    /// Removes the arenas that have no page left, for their addresses to be returned.
    pub fn detach_empty(&mut self) -> Vec<Arena> {
        let is_empty = |node: &Node| node.state == State::Hole && node.above.is_none();
        let arenas = self.lanes.iter().flat_map(|lane| &lane.arenas).copied();
        let empty: Vec<_> = arenas.filter(|&(_, first)| is_empty(self.node(first))).collect();
        empty.iter().for_each(|&(_, first)| self.detach(first));
        empty.into_iter().map(|(arena, _)| arena).collect()
    }

    fn detach(&mut self, only: NodeId) {
        let lane = self.node(only).lane as usize;
        self.lanes[lane].arenas.retain(|&(_, first)| first != only);
        self.node_mut(only).next = self.vacant.replace(only);
    }

    fn upwards(&self, from: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(from), |&id| self.node(id).above)
    }

    /// The bytes to map for a block that starts at this node, if it has room.
    fn missing(&self, from: NodeId, size: u64) -> Option<u64> {
        let end = self.node(from).address.checked_add(size)?;
        let mut missing = 0;
        for node in self.upwards(from).map(|id| self.node(id)).take_while(|node| node.state != State::Taken) {
            if node.state == State::Hole {
                missing += node.end().min(end).next_multiple_of(PAGE) - node.address;
            }
            if node.end() >= end {
                return Some(missing);
            }
        }
        None
    }

    /// Takes part of a free block or hole.
    fn claim(&mut self, mut id: NodeId, range: Range<u64>) -> Piece {
        let node = *self.node(id);
        self.unlist(id);
        if range.start > node.address {
            let lower = id;
            id = self.split(lower, range.start);
            self.list(lower);
        }
        if range.end < node.end() {
            let upper = self.split(id, range.end);
            self.list(upper);
        }
        let block = self.hand_out(id);
        let backed = if node.state == State::Free { block.size } else { 0 };
        Piece { block, owner: self.lanes[node.lane as usize].owner, paged: node.paged, backed }
    }
}
