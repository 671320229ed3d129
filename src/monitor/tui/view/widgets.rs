//! The small pieces that several panels draw with.

use ratatui::prelude::*;
use ratatui::widgets::{Block, Borders};
use unicode_width::UnicodeWidthStr;

use crate::monitor::output::ascii;
use crate::monitor::tui::theme::{self, Theme};

/// Draws a titled rule along the top of `area`, and returns what is below it.
pub fn section(area: Rect, buffer: &mut Buffer, theme: Theme, title: &str, aside: Line) -> Rect {
    let mut block = Block::new().borders(Borders::TOP).border_style(theme.ink(theme::FAINT));
    if title.width() + aside.width() + 2 <= area.width.into() {
        block = block.title(aside.right_aligned());
    }
    let block = block.title(Span::styled(format!("{title} "), theme.bold(theme::ACCENT)));
    let inner = block.inner(area);
    block.render(Rect { height: area.height.min(1), ..area }, buffer);
    inner
}

/// Unlike a `Paragraph`, this touches only the cells that have text.
pub fn put(lines: &[Line], area: Rect, buffer: &mut Buffer) {
    for (line, row) in lines.iter().zip(area.intersection(buffer.area).rows()) {
        buffer.set_line(row.x, row.y, line, row.width);
    }
}

/// Muted labels, each followed by its value. A pair with no value is left out.
pub fn labelled(
    theme: Theme,
    pairs: impl IntoIterator<Item = (&'static str, Option<String>)>,
) -> Line<'static> {
    let pair = |(label, value): (&str, Option<String>)| {
        Some([Span::styled(format!("{label} "), theme.ink(theme::MUTED)), Span::raw(value? + "  ")])
    };
    pairs.into_iter().filter_map(pair).flatten().collect()
}

/// Breaks prose into lines of at most `width` cells.
pub fn wrap(text: &str, width: u16) -> Vec<String> {
    textwrap::wrap(text, usize::from(width).max(8)).into_iter().map(Into::into).collect()
}

/// The first row to show, so that `cursor` is in the middle once the list must scroll.
pub fn scrolled(cursor: usize, length: usize, height: usize) -> usize {
    cursor.saturating_sub(height / 2).min(length.saturating_sub(height))
}

/// Leaves only ASCII in a finished frame, if the theme asks for that.
pub fn flatten(buffer: &mut Buffer, theme: Theme) {
    if theme.is_ascii {
        for cell in buffer.content.iter_mut().filter(|cell| !cell.symbol().is_ascii()) {
            cell.set_char(ascii::plain(cell.symbol()).chars().next().unwrap_or('?'));
        }
    }
}
