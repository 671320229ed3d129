//! Takes the steps of every action, on this host or through another's vramscope.
//!
//! `--readonly`, the check of a process's identity, a launcher's ranks and the offer to attach are applied here, once.
//! What a yes would do never leaves the host that planned it, so nothing can be committed that was not proposed.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::jobs::{Jobs, Targets};
use super::refusal::{Refusal, Refused};
use super::{Action, Call, Consent, Outcome, Proposal, Reply, Request, Step, Token};
use super::{attach, clean, demo, empty, environment, holders, kill, peak, tidy};
use crate::monitor::model::{Look, Row};
use crate::monitor::source::Scan;
use crate::monitor::source::monitor::Monitor;
use crate::monitor::source::remote::Remote;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub is_readonly: bool,
    /// How long a job may take to answer, in place of each action's own limit.
    pub timeout: Option<Duration>,
}

pub enum Host {
    Local(Arc<Monitor>),
    /// With the time that it may take over a step.
    Remote(Arc<Remote>, Duration),
    Demo,
}

pub struct Pipeline {
    host: Host,
    policy: Policy,
    /// What a yes to the latest proposal would do.
    pending: Mutex<Option<(Token, Commit)>>,
}

/// What an action has to work with.
pub(super) struct Context<'a> {
    pub monitor: &'a Monitor,
    pub timeout: Option<Duration>,
    /// False once nobody waits for the reply.
    pub is_wanted: &'a (dyn Fn() -> bool + Sync),
}

type Commit = Box<dyn FnOnce(&Context) -> Result<Next, Refused> + Send>;

/// A `Step`, before its commit is exchanged for a token.
pub(super) enum Next {
    Propose(Proposal, Option<Commit>),
    Done(Outcome),
}

impl Next {
    pub fn propose(
        proposal: Proposal,
        has_work: bool,
        commit: impl FnOnce(&Context) -> Result<Next, Refused> + Send + 'static,
    ) -> Self {
        Self::Propose(proposal, has_work.then(|| Box::new(commit) as Commit))
    }
}

impl Policy {
    pub fn allow_changes(self) -> Result<(), Refusal> {
        if self.is_readonly { Err(Refusal::ReadOnly) } else { Ok(()) }
    }

    /// The request, as far as it is allowed.
    pub fn admit(self, request: Request) -> Result<Request, Refusal> {
        if !request.action.only_looks() && request.consent != Consent::DryRun {
            self.allow_changes()?;
        }
        Ok(Request { may_offer_attach: request.may_offer_attach && self.allow_changes().is_ok(), ..request })
    }
}

impl Pipeline {
    pub fn new(host: Host, policy: Policy) -> Self {
        Self { host, policy, pending: Mutex::default() }
    }

    /// Blocks until the step is taken, or `is_wanted` returns false.
    pub fn call(&self, call: Call, is_wanted: &(dyn Fn() -> bool + Sync)) -> Reply {
        let call = match call {
            Call::Plan(request) => Call::Plan(self.policy.admit(request)?),
            commit => commit,
        };
        let monitor = match &self.host {
            Host::Local(monitor) => monitor,
            Host::Remote(remote, timeout) => return forward(remote, &call, *timeout, is_wanted),
            Host::Demo if let Call::Plan(request) = &call => return demo::answer(request),
            Host::Demo => return Err(Refusal::Expired.into()),
        };
        let context = Context { monitor, timeout: self.policy.timeout, is_wanted };
        let pending = || self.pending.lock();
        let next = match call {
            Call::Plan(request) => plan(&context, request)?,
            Call::Commit(token) => {
                let commit = pending().take_if(|(own, _)| *own == token);
                commit.ok_or(Refusal::Expired)?.1(&context)?
            }
        };
        Ok(match next {
            Next::Done(outcome) => Step::Done(outcome),
            Next::Propose(proposal, commit) => {
                // A plan that was walked away from must not displace a later one.
                let token = commit
                    .filter(|_| is_wanted())
                    .map(|commit| pending().insert((Token(RandomState::new().hash_one(())), commit)).0);
                Step::Proposed(proposal, token)
            }
        })
    }
}

fn forward(remote: &Remote, call: &Call, timeout: Duration, is_wanted: impl Fn() -> bool) -> Reply {
    let may_change = match call {
        Call::Plan(request) => {
            request.consent == Consent::Given && !matches!(request.action, Action::Clean(_))
        }
        Call::Commit(_) => true,
    };
    remote.act(call, timeout, is_wanted).map_err(|failure| Refusal::Host {
        why: failure.why.into(),
        is_outcome_unknown: may_change && failure.may_be_done,
    })?
}

fn plan(context: &Context, request: Request) -> Result<Next, Refused> {
    let action = request.action;
    let mut jobs = Jobs::find(look_for(context.monitor, &request), &request.targets);
    if matches!(
        action,
        Action::Attach(_) | Action::EmptyCache | Action::Tidy | Action::Holders(_) | Action::Peak(_)
    ) {
        jobs.expand_launchers();
        if request.may_offer_attach && !matches!(action, Action::Attach(_)) {
            let is_for_any = matches!(action, Action::Holders(_));
            return attach::offer(context, jobs, is_for_any, move |context, jobs| {
                start(context, jobs, request)
            });
        }
    }
    start(context, jobs, request)
}

fn look_for(monitor: &Monitor, request: &Request) -> Look {
    let ends_processes = matches!(request.action, Action::Kill(_) | Action::Clean(_));
    // A monitor that has been running may not yet have noticed a new channel or a fork.
    let is_thorough = ends_processes || matches!(request.targets, Targets::Seen(_));
    let look = monitor.look(if is_thorough { Scan::Thorough } else { Scan::Routine });
    let is_first = look.model.elapsed_ms.is_none();
    match request.action {
        Action::Clean(_) if look.is_unsettled() => {
            monitor.watched_look(|look, orphans| clean::is_cleanable(look, &request.targets, orphans), |_| {})
        }
        Action::Kill(_) if is_first && look.is_unsettled() => monitor.settled_look(),
        Action::EmptyCache if look.model.rows.iter().any(Row::disagrees) => monitor.settled_look(),
        _ => look,
    }
}

fn start(context: &Context, jobs: Jobs, request: Request) -> Result<Next, Refused> {
    let Request { action, targets, consent, .. } = request;
    let next = match action {
        Action::Attach(share) => attach::plan(context, jobs, share, consent),
        Action::EmptyCache => empty::plan(context, jobs, consent),
        Action::Tidy => tidy::plan(context, jobs),
        Action::Holders(question) => Next::Done(holders::ask(context, &jobs, question)),
        Action::Peak(window) => Next::Done(peak::ask(context, &jobs, window)),
        Action::Environment => Next::Done(environment::read(&jobs)?),
        Action::Kill(manner) => kill::plan(&jobs, manner)?,
        Action::Clean(grace) => clean::plan(&jobs.look, targets, grace)?,
    };
    Ok(match next {
        Next::Propose(proposal, _) if consent == Consent::DryRun => Next::Propose(proposal, None),
        next => next,
    })
}
