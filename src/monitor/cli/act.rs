//! The commands that act on jobs.
//!
//! Each lists its targets and asks before it changes anything. The work and its measurement are in
//! `action`.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use super::args::{Clean, Consent, EmptyCache, Kill, Options};
use super::output::is_confirmed;
use super::progress::watched_look;
use super::{Done, Failure, attach, complain, conclude, print, print_json};
use crate::monitor::action::plan::{Plan, certain_orphans, may_clean};
use crate::monitor::action::ranks::Targets;
use crate::monitor::action::{empty, kill};
use crate::monitor::model::orphans::Orphans;
use crate::monitor::model::{Kind, Look};
use crate::monitor::output::{gpu, table};
use crate::monitor::sample::{Identity, Pid};
use crate::monitor::source::Scan;
use crate::monitor::source::monitor::Monitor;

pub const CHANGED: &str = "nothing was signalled, as the orphans have changed; run it again";

pub fn empty_cache(options: &Options, request: &EmptyCache) -> Done {
    if !request.dry_run {
        options.allow_actions()?;
    }
    let monitor = options.monitor()?;
    let mut look = monitor.look(Scan::Routine);
    if look.model.rows.iter().any(|row| row.disagrees()) {
        look = monitor.settled_look();
    }
    let targets =
        Targets::of(&look, &if request.all { empty::attached(&look) } else { request.pids.clone() });
    let look = attach::offer(options, &monitor, look, &targets)?;

    let outcomes = if request.dry_run {
        empty::predict(&look, &targets.pids, options.timeout)
    } else {
        empty::empty(&monitor, &look, &targets.pids, options.timeout)
    };
    let worded = |words: fn(&empty::Outcome) -> Option<String>| {
        targets
            .once_each(outcomes.iter().filter_map(|outcome| Some((outcome.pid, words(&outcome.of_any())?))))
    };
    let printed = if options.json {
        print_json(&serde_json::json!({"results": outcomes}))
    } else if outcomes.is_empty() {
        match gpu::unlisted(look.model.sample.gpus.iter()).join("\n") {
            unknown if unknown.is_empty() => {
                print("No job is attached. Attach a running Python job with `vramscope attach PID`.\n")
            }
            unknown => print(&format!("{unknown}\nNo attached job was found.\n")),
        }
    } else {
        print(&worded(empty::Outcome::sentence).into_iter().map(|line| line + "\n").collect::<String>())
    };
    let refusals = worded(empty::Outcome::refusal);
    refusals.iter().for_each(|refusal| complain(refusal));
    conclude(printed, refusals.is_empty())
}

pub fn kill(options: &Options, request: &Kill) -> Done {
    options.allow_actions()?;
    let monitor = options.monitor()?;
    let mut look = monitor.look(Scan::Thorough);
    if look.is_unsettled() {
        look = monitor.settled_look();
    }
    let plan = Plan::new(&look, &request.pids).map_err(Failure::Failed)?;
    tell(options, !request.consent.yes, plan.victim_lines().chain(plan.warnings.clone()))?;
    confirm(&plan.question(grace(&request.consent)), &request.consent)?;
    carry_out(&monitor, &plan, options, &request.consent)
}

pub fn clean(options: &Options, request: &Clean) -> Done {
    if !request.dry_run {
        options.allow_actions()?;
    }
    let monitor = options.monitor()?;
    let look = watched_look(&monitor, is_cleanable);
    let (plan, lines) = survey(&look).map_err(Failure::Failed)?;
    let pids: Vec<Pid> = certain(&look).iter().map(|victim| victim.pid).collect();

    let acts = !pids.is_empty() && !request.dry_run;
    let unlisted = gpu::unlisted(look.model.sample.gpus.iter());
    tell(options, acts && !request.consent.yes, lines.into_iter())?;
    if !acts {
        return match (options.json, pids.is_empty()) {
            (true, _) if request.dry_run => {
                print_json(&serde_json::json!({"would_end": pids, "expected": plan.expected()}))
            }
            (true, _) => print_json(&kill::Outcome { returned: plan.expected(), ..Default::default() }),
            (false, true) if !unlisted.is_empty() => print("Nothing was signalled.\n"),
            (false, true) => print("There are no certain orphans to end.\n"),
            (false, false) => print(&format!("Nothing was signalled. {}\n", plan.promise())),
        };
    }
    confirm(&plan.question(grace(&request.consent)), &request.consent)?;
    // The question may have stood for a long time.
    let still_certain =
        if request.consent.yes { certain(&look) } else { certain(&monitor.look(Scan::Thorough)) };
    if plan.victims.iter().any(|victim| !still_certain.contains(&victim.identity())) {
        return Err(Failure::Failed(CHANGED.into()));
    }
    carry_out(&monitor, &plan, options, &request.consent)
}

pub fn is_cleanable(look: &Look, orphans: &Orphans) -> bool {
    may_clean(look, &orphans.pids)
}

/// The plan to end the certain orphans, and the lines that say who is ended and who is not.
pub fn survey(look: &Look) -> Result<(Plan, Vec<String>), String> {
    let pids: Vec<Pid> = certain(look).iter().map(|victim| victim.pid).collect();
    let plan = Plan::new(look, &pids)?;
    let mut lines = gpu::unlisted(look.model.sample.gpus.iter());
    lines.extend(orphan_lines(look, &pids).chain(plan.victim_lines()));
    Ok((plan, lines))
}

/// Each finding of orphans: first those that are left alone, with the reason, and then the victims'.
fn orphan_lines(look: &Look, victims: &[Pid]) -> impl Iterator<Item = String> {
    let orphans = look.findings.iter().filter(|finding| finding.kind == Kind::Orphan);
    let (doomed, spared): (Vec<_>, Vec<_>) =
        orphans.partition(|finding| finding.pids.iter().any(|pid| victims.contains(pid)));
    let left_alone = spared.into_iter().map(|finding| {
        let why = if may_clean(look, &finding.pids) { "it is not certain" } else { "it is another user's" };
        format!("{}\n  Left alone, as {why}.", table::finding(finding))
    });
    left_alone.chain(doomed.into_iter().map(|finding| format!("! {}", finding.evidence)))
}

fn certain(look: &Look) -> Vec<Identity> {
    let pids = certain_orphans(look).flat_map(|finding| &finding.pids);
    pids.filter_map(|pid| Some(look.model.sample.processes.get(pid)?.identity())).collect()
}

/// Lists what is about to happen. Whoever will be asked must see it, wherever standard output goes.
pub fn tell(options: &Options, will_ask: bool, lines: impl Iterator<Item = String>) -> Done {
    let text: String = lines.map(|line| line + "\n").collect();
    let is_told = if will_ask || options.json {
        write!(std::io::stderr(), "{text}").is_ok()
    } else {
        print(&text).is_ok()
    };
    if is_told {
        Ok(())
    } else {
        Err(Failure::Failed("the victims could not be listed, so nothing was signalled".into()))
    }
}

pub fn grace(consent: &Consent) -> Duration {
    consent.grace.unwrap_or(kill::GRACE)
}

pub fn confirm(question: &str, consent: &Consent) -> Done {
    if consent.yes {
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        return Err(Failure::Failed(
            "nothing was signalled, as there is no terminal to ask on; add --yes to go ahead".into(),
        ));
    }
    match is_confirmed(question) {
        true => Ok(()),
        false => Err(Failure::Failed("nothing was signalled".into())),
    }
}

fn carry_out(monitor: &Monitor, plan: &Plan, options: &Options, consent: &Consent) -> Done {
    let outcome = kill::execute(monitor, plan, grace(consent));
    outcome.failures.iter().for_each(|failure| complain(failure));
    let printed = if options.json { print_json(&outcome) } else { print(&(outcome.sentence() + "\n")) };
    conclude(printed, outcome.failures.is_empty())
}
