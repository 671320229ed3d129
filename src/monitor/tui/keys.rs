//! The one table of keys, which feeds dispatch, the help page and the footer.

use KeyCode::{Char, Down, End, Enter, Esc, F, Home, Left, PageDown, PageUp, Right, Up};
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::monitor::action::Action;
use crate::monitor::action::holders::Question;
use crate::monitor::action::kill::{GRACE, Manner, Signal};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Move(isize),
    Shift(isize),
    Sort(isize),
    Reverse,
    Tag,
    Filter,
    Tree,
    Act(Action),
    Signals,
    Details,
    Gpus,
    Back,
    Pause,
    Seek(isize),
    Help,
    Quit,
    Suspend,
    Repaint,
}

/// What keys do on the overview of several hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostsCommand {
    Move(isize),
    Open,
    Users,
    Jobs,
    Back,
    Help,
    Quit,
}

pub struct Binding<C: 'static = Command> {
    /// The keys as the help page names them.
    pub label: &'static str,
    pub help: &'static str,
    /// A word or two, for those that the footer shows.
    pub hint: Option<&'static str>,
    keys: &'static [(KeyCode, C)],
}

const fn bind<C>(label: &'static str, help: &'static str, keys: &'static [(KeyCode, C)]) -> Binding<C> {
    Binding { label, help, hint: None, keys }
}

const fn hinted<C>(hint: &'static str, binding: Binding<C>) -> Binding<C> {
    Binding { hint: Some(hint), ..binding }
}

#[rustfmt::skip]
pub const BINDINGS: &[Binding] = {
    use Command::*;
    &[
        bind("↑ ↓ j k", "select a process; so do a click and the wheel", &[(Up, Move(-1)), (Char('k'), Move(-1)), (Down, Move(1)), (Char('j'), Move(1))]),
        bind("PgUp PgDn", "move by ten; Home and End go all the way", &[(PageUp, Move(-10)), (PageDown, Move(10)), (Home, Move(isize::MIN)), (End, Move(isize::MAX))]),
        bind("← →", "scroll commands sideways", &[(Left, Shift(-12)), (Right, Shift(12))]),
        hinted("empty cache", bind("E", "empty its cache, after showing what would come back", &[(Char('E'), Act(Action::EmptyCache))])),
        hinted("kill", bind("K", "end it, or an orphan's whole family, after asking", &[(Char('K'), Act(Action::Kill(Manner::End(GRACE))))])),
        bind("T s F9", "send only TERM; choose a signal", &[(Char('T'), Act(Action::Kill(Manner::Only(Signal::Term)))), (F(9), Signals), (Char('s'), Signals)]),
        hinted("holders", bind("w", "name what keeps its live memory alive", &[(Char('w'), Act(Action::Holders(Question::Holders)))])),
        hinted("peak", bind("P", "record a few steps, and show what is live at their peak", &[(Char('P'), Act(Action::Peak(None)))])),
        bind("D", "drop its tracebacks, cell outputs and garbage, after asking", &[(Char('D'), Act(Action::Tidy))]),
        hinted("details", bind("Enter", "its verdict, its split over time and its peaks", &[(Enter, Details)])),
        bind("e", "its environment, with secrets masked", &[(Char('e'), Act(Action::Environment))]),
        bind("Space", "tag it; E, K and signals then apply to all that are tagged", &[(Char(' '), Tag)]),
        hinted("back", bind("Esc", "go back; clear the tags, then the filter", &[(Esc, Back)])),
        hinted("pause", bind("p", "pause, resume", &[(Char('p'), Pause)])),
        hinted("seek", bind("[ ]", "in a replay, move by 10 samples; { and } by 300", &[(Char('['), Seek(-10)), (Char(']'), Seek(10)), (Char('{'), Seek(-300)), (Char('}'), Seek(300))])),
        hinted("filter", bind("/", "filter by PID, user, job, flag or command", &[(Char('/'), Filter), (F(4), Filter)])),
        hinted("tree", bind("t", "show launchers and workers as a tree", &[(Char('t'), Tree), (F(5), Tree)])),
        bind("< > F6", "sort by another column, as a click on it does; I reverses", &[(Char('<'), Sort(-1)), (Char('>'), Sort(1)), (F(6), Sort(1)), (Char('I'), Reverse)]),
        hinted("GPUs", bind("g", "every GPU's clocks, throttling, ECC and traffic", &[(Char('g'), Gpus)])),
        hinted("help", bind("?", "this page", &[(Char('?'), Help), (Char('h'), Help), (F(1), Help)])),
        hinted("quit", bind("q", "quit; so does Ctrl-C, and Ctrl-Z suspends", &[(Char('q'), Quit), (F(10), Quit)])),
    ]
};

#[rustfmt::skip]
pub const HOSTS_BINDINGS: &[Binding<HostsCommand>] = {
    use HostsCommand::*;
    &[
        bind("↑ ↓ j k", "select a line; so do a click and the wheel", &[(Up, Move(-1)), (Char('k'), Move(-1)), (Down, Move(1)), (Char('j'), Move(1))]),
        bind("PgUp PgDn", "move by ten; Home and End go all the way", &[(PageUp, Move(-10)), (PageDown, Move(10)), (Home, Move(isize::MIN)), (End, Move(isize::MAX))]),
        hinted("open host", bind("Enter", "that host's processes, and the actions on them", &[(Enter, Open)])),
        hinted("users", bind("u", "each user's total over all hosts", &[(Char('u'), Users)])),
        hinted("jobs", bind("r", "each job, with its ranks on each host", &[(Char('r'), Jobs)])),
        hinted("back", bind("Esc", "back to the hosts", &[(Esc, Back)])),
        hinted("help", bind("?", "this page", &[(Char('?'), Help), (Char('h'), Help), (F(1), Help)])),
        hinted("quit", bind("q", "quit; so does Ctrl-C, and Ctrl-Z suspends", &[(Char('q'), Quit), (F(10), Quit)])),
    ]
};

impl<C: Copy> Binding<C> {
    pub fn command(&self) -> C {
        self.keys[0].1
    }
}

/// The control keys, which work in every mode.
pub fn control(key: KeyEvent) -> Option<Command> {
    match key.code {
        _ if !key.modifiers.contains(KeyModifiers::CONTROL) => None,
        Char('c') => Some(Command::Quit),
        Char('z') => Some(Command::Suspend),
        Char('l') => Some(Command::Repaint),
        _ => None,
    }
}

/// The key, unless Ctrl or Alt makes it another.
pub fn plain(key: KeyEvent) -> Option<KeyCode> {
    (!key.modifiers.intersects(KeyModifiers::CONTROL | KeyModifiers::ALT)).then_some(key.code)
}

pub fn command(code: KeyCode) -> Option<Command> {
    look_up(BINDINGS, code)
}

pub fn hosts_command(code: KeyCode) -> Option<HostsCommand> {
    look_up(HOSTS_BINDINGS, code)
}

fn look_up<C: Copy>(bindings: &[Binding<C>], code: KeyCode) -> Option<C> {
    let mut keys = bindings.iter().flat_map(|binding| binding.keys);
    keys.find_map(|&(key, command)| (key == code).then_some(command))
}
