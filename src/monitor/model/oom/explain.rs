//! Parses a report, and gives the cause, advice and summary to one that a job with no Python left without them.
//!
//! The Python agent explains its own, since it must print them with no executable at hand. The cases in
//! `tests/data/oom-cases.json` hold its `oom` package and this file to the same causes and the same text.

use serde::Deserialize;

use crate::monitor::sample::UNSEEN_PROCESS;
use crate::monitor::sample::oom::{Neighbour, Oom, Report};
use crate::monitor::units::{Bytes, span};

const VERSION: u64 = 1;
/// Where a process cannot find itself in the driver's list, this much may be its own context and libraries.
const CONTEXT_ALLOWANCE: Bytes = Bytes::mib(2_048);
/// Part of the room is always lost between blocks.
const USABLE_PERCENT: u64 = 85;
const MOST_OTHERS: usize = 3;

pub fn parse(json: &[u8]) -> Result<Report, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let damaged = |error| format!("it is damaged ({error}); delete it");
    let Versioned { version } = serde_json::from_slice(json).map_err(damaged)?;
    if version > VERSION {
        return Err(format!(
            "it has version {version} and this vramscope reads {VERSION}; upgrade vramscope"
        ));
    }
    let mut report: Report = serde_json::from_slice(json).map_err(damaged)?;
    if report.text.is_empty() {
        let it = Derived::of(&report);
        report.oom.cause = it.cause(&report).into();
        report.oom.advice = it.advice(&report).into();
        report.text = it.summary(&report).into_iter().map(Into::into).collect();
    }
    Ok(report)
}

/// What a channel carries: the agent's own conclusion, or an allocator's whole report.
pub fn parse_brief(json: &[u8]) -> Option<Oom> {
    let explained = serde_json::from_slice::<Oom>(json).ok().filter(|oom| !oom.cause.is_empty());
    explained.or_else(|| Some(parse(json).ok()?.oom))
}

/// The cause as a clause: `its cache is too fragmented to use`.
pub fn because(oom: &Oom) -> String {
    match &*oom.cause {
        "request" => "one request is larger than the whole GPU",
        "limit" => "it reached its own memory limit",
        "neighbours" => "other processes hold much of the GPU",
        "fragmented" => "its cache is too fragmented to use",
        "live" => "its own live memory left no room",
        newer => newer,
    }
    .into()
}

/// What follows from a report's figures.
struct Derived {
    requested: Bytes,
    needed: Bytes,
    /// What the allocator could have had with no limit, and with its limit.
    unlimited: Bytes,
    room: Bytes,
    /// What other processes hold, and how much of that is beyond those that the report lists.
    elsewhere: Bytes,
    hidden: Bytes,
    rise: Bytes,
}

fn times(size: Bytes, factor: u64) -> Bytes {
    Bytes(size.0.saturating_mul(factor))
}

fn holds(Neighbour { pid, user, used, .. }: &Neighbour) -> String {
    let user = user.as_ref().map(|user| format!(" ({user})")).unwrap_or_default();
    format!("{pid}{user} holds {used}")
}

impl Derived {
    fn of(report: &Report) -> Self {
        let (memory, requested) = (report.memory, report.oom.requested.unwrap_or_default());
        let unlimited = memory.live + memory.cached + memory.free;
        let elsewhere = memory.total - unlimited - memory.other.unwrap_or(CONTEXT_ALLOWANCE);
        Self {
            requested,
            needed: memory.live + requested,
            unlimited,
            room: unlimited.min(memory.limit.unwrap_or(unlimited)),
            elsewhere,
            hidden: elsewhere - report.neighbours.iter().flatten().map(|each| each.used).sum(),
            rise: report.trend.map_or(Bytes::ZERO, |trend| trend.rise),
        }
    }

    /// A cause is reported only if it accounts for much of the GPU, since any free memory might have been enough.
    /// Only PyTorch has a memory fraction, so `limit` is never the answer here.
    fn cause(&self, Report { memory, .. }: &Report) -> &'static str {
        let is_much_stuck = times(memory.cached, 4) >= self.room
            || (times(memory.cached, 10) >= self.room && memory.cached >= self.elsewhere);
        // A leak would fill the neighbours' part too.
        let is_crowded_out = times(self.elsewhere, 10) >= memory.total && self.rise <= self.elsewhere;
        if self.requested > memory.total {
            "request"
        } else if self.needed <= self.room && is_much_stuck {
            "fragmented"
        } else if is_crowded_out && self.needed <= self.unlimited + self.elsewhere {
            "neighbours"
        } else {
            "live"
        }
    }

    fn advice(&self, report: &Report) -> String {
        let Self { requested, room, rise, .. } = *self;
        let (live, cached, total) = (report.memory.live, report.memory.cached, report.memory.total);
        match (&*report.oom.cause, report.memory.other, report.trend) {
            ("request", ..) => {
                let usable = times((room - live).max(Bytes(total.0 / 100)), USABLE_PERCENT);
                let pieces = times(requested, 100).0.div_ceil(usable.0.max(1));
                format!(
                    "One request for {requested} cannot fit in {total}, whatever else is freed. Check its shape, or \
                     do that work in at least {pieces} pieces."
                )
            }
            ("fragmented", ..) => format!(
                "{cached} is stuck between live blocks, in pieces too small for {requested}. Allocate what lives \
                 long first, and use fewer distinct sizes."
            ),
            ("neighbours", ..) => {
                let largest = report.neighbours.iter().flatten().next().filter(|it| it.used >= self.hidden);
                let holder = largest.map_or_else(|| self.held_unseen(), holds);
                let short = requested - (room - live - cached);
                format!(
                    "{holder}, and this job was {short} short. Wait for that memory, or let `vramscope pick` choose \
                     another GPU."
                )
            }
            (_, Some(other), _) if other > self.needed => format!(
                "{other} is outside the allocator, in CUDA's context and other libraries' memory. Free or limit that."
            ),
            (.., Some(trend)) if rise > Bytes::ZERO => {
                let over = span(trend.over_ms);
                format!(
                    "Live memory has grown by {rise} in {over}, to {live}. Something keeps what it allocates."
                )
            }
            _ => format!(
                "With {live} live, out of the {room} that it could have, there was no room for more. Keep less at \
                 once, or use a larger GPU."
            ),
        }
    }

    fn summary(&self, report: &Report) -> Vec<String> {
        let Report { oom, memory, ordinal, .. } = report;
        let rank = report.rank.map(|rank| format!(" (rank {rank})")).unwrap_or_default();
        let place = report.place.as_ref().map(|at| format!(" at {}:{}", at.file, at.line));
        let other = memory.other.map_or("unknown".into(), |other| other.to_string());
        let change =
            if self.rise > Bytes::ZERO { &format!("rose by {}", self.rise) } else { "was not rising" };
        let trend =
            report.trend.map(|it| format!("Trend: live memory {change} in the last {}", span(it.over_ms)));
        let facts = [
            format!("{}{rank} ran out of memory on cuda:{ordinal}: {}.", oom.pid, because(oom)),
            format!("Asked for: {}{}", self.requested, place.unwrap_or_default()),
            format!("It held: {} live, {} cached and {other} other", memory.live, memory.cached),
            format!("The GPU: {} free of {}; {}", memory.free, memory.total, self.others(report)),
        ];
        facts.into_iter().chain(trend).chain([format!("Advice: {}", oom.advice)]).collect()
    }

    fn others(&self, report: &Report) -> String {
        let Some(neighbours) = &report.neighbours else {
            let outside = report.memory.total - self.unlimited;
            return format!(
                "{outside} is held outside its allocator, by processes that cannot be told apart here"
            );
        };
        let named = &neighbours[..neighbours.len().min(MOST_OTHERS)];
        let mut parts: Vec<String> = named.iter().map(holds).collect();
        if neighbours.len() > MOST_OTHERS {
            parts.push(format!("others hold {}", self.elsewhere - named.iter().map(|each| each.used).sum()));
        } else if self.hidden >= UNSEEN_PROCESS {
            parts.push(self.held_unseen());
        }
        if parts.is_empty() { "no other process".into() } else { parts.join(", ") }
    }

    fn held_unseen(&self) -> String {
        format!("{} is held by processes that cannot be seen from here", self.hidden)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn causes_are_worded_as_the_python_agent_words_them() {
        let causes: std::collections::BTreeMap<String, String> =
            serde_json::from_str(include_str!("../../../../tests/data/oom-causes.json")).unwrap();
        let mut oom = parse(include_bytes!("../../../../tests/data/oom-v1.json")).unwrap().oom;
        assert_eq!(causes.len(), 5);
        for (cause, clause) in causes {
            oom.cause = cause.into();
            assert_eq!(because(&oom), clause);
        }
    }

    #[test]
    fn facts_alone_are_explained_as_the_python_agent_explains_them() {
        let cases: Vec<Value> =
            serde_json::from_str(include_str!("../../../../tests/data/oom-cases.json")).unwrap();
        assert!(cases.len() >= 8);
        for case in cases {
            let report = parse(case["report"].to_string().as_bytes()).unwrap();
            assert_eq!(
                json!([report.oom.cause, report.text]),
                json!([case["cause"], case["text"]]),
                "{}",
                case["name"]
            );
        }
    }
}
