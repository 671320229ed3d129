//! Puts one request to one channel and waits for the reply.
//!
//! A mailbox holds one request, so monitors take turns under a file lock. A request expires, and is
//! withdrawn when we stop waiting, so a job never acts on one late.

use std::fs::TryLockError;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use serde::de::DeserializeOwned;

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

/// The error completes the sentence "it cannot be done, because ...", and gives the remedy.
/// The request is withdrawn as soon as `is_wanted` returns false.
pub fn ask<T: DeserializeOwned>(
    process: &Process,
    descriptor: i32,
    ask: Ask,
    flags: u32,
    timeout: Duration,
    is_wanted: impl Fn() -> bool,
) -> Result<T, String> {
    let deadline = Instant::now() + timeout;
    let deadline_ms = unix_ms().saturating_add(timeout.as_millis() as u64);
    let gone = || "it has exited or closed its channel".to_owned();
    PROC.stat_of(process.identity()).ok_or_else(gone)?;
    let channel = Channel::open(process, descriptor, OFlags::RDWR).map_err(|_| gone())?;
    let header = Header::read(&channel.file).map_err(|damage| damage.to_string())?;
    // This is what ties the request to the process that the user saw, whoever has its PID by now.
    if !is_written_by(&header, process) {
        return Err(gone());
    }
    take_turn(&channel, deadline)?;

    let flags = flags | WHILE_LOCKED;
    let request =
        Request { id: RandomState::new().hash_one(deadline_ms), deadline_ms, ask: Some(ask), flags };
    REQUEST
        .write(&channel.file, &request.encode())
        .map_err(|error| format!("its mailbox cannot be written ({error})"))?;
    channel.ring(&header);
    let mut working = None;
    let outcome = loop {
        let reply = REPLY.read(&channel.file).and_then(|bytes| Reply::decode(&bytes));
        if let Some(Reply { body, .. }) = reply.ok().filter(|reply| reply.id == request.id) {
            let said = |key: &str| Some(clip(&Text::from(body.get(key)?.as_str()?), MESSAGE_WIDTH));
            if let Some(error) = said("error") {
                break Err(error);
            }
            working = said("working");
            if working.is_none() {
                break serde_json::from_value(body)
                    .map_err(|_| "its reply makes no sense; upgrade vramscope".into());
            }
        }
        if PROC.stat_of(process.identity()).is_none_or(|stat| stat.state == 'Z') {
            break Err(gone());
        }
        if !is_wanted() {
            break Err("the request was withdrawn".into());
        }
        if Instant::now() >= deadline {
            break Err(silence(working, timeout));
        }
        std::thread::sleep(POLL);
    };
    // This stops work that is under way, and forbids a late start even if the clock is set back.
    let _ = REQUEST.write(&channel.file, &[]);
    outcome
}

/// The lock is held until the channel is closed. A job takes it only for an instant, to see if we are gone.
fn take_turn(channel: &Channel, deadline: Instant) -> Result<(), String> {
    loop {
        match channel.file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => std::thread::sleep(POLL),
            Err(TryLockError::WouldBlock) => {
                return Err("another monitor is using its mailbox; try again".into());
            }
            Err(TryLockError::Error(error)) => return Err(format!("its mailbox cannot be locked ({error})")),
        }
    }
}

fn silence(working: Option<String>, timeout: Duration) -> String {
    let waited = span((timeout.as_millis() as u64).max(1_000));
    match working {
        Some(state) => {
            format!("it took the request and after {waited} is still {state}; look again in a moment")
        }
        None => format!(
            "it did not answer within {waited}, perhaps because it is in one long C call. The request has \
             expired and will not run; try again, or wait longer with --timeout"
        ),
    }
}
