//! The commands that act on jobs.

use std::io::{IsTerminal, Write};

use super::args::{Consent, EmptyCache, Kill, Options};
use super::{Done, Failure, complain, print, print_json};
use crate::action::{empty, kill};
use crate::collect::Care;
use crate::monitor::Monitor;

fn allow_action(options: &Options) -> Done {
    if options.readonly {
        Err(Failure::Failed("--readonly allows no actions; drop it to go ahead".into()))
    } else {
        Ok(())
    }
}

pub fn empty_cache(options: &Options, request: &EmptyCache) -> Done {
    if !request.dry_run {
        allow_action(options)?;
    }
    let monitor = options.monitor()?;
    let mut look = monitor.look(Care::Routine);
    if look.model.rows.iter().any(|row| row.disagrees()) {
        look = monitor.settled_look();
    }
    let mut pids = if request.all { empty::attached(&look) } else { request.pids.clone() };
    let mut seen = std::collections::BTreeSet::new();
    pids.retain(|&pid| seen.insert(pid));

    let outcomes = if request.dry_run {
        empty::predict(&look, &pids, options.job_patience())
    } else {
        empty::empty(&monitor, &look, &pids, options.job_patience())
    };
    if options.json {
        print_json(&serde_json::json!({"results": outcomes}))?;
    } else if outcomes.is_empty() {
        print("No job is attached. Start one with `vramscope run -- COMMAND`.\n")?;
    } else {
        print(&outcomes.iter().filter_map(|outcome| Some(outcome.sentence()? + "\n")).collect::<String>())?;
    }
    let refusals: Vec<String> = outcomes.iter().filter_map(empty::Outcome::refusal).collect();
    refusals.iter().for_each(|refusal| complain(refusal));
    if refusals.is_empty() { Ok(()) } else { Err(Failure::Reported) }
}

pub fn kill(options: &Options, request: &Kill) -> Done {
    allow_action(options)?;
    let monitor = options.monitor()?;
    let mut look = monitor.look(Care::Thorough);
    if look.is_unsettled() {
        look = monitor.settled_look();
    }
    let plan = kill::plan(&look, &request.pids).map_err(Failure::Failed)?;
    carry_out(&monitor, &plan, options, &request.consent)
}

/// Lists the victims, asks, ends them, and reports what came back.
fn carry_out(monitor: &Monitor, plan: &kill::Plan, options: &Options, consent: &Consent) -> Done {
    let grace = consent.grace.unwrap_or(kill::GRACE);
    let listing: String =
        plan.victim_lines().chain(plan.warnings.iter().cloned()).map(|line| line + "\n").collect();
    // Whoever is asked must see the list, wherever standard output goes.
    if consent.yes && !options.json {
        print(&listing).map_err(|_| {
            Failure::Failed("the victims could not be listed, so nothing was signalled".into())
        })?;
    } else {
        write!(std::io::stderr(), "{listing}")?;
    }
    if !consent.yes {
        confirm(&plan.question(grace))?;
    }
    let outcome = kill::execute(monitor, plan, grace);
    outcome.failures.iter().for_each(|failure| complain(failure));
    let printed = if options.json { print_json(&outcome) } else { print(&(outcome.sentence() + "\n")) };
    if outcome.failures.is_empty() { printed } else { Err(Failure::Reported) }
}

fn confirm(question: &str) -> Done {
    if !std::io::stdin().is_terminal() {
        return Err(Failure::Failed(
            "nothing was signalled, as there is no terminal to ask on; add --yes to go ahead".into(),
        ));
    }
    write!(std::io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    match std::io::stdin().read_line(&mut answer) {
        Ok(_) if ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) => Ok(()),
        _ => Err(Failure::Failed("nothing was signalled".into())),
    }
}
