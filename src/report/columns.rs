//! The process table's columns, declared once for the screen and the one-shot table.

use unicode_width::UnicodeWidthStr;

use crate::diagnose::{Kind, Look};
use crate::model::{Presence, Row, Unknown};
use crate::sample::Source;
use crate::text::clip;
use crate::units::{Bytes, span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    Gpu,
    Pid,
    User,
    Used,
    Live,
    Cached,
    Releasable,
    Other,
    Sm,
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

const SPECS: [Spec; 11] = [
    number(Column::Gpu, "GPU", 8),
    number(Column::Pid, "PID", 9),
    words(Column::User, "USER", 12, 4),
    number(Column::Used, "USED", 9),
    number(Column::Live, "LIVE", 7),
    number(Column::Cached, "CACHED", 7),
    number(Column::Releasable, "RELEASABLE", 5),
    number(Column::Other, "OTHER", 3),
    number(Column::Sm, "SM%", 2),
    words(Column::Flags, "FLAGS", 24, 6),
    words(Column::Command, "COMMAND", usize::MAX, 9),
];

pub const UNKNOWN: &str = "-";
pub const GAP: usize = 2;
const LEAST_COMMAND: usize = 14;

impl Column {
    fn spec(self) -> &'static Spec {
        &SPECS[self as usize]
    }

    pub fn title(self) -> &'static str {
        self.spec().title
    }

    /// The figure behind a numeric cell.
    fn value(self, row: &Row) -> Option<u64> {
        let bytes = match self {
            Self::Gpu => return Some(row.gpu.into()),
            Self::Pid => return Some(row.pid.into()),
            Self::Sm => return row.sm.map(Into::into),
            Self::Used => row.used,
            Self::Live => row.split().map(|split| split.live),
            Self::Cached => row.split().map(|split| split.cached),
            Self::Releasable => row.releasable(),
            Self::Other => row.other(),
            Self::User | Self::Flags | Self::Command => None,
        };
        bytes.map(|bytes| bytes.0)
    }

    pub fn cell(self, look: &Look, row: &Row) -> String {
        let face = look.model.face(row);
        let cell = match self {
            Self::User => face.map(|process| process.user_name().to_string()),
            Self::Flags => Some(flags(look, row).join(", ")),
            // A leftover's own name says more than the command line that it inherited.
            Self::Command => face.map(|process| match row.presence {
                Presence::Dead if !process.title().contains(&*process.name) => {
                    format!("{}: {}", process.name, process.title())
                }
                _ => process.title().to_string(),
            }),
            Self::Gpu | Self::Pid | Self::Sm => self.value(row).map(|value| value.to_string()),
            Self::Releasable if row.split().is_some_and(|split| !split.releasable_exact) => {
                self.value(row).map(|value| format!("≤{}", Bytes(value).short()))
            }
            _ => self.value(row).map(|value| Bytes(value).short()),
        };
        cell.unwrap_or_else(|| UNKNOWN.into())
    }

    /// Exactly `width` cells of `text`, aligned as this column is.
    pub fn fit(self, text: &str, width: usize) -> String {
        let text = clip(text, width);
        let padding = " ".repeat(width.saturating_sub(text.width()));
        if self.spec().numeric { padding + &text } else { text + &padding }
    }
}

/// The columns that fit in `width`, each with its own. The command takes what is left.
pub fn layout<'a>(
    look: &Look,
    rows: impl Iterator<Item = &'a Row> + Clone,
    width: usize,
) -> Vec<(Column, usize)> {
    let natural = |spec: &Spec| {
        let least = match spec.column {
            Column::Command => return LEAST_COMMAND,
            // Wide enough for most sizes, so that the table does not shift as they change.
            Column::Used | Column::Live => 5,
            _ => spec.title.len(),
        };
        rows.clone().map(|row| spec.column.cell(look, row).width().min(spec.limit)).fold(least, usize::max)
    };
    let mut columns: Vec<(Column, usize)> = SPECS.iter().map(|spec| (spec.column, natural(spec))).collect();
    let needed =
        |columns: &[(Column, usize)]| columns.iter().map(|(_, width)| width + GAP).sum::<usize>() - GAP;
    while needed(&columns) > width && columns.len() > 3 {
        let least = columns.iter().enumerate().min_by_key(|(_, (column, _))| column.spec().matters);
        columns.remove(least.map_or(0, |(place, _)| place));
    }
    let spare = width.saturating_sub(needed(&columns));
    if let Some((_, command)) = columns.last_mut() {
        *command += spare;
    }
    columns
}

/// A few words on a row's state, the most pressing first.
fn flags(look: &Look, row: &Row) -> Vec<String> {
    let mut flags: Vec<String> = (look.findings_on(row))
        .map(|finding| match finding.kind {
            Kind::Orphan if row.held_by.len() > 1 => format!("orphan ×{}", row.held_by.len()),
            Kind::Orphan => "orphan".into(),
            Kind::StrayContext => "stray ctx".into(),
            Kind::Growing => "growing".into(),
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
        Ok(split) => split.stale_ms.map(|ms| format!("{} old", span(ms))).or(flags
            .is_empty()
            .then(|| if split.source == Source::Peek { "peeked" } else { "attached" }.into())),
        Err(Unknown::Dead) => flags.is_empty().then(|| "exited".into()),
        Err(Unknown::Contradicted { .. }) => Some("disagrees".into()),
        Err(Unknown::Hidden) => Some("hidden".into()),
        Err(Unknown::Unresolved) => Some("unresolved".into()),
        Err(Unknown::Damaged(_)) => Some("bad channel".into()),
        Err(Unknown::Fault(_)) => Some("agent failed".into()),
        Err(_) => None,
    };
    flags.extend(state);
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spec_stands_at_its_columns_place() {
        assert!(SPECS.iter().enumerate().all(|(place, spec)| spec.column as usize == place));
    }
}
