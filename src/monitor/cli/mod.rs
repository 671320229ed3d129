//! The command line: its arguments, and one call for each command.
//!
//! A command starts a source, calls an action or an output, and prints. Questions and exit codes belong
//! here, and no rule about memory or processes does.

mod act;
mod args;
mod doctor;
mod epilog;
mod failure;
mod for_job;
mod gate;
mod help;
mod hook;
mod hosts;
mod manuals;
mod oom;
mod output;
mod peak;
mod pick;
mod progress;
mod record;
mod run;
mod serve;
mod show;
mod signals;
mod stream;
mod values;
mod view;

use std::process::ExitCode;

use self::args::{Act, Arguments, Command, as_pid};
use self::failure::{Done, Failure};
use self::output::{complain, conclude, print, print_exact, print_json, print_json_line, sleep_while_read};
use crate::monitor::action::pipeline::Host;
use crate::monitor::output::ascii;
use crate::monitor::source::recording::Origin;

pub fn main() -> ExitCode {
    match dispatch(help::parse()) {
        Ok(()) | Err(Failure::PipeClosed) => ExitCode::SUCCESS,
        Err(failure) => {
            if !matches!(failure, Failure::Reported | Failure::Job(_)) {
                complain(&failure);
            }
            ExitCode::from(failure.code())
        }
    }
}

fn dispatch(Arguments { command, options, view, demo }: Arguments) -> Done {
    if options.ascii {
        ascii::ask_for();
    }
    if let Some(Command::Act(asked @ (Act::Holders(_) | Act::Peak(_)))) = command.as_ref().filter(|_| demo) {
        return act::carry_out(&options, asked, act::request(&options, asked)?, Host::Demo, None);
    }
    if demo && (options.hosts.is_some() || command.is_some()) {
        let lack =
            if options.hosts.is_some() { "has no hosts" } else { "takes no command but holders and peak" };
        return Err(Failure::Usage(format!("--demo plays a recording, which {lack}; drop one of the two")));
    }
    let Some(command) = command else {
        if options.hosts.is_some() {
            return hosts::dispatch(None, &options, view);
        }
        return if demo { show::replay(&Origin::Demo, &options, &view) } else { show::live(&options, &view) };
    };
    // Ignoring a filter would make an action reach further than was meant.
    if view.filters.selection().narrows()
        && !matches!(command, Command::Replay { .. } | Command::Doctor { .. })
    {
        return Err(Failure::Usage(
            "--gpu, --user and --pid narrow only what is shown, and no command but doctor and replay; drop them".into(),
        ));
    }
    match command {
        command if options.hosts.is_some() => hosts::dispatch(Some(command), &options, view),
        Command::Act(Act::Peak(args)) if as_pid(&args.which).is_none() => peak::of_file(&options, &args),
        Command::Act(command) => act::act(&options, &command),
        Command::Diff { before, after, expand } => peak::diff(&options, &before, &after, expand),
        Command::Run(request) => run::run(&request),
        Command::ForJob(task) => for_job::for_job(&task),
        Command::Doctor { watch, filters } => {
            doctor::doctor(&options, watch, &filters.or(view.filters).selection())
        }
        Command::Epilog => epilog::epilog(&options),
        Command::Oom { which, job, from } => {
            oom::oom(&options, which.as_deref(), job.as_deref(), from.as_deref())
        }
        Command::Pick(request) => pick::pick(&options, &request),
        Command::Serve { listen } => serve::serve(&options, listen),
        Command::Completions { shell } => manuals::completions(shell),
        Command::Stream => stream::stream(options),
        Command::Man => manuals::man(),
        Command::Hook(request) => hook::hook(&options, &request),
        Command::PythonPath => hook::python_path(),
        Command::Record(request) => record::record(&options, &request),
        Command::Replay { file, peaks: true, view: own } => {
            show::peaks(&Origin::named(file), &options, &own.or(view))
        }
        Command::Replay { file, view: own, .. } => {
            show::replay(&Origin::named(file), &options, &own.or(view))
        }
    }
}
