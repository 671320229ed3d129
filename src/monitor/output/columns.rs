//! The process table's columns, declared once for the screen and the one-shot table.

use std::cmp::Reverse;

use unicode_width::UnicodeWidthStr;

use super::commands;
use super::grid::{flush_left, flush_right};
use crate::monitor::model::{Kind, Look, Row, Split, Unknown};
use crate::monitor::sample::{Pid, Pod, Process, SplitSource};
use crate::monitor::text::clip;
use crate::monitor::units::{Bytes, span};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Column {
    #[default]
    Gpu,
    Pid,
    User,
    Type,
    Used,
    Live,
    Cached,
    Releasable,
    Other,
    Sm,
    Cpu,
    Ram,
    Time,
    Job,
    Flags,
    Command,
}

struct Spec {
    column: Column,
    title: &'static str,
    /// The widest that its cells may make it.
    limit: usize,
    /// In a narrow terminal, the columns that matter least go first.
    matters: u8,
    numeric: bool,
}

const fn number(column: Column, title: &'static str, matters: u8) -> Spec {
    Spec { column, title, limit: 12, matters, numeric: true }
}

const fn words(column: Column, title: &'static str, limit: usize, matters: u8) -> Spec {
    Spec { column, title, limit, matters, numeric: false }
}

const SPECS: [Spec; 16] = [
    number(Column::Gpu, "GPU", 13),
    number(Column::Pid, "PID", 14),
    words(Column::User, "USER", 12, 9),
    words(Column::Type, "TYPE", 4, 0),
    number(Column::Used, "USED", 14),
    number(Column::Live, "LIVE", 12),
    number(Column::Cached, "CACHED", 12),
    number(Column::Releasable, "RELEASABLE", 10),
    number(Column::Other, "OTHER", 8),
    number(Column::Sm, "SM%", 7),
    number(Column::Cpu, "CPU%", 4),
    number(Column::Ram, "RAM", 2),
    number(Column::Time, "TIME", 3),
    words(Column::Job, "JOB", 40, 5),
    words(Column::Flags, "FLAGS", 24, 11),
    words(Column::Command, "COMMAND", usize::MAX, 15),
];

/// What a line of the table is about: a row, or in the tree a relative that has none.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub pid: Pid,
    pub row: Option<&'a Row>,
    pub process: Option<&'a Process>,
}

impl<'a> Subject<'a> {
    pub fn of(look: &'a Look, row: &'a Row) -> Self {
        Self { pid: row.pid, row: Some(row), process: look.model.named_process(row) }
    }
}

/// A sort key, in the order that people expect first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum SortKey {
    SmallestFirst(Option<u64>),
    LargestFirst(Reverse<Option<u64>>),
    Alphabetical(String),
}

pub const UNKNOWN: &str = "-";
const GROWING: &str = "growing";
pub const GAP: usize = 2;
/// The command gets this much before the columns that matter most, and more before the others.
const LEAST_COMMAND: usize = 14;
const FAIR_COMMAND: usize = 28;
const LEAST_COLUMNS: usize = 3;

impl Column {
    fn spec(self) -> &'static Spec {
        &SPECS[self as usize]
    }

    pub fn title(self) -> &'static str {
        self.spec().title
    }

    /// The column that is `by` places along, going round.
    pub fn after(self, by: isize) -> Self {
        SPECS[(self as isize + by).rem_euclid(SPECS.len() as isize) as usize].column
    }

    /// The figure behind a numeric cell.
    fn value(self, Subject { pid, row, process }: Subject) -> Option<u64> {
        let bytes = match self {
            Self::Gpu => return Some(row?.gpu.into()),
            Self::Pid => return Some(pid.into()),
            Self::Sm => return row?.sm.map(Into::into),
            Self::Cpu => return process?.cpu_percent.map(Into::into),
            Self::Time => return Some(process?.age_ms / 1000),
            Self::Ram => process?.resident,
            Self::Used => row?.used,
            Self::Live => row?.live(),
            Self::Cached => row?.split().map(|split| split.cached),
            Self::Releasable => row?.releasable(),
            Self::Other => row?.other(),
            Self::User | Self::Type | Self::Job | Self::Flags | Self::Command => None,
        };
        bytes.map(|bytes| bytes.0)
    }

    pub fn cell(self, look: &Look, subject: Subject) -> String {
        let (process, value) = (subject.process, self.value(subject));
        let cell = match (self, subject.row) {
            (Self::User, _) => process.map(|process| process.user_name().to_string()),
            (Self::Job, _) => Some(process.map(job).unwrap_or_default()),
            // A leftover's own name says more than the command line that it inherited.
            (Self::Command, _) => process.map(|process| match process.title() {
                title if process.forked && !title.contains(&*process.name) => {
                    format!("{}: {title}", process.name)
                }
                title => title.to_string(),
            }),
            (Self::Time, _) => value.map(clock),
            (Self::Pid | Self::Cpu, _) | (Self::Gpu | Self::Sm, Some(_)) => {
                value.map(|value| value.to_string())
            }
            (Self::Ram, _) => value.map(|value| Bytes(value).short()),
            (_, None) => Some(String::new()),
            (Self::Type, Some(row)) => Some(<&str>::from(row.kind).into()),
            (Self::Flags, Some(row)) => Some(Flags::of(look, row).within(usize::MAX)),
            (Self::Releasable, Some(row)) if row.split().is_some_and(|split| !split.releasable_exact) => {
                value.map(|value| format!("≤{}", Bytes(value).short()))
            }
            _ => value.map(|value| Bytes(value).short()),
        };
        cell.unwrap_or_else(|| UNKNOWN.into())
    }

    pub fn rank(self, look: &Look, subject: Subject) -> SortKey {
        match self {
            Self::Gpu | Self::Pid => SortKey::SmallestFirst(self.value(subject)),
            _ if self.spec().numeric => SortKey::LargestFirst(Reverse(self.value(subject))),
            _ => SortKey::Alphabetical(self.cell(look, subject)),
        }
    }

    /// Exactly `width` cells of `text`, aligned as this column is.
    pub fn fit(self, text: &str, width: usize) -> String {
        if self.spec().numeric { flush_right(&clip(text, width), width) } else { flush_left(text, width) }
    }

    /// The cell for a column of this width. Only the flags have a shorter form.
    pub fn cell_within(self, look: &Look, subject: Subject, width: usize) -> String {
        match subject.row.filter(|_| self == Self::Flags) {
            Some(row) => Flags::of(look, row).within(width),
            None => self.cell(look, subject),
        }
    }
}

/// The columns that fit in `width`, each with its own. The command takes what is left, and `kept` stays.
pub fn layout(look: &Look, subjects: &[Subject], width: usize, kept: Option<Column>) -> Vec<(Column, usize)> {
    let natural = |spec: &Spec| {
        let least = match spec.column {
            Column::Command => return Some((spec.column, LEAST_COMMAND)),
            // Wide enough for most sizes, so that the table does not shift as they change.
            Column::Used | Column::Live | Column::Ram => 5,
            _ => spec.title.len(),
        };
        let widest =
            subjects.iter().map(|&subject| spec.column.cell(look, subject).width()).max().unwrap_or(0);
        let is_empty = spec.column == Column::Job && widest == 0 && kept != Some(Column::Job);
        (!is_empty).then_some((spec.column, widest.min(spec.limit).max(least)))
    };
    let mut columns: Vec<(Column, usize)> = SPECS.iter().filter_map(natural).collect();
    let needed =
        |columns: &[(Column, usize)]| columns.iter().map(|(_, width)| width + GAP).sum::<usize>() - GAP;
    let matters = |column: Column| {
        let counts_as = if kept == Some(column) { Column::Gpu } else { column };
        counts_as.spec().matters
    };
    let rows = subjects.iter().filter_map(|subject| subject.row);
    let narrow_flags =
        rows.map(|row| Flags::of(look, row).narrow_width()).fold(Column::Flags.title().len(), usize::max);
    while columns.len() > LEAST_COLUMNS
        && let Some(least) = (0..columns.len()).min_by_key(|&place| matters(columns[place].0))
    {
        let is_minor = matters(columns[least].0) < matters(Column::Sm);
        let more_command = if is_minor { FAIR_COMMAND - LEAST_COMMAND } else { 0 };
        if needed(&columns) + more_command <= width {
            break;
        }
        let is_major = matters(columns[least].0) >= matters(Column::User);
        match columns.iter_mut().find(|(column, _)| *column == Column::Flags) {
            Some((_, flags)) if is_major && *flags > narrow_flags => *flags = narrow_flags,
            _ => _ = columns.remove(least),
        }
    }
    let spare = width.saturating_sub(needed(&columns));
    if let Some((_, command)) = columns.last_mut() {
        *command += spare;
    }
    columns
}

/// The command of each subject, shortened for the last column of `layout`.
pub fn short_commands(look: &Look, subjects: &[Subject], layout: &[(Column, usize)]) -> Vec<String> {
    let whole = Vec::from_iter(subjects.iter().map(|&subject| Column::Command.cell(look, subject)));
    commands::tell_apart(&whole, layout.last().map_or(0, |&(_, width)| width))
}

/// `4:05`, `3:04:05`, `2d 03h`.
fn clock(seconds: u64) -> String {
    match (seconds / 86_400, seconds / 3_600 % 24, seconds / 60 % 60, seconds % 60) {
        (0, 0, minutes, seconds) => format!("{minutes}:{seconds:02}"),
        (0, hours, minutes, seconds) => format!("{hours}:{minutes:02}:{seconds:02}"),
        (days, hours, ..) => format!("{days}d {hours:02}h"),
    }
}

/// `slurm 42 docker:3f2a1b9c0d4e rank 3`. A pod's name says more than its container's id.
fn job(process: &Process) -> String {
    let slurm = process.slurm_job.as_ref().map(|job| format!("slurm {job}"));
    let parts = [
        slurm,
        process.pod.as_ref().map(Pod::title).or(process.container.as_ref().map(ToString::to_string)),
        process.rank().map(|rank| format!("rank {rank}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

/// A few words on a row's state.
pub struct Flags {
    /// Its findings and what is wrong with its figures, the most pressing first.
    pub warnings: String,
    /// Where its figures come from, if they are sound.
    source: Option<&'static str>,
    is_growing: bool,
}

impl Flags {
    pub fn of(look: &Look, row: &Row) -> Self {
        let mut flags: Vec<String> = (look.findings_on(row))
            .map(|finding| match finding.kind {
                Kind::Orphan if row.held_by.len() > 1 => format!("orphan ×{}", row.held_by.len()),
                Kind::Orphan => "orphan".into(),
                Kind::StrayContext => "stray ctx".into(),
                Kind::Oom => "oom".into(),
                Kind::Crowded => "crowding".into(),
                Kind::Growing => GROWING.into(),
                Kind::Trading => "trading".into(),
                Kind::Fragmented => "fragmented".into(),
                Kind::IdleCache => "idle cache".into(),
                Kind::IdleHolder => "idle".into(),
                Kind::Stopped => "stopped".into(),
                Kind::GpuError => "gpu error".into(),
            })
            .collect();
        // Live and other may both be growing.
        flags.dedup();
        let state = match &row.split {
            _ if row.disagreement().is_some() => Some("disagrees".into()),
            Ok(Split { stale_ms: Some(ms), .. }) => Some(format!("{} old", span(*ms.max(&1_000)))),
            // The finding on a dead process already says that it has exited.
            Err(Unknown::Dead) if !flags.is_empty() => None,
            Err(Unknown::Dead) => Some("exited".into()),
            Err(Unknown::Contradicted { .. }) => Some("disagrees".into()),
            Err(Unknown::Hidden) => Some("hidden".into()),
            Err(Unknown::Unresolved) => Some("unresolved".into()),
            Err(Unknown::Damaged(_)) => Some("bad channel".into()),
            Err(Unknown::Fault(_)) => Some("agent failed".into()),
            _ => None,
        };
        let source = match row.source() {
            _ if state.is_some() => None,
            _ if look.model.process(row).and_then(Process::sharing).is_some() => Some("sharing"),
            Some(SplitSource::Peek) => Some("peeked"),
            source => (source.is_some() || row.breakdown.is_some()).then_some("attached"),
        };
        flags.extend(state);
        let is_growing = look.findings_on(row).any(|finding| finding.kind == Kind::Growing);
        Self { warnings: flags.join(", "), source, is_growing }
    }

    /// In too little room the source stays, unless it would hide the first warning.
    fn within(&self, width: usize) -> String {
        let Self { warnings, source, .. } = self;
        match source.map(|source| (source, width.saturating_sub(source.len() + 2))) {
            Some((source, _)) if warnings.is_empty() => source.into(),
            Some((source, room)) if room >= warnings.width().min(GROWING.len()) => {
                format!("{}, {source}", clip(warnings, room))
            }
            _ => warnings.clone(),
        }
    }

    /// The width where room is short. A source then shows only alone or beside `growing`, which
    /// may last for a job's whole life, and whose cause only an attached job can name.
    fn narrow_width(&self) -> usize {
        if self.is_growing || self.warnings.is_empty() {
            self.within(usize::MAX).width()
        } else {
            self.warnings.width()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_that_do_not_fit_keep_the_source_unless_it_would_hide_the_finding() {
        let attached =
            |warnings: &str| Flags { warnings: warnings.into(), source: Some("attached"), is_growing: false };
        assert_eq!(attached("stray ctx").within(9), "stray ctx");
        assert_eq!(attached("growing, fragmented").within(24), "growing, frag…, attached");
    }

    #[test]
    fn each_spec_stands_at_its_columns_place() {
        assert!(SPECS.iter().enumerate().all(|(place, spec)| spec.column as usize == place));
    }
}
