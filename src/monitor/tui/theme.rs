//! Colours. They are middle tones, which read on both light and dark backgrounds.

use ratatui::style::{Color, Modifier, Style};

#[derive(Clone, Copy, Debug)]
pub struct Theme {
    pub has_color: bool,
    pub is_ascii: bool,
}

pub const ACCENT: Color = Color::Indexed(38);
pub const GOOD: Color = Color::Indexed(72);
pub const WARNING: Color = Color::Indexed(172);
pub const BAD: Color = Color::Indexed(167);
pub const MUTED: Color = Color::Indexed(245);
pub const FAINT: Color = Color::Indexed(240);
pub const ACTIVITY: Color = Color::Indexed(60);
pub const LIVE: Color = Color::Indexed(32);
pub const RELEASABLE: Color = GOOD;
pub const OTHER: Color = Color::Indexed(140);
/// In the order of `Stack::parts`.
pub const PARTS: [Color; 6] = [LIVE, RELEASABLE, WARNING, OTHER, BAD, MUTED];

impl Theme {
    pub fn from_environment(is_ascii: bool) -> Self {
        Self { is_ascii, has_color: std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()) }
    }

    pub fn ink(self, color: Color) -> Style {
        if self.has_color { Style::new().fg(color) } else { Style::new() }
    }

    pub fn bold(self, color: Color) -> Style {
        self.ink(color).add_modifier(Modifier::BOLD)
    }

    /// Both colours are set, so that it does not depend on the terminal's own.
    pub fn selected(self) -> Style {
        if self.has_color {
            Style::new().fg(Color::Indexed(231)).bg(Color::Indexed(24))
        } else {
            Style::new().add_modifier(Modifier::REVERSED)
        }
    }

    /// Faint if there is no value.
    pub fn reading(self, value: Option<u32>) -> Style {
        if value.is_some() { Style::new() } else { self.ink(FAINT) }
    }

    /// Plain below `warning`, and then in ever stronger colour.
    pub fn level(self, value: Option<u32>, warning: u32, bad: u32) -> Style {
        match value {
            Some(value) if value >= bad => self.ink(BAD),
            Some(value) if value >= warning => self.ink(WARNING),
            _ => self.reading(value),
        }
    }
}
