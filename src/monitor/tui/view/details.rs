//! The page on one process and GPU: its verdict, its split over time, and its peaks.

use ratatui::prelude::*;
use ratatui::widgets::Paragraph;

use super::widgets::{labelled, section, wrap};
use super::{chart, findings, gpus};
use crate::monitor::action::jobs::{Seen, Targets};
use crate::monitor::model::{Look, Row, Stack};
use crate::monitor::output::columns::{Column, Subject};
use crate::monitor::output::{holders, other};
use crate::monitor::sample::Process;
use crate::monitor::sample::ledger::Sharing;
use crate::monitor::text::{count, list};
use crate::monitor::tui::state::State;
use crate::monitor::tui::theme::Theme;
use crate::monitor::tui::trends::{self, Series};
use crate::monitor::tui::verdict::verdict;
use crate::monitor::units::Bytes;

const MOST_COMMAND_LINES: usize = 4;
const MOST_CHART: u16 = 22;

pub fn draw(area: Rect, buffer: &mut Buffer, state: &State, look: &Look, row: &Row) {
    let theme = state.theme;
    let series = state.trends.rows.get(&(row.pid, row.gpu));
    let stack = Stack::of_row(row);
    let area = section(area, buffer, theme, &format!("{} on GPU {}", row.pid, row.gpu), Line::default());

    let mut above: Vec<Line> = wrap(&Column::Command.cell(look, Subject::of(look, row)), area.width)
        .into_iter()
        .take(MOST_COMMAND_LINES)
        .map(Line::from)
        .collect();
    above.extend([facts(theme, look, row), Line::default()]);
    above.extend(wrap(&verdict(look, row), area.width).into_iter().map(|line| Line::from(line).bold()));
    above.push(Line::default());
    above.push(gpus::stacked(theme, &stack, stack.total(), area.width.into()).into());
    above.extend([gpus::figures(theme, &stack, area.width.into()), peaks(theme, row, series)]);
    let kinds =
        state.kinds.as_ref().filter(|(asked, _)| *asked == Targets::Seen(vec![Seen::in_look(look, row.pid)]));
    if let Some(kinds) = kinds.and_then(|(_, kinds)| holders::kinds_line(kinds)) {
        let scope = if look.model.rows_of(row.pid).count() > 1 { ", on all its GPUs" } else { "" };
        above.extend(
            wrap(&format!("When last asked{scope}: {kinds}"), area.width).into_iter().map(Line::from),
        );
    }
    let by_library = row.parts().map(|parts| other::line(parts, row.split().is_some()));
    let sharing = look.model.process(row).and_then(Process::sharing).map(sharing_line);
    above.extend(by_library.iter().chain(&sharing).flat_map(|line| wrap(line, area.width)).map(Line::from));
    above.extend(headroom(theme, look, row).into_iter().chain([Line::default()]));
    let below: Vec<Line> =
        look.findings_on(row).flat_map(|finding| findings::paragraph(theme, finding, area.width)).collect();

    let spare = area.height.saturating_sub((above.len() + below.len() + 1) as u16).min(MOST_CHART);
    let heights = [above.len() as u16, spare, 1, below.len() as u16].map(Constraint::Length);
    let [top, middle, _, bottom] = Layout::vertical(heights).flex(layout::Flex::Start).areas(area);
    Paragraph::new(above).render(top, buffer);
    if let Some(series) = series {
        chart::memory(middle, buffer, theme, "Over time", series, None);
    }
    Paragraph::new(below).render(bottom, buffer);
}

fn sharing_line(&Sharing { rooms_made, rooms_refused, waited_ms, waiting, .. }: &Sharing) -> String {
    let now = waiting.map(|it| format!(" It is waiting for {} now.", it.bytes)).unwrap_or_default();
    let (made, waited) = (count(rooms_made as usize, "time"), waited_ms as f64 / 1e3);
    format!(
        "Sharing: room was made {made} and refused {rooms_refused}, after {waited:.1} s of waiting in all.{now}"
    )
}

fn facts(theme: Theme, look: &Look, row: &Row) -> Line<'static> {
    let columns = [
        ("user", Column::User),
        ("type", Column::Type),
        ("time", Column::Time),
        ("SM%", Column::Sm),
        ("CPU%", Column::Cpu),
        ("RAM", Column::Ram),
        ("job", Column::Job),
    ];
    let cells = columns.map(|(label, column)| {
        (label, Some(column.cell(look, Subject::of(look, row))).filter(|cell| !cell.is_empty()))
    });
    let allocators = row.split().map(|split| list(split.pools.iter().map(|pool| &pool.backend)));
    labelled(theme, cells.into_iter().chain([("allocator", allocators)]))
}

fn peaks(theme: Theme, row: &Row, series: Option<&Series>) -> Line<'static> {
    let split = row.split();
    let seen = series.and_then(trends::peak);
    let failures = split.and_then(|split| split.failures());
    labelled(
        theme,
        [
            ("peak live", split.map(|split| split.peak_live.short())),
            ("with cache", split.map(|split| split.peak_held.short())),
            ("used, as seen", seen.filter(|_| row.used.is_some()).map(Bytes::short)),
            ("retries", failures.map(|(retries, _)| retries.to_string())),
            ("OOMs", failures.map(|(_, ooms)| ooms.to_string())),
        ],
    )
}

/// Its peak against what the GPU could give its allocator: what that holds now, and what is free.
fn headroom(theme: Theme, look: &Look, row: &Row) -> Option<Line<'static>> {
    let split = row.fresh_split().filter(|_| !row.disagrees())?;
    let (peak, room) = (split.peak_live, split.held() + look.model.memory_for(row)?.free);
    let margin =
        if peak <= room { (room - peak).short() } else { format!("{} short", (peak - room).short()) };
    let giver = if look.model.is_unified(row.gpu) { "system memory" } else { "the GPU" };
    let text = format!("{margin}: its peak is {} and {giver} could give it {}", peak.short(), room.short());
    Some(labelled(theme, [("headroom", Some(text))]))
}
