//! Everything that the screen shows. Only `update`, and what it calls, changes it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ratatui::layout::Rect;
use serde::{Deserialize, Serialize};

use super::table::Table;
use super::theme::Theme;
use super::trends::Trends;
use crate::monitor::action::attach;
use crate::monitor::action::holders::Question;
use crate::monitor::action::kill::Manner;
use crate::monitor::action::plan::Plan;
use crate::monitor::channel::replies::{ByKind, Report};
use crate::monitor::model::{Look, Row};
use crate::monitor::output::columns::Column;
use crate::monitor::output::hosts::on_host;
use crate::monitor::output::selection::Selection;
use crate::monitor::sample::{Identity, Pid, Process};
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
    /// The number of the last task that was started.
    pub ticket: u64,
    pub ending: Ending,
    /// What the last job to be asked had live, and what for. The details show it.
    pub kinds: Option<(Identity, ByKind)>,
    /// The last task that only asked for those.
    pub kinds_ticket: u64,
}

pub struct Connection {
    pub target: Text,
    /// Why there is no look, or why it is old.
    pub trouble: Option<String>,
}

/// What the loop is to do for `update`.
#[derive(Debug)]
pub enum Effect {
    Work(u64, Task),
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

/// Each task carries the look that the user chose from. A PID means the process that had it there.
#[derive(Clone, Debug)]
pub enum Task {
    /// Offers to attach those of the jobs that need it, and otherwise goes straight on to the request.
    OfferAttach(Arc<Look>, Vec<Pid>, Box<Task>),
    Attach(Box<attach::Plan>, Box<Task>),
    Predict(Arc<Look>, Vec<Pid>),
    Empty(Arc<Look>, Vec<Pid>),
    PlanKill(Arc<Look>, Vec<Pid>, Manner),
    Kill(Box<Plan>, Manner),
    Environment(Box<Process>),
    /// Another host has kept the real task under this token. One that `acts` changes something.
    Offered {
        token: u64,
        acts: bool,
        look: Option<Arc<Look>>,
    },
    Holders {
        look: Arc<Look>,
        pid: Pid,
        question: Question,
    },
    PlanTidy(Arc<Look>, Pid),
    /// With the number of the plan that was shown.
    Tidy(Arc<Look>, Pid, u32),
}

impl Task {
    /// What the screen shows meanwhile.
    pub fn busy(&self) -> Mode {
        let (doing, can_leave) = match self {
            Self::OfferAttach(.., then) => return then.busy(),
            Self::Attach(..) => ("Attaching", false),
            Self::Predict(..) => ("Asking the job what it would return", true),
            Self::PlanKill(..) => ("Checking who holds the memory", true),
            Self::Holders { question: Question::Growth { over, .. }, .. } => {
                return Mode::Watching { since: Instant::now(), over: *over };
            }
            Self::PlanTidy(..) => ("Asking the job what it would drop", true),
            Self::Tidy(..) => ("Tidying", false),
            Self::Holders { .. } => ("Asking the job what holds its memory", true),
            Self::Environment(_) => ("Reading its environment", true),
            Self::Offered { acts, .. } => ("Waiting for the host", !acts),
            Self::Empty(..) => ("Emptying the cache", false),
            Self::Kill(..) => ("Waiting to see what comes back", false),
        };
        Mode::Busy { doing, can_leave }
    }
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
    Recording { name: Text, note: Option<Text> },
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
        look: Arc<Look>,
        pids: Vec<Pid>,
        cursor: usize,
    },
    Help {
        scroll: usize,
    },
    /// A task is running. Only one that changes nothing can be walked away from.
    Busy {
        doing: &'static str,
        can_leave: bool,
    },
    /// A job is being watched for growth. This can be walked away from.
    Watching {
        since: Instant,
        over: Duration,
    },
    Dialog(Box<Dialog>),
    Holders(Box<Holders>),
}

impl Mode {
    pub fn awaits_task(&self) -> bool {
        matches!(self, Self::Busy { .. } | Self::Watching { .. })
    }
}

#[derive(Clone, Debug)]
pub struct Holders {
    pub look: Arc<Look>,
    pub pid: Pid,
    pub report: Report,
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
    pub on_yes: Option<Task>,
    pub on_launcher: Option<Task>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tone {
    Plain,
    Good,
    Bad,
}

impl Dialog {
    pub fn notice(title: &str, tone: Tone, lines: Vec<String>) -> Self {
        let title = title.into();
        Self { title, tone, listing: Vec::new(), scroll: 0, shift: 0, lines, on_yes: None, on_launcher: None }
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
            kinds_ticket: 0,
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

    pub fn start(&mut self, task: Task) -> Effect {
        self.mode = task.busy();
        self.ticket += 1;
        Effect::Work(self.ticket, task)
    }

    /// The same words, with any command in them made to run on the host that is shown.
    pub fn on_host(&self, text: String) -> String {
        self.connection.iter().fold(text, |text, connection| on_host(&connection.target, &text))
    }

    /// Asks the selected job for its kinds of memory, while the screen goes on as usual.
    pub fn ask_for_kinds(&mut self) -> Option<Effect> {
        let look = Arc::clone(self.look.as_ref().filter(|_| !self.is_recording())?);
        let job = look.model.process(self.selected()?).filter(|job| !job.channels.is_empty())?;
        let pid = job.pid;
        self.ticket += 1;
        (self.kinds, self.kinds_ticket) = (None, self.ticket);
        Some(Effect::Work(self.ticket, Task::Holders { look, pid, question: Question::Kinds }))
    }

    /// Whether the last task's answer would still be shown.
    pub fn awaits_task(&self) -> bool {
        self.mode.awaits_task() || (self.page == Page::Details && self.kinds_ticket == self.ticket)
    }

    pub fn is_recording(&self) -> bool {
        matches!(self.access, Access::Recording { .. })
    }

    pub fn notify(&mut self, title: &'static str, message: String) {
        self.mode = Mode::Dialog(Box::new(Dialog::notice(title, Tone::Bad, vec![message])));
    }
}
