//! The first page, which shares its height among the panels.

use ratatui::prelude::*;

use super::gpus::{self, Detail};
use super::widgets::put;
use super::{chart, findings, processes};
use crate::monitor::model::Look;
use crate::monitor::tui::state::{Hits, State};

/// The table's heading and this many rows come before any other panel's comfort.
const LEAST_ROWS: usize = 3;
const LEAST_FINDING_LINES: usize = 2;
/// The table and the findings each get this many lines before either gets more.
const FAIR_LINES: usize = 8;
const LEAST_CHART: u16 = 6;
/// The blank lines around the panels, where there is room for all of them.
const GAPS: u16 = 5;

/// The lines that no panel has yet.
struct Spare(u16);

impl Spare {
    fn take(&mut self, wanted: usize) -> u16 {
        let given = self.0.min(u16::try_from(wanted).unwrap_or(u16::MAX));
        self.0 -= given;
        given
    }
}

/// Hands out the height: first what each panel needs, then what makes it comfortable.
/// Also returns whether the GPUs had room for their figures.
pub fn draw(area: Rect, buffer: &mut Buffer, state: &State, look: &Look) -> (Hits, bool) {
    let found = findings::lines(look, state, area.width);
    let mut verdict = processes::verdict_lines(state, look, area.width);
    verdict.extend(processes::unlisted_lines(state, look, area.width));
    let rows = state.table.lines.len().max(1);
    let height_of = |detail| gpus::height(state, look, detail);

    let mut spare = Spare(area.height);
    let mut table = spare.take(1 + rows.min(LEAST_ROWS));
    let mut cards = spare.take(1 + height_of(Detail::Bar));
    let mut problems =
        spare.take(if found.is_empty() { 0 } else { 1 + found.len().min(LEAST_FINDING_LINES) });
    table += spare.take(rows.min(FAIR_LINES).saturating_sub(LEAST_ROWS));
    let summary = spare.take(verdict.len());
    problems += spare.take(found.len().min(FAIR_LINES).saturating_sub(LEAST_FINDING_LINES));
    table += spare.take(rows.saturating_sub(FAIR_LINES));
    problems += spare.take(found.len().saturating_sub(FAIR_LINES));

    let cost = |detail| height_of(detail) - height_of(Detail::Bar);
    // The sensors' lines give way to the graphs.
    let detail = match usize::from(spare.0) {
        lines if lines >= cost(Detail::Sensors) + usize::from(LEAST_CHART + GAPS) => Detail::Sensors,
        lines if lines >= cost(Detail::Figures) => Detail::Figures,
        _ => Detail::Bar,
    };
    cards += spare.take(cost(detail));
    // So do the gaps.
    let gap = u16::from(spare.0 >= LEAST_CHART + GAPS || (GAPS..LEAST_CHART).contains(&spare.0));
    spare.take(usize::from(GAPS * gap));
    let graphs =
        if spare.0 >= LEAST_CHART { chart::height(state, look, Size::new(area.width, spare.0)) } else { 0 };

    let heights = [gap, cards + gap, graphs + gap.min(graphs), table, summary + gap, problems];
    let [_, cards_area, graphs_area, table_area, summary_area, problems_area] =
        Layout::vertical(heights.map(Constraint::Length)).flex(layout::Flex::Start).areas(area);
    gpus::draw(Rect { height: cards.min(cards_area.height), ..cards_area }, buffer, state, look, detail);
    chart::draw(Rect { height: graphs.min(graphs_area.height), ..graphs_area }, buffer, state, look);
    let hits = processes::draw(table_area, buffer, state, look);
    put(&verdict, summary_area, buffer);
    findings::draw(problems_area, buffer, state, look, found);
    (hits, detail != Detail::Bar)
}
