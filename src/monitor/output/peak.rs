//! A profile, and the difference between two, in words for the command and the screen.

use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

use super::grid::flush_left;
use super::holders::{SIZE_WIDTH, signed};
use crate::monitor::action::jobs::Answers;
use crate::monitor::profile::diff::{Diff, change};
use crate::monitor::profile::{Batch, Column, Profile, Row};
use crate::monitor::text::{clip, count, each_of};
use crate::monitor::units::Bytes;

/// The screen that the usual answer fits, less a line for the prompt.
pub const WIDTH: usize = 80;
const HEIGHT: usize = 23;
const CHART_HEIGHT: usize = 6;
const AXIS_WIDTH: usize = 7;
const FEWEST_ROWS: usize = 4;
const PHASES: [[&str; 2]; 3] = [["forward", "fwd"], ["backward", "bwd"], ["optimizer", "opt"]];
/// From the bottom of the chart up. Kinds differ by glyph, so that they need no colour.
const KINDS: [(&str, &str); 7] = [
    ("weights", "█"),
    ("optimizer", "▓"),
    ("gradients", "▚"),
    ("workspaces", "≡"),
    ("tensors", "▒"),
    ("unknown", "▞"),
    ("activations", "░"),
];

/// Each profile with its subject. Ranks whose peaks agree, as far as they are shown, share the first one's.
pub fn grouped(answers: &Answers<Option<Profile>>) -> Vec<(String, &Profile)> {
    let groups =
        answers.grouped(|answer| answer.value.as_ref().map(|it| (it.peak.live.to_string(), &it.phase)));
    let profile_of = |pid| answers.each.iter().find(|answer| answer.pid == pid)?.value.as_ref();
    groups.into_iter().filter_map(|(pids, _)| Some((each_of(&pids, "Each"), profile_of(pids[0])?))).collect()
}

/// `who` is the subject of a sentence.
pub fn render(who: &str, profile: &Profile, width: usize, is_expanded: bool) -> Vec<String> {
    let wrap = |text: &str| textwrap::wrap(text, width).into_iter().map(String::from).collect_vec();
    let mut above = wrap(&heading(who, profile));
    above.extend(chart(profile, width));
    above.extend(legend(profile, width));
    let mut below = notes(profile).iter().flat_map(|note| wrap(note)).collect_vec();
    for remedy in &profile.remedies {
        let options = textwrap::Options::new(width).subsequent_indent("           ");
        let text = format!("{:>SIZE_WIDTH$}  would be the peak: {}", remedy.needs, remedy.text);
        below.extend(textwrap::wrap(&text, options).into_iter().map(String::from));
    }
    let room = HEIGHT.saturating_sub(above.len() + below.len() + 1).max(FEWEST_ROWS);
    let weighty = profile.rows.iter().take_while(|row| row.bytes.0 >= profile.peak.live.0 / 100).count();
    let (shown, rest) =
        profile.rows.split_at(if is_expanded { profile.rows.len() } else { weighty.min(room) });
    above.extend(
        shown
            .iter()
            .map(|row| line(&row.bytes.to_string(), row, if is_expanded { usize::MAX } else { width })),
    );
    let folded: Bytes = rest.iter().map(|row| row.bytes).sum();
    above.extend(
        (!rest.is_empty())
            .then(|| format!("{folded:>SIZE_WIDTH$}  is in {}", count(rest.len(), "smaller row"))),
    );
    [above, below].concat()
}

fn when(profile: &Profile) -> &'static str {
    match profile.phase.as_deref() {
        Some("forward") => " in a forward pass",
        Some("backward") => " in a backward pass",
        Some("optimizer") => " in the optimizer",
        _ => "",
    }
}

fn heading(who: &str, profile: &Profile) -> String {
    let (live, held) = (profile.peak.live, profile.peak.held);
    let used = profile.peak.used.map(|used| format!(", {used} used")).unwrap_or_default();
    if profile.timeline.is_empty() {
        return format!("{who} has {live} live ({held} held{used}).");
    }
    format!("{who} peaks at {live}{} ({held} held{used}).", when(profile))
}

/// Why the peak that is shown may not be the one that the reader has in mind.
fn doubts(profile: &Profile) -> Vec<String> {
    let snapshot = profile.snapshot.clone().unwrap_or_default();
    let highest = profile.counter_peak.filter(|highest| highest.0 / 101 > profile.peak.live.0 / 100);
    let doubts = [
        profile
            .timeline
            .is_empty()
            .then(|| "No allocation was recorded, so that may not be its peak.".into()),
        highest.map(|it| format!("PyTorch's counter has seen {it}, at a moment that was not recorded.")),
        (snapshot.is_partial && !profile.timeline.is_empty()).then(|| {
            "Its trace begins late and has no whole step, so an earlier peak may be missing.".into()
        }),
        snapshot.failed.map(|size| format!("It ran out of memory, asking for {size} more.")),
        (snapshot.devices.len() > 1).then(|| {
            format!(
                "This is device {} of {}; `peak --device` chooses another.",
                profile.device,
                snapshot.devices.len()
            )
        }),
        profile.is_in_evaluation.then(|| "No backward pass follows that pass, as in an evaluation.".into()),
    ];
    doubts.into_iter().flatten().collect()
}

/// The least that a whole training step has of them, if that is much of its peak.
fn lasting_activations(profile: &Profile) -> Option<Bytes> {
    let has = |phase: &str| profile.timeline.iter().any(|column| &*column.phase == phase);
    let sizes = profile.timeline.iter().map(|column| column.by_kind.get(&"activations".into()).copied());
    sizes.min()?.filter(|least| has("optimizer") && has("forward") && least.0 > profile.peak.live.0 / 3)
}

fn notes(profile: &Profile) -> Vec<String> {
    let mut notes = doubts(profile);
    notes.extend(lasting_activations(profile).map(|size| {
        format!(
            "About {size} of activations stay all through the step. If that is a leak, `holders --growth` names it."
        )
    }));
    let room = match profile.batch {
        Batch { limited: true, .. } => "its memory fraction",
        Batch { unified: true, .. } => "the available system memory",
        _ => "this GPU",
    };
    let fits = profile.batch.fits.map(|fits| format!(", and up to {fits} fits {room}")).unwrap_or_default();
    let predicted = profile.predicted.map(|it| format!(" At {} it would peak at {}.", it.batch, it.live));
    notes.extend(
        profile.batch.size.map(|size| format!("The batch is {size}{fits}.{}", predicted.unwrap_or_default())),
    );
    notes
}

/// A row's size, then what it is, and then its line. The name gives way first.
fn line(size: &str, row: &Row, width: usize) -> String {
    let place = row
        .file_name()
        .zip(row.line)
        .map(|(file, line)| format!("  {}:{line}", clip(file, 24)))
        .unwrap_or_default();
    let times = row.of_shape.filter(|&count| count > 1).map(|count| format!("{count}×")).unwrap_or_default();
    let shape = row.shape.as_ref().filter(|shape| !shape.is_empty());
    let shape = shape.map(|shape| format!(" {times}[{}]", shape.iter().join(","))).unwrap_or_default();
    let glyph = KINDS.iter().find(|(kind, _)| *kind == &*row.kind).map_or(" ", |(_, glyph)| glyph);
    let name = match (&*row.kind, row.name.as_deref()) {
        (_, None) => "unnamed".into(),
        ("activations" | "tensors" | "workspaces", Some(name)) => name.into(),
        (kind, Some(name)) => format!("{kind}: {name}"),
    };
    let room = width.saturating_sub(SIZE_WIDTH + 3 + place.width());
    let shape = if name.width().min(room / 2) + shape.width() <= room { &shape } else { "" };
    let what = format!("{}{shape}", clip_start(&name, room - shape.width()));
    let what = if width == usize::MAX { what } else { flush_left(&what, room) };
    format!("{size:>SIZE_WIDTH$} {glyph} {what}{place}").trim_end().into()
}

/// The end of a module's path says the most, after whether it is a gradient.
fn clip_start(text: &str, width: usize) -> String {
    const GRADIENT: &str = "gradient of ";
    match text.strip_prefix(GRADIENT).filter(|_| width > 2 * GRADIENT.len()) {
        Some(rest) => GRADIENT.to_owned() + &clip_start(rest, width - GRADIENT.len()),
        None => clip(&text.chars().rev().collect::<String>(), width).chars().rev().collect(),
    }
}

fn legend(profile: &Profile, width: usize) -> Vec<String> {
    let size =
        |kind: &str| profile.by_kind.get(&kind.into()).copied().filter(|it| it.0 > profile.peak.live.0 / 100);
    let parts = KINDS
        .iter()
        .filter_map(|(kind, glyph)| Some(format!("{glyph}\u{a0}{kind}\u{a0}{}", size(kind)?.short())));
    let text = parts.format("  ").to_string();
    textwrap::wrap(&text, width)
        .iter()
        .filter(|line| !line.is_empty())
        .map(|line| line.replace('\u{a0}', " "))
        .collect()
}

/// The step from left to right by its allocations, and not by time, since the GPU runs behind them.
fn chart(profile: &Profile, width: usize) -> Vec<String> {
    let (all, top) = (&profile.timeline, profile.peak.live);
    let across = width.saturating_sub(AXIS_WIDTH + 1);
    if all.len() < 2 || top == Bytes::ZERO || across == 0 {
        return Vec::new();
    }
    let total = |column: &&Column| (column.is_peak, column.by_kind.values().copied().sum::<Bytes>());
    let stretch = |cell: usize| {
        &all[cell * all.len() / across..((cell + 1) * all.len() / across).max(cell * all.len() / across + 1)]
    };
    let columns = (0..across).filter_map(|cell| stretch(cell).iter().max_by_key(total)).collect_vec();
    let glyph_at = |column: &Column, level: usize| {
        let (middle, mut sum) = (top.0 as f64 * (level as f64 + 0.5) / CHART_HEIGHT as f64, 0.0);
        let covering = KINDS.iter().find(|(kind, _)| {
            sum += column.by_kind.get(&(*kind).into()).map_or(0.0, |size| size.0 as f64);
            sum >= middle
        });
        covering.map_or(" ", |(_, glyph)| glyph)
    };
    let marker =
        columns.iter().position(|column| column.is_peak).map(|cell| " ".repeat(AXIS_WIDTH + cell) + "▼");
    let levels = (0..CHART_HEIGHT).rev().map(|level| {
        let label = if level + 1 == CHART_HEIGHT { top.short() } else { String::new() };
        let cells: String = columns.iter().map(|column| glyph_at(column, level)).collect();
        format!("{label:>5} │{cells}").trim_end().to_owned()
    });
    let runs = columns.chunk_by(|one, other| one.phase == other.phase).map(|run| {
        let names = PHASES.iter().filter(|names| names[0] == &*run[0].phase).flatten();
        format!("{:─<1$}", names.copied().find(|name| name.len() < run.len()).unwrap_or(""), run.len())
    });
    marker.into_iter().chain(levels).chain([format!("{:>5} └{}", 0, runs.format(""))]).collect()
}

pub fn render_diff(before: &Profile, after: &Profile, diff: &Diff, is_expanded: bool) -> Vec<String> {
    let (from, to, size) = (before.peak.live, after.peak.live, Bytes(diff.grown.unsigned_abs()));
    let mut lines = vec![match diff.grown {
        0 => format!("The peak stayed at {to}."),
        1.. => format!("The peak grew by {size}, from {from} to {to}."),
        _ => format!("The peak fell by {size}, from {from} to {to}."),
    }];
    for (name, profile) in [("A", before), ("B", after)] {
        let doubts = doubts(profile).into_iter().map(|doubt| format!("{name}: {doubt}"));
        lines.extend(
            doubts
                .flat_map(|text| Vec::from_iter(textwrap::wrap(&text, WIDTH).into_iter().map(String::from))),
        );
    }
    if before.snapshot.is_some() != after.snapshot.is_some() {
        lines.push("A snapshot and a profile name their rows differently, so only kinds compare.".into());
    }
    if before.phase != after.phase && !when(before).is_empty() && !when(after).is_empty() {
        lines.push(format!("It was{}, and is now{}.", when(before), when(after)));
    }
    if let Some((old, new)) = before.batch.size.zip(after.batch.size).filter(|(old, new)| old != new) {
        lines.push(format!("The batch went from {old} to {new}."));
    }
    let least = if is_expanded { 1 } else { (from.max(to).0 / 500).max(1) };
    let of = |profile: &Profile, kind: &str| profile.by_kind.get(&kind.into()).copied().unwrap_or_default();
    let kinds = KINDS.iter().map(|(kind, glyph)| (kind, glyph, change(of(before, kind), of(after, kind))));
    let kinds = kinds
        .filter(|(.., by)| by.unsigned_abs() >= least)
        .map(|(kind, glyph, by)| format!("{glyph} {kind} {}", signed(by)));
    lines.extend(Some(kinds.format("  ").to_string()).filter(|line| !line.is_empty()));
    // What fell is at the end, and may be as large as what grew.
    let most = if is_expanded { usize::MAX } else { HEIGHT.saturating_sub(lines.len() + 1).max(FEWEST_ROWS) };
    let mut sizes = diff.rows.iter().map(|it| it.grown.unsigned_abs()).sorted().rev();
    let least = least.max(sizes.nth(most).map_or(0, |cut| cut + 1));
    let (shown, rest): (Vec<_>, Vec<_>) = diff.rows.iter().partition(|it| it.grown.unsigned_abs() >= least);
    lines.extend(
        shown.iter().map(|it| line(&signed(it.grown), &it.row, if is_expanded { usize::MAX } else { WIDTH })),
    );
    let folded = signed(rest.iter().map(|it| it.grown).fold(0, i64::saturating_add));
    lines.extend(
        (!rest.is_empty())
            .then(|| format!("{folded:>SIZE_WIDTH$}  is in {}", count(rest.len(), "smaller row"))),
    );
    lines
}
