//! Parses a report, and gives the cause, advice and summary to one that a job with no Python left without them.
//!
//! The Python agent explains its own, since it must print them with no executable at hand. The cases in
//! `tests/data/oom-cases.json` hold its `oom` package and this file to the same causes and the same text.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::monitor::model::breakdown::Part;
use crate::monitor::sample::UNSEEN_PROCESS;
use crate::monitor::sample::ledger::What;
use crate::monitor::sample::oom::{Culprit, Figures, Neighbour, Oom, Report};
use crate::monitor::units::{Bytes, span};

const VERSION: u64 = 1;
/// Where a process cannot find itself in the driver's list, this much may be its own context and libraries.
const CONTEXT_ALLOWANCE: Bytes = Bytes::mib(2_048);
/// A system cannot do without about this much of its memory.
const SYSTEM_ALLOWANCE: Bytes = Bytes::mib(2_048);
/// The share that an allocator loses between its blocks: of those that stay, and of a few large ones.
const LOST_OF_FIXED: f64 = 0.05;
const LOST_OF_LARGE: f64 = 0.28;
/// A piece is as a rule the input of another operation as large, while a variable still has the piece before.
const PIECES_AT_ONCE: f64 = 3.0;
const MOST_PIECES: u32 = 1 << 20;
const MOST_OTHERS: usize = 3;

pub fn parse(json: &[u8]) -> Result<Report, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let damaged = |error| format!("it is damaged ({error})");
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
        report.oom.culprit = Some(it.culprit(&report));
        let remedies = it.remedies(&report);
        report.oom.advice =
            remedies.first().map_or_else(|| it.nothing_fits(&report), |it| it.text.clone()).into();
        report.text = it.summary(&report, &remedies).into_iter().map(Into::into).collect();
        report.rest.insert("remedies".into(), json!(remedies));
    }
    // Earlier releases wrote neither.
    report.rest.entry("remedies").or_insert(json!([]));
    report.rest.entry("batch").or_insert(Value::Null);
    Ok(report)
}

/// What a channel carries: the agent's own conclusion, or an allocator's whole report.
pub fn parse_brief(json: &[u8]) -> Option<Oom> {
    let explained = serde_json::from_slice::<Oom>(json).ok().filter(|oom| !oom.cause.is_empty());
    explained.or_else(|| Some(parse(json).ok()?.oom))
}

/// What took the memory, or else the cause, as a clause: `its cache is too fragmented to use`.
pub fn because(oom: &Oom) -> String {
    if let Some(culprit) = &oom.culprit {
        return culprit.text.to_string();
    }
    match &*oom.cause {
        "request" => "one request is larger than the whole GPU",
        "limit" => "it reached its own memory limit",
        "pools" => "another allocator of the same process holds much of the GPU",
        "neighbours" => "other processes hold much of the GPU",
        "system" => "much of the system memory that the GPU shares is in other use",
        "fragmented" => "its cache is too fragmented to use",
        "live" => "its own live memory left no room",
        newer => newer,
    }
    .into()
}

#[derive(Serialize)]
struct Remedy {
    id: String,
    text: String,
    needs: Bytes,
    changes: Map<String, Value>,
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
    /// With unified memory: what is in other use than by the GPU's listed processes.
    system: Bytes,
    /// Page cache that would have served the request, had the driver reclaimed it.
    unreclaimed: Bytes,
    rise: Bytes,
}

/// What a job with no allocator held, largest first.
fn parts(report: &Report) -> Vec<Part> {
    let mut parts =
        report.rest.get("other").and_then(|parts| Vec::<Part>::deserialize(parts).ok()).unwrap_or_default();
    parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
    parts
}

fn is_native(report: &Report) -> bool {
    report.rest.get("backend").is_some_and(|backend| backend == super::native::BACKEND)
}

fn times(size: Bytes, factor: u64) -> Bytes {
    Bytes(size.0.saturating_mul(factor))
}

fn holds(Neighbour { pid, user, used, .. }: &Neighbour) -> String {
    let user = user.as_ref().map(|user| format!(" ({user})")).unwrap_or_default();
    format!("{pid}{user} holds {used}")
}

fn what_is_left(Figures { free, total, unified, page_cache, .. }: &Figures) -> String {
    if !unified {
        return format!("The GPU: {free} free of {total}");
    }
    let cache =
        if *page_cache > Bytes::ZERO { &format!(", counting {page_cache} of page cache") } else { "" };
    format!("System memory, which the GPU shares: {free} available of {total}{cache}")
}

impl Derived {
    fn of(report: &Report) -> Self {
        let (memory, requested) = (report.memory, report.oom.requested.unwrap_or_default());
        let unreclaimed = if requested <= memory.free { memory.page_cache } else { Bytes::ZERO };
        let unlimited = memory.live + memory.cached + memory.free - unreclaimed;
        let own = memory.other.unwrap_or(if memory.unified { Bytes::ZERO } else { CONTEXT_ALLOWANCE });
        let beyond = memory.total - unlimited - unreclaimed - own;
        let listed = report.neighbours.iter().flatten().map(|each| each.used).sum::<Bytes>();
        let unlisted = beyond - listed - report.more_neighbours;
        let system = if memory.unified { unlisted } else { Bytes::ZERO };
        Self {
            requested,
            needed: memory.live + requested,
            unlimited,
            room: unlimited.min(memory.limit.unwrap_or(unlimited)),
            elsewhere: beyond - system,
            hidden: unlisted - system,
            system,
            unreclaimed,
            rise: report.trend.map_or(Bytes::ZERO, |trend| trend.rise),
        }
    }

    /// With no name for what grows, more room only puts the error off.
    fn is_leak(&self, live: Bytes) -> bool {
        times(self.rise, 4) >= live && live > Bytes::ZERO
    }

    /// What other programs, and with unified memory this one's CPU data, could give up.
    fn movable(&self) -> Bytes {
        self.elsewhere + (self.system - SYSTEM_ALLOWANCE)
    }

    /// A cause is reported only if it accounts for much of the GPU, since any free memory might have been enough.
    /// Only Python's frameworks have a limit or share a process, so `limit` and `pools` are never the answer here.
    fn cause(&self, Report { memory, .. }: &Report) -> &'static str {
        let is_much_stuck = times(memory.cached, 4) >= self.room
            || (times(memory.cached, 10) >= self.room && memory.cached >= self.movable());
        // A leak would fill the neighbours' part too.
        let movable = self.movable();
        let is_crowded_out = times(movable, 10) >= memory.total && self.rise <= movable;
        if self.requested > memory.total {
            "request"
        } else if times(self.unreclaimed, 10) >= memory.total {
            "system"
        } else if self.needed <= self.room && is_much_stuck && !self.is_leak(memory.live) {
            "fragmented"
        } else if is_crowded_out && self.needed <= self.unlimited + movable {
            if self.system > self.elsewhere { "system" } else { "neighbours" }
        } else {
            "live"
        }
    }

    fn culprit(&self, report: &Report) -> Culprit {
        let Self { requested, rise, .. } = *self;
        let Report { oom, memory, .. } = report;
        let (id, bytes, text) = match (&*oom.cause, memory.other, report.trend) {
            ("neighbours", ..) => {
                let largest = report.neighbours.iter().flatten().find(|it| it.used >= self.hidden);
                ("neighbours", self.elsewhere, largest.map_or_else(|| self.held_unseen(), holds))
            }
            ("system", ..) if times(self.unreclaimed, 10) >= memory.total => {
                let cache = self.unreclaimed;
                (
                    "page_cache",
                    cache,
                    format!("the driver did not reclaim {cache} of page cache in system memory"),
                )
            }
            ("system", ..) => {
                let used = self.system;
                ("system", used, format!("{used} of the system memory that the GPU shares is in other use"))
            }
            ("fragmented", ..) => {
                let cached = memory.cached;
                ("fragmented", cached, format!("{cached} of its cache is stuck between live blocks"))
            }
            (cause, ..)
                if let Some(part) =
                    parts(report).first().filter(|it| it.bytes > requested && cause != "request") =>
            {
                let title = if part.what == What::Unknown {
                    "what it held before it was attached".into()
                } else {
                    part.description()
                };
                ("buffers", part.bytes, format!("{} is in {title}", part.bytes))
            }
            (_, Some(other), _) if other > self.needed => {
                ("other", other, format!("{other} is outside its allocator, in CUDA's context and libraries"))
            }
            (cause, _, Some(trend)) if rise > Bytes::ZERO && cause != "request" => {
                ("growth", rise, format!("its live memory grew by {rise} in {}", span(trend.over_ms)))
            }
            _ if times(requested, 2) >= self.room => {
                let thing = if is_native(report) { "request" } else { "result" };
                ("request", requested, format!("one {thing} takes {requested}"))
            }
            _ => ("unknown", memory.live, because(oom)),
        };
        Culprit { id: id.into(), bytes, text: text.into() }
    }

    /// The change that gives it more room, if one gives much: its id, the room and a clause.
    fn relief(&self, memory: &Figures) -> Option<(&'static str, Bytes, String)> {
        let (is_much, movable) = (|size| times(size, 10) >= memory.total, self.movable());
        if is_much(self.unreclaimed) {
            let clause = "drop the page cache first, with `sudo sysctl vm.drop_caches=1`";
            Some(("drop_page_cache", self.unreclaimed, clause.into()))
        } else if memory.unified {
            let clause = format!(
                "free system memory, of which other programs and this one's CPU data take about {movable}"
            );
            is_much(movable).then_some(("free_system", movable, clause))
        } else {
            let clause = "wait for the memory that others hold, or let `vramscope pick` choose another GPU";
            is_much(movable).then(|| ("other_gpu", movable, clause.into()))
        }
    }

    /// Each of the two changes alone, or both if neither is enough.
    fn remedies(&self, report @ Report { memory, .. }: &Report) -> Vec<Remedy> {
        let (live, requested) = (memory.live.0 as f64, self.requested.0 as f64);
        let fits = |passing: f64, room: Bytes| {
            // The driver maps pages, and so loses nothing between blocks.
            let lost = if is_native(report) { 0.0 } else { LOST_OF_FIXED * live + LOST_OF_LARGE * passing };
            let lost = lost.max(memory.cached.0 as f64);
            (live + passing + lost) as u64 <= room.0
        };
        let piece = |count: u32| requested * (PIECES_AT_ONCE / f64::from(count));
        let remedy = |is_relieved: bool, is_split: bool| {
            // A program's own buffer is no result that could be computed in pieces.
            if is_split && (times(self.requested, 4) < self.room || is_native(report)) {
                return None;
            }
            let (mut changes, mut clauses) = (Map::new(), Vec::new());
            let (mut room, mut passing) = (self.room, requested);
            if is_relieved {
                let (id, more, clause) = self.relief(memory)?;
                room = room + more;
                changes.insert(id.into(), true.into());
                clauses.push(clause);
            }
            if is_split {
                let count = (2..MOST_PIECES).find(|&count| fits(piece(count), room))?;
                changes.insert("pieces".into(), count.into());
                clauses.push(format!("check the shape of that result, or compute it in {count} pieces"));
                passing = piece(count);
            }
            let (id, clause) = (changes.keys().join("+"), clauses.join("; and "));
            let text = format!("{}{}.", clause[..1].to_uppercase(), &clause[1..]);
            fits(passing, room).then_some(Remedy { id, text, needs: Bytes((live + passing) as u64), changes })
        };
        if self.is_leak(memory.live) {
            return Vec::new();
        }
        let alone: Vec<Remedy> = [remedy(true, false), remedy(false, true)].into_iter().flatten().collect();
        if alone.is_empty() { Vec::from_iter(remedy(true, true)) } else { alone }
    }

    fn nothing_fits(&self, report: &Report) -> String {
        if self.is_leak(report.memory.live) {
            "Something keeps what it allocates, so more room would only put the error off.".into()
        } else if let Some(remedy) = parts(report).first().and_then(Part::remedy) {
            remedy.into()
        } else if &*report.oom.cause == "fragmented" {
            "Nothing is known to fit. Allocate what lives long first, and use fewer distinct sizes.".into()
        } else {
            "Nothing is known to fit. Keep less at once, or use a larger GPU or several.".into()
        }
    }

    fn summary(&self, report: &Report, remedies: &[Remedy]) -> Vec<String> {
        let Report { oom, memory, ordinal, .. } = report;
        let rank = report.rank.map(|rank| format!(" (rank {rank})")).unwrap_or_default();
        let place = report.place.as_ref().map(|at| match (at.line, &at.caller) {
            (1.., _) => format!(" at {}:{}", at.file, at.line),
            (0, None) => format!(" in {}", at.function),
            (0, Some(caller)) => format!(" in {}, for {caller}", at.function),
        });
        // The native part knows the GPU by its UUID, and not by its number in the job.
        let (gpu, held) = match is_native(report) {
            true => (format!("GPU {ordinal}"), format!("{} in its buffers", memory.live)),
            false => (format!("cuda:{ordinal}"), format!("{} live, {} cached", memory.live, memory.cached)),
        };
        let other = memory.other.map_or("unknown".into(), |other| other.to_string());
        let is_stuck = memory.cached > Bytes::ZERO && self.needed <= self.room;
        let stuck = if is_stuck { &format!(", less {} that its cache holds", memory.cached) } else { "" };
        let needs =
            if self.is_leak(memory.live) { "ever more" } else { &format!("at least {}", self.needed) };
        let mut lines = vec![format!("{}{rank} ran out of memory on {gpu}: {}.", oom.pid, because(oom))];
        lines.extend(
            remedies
                .iter()
                .zip(["Advice", "Or"])
                .map(|(it, title)| format!("{title}: {} Needs {}.", it.text, it.needs)),
        );
        lines.extend(remedies.is_empty().then(|| format!("Advice: {}", oom.advice)));
        lines.extend([
            format!("It needs {needs}, and has room for {}{stuck}.", self.room),
            format!("Asked for: {}{}", self.requested, place.unwrap_or_default()),
            format!("It held: {held} and {other} other"),
        ]);
        let largest = ["Largest", "Then", "Then"].into_iter().zip(parts(report));
        lines.extend(
            largest.map(|(title, part)| format!("{title}: {} in {}", part.bytes, part.description())),
        );
        lines.push(format!("{}; {}", what_is_left(memory), self.others(report)));
        lines.extend(match report.rest.get("sharing").and_then(Value::as_str) {
            Some(text) => (!text.is_empty()).then(|| format!("Sharing: {text}")),
            None => self.would_share(report),
        });
        let rising = report.trend.filter(|trend| trend.rise > Bytes::ZERO);
        lines
            .extend(rising.map(|it| {
                format!("Trend: live memory rose by {} in the last {}", it.rise, span(it.over_ms))
            }));
        lines
    }

    fn would_share(&self, report: &Report) -> Option<String> {
        let lenders = report.neighbours.iter().flatten().filter(|it| it.releasable > Some(Bytes::ZERO));
        let lendable = lenders.clone().filter_map(|it| it.releasable).sum::<Bytes>().min(self.elsewhere);
        let is_enough = lendable > Bytes::ZERO && self.needed <= self.unlimited + lendable;
        (&*report.oom.cause == "neighbours" && is_enough && !self.is_leak(report.memory.live)).then(|| {
            let pids = lenders.map(|it| it.pid).join(", ");
            format!("Next time: with `vramscope run --share` for this job and {pids}, it could borrow up to {lendable} of cache")
        })
    }

    fn others(&self, report: &Report) -> String {
        let in_system = format!("{} is in other use, this job's CPU data included", self.system);
        let Some(neighbours) = &report.neighbours else {
            if report.memory.unified {
                return in_system;
            }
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
        parts.extend(report.memory.unified.then_some(in_system));
        if parts.is_empty() { "no other process".into() } else { parts.join(", ") }
    }

    fn held_unseen(&self) -> String {
        format!("{} is held by processes that cannot be seen from here", self.hidden)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn causes_are_worded_as_the_python_agent_words_them() {
        let causes: std::collections::BTreeMap<String, String> =
            serde_json::from_str(include_str!("../../../../tests/data/oom-causes.json")).unwrap();
        let mut oom = parse(include_bytes!("../../../../tests/data/oom-v1.json")).unwrap().oom;
        assert_eq!(causes.len(), 7);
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
