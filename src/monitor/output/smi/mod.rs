//! nvidia-smi's read-only interface: its flags, its output and its exit codes.
//!
//! It never changes a setting, and asks the driver only for what will be printed, as scripts call it in tight loops.
//! `args` reads the command line, and `rounds` prints a report. The reports take their `value`s from the table in
//! `fields`, which reads them through `nvml`.

mod args;
mod csv;
mod exit;
mod fields;
mod gpu;
mod help;
mod monitors;
mod processes;
mod rounds;
mod sections;
mod session;
mod split;
mod table;
mod time;
mod value;

use std::ffi::OsString;
use std::process::ExitCode;

/// Runs the command line if it is meant for nvidia-smi.
pub fn main(command_line: &[OsString]) -> Option<ExitCode> {
    let outcome = args::parse(&args::claim(command_line)?).and_then(rounds::run);
    Some(outcome.unwrap_or_else(exit::Exit::report))
}
