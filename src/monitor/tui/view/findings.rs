//! The findings, in plain sentences.

use ratatui::prelude::*;

use super::widgets::{put, section, wrap};
use crate::monitor::model::{Finding, GrowingPart, Kind, Look, Severity};
use crate::monitor::text::count;
use crate::monitor::tui::state::{Access, State};
use crate::monitor::tui::theme::{self, Theme};

/// Problems come before notes. Among each, those about the selected row come first, to be read on a small screen.
fn in_order<'a>(look: &'a Look, state: &'a State) -> Vec<&'a Finding> {
    let selected = state.selected().map(|row| (row.pid, row.gpu));
    let mut findings: Vec<&Finding> = state.table.selection.findings(look).collect();
    findings
        .sort_by_key(|finding| (finding.severity, !selected.is_some_and(|key| finding.rows.contains(&key))));
    findings
}

pub fn lines(look: &Look, state: &State, width: u16) -> Vec<Line<'static>> {
    in_order(look, state)
        .into_iter()
        .take(64)
        .flat_map(|finding| paragraph(state.theme, finding, width))
        .collect()
}

/// The key that answers a finding, and the row on which to press it.
fn answer(state: &State, finding: &Finding) -> Option<String> {
    let &(pid, _) = finding.rows.first()?;
    let is_of_live = finding.growth.as_ref().is_some_and(|growth| growth.part == GrowingPart::Live);
    let key = match finding.kind {
        Kind::Orphan if !finding.pids.is_empty() && state.access == Access::Full => "K",
        Kind::Crowded | Kind::IdleCache if state.access == Access::Full => "E",
        Kind::Growing if (is_of_live || finding.grows_in.is_some()) && !state.is_recording() => "w",
        _ => "Enter",
    };
    Some(format!(" {key} on {pid} "))
}

pub fn paragraph(theme: Theme, finding: &Finding, width: u16) -> Vec<Line<'static>> {
    let mut mark = match finding.severity {
        Severity::Problem => Span::styled("! ", theme.bold(theme::BAD)),
        Severity::Note => Span::styled("· ", theme.bold(theme::WARNING)),
    };
    let mut lines = Vec::new();
    for (text, style) in
        [(&finding.evidence, Style::new()), (&finding.advice.to_string(), theme.ink(theme::MUTED))]
    {
        for line in wrap(text, width.saturating_sub(2)) {
            lines
                .push(Line::from(vec![std::mem::replace(&mut mark, "  ".into()), Span::styled(line, style)]));
        }
    }
    lines
}

pub fn draw(area: Rect, buffer: &mut Buffer, state: &State, look: &Look, lines: Vec<Line>) {
    let (theme, findings) = (state.theme, state.table.selection.findings(look));
    let problems = findings.clone().filter(|finding| finding.severity == Severity::Problem).count();
    let tallies = [(problems, "problem", theme::BAD), (findings.count() - problems, "note", theme::WARNING)];
    let tallies = tallies.into_iter().filter(|&(number, ..)| number > 0);
    let tallies = tallies
        .map(|(number, noun, color)| Span::styled(format!(" {} ", count(number, noun)), theme.ink(color)));
    let key = in_order(look, state).first().and_then(|finding| answer(state, finding));
    let aside =
        key.map(|key| Span::styled(key, theme.bold(theme::ACCENT))).into_iter().chain(tallies).collect();
    let area = section(area, buffer, theme, "Findings", aside);
    put(&lines, area, buffer);
}
