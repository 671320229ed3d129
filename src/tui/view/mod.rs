//! Draws the state, one file for each panel. Views only read.

mod chart;
mod details;
mod dialog;
mod edges;
mod findings;
mod gpus;
mod help;
mod holders;
mod processes;

use ratatui::prelude::*;
use ratatui::widgets::{Block, Borders, Paragraph};
use unicode_width::UnicodeWidthStr;

use self::gpus::Detail;
use super::state::{Hits, Mode, Page, State};
use super::theme::{self, Theme};
use crate::diagnose::Look;
use crate::report::ascii;

/// The table's heading and this many rows come before any other panel's comfort.
const LEAST_ROWS: u16 = 3;
const LEAST_CHART: u16 = 6;
/// The blank lines around the panels, where there is room for all of them.
const GAPS: u16 = 5;

pub fn draw(area: Rect, buffer: &mut Buffer, state: &State) -> Hits {
    let page = area.inner(Margin::new(u16::from(area.width >= 100), 0));
    let [top, body, bottom] =
        Layout::vertical([Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)]).areas(page);
    edges::header(top, buffer, state);
    let (mut hits, mut wants_legend) = (Hits::default(), true);
    match (&state.look, state.page, state.selected()) {
        (Some(look), Page::Details, Some(row)) => details::draw(body, buffer, state, look, row),
        (Some(look), Page::Gpus { first }, _) => gpus::page(body, buffer, state, look, first),
        (Some(look), ..) => (hits, wants_legend) = panels(body, buffer, state, look),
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
        Mode::Help { scroll } => help::draw(area, buffer, state.theme, *scroll),
        Mode::Busy { doing, can_leave } => dialog::busy(area, buffer, state.theme, doing, *can_leave),
        Mode::Dialog(shown) => dialog::draw(area, buffer, state.theme, shown),
    }
    if state.theme.is_ascii {
        for cell in buffer.content.iter_mut().filter(|cell| !cell.symbol().is_ascii()) {
            cell.set_char(ascii::plain(cell.symbol()).chars().next().unwrap_or('?'));
        }
    }
    hits
}

/// Hands out the height: first what each panel needs, then what makes it comfortable.
/// Also returns whether the GPUs had room for their figures.
fn panels(area: Rect, buffer: &mut Buffer, state: &State, look: &Look) -> (Hits, bool) {
    let mut left = area.height;
    let mut take = |wanted: usize| {
        let given = left.min(u16::try_from(wanted).unwrap_or(u16::MAX));
        left -= given;
        (given, left)
    };
    let found = findings::lines(look, state, area.width);
    let verdict = processes::verdict_lines(state, area.width);
    let rows = state.table.lines.len().max(1);

    let (mut table, _) = take(1 + rows.min(LEAST_ROWS.into()));
    let height_of = |detail| gpus::height(state, look, detail);
    let (mut cards, _) = take(1 + height_of(Detail::Bar));
    let (mut problems, _) = take(if found.is_empty() { 0 } else { 1 + found.len().min(2) });
    table += take(rows.min(8).saturating_sub(LEAST_ROWS.into())).0;
    let (summary, _) = take(verdict.len());
    problems += take(found.len().min(8).saturating_sub(2)).0;
    table += take(rows.saturating_sub(8)).0;
    let (more, spare) = take(found.len().saturating_sub(8));
    problems += more;

    // The sensors' lines give way to the graphs.
    let cost = |detail| height_of(detail) - height_of(Detail::Bar);
    let choices = [(Detail::Sensors, LEAST_CHART + GAPS), (Detail::Figures, 0)];
    let fitting =
        choices.into_iter().find(|&(detail, beside)| cost(detail) + usize::from(beside) <= spare.into());
    let detail = fitting.map_or(Detail::Bar, |(detail, _)| detail);
    let (more, spare) = take(cost(detail));
    cards += more;
    let gap = u16::from(spare >= LEAST_CHART + GAPS || (GAPS..LEAST_CHART).contains(&spare));
    let (_, spare) = take(usize::from(GAPS * gap));
    let graphs =
        if spare >= LEAST_CHART { chart::height(state, look, Size::new(area.width, spare)) } else { 0 };

    let heights = [gap, cards + gap, graphs + gap.min(graphs), table, summary + gap, problems];
    let [_, cards_area, graphs_area, table_area, summary_area, problems_area] =
        Layout::vertical(heights.map(Constraint::Length)).flex(layout::Flex::Start).areas(area);
    gpus::draw(Rect { height: cards.min(cards_area.height), ..cards_area }, buffer, state, look, detail);
    chart::draw(Rect { height: graphs.min(graphs_area.height), ..graphs_area }, buffer, state, look);
    let hits = processes::draw(table_area, buffer, state, look);
    Paragraph::new(verdict).render(summary_area, buffer);
    findings::draw(problems_area, buffer, state, look, found);
    (hits, detail != Detail::Bar)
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
