//! One line for each GPU, with its memory as a stacked bar.

use ratatui::prelude::*;
use ratatui::widgets::Paragraph;
use unicode_width::UnicodeWidthStr;

use super::{scrolled, section};
use crate::diagnose::Look;
use crate::model::{Model, Stack};
use crate::report::columns::Column;
use crate::report::{bar, gpu};
use crate::sample::Gpu;
use crate::tui::state::State;
use crate::tui::theme::{self, Theme};
use crate::units::Bytes;

/// A roomy GPU has a second line, with the bar's figures, and the legend then moves to the footer.
pub fn height(model: &Model, is_roomy: bool) -> usize {
    model.sample.gpus.iter().map(|each| 1 + usize::from(is_roomy) + each.mig.len()).sum::<usize>().max(1)
}

/// The widths that line up from one GPU to the next.
struct Widths {
    name: usize,
    /// Everything before the bar.
    label: usize,
    bar: usize,
    usage: usize,
}

pub fn draw(area: Rect, buffer: &mut Buffer, state: &State, look: &Look, is_roomy: bool) {
    let (theme, model) = (state.theme, &look.model);
    let area = section(area, buffer, theme, "GPUs", if is_roomy { Line::default() } else { legend(theme) });
    let widest = |width: &dyn Fn(&Gpu) -> usize| model.sample.gpus.iter().map(width).max().unwrap_or(0);
    let name = widest(&|each| gpu::name(each).width()).min(usize::from(area.width) / 6);
    let usage = widest(&|each| gpu::usage(model, each).width()).max(15);
    let label = name + 23;
    let widths =
        Widths { name, label, usage, bar: usize::from(area.width).saturating_sub(label + usage + 2) };

    let (mut lines, mut cursor) = (Vec::new(), 0);
    for each in &model.sample.gpus {
        if state.selected().is_some_and(|row| row.gpu == each.index) {
            cursor = lines.len();
        }
        lines.push(card(theme, model, each, &widths));
        if is_roomy {
            let mut line = figures(theme, &model.stack(each));
            line.spans.insert(
                0,
                " ".repeat(label.min(usize::from(area.width).saturating_sub(line.width()))).into(),
            );
            lines.push(line);
        }
        lines.extend(instances(theme, model, each, &widths));
    }
    if lines.is_empty() {
        lines.push(Line::styled("The driver reports no GPUs.", theme.ink(theme::MUTED)));
    }
    let first = scrolled(cursor, lines.len(), area.height.into());
    Paragraph::new(lines.split_off(first)).render(area, buffer);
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
    let load = each.power_mw.zip(each.power_limit_mw).map(|(draw, limit)| draw / (limit / 100).max(1));
    let mut spans = vec![
        Span::styled(format!("{:>2}  ", each.index), theme.bold(theme::ACCENT)),
        Span::raw(Column::Command.fit(gpu::name(each), widths.name)).bold(),
    ];
    if let Some(error) = &each.error {
        spans.push(Span::styled(format!("  {error}"), theme.bold(theme::BAD)));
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
            theme.level(each.power_mw.map(|_| load.unwrap_or(0)), 95, 105),
        ),
        Span::styled(
            format!(" {:>4}  ", gpu::with_unit(each.utilization, "%")),
            theme.level(each.utilization, 101, 101),
        ),
    ]);
    let total = Model::memory(each).map(|memory| memory.total).unwrap_or_default();
    spans.extend(stacked(theme, &model.stack(each), total, widths.bar));
    spans.push(Span::raw(format!("  {:>width$}", gpu::usage(model, each), width = widths.usage)).bold());
    spans.into()
}

fn instances(theme: Theme, model: &Model, each: &Gpu, widths: &Widths) -> Vec<Line<'static>> {
    let line = |instance: &crate::sample::MigInstance| {
        let name = instance.name.as_deref().map_or("", |name| name.rsplit(' ').next().unwrap_or(name));
        let label = Column::Command.fit(&format!("    MIG {}  {name}", instance.index), widths.label);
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
    let cells = bar::cells(stack, total, width);
    let parts = (0..cells.len()).map(|place| {
        Span::styled(bar::PARTS[place].glyph.repeat(cells[place]), theme.ink(theme::PARTS[place]))
    });
    parts
        .chain([Span::styled(bar::FREE.repeat(width - cells.iter().sum::<usize>()), theme.ink(theme::FAINT))])
        .collect()
}

pub fn figures(theme: Theme, stack: &Stack) -> Line<'static> {
    let entry = |(place, size): (usize, String)| {
        let name = Span::styled(format!(" {}  ", bar::PARTS[place].name), theme.ink(theme::MUTED));
        [Span::styled(size, theme.ink(theme::PARTS[place])), name]
    };
    bar::figures(stack).flat_map(entry).collect()
}
