//! Standard output and error, either of which may be closed at any moment.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::failure::{Done, Failure};
use crate::monitor::output::ascii;

/// Whether it is a terminal on which what has been written can be written over.
pub fn can_redraw(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Prints text for a person, in characters that the locale has.
pub fn print(text: &str) -> Done {
    if ascii::is_needed() { print_exact(&ascii::plain(text)) } else { print_exact(text) }
}

/// Writes to standard output. Unlike `print!`, it survives a closed pipe.
pub fn print_exact(text: &str) -> Done {
    let mut output = std::io::stdout().lock();
    Ok(output.write_all(text.as_bytes()).and_then(|()| output.flush())?)
}

/// One line for a program to read, and indented for a person.
pub fn print_json(value: &impl serde::Serialize) -> Done {
    if !std::io::stdout().is_terminal() {
        return print_json_line(value);
    }
    print_exact(&(serde_json::to_string_pretty(value).map_err(std::io::Error::from)? + "\n"))
}

pub fn print_json_line(value: &impl serde::Serialize) -> Done {
    print_exact(&(serde_json::to_string(value).map_err(std::io::Error::from)? + "\n"))
}

/// A closed pipe must not hide that the command itself failed.
pub fn conclude(printed: Done, succeeded: bool) -> Done {
    match printed {
        Ok(()) | Err(Failure::PipeClosed) if !succeeded => Err(Failure::Reported),
        printed => printed,
    }
}

pub fn complain(message: &dyn std::fmt::Display) {
    // With standard error gone there is nobody to tell.
    let _ = writeln!(std::io::stderr(), "vramscope: {message}");
}

/// Sleeps, but returns false as soon as the output's reader has gone.
pub fn sleep_while_read(time: Duration) -> bool {
    let output = std::io::stdout();
    let timeout = Timespec::try_from(time).ok();
    !matches!(poll(&mut [PollFd::new(&output, PollFlags::empty())], timeout.as_ref()), Ok(1..))
}
