//! A holders report, and its words for the command and the screen.

use crate::monitor::channel::replies::{Holder, Report};
use crate::monitor::sample::Pid;
use crate::monitor::text::count;
use crate::monitor::units::Bytes;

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

pub const SIZE_WIDTH: usize = 9;

pub fn heading(pid: Pid, report: &Report) -> String {
    let Report { live, named, .. } = *report;
    if live == Bytes::ZERO {
        return format!("{pid} has no live memory.");
    }
    let share = (named.0 as f64 * 100.0 / live.0 as f64).floor();
    format!("{pid} has {live} live, of which {named} ({share}%) is named.")
}

pub fn entries(holder: &Holder, is_expanded: bool) -> Vec<Entry> {
    let entry = |role, size: &str, words: String| Entry { role, size: size.into(), words };
    let size = holder.bytes.to_string();
    let paths = holder.paths.iter().map(ToString::to_string);
    let paths = paths.chain((holder.more_paths > 0).then(|| format!("{} more", holder.more_paths)));
    let mut entries: Vec<Entry> = paths
        .enumerate()
        .map(|(place, path)| entry(Role::Path, if place == 0 { &size } else { "and" }, path))
        .collect();

    let mut advise = |words: String| entries.push(entry(Role::Advice, "", words));
    if holder.paths.len() > 1 {
        advise("These reach the same memory, and all of them must go to free it.".into());
    }
    if holder.autograd > Bytes::ZERO {
        advise(format!(
            "{} is in autograd graphs that it drags along: store `.item()` or `.detach()` instead.",
            holder.autograd
        ));
    }
    if holder.pinned_by_views > Bytes::ZERO {
        advise(format!(
            "{} is pinned by views that show little of it: `.clone()` them.",
            holder.pinned_by_views
        ));
    }
    if is_expanded && holder.storages > 1 {
        entries.extend(
            holder
                .parts
                .iter()
                .map(|part| entry(Role::Part, "", format!("{:>SIZE_WIDTH$}  {}", part.bytes, part.path))),
        );
        let rest = holder.bytes - holder.parts.iter().map(|part| part.bytes).sum();
        let words =
            format!("{rest:>SIZE_WIDTH$}  the rest of {}", count(holder.storages as usize, "storage"));
        entries.extend((rest > Bytes::ZERO).then(|| entry(Role::Part, "", words)));
    }
    entries
}

/// What the rows leave out, and what that probably is. `to_find_garbage` says how to look for it.
pub fn remainder(report: &Report, to_find_garbage: &str) -> Vec<Entry> {
    let listed = report.holders.iter().map(|holder| holder.bytes).sum();
    let garbage = report.garbage.unwrap_or_default();
    let causes = match report.garbage {
        _ if report.opaque_graphs => "probably autograd graphs, which this PyTorch is too old to show".into(),
        Some(_) => "held from C++: a step under way, gradient buckets, or graph and compiler caches".into(),
        None => format!("probably a step under way, buffers held from C++, or garbage ({to_find_garbage})"),
    };
    let sizes = [
        (report.named - listed, "is named, in smaller rows".into()),
        (garbage, "is reached by no name: garbage that `gc.collect()` should free".into()),
        (report.workspaces, "is unnamed: probably cuBLAS workspaces, which stay until exit".into()),
        (report.live - report.named - garbage - report.workspaces, format!("is unnamed: {causes}")),
    ];
    let known = sizes.into_iter().filter(|(size, _)| *size > Bytes::ZERO);
    let known = known.map(|(size, words)| Entry { role: Role::Part, size: size.to_string(), words });
    let partial = report.partial.iter().map(|why| Entry {
        role: Role::Advice,
        size: "partial".into(),
        words: why.to_string(),
    });
    known.chain(partial).collect()
}

pub fn render(pid: Pid, report: &Report, is_expanded: bool) -> String {
    let rows = report.holders.iter().map(|holder| entries(holder, is_expanded));
    let blocks = rows.chain([remainder(report, "look with --garbage")]).filter(|block| !block.is_empty());
    let mut text = heading(pid, report) + "\n";
    for block in blocks {
        text.push('\n');
        text.extend(block.iter().map(|entry| format!("{:>SIZE_WIDTH$}  {}\n", entry.size, entry.words)));
    }
    text
}
