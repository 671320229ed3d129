//! Puts one request to one channel and waits for the reply.
//!
//! A mailbox holds one request, so monitors take turns under a file lock. A request expires, and is
//! withdrawn when we stop waiting, so a job never acts on one late.

use std::fs::TryLockError;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::descriptor::{Channel, is_written_by};
use crate::channel::layout::{Header, REPLY, REQUEST};
use crate::channel::mailbox::{Ask, Reply, Request};
use crate::channel::unix_ms;
use crate::monitor::proc::PROC;
use crate::monitor::sample::Process;
use crate::monitor::text::{Text, clip};
use crate::monitor::units::span;

const POLL: Duration = Duration::from_millis(2);
const MESSAGE_WIDTH: usize = 400;
/// A flag that lets the job drop the request once the lock is free, as it is when we are killed.
const WHILE_LOCKED: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error("it has exited or closed its channel")]
    Gone,
    #[error("its mailbox cannot be used ({0})")]
    Unusable(Text),
    #[error("another monitor is using its mailbox; try again")]
    InUse,
    /// The job's own reason.
    #[error("{0}")]
    Refused(Text),
    #[error(
        "its agent is from vramscope 0.1.0, and could harm it over this; restart the job to upgrade the agent"
    )]
    OldAgent,
    #[error("its reply makes no sense; upgrade vramscope")]
    Senseless,
    #[error("the request was withdrawn")]
    Withdrawn,
    #[error("it took the request and after {} is still {state}; look again in a moment", span(*waited_ms))]
    Unfinished { state: Text, waited_ms: u64 },
    #[error(
        "it did not answer within {}, perhaps because it is in one long C call. The request has expired and will not \
         run; try again, or wait longer with --timeout",
        span(*waited_ms)
    )]
    Unanswered { waited_ms: u64 },
}

fn unusable(cause: impl ToString) -> Error {
    Error::Unusable(cause.to_string().into())
}

/// The request is withdrawn as soon as `is_wanted` returns false.
pub fn ask<T: DeserializeOwned>(
    process: &Process,
    descriptor: i32,
    ask: Ask,
    flags: u32,
    timeout: Duration,
    is_wanted: impl Fn() -> bool,
) -> Result<T, Error> {
    let deadline = Instant::now() + timeout;
    let deadline_ms = unix_ms().saturating_add(timeout.as_millis() as u64);
    PROC.stat_of(process.identity()).ok_or(Error::Gone)?;
    let channel = Channel::open(process, descriptor, OFlags::RDWR).map_err(|_| Error::Gone)?;
    let header = Header::read(&channel.file).map_err(unusable)?;
    // This is what ties the request to the process that the user saw, whoever has its PID by now.
    if !is_written_by(&header, process) {
        return Err(Error::Gone);
    }
    if !header.scans_safely && !matches!(ask, Ask::Predict | Ask::EmptyCache) {
        return Err(Error::OldAgent);
    }
    take_turn(&channel, deadline)?;

    let flags = flags | WHILE_LOCKED;
    let request =
        Request { id: RandomState::new().hash_one(deadline_ms), deadline_ms, ask: Some(ask), flags };
    REQUEST.write(&channel.file, &request.encode()).map_err(unusable)?;
    channel.ring(&header);
    let mut working = None;
    let outcome = loop {
        let reply = REPLY.read(&channel.file).and_then(|bytes| Reply::decode(&bytes));
        if let Some(Reply { body, .. }) = reply.ok().filter(|reply| reply.id == request.id) {
            let said = |key: &str| Some(clip(&Text::from(body.get(key)?.as_str()?), MESSAGE_WIDTH).into());
            if let Some(error) = said("error") {
                break Err(Error::Refused(error));
            }
            working = said("working");
            if working.is_none() {
                break serde_json::from_value(body).map_err(|_| Error::Senseless);
            }
        }
        if PROC.stat_of(process.identity()).is_none_or(|stat| stat.state == 'Z') {
            break Err(Error::Gone);
        }
        if !is_wanted() {
            break Err(Error::Withdrawn);
        }
        if Instant::now() >= deadline {
            let waited_ms = (timeout.as_millis() as u64).max(1_000);
            break Err(working
                .map_or(Error::Unanswered { waited_ms }, |state| Error::Unfinished { state, waited_ms }));
        }
        std::thread::sleep(POLL);
    };
    // This stops work that is under way, and forbids a late start even if the clock is set back.
    let _ = REQUEST.write(&channel.file, &[]);
    outcome
}

/// The lock is held until the channel is closed. A job takes it only for an instant, to see if we are gone.
fn take_turn(channel: &Channel, deadline: Instant) -> Result<(), Error> {
    loop {
        match channel.file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => std::thread::sleep(POLL),
            Err(TryLockError::WouldBlock) => return Err(Error::InUse),
            Err(TryLockError::Error(error)) => return Err(unusable(error)),
        }
    }
}
