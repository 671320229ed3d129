//! Everything that the screen shows. Only `update`, and what it calls, changes it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use ratatui::layout::Rect;

use super::table::Table;
use super::theme::Theme;
use super::trends::Trends;
use crate::monitor::action::holders::{Holdings, Question};
use crate::monitor::action::jobs::{Seen, Targets};
use crate::monitor::action::{Action, Call, Consent, Request, Token};
use crate::monitor::channel::replies::ByKind;
use crate::monitor::model::{Look, Row};
use crate::monitor::output::actions::names;
use crate::monitor::output::columns::Column;
use crate::monitor::output::selection::Selection;
use crate::monitor::source::local::NoDriver;
use crate::monitor::source::recording::RecordingError;
use crate::monitor::text::Text;

pub struct State {
    pub access: Access,
    /// `None` unless the screen is of another host.
    pub connection: Option<Connection>,
    pub theme: Theme,
    /// `None` until the driver has answered.
    pub look: Option<Arc<Look>>,
    pub trends: Trends,
    pub table: Table,
    pub hits: Hits,
    pub page: Page,
    pub mode: Mode,
    pub playback: Playback,
    /// The number of the last step of an action that was started, and the request that it is part of.
    pub ticket: u64,
    pub request: Option<Request>,
    pub ending: Ending,
    /// What the last job to be asked had live, and what for. The details show it.
    pub kinds: Option<(Targets, ByKind)>,
}

pub struct Connection {
    pub target: Text,
    /// Why there is no look, or why it is old.
    pub trouble: Option<String>,
}

/// What the loop is to do for `update`.
#[derive(Debug)]
pub enum Effect {
    Work(u64, Call),
    Steer(Control),
    Suspend,
    /// The process was stopped, and has been continued.
    Resume,
    Repaint,
    Quit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// Look now, as an action has just changed things.
    Refresh,
    Pause(bool),
    /// Whether to look for the workers of living jobs.
    Workers(bool),
    /// Move by this many samples in a recording.
    Seek(isize),
}

/// What there is to say once the terminal has been restored.
#[derive(Debug)]
pub enum Ending {
    Quit,
    NoDriver(NoDriver),
    Faulty(RecordingError),
}

/// What the last frame found out: where the table is, for the mouse, and how far a box scrolls.
#[derive(Clone, Debug, Default)]
pub struct Hits {
    pub table: Rect,
    /// The line at its top.
    pub first: usize,
    pub column_ends: Vec<(Column, usize)>,
    /// The scroll that shows the last line of the help or of a dialog's listing.
    pub most_scroll: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    Full,
    ReadOnly,
    Recording { name: Text, note: Option<Text>, is_demo: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Playback {
    Running,
    Paused,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Page {
    Overview,
    /// Of the selected row.
    Details,
    Gpus {
        first: usize,
    },
}

/// What has the keyboard.
#[derive(Clone, Debug)]
pub enum Mode {
    Table,
    Filter,
    Signals {
        targets: Targets,
        cursor: usize,
    },
    Help {
        scroll: usize,
    },
    /// A step is under way. Only one that changes nothing can be walked away from.
    Busy {
        doing: &'static str,
        can_leave: bool,
    },
    /// A job is being watched for growth. This can be walked away from.
    Watching {
        since: Instant,
    },
    Dialog(Box<Dialog>),
    Holders(Box<Holders>),
}

impl Mode {
    pub fn awaits_reply(&self) -> bool {
        matches!(self, Self::Busy { .. } | Self::Watching { .. })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Holders {
    /// One answer for each group of ranks that agree, with its subject. There is at least one.
    pub groups: Vec<(String, Holdings)>,
    pub shown: usize,
    /// Of the other ranks.
    pub refusals: Vec<String>,
    pub cursor: usize,
    pub expanded: BTreeSet<usize>,
}

#[derive(Clone, Debug)]
pub struct Dialog {
    pub title: String,
    pub tone: Tone,
    /// Lines that are cut rather than wrapped, and scroll when there are many.
    pub listing: Vec<String>,
    pub scroll: usize,
    pub shift: usize,
    pub lines: Vec<String>,
    /// The proposal that a yes commits.
    pub on_yes: Option<(Action, Token)>,
    /// Whom the same could be asked about instead.
    pub launcher: Option<Seen>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Good,
    Bad,
}

impl Dialog {
    pub fn notice(title: &str, tone: Tone, lines: Vec<String>) -> Self {
        let title = title.into();
        Self { title, tone, listing: Vec::new(), scroll: 0, shift: 0, lines, on_yes: None, launcher: None }
    }
}

impl State {
    pub fn new(access: Access, theme: Theme, selection: Selection) -> Self {
        Self {
            access,
            connection: None,
            theme,
            look: None,
            trends: Trends::default(),
            table: Table::new(selection),
            hits: Hits::default(),
            page: Page::Overview,
            mode: Mode::Table,
            playback: Playback::Running,
            ticket: 0,
            ending: Ending::Quit,
            kinds: None,
            request: None,
        }
    }

    /// The row under the cursor. A launcher or worker in the tree has none.
    pub fn selected(&self) -> Option<&Row> {
        self.table.selected()?.subject(self.look.as_ref()?).row
    }

    pub fn choose(&mut self, place: usize) {
        if let Some(look) = &self.look {
            self.table.choose(look, place);
        }
    }

    pub fn arrange(&mut self) {
        let is_still_there = self.look.as_ref().is_some_and(|look| self.table.arrange(look));
        if !is_still_there && self.page == Page::Details {
            self.page = Page::Overview;
        }
    }

    /// Takes back any scrolling past the end, which the next keys would otherwise have to undo.
    pub fn note_drawn(&mut self, hits: Hits) {
        match &mut self.mode {
            Mode::Help { scroll } => *scroll = hits.most_scroll.min(*scroll),
            Mode::Dialog(dialog) => dialog.scroll = hits.most_scroll.min(dialog.scroll),
            _ => {}
        }
        self.hits = hits;
    }

    pub fn plan(&mut self, action: Action, targets: Targets) -> Effect {
        self.mode = match action {
            // The screen goes on as usual meanwhile.
            Action::Holders(Question::Kinds) => Mode::Table,
            Action::Holders(Question::Growth { .. }) | Action::Peak(_) => {
                Mode::Watching { since: Instant::now() }
            }
            _ => Mode::Busy { doing: names(action).doing[0], can_leave: true },
        };
        let request =
            Request { action, targets, consent: Consent::Ask, may_offer_attach: self.mode.awaits_reply() };
        self.request = Some(request.clone());
        self.start(Call::Plan(request))
    }

    pub fn commit(&mut self, action: Action, token: Token) -> Effect {
        self.mode = Mode::Busy { doing: names(action).doing[1], can_leave: false };
        self.start(Call::Commit(token))
    }

    fn start(&mut self, call: Call) -> Effect {
        self.ticket += 1;
        Effect::Work(self.ticket, call)
    }

    /// Asks the selected job for its kinds of memory.
    pub fn ask_for_kinds(&mut self) -> Option<Effect> {
        let look = self.look.as_ref().filter(|_| !self.is_recording())?;
        let job = look.model.process(self.selected()?).filter(|job| !job.channels.is_empty())?;
        let targets = Targets::Seen(vec![Seen::in_look(look, job.pid)]);
        self.kinds = None;
        Some(self.plan(Action::Holders(Question::Kinds), targets))
    }

    /// Whether the reply to the last step would still be shown.
    pub fn awaits_reply(&self) -> bool {
        let is_for_kinds = |request: &Request| request.action == Action::Holders(Question::Kinds);
        self.mode.awaits_reply()
            || (self.page == Page::Details && self.request.as_ref().is_some_and(is_for_kinds))
    }

    /// A recording has no processes to ask, though the demo has kept some answers.
    pub fn can_answer(&self, action: Action) -> bool {
        match self.access {
            Access::Recording { is_demo, .. } => {
                is_demo && matches!(action, Action::Holders(_) | Action::Peak(_))
            }
            _ => true,
        }
    }

    pub fn is_recording(&self) -> bool {
        matches!(self.access, Access::Recording { .. })
    }

    pub fn notify(&mut self, title: &'static str, message: String) {
        self.mode = Mode::Dialog(Box::new(Dialog::notice(title, Tone::Bad, vec![message])));
    }
}
