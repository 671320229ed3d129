//! The top and bottom lines.

use ratatui::prelude::*;

use super::{dialog, gpus};
use crate::monitor::output::gpu;
use crate::monitor::text::count;
use crate::monitor::tui::keys::{BINDINGS, Command};
use crate::monitor::tui::state::{Access, Mode, Page, Playback, State};
use crate::monitor::tui::theme;

pub fn header(area: Rect, buffer: &mut Buffer, state: &State) {
    let (theme, host) = (state.theme, state.look.as_ref().map(|look| &look.model.sample.host));
    let target = state.connection.as_ref().map(|connection| format!("{}  ", connection.target));
    let left = Line::from(vec![
        Span::styled(target.unwrap_or("vramscope  ".into()), theme.bold(theme::ACCENT)),
        Span::styled(host.map(gpu::heading).unwrap_or_default(), theme.ink(theme::MUTED)),
    ]);
    let (about, kind) = match &state.access {
        Access::Recording { name, note, .. } => {
            (format!("  {} ", note.as_ref().unwrap_or(name)), Some("recording"))
        }
        Access::ReadOnly => (" ".into(), Some("read-only")),
        Access::Full => (String::new(), None),
    };
    let playback = match state.playback {
        Playback::Running => None,
        Playback::Paused => Some("paused"),
        Playback::Ended => Some("ended"),
    };
    let lateness = host.and(state.connection.as_ref()).and_then(|connection| connection.trouble.as_deref());
    let badge = [kind, playback, lateness].into_iter().flatten().collect::<Vec<_>>().join(", ");
    let mut right = Line::from(vec![
        Span::styled(host.map(gpu::host_load).unwrap_or_default(), theme.ink(theme::MUTED)),
        Span::styled(about, theme.ink(theme::WARNING)),
    ]);
    right.extend(
        (!badge.is_empty())
            .then(|| Span::styled(format!(" {badge} "), theme.bold(theme::WARNING).reversed())),
    );
    // The badge is the last to go.
    for place in [0, 1] {
        if left.width() + right.width() >= area.width.into() {
            right.spans[place] = Span::default();
        }
    }
    left.render(area, buffer);
    right.right_aligned().render(area, buffer);
}

pub fn footer(area: Rect, buffer: &mut Buffer, state: &State, wants_legend: bool) {
    let (theme, table) = (state.theme, &state.table);
    let mut line = Line::default();
    if matches!(state.mode, Mode::Filter) {
        line.extend([
            Span::styled("/", theme.bold(theme::ACCENT)),
            table.filter.clone().into(),
            " ".reversed(),
            "   ".into(),
        ]);
        line.extend(dialog::key_hints(theme, &[("Enter", "keep"), ("Esc", "clear")]));
        return line.render(area, buffer);
    }
    let filter = (!table.filter.is_empty()).then(|| format!("/{}", table.filter));
    let tags = (!table.tagged.is_empty()).then(|| count(table.tagged.len(), "tag"));
    for status in [filter, tags].into_iter().flatten() {
        line.extend([
            Span::styled(format!(" {status} "), theme.bold(theme::WARNING).reversed()),
            "  ".into(),
        ]);
    }

    let applies = |command: Command| match command {
        Command::Act(action) if action.only_looks() => state.can_answer(action),
        Command::Act(_) => state.access == Access::Full,
        Command::Details | Command::Filter | Command::Tree | Command::Gpus => state.page == Page::Overview,
        Command::Back => state.page != Page::Overview || !line.spans.is_empty() || state.connection.is_some(),
        Command::Pause | Command::Seek(_) => state.is_recording(),
        _ => true,
    };
    let bindings = BINDINGS.iter().filter(|binding| applies(binding.command()));
    let mut hints: Vec<_> = bindings.filter_map(|binding| Some((binding.label, binding.hint?))).collect();
    // Help and quit come last, and are the last to be dropped.
    let room = usize::from(area.width) + dialog::HINT_GAP.len();
    while hints.len() > 2 && line.width() + dialog::key_hints(theme, &hints).width() > room {
        hints.remove(hints.len() - 3);
    }
    line.extend(dialog::key_hints(theme, &hints));
    let legend = gpus::legend(theme);
    if wants_legend && line.width() + legend.width() <= area.width.into() {
        legend.right_aligned().render(area, buffer);
    }
    line.render(area, buffer);
}
