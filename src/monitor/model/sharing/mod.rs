//! Decides how room is made for a sharing job whose request was refused: whom to ask, whether to wait, and when to stop.
//!
//! Each job that waits runs this for itself, on what all of them publish. Where two need each other's memory, the one
//! that began later gives up and the other waits for it to go, so they never both hang or both die.

#[cfg(test)]
mod tests;

use itertools::Itertools;

use super::{Model, Row, Split};
use crate::monitor::sample::ledger::Waiting;
use crate::monitor::sample::{Floors, Pid};
use crate::monitor::text::{Text, list};
use crate::monitor::units::{Bytes, span};

/// The driver rounds a request up, and needs page tables for it.
const OVERHEAD: Bytes = Bytes::mib(4);
/// A job that was asked is left alone for this long.
const ASK_AGAIN_MS: u64 = 250;
/// A deadlock must last this long, since the other job may only be about to be served.
const DEADLOCK_MS: u64 = 100;
/// Beyond its own time, a job waits this long for one that has given way to it to exit.
const GRACE_MS: u64 = 10_000;
/// A job that has left the driver's list may take this long to give its memory back.
const LEAVING_MS: u64 = 3_000;
/// A job that has held its memory for this long is not at a peak.
const LONGEST_PEAK_MS: u64 = 60_000;

/// Another job of the same user that shares the GPU.
#[derive(Clone, Debug, Default)]
pub struct Neighbour {
    pub pid: Pid,
    pub used: Bytes,
    /// What it could return now.
    pub releasable: Bytes,
    /// What it could return at its usual low point.
    pub above_floor: Bytes,
    pub idle_ms: u64,
    pub waiting: Option<Waiting>,
    /// How long ago it was refused room, if so lately that it may be about to exit. 0 if it is exiting.
    pub refused_ms: Option<u64>,
    pub is_stopped: bool,
    /// It is stopped, or its figures are late or contradict the driver's.
    pub is_unreachable: bool,
}

/// The GPU at one moment.
#[derive(Clone, Debug, Default)]
pub struct Situation {
    pub free: Bytes,
    pub total: Bytes,
    /// What the borrower itself holds.
    pub own: Bytes,
    pub neighbours: Vec<Neighbour>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Move {
    /// There is room now.
    Retry,
    Ask(Pid),
    Wait,
    GiveUp(Why),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Why {
    TooLarge,
    NotEnough,
    TimedOut,
    /// That job was waiting first, for this one's memory.
    GaveWay(Pid),
}

struct Asked {
    pid: Pid,
    at_ms: u64,
    /// What it returned in all, or why it would not.
    answer: Result<Bytes, Text>,
}

/// One request's wait for room.
pub struct Borrower {
    pid: Pid,
    request: Waiting,
    wait_ms: u64,
    asked: Vec<Asked>,
    deadlocked_ms: Option<u64>,
    /// When the neighbours last had enough between them.
    hopeful_ms: Option<u64>,
}

impl Neighbour {
    /// `None` unless the row's process shares.
    pub fn of(model: &Model, row: &Row) -> Option<Self> {
        let process = model.process(row)?;
        let (sharing, split) = (process.sharing()?, row.split());
        let releasing = split.filter(|split| split.pools.iter().any(|pool| pool.can_release));
        let floor = |split: &Split| {
            let has_settled = |floors: &&Floors| {
                (LONGEST_PEAK_MS..=30 * LONGEST_PEAK_MS)
                    .contains(&(u64::from(floors.period_ms) * floors.mib.len() as u64))
            };
            // The climb at a job's start is no level that it returns to.
            let levels = split.history.iter().filter(has_settled).flat_map(|floors| {
                floors
                    .mib
                    .iter()
                    .tuple_windows()
                    .skip_while(|(before, after)| before < after)
                    .map(|(&mib, _)| mib)
            });
            Bytes::mib(levels.min().unwrap_or(0).into()).min(split.live)
        };
        let refused_ms =
            sharing.refusal.as_ref().map(|refusal| model.sample.time_ms.saturating_sub(refusal.time_ms));
        Some(Self {
            pid: row.pid,
            used: row.used.unwrap_or_default(),
            releasable: releasing.and(row.releasable()).unwrap_or_default(),
            above_floor: releasing.map_or(Bytes::ZERO, |split| split.held() - floor(split)),
            idle_ms: split.and_then(Split::idle_ms).unwrap_or(0),
            waiting: sharing.waiting,
            refused_ms: if process.is_leaving() { Some(0) } else { refused_ms.filter(|&ms| ms < GRACE_MS) },
            is_stopped: process.is_stopped(),
            is_unreachable: process.is_stopped() || row.disagrees() || split.is_some_and(Split::is_silent),
        })
    }

    /// What may come back from it by itself.
    fn may_free(&self) -> Bytes {
        if self.refused_ms.is_some() { self.used } else { self.above_floor }
    }
}

impl Borrower {
    pub fn new(pid: Pid, request: Waiting, wait_ms: u64) -> Self {
        Self { pid, request, wait_ms, asked: Vec::new(), deadlocked_ms: None, hopeful_ms: None }
    }

    /// `now_ms` counts from the start of this wait.
    pub fn next_move(&mut self, now_ms: u64, situation: &Situation) -> Move {
        let Situation { free, total, own, neighbours } = situation;
        let missing = self.request.bytes + OVERHEAD - *free;
        if missing == Bytes::ZERO {
            return Move::Retry;
        } else if self.request.bytes + *own > *total {
            return Move::GiveUp(Why::TooLarge);
        }
        let (waiting, running): (Vec<_>, Vec<_>) = neighbours.iter().partition(|it| it.waiting.is_some());
        let from_running: Bytes = running.iter().map(|it| it.may_free()).sum();
        let from_waiting: Bytes = waiting.iter().map(|it| it.used).sum();
        let is_hopeful = from_running + from_waiting >= missing;
        self.hopeful_ms = is_hopeful.then_some(now_ms).or(self.hopeful_ms);
        let lenders = running.iter().copied().filter(|it| self.may_ask(now_ms, it)).collect_vec();
        // No cache is taken that would not be enough. One job alone is best, and of several such the idlest.
        let is_in_time = now_ms <= self.wait_ms + GRACE_MS;
        if is_in_time && lenders.iter().map(|it| it.releasable).sum::<Bytes>() >= missing {
            let best =
                lenders.iter().max_by_key(|it| (it.releasable.min(missing), it.idle_ms, it.releasable));
            return best.map_or(Move::Wait, |it| Move::Ask(it.pid));
        }
        if !is_hopeful {
            let may_be_coming = is_in_time && self.hopeful_ms.is_some_and(|then| now_ms < then + LEAVING_MS);
            return if may_be_coming { Move::Wait } else { Move::GiveUp(Why::NotEnough) };
        }
        // Those that wait are served in turn if the running jobs can do that. Otherwise one has to go.
        let needs_ours = |other: &&&Neighbour| {
            other.waiting.is_some_and(|it| {
                let lacks = it.bytes + OVERHEAD - *free;
                (it.since_ms, other.pid) < (self.request.since_ms, self.pid)
                    && from_running < lacks
                    && !other.is_unreachable
            })
        };
        let earlier = waiting.iter().find(needs_ours).filter(|_| from_running < missing);
        self.deadlocked_ms = earlier.map(|_| self.deadlocked_ms.unwrap_or(now_ms));
        // The wait is longer only if it depends on a job that must give way, or has done so meanwhile.
        let staying = running.iter().filter(|it| it.refused_ms.is_none_or(|ago| ago > now_ms));
        let is_one_going = staying.map(|it| it.may_free()).sum::<Bytes>() < missing;
        match earlier.zip(self.deadlocked_ms) {
            Some((earlier, since_ms)) if now_ms >= since_ms + DEADLOCK_MS => {
                Move::GiveUp(Why::GaveWay(earlier.pid))
            }
            _ if now_ms < self.wait_ms || (self.wait_ms > 0 && is_one_going && is_in_time) => Move::Wait,
            _ => Move::GiveUp(Why::TimedOut),
        }
    }

    fn may_ask(&self, now_ms: u64, neighbour: &Neighbour) -> bool {
        let last = self.asked.iter().find(|asked| asked.pid == neighbour.pid);
        let is_rested =
            last.is_none_or(|asked| now_ms >= asked.at_ms + ASK_AGAIN_MS && now_ms < self.wait_ms);
        neighbour.releasable > Bytes::ZERO && !neighbour.is_unreachable && is_rested
    }

    pub fn hear(&mut self, now_ms: u64, pid: Pid, answer: Result<Bytes, Text>) {
        let earlier =
            self.asked.extract_if(.., |asked| asked.pid == pid).filter_map(|asked| asked.answer.ok()).sum();
        self.asked.push(Asked { pid, at_ms: now_ms, answer: answer.map(|returned| returned + earlier) });
    }

    /// Who was asked and why that was not enough, for the job's report.
    pub fn explain(&self, now_ms: u64, why: Why, situation: &Situation) -> String {
        let asked = self.asked.iter().map(|Asked { pid, answer, .. }| match answer {
            Ok(returned) => format!("{pid} returned {returned}"),
            Err(why) => format!("{pid} did not lend, as {why}"),
        });
        let stopped = situation.neighbours.iter().filter(|it| it.is_stopped);
        let stopped =
            stopped.map(|it| format!("{} is stopped, with {} that it cannot lend", it.pid, it.used));
        let holding =
            situation.neighbours.iter().filter(|it| it.may_free() > Bytes::ZERO || it.waiting.is_some());
        let missing =
            format!("{} of {} was still missing", self.request.bytes - situation.free, self.request.bytes);
        let reason = match why {
            Why::TooLarge => "the request would not fit even with the GPU to itself".into(),
            Why::GaveWay(pid) => {
                format!("it gave way to {pid}, which had been waiting longer for this job's memory")
            }
            _ if situation.neighbours.is_empty() => "no other job of this user shares this GPU".into(),
            Why::NotEnough => {
                let most: Bytes = situation.neighbours.iter().map(Neighbour::may_free).sum();
                format!("{missing}, and the sharing jobs could spare at most {most}")
            }
            Why::TimedOut => {
                format!("{missing} after {} of waiting for {}", span(now_ms), list(holding.map(|it| it.pid)))
            }
        };
        let nobody = self.asked.is_empty().then(|| "no job had enough idle cache to be asked".into());
        let nobody = nobody.filter(|_| why != Why::TooLarge && !situation.neighbours.is_empty());
        asked.chain(nobody).chain(stopped).chain([reason]).join("; ")
    }
}

impl Situation {
    /// A larger request would be refused for the same reason.
    pub fn most_to_be_had(&self, why: Why) -> Bytes {
        let from = |each: fn(&Neighbour) -> Bytes| self.free + self.neighbours.iter().map(each).sum();
        match why {
            Why::TooLarge => self.total - self.own,
            Why::NotEnough => from(Neighbour::may_free),
            Why::TimedOut | Why::GaveWay(_) => from(|it| it.releasable),
        }
    }
}
