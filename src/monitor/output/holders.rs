//! A holders report, and its words for the command and the screen.
//!
//! The agent words the causes and remedies, since `vramscope.holders()` prints them too. This lays them out,
//! and folds what is small.

use std::collections::BTreeMap;

use super::other;
use crate::monitor::action::holders::Holdings;
use crate::monitor::action::jobs::Answers;
use crate::monitor::channel::replies::{ByKind, Holder, Note, Report};
use crate::monitor::text::{count, each_of};
use crate::monitor::units::{Bytes, span};

pub const SIZE_WIDTH: usize = 9;
/// The screen that the usual answer fits, less a line for the prompt.
const WIDTH: usize = 80;
const HEIGHT: usize = 23;
const MOST_PATHS: usize = 4;
const LEAST_OTHERS: usize = 3;
const MOST_SOURCE_LINES: usize = 5;

/// What a line is for, which decides how it looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Path,
    Advice,
    Part,
}

/// A line of a row: a size or nothing, and then words.
pub struct Entry {
    pub role: Role,
    pub size: String,
    pub words: String,
}

pub(super) fn entry(role: Role, size: impl ToString, words: impl ToString) -> Entry {
    Entry { role, size: size.to_string(), words: words.to_string() }
}

pub fn signed(change: i64) -> String {
    format!("{}{}", if change < 0 { '-' } else { '+' }, Bytes(change.unsigned_abs()))
}

pub fn heading(who: &str, report: &Report) -> String {
    let Report { live, named, .. } = *report;
    if let Some((grown, over_ms)) = report.grown.zip(report.over_ms) {
        let (change, time) = (Bytes(grown.unsigned_abs()), span(over_ms.max(1_000)));
        return match grown {
            0 => format!("{who}'s live memory stayed at {live} for {time}."),
            1.. => format!("{who}'s live memory grew by {change} in {time}, to {live}."),
            _ => format!("{who}'s live memory fell by {change} in {time}, to {live}."),
        };
    }
    if live == Bytes::ZERO {
        return format!("{who} has no live memory.");
    }
    let share = (named.0 as f64 * 100.0 / live.0 as f64).floor();
    format!("{who} has {live} live, of which {named} ({share}%) is named.")
}

/// The kinds that have a thousandth of the whole.
fn kinds(by_kind: &ByKind) -> impl Iterator<Item = (&'static str, Bytes)> + use<> {
    let all = [
        ("weights", by_kind.weights),
        ("gradients", by_kind.gradients),
        ("optimizer", by_kind.optimizer),
        ("activations", by_kind.activations),
        ("workspaces", by_kind.workspaces),
        ("tensors", by_kind.tensors),
    ];
    let whole: Bytes = all.iter().map(|&(_, size)| size).sum();
    all.into_iter().filter(move |(_, size)| size.0 > whole.0 / 1_000)
}

/// `weights 1.2G, optimizer 2.4G`. `None` if there is nothing to tell.
pub fn kinds_line(by_kind: &ByKind) -> Option<String> {
    let each: Vec<String> = kinds(by_kind).map(|(kind, size)| format!("{kind} {}", size.short())).collect();
    (!each.is_empty()).then(|| each.join(", "))
}

/// What follows a row's path, as in `  (200 items; [32, 768] float32)`.
fn contents(holder: &Holder) -> String {
    let items = holder.count.map(|items| count(items as usize, "item"));
    let form =
        holder.shape.as_ref().zip(holder.dtype.as_ref()).map(|(shape, dtype)| format!("{shape:?} {dtype}"));
    let known: Vec<String> = items.into_iter().chain(form).collect();
    if known.is_empty() { String::new() } else { format!("  ({})", known.join("; ")) }
}

pub fn entries(holder: &Holder, is_expanded: bool) -> Vec<Entry> {
    let shown = if is_expanded || holder.paths.len() == MOST_PATHS + 1 { usize::MAX } else { MOST_PATHS };
    let more = holder.paths.len().saturating_sub(shown) + holder.more_paths as usize;
    let paths = holder.paths.iter().take(shown).map(ToString::to_string);
    let mut paths = paths.chain((more > 0).then(|| format!("{more} more")));
    let first = paths.next().unwrap_or_default() + &contents(holder);
    let mut entries = vec![match holder.grown {
        Some(grown) => entry(Role::Path, signed(grown), format!("{first}  (now {})", holder.bytes)),
        None => entry(Role::Path, holder.bytes, first),
    }];
    entries.extend(paths.map(|path| entry(Role::Path, "and", path)));
    entries.extend(holder.advice.iter().map(|words| entry(Role::Advice, "", words)));
    if is_expanded && holder.storages > 1 {
        let part = |size: Bytes, words: &str| entry(Role::Part, "", format!("{size:>SIZE_WIDTH$}  {words}"));
        entries.extend(kinds_line(&holder.by_kind).map(|words| entry(Role::Part, "", words)));
        entries.extend(holder.parts.iter().map(|each| part(each.bytes, &each.path)));
        let rest = holder.bytes - holder.parts.iter().map(|part| part.bytes).sum();
        let words = format!("the rest of {}", count(holder.storages as usize, "storage"));
        entries.extend((rest > Bytes::ZERO).then(|| part(rest, &words)));
    }
    entries
}

/// How many of the rows are worth a place: those with a hundredth of live memory, or of all growth.
fn weighty(report: &Report) -> usize {
    let weight = |holder: &Holder| holder.grown.map_or(holder.bytes.0, |grown| grown.max(0).unsigned_abs());
    let whole = match report.grown {
        Some(_) => report.holders.iter().map(weight).fold(0, u64::saturating_add),
        None => report.live.0,
    };
    let is_weighty = |holder: &&Holder| weight(holder) > 0 && weight(holder) >= whole / 100;
    let least = usize::from(report.grown.is_none()).min(report.holders.len());
    report.holders.iter().take_while(is_weighty).count().max(least)
}

/// How many rows the screen lists. It scrolls, so it folds only what is negligible.
pub fn listed(report: &Report) -> usize {
    let is_listed = |holder: &&Holder| report.grown.is_none() && holder.bytes.0 >= report.live.0 / 1_000;
    report.holders.iter().take_while(is_listed).count().max(weighty(report))
}

/// What the first `shown` rows leave out.
pub fn remainder(report: &Report, shown: usize) -> Vec<Entry> {
    let mut entries = Vec::new();
    if report.grown.is_some() {
        let grown =
            |note: &Note| Some(entry(Role::Part, signed(note.grown.filter(|&by| by > 0)?), &note.text));
        entries.extend(report.notes.iter().filter_map(grown));
        if entries.is_empty() && weighty(report) == 0 {
            entries.push(entry(Role::Part, "", "Nothing that has a name grew."));
        }
        entries.extend(source_lines(report));
    } else {
        let listed = report.holders.iter().take(shown).map(|holder| holder.bytes).sum();
        let mut sizes = vec![(report.named - listed, "is named, in smaller rows".to_owned())];
        sizes.extend(report.notes.iter().map(|note| (note.bytes, note.text.to_string())));
        let known = sizes.into_iter().filter(|(size, _)| *size > Bytes::ZERO);
        entries.extend(known.map(|(size, words)| entry(Role::Part, size, words)));
    }
    entries.extend(report.partial.iter().map(|why| entry(Role::Advice, "partial", why)));
    let seconds = (report.held_ms / 10 + 1) as f64 / 100.0;
    entries.push(entry(Role::Part, "paused", format!("for under {seconds:.2} s")));
    entries
}

fn source_lines(report: &Report) -> Vec<Entry> {
    let Some(lines) = &report.lines else {
        let of_rows = report.holders.iter().filter_map(|holder| holder.grown);
        let named =
            of_rows.chain(report.notes.iter().filter_map(|note| note.grown)).fold(0, i64::saturating_add);
        let rest = report.grown.unwrap_or_default().saturating_sub(named);
        let words = "is in no row: a step under way, or memory that --lines can trace";
        return Vec::from_iter((rest > named.max(0) / 10).then(|| entry(Role::Part, signed(rest), words)));
    };
    let caption = if lines.is_empty() {
        "Nothing that was allocated meanwhile stayed."
    } else {
        "Allocated, and stayed:"
    };
    let each = lines.iter().take(MOST_SOURCE_LINES).map(|line| {
        entry(
            Role::Path,
            format!("+{}", line.bytes),
            format!("{}:{} in {}", line.file, line.line, line.function),
        )
    });
    [entry(Role::Part, "", caption)].into_iter().chain(each).collect()
}

/// Paths stay whole, so that they can be copied.
fn written(entries: Vec<Entry>) -> Vec<String> {
    let mut lines = Vec::new();
    for Entry { role, mut size, words } in entries {
        let is_prose = role == Role::Advice || (role == Role::Part && !size.is_empty());
        let pieces = if is_prose {
            textwrap::wrap(&words, WIDTH - SIZE_WIDTH - 2)
        } else {
            vec![words.as_str().into()]
        };
        lines.extend(
            pieces.iter().map(|piece| format!("{:>SIZE_WIDTH$}  {piece}", std::mem::take(&mut size))),
        );
    }
    lines
}

fn live_lines(who: &str, report: &Report, shown: usize, is_spaced: bool, is_expanded: bool) -> Vec<String> {
    let mut lines = vec![heading(who, report)];
    let kinds = kinds_line(&report.by_kind);
    lines.extend(kinds.iter().flat_map(|kinds| textwrap::wrap(kinds, WIDTH)).map(String::from));
    let rows = report.holders.iter().take(shown).map(|holder| written(entries(holder, is_expanded)));
    for (place, block) in rows.chain([written(remainder(report, shown))]).enumerate() {
        let has_gap = !block.is_empty() && (is_spaced || place == 0 || place == shown);
        lines.extend(has_gap.then(String::new).into_iter().chain(block));
    }
    lines
}

fn other_lines(who: &str, holdings: &Holdings, most: usize, is_expanded: bool) -> Vec<String> {
    let Some(heading) = other::heading(who, holdings) else { return Vec::new() };
    let gap = holdings.live.as_ref().map(|_| String::new());
    let heading = textwrap::wrap(&heading, WIDTH).into_iter().map(String::from);
    gap.into_iter().chain(heading).chain(written(other::entries(holdings, most, is_expanded))).collect()
}

pub fn render(who: &str, holdings: &Holdings, is_expanded: bool) -> String {
    let page = |shown: usize, is_spaced: bool, others: usize| {
        let live =
            holdings.live.iter().flat_map(|report| live_lines(who, report, shown, is_spaced, is_expanded));
        Vec::from_iter(live.chain(other_lines(who, holdings, others, is_expanded)))
    };
    let lines = if is_expanded {
        page(usize::MAX, true, usize::MAX)
    } else {
        // Other memory gives way first, down to its largest rows.
        let most = holdings.live.as_ref().map_or(0, weighty);
        let fewer_others = (LEAST_OTHERS..HEIGHT).rev().map(|others| page(most, false, others));
        let tighter = (1..most).rev().map(|shown| page(shown, false, LEAST_OTHERS));
        let mut pages = [page(most, true, HEIGHT)].into_iter().chain(fewer_others).chain(tighter);
        pages.find(|lines| lines.len() <= HEIGHT).unwrap_or_else(|| page(most.min(1), false, 1))
    };
    lines.into_iter().map(|line| line + "\n").collect()
}

/// Each answer with its subject. Ranks that agree, as far as it is shown, share one with the longest of their pauses.
pub fn grouped(answers: &Answers<Option<Holdings>>, is_expanded: bool) -> Vec<(String, Holdings)> {
    let mut each = BTreeMap::from_iter(
        answers.each.iter().filter_map(|answer| Some((answer.pid, answer.value.clone()?))),
    );
    let held_ms =
        each.values().flat_map(|it| &it.live).map(|report| report.held_ms).max().unwrap_or_default();
    each.values_mut().flat_map(|it| &mut it.live).for_each(|report| report.held_ms = held_ms);
    let groups = answers.grouped(|answer| Some(render("", each.get(&answer.pid)?, is_expanded)));
    groups.into_iter().map(|(pids, _)| (each_of(&pids, "Each"), each[&pids[0]].clone())).collect()
}
