//! The stacked bar: which glyph stands for what, and how many cells each part gets. Also the bar of a wait.

use std::time::Duration;

use crate::monitor::model::Stack;
use crate::monitor::units::{Bytes, span};

pub struct Part {
    pub name: &'static str,
    /// Parts differ by glyph as well as colour.
    pub glyph: &'static str,
}

/// In the order of `Stack::parts`.
pub const PARTS: [Part; 6] = [
    Part { name: "live", glyph: "█" },
    Part { name: "releasable", glyph: "▓" },
    Part { name: "stuck", glyph: "▒" },
    Part { name: "other", glyph: "░" },
    Part { name: "orphaned", glyph: "▚" },
    Part { name: "unknown", glyph: "▞" },
];
const FREE: &str = "·";

/// A bar of `width` cells: a run of glyphs for each part, and the run that is free.
pub fn runs(stack: &Stack, total: Bytes, width: usize) -> ([String; 6], String) {
    let cells = cells(stack, total, width);
    let parts = std::array::from_fn(|place| PARTS[place].glyph.repeat(cells[place]));
    (parts, FREE.repeat(width - cells.iter().sum::<usize>()))
}

/// Cells for each part of a bar in which `width` cells stand for `total`.
///
/// Boundaries are rounded, not parts, so that the bar's length is true to within half a cell.
fn cells(stack: &Stack, total: Bytes, width: usize) -> [usize; 6] {
    let scale = width as f64 / total.max(stack.total()).0.max(1) as f64;
    let (mut sum, mut drawn) = (Bytes::ZERO, 0);
    stack.parts().map(|part| {
        sum = sum + part;
        let end = ((sum.0 as f64 * scale).round() as usize).clamp(drawn, width);
        end - std::mem::replace(&mut drawn, end)
    })
}

/// The parts that are not empty, each with its place and its size in words.
pub fn figures(stack: &Stack) -> impl Iterator<Item = (usize, String)> {
    let bounds = if stack.bounded { ["", "≤", "≥", "", "", ""] } else { [""; 6] };
    let parts = stack.parts().into_iter().enumerate().filter(|&(_, size)| size > Bytes::ZERO);
    parts.map(move |(place, size)| (place, format!("{}{}", bounds[place], size.short())))
}

/// `[#####---------------] 8 s left`, for a wait.
pub fn progress(left: Duration, total: Duration) -> String {
    const CELLS: usize = 20;
    let to_go = (left.div_duration_f64(total).min(1.0) * CELLS as f64).ceil() as usize;
    let left = span((left.as_millis() as u64).next_multiple_of(1_000));
    format!("[{}{}] {left} left", "#".repeat(CELLS - to_go), "-".repeat(to_go))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_never_lengthens_the_bar() {
        let third = Bytes(15);
        let stack = Stack { live: third, releasable: third, stuck: third, ..Stack::default() };
        assert_eq!(cells(&stack, Bytes(100), 10), [2, 1, 2, 0, 0, 0]);
        assert_eq!(cells(&stack, Bytes(1), 10).iter().sum::<usize>(), 10);
    }
}
