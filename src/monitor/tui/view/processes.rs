//! The process table, and the sentence on its selected row.

use ratatui::prelude::*;

use super::widgets::{put, scrolled, wrap};
use crate::monitor::model::{Look, Severity};
use crate::monitor::output::columns::{self, Column, Flags, GAP, Subject, UNKNOWN};
use crate::monitor::output::gpu;
use crate::monitor::tui::line;
use crate::monitor::tui::state::{Hits, State};
use crate::monitor::tui::theme::{self, Theme};
use crate::monitor::tui::verdict::verdict;

const MARKER: usize = 2;

pub fn draw(area: Rect, buffer: &mut Buffer, state: &State, look: &Look) -> Hits {
    let (theme, table) = (state.theme, &state.table);
    let height = usize::from(area.height.saturating_sub(1));
    let first = scrolled(table.cursor, table.lines.len(), height);
    let visible = table.lines.iter().skip(first).take(height);
    let subjects: Vec<Subject> = visible.clone().map(|line| line.subject(look)).collect();
    let layout =
        columns::layout(look, &subjects, usize::from(area.width).saturating_sub(MARKER), Some(table.sort));
    let draw_line = |marker: Span<'static>, cell: &dyn Fn(Column, usize) -> (String, Style)| -> Line {
        let cells = layout.iter().flat_map(|&(column, width)| {
            let (text, style) = cell(column, width);
            [Span::styled(column.fit(&text, width), style), " ".repeat(GAP).into()]
        });
        [marker].into_iter().chain(cells).collect()
    };

    let title = |column: Column, _| {
        let style = theme.bold(color_of(column).unwrap_or(theme::MUTED));
        (column.title().to_owned(), if column == table.sort { style.underlined() } else { style })
    };
    let mut lines = vec![draw_line("  ".into(), &title)];
    let commands = columns::short_commands(look, &subjects, &layout);
    for ((place, line), command) in (first..).zip(visible).zip(commands) {
        let (is_selected, is_tagged) = (place == table.cursor, table.tagged.contains(&line.tag(look)));
        let marker = format!("{}{}", if is_selected { '▸' } else { ' ' }, if is_tagged { '●' } else { ' ' });
        let cell = |column, width| {
            let text = match column {
                Column::Command if table.shift == 0 && !table.is_tree => command.clone(),
                _ => text_of(look, line, column, width, table.shift),
            };
            let style = if is_selected {
                Style::new()
            } else {
                style_of(theme, look, line.subject(look), column, &text)
            };
            (text, style)
        };
        lines.push(match is_selected {
            true => draw_line(marker.into(), &cell).style(theme.selected()),
            false => draw_line(Span::styled(marker, theme.ink(theme::WARNING)), &cell),
        });
    }
    if table.lines.is_empty() {
        let why = if table.selection.rows(look).next().is_none() {
            gpu::no_processes(look, &table.selection)
        } else {
            "No GPU process matches.".into()
        };
        lines.push(Line::styled(format!("  {why}"), theme.ink(theme::MUTED)));
    }
    put(&lines, area, buffer);
    if table.lines.len() > height {
        let position = format!(" {}/{}", table.cursor + 1, table.lines.len());
        Line::from(Span::styled(position, theme.ink(theme::MUTED))).right_aligned().render(area, buffer);
    }
    let ends = layout.iter().scan(usize::from(area.x) + MARKER, |end, &(column, width)| {
        *end += width + GAP;
        Some((column, *end))
    });
    Hits { table: area, first, column_ends: ends.collect(), most_scroll: 0 }
}

fn text_of(look: &Look, line: &line::Line, column: Column, width: usize, shift: usize) -> String {
    let text = column.cell_within(look, line.subject(look), width);
    match column {
        Column::Command => line.branches.chars().chain(text.chars()).skip(shift).collect(),
        _ => text,
    }
}

/// The columns of the split wear their parts' colours.
fn color_of(column: Column) -> Option<Color> {
    match column {
        Column::Live => Some(theme::LIVE),
        Column::Releasable => Some(theme::RELEASABLE),
        Column::Other => Some(theme::OTHER),
        _ => None,
    }
}

fn style_of(theme: Theme, look: &Look, subject: Subject, column: Column, text: &str) -> Style {
    let Some(row) = subject.row else { return theme.ink(theme::MUTED) };
    match column {
        _ if text == UNKNOWN => theme.ink(theme::FAINT),
        Column::Used => Style::new().bold(),
        Column::Flags => match look.findings_on(row).next().map(|finding| finding.severity) {
            Some(Severity::Problem) => theme.bold(theme::BAD),
            None if Flags::of(look, row).warnings.is_empty() => theme.ink(theme::MUTED),
            _ => theme.ink(theme::WARNING),
        },
        _ => color_of(column).map(|color| theme.ink(color)).unwrap_or_default(),
    }
}

/// Why the table may lack some GPUs' processes.
pub fn unlisted_lines(state: &State, look: &Look, width: u16) -> Vec<Line<'static>> {
    let sentences = gpu::unlisted_beside_findings(look, state.table.selection.gpus(look));
    let lines = sentences.iter().flat_map(|sentence| wrap(sentence, width.saturating_sub(2)));
    lines.map(|line| Line::styled(format!("  {line}"), state.theme.ink(theme::WARNING))).collect()
}

pub fn verdict_lines(state: &State, look: &Look, width: u16) -> Vec<Line<'static>> {
    let Some(row) = state.selected() else { return vec![Line::default(); usize::from(state.table.is_tree)] };
    let line = |(place, text): (usize, String)| {
        Line::from(vec![
            Span::styled(if place == 0 { "╰ " } else { "  " }, state.theme.ink(theme::ACCENT)),
            text.italic(),
        ])
    };
    wrap(&verdict(look, row), width.saturating_sub(2)).into_iter().take(2).enumerate().map(line).collect()
}
