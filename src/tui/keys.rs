//! The one table of keys, which feeds dispatch, the help page and the footer.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use KeyCode::{Char, Down, End, Enter, Esc, F, Home, PageDown, PageUp, Up};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Move(isize),
    Empty,
    Kill,
    Holders,
    Details,
    Back,
    Pause,
    Seek(isize),
    Help,
    Quit,
    Suspend,
    Repaint,
}

pub struct Binding {
    /// The keys as the help page names them.
    pub label: &'static str,
    pub help: &'static str,
    /// A word or two, for those that the footer shows.
    pub hint: Option<&'static str>,
    keys: &'static [(KeyCode, Command)],
}

const fn bind(label: &'static str, help: &'static str, keys: &'static [(KeyCode, Command)]) -> Binding {
    Binding { label, help, hint: None, keys }
}

const fn hinted(hint: &'static str, binding: Binding) -> Binding {
    Binding { hint: Some(hint), ..binding }
}

pub const BINDINGS: &[Binding] = {
    use Command::{Back, Details, Empty, Help, Holders, Kill, Move, Pause, Quit, Seek};
    &[
        bind(
            "↑ ↓ j k",
            "select a process",
            &[(Up, Move(-1)), (Char('k'), Move(-1)), (Down, Move(1)), (Char('j'), Move(1))],
        ),
        bind("PgUp PgDn", "move by ten", &[(PageUp, Move(-10)), (PageDown, Move(10))]),
        bind("Home End", "first, last", &[(Home, Move(isize::MIN)), (End, Move(isize::MAX))]),
        hinted(
            "empty cache",
            bind("E", "empty its cache, after showing what would come back", &[(Char('E'), Empty)]),
        ),
        hinted("kill", bind("K", "end it, or an orphan's whole family, after asking", &[(Char('K'), Kill)])),
        hinted("holders", bind("w", "name what keeps its live memory alive", &[(Char('w'), Holders)])),
        hinted(
            "details",
            bind("Enter", "its verdict, its split over time and its peaks", &[(Enter, Details)]),
        ),
        hinted("back", bind("Esc", "go back", &[(Esc, Back)])),
        hinted("pause", bind("p", "pause, resume", &[(Char('p'), Pause)])),
        hinted(
            "seek",
            bind(
                "[ ]",
                "in a replay, back or on by 10 samples",
                &[(Char('['), Seek(-10)), (Char(']'), Seek(10))],
            ),
        ),
        bind("{ }", "the same by 300", &[(Char('{'), Seek(-300)), (Char('}'), Seek(300))]),
        hinted("help", bind("?", "this page", &[(Char('?'), Help), (Char('h'), Help), (F(1), Help)])),
        hinted(
            "quit",
            bind("q", "quit; so does Ctrl-C, and Ctrl-Z suspends", &[(Char('q'), Quit), (F(10), Quit)]),
        ),
    ]
};

impl Binding {
    pub fn command(&self) -> Command {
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
    BINDINGS
        .iter()
        .flat_map(|binding| binding.keys)
        .find_map(|&(key, command)| (key == code).then_some(command))
}
