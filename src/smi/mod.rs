//! nvidia-smi's read-only interface: its flags, its output and its exit codes.
//!
//! This asks the driver directly, and only for what will be printed, as scripts call it in tight loops.

mod args;
mod csv;
mod failure;
mod fields;
mod gpu;
mod help;
mod monitors;
mod processes;
mod raw;
mod rounds;
mod sections;
mod session;
mod split;
mod table;

use std::ffi::OsString;
use std::process::ExitCode;

/// Runs the command line if it is meant for nvidia-smi.
pub fn main(command_line: &[OsString]) -> Option<ExitCode> {
    let outcome = args::parse(args::claim(command_line)?).and_then(rounds::run);
    Some(outcome.unwrap_or_else(failure::Failure::report))
}
