//! Draws the state, one file for each panel. Views only read.

mod chart;
mod details;
mod dialog;
mod edges;
mod findings;
mod gpus;
mod help;
mod holders;
mod overview;
mod processes;

use ratatui::prelude::*;
use ratatui::widgets::{Block, Borders, Paragraph};
use unicode_width::UnicodeWidthStr;

use super::state::{Hits, Mode, Page, State};
use super::theme::{self, Theme};
use crate::monitor::output::ascii;

pub fn draw(area: Rect, buffer: &mut Buffer, state: &State) -> Hits {
    let page = area.inner(Margin::new(u16::from(area.width >= 100), 0));
    let [top, body, bottom] =
        Layout::vertical([Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)]).areas(page);
    edges::header(top, buffer, state);
    let (mut hits, mut wants_legend) = (Hits::default(), true);
    match (&state.look, state.page, state.selected()) {
        (Some(look), Page::Details, Some(row)) => details::draw(body, buffer, state, look, row),
        (Some(look), Page::Gpus { first }, _) => gpus::page(body, buffer, state, look, first),
        (Some(look), ..) => (hits, wants_legend) = overview::draw(body, buffer, state, look),
        (None, ..) => {
            let waiting =
                Paragraph::new("\nWaiting for the NVIDIA driver…").style(state.theme.ink(theme::MUTED));
            waiting.centered().render(body, buffer);
        }
    }
    edges::footer(bottom, buffer, state, wants_legend);
    match &state.mode {
        Mode::Table | Mode::Filter => {}
        Mode::Signals { cursor, .. } => dialog::signals(area, buffer, state.theme, *cursor),
        Mode::Holders(page) => holders::draw(body, bottom, buffer, state.theme, page),
        Mode::Help { scroll } => hits.most_scroll = help::draw(area, buffer, state.theme, *scroll),
        Mode::Busy { doing, can_leave } => dialog::busy(area, buffer, state.theme, doing, *can_leave),
        Mode::Dialog(shown) => hits.most_scroll = dialog::draw(area, buffer, state.theme, shown),
    }
    if state.theme.is_ascii {
        for cell in buffer.content.iter_mut().filter(|cell| !cell.symbol().is_ascii()) {
            cell.set_char(ascii::plain(cell.symbol()).chars().next().unwrap_or('?'));
        }
    }
    hits
}

/// Draws a titled rule along the top of `area`, and returns what is below it.
fn section(area: Rect, buffer: &mut Buffer, theme: Theme, title: &str, aside: Line) -> Rect {
    let mut block = Block::new().borders(Borders::TOP).border_style(theme.ink(theme::FAINT));
    if title.width() + aside.width() + 2 <= area.width.into() {
        block = block.title(aside.right_aligned());
    }
    let block = block.title(Span::styled(format!("{title} "), theme.bold(theme::ACCENT)));
    let inner = block.inner(area);
    block.render(area, buffer);
    inner
}

/// Muted labels, each followed by its value. A pair with no value is left out.
fn labelled(theme: Theme, pairs: impl IntoIterator<Item = (&'static str, Option<String>)>) -> Line<'static> {
    let pair = |(label, value): (&str, Option<String>)| {
        Some([Span::styled(format!("{label} "), theme.ink(theme::MUTED)), Span::raw(value? + "  ")])
    };
    pairs.into_iter().filter_map(pair).flatten().collect()
}

/// Breaks prose into lines of at most `width` cells.
fn wrap(text: &str, width: u16) -> Vec<String> {
    textwrap::wrap(text, usize::from(width).max(8)).into_iter().map(Into::into).collect()
}

/// The first row to show, so that `cursor` is in the middle once the list must scroll.
fn scrolled(cursor: usize, length: usize, height: usize) -> usize {
    cursor.saturating_sub(height / 2).min(length.saturating_sub(height))
}
