//! Graphs of the recent past: memory stacked by its split, and utilisation.

use ratatui::prelude::*;
use ratatui::symbols::bar::NINE_LEVELS;

use super::widgets::section;
use crate::monitor::model::{Look, Model};
use crate::monitor::output::bar;
use crate::monitor::sample::Gpu;
use crate::monitor::tui::state::State;
use crate::monitor::tui::theme::{self, Theme};
use crate::monitor::tui::trends::{self, Point, Series};
use crate::monitor::units::{Bytes, span};

/// A graph spans at least this many samples, so that its scale holds still at the start.
const LEAST_WINDOW: usize = 60;
const AXIS: u16 = 6;
const LEAST_CELL: Size = Size::new(60, 8);
const MOST_HEIGHT: u16 = 18;
const EIGHTHS: [&str; 9] = {
    let set = NINE_LEVELS;
    [
        set.empty,
        set.one_eighth,
        set.one_quarter,
        set.three_eighths,
        set.half,
        set.five_eighths,
        set.three_quarters,
        set.seven_eighths,
        set.full,
    ]
};

/// One band of a column, from the bottom up.
struct Band {
    /// Its height, as a share of the graph's.
    share: f64,
    color: Color,
    /// Stands in for the colour where there is none.
    glyph: &'static str,
}

/// The columns and rows of a grid with a graph for every GPU, if there are several and room for it.
fn grid(state: &State, look: &Look, room: Size) -> Option<(u16, u16)> {
    let count = u16::try_from(state.table.selection.gpus(look).count()).ok().filter(|&count| count > 1)?;
    let rows = count.div_ceil((room.width / LEAST_CELL.width).max(1));
    (rows.saturating_mul(LEAST_CELL.height) <= room.height).then_some((count.div_ceil(rows), rows))
}

/// How much of the room the graphs can use.
pub fn height(state: &State, look: &Look, room: Size) -> u16 {
    room.height.min(grid(state, look, room).map_or(1, |(_, rows)| rows).saturating_mul(MOST_HEIGHT))
}

/// The graphs of every GPU on a large screen, and otherwise of the selected process's.
pub fn draw(area: Rect, buffer: &mut Buffer, state: &State, look: &Look) {
    let mut gpus = state.table.selection.gpus(look);
    if let Some((columns, rows)) = grid(state, look, area.as_size()) {
        let shares = |count: u16| vec![Constraint::Fill(1); count.into()];
        for band in Layout::vertical(shares(rows)).split(area).iter() {
            for (&cell, gpu) in
                Layout::horizontal(shares(columns)).spacing(3).split(*band).iter().zip(&mut gpus)
            {
                of_gpu(cell, buffer, state, gpu);
            }
        }
    } else if let Some(gpu) = state.selected().and_then(|row| look.model.gpu(row.gpu)).or(gpus.next()) {
        of_gpu(area, buffer, state, gpu);
    }
}

fn of_gpu(area: Rect, buffer: &mut Buffer, state: &State, gpu: &Gpu) {
    let Some(series) = state.trends.gpus.get(&gpu.index) else { return };
    let [left, right] = Layout::horizontal([Constraint::Fill(2), Constraint::Fill(1)]).spacing(2).areas(area);
    let total = Model::memory(gpu).map(|memory| memory.total);
    memory(left, buffer, state.theme, &format!("GPU {} memory", gpu.index), series, total);

    let bands = |point: &Point| {
        let share = f64::from(point.utilization?) / 100.0;
        Some(vec![Band { share, color: theme::ACTIVITY, glyph: NINE_LEVELS.full }])
    };
    plot(right, buffer, state.theme, "Utilisation", "100%", series, &bands);
}

/// With no `total`, the scale fits the series.
pub fn memory(
    area: Rect,
    buffer: &mut Buffer,
    theme: Theme,
    title: &str,
    series: &Series,
    total: Option<Bytes>,
) {
    let peak = trends::peak(series).unwrap_or_default();
    // Halved while the series would still fit, so that a small job's shape shows too.
    let full = total.unwrap_or(peak + Bytes(peak.0 / 8)).max(peak).max(Bytes(1));
    let top = (1..=4).map(|halvings| Bytes(full.0 >> halvings)).rfind(|&top| top > peak).unwrap_or(full);
    let bands = |point: &Point| {
        let parts = point.stack?.parts().into_iter().zip(theme::PARTS).zip(&bar::PARTS);
        Some(
            parts
                .map(|((size, color), part)| Band { share: size.gib() / top.gib(), color, glyph: part.glyph })
                .collect(),
        )
    };
    plot(area, buffer, theme, title, &top.short(), series, &bands);
}

fn plot(
    area: Rect,
    buffer: &mut Buffer,
    theme: Theme,
    title: &str,
    top: &str,
    series: &Series,
    bands: &dyn Fn(&Point) -> Option<Vec<Band>>,
) {
    if area.height < 2 || area.width <= AXIS + 1 {
        return;
    }
    let width = usize::from(area.width - AXIS);
    let window = series.len().min(width).max(LEAST_WINDOW);
    let oldest = series.get(series.len().saturating_sub(window));
    let covered = series
        .back()
        .zip(oldest)
        .map_or(0, |(newest, oldest)| newest.uptime_ms.saturating_sub(oldest.uptime_ms));
    let aside =
        Line::styled(format!(" last {} ", span(covered.saturating_add(500))), theme.ink(theme::MUTED));
    let area = section(area, buffer, theme, title, aside);

    for (label, y) in [("0", area.bottom() - 1), (top, area.top())] {
        buffer.set_stringn(area.x, y, format!("{label:>5}"), usize::from(AXIS), theme.ink(theme::MUTED));
    }
    for column in 0..width {
        let age = (width - 1 - column) * window / width;
        let point = series.len().checked_sub(age + 1).map(|place| &series[place]);
        if let Some(bands) = point.and_then(bands) {
            stack_up(Rect { x: area.x + AXIS + column as u16, width: 1, ..area }, buffer, theme, &bands);
        }
    }
}

/// Each cell shows the band at its bottom in front, as high as it reaches, and the next behind.
fn stack_up(column: Rect, buffer: &mut Buffer, theme: Theme, bands: &[Band]) {
    let mut sum = 0.0;
    let mut tops = Vec::new();
    for band in bands {
        sum += band.share * f64::from(column.height) * 8.0;
        tops.push((sum.round() as usize, band));
    }
    let band_at = |eighth: usize| tops.iter().find(|(top, _)| eighth < *top);
    for (row, y) in (column.top()..column.bottom()).rev().enumerate() {
        let Some(&(mut top, mut front)) = band_at(row * 8) else { break };
        let cell = &mut buffer[(column.x, y)];
        let behind = band_at(row * 8 + 7).map(|(_, band)| band);
        if behind.is_none() {
            // The topmost cell has room for one colour: that of the middle of what it holds.
            top = sum.round() as usize;
            front = band_at(usize::midpoint(row * 8, top)).map_or(front, |(_, band)| band);
        }
        let filled = (top - row * 8).min(8);
        match behind {
            Some(behind) if !theme.has_color => {
                cell.set_symbol(if filled >= 4 { front.glyph } else { behind.glyph })
            }
            // A background fills the cell, where some fonts leave a seam around a full block.
            Some(behind) => cell.set_symbol(EIGHTHS[filled]).set_fg(front.color).set_bg(behind.color),
            None => cell.set_symbol(EIGHTHS[filled]).set_style(theme.ink(front.color)),
        };
    }
}
