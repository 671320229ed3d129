//! The command line: its arguments, and one call for each command.

mod act;
mod args;
mod explain;
mod failure;
mod hook;
mod library;
mod manuals;
mod pick;
mod record;
mod run;
mod serve;
mod show;
mod values;
mod view;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

use self::args::{Arguments, Command};
use self::failure::{Done, Failure};
use crate::collect::recording::Origin;

pub fn main() -> ExitCode {
    match dispatch(Arguments::parse()) {
        Ok(()) | Err(Failure::PipeClosed) => ExitCode::SUCCESS,
        Err(failure) => {
            if !matches!(failure, Failure::Reported) {
                complain(&failure);
            }
            ExitCode::from(failure.code())
        }
    }
}

fn dispatch(Arguments { command, options, view, demo }: Arguments) -> Done {
    let Some(command) = command else {
        return if demo { show::replay(&Origin::Demo, &options, &view) } else { show::live(&options, &view) };
    };
    if demo {
        return Err(Failure::Usage(
            "--demo plays a recording, which takes no command; drop one of the two".into(),
        ));
    }
    // Ignoring a filter would make an action reach further than was meant.
    if view.narrows() && !matches!(command, Command::Replay { .. }) {
        return Err(Failure::Usage(
            "--gpu, --user and --pid narrow only what is shown, and no command; drop them".into(),
        ));
    }
    match command {
        Command::Run { allocator, command } => run::run(&command, allocator),
        Command::EmptyCache(request) => act::empty_cache(&options, &request),
        Command::Kill(request) => act::kill(&options, &request),
        Command::Doctor { watch } => explain::doctor(&options, watch),
        Command::Clean(request) => act::clean(&options, &request),
        Command::Holders(request) => explain::holders(&options, &request),
        Command::Pick(request) => pick::pick(&options, &request),
        Command::Serve { listen } => serve::serve(&options, listen),
        Command::Completions { shell } => manuals::completions(shell),
        Command::Man => manuals::man(),
        Command::Hook(request) => hook::hook(&options, &request),
        Command::PythonPath => hook::python_path(),
        Command::Record(request) => record::record(&options, &request),
        Command::Replay { file, view: own } => show::replay(&Origin::File(file), &options, &own.or(view)),
    }
}

/// Writes to standard output. Unlike `print!`, it survives a closed pipe.
fn print(text: &str) -> Done {
    let mut output = std::io::stdout().lock();
    Ok(output.write_all(text.as_bytes()).and_then(|()| output.flush())?)
}

/// One line for a program to read, and indented for a person.
fn print_json(value: &impl serde::Serialize) -> Done {
    let is_terminal = std::io::IsTerminal::is_terminal(&std::io::stdout());
    let json = if is_terminal { serde_json::to_string_pretty(value) } else { serde_json::to_string(value) };
    print(&(json.map_err(std::io::Error::from)? + "\n"))
}

/// A closed pipe must not hide that the command itself failed.
fn conclude(printed: Done, succeeded: bool) -> Done {
    match printed {
        Ok(()) | Err(Failure::PipeClosed) if !succeeded => Err(Failure::Reported),
        printed => printed,
    }
}

fn complain(message: &dyn std::fmt::Display) {
    // With standard error gone there is nobody to tell.
    let _ = writeln!(std::io::stderr(), "vramscope: {message}");
}
