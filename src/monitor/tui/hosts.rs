//! The screen of several hosts: an overview, from which each host's usual screen opens. No I/O.
//!
//! Each host has a whole `State` of its own, so that Enter opens the usual screen with its history, and a
//! tag, a question or an answer can never pass from one host to another.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossterm::event::{Event as Input, KeyEventKind, MouseButton, MouseEventKind};

use crate::monitor::model::Look;
use crate::monitor::output::hosts::aliases::{self, Machine};
use crate::monitor::output::hosts::{self, Lead, Summary};
use crate::monitor::output::selection::Selection;
use crate::monitor::text::Text;
use crate::monitor::tui::keys::{self, Command, HostsCommand};
use crate::monitor::tui::state::{Connection, Effect, Ending, Hits, Mode, Page, Playback, State};
use crate::monitor::tui::theme::Theme;
use crate::monitor::tui::update::{self, Event};
use crate::monitor::units::span;

pub struct Hosts {
    pub theme: Theme,
    pub selection: Selection,
    pub list: Vec<Host>,
    pub tab: Tab,
    /// A line of the tab, below its heading.
    pub cursor: usize,
    /// The host whose own screen is shown.
    pub open: Option<usize>,
    /// The scroll of the help, while it is shown.
    pub help: Option<usize>,
    hits: Hits,
}

pub struct Host {
    pub target: Text,
    pub screen: State,
    /// The latest, even while its screen is paused. `None` while it is not connected, or late.
    pub latest: Option<(Arc<Look>, Summary)>,
    pub notes: Vec<String>,
    /// Another name for the same GPUs, under which they are counted.
    pub same_as: Option<Text>,
    /// Its GPUs, for as long as it has figures.
    machine: Machine,
    /// When its last look came.
    heard: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tab {
    Hosts,
    Users,
    Jobs,
}

impl Host {
    /// Why it has no figures.
    pub fn trouble(&self) -> Option<&str> {
        self.screen.connection.as_ref()?.trouble.as_deref()
    }

    /// Its figures, unless they are counted under another name.
    pub fn counted(&self) -> Option<&(Arc<Look>, Summary)> {
        self.latest.as_ref().filter(|_| self.same_as.is_none())
    }

    fn set_trouble(&mut self, trouble: Option<String>) {
        self.screen.connection = Some(Connection { target: self.target.clone(), trouble });
    }
}

impl Hosts {
    /// The screen of this host or of a recording is open from the start, and has no overview behind it.
    pub fn new(screens: Vec<State>) -> Self {
        let (theme, selection) = (screens[0].theme, screens[0].table.selection.clone());
        let host = |screen: State| Host {
            target: screen
                .connection
                .as_ref()
                .map(|connection| connection.target.clone())
                .unwrap_or_default(),
            screen,
            latest: None,
            notes: Vec::new(),
            same_as: None,
            machine: Machine::default(),
            heard: Instant::now(),
        };
        let (open, list) =
            (screens[0].connection.is_none().then_some(0), screens.into_iter().map(host).collect());
        Self { theme, selection, list, tab: Tab::Hosts, cursor: 0, open, help: None, hits: Hits::default() }
    }

    pub fn are_remote(&self) -> bool {
        self.list[0].screen.connection.is_some()
    }

    pub fn ending(mut self) -> Ending {
        self.list.swap_remove(0).screen.ending
    }

    /// The users' or the jobs' table, with its heading. Each line has the host that Enter opens, if any.
    pub fn table(&self) -> Vec<(String, Option<Lead>)> {
        let latest =
            self.list.iter().enumerate().filter_map(|(place, host)| Some((place, &*host.counted()?.0)));
        let (looks, targets): (Vec<_>, Vec<_>) =
            (latest.collect(), self.list.iter().map(|host| &host.target).collect());
        match self.tab {
            Tab::Users => {
                hosts::users(&looks, &self.selection).into_iter().map(|line| (line, None)).collect()
            }
            _ => hosts::jobs(&looks, &targets, &self.selection),
        }
    }

    /// Returns what is to be done, with the host that it is for.
    pub fn update(&mut self, event: Event) -> Option<(usize, Effect)> {
        match (event, self.open) {
            (Event::Host(place, event), _) => Some((place, self.hear(place, *event)?)),
            (Event::Input(Input::Key(key)), _) if key.kind == KeyEventKind::Release => None,
            (Event::Input(Input::Key(key)), Some(place))
                if keys::plain(key).and_then(keys::command) == Some(Command::Back)
                    && self.are_remote()
                    && has_nothing_to_close(&self.list[place].screen) =>
            {
                (self.open, self.list[place].screen.playback) = (None, Playback::Running);
                None
            }
            (event, Some(place)) => Some((place, update::update(&mut self.list[place].screen, event)?)),
            (Event::Demand(effect), None) => Some((0, effect)),
            (Event::Input(input), None) => Some((0, self.obey(input)?)),
            (Event::Drawn(hits), None) => {
                self.help = self.help.map(|scroll| scroll.min(hits.most_scroll));
                self.hits = hits;
                None
            }
            _ => None,
        }
    }

    /// A host's figures leave the overview once they are this old.
    pub fn note_silences(&mut self, late: Duration) {
        for place in 0..self.list.len() {
            let time = self.list[place].heard.elapsed();
            if time > late && self.are_remote() {
                self.note_silence(place, time);
            }
        }
    }

    fn note_silence(&mut self, place: usize, time: Duration) {
        let host = &mut self.list[place];
        if host.screen.look.is_some() {
            host.latest = None;
            host.set_trouble(Some(format!("slow: no answer for {}", span(time.as_millis() as u64))));
            self.set_machine(place, Machine::default());
        }
    }

    fn set_machine(&mut self, place: usize, machine: Machine) {
        if self.list[place].machine != machine {
            self.list[place].machine = machine;
            let same_as = aliases::same_as(&Vec::from_iter(self.list.iter().map(|host| &host.machine)));
            for (place, other) in same_as.into_iter().enumerate() {
                self.list[place].same_as = other.map(|other| self.list[other].target.clone());
            }
        }
    }

    fn hear(&mut self, place: usize, event: Event) -> Option<Effect> {
        let (are_remote, host) = (self.are_remote(), &mut self.list[place]);
        match &event {
            Event::Look(look) if are_remote => {
                (host.latest, host.heard) =
                    (Some((Arc::clone(look), Summary::of(look, &self.selection))), Instant::now());
                host.set_trouble(None);
                self.set_machine(place, Machine::of(&look.model.sample));
            }
            Event::Notes(notes) => host.notes.clone_from(notes),
            Event::Lost(why) => {
                (host.latest, host.screen.look) = (None, None);
                host.set_trouble(Some(why.clone()));
                self.set_machine(place, Machine::default());
            }
            _ => {}
        }
        update::update(&mut self.list[place].screen, event)
    }

    fn obey(&mut self, input: Input) -> Option<Effect> {
        let command = match input {
            Input::Key(key) => match keys::control(key) {
                Some(Command::Suspend) => return Some(Effect::Suspend),
                Some(Command::Repaint) => return Some(Effect::Repaint),
                Some(_) => return Some(Effect::Quit),
                None => keys::hosts_command(keys::plain(key)?),
            },
            Input::Mouse(mouse) => Some(match mouse.kind {
                MouseEventKind::ScrollUp => HostsCommand::Move(-1),
                MouseEventKind::ScrollDown => HostsCommand::Move(1),
                MouseEventKind::Down(MouseButton::Left)
                    if self.hits.table.contains((mouse.column, mouse.row).into()) =>
                {
                    let line = self.hits.first + usize::from(mouse.row - self.hits.table.y);
                    HostsCommand::Move(line as isize - self.cursor as isize)
                }
                _ => return None,
            }),
            _ => return None,
        };
        if let Some(scroll) = self.help.take() {
            if let Some(HostsCommand::Move(by)) = command {
                self.help = Some(scroll.saturating_add_signed(by));
            }
            return None;
        }
        let places: Vec<Option<usize>> = match self.tab {
            Tab::Hosts => (0..self.list.len()).map(Some).collect(),
            _ => self.table().into_iter().skip(1).map(|(_, lead)| Some(lead?.place)).collect(),
        };
        let last = places.len().saturating_sub(1);
        self.cursor = self.cursor.min(last);
        match command? {
            HostsCommand::Move(by) => self.cursor = self.cursor.saturating_add_signed(by).min(last),
            HostsCommand::Open => self.open = *places.get(self.cursor)?,
            HostsCommand::Users => self.turn_to(Tab::Users),
            HostsCommand::Jobs => self.turn_to(Tab::Jobs),
            HostsCommand::Back if self.tab == Tab::Hosts => {}
            HostsCommand::Back => self.turn_to(Tab::Hosts),
            HostsCommand::Help => self.help = Some(0),
            HostsCommand::Quit => return Some(Effect::Quit),
        }
        None
    }

    /// A tab's key also closes it.
    fn turn_to(&mut self, tab: Tab) {
        (self.tab, self.cursor) = (if self.tab == tab { Tab::Hosts } else { tab }, 0);
    }
}

fn has_nothing_to_close(screen: &State) -> bool {
    matches!(screen.mode, Mode::Table)
        && (screen.look.is_none()
            || (screen.page == Page::Overview
                && screen.table.tagged.is_empty()
                && screen.table.filter.is_empty()))
}
