//! What keys and the mouse do in each mode. No I/O.

use std::sync::Arc;

use crossterm::event::{KeyCode, KeyEvent, MouseButton, MouseEvent, MouseEventKind};

use super::feed::Control;
use super::keys::{self, Command};
use super::state::{Access, Effect, Mode, Page, Playback, State};
use super::table::Line;
use super::work::Task;
use crate::action::kill::{Manner, SIGNALS, TERM};
use crate::diagnose::{Kind, Look};
use crate::report::columns::Column;
use crate::sample::Pid;
use crate::text::Text;

/// No page is longer, and no command wider.
const MOST_SCROLL: usize = 60;
const MOST_SHIFT: usize = 16 << 10;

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
                None => {
                    if let Some(&(column, _)) =
                        hits.column_ends.iter().find(|(_, end)| usize::from(mouse.column) < *end)
                    {
                        state.table.is_reversed = state.table.sort == column && !state.table.is_reversed;
                        state.table.sort = column;
                        state.arrange();
                    }
                }
            }
        }
        _ => {}
    }
}

fn scroll(state: &mut State, by: isize) {
    match &mut state.mode {
        Mode::Table | Mode::Filter => match &mut state.page {
            Page::Gpus { first } => *first = moved(*first, by, state.trends.gpus.len()),
            _ => state.choose(state.table.cursor.saturating_add_signed(by)),
        },
        Mode::Help { scroll } => *scroll = moved(*scroll, by, MOST_SCROLL),
        Mode::Holders(page) => page.cursor = moved(page.cursor, by, page.report.holders.len()),
        Mode::Dialog(dialog) => dialog.scroll = moved(dialog.scroll, by, dialog.listing.len()),
        Mode::Signals { cursor, .. } => *cursor = moved(*cursor, by, SIGNALS.len()),
        Mode::Busy { .. } => {}
    }
}

fn edit_filter(state: &mut State, code: KeyCode) {
    match code {
        KeyCode::Char(typed) => state.table.filter += &Text::from(typed.to_string()),
        KeyCode::Backspace => state
            .table
            .filter
            .truncate(state.table.filter.char_indices().last().map_or(0, |(place, _)| place)),
        KeyCode::Esc => (state.table.filter, state.mode) = (String::new(), Mode::Table),
        _ => state.mode = Mode::Table,
    }
    state.arrange();
}

/// A key in a dialog or an overlay. Any that it has no use for closes it.
fn answer(state: &mut State, code: KeyCode, command: Option<Command>) -> Option<Effect> {
    let task = match (&mut state.mode, code, command) {
        (Mode::Busy { can_leave, .. }, ..)
            if !*can_leave || !matches!(code, KeyCode::Esc | KeyCode::Char('q' | 'n')) =>
        {
            return None;
        }
        (Mode::Holders(page), KeyCode::Enter | KeyCode::Char(' '), _) => {
            if !page.expanded.remove(&page.cursor) {
                page.expanded.insert(page.cursor);
            }
            return None;
        }
        (Mode::Holders(page), KeyCode::Char('g'), _) => {
            Some(Task::Holders { look: Arc::clone(&page.look), pid: page.pid, garbage: true })
        }
        (Mode::Dialog(dialog), _, Some(Command::Shift(by))) => {
            dialog.shift = moved(dialog.shift, by, MOST_SHIFT);
            return None;
        }
        // Only an explicit yes is one.
        (Mode::Dialog(dialog), KeyCode::Char('y' | 'Y'), _) => dialog.on_yes.take(),
        (Mode::Dialog(dialog), KeyCode::Char('l' | 'L'), _) => dialog.on_launcher.take(),
        (Mode::Signals { look, pids, cursor }, KeyCode::Enter, _) => {
            Some(Task::PlanKill(Arc::clone(look), pids.clone(), Manner::Only(&SIGNALS[*cursor])))
        }
        _ => None,
    };
    state.mode = Mode::Table;
    Some(start(state, task?))
}

fn obey(state: &mut State, command: Command) -> Option<Effect> {
    let table = &mut state.table;
    match command {
        Command::Move(by) => scroll(state, by),
        Command::Shift(by) => table.shift = moved(table.shift, by, MOST_SHIFT),
        Command::Sort(by) => (table.sort, table.is_reversed) = (Column::after(table.sort, by), false),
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
        Command::Empty
        | Command::Kill
        | Command::Terminate
        | Command::Signals
        | Command::Holders
        | Command::Environment => {
            return propose(state, command);
        }
        Command::Details if state.page == Page::Overview => {
            state.selected()?;
            state.choose(state.table.cursor);
            state.page = Page::Details;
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

/// The first half of an action, which changes nothing.
fn propose(state: &mut State, command: Command) -> Option<Effect> {
    let refusal = match state.access {
        Access::Full if std::mem::take(&mut state.table.has_lost_tags) => {
            Some("The tagged processes have gone from the table, so nothing was done.")
        }
        Access::Full => None,
        Access::ReadOnly if matches!(command, Command::Holders | Command::Environment) => None,
        Access::ReadOnly => Some("Actions are off, because vramscope was started with --readonly."),
        Access::Recording { .. } => {
            Some("This is a recording, so it has no actions. Its processes are not on this machine.")
        }
    };
    if let Some(refusal) = refusal {
        state.notify("No actions", refusal.into());
        return None;
    }
    // The page of GPUs shows no selection to act on.
    let line = state.table.selected().filter(|_| !matches!(state.page, Page::Gpus { .. }))?;
    let look = Arc::clone(state.look.as_ref()?);
    let targets = if state.page == Page::Details { vec![line] } else { state.table.targets(&look) };
    let pids_of = |each: &dyn Fn(&Line) -> Vec<Pid>| {
        Vec::from_iter(targets.iter().flat_map(|line| each(line)).collect::<std::collections::BTreeSet<_>>())
    };
    let pids = pids_of(&|line| victims(&look, line));
    let task = match command {
        Command::Kill => Task::PlanKill(look, pids, Manner::End),
        Command::Terminate => Task::PlanKill(look, pids, Manner::Only(&TERM)),
        Command::Signals => {
            state.mode = Mode::Signals { look, pids, cursor: 0 };
            return None;
        }
        Command::Holders => Task::Holders { pid: line.pid, look, garbage: false },
        Command::Environment => Task::Environment(Box::new(line.subject(&look).process?.clone())),
        _ => Task::Predict(look, pids_of(&|line| vec![line.pid])),
    };
    Some(start(state, task))
}

/// For an orphan its whole family, since ending part of one may return nothing.
fn victims(look: &Look, line: &Line) -> Vec<Pid> {
    let mut findings = line.subject(look).row.into_iter().flat_map(|row| look.findings_on(row));
    let family = findings.find(|finding| finding.kind == Kind::Orphan && !finding.pids.is_empty());
    family.map_or(vec![line.pid], |finding| finding.pids.clone())
}

fn start(state: &mut State, task: Task) -> Effect {
    let (doing, can_leave) = match task {
        Task::Predict(..) => ("Asking the job what it would return", true),
        Task::PlanKill(..) => ("Checking who holds the memory", true),
        Task::Holders { .. } => ("Asking the job what holds its memory", true),
        Task::Environment(_) => ("Reading its environment", true),
        Task::Empty(..) => ("Emptying the cache", false),
        Task::Kill(..) => ("Waiting to see what comes back", false),
    };
    state.mode = Mode::Busy { doing, can_leave };
    state.ticket += 1;
    Effect::Work(state.ticket, task)
}
