//! Turns an event into new state, and perhaps an effect for the loop to carry out. No I/O.

use std::sync::Arc;

use crossterm::event::{Event as Input, KeyCode, KeyEvent, KeyEventKind};

use super::Ending;
use super::feed::Control;
use super::keys::{self, Command};
use super::state::{Access, Dialog, Mode, Page, Playback, State, Tone};
use super::trends::Trends;
use super::work::Task;
use crate::collect::NoDriver;
use crate::collect::recording::Fault;
use crate::diagnose::{Kind, Look};
use crate::model::Row;
use crate::sample::Pid;

pub enum Event {
    Input(Input),
    Look(Arc<Look>),
    /// The task with this ticket has something to show.
    Finished(u64, Mode),
    /// The looks that follow start earlier in the recording.
    Rewound,
    RecordingEnded(Option<Fault>),
    NoDriver(NoDriver),
    Suspend,
    Quit,
}

#[derive(Debug)]
pub enum Effect {
    Work(u64, Task),
    Steer(Control),
    Suspend,
    Repaint,
    Quit,
}

pub fn update(state: &mut State, event: Event) -> Option<Effect> {
    match event {
        Event::Input(Input::Key(key)) if key.kind != KeyEventKind::Release => return press(state, key),
        Event::Input(_) => {}
        Event::Look(look) => {
            let is_recording = matches!(state.access, Access::Recording { .. });
            if is_recording || state.playback != Playback::Paused {
                state.trends.note(&look.model);
                state.show(look);
            }
        }
        Event::Finished(ticket, mode) => {
            if ticket == state.ticket && matches!(state.mode, Mode::Busy { .. }) {
                state.mode = mode;
                return Some(Effect::Steer(Control::Refresh));
            }
        }
        Event::Rewound => {
            state.trends = Trends::default();
            if state.playback == Playback::Ended {
                state.playback = Playback::Running;
            }
        }
        Event::RecordingEnded(fault) => {
            if state.playback == Playback::Running {
                state.playback = Playback::Ended;
            }
            if let Some(fault) = fault {
                notify(state, "Recording", format!("The recording {fault}."));
                state.ending = Ending::Faulty(fault);
            }
        }
        Event::NoDriver(no_driver) => {
            state.ending = Ending::NoDriver(no_driver);
            return Some(Effect::Quit);
        }
        Event::Suspend => return Some(Effect::Suspend),
        Event::Quit => return Some(Effect::Quit),
    }
    None
}

fn notify(state: &mut State, title: &'static str, message: String) {
    state.mode = Mode::Dialog(Box::new(Dialog::notice(title, Tone::Bad, vec![message])));
}

fn press(state: &mut State, key: KeyEvent) -> Option<Effect> {
    if let Some(command) = keys::control(key) {
        return obey(state, command);
    }
    let code = keys::plain(key)?;
    let command = keys::command(code);
    match (&mut state.mode, command) {
        (Mode::Table, _) => return obey(state, command?),
        (Mode::Help { scroll }, Some(Command::Move(by))) => {
            *scroll = scroll.saturating_add_signed(by.clamp(-40, 40) as i16).min(40)
        }
        (Mode::Busy { can_leave, .. }, _)
            if !*can_leave || !matches!(code, KeyCode::Esc | KeyCode::Char('q' | 'n')) => {}
        (Mode::Holders(page), Some(Command::Move(by))) => {
            page.cursor =
                page.cursor.saturating_add_signed(by).min(page.report.holders.len().saturating_sub(1));
        }
        (Mode::Holders(page), _) if matches!(code, KeyCode::Enter | KeyCode::Char(' ')) => {
            if !page.expanded.remove(&page.cursor) {
                page.expanded.insert(page.cursor);
            }
        }
        (Mode::Holders(page), _) if code == KeyCode::Char('g') => {
            let task = Task::Holders { look: Arc::clone(&page.look), pid: page.pid, garbage: true };
            return Some(start(state, task));
        }
        (Mode::Dialog(dialog), Some(Command::Move(by))) if dialog.listing.len() > 1 => {
            dialog.scroll = dialog.scroll.saturating_add_signed(by).min(dialog.listing.len() - 1);
        }
        (Mode::Dialog(dialog), _) => {
            // Only an explicit yes is one. Every other key closes the dialog.
            let task = match code {
                KeyCode::Char('y' | 'Y') => dialog.on_yes.take(),
                KeyCode::Char('l' | 'L') => dialog.on_launcher.take(),
                _ => None,
            };
            state.mode = Mode::Table;
            return Some(start(state, task?));
        }
        _ => state.mode = Mode::Table,
    }
    None
}

fn obey(state: &mut State, command: Command) -> Option<Effect> {
    match command {
        Command::Move(by) => {
            state.cursor = state.cursor.saturating_add_signed(by).min(state.order.len().saturating_sub(1));
            state.has_chosen = true;
        }
        Command::Empty | Command::Kill | Command::Holders => return propose(state, command),
        Command::Details if state.page == Page::Overview && state.selected().is_some() => {
            (state.page, state.has_chosen) = (Page::Details, true);
        }
        Command::Details | Command::Back => state.page = Page::Overview,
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
    None
}

/// The first half of an action, which changes nothing and ends in a question.
fn propose(state: &mut State, command: Command) -> Option<Effect> {
    let refusal = match state.access {
        Access::Full => None,
        Access::ReadOnly if command == Command::Holders => None,
        Access::ReadOnly => Some("Actions are off, because vramscope was started with --readonly."),
        Access::Recording { .. } => {
            Some("This is a recording, so it has no actions. Its processes are not on this machine.")
        }
    };
    if let Some(refusal) = refusal {
        notify(state, "No actions", refusal.into());
        return None;
    }
    let (look, row) = (Arc::clone(state.look.as_ref()?), state.selected()?);
    let task = match command {
        Command::Kill => Task::PlanKill(Arc::clone(&look), victims(&look, row)),
        Command::Holders => Task::Holders { look, pid: row.pid, garbage: false },
        _ => Task::Predict(look, vec![row.pid]),
    };
    Some(start(state, task))
}

/// For an orphan its whole family, since ending part of one may return nothing.
fn victims(look: &Look, row: &Row) -> Vec<Pid> {
    let family =
        look.findings_on(row).find(|finding| finding.kind == Kind::Orphan && !finding.pids.is_empty());
    family.map_or(vec![row.pid], |finding| finding.pids.clone())
}

fn start(state: &mut State, task: Task) -> Effect {
    let (doing, can_leave) = match task {
        Task::Predict(..) => ("Asking the job what it would return", true),
        Task::PlanKill(..) => ("Checking who holds the memory", true),
        Task::Holders { .. } => ("Asking the job what holds its memory", true),
        Task::Empty(..) => ("Emptying the cache", false),
        Task::Kill(_) => ("Waiting for the memory to come back", false),
    };
    state.mode = Mode::Busy { doing, can_leave };
    state.ticket += 1;
    Effect::Work(state.ticket, task)
}
