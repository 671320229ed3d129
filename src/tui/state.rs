//! Everything that the screen shows. Only `update` changes it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Ending;
use super::theme::Theme;
use super::trends::Trends;
use super::work::Task;
use crate::action::holders::Report;
use crate::diagnose::Look;
use crate::model::Row;
use crate::sample::Pid;
use crate::text::Text;

pub struct State {
    pub access: Access,
    pub theme: Theme,
    /// `None` until the driver has answered.
    pub look: Option<Arc<Look>>,
    pub trends: Trends,
    /// The table, top to bottom, as places in the look's rows.
    pub order: Vec<usize>,
    /// A place in `order`. It follows its row when rows come, go or move.
    pub cursor: usize,
    /// Until the cursor has been moved it stays at the top, whichever row comes first.
    pub has_chosen: bool,
    pub page: Page,
    pub mode: Mode,
    pub playback: Playback,
    /// The number of the last task that was started.
    pub ticket: u64,
    pub ending: Ending,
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
}

/// What has the keyboard.
#[derive(Clone, Debug)]
pub enum Mode {
    Table,
    Help {
        scroll: u16,
    },
    /// A task is running. Only one that changes nothing can be walked away from.
    Busy {
        doing: &'static str,
        can_leave: bool,
    },
    Dialog(Box<Dialog>),
    Holders(Box<Holders>),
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
    pub title: &'static str,
    pub tone: Tone,
    /// Lines that are cut rather than wrapped, and scroll when there are many.
    pub listing: Vec<String>,
    pub scroll: usize,
    pub lines: Vec<String>,
    pub on_yes: Option<Task>,
    pub on_launcher: Option<Task>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Good,
    Bad,
}

impl Dialog {
    pub fn notice(title: &'static str, tone: Tone, lines: Vec<String>) -> Self {
        Self { title, tone, listing: Vec::new(), scroll: 0, lines, on_yes: None, on_launcher: None }
    }
}

impl State {
    pub fn new(access: Access, theme: Theme) -> Self {
        Self {
            access,
            theme,
            look: None,
            trends: Trends::default(),
            order: Vec::new(),
            cursor: 0,
            has_chosen: false,
            page: Page::Overview,
            mode: Mode::Table,
            playback: Playback::Running,
            ticket: 0,
            ending: Ending::Quit,
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> + Clone {
        self.order.iter().filter_map(|&place| self.look.as_ref()?.model.rows.get(place))
    }

    pub fn selected(&self) -> Option<&Row> {
        self.look.as_ref()?.model.rows.get(*self.order.get(self.cursor)?)
    }

    pub fn show(&mut self, look: Arc<Look>) {
        let key = |row: &Row| -> (Pid, u32) { (row.pid, row.gpu) };
        let selected = self.selected().filter(|_| self.has_chosen).map(key);
        self.order = (0..look.model.rows.len()).collect();
        self.look = Some(look);
        let followed = self.rows().position(|row| Some(key(row)) == selected);
        if followed.is_none() {
            self.page = Page::Overview;
        }
        self.cursor = followed.unwrap_or(self.cursor.min(self.order.len().saturating_sub(1)));
    }
}
