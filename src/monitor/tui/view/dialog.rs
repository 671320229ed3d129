//! Boxes over the table: questions, results, and a note that something is under way.

use ratatui::prelude::*;
use ratatui::widgets::{Block, BorderType, Clear, Padding, Paragraph};

use super::widgets::wrap;
use crate::monitor::action::kill::SIGNALS;
use crate::monitor::text::clip;
use crate::monitor::tui::state::{Dialog, Tone};
use crate::monitor::tui::theme::{self, Theme};

const WIDTH: u16 = 84;
/// The border and the padding, across and down.
const FRAME: Size = Size::new(6, 4);
/// What follows each key's hint.
pub const HINT_GAP: &str = "   ";

pub fn key_hints(theme: Theme, hints: &[(&'static str, &'static str)]) -> Line<'static> {
    let hint = |&(key, meaning): &(&'static str, &str)| {
        [
            Span::styled(key, theme.bold(theme::ACCENT)),
            Span::styled(format!(" {meaning}{HINT_GAP}"), theme.ink(theme::MUTED)),
        ]
    };
    hints.iter().flat_map(hint).collect()
}

/// The room inside a box of this outer width, at its tallest.
pub fn room(screen: Rect, width: u16) -> Size {
    Size::new(width.min(screen.width).saturating_sub(FRAME.width), screen.height.saturating_sub(FRAME.height))
}

/// Draws an empty box in the middle of the screen, and returns its inside.
pub fn open(screen: Rect, buffer: &mut Buffer, inside: Size, title: Span, mut keys: Line) -> Rect {
    let (width, height) = (inside.width + FRAME.width, inside.height.saturating_add(FRAME.height));
    let area = screen.centered(Constraint::Length(width), Constraint::Length(height));
    if !keys.spans.is_empty() {
        keys.spans.insert(0, HINT_GAP.into());
    }
    let block = Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(title.style.not_bold())
        .padding(Padding::symmetric(2, 1));
    let block =
        block.title(Span::styled(format!(" {} ", title.content), title.style)).title_bottom(keys.centered());
    let inner = block.inner(area);
    Clear.render(area, buffer);
    block.render(area, buffer);
    inner
}

pub fn busy(screen: Rect, buffer: &mut Buffer, theme: Theme, doing: &str, can_leave: bool) {
    let keys = key_hints(theme, if can_leave { &[("Esc", "cancel")] } else { &[] });
    let title = Span::styled("Working", theme.bold(theme::ACCENT));
    let inner = open(screen, buffer, Size::new(doing.len() as u16 + 1, 1), title, keys);
    Line::from(format!("{doing}…")).render(inner, buffer);
}

pub fn signals(screen: Rect, buffer: &mut Buffer, theme: Theme, cursor: usize) {
    let line = |place: usize| {
        let text = format!("{:<6}{:<36}", SIGNALS[place].0, SIGNALS[place].2);
        Line::styled(text, if place == cursor { theme.selected() } else { Style::new() })
    };
    let (title, keys) = (
        Span::styled("Signal", theme.bold(theme::ACCENT)),
        key_hints(theme, &[("Enter", "choose"), ("Esc", "cancel")]),
    );
    let inner = open(screen, buffer, Size::new(42, SIGNALS.len() as u16), title, keys);
    Paragraph::new((0..SIGNALS.len()).map(line).collect::<Vec<_>>()).render(inner, buffer);
}

/// Returns how far its listing can scroll.
pub fn draw(screen: Rect, buffer: &mut Buffer, theme: Theme, dialog: &Dialog) -> usize {
    let room = room(screen, WIDTH);
    let mut prose: Vec<Line> = Vec::new();
    for (place, text) in dialog.lines.iter().enumerate() {
        let is_question = dialog.on_yes.is_some() && place + 1 == dialog.lines.len();
        let style = if is_question { Style::new().bold() } else { Style::new() };
        prose.extend(wrap(text, room.width).into_iter().map(|line| Line::styled(line, style)));
    }
    let fits = usize::from(room.height).saturating_sub(prose.len() + 1).max(1);
    let hidden = dialog.listing.len().saturating_sub(fits);
    let first = dialog.scroll.min(hidden);
    let mut lines: Vec<Line> = dialog
        .listing
        .iter()
        .skip(first)
        .take(fits)
        .map(|line| clip(&line.chars().skip(dialog.shift).collect::<String>(), room.width.into()).into())
        .collect();
    if hidden > 0 {
        let more = format!(
            "{} to {} of {}; the arrows show the rest",
            first + 1,
            first + fits,
            dialog.listing.len()
        );
        lines.push(Line::styled(more, theme.ink(theme::WARNING)));
    } else if !lines.is_empty() {
        lines.push(Line::default());
    }
    lines.extend(prose);

    let hints: &[_] = match (&dialog.on_yes, &dialog.launcher) {
        (None, _) => &[("any key", "closes")],
        (Some(_), None) => &[("y", "yes"), ("n", "no")],
        (Some(_), Some(_)) => &[("y", "yes"), ("L", "the launcher instead"), ("n", "no")],
    };
    let color = match dialog.tone {
        Tone::Plain => theme::ACCENT,
        Tone::Good => theme::GOOD,
        Tone::Bad => theme::BAD,
    };
    let inside = Size::new(room.width, u16::try_from(lines.len()).unwrap_or(u16::MAX));
    let inner =
        open(screen, buffer, inside, Span::styled(&dialog.title, theme.bold(color)), key_hints(theme, hints));
    Paragraph::new(lines).render(inner, buffer);
    hidden
}
