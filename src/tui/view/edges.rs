//! The top and bottom lines.

use ratatui::prelude::*;

use crate::report::gpu;
use crate::tui::keys::{BINDINGS, Command};
use crate::tui::state::{Access, Page, Playback, State};
use crate::tui::theme;

pub fn header(area: Rect, buffer: &mut Buffer, state: &State) {
    let theme = state.theme;
    let mut left = vec![Span::styled("vramscope  ", theme.bold(theme::ACCENT))];
    let host = state.look.as_ref().map(|look| gpu::heading(&look.model.sample.host));
    left.extend(host.map(|host| Span::styled(host, theme.ink(theme::MUTED))));
    let left = Line::from(left);

    let playback = match state.playback {
        Playback::Running => "",
        Playback::Paused => ", paused",
        Playback::Ended => ", ended",
    };
    let (about, badge) = match &state.access {
        Access::Recording { name, note } => {
            (format!(" {} ", note.as_ref().unwrap_or(name)), format!(" recording{playback} "))
        }
        Access::ReadOnly => (String::new(), format!(" read-only{playback} ")),
        Access::Full if playback.is_empty() => Default::default(),
        Access::Full => (String::new(), " paused ".into()),
    };
    let mut right = Line::from(vec![
        Span::styled(about, theme.ink(theme::WARNING)),
        Span::styled(badge, theme.bold(theme::WARNING).reversed()),
    ]);
    if left.width() + right.width() > area.width.into() {
        right.spans.remove(0);
    }
    left.render(area, buffer);
    right.right_aligned().render(area, buffer);
}

pub fn footer(area: Rect, buffer: &mut Buffer, state: &State, wants_legend: bool) {
    let is_recording = matches!(state.access, Access::Recording { .. });
    let applies = |command: Command| match command {
        Command::Empty | Command::Kill => state.access == Access::Full,
        Command::Holders => !is_recording,
        Command::Details => state.page == Page::Overview,
        Command::Back => state.page != Page::Overview,
        Command::Pause | Command::Seek(_) => is_recording,
        _ => true,
    };
    let hints = BINDINGS
        .iter()
        .filter(|binding| applies(binding.command()))
        .filter_map(|binding| Some((binding.label, binding.hint?)));
    let mut hints: Vec<_> = hints.collect();
    // Help and quit come last, and are the last to be dropped.
    while hints.len() > 2
        && hints.iter().map(|(key, hint)| key.len() + hint.len() + 4).sum::<usize>()
            > usize::from(area.width) + 3
    {
        hints.remove(hints.len() - 3);
    }
    let (hints, legend) = (super::dialog::key_hints(state.theme, &hints), super::gpus::legend(state.theme));
    if wants_legend && hints.width() + legend.width() <= area.width.into() {
        legend.right_aligned().render(area, buffer);
    }
    hints.render(area, buffer);
}
