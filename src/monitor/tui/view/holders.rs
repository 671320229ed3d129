//! The page that names what holds a job's live memory, and what its other memory is.

use ratatui::prelude::*;
use ratatui::widgets::{Clear, Paragraph};

use super::dialog;
use super::widgets::{scrolled, section, wrap};
use crate::monitor::channel::replies::Report;
use crate::monitor::output::holders::{self, Entry, Role, SIZE_WIDTH};
use crate::monitor::output::other;
use crate::monitor::tui::state::Holders;
use crate::monitor::tui::theme::{self, Theme};

pub fn draw(body: Rect, footer: Rect, buffer: &mut Buffer, theme: Theme, page: &Holders) {
    Clear.render(body.union(footer), buffer);
    let ((who, holdings), groups) = (&page.groups[page.shown], page.groups.len());
    let aside = if groups > 1 {
        format!(" {} of {groups}; Tab shows other ranks ", page.shown + 1)
    } else {
        String::new()
    };
    let area = section(body, buffer, theme, "Holders", Line::styled(aside, theme.ink(theme::WARNING)));
    let (mut lines, cursor) = match &holdings.live {
        Some(report) => live_lines(theme, page, who, report, area.width),
        None => (Vec::new(), page.cursor),
    };
    if let Some(heading) = other::heading(who, holdings) {
        lines.extend(holdings.live.as_ref().map(|_| Line::default()));
        lines.extend(wrap(&heading, area.width).into_iter().map(|line| Line::from(line).bold()));
        lines.extend(written(theme, other::entries(holdings, usize::MAX, true), area.width));
    }
    let refusals = page.refusals.iter().flat_map(|refusal| wrap(refusal, area.width));
    lines.extend(refusals.map(|line| Line::styled(line, theme.ink(theme::BAD))));

    let first = scrolled(cursor + usize::from(area.height) / 4, lines.len(), area.height.into());
    Paragraph::new(lines.split_off(first)).render(area, buffer);
    let keys = [
        ("Enter", "expand"),
        ("r", "growth"),
        ("l", "with lines"),
        ("D", "tidy"),
        ("g", "garbage"),
        ("Esc", "back"),
    ];
    let keys = if holdings.live.is_some() { &keys[..] } else { &[keys[1], keys[5]] };
    dialog::key_hints(theme, keys).render(footer, buffer);
}

/// The lines on live memory, and the place of the cursor among them.
fn live_lines(
    theme: Theme,
    page: &Holders,
    who: &str,
    report: &Report,
    width: u16,
) -> (Vec<Line<'static>>, usize) {
    let mut lines: Vec<Line> =
        wrap(&holders::heading(who, report), width).into_iter().map(|line| Line::from(line).bold()).collect();
    let kinds = holders::kinds_line(&report.by_kind);
    lines.extend(kinds.iter().flat_map(|kinds| wrap(kinds, width)).map(Line::from));
    lines.push(Line::default());
    let shown = holders::listed(report);
    let mut cursor = 0;
    for (place, holder) in report.holders.iter().take(shown).enumerate() {
        let is_expanded = page.expanded.contains(&place);
        let mut block = written(theme, holders::entries(holder, is_expanded), width);
        if let Some(first) = block.first_mut() {
            first.spans[0] = match (holder.storages > 1, is_expanded) {
                (false, _) => "  ".into(),
                (true, false) => "+ ".into(),
                (true, true) => "- ".into(),
            };
            if place == page.cursor {
                cursor = lines.len();
                *first =
                    Line::styled(format!("{:<1$}", first.to_string(), usize::from(width)), theme.selected());
            }
        }
        lines.extend(block);
    }
    if let Some(beyond) = page.cursor.checked_sub(shown) {
        cursor = lines.len() + beyond;
    }
    lines.push(Line::default());
    lines.extend(written(theme, holders::remainder(report, shown), width));
    (lines, cursor)
}

fn written(theme: Theme, entries: Vec<Entry>, width: u16) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    for Entry { role, mut size, words } in entries {
        let style = match role {
            Role::Path => Style::new().bold(),
            Role::Advice => theme.ink(theme::WARNING),
            Role::Part => theme.ink(theme::MUTED),
        };
        for words in wrap(&words, width.saturating_sub(SIZE_WIDTH as u16 + 4)) {
            let size =
                Span::styled(format!("{:>SIZE_WIDTH$}  ", std::mem::take(&mut size)), theme.ink(theme::LIVE));
            lines.push(Line::from(vec!["  ".into(), size, Span::styled(words, style)]));
        }
    }
    lines
}
