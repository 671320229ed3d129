//! The commands that only look: the screen, `--once` and `--json`, live or from a recording.

use itertools::Itertools;

use super::args::Options;
use super::output::can_redraw;
use super::progress::watched_look;
use super::view::{View, require_gpus};
use super::{Done, Failure, print, print_json, print_json_line, sleep_while_read};
use crate::monitor::model::Look;
use crate::monitor::output::peaks::Peaks;
use crate::monitor::output::{ascii, json, table};
use crate::monitor::source::monitor::Monitor;
use crate::monitor::source::recording::{Origin, RecordingError};
use crate::monitor::source::{Scan, ticks};
use crate::monitor::tui::{self, Ending, Feed};

/// Wide enough to lose no column and little of a command.
const PIPE_WIDTH: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    Screen,
    Table,
    Json,
    JsonStream,
}

impl Output {
    pub fn chosen(options: &Options, view: &View) -> Self {
        match (options.json, view.once) {
            (true, false) if options.interval.is_some() => Self::JsonStream,
            (true, _) => Self::Json,
            (false, false) if can_redraw(std::io::stdout()) => Self::Screen,
            (false, _) => Self::Table,
        }
    }

    fn print(self, look: &Look, view: &View) -> Done {
        let selection = &view.filters.selection();
        require_gpus(selection, look)?;
        match self {
            Self::Json => print_json(&json::document(look, selection)),
            Self::JsonStream => print_json_line(&json::document(look, selection)),
            Self::Screen | Self::Table => print(&table::render(look, selection, output_width())),
        }
    }
}

pub fn output_width() -> usize {
    match rustix::termios::tcgetwinsize(std::io::stdout()) {
        Ok(size) if size.ws_col > 0 => size.ws_col.into(),
        _ => PIPE_WIDTH,
    }
}

pub fn live(options: &Options, view: &View) -> Done {
    match Output::chosen(options, view) {
        // Someone who is looking can quit, so the screen waits for the driver until they do.
        Output::Screen => screen(vec![Feed::Live(options.long_running_setup())], options, view, None),
        output @ Output::JsonStream => {
            let monitor = options.monitor()?;
            let mut ticks = ticks(options.pace(), sleep_while_read);
            ticks.try_for_each(|()| output.print(&monitor.look(Scan::Routine), view))
        }
        // Programs act on `certain`. A table says that an orphan has yet to be watched, and does not wait.
        output @ Output::Json => {
            let selection = view.filters.selection();
            let is_shown = |look: &Look, orphans: &_| selection.shows_orphans(look, orphans);
            output.print(&watched_look(&options.monitor()?, is_shown), view)
        }
        output @ Output::Table => output.print(&options.monitor()?.settled_look(), view),
    }
}

/// What is intact is shown, and then a fault is reported.
pub fn replay(origin: &Origin, options: &Options, view: &View) -> Done {
    let reader = origin.open().map_err(|fault| faulty(origin, &fault))?;
    let output = Output::chosen(options, view);
    if output == Output::Screen {
        return screen(vec![Feed::Recording { origin: origin.clone(), reader }], options, view, Some(origin));
    }
    let (note, mut last) = (reader.note.clone(), None);
    let recording = Monitor::of(reader);
    let mut fault = loop {
        match recording.next_look(Scan::Routine) {
            Ok(look) if output == Output::JsonStream => output.print(last.insert(look), view)?,
            Ok(look) => last = Some(look),
            Err(fault) => break fault,
        }
    };
    match &last {
        None => fault = fault.or(Some(RecordingError::Empty)),
        Some(_) if output == Output::JsonStream => {}
        Some(look) => {
            if output == Output::Table {
                let name = (!matches!(origin, Origin::Demo)).then(|| origin.name());
                print(&format!("This is a recording ({}).\n", name.iter().chain(&note).join(": ")))?;
            }
            output.print(look, view)?;
        }
    }
    fault.map_or(Ok(()), |fault| Err(faulty(origin, &fault)))
}

pub fn peaks(origin: &Origin, options: &Options, view: &View) -> Done {
    let recording = Monitor::of(origin.open().map_err(|fault| faulty(origin, &fault))?);
    let (mut peaks, selection) = (Peaks::default(), view.filters.selection());
    let fault = loop {
        match recording.next_look(Scan::Routine) {
            Ok(look) => peaks.note(&look, &selection),
            Err(fault) => break fault,
        }
    };
    if options.json {
        print_json(&serde_json::json!({"processes": peaks.lives()}))?
    } else {
        print(&peaks.render())?
    }
    fault.map_or(Ok(()), |fault| Err(faulty(origin, &fault)))
}

fn faulty(origin: &Origin, fault: &RecordingError) -> Failure {
    Failure::Failed(format!("{} {fault}", origin.name()))
}

pub fn screen(feeds: Vec<Feed>, options: &Options, view: &View, origin: Option<&Origin>) -> Done {
    let settings = tui::Settings {
        interval: options.interval,
        policy: options.policy(),
        selection: view.filters.selection(),
        ascii: ascii::is_needed(),
        mouse: !view.no_mouse,
    };
    match (tui::run(feeds, settings), origin) {
        (Err(error), _) => Err(Failure::Failed(format!("the terminal cannot be used ({error}); try --once"))),
        (Ok(Ending::NoDriver(no_driver)), _) => Err(no_driver.into()),
        (Ok(Ending::Faulty(fault)), Some(origin)) => Err(faulty(origin, &fault)),
        (Ok(_), _) => Ok(()),
    }
}
