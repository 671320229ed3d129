//! `vramscope attach`, and the offer of it that other commands make on a terminal.
//!
//! This is where the yes is asked for. The work is in `action::attach`.

use std::io::{IsTerminal, Write};

use super::args::{Attach, Options};
use super::failure::{Done, Failure};
use super::output::{complain, conclude, is_confirmed, print, print_json};
use crate::monitor::action::attach::{Outcome, Plan, WHAT_IT_DOES};
use crate::monitor::action::ranks::{ANY, Targets};
use crate::monitor::model::Look;
use crate::monitor::source::Scan;
use crate::monitor::source::local::Setup;
use crate::monitor::source::monitor::Monitor;

pub fn attach(options: &Options, request: &Attach) -> Done {
    options.allow_actions()?;
    let monitor = Monitor::start(Setup { sensors: false, peeks: false, ..options.setup() })?;
    let look = monitor.look(Scan::Routine);
    let targets = Targets::of(&look, &request.pids);
    let plan = Plan::new(&look, &targets.pids);
    let plan = if request.yes { plan } else { plan.checked() };
    if !plan.targets.is_empty() && !request.yes {
        if !std::io::stdin().is_terminal() {
            return Err(Failure::Failed(
                "nothing was attached, as there is no terminal to ask on; add --yes to go ahead".into(),
            ));
        }
        if !is_wanted(&plan) {
            return Err(Failure::Failed("nothing was attached".into()));
        }
    }
    let mut outcomes = [plan.execute(&monitor, options.timeout), plan.settled].concat();
    outcomes.sort_by_key(|outcome| targets.pids.iter().position(|&pid| pid == outcome.pid));
    let printed = if options.json {
        print_json(&serde_json::json!({"results": outcomes}))
    } else {
        print(
            &worded(&targets, &outcomes, Outcome::sentence)
                .iter()
                .map(|line| format!("{line}\n"))
                .collect::<String>(),
        )
    };
    conclude(printed, report_refusals(&targets, &outcomes))
}

/// Offers to attach those of `targets` that a request would find unattached. Returns the look to go on with.
pub fn offer(options: &Options, monitor: &Monitor, look: Look, targets: &Targets) -> Result<Look, Failure> {
    if options.readonly || !std::io::stdin().is_terminal() || !std::io::stderr().is_terminal() {
        return Ok(look);
    }
    let mut plan = Plan::for_request(&look, &targets.pids);
    let is_attaching = !plan.targets.is_empty() && is_wanted(&plan);
    let mut outcomes = std::mem::take(&mut plan.settled);
    if is_attaching {
        outcomes.extend(plan.execute(monitor, options.timeout));
    }
    report_refusals(targets, &outcomes);
    if outcomes.iter().filter(|outcome| outcome.error.is_some()).count() == targets.pids.len().max(1) {
        // The request itself could only advise attaching.
        return Err(Failure::Reported);
    }
    if !is_attaching {
        return Ok(look);
    }
    // The question may have stood for a long time.
    let now = monitor.look(Scan::Routine);
    let identity = |look: &Look, pid| look.model.sample.processes.get(pid).map(|process| process.identity());
    match targets
        .pids
        .iter()
        .find(|pid| identity(&now, pid).is_some_and(|found| Some(found) != identity(&look, pid)))
    {
        Some(pid) => Err(Failure::Failed(format!("{pid} is another process by now; run this again"))),
        None => Ok(now),
    }
}

fn is_wanted(plan: &Plan) -> bool {
    let listing: String = plan.target_lines().map(|line| line + "\n").collect();
    writeln!(std::io::stderr(), "{listing}{}", textwrap::fill(WHAT_IT_DOES, 100)).is_ok()
        && is_confirmed(&plan.question())
}

fn worded(targets: &Targets, outcomes: &[Outcome], words: fn(&Outcome) -> Option<String>) -> Vec<String> {
    targets.once_each(
        outcomes
            .iter()
            .filter_map(|outcome| Some((outcome.pid, words(&Outcome { pid: ANY, ..outcome.clone() })?))),
    )
}

/// Returns whether there were none.
fn report_refusals(targets: &Targets, outcomes: &[Outcome]) -> bool {
    let refusals = worded(targets, outcomes, Outcome::refusal);
    refusals.iter().for_each(|refusal| complain(refusal));
    refusals.is_empty()
}
