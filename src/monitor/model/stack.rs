//! Adds rows up into the parts of a stacked bar.

use super::{Presence, Row};
use crate::monitor::units::Bytes;

/// A GPU's used memory, by what it is. The parts add up to used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stack {
    pub live: Bytes,
    pub releasable: Bytes,
    pub stuck: Bytes,
    pub other: Bytes,
    /// Kept by the leftovers of dead processes.
    pub orphaned: Bytes,
    /// In processes whose split is unknown, or unattributed.
    pub unknown: Bytes,
    /// `releasable` is an upper bound, and so `stuck` a lower one.
    pub bounded: bool,
}

impl Stack {
    pub fn of<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Self {
        let mut stack = Self::default();
        for row in rows {
            let used = row.used.unwrap_or_default();
            match &row.split {
                Ok(split) if !row.disagrees() => {
                    stack.live = stack.live + split.live;
                    stack.releasable = stack.releasable + split.releasable;
                    stack.stuck = stack.stuck + split.stuck();
                    stack.other = stack.other + row.other().unwrap_or_default();
                    stack.bounded |= !split.releasable_exact;
                }
                _ if let Some(live) = row.own_buffers() => {
                    (stack.live, stack.other) = (stack.live + live, stack.other + (used - live));
                }
                _ if row.presence == Presence::Dead => stack.orphaned = stack.orphaned + used,
                _ => stack.unknown = stack.unknown + used,
            }
        }
        stack
    }

    pub fn of_row(row: &Row) -> Self {
        Self::of([row]).filled_to(row.used.unwrap_or_default())
    }

    /// Counts as unknown whatever of `used` the rows do not account for.
    pub fn filled_to(self, used: Bytes) -> Self {
        Self { unknown: self.unknown + (used - self.total()), ..self }
    }

    pub fn parts(&self) -> [Bytes; 6] {
        [self.live, self.releasable, self.stuck, self.other, self.orphaned, self.unknown]
    }

    pub fn total(&self) -> Bytes {
        self.parts().into_iter().sum()
    }
}
