//! The commands that ask something of jobs or act on them. This shows each proposal and collects the yes.

use std::io::{IsTerminal, Write};
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use rustix::termios::{QueueSelector, tcflush};

use super::args::{Act, Clean, Ending, Options, as_pid};
use super::progress::{ProgressLine, watched_look};
use super::{Done, Failure, complain, conclude, peak, print, print_json};
use crate::monitor::action::holders::Question;
use crate::monitor::action::jobs::Targets;
use crate::monitor::action::kill::{self, Manner};
use crate::monitor::action::pipeline::{Host, Pipeline};
use crate::monitor::action::{Action, Call, Consent, Outcome, Proposal, Reply, Request, Step, clean};
use crate::monitor::advice::Ssh;
use crate::monitor::output::actions::{self, Words};
use crate::monitor::output::holders;
use crate::monitor::source::local::Setup;
use crate::monitor::source::monitor::Monitor;

/// The request that a command makes, unless it is refused out of hand.
pub fn request(options: &Options, command: &Act) -> Result<Request, Failure> {
    let grace = |ending: &Ending| ending.grace.unwrap_or(kill::GRACE);
    let (action, pids, is_dry_run, has_yes) = match command {
        Act::Attach(args) => (Action::Attach(args.share.longest_wait()), args.pids.clone(), false, args.yes),
        Act::EmptyCache(args) => (Action::EmptyCache, args.pids.clone(), args.dry_run, true),
        Act::Tidy(args) => (Action::Tidy, args.pids.clone(), args.dry_run, args.yes),
        Act::Kill(args) => {
            (Action::Kill(Manner::End(grace(&args.ending))), args.pids.clone(), false, args.ending.yes)
        }
        Act::Clean(args) => (Action::Clean(grace(&args.ending)), Vec::new(), args.dry_run, args.ending.yes),
        Act::Peak(args) => {
            if args.device.is_some() {
                return Err(Failure::Usage(
                    "--device is for a snapshot; a job's profile is of its fullest GPU".into(),
                ));
            }
            peak::check_outputs(args)?;
            (Action::Peak(args.seconds), Vec::from_iter(as_pid(&args.which)), false, false)
        }
        Act::Holders(args) => {
            let question = if args.garbage { Question::WithGarbage } else { Question::Holders };
            let growth = args.growth.map(|over| Question::Growth { over, lines: args.lines });
            (Action::Holders(growth.unwrap_or(question)), vec![args.pid], false, false)
        }
    };
    let targets = match command {
        Act::EmptyCache(args) if args.all => Targets::Attached,
        Act::Clean(Clean { job: Some(job), .. }) => Targets::LeftBy(job.to_string().into()),
        _ => Targets::Pids(pids),
    };
    let request = Request {
        action,
        targets,
        consent: match (is_dry_run, has_yes) {
            (true, _) => Consent::DryRun,
            (_, true) => Consent::Given,
            _ => Consent::Ask,
        },
        may_offer_attach: std::io::stdin().is_terminal() && std::io::stderr().is_terminal(),
    };
    options.policy().admit(request).map_err(|why| Failure::Failed(actions::refusal(action, None, &[], &why)))
}

pub fn act(options: &Options, command: &Act) -> Done {
    let request = request(options, command)?;
    let action = request.action;
    let setup = options.setup();
    let setup = Setup { sensors: false, peeks: setup.peeks && !matches!(action, Action::Attach(_)), ..setup };
    let monitor = Arc::new(Monitor::start(setup)?);
    if let Action::Clean(_) = action {
        watched_look(&monitor, |look, orphans| clean::is_cleanable(look, &request.targets, orphans));
    }
    carry_out(options, command, request, Host::Local(monitor), None)
}

/// `ssh` is how the user would reach the host, if it is another.
pub fn carry_out(options: &Options, command: &Act, request: Request, host: Host, ssh: Option<Ssh>) -> Done {
    let Request { action, consent, .. } = request;
    let pipeline = Pipeline::new(host, options.policy());
    let mut call = Call::Plan(request.clone());
    loop {
        let reply = with_progress(&pipeline, call, action);
        let words = Words::of(action, ssh.clone(), &reply);
        let Ok(Step::Proposed(proposal, Some(token))) = reply else {
            let printed = reply.map_or(Ok(()), |step| report(options, &step, consent, &words, command));
            words.failures.iter().for_each(|failure| complain(failure));
            return conclude(printed, words.failures.is_empty());
        };
        let is_offer = matches!(proposal, Proposal::Attach(..)) && !matches!(action, Action::Attach(_));
        call = match confirm(options, action, if is_offer { Consent::Ask } else { consent }, &words) {
            Ok(()) => Call::Commit(token),
            Err(_) if is_offer => Call::Plan(Request { may_offer_attach: false, ..request.clone() }),
            Err(failure) => return Err(failure),
        };
    }
}

fn with_progress(pipeline: &Pipeline, call: Call, action: Action) -> Reply {
    let (started, line) = (Instant::now(), ProgressLine::new());
    pipeline.call(call, &|| {
        actions::progress(action, started.elapsed()).into_iter().for_each(|text| line.show(text));
        true
    })
}

fn report(options: &Options, step: &Step, consent: Consent, words: &Words, command: &Act) -> Done {
    let is_expanded = matches!(command, Act::Holders(args) if args.expand);
    match step {
        Step::Done(Outcome::Peak(answers)) if let Act::Peak(args) = command => {
            peak::of_jobs(options, args, answers)
        }
        _ if options.json => {
            if let Step::Proposed(Proposal::Clean(_), _) = step {
                // Its JSON does not say who is left alone, or which GPUs are unknown.
                tell(options, false, &words.text())?;
            }
            actions::json::document(step, consent).map_or(Ok(()), |document| print_json(&document))
        }
        Step::Done(Outcome::Holders(answers)) => {
            let groups = holders::grouped(answers, is_expanded);
            print(&groups.iter().map(|(who, report)| holders::render(who, report, is_expanded)).join("\n"))
        }
        _ => print(&words.text()),
    }
}

/// Whoever will be asked must see the list, wherever standard output goes.
pub fn tell(options: &Options, will_ask: bool, text: &str) -> Done {
    if will_ask || options.json { Ok(write!(std::io::stderr(), "{text}")?) } else { print(text) }
}

/// Shows a proposal. Only an explicit yes is one, and nothing is done that could not be shown.
pub fn confirm(options: &Options, action: Action, consent: Consent, words: &Words) -> Done {
    let declined =
        |why: &str| Failure::Failed(format!("nothing was {}{why}", actions::names(action).participle));
    let left_out = words.failures.iter().filter(|_| consent == Consent::Ask);
    let text = left_out.fold(words.text(), |text, why| format!("{text}Left out: {why}.\n"));
    tell(options, consent == Consent::Ask, &text)
        .map_err(|_| declined(", as the list could not be shown"))?;
    if consent == Consent::Given {
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        return Err(declined(", as there is no terminal to ask on; add --yes to go ahead"));
    }
    // What was typed before the question is no answer to it.
    tcflush(std::io::stdin(), QueueSelector::IFlush).map_err(std::io::Error::from)?;
    let (caveat, mut answer) = (words.caveat.map(|caveat| textwrap::fill(caveat, 100) + "\n"), String::new());
    let asked = write!(std::io::stderr(), "{}{} [y/N] ", caveat.unwrap_or_default(), words.question);
    let is_answered = asked.and_then(|()| std::io::stdin().read_line(&mut answer)).is_ok();
    if is_answered && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        Ok(())
    } else {
        Err(declined(""))
    }
}
