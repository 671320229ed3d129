//! The overview of several hosts, and the tables of users and jobs across them.

use ratatui::prelude::*;
use ratatui::widgets::Paragraph;

use super::widgets::{flatten, scrolled, section, wrap};
use super::{dialog, findings, gpus, help};
use crate::monitor::model::Severity;
use crate::monitor::output::hosts::{self, Widths, aliases};
use crate::monitor::text::{agree, clip, count};
use crate::monitor::tui::hosts::{Host, Hosts, Tab};
use crate::monitor::tui::keys::{HOSTS_BINDINGS, HostsCommand};
use crate::monitor::tui::state::{Access, Hits};
use crate::monitor::tui::theme::{self, Theme};

/// The selected host's findings get a rule and this many lines before the list gets more than it needs.
const LEAST_DETAILS: u16 = 4;

pub fn draw(area: Rect, buffer: &mut Buffer, state: &Hosts) -> Hits {
    if let Some(place) = state.open {
        return super::draw(area, buffer, &state.list[place].screen);
    }
    let page = area.inner(Margin::new(u16::from(area.width >= 100), 0));
    let [top, heading, body, bottom] = Layout::vertical([1, 1, 0, 1].map(|lines| match lines {
        0 => Constraint::Fill(1),
        _ => Constraint::Length(lines),
    }))
    .areas(page);
    header(top, buffer, state);
    let mut hits = if state.tab == Tab::Hosts {
        overview(heading, body, buffer, state)
    } else {
        table(heading, body, buffer, state)
    };
    footer(bottom, buffer, state);
    if let Some(scroll) = state.help {
        hits.most_scroll = help::draw_for_hosts(area, buffer, state.theme, scroll);
    }
    flatten(buffer, state.theme);
    hits
}

fn header(area: Rect, buffer: &mut Buffer, state: &Hosts) {
    let theme = state.theme;
    let summaries: Vec<_> = state.list.iter().filter_map(|host| Some(&host.counted()?.1)).collect();
    let machines = state.list.iter().filter(|host| host.same_as.is_none()).count();
    let tally = Span::styled(hosts::tally(&summaries, machines), theme.ink(theme::MUTED));
    Line::from(vec![Span::styled("vramscope  ", theme.bold(theme::ACCENT)), tally]).render(area, buffer);
    if state.list[0].screen.access == Access::ReadOnly {
        Line::from(Span::styled(" read-only ", theme.bold(theme::WARNING).reversed()))
            .right_aligned()
            .render(area, buffer);
    }
}

fn footer(area: Rect, buffer: &mut Buffer, state: &Hosts) {
    let applies = |command| match command {
        HostsCommand::Back => state.tab != Tab::Hosts,
        HostsCommand::Open => state.tab != Tab::Users,
        _ => true,
    };
    let bindings = HOSTS_BINDINGS.iter().filter(|binding| applies(binding.command()));
    let hints: Vec<_> = bindings.filter_map(|binding| Some((binding.label, binding.hint?))).collect();
    dialog::key_hints(state.theme, &hints).render(area, buffer);
}

fn overview(heading: Rect, body: Rect, buffer: &mut Buffer, state: &Hosts) -> Hits {
    let theme = state.theme;
    let summaries =
        state.list.iter().map(|host| (&host.target, host.latest.as_ref().map(|latest| &latest.1)));
    let widths = Widths::fitting(summaries, body.width.into());
    Line::styled(widths.heading(), theme.bold(theme::MUTED)).render(heading, buffer);
    let room = if body.height > 3 * LEAST_DETAILS { body.height - LEAST_DETAILS } else { body.height };
    let list = Rect { height: room.min(state.list.len() as u16), ..body };
    let first = scrolled(state.cursor, state.list.len(), list.height.into());
    for ((place, host), row) in state.list.iter().enumerate().skip(first).zip(list.rows()) {
        line(theme, host, widths, row.width.into(), place == state.cursor).render(row, buffer);
    }
    let below = Rect { y: list.bottom(), height: body.height - list.height, ..body };
    details(below, buffer, state, &state.list[state.cursor]);
    Hits { table: list, first, ..Hits::default() }
}

/// Only the name is marked as selected, so that the bars keep their colours.
fn line(theme: Theme, host: &Host, widths: Widths, width: usize, is_selected: bool) -> Line<'static> {
    let mut name = widths.name(&host.target);
    name.pop();
    let mut line = Line::from(vec![
        Span::styled(name, if is_selected { theme.selected() } else { Style::new() }).bold(),
        " ".into(),
    ]);
    let (words, style) = match (host.counted(), host.trouble()) {
        (None, None) => {
            (host.same_as.as_ref().map_or("connecting…".into(), aliases::sentence), theme.ink(theme::MUTED))
        }
        (None, Some(why)) => (format!("! {why}"), theme.ink(theme::BAD)),
        (Some((_, summary)), _) => {
            for slot in 0..widths.slots {
                match summary.bars.get(slot) {
                    Some(Some((stack, total))) => {
                        line.extend(gpus::stacked(theme, stack, widths.scale(stack, *total), widths.bar))
                    }
                    other => {
                        line.push_span(Span::styled(widths.filler(other.is_some()), theme.ink(theme::BAD)))
                    }
                }
                line.push_span(" ".repeat(widths.gap));
            }
            let [vacant, sizes] = summary.figures();
            line.push_span(Span::styled(
                vacant,
                if summary.vacant > 0 { theme.bold(theme::GOOD) } else { theme.ink(theme::MUTED) },
            ));
            line.push_span(sizes + "  ");
            let color = match summary.gravest {
                Some(Severity::Problem) => theme::BAD,
                Some(Severity::Note) => theme::WARNING,
                None => theme::MUTED,
            };
            (hosts::remarks(summary, &host.notes), theme.ink(color))
        }
    };
    line.push_span(Span::styled(clip(&words, width.saturating_sub(line.width())), style));
    line
}

/// The selected host's trouble, findings and notes, in full.
fn details(area: Rect, buffer: &mut Buffer, state: &Hosts, host: &Host) {
    let theme = state.theme;
    let area = section(area, buffer, theme, &host.target, gpus::legend(theme));
    let prose = |text: &str, color| {
        let lines = wrap(text, area.width).into_iter();
        lines.map(move |line| Line::styled(line, theme.ink(color))).collect::<Vec<_>>()
    };
    let lines = match &host.latest {
        None => host.trouble().map(|why| prose(why, theme::BAD)).unwrap_or_default(),
        Some((look, summary)) => {
            let found = state.selection.findings(look).take(area.height.into());
            let mut lines: Vec<_> =
                found.flat_map(|finding| findings::paragraph(theme, finding, area.width)).collect();
            lines.extend(host.notes.iter().flat_map(|note| prose(note, theme::WARNING)));
            if summary.gravest.is_none() {
                lines.extend(prose("No findings.", theme::MUTED));
            }
            lines
        }
    };
    Paragraph::new(lines).render(area, buffer);
}

fn table(heading: Rect, body: Rect, buffer: &mut Buffer, state: &Hosts) -> Hits {
    let (theme, mut lines) = (state.theme, state.table());
    Line::styled(lines.remove(0).0, theme.bold(theme::MUTED)).render(heading, buffer);
    let missing = state.list.iter().filter(|host| host.latest.is_none()).count();
    let [body, note] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(u16::from(missing > 0))]).areas(body);
    let words = format!(
        "{} {} no figures, and {} left out.",
        count(missing, "host"),
        agree(missing, "gives", "give"),
        agree(missing, "is", "are")
    );
    Line::styled(words, theme.ink(theme::WARNING)).render(note, buffer);
    if lines.is_empty() {
        let words = if state.tab == Tab::Jobs {
            "No process is part of a Slurm job, or has a MASTER_ADDR."
        } else {
            "No GPU processes."
        };
        Line::styled(words, theme.ink(theme::MUTED)).render(body, buffer);
    }
    let cursor = state.cursor.min(lines.len().saturating_sub(1));
    let first = scrolled(cursor, lines.len(), body.height.into());
    for ((place, (text, opens)), row) in lines.into_iter().enumerate().skip(first).zip(body.rows()) {
        let style = if opens.is_some_and(|opens| opens.is_part) { Style::new() } else { Style::new().bold() };
        Line::styled(
            clip(text.trim_end(), row.width.into()),
            if place == cursor { theme.selected() } else { style },
        )
        .render(row, buffer);
    }
    Hits { table: body, first, ..Hits::default() }
}
