//! The help page: the keys, and what the words mean.

use ratatui::prelude::*;
use ratatui::widgets::Paragraph;

use super::dialog;
use crate::monitor::output::bar::PARTS;
use crate::monitor::tui::keys::{BINDINGS, HOSTS_BINDINGS};
use crate::monitor::tui::theme::{self, Theme};

const WIDTH: u16 = 80;
/// In the order of `PARTS`.
const MEANINGS: [&str; 6] = [
    "held by tensors or buffers",
    "cache that E would return now; ≤ marks an upper bound",
    "the rest of the cache: gaps beside live blocks, graph pools",
    "outside the allocator: the context, kernels, NCCL",
    "kept by the leftover forks of a process that has exited",
    "in a process whose split is unknown, or in none that we see",
];
const HOSTS_WORDS: [(&str, &str); 5] = [
    ("GPUS", "a bar for each GPU; dashes if it gives no figures"),
    ("VACANT", "GPUs that are usable and have no job on them"),
    ("FREE", "the free memory of all its GPUs together"),
    ("RECLAIM", "held by orphans, stray contexts and spare cache"),
    ("≥ ≤ ~", "a part is unknown; a part is an upper bound; both"),
];

/// Returns how far it can scroll.
pub fn draw(screen: Rect, buffer: &mut Buffer, theme: Theme, scroll: usize) -> usize {
    let mut lines = vec![Line::from("used = live + cached + other      cached = releasable + stuck").bold()];
    let parts = PARTS.iter().zip(theme::PARTS).zip(MEANINGS);
    lines.extend(parts.map(|((part, color), meaning)| {
        entry(theme, format!("{} {}", part.glyph, part.name), color, meaning)
    }));
    lines.push(Line::default());
    lines.extend(
        BINDINGS.iter().map(|binding| entry(theme, binding.label.into(), theme::ACCENT, binding.help)),
    );
    show(screen, buffer, theme, scroll, lines)
}

pub fn draw_for_hosts(screen: Rect, buffer: &mut Buffer, theme: Theme, scroll: usize) -> usize {
    let words = HOSTS_WORDS.map(|(word, meaning)| entry(theme, word.into(), theme::MUTED, meaning));
    let keys =
        HOSTS_BINDINGS.iter().map(|binding| entry(theme, binding.label.into(), theme::ACCENT, binding.help));
    show(screen, buffer, theme, scroll, words.into_iter().chain([Line::default()]).chain(keys).collect())
}

fn entry(theme: Theme, label: String, color: Color, meaning: &'static str) -> Line<'static> {
    Line::from(vec![Span::styled(format!("{label:<14}"), theme.bold(color)), meaning.into()])
}

fn show(screen: Rect, buffer: &mut Buffer, theme: Theme, scroll: usize, mut lines: Vec<Line>) -> usize {
    let room = dialog::room(screen, WIDTH);
    let hidden = lines.len().saturating_sub(room.height.into());
    let hints = [("↑ ↓", "scroll"), ("any key", "closes")];
    let keys = dialog::key_hints(theme, &hints[usize::from(hidden == 0)..]);
    let title = Span::styled("Help", theme.bold(theme::ACCENT));
    let inner = dialog::open(screen, buffer, Size::new(room.width, lines.len() as u16), title, keys);
    Paragraph::new(lines.split_off(scroll.min(hidden))).render(inner, buffer);
    hidden
}
