//! The process table, and the sentence on its selected row.

use ratatui::prelude::*;
use ratatui::widgets::Paragraph;

use super::{scrolled, wrap};
use crate::diagnose::verdict::verdict;
use crate::diagnose::{Look, Severity};
use crate::model::Row;
use crate::report::columns::{self, Column, GAP, UNKNOWN};
use crate::tui::state::State;
use crate::tui::theme::{self, Theme};

const MARKER: usize = 2;

pub fn draw(area: Rect, buffer: &mut Buffer, state: &State, look: &Look) {
    let theme = state.theme;
    let height = usize::from(area.height.saturating_sub(1));
    let first = scrolled(state.cursor, state.order.len(), height);
    let visible = state.rows().skip(first).take(height);
    let layout = columns::layout(look, visible.clone(), usize::from(area.width).saturating_sub(MARKER));
    let line = |marker: &str, cell: &dyn Fn(Column) -> (String, Style)| -> Line {
        let cells = layout.iter().map(|&(column, width)| {
            let (text, style) = cell(column);
            Span::styled(column.fit(&text, width) + &" ".repeat(GAP), style)
        });
        [Span::raw(marker.to_owned())].into_iter().chain(cells).collect()
    };

    let title =
        |column: Column| (column.title().to_owned(), theme.bold(color_of(column).unwrap_or(theme::MUTED)));
    let mut lines = vec![line("  ", &title)];
    for (place, row) in (first..).zip(visible) {
        lines.push(if place == state.cursor {
            line("▸ ", &|column| (column.cell(look, row), Style::new())).style(theme.selected())
        } else {
            line("  ", &|column| styled_cell(theme, look, row, column))
        });
    }
    if state.order.is_empty() {
        lines.push(Line::styled("  No GPU processes.", theme.ink(theme::MUTED)));
    }
    Paragraph::new(lines).render(area, buffer);
    if state.order.len() > height {
        let position = format!(" {}/{}", state.cursor + 1, state.order.len());
        Line::from(Span::styled(position, theme.ink(theme::MUTED))).right_aligned().render(area, buffer);
    }
}

/// The columns of the split wear their parts' colours.
fn color_of(column: Column) -> Option<Color> {
    match column {
        Column::Live => Some(theme::PARTS[0]),
        Column::Releasable => Some(theme::PARTS[1]),
        Column::Other => Some(theme::PARTS[3]),
        _ => None,
    }
}

fn styled_cell(theme: Theme, look: &Look, row: &Row, column: Column) -> (String, Style) {
    let text = column.cell(look, row);
    let style = match column {
        _ if text == UNKNOWN => theme.ink(theme::FAINT),
        Column::Used => Style::new().bold(),
        Column::Flags => match look.findings_on(row).next().map(|finding| finding.severity) {
            Some(Severity::Problem) => theme.bold(theme::BAD),
            None if text == "attached" || text == "peeked" => theme.ink(theme::MUTED),
            _ => theme.ink(theme::WARNING),
        },
        _ => color_of(column).map(|color| theme.ink(color)).unwrap_or_default(),
    };
    (text, style)
}

pub fn verdict_lines(state: &State, width: u16) -> Vec<Line<'static>> {
    let Some(row) = state.selected() else { return Vec::new() };
    let line = |(place, text): (usize, String)| {
        Line::from(vec![
            Span::styled(if place == 0 { "╰ " } else { "  " }, state.theme.ink(theme::ACCENT)),
            text.italic(),
        ])
    };
    wrap(&verdict(row), width.saturating_sub(2)).into_iter().take(2).enumerate().map(line).collect()
}
