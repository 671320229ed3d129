//! Asks a job's agent what keeps its live memory alive.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{askable, mailbox};
use crate::channel::mailbox::Ask;
use crate::diagnose::Look;
use crate::sample::{Pid, Source};
use crate::text::Text;
use crate::units::Bytes;

/// The agent spends at most 85% of this, and says so if that was not enough.
const PATIENCE: Duration = Duration::from_secs(30);
const WITH_GARBAGE: u32 = 1;

/// The agent's reply. Its serialised form is part of the JSON contract.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub live: Bytes,
    pub named: Bytes,
    /// Largest first. They never overlap.
    pub holders: Vec<Holder>,
    /// What no name reaches, if that was looked for.
    pub garbage: Option<Bytes>,
    /// Unnamed blocks with the sizes of libraries' workspaces.
    pub workspaces: Bytes,
    /// Why the answer is incomplete, if it is.
    pub partial: Option<Text>,
    /// The job's PyTorch is too old to show what autograd graphs hold.
    pub opaque_graphs: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    /// Every one of these must go before the bytes are freed.
    pub paths: Vec<Text>,
    pub more_paths: u32,
    pub bytes: Bytes,
    pub storages: u64,
    /// The part that is held only through autograd graphs.
    pub autograd: Bytes,
    /// The part that is in storages of which the job's tensors show under a quarter.
    pub pinned_by_views: Bytes,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub path: Text,
    pub bytes: Bytes,
}

pub fn ask(look: &Look, pid: Pid, garbage: bool, timeout: Option<Duration>) -> Result<Report, String> {
    let ask = || {
        let process = askable(look, pid)?;
        let agent = process.channels.iter().find(|channel| channel.source == Source::Agent);
        let agent =
            agent.ok_or("it has no Python agent, and its allocator does not know who owns a buffer")?;
        mailbox::ask(
            process,
            agent.descriptor,
            (Ask::Holders, if garbage { WITH_GARBAGE } else { 0 }),
            timeout.unwrap_or(PATIENCE),
        )
    };
    ask().map_err(|why| format!("cannot name the holders in {pid}: {why}"))
}
