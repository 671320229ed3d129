//! One line for each GPU, with its memory as a stacked bar.

use ratatui::prelude::*;
use unicode_width::UnicodeWidthStr;

use super::widgets::{labelled, put, scrolled, section};
use crate::monitor::model::{Look, Model, Stack};
use crate::monitor::output::columns::UNKNOWN;
use crate::monitor::output::grid::flush_left;
use crate::monitor::output::{bar, gpu};
use crate::monitor::sample::{Gpu, MigInstance};
use crate::monitor::tui::state::State;
use crate::monitor::tui::theme::{self, Theme};
use crate::monitor::units::Bytes;

const INDENT: usize = 4;
/// The temperature, power and utilisation, between a GPU's name and its bar.
const READINGS: usize = 19;

/// How many lines each GPU gets. With more than its bar, the legend moves to the footer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Bar = 1,
    Figures,
    Sensors,
}

pub fn height(state: &State, look: &Look, detail: Detail) -> usize {
    state.table.selection.gpus(look).map(|each| detail as usize + each.mig.len()).sum::<usize>().max(1)
}

/// The widths that line up from one GPU to the next.
struct Widths {
    name: usize,
    /// Everything before the bar.
    label: usize,
    bar: usize,
    usage: usize,
}

impl Widths {
    fn fitting(state: &State, look: &Look, width: usize) -> Self {
        let widest =
            |width: &dyn Fn(&Gpu) -> usize| state.table.selection.gpus(look).map(width).max().unwrap_or(0);
        let name = widest(&|each| gpu::name(each).width()).min(width.div_ceil(6));
        let usage = widest(&|each| gpu::usage(&look.model, each).width()).max(15);
        let label = INDENT + name + READINGS;
        Self { name, label, usage, bar: width.saturating_sub(label + usage + 2) }
    }
}

pub fn draw(area: Rect, buffer: &mut Buffer, state: &State, look: &Look, detail: Detail) {
    let (theme, model) = (state.theme, &look.model);
    let area = section(
        area,
        buffer,
        theme,
        "GPUs",
        if detail == Detail::Bar { legend(theme) } else { Line::default() },
    );
    let widths = Widths::fitting(state, look, area.width.into());
    let (mut lines, mut cursor) = (Vec::new(), 0);
    for each in state.table.selection.gpus(look) {
        if state.selected().is_some_and(|row| row.gpu == each.index) {
            cursor = lines.len();
        }
        lines.push(card(theme, model, each, &widths));
        if detail >= Detail::Figures {
            let line = figures(theme, &model.stack(each), area.width.into());
            let spare = usize::from(area.width).saturating_sub(line.width());
            lines.push(indented(widths.label.min(spare), line));
        }
        if detail == Detail::Sensors {
            let mut line = warnings(theme, each);
            line.extend(labelled(theme, gpu::sensors(each)));
            lines.push(indented(INDENT, line));
        }
        lines.extend(instances(theme, model, each, &widths));
    }
    if lines.is_empty() {
        let why = if model.sample.gpus.is_empty() { gpu::NO_GPUS } else { "No GPU has that index." };
        lines.push(Line::styled(why, theme.ink(theme::MUTED)));
    }
    let first = scrolled(cursor, lines.len(), area.height.into());
    put(&lines[first..], area, buffer);
}

/// Everything about each GPU from the `first` on, with a dash for what it does not report.
pub fn page(area: Rect, buffer: &mut Buffer, state: &State, look: &Look, first: usize) {
    let (theme, model) = (state.theme, &look.model);
    let area = section(area, buffer, theme, "GPUs", Line::default());
    let widths = Widths::fitting(state, look, area.width.into());
    let gpus = state.table.selection.gpus(look);
    let mut lines = Vec::new();
    for each in gpus.clone().skip(first.min(gpus.count().saturating_sub(1))) {
        let sensors = gpu::sensors(each).map(|(label, value)| (label, value.or(Some(UNKNOWN.into()))));
        let (clocks, rest) = sensors.split_at(sensors.len() / 2);
        let notes = [
            figures(theme, &model.stack(each), usize::from(area.width).saturating_sub(INDENT)),
            warnings(theme, each),
            labelled(theme, clocks.to_vec()),
            labelled(theme, rest.to_vec()),
        ];
        lines.push(card(theme, model, each, &widths));
        lines.extend(notes.into_iter().filter(|line| line.width() > 0).map(|line| indented(INDENT, line)));
        lines.extend(instances(theme, model, each, &widths));
        lines.push(Line::default());
    }
    put(&lines, area, buffer);
}

fn indented(by: usize, mut line: Line<'static>) -> Line<'static> {
    line.spans.insert(0, " ".repeat(by).into());
    line
}

fn warnings(theme: Theme, each: &Gpu) -> Line<'static> {
    gpu::warnings(each)
        .into_iter()
        .map(|warning| Span::styled(warning + "  ", theme.bold(theme::WARNING)))
        .collect()
}

pub fn legend(theme: Theme) -> Line<'static> {
    let entry = |(part, color): (&bar::Part, Color)| {
        [
            Span::styled(format!(" {}", part.glyph), theme.ink(color)),
            Span::styled(format!(" {} ", part.name), theme.ink(theme::MUTED)),
        ]
    };
    bar::PARTS.iter().zip(theme::PARTS).flat_map(entry).collect()
}

fn card(theme: Theme, model: &Model, each: &Gpu, widths: &Widths) -> Line<'static> {
    let percent_of_cap = |draw: u32| each.power_limit_mw.map_or(0, |limit| draw / (limit / 100).max(1));
    let mut spans = vec![
        Span::styled(format!("{:>2}", each.index), theme.bold(theme::ACCENT)),
        Span::styled(if gpu::warnings(each).is_empty() { "  " } else { "! " }, theme.bold(theme::WARNING)),
        Span::raw(flush_left(gpu::name(each), widths.name)).bold(),
    ];
    if let Some(error) = &each.error {
        let style = if each.is_forbidden { theme.ink(theme::MUTED) } else { theme.bold(theme::BAD) };
        spans.push(Span::styled(format!("  {error}"), style));
        let last = Model::memory(each).map(|_| format!("; it last said {}", gpu::usage(model, each)));
        spans.extend(last.map(|last| Span::styled(last, theme.ink(theme::MUTED))));
        return spans.into();
    }
    spans.extend([
        Span::styled(
            format!(" {:>5}", gpu::with_unit(each.temperature, "°C")),
            theme.level(each.temperature, 80, 88),
        ),
        Span::styled(
            format!(" {:>5}", gpu::watts(each.power_mw)),
            theme.level(each.power_mw.map(percent_of_cap), 95, 105),
        ),
        Span::styled(
            format!(" {:>4}  ", gpu::with_unit(each.utilization, "%")),
            theme.reading(each.utilization),
        ),
    ]);
    spans.extend(stacked(theme, &model.stack(each), gpu::capacity(each), widths.bar));
    spans.push(Span::raw(format!("  {:>width$}", gpu::usage(model, each), width = widths.usage)).bold());
    spans.into()
}

fn instances(theme: Theme, model: &Model, each: &Gpu, widths: &Widths) -> Vec<Line<'static>> {
    let line = |instance: &MigInstance| {
        let name = instance.name.as_deref().map_or("", |name| name.rsplit(' ').next().unwrap_or(name));
        let label = flush_left(&format!("    MIG {}  {name}", instance.index), widths.label);
        let stack = Stack::of(model.rows_on(each.index).iter().filter(|row| row.mig_uuid == instance.uuid));
        let memory = instance.memory.unwrap_or_default();
        let mut spans = vec![Span::styled(label, theme.ink(theme::MUTED))];
        spans.extend(stacked(theme, &stack.filled_to(memory.used), memory.total, widths.bar));
        spans.push(format!("  {:>width$}", gpu::fullness(instance.memory), width = widths.usage).into());
        Line::from(spans)
    };
    each.mig.iter().map(line).collect()
}

pub fn stacked(theme: Theme, stack: &Stack, total: Bytes, width: usize) -> Vec<Span<'static>> {
    let (parts, free) = bar::runs(stack, total, width);
    let runs = parts.into_iter().zip(theme::PARTS).chain([(free, theme::FAINT)]);
    runs.map(|(run, color)| Span::styled(run, theme.ink(color))).collect()
}

/// As many of the parts as fit in `width` whole.
pub fn figures(theme: Theme, stack: &Stack, width: usize) -> Line<'static> {
    let mut line = Line::default();
    for (place, size) in bar::figures(stack) {
        let name = bar::PARTS[place].name;
        if line.width() + size.width() + 1 + name.width() > width {
            break;
        }
        line.push_span(Span::styled(size, theme.ink(theme::PARTS[place])));
        line.push_span(Span::styled(format!(" {name}  "), theme.ink(theme::MUTED)));
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_that_does_not_fit_is_left_out_whole() {
        let stack = Stack { live: Bytes::mib(100), other: Bytes::mib(518), ..Stack::default() };
        let shown = |width| figures(Theme { has_color: false, is_ascii: false }, &stack, width).to_string();
        assert_eq!([21, 20].map(shown), ["100M live  518M other  ", "100M live  "]);
    }
}
