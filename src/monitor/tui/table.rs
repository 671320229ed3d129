//! Which lines the process table has, in what order, and which of them are chosen.

use std::collections::BTreeSet;

use super::line::Line;
use super::tree;
use crate::monitor::model::{Look, Row};
use crate::monitor::output::columns::{Column, Subject};
use crate::monitor::output::selection::Selection;
use crate::monitor::sample::{Identity, Pid};

#[derive(Debug, Default)]
pub struct Table {
    pub selection: Selection,
    pub filter: String,
    pub sort: Column,
    pub is_reversed: bool,
    pub is_tree: bool,
    /// How many characters of each command are scrolled off to the left.
    pub shift: usize,
    /// With its identity, so that a tag never passes to another process.
    pub tagged: BTreeSet<(Pid, Option<Identity>)>,
    /// The last tag went with its process, so the next action must not fall on the cursor unawares.
    pub has_lost_tags: bool,
    pub lines: Vec<Line>,
    pub cursor: usize,
    /// The PID and GPU that the cursor follows. Until it has been moved, it stays at the top.
    chosen: Option<(Pid, Option<u32>)>,
}

impl Table {
    pub fn new(selection: Selection) -> Self {
        Self { selection, ..Self::default() }
    }

    pub fn selected(&self) -> Option<&Line> {
        self.lines.get(self.cursor)
    }

    pub fn choose(&mut self, look: &Look, place: usize) {
        self.cursor = place.min(self.lines.len().saturating_sub(1));
        self.chosen = self.selected().map(|line| line.key(look));
    }

    /// Lays the lines out again. Returns whether the chosen one is still among them.
    pub fn arrange(&mut self, look: &Look) -> bool {
        let filter = self.filter.to_lowercase();
        let matches = |row: &Row| {
            let searched = [Column::Pid, Column::User, Column::Job, Column::Flags, Column::Command];
            filter.is_empty()
                || searched
                    .iter()
                    .any(|column| column.cell(look, Subject::of(look, row)).to_lowercase().contains(&filter))
        };
        let is_shown = |(_, row): &(usize, &Row)| self.selection.admits(look, row) && matches(row);
        let rows = look.model.rows.iter().enumerate().filter(is_shown);
        self.lines = rows.map(|(place, row)| Line::new(row.pid, Some(place))).collect();
        self.lines.sort_by_cached_key(|line| self.sort.rank(look, line.subject(look)));
        if self.is_reversed {
            self.lines.reverse();
        }
        if self.is_tree {
            self.lines = tree::of(look, &self.lines);
        }
        if !self.tagged.is_empty() {
            // What is not on the table must not be acted on.
            self.tagged = &self.tagged & &self.lines.iter().map(|line| line.tag(look)).collect();
            self.has_lost_tags = self.tagged.is_empty();
        }
        let followed = self.lines.iter().position(|line| Some(line.key(look)) == self.chosen);
        match (followed, self.chosen) {
            (None, None) => self.cursor = 0,
            _ => self.choose(look, followed.unwrap_or(self.cursor)),
        }
        followed.is_some()
    }

    /// What an action applies to: the tagged lines, or else the selected one.
    pub fn targets(&self, look: &Look) -> Vec<&Line> {
        let tagged: Vec<&Line> =
            self.lines.iter().filter(|line| self.tagged.contains(&line.tag(look))).collect();
        if tagged.is_empty() { self.selected().into_iter().collect() } else { tagged }
    }
}
