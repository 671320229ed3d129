//! `vramscope tidy`: lists what each job would drop, asks, and reports what came back.

use std::io::{IsTerminal, Write};

use super::args::{Options, Tidy};
use super::output::is_confirmed;
use super::{Done, Failure, attach, complain, conclude, print, print_json};
use crate::monitor::action::ranks::{Targets, in_parallel};
use crate::monitor::action::tidy::{self, Outcome};
use crate::monitor::source::Scan;

pub fn tidy(options: &Options, request: &Tidy) -> Done {
    if !request.dry_run {
        options.allow_actions()?;
    }
    let monitor = options.monitor()?;
    let look = monitor.look(Scan::Routine);
    let targets = Targets::of(&look, &request.pids);
    let look = attach::offer(options, &monitor, look, &targets)?;
    let mut outcomes = in_parallel(&targets.pids, |&pid| tidy::plan(&look, pid, options.timeout, || true));
    let listing: String = outcomes
        .iter()
        .flat_map(|plan| plan.sentence().into_iter().chain(plan.listing()))
        .map(|line| line + "\n")
        .collect();
    let mut said = listing.clone();
    if !request.dry_run && outcomes.iter().any(|plan| plan.error.is_none()) {
        if !request.yes {
            confirm(&listing)?;
            said.clear();
        }
        for outcome in outcomes.iter_mut().filter(|plan| plan.error.is_none()) {
            let done = tidy::carry_out(&look, outcome.pid, outcome.plan, options.timeout);
            said.extend(done.sentence().into_iter().chain(done.staying(outcome)).map(|line| line + "\n"));
            *outcome = done;
        }
    }
    let printed =
        if options.json { print_json(&serde_json::json!({"results": outcomes})) } else { print(&said) };
    let refusals: Vec<String> = outcomes.iter().filter_map(Outcome::refusal).collect();
    refusals.iter().for_each(|refusal| complain(refusal));
    conclude(printed, refusals.is_empty())
}

fn confirm(listing: &str) -> Done {
    let listed = write!(std::io::stderr(), "{listing}");
    if !std::io::stdin().is_terminal() {
        return Err(Failure::Failed(
            "nothing was dropped, as there is no terminal to ask on; add --yes to go ahead".into(),
        ));
    }
    match listed.is_ok() && is_confirmed("No variable is touched. Go ahead?") {
        true => Ok(()),
        false => Err(Failure::Failed("nothing was dropped".into())),
    }
}
