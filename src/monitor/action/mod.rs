//! What vramscope can ask of a job or do to it: `Request → plan → Proposal → commit → Outcome`.
//!
//! These are plain values, which pass unchanged between hosts. `pipeline` takes the steps, each action has a file,
//! and `output::actions` finds the words. The command line and the screen only show a proposal and collect a yes.

pub mod attach;
pub mod clean;
mod demo;
pub mod empty;
mod environment;
pub mod holders;
pub mod jobs;
pub mod kill;
pub mod make_room;
pub mod peak;
pub mod pipeline;
pub mod refusal;
pub mod tidy;
pub mod victims;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::jobs::{Answers, Listed, Targets};
use self::refusal::Refused;
use crate::monitor::model::unlisted::Unlisted;
use crate::monitor::profile::Profile;
use crate::monitor::sample::Pid;
use crate::monitor::text::Text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// With the longest that the job is to wait for room, if it is to share.
    Attach(Option<Duration>),
    EmptyCache,
    Tidy,
    Holders(holders::Question),
    /// With how long to record, if not just for a few steps.
    Peak(Option<Duration>),
    Environment,
    Kill(kill::Manner),
    /// With the time between TERM and KILL.
    Clean(Duration),
}

impl Action {
    pub fn only_looks(self) -> bool {
        matches!(self, Self::Holders(_) | Self::Peak(_) | Self::Environment)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub action: Action,
    pub targets: Targets,
    pub consent: Consent,
    /// Someone is there to be asked whether to attach a job that has no agent.
    pub may_offer_attach: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Consent {
    /// Only the proposal is wanted.
    DryRun,
    Ask,
    /// An action whose proposal would tell nothing more than its outcome goes straight to that.
    Given,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    Plan(Request),
    Commit(Token),
}

/// Stands for one proposal of one pipeline, and is good for one commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token(pub u64);

pub type Reply = Result<Step, Refused>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// It has no token in a dry run, or if there is nothing to do.
    Proposed(Proposal, Option<Token>),
    Done(Outcome),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Proposal {
    /// The jobs to attach, and the refusals of others. Any request that needs an agent may begin with this.
    Attach(Vec<Listed>, Answers<bool>),
    EmptyCache(Answers<empty::Cache>),
    Tidy(Answers<tidy::Tidy>),
    Kill(victims::Victims, kill::Manner),
    Clean(clean::Survey),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Attached(Answers<attach::Attached>),
    Emptied(Answers<empty::Cache>),
    /// There was no job to ask, as far as the GPUs list their processes.
    NoneAttached(Vec<Unlisted>),
    Tidied(Answers<tidy::Tidy>),
    Holders(Answers<Option<holders::Holdings>>),
    Peak(Answers<Option<Profile>>),
    /// `NAME=value` lines.
    Environment(Pid, Vec<Text>),
    Ended(kill::Ended),
    Signalled(kill::Signal, Vec<(Pid, kill::Reaction)>),
}
