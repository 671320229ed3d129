//! Which private pools exist on one device, and which one a capture allocates from.

use std::collections::BTreeMap;
use std::thread::{self, ThreadId};

use super::driver::PoolKey;

/// The caller's name for a pool. It may be used again once that pool is gone.
pub type PoolId = (u64, u64);

#[derive(Default)]
pub struct GraphPools {
    /// Each pool's key and reference count.
    pools: BTreeMap<PoolId, (PoolKey, usize)>,
    open: Vec<(PoolId, ThreadId)>,
    made: u64,
}

impl GraphPools {
    pub fn begin(&mut self, id: PoolId) {
        self.made += 1;
        self.pools.entry(id).or_insert((PoolKey(self.made), 0)).1 += 1;
        self.open.push((id, thread::current().id()));
    }

    pub fn end(&mut self, id: PoolId) {
        if let Some(place) = self.open.iter().rposition(|&(open, _)| open == id) {
            self.open.remove(place);
        }
    }

    /// Gives the pool's key if this was its last reference.
    pub fn release(&mut self, id: PoolId) -> Option<PoolKey> {
        let (_, references) = self.pools.get_mut(&id)?;
        *references -= 1;
        if *references > 0 {
            return None;
        }
        // A capture that failed may never have been ended.
        self.open.retain(|&(open, _)| open != id);
        self.pools.remove(&id).map(|(key, _)| key)
    }

    /// The pool that this thread opened last, or else any thread: a backward pass has its own.
    pub fn current(&self) -> Option<PoolKey> {
        let own = self.open.iter().rfind(|(_, opener)| *opener == thread::current().id());
        let (id, _) = own.or(self.open.last())?;
        self.pools.get(id).map(|&(key, _)| key)
    }
}
