//! The findings, in plain sentences.

use ratatui::prelude::*;
use ratatui::widgets::Paragraph;

use super::widgets::{section, wrap};
use crate::monitor::model::{Finding, Look, Severity};
use crate::monitor::text::count;
use crate::monitor::tui::state::State;
use crate::monitor::tui::theme::{self, Theme};

/// Those about the selected row come first, so that any finding can be read on a small screen.
pub fn lines(look: &Look, state: &State, width: u16) -> Vec<Line<'static>> {
    let selected = state.selected().map(|row| (row.pid, row.gpu));
    let mut findings: Vec<&Finding> = state.table.selection.findings(look).collect();
    findings.sort_by_key(|finding| !selected.is_some_and(|key| finding.rows.contains(&key)));
    findings.into_iter().take(64).flat_map(|finding| paragraph(state.theme, finding, width)).collect()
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
    let aside = tallies
        .map(|(number, noun, color)| Span::styled(format!(" {} ", count(number, noun)), theme.ink(color)))
        .collect();
    let area = section(area, buffer, theme, "Findings", aside);
    Paragraph::new(lines).render(area, buffer);
}
