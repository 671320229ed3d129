//! What keys and the mouse do in each mode. No I/O.

use std::time::Duration;

use crossterm::event::{KeyCode, KeyEvent, MouseButton, MouseEvent, MouseEventKind};

use super::actions;
use super::keys::{self, Command};
use super::state::{Control, Effect, Mode, Page, Playback, State};
use crate::monitor::action::Action;
use crate::monitor::action::holders::Question;
use crate::monitor::action::jobs::Targets;
use crate::monitor::action::kill::{Manner, SIGNALS, Signal};
use crate::monitor::output::{holders, other};
use crate::monitor::text::Text;

/// No command is wider.
const MOST_SHIFT: usize = 16 << 10;
/// The time between the two looks that the holders page compares.
const GROWTH: Duration = Duration::from_secs(10);

fn moved(place: usize, by: isize, length: usize) -> usize {
    place.saturating_add_signed(by).min(length.saturating_sub(1))
}

pub fn press(state: &mut State, key: KeyEvent) -> Option<Effect> {
    if let Some(command) = keys::control(key) {
        return obey(state, command);
    }
    let code = keys::plain(key)?;
    match (&state.mode, keys::command(code)) {
        (Mode::Table, command) => obey(state, command?),
        (Mode::Filter, _) => {
            edit_filter(state, code);
            None
        }
        (_, Some(Command::Move(by))) => {
            scroll(state, by);
            None
        }
        (_, command) => answer(state, code, command),
    }
}

pub fn point(state: &mut State, mouse: MouseEvent) {
    let hits = &state.hits;
    let is_on_table =
        matches!(state.mode, Mode::Table) && hits.table.contains((mouse.column, mouse.row).into());
    match mouse.kind {
        MouseEventKind::ScrollUp => scroll(state, -1),
        MouseEventKind::ScrollDown => scroll(state, 1),
        MouseEventKind::Down(MouseButton::Left) if is_on_table => {
            match usize::from(mouse.row - hits.table.y).checked_sub(1) {
                Some(offset) => state.choose(hits.first + offset),
                None => sort_by_heading(state, mouse.column.into()),
            }
        }
        _ => {}
    }
}

/// A second click on the same heading reverses the order.
fn sort_by_heading(state: &mut State, x: usize) {
    let Some(&(column, _)) = state.hits.column_ends.iter().find(|&&(_, end)| x < end) else { return };
    state.table.is_reversed = state.table.sort == column && !state.table.is_reversed;
    state.table.sort = column;
    state.arrange();
}

fn scroll(state: &mut State, by: isize) {
    match &mut state.mode {
        Mode::Table | Mode::Filter => match &mut state.page {
            Page::Gpus { first } => *first = moved(*first, by, state.trends.gpus.len()),
            _ => state.choose(state.table.cursor.saturating_add_signed(by)),
        },
        Mode::Help { scroll } => *scroll = scroll.saturating_add_signed(by),
        Mode::Holders(page) => {
            // Beyond the rows of live memory, the cursor only scrolls.
            let holdings = &page.groups[page.shown].1;
            let rows = holdings.live.as_ref().map_or(0, holders::listed);
            page.cursor = moved(page.cursor, by, rows + 2 * other::entries(holdings, usize::MAX, true).len())
        }
        Mode::Dialog(dialog) => dialog.scroll = dialog.scroll.saturating_add_signed(by),
        Mode::Signals { cursor, .. } => *cursor = moved(*cursor, by, SIGNALS.len()),
        Mode::Busy { .. } | Mode::Watching { .. } => {}
    }
}

fn edit_filter(state: &mut State, code: KeyCode) {
    match code {
        KeyCode::Char(typed) => state.table.filter += &Text::from(typed.to_string()),
        KeyCode::Backspace => _ = state.table.filter.pop(),
        KeyCode::Esc => (state.table.filter, state.mode) = (String::new(), Mode::Table),
        _ => state.mode = Mode::Table,
    }
    state.arrange();
}

/// A key in a dialog or an overlay. Any that it has no use for closes it.
fn answer(state: &mut State, code: KeyCode, command: Option<Command>) -> Option<Effect> {
    let again = state.request.as_ref().map(|request| (request.action, request.targets.clone()));
    let next = match (&mut state.mode, code, command) {
        (Mode::Busy { can_leave: false, .. }, ..) => return None,
        (mode, ..) if mode.awaits_reply() && !matches!(code, KeyCode::Esc | KeyCode::Char('q' | 'n')) => {
            return None;
        }
        (Mode::Holders(page), KeyCode::Enter | KeyCode::Char(' '), _) => {
            if !page.expanded.remove(&page.cursor) {
                page.expanded.insert(page.cursor);
            }
            return None;
        }
        (Mode::Holders(page), KeyCode::Tab, _) => {
            (page.shown, page.cursor, page.expanded) =
                ((page.shown + 1) % page.groups.len(), 0, Default::default());
            return None;
        }
        (Mode::Holders(_), KeyCode::Char(key @ ('g' | 'r' | 'l')), _) => {
            let growth = Question::Growth { over: GROWTH, lines: key == 'l' };
            again.map(|(_, targets)| {
                (Action::Holders(if key == 'g' { Question::WithGarbage } else { growth }), targets)
            })
        }
        (Mode::Holders(_), _, Some(Command::Act(Action::Tidy))) => {
            again.map(|(_, targets)| (Action::Tidy, targets))
        }
        (Mode::Dialog(dialog), _, Some(Command::Shift(by))) => {
            dialog.shift = moved(dialog.shift, by, MOST_SHIFT);
            return None;
        }
        // Only an explicit yes is one.
        (Mode::Dialog(dialog), KeyCode::Char('y' | 'Y'), _) if let Some((action, token)) = dialog.on_yes => {
            return Some(state.commit(action, token));
        }
        (Mode::Dialog(dialog), KeyCode::Char('l' | 'L'), _) => {
            again.zip(dialog.launcher).map(|((action, _), launcher)| (action, Targets::Seen(vec![launcher])))
        }
        (Mode::Signals { targets, cursor }, KeyCode::Enter, _) => {
            Some((Action::Kill(Manner::Only(SIGNALS[*cursor].0)), targets.clone()))
        }
        _ => None,
    };
    state.mode = Mode::Table;
    next.map(|(action, targets)| state.plan(action, targets))
}

fn obey(state: &mut State, command: Command) -> Option<Effect> {
    let table = &mut state.table;
    match command {
        Command::Move(by) => scroll(state, by),
        Command::Shift(by) => table.shift = moved(table.shift, by, MOST_SHIFT),
        Command::Sort(by) => (table.sort, table.is_reversed) = (table.sort.after(by), false),
        Command::Reverse => table.is_reversed ^= true,
        Command::Tag => {
            let tag = table.selected()?.tag(state.look.as_ref()?);
            table.has_lost_tags = false;
            if !table.tagged.remove(&tag) {
                table.tagged.insert(tag);
            }
            scroll(state, 1);
        }
        Command::Filter => (state.mode, state.page) = (Mode::Filter, Page::Overview),
        Command::Tree => {
            table.is_tree ^= true;
            state.arrange();
            return Some(Effect::Steer(Control::Workers(state.table.is_tree)));
        }
        Command::Act(action) => {
            return actions::targets(state, action).map(|targets| state.plan(action, targets));
        }
        Command::Signals => {
            let targets = actions::targets(state, Action::Kill(Manner::Only(Signal::Term)))?;
            state.mode = Mode::Signals { targets, cursor: 0 };
        }
        Command::Details if state.page == Page::Overview => {
            state.selected()?;
            state.choose(state.table.cursor);
            state.page = Page::Details;
            return state.ask_for_kinds();
        }
        Command::Gpus if state.page == Page::Overview => state.page = Page::Gpus { first: 0 },
        Command::Back if state.page == Page::Overview && table.tagged.is_empty() => table.filter.clear(),
        Command::Back if state.page == Page::Overview => table.tagged.clear(),
        Command::Details | Command::Gpus | Command::Back => state.page = Page::Overview,
        Command::Pause if state.playback != Playback::Ended => {
            let pauses = state.playback == Playback::Running;
            state.playback = if pauses { Playback::Paused } else { Playback::Running };
            return Some(Effect::Steer(Control::Pause(pauses)));
        }
        Command::Pause => {}
        Command::Seek(by) => return Some(Effect::Steer(Control::Seek(by))),
        Command::Help => state.mode = Mode::Help { scroll: 0 },
        Command::Quit => return Some(Effect::Quit),
        Command::Suspend => return Some(Effect::Suspend),
        Command::Repaint => return Some(Effect::Repaint),
    }
    if matches!(command, Command::Sort(_) | Command::Reverse | Command::Back) {
        state.arrange();
    }
    None
}
