//! Parses a report, and gives the cause, advice and summary to one that a job with no Python left without them.
//!
//! The Python agent explains its own, since it must print them with no executable at hand. The cases in
//! `tests/data/oom-cases.json` hold its `oom/causes.py` and this file to the same answers.

use serde::Deserialize;

use super::wording::say;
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
    Some(say(&format!("because.{}", oom.cause), &[]))
        .filter(|words| !words.is_empty())
        .unwrap_or(oom.cause.to_string())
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

fn holds(neighbour: &Neighbour) -> String {
    let who = neighbour
        .user
        .as_ref()
        .map_or(neighbour.pid.to_string(), |user| format!("{} ({user})", neighbour.pid));
    say("others.one", &[("who", &who), ("used", &neighbour.used)])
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

    /// Nearly any relief would have let this one request through, so a cause must also be large.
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
        let (memory, requested) = (report.memory, self.requested);
        match (&*report.oom.cause, memory.other, report.trend) {
            ("request", ..) => {
                let room = times((self.room - memory.live).max(Bytes(memory.total.0 / 100)), USABLE_PERCENT);
                let pieces = times(requested, 100).0.div_ceil(room.0.max(1));
                say(
                    "advice.request",
                    &[("requested", &requested), ("total", &memory.total), ("pieces", &pieces)],
                )
            }
            ("fragmented", ..) => {
                say("advice.fragmented", &[("cached", &memory.cached), ("requested", &requested)])
            }
            ("neighbours", ..) => {
                let largest =
                    report.neighbours.iter().flatten().next().filter(|first| first.used >= self.hidden);
                let holder =
                    largest.map_or_else(|| say("others.hidden", &[("elsewhere", &self.hidden)]), holds);
                let short = requested - (self.room - memory.live - memory.cached);
                say("advice.neighbours", &[("holder", &holder), ("short", &short)])
            }
            (_, Some(other), _) if other > self.needed => say("advice.other", &[("other", &other)]),
            (.., Some(trend)) if trend.rise > Bytes::ZERO => say(
                "advice.rising",
                &[("rise", &trend.rise), ("span", &span(trend.over_ms)), ("live", &memory.live)],
            ),
            _ => say("advice.live", &[("live", &memory.live), ("room", &self.room)]),
        }
    }

    fn summary(&self, report: &Report) -> Vec<String> {
        let Report { oom, memory, .. } = report;
        let pid = report.rank.map_or(oom.pid.to_string(), |rank| format!("{} (rank {rank})", oom.pid));
        let place = report
            .place
            .as_ref()
            .map(|at| format!(" {}", say("place", &[("file", &at.file), ("line", &at.line)])));
        let other = memory.other.map_or("unknown".into(), |other| other.to_string());
        let trend = report.trend.map(|trend| {
            let key = if trend.rise > Bytes::ZERO { "trend.rising" } else { "trend.level" };
            say(key, &[("rise", &trend.rise), ("span", &span(trend.over_ms))])
        });
        let mut lines = vec![
            say("headline", &[("pid", &pid), ("ordinal", &report.ordinal), ("because", &because(oom))]),
            say("asked", &[("requested", &self.requested), ("place", &place.unwrap_or_default())]),
            say("held", &[("live", &memory.live), ("cached", &memory.cached), ("other", &other)]),
            say("gpu", &[("free", &memory.free), ("total", &memory.total), ("others", &self.others(report))]),
        ];
        lines.extend(trend.into_iter().chain([say("advice", &[("advice", &oom.advice)])]));
        lines
    }

    fn others(&self, report: &Report) -> String {
        let Some(neighbours) = &report.neighbours else {
            return say("others.unlisted", &[("elsewhere", &(report.memory.total - self.unlimited))]);
        };
        let named = &neighbours[..neighbours.len().min(MOST_OTHERS)];
        let mut parts: Vec<String> = named.iter().map(holds).collect();
        if neighbours.len() > MOST_OTHERS {
            parts.push(say(
                "others.more",
                &[("used", &(self.elsewhere - named.iter().map(|each| each.used).sum()))],
            ));
        } else if self.hidden >= UNSEEN_PROCESS {
            parts.push(say("others.hidden", &[("elsewhere", &self.hidden)]));
        }
        if parts.is_empty() { say("others.none", &[]) } else { parts.join(", ") }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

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
