//! Lays out the breakdown of other memory, for `holders` and the screen. The model has the words for each part.

use itertools::Itertools;

use super::holders::{Entry, Role, entry, signed};
use crate::monitor::action::holders::Holdings;
use crate::monitor::model::breakdown::{Part, merged};
use crate::monitor::sample::ledger::What;
use crate::monitor::units::{Bytes, span};

/// From this size a part is worth its remedy, even if it is not growing.
const LARGE: Bytes = Bytes::mib(256);
const MOST_IN_LINE: usize = 6;

fn by_purpose(parts: &[Part]) -> Vec<Part> {
    merged(parts.iter().cloned(), |part| (part.library.clone(), part.what))
}

/// `Other: kernels' stacks 504M, NCCL's communicators 388M`.
pub fn line(parts: &[Part], has_allocator: bool) -> String {
    let purposes = by_purpose(parts);
    let each =
        purposes.iter().take(MOST_IN_LINE).map(|part| format!("{} {}", part.title(), part.bytes.short()));
    let rest: Bytes = purposes.iter().skip(MOST_IN_LINE).map(|part| part.bytes).sum();
    let rest = (rest > Bytes::ZERO).then(|| format!("the rest {}", rest.short()));
    format!("{}: {}", if has_allocator { "Other" } else { "Used" }, each.chain(rest).format(", "))
}

/// `None` if the job has no native part. `who` is used only where nothing was said of live memory.
pub fn heading(who: &str, holdings: &Holdings) -> Option<String> {
    let subject = match holdings.live {
        Some(_) if holdings.has_no_pool => "All its memory, with the above,".into(),
        Some(_) => "Its other memory".into(),
        None => format!("{who}'s memory"),
    };
    let parts = match holdings.other.as_ref()? {
        Ok(parts) => parts,
        Err(why) => return Some(format!("{subject} is not broken down: {why}.")),
    };
    let whole: Bytes = parts.iter().map(|part| part.bytes).sum();
    let grown = parts.iter().filter_map(|part| part.grown).fold(0, i64::saturating_add);
    let change = Bytes(grown.unsigned_abs());
    Some(match holdings.over_ms.map(|ms| span(ms.max(1_000))) {
        None => format!("{subject} is {whole}:"),
        Some(time) if grown == 0 => format!("{subject} stayed at {whole} for {time}."),
        Some(time) if grown > 0 => format!("{subject} grew by {change} in {time}, to {whole}."),
        Some(time) => format!("{subject} fell by {change} in {time}, to {whole}."),
    })
}

/// At most `most` rows, and one for the rest. Unless `is_expanded`, a library's parts with one purpose share a row.
pub fn entries(holdings: &Holdings, most: usize, is_expanded: bool) -> Vec<Entry> {
    let Some(Ok(parts)) = &holdings.other else { return Vec::new() };
    // A program's own buffers are told apart by nothing but their places.
    let is_apart = |part: &Part| {
        is_expanded || part.grown.is_some() || (holdings.live.is_none() && part.what == What::Buffers)
    };
    let key = |part: &Part| (part.library.clone(), part.what, part.place.clone().filter(|_| is_apart(part)));
    let mut rows = merged(parts.iter().cloned(), key);
    rows.retain(|row| row.grown.is_none_or(|grown| grown > 0));
    let whole: Bytes = rows.iter().map(|row| row.bytes).sum();
    let is_weighty = |row: &&Part| is_expanded || row.grown.is_some() || row.bytes.0 >= whole.0 / 100;
    let shown = rows.iter().take(most).take_while(is_weighty).count();
    let (mut entries, mut remedies) = (Vec::new(), Vec::new());
    for row in &rows[..shown] {
        let words = match (row.what, parts.iter().filter(|part| key(part) == key(row)).count()) {
            (What::Unknown, _) if holdings.is_late => {
                "unknown: it cannot be traced, since the job was attached after its start".into()
            }
            (What::Unknown, _) => "unknown: the driver charges it, and was not seen to ask for it".into(),
            (What::Buffers | What::Graphs, places @ 2..) => {
                format!("{} and {} more", row.description(), places - 1)
            }
            (What::Buffers | What::Graphs, _) => row.description(),
            _ if is_apart(row) => row.description(),
            _ => row.title(),
        };
        entries.push(match row.grown {
            Some(grown) => entry(Role::Path, signed(grown), format!("{words}  (now {})", row.bytes)),
            None => entry(Role::Path, row.bytes, words),
        });
        let remedy =
            row.remedy().filter(|it| (row.grown.is_some() || row.bytes >= LARGE) && !remedies.contains(it));
        remedies.extend(remedy);
        entries.extend(remedy.map(|remedy| entry(Role::Advice, "", remedy)));
    }
    let rest: Bytes =
        rows[shown..].iter().map(|row| row.grown.map_or(row.bytes, |it| Bytes(it.unsigned_abs()))).sum();
    entries.extend((rest > Bytes::ZERO).then(|| entry(Role::Part, rest, "is in smaller rows")));
    entries
}
