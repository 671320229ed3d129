//! nvidia-smi's read-only interface: its flags, its output and its exit codes.
//!
//! It never changes a setting, and asks the driver only for what will be printed, as scripts call it in tight loops.
//! `args` reads the command line, and `rounds` prints a report. The reports take their `value`s from the table in
//! `fields`, which reads them through `nvml`. `-q` is a `layout` of those fields, built into a `tree`. What we do not
//! implement goes to the `real` program.

mod args;
mod board;
mod csv;
mod exit;
mod field;
mod fields;
mod gpu;
mod groups;
mod health;
mod layout;
mod lists;
mod log;
mod monitors;
mod nvlink;
mod outline;
mod pci;
mod power;
mod processes;
mod real;
mod rounds;
mod session;
mod split;
mod table;
mod time;
mod topology;
mod tree;
mod value;

use std::ffi::OsString;
use std::process::ExitCode;

use self::exit::Exit;

/// Runs the command line if it is meant for nvidia-smi.
pub fn main(command_line: &[OsString]) -> Option<ExitCode> {
    let arguments = args::claim(command_line)?;
    let outcome = args::parse(&arguments).and_then(rounds::run);
    Some(outcome.unwrap_or_else(|exit| refer(exit, &args::theirs(&arguments)).report()))
}

/// Hands a line that we do not implement to the real program. It returns only with the reason that it did not.
fn refer(exit: Exit, arguments: &[OsString]) -> Exit {
    if !exit.is_for_real {
        return exit;
    }
    match (real::doubtful(arguments), real::find()) {
        (Some(word), program) => Exit::setting(&word, args::is_setting(arguments, &word), program.as_deref()),
        (None, Some(program)) => Exit::unstarted(&program, &real::exec(&program, arguments)),
        (None, None) => exit,
    }
}
