//! How much to ask the driver for, and how much cache to tolerate.

use super::blocks::LARGEST_SMALL_BLOCK;
use super::driver::PAGE;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// Large blocks of under half this size share a segment; bigger ones get their own.
const SHARED_SEGMENT: u64 = 20 * MIB;

/// The smallest arena that holds a block.
pub fn least(block_size: u64) -> u64 {
    block_size.next_multiple_of(PAGE)
}

/// The plain segment to ask for when no free block fits.
pub fn segment(block_size: u64) -> u64 {
    let shares = block_size > LARGEST_SMALL_BLOCK && block_size < SHARED_SEGMENT / 2;
    if shares { SHARED_SEGMENT } else { least(block_size) }
}

/// The addresses to reserve. They cost no memory, and blocks merge only within one range.
pub fn range(block_size: u64) -> u64 {
    least(block_size).max(if block_size <= LARGEST_SMALL_BLOCK { GIB } else { 128 * GIB })
}

/// The most to hold. Beyond it, free pages elsewhere are unmapped before new ones are mapped.
///
/// Moving pages takes time, so the budget grows with the bytes moved, and much faster once those are twice
/// the peak. A loop that keeps moving pages therefore gets the room that it needs, and stops.
pub fn budget(peak_live: u64, moved: u64) -> u64 {
    let slack = moved / 128 + moved.saturating_sub(peak_live.saturating_mul(2)) / 8;
    peak_live + (peak_live / 64).max(32 * MIB) + slack
}
