//! Which lines the process table has, in what order, and which of them are chosen.

use std::collections::{BTreeMap, BTreeSet};

use crate::diagnose::Look;
use crate::model::{Presence, Row, role};
use crate::report::columns::{Column, Subject};
use crate::report::selection::Selection;
use crate::sample::{Pid, Process};

/// A tree starts below these, since they lead to everyone's processes.
const LOGINS: [&str; 9] = ["bash", "sh", "zsh", "fish", "dash", "sshd", "tmux", "screen", "sudo"];

#[derive(Clone, Debug)]
pub struct Line {
    pub pid: Pid,
    /// A place in the look's rows. In the tree, launchers and workers have none.
    pub row: Option<usize>,
    /// The tree's branches, drawn before the command.
    pub branches: String,
}

#[derive(Debug)]
pub struct Table {
    pub selection: Selection,
    pub filter: String,
    pub sort: Column,
    pub is_reversed: bool,
    pub is_tree: bool,
    /// How many characters of each command are scrolled off to the left.
    pub shift: usize,
    /// By PID and start time, so that a tag never passes to another process.
    pub tagged: BTreeSet<(Pid, Option<u64>)>,
    /// The last tag went with its process, so the next action must not fall on the cursor unawares.
    pub has_lost_tags: bool,
    pub lines: Vec<Line>,
    pub cursor: usize,
    /// The PID and GPU that the cursor follows. Until it has been moved, it stays at the top.
    pub chosen: Option<(Pid, Option<u32>)>,
}

impl Line {
    pub fn subject<'a>(&self, look: &'a Look) -> Subject<'a> {
        match self.row.and_then(|place| look.model.rows.get(place)) {
            Some(row) => Subject::of(look, row),
            None => Subject { pid: self.pid, row: None, process: look.model.sample.processes.get(&self.pid) },
        }
    }

    pub fn tag(&self, look: &Look) -> (Pid, Option<u64>) {
        (self.pid, self.subject(look).process.map(|process| process.start))
    }

    fn key(&self, look: &Look) -> (Pid, Option<u32>) {
        (self.pid, self.subject(look).row.map(|row| row.gpu))
    }
}

impl Table {
    pub fn new(selection: Selection) -> Self {
        Self {
            selection,
            filter: String::new(),
            sort: Column::Gpu,
            is_reversed: false,
            is_tree: false,
            shift: 0,
            tagged: BTreeSet::new(),
            has_lost_tags: false,
            lines: Vec::new(),
            cursor: 0,
            chosen: None,
        }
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
        let rows = look
            .model
            .rows
            .iter()
            .enumerate()
            .filter(|(_, row)| self.selection.admits(look, row) && matches(row));
        self.lines = rows
            .map(|(place, row)| Line { pid: row.pid, row: Some(place), branches: String::new() })
            .collect();
        self.lines.sort_by_cached_key(|line| self.sort.rank(look, line.subject(look)));
        if self.is_reversed {
            self.lines.reverse();
        }
        if self.is_tree {
            self.lines = tree(look, std::mem::take(&mut self.lines));
        }
        if !self.tagged.is_empty() {
            // What is not on the table must not be acted on.
            self.tagged = self
                .lines
                .iter()
                .map(|line| line.tag(look))
                .filter(|tag| self.tagged.contains(tag))
                .collect();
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

/// Puts the lines under their launchers, with their forked workers beneath them.
fn tree(look: &Look, rows: Vec<Line>) -> Vec<Line> {
    let sample = &look.model.sample;
    let belongs = |process: &&Process| {
        let is_login = LOGINS.contains(&process.name.split([':', '-']).next().unwrap_or_default());
        role::is_python(process)
            || process.variable("TORCHELASTIC_RUN_ID").is_some()
            || !(is_login || role::is_adopter(process))
    };
    // Each PID's parent in the tree, in the order of first mention.
    let (mut parents, mut order) = (BTreeMap::<Pid, Option<Pid>>::new(), Vec::new());
    let mut add = |pid: Pid, parent: Option<Pid>| {
        if parents.insert(pid, parent.or(parents.get(&pid).copied().flatten())).is_none() {
            order.push(pid);
        }
    };
    let mut own: BTreeMap<Pid, Vec<Line>> = BTreeMap::new();
    for (line, row) in rows.iter().filter_map(|line| Some((line, line.subject(look).row?))) {
        let ancestors = look
            .model
            .process(row)
            .into_iter()
            .flat_map(|process| sample.ancestors_of(process))
            .take_while(belongs);
        let chain: Vec<Pid> = [row.pid].into_iter().chain(ancestors.map(|process| process.pid)).collect();
        (0..chain.len()).for_each(|place| add(chain[place], chain.get(place + 1).copied()));
        row.held_by.iter().for_each(|&holder| add(holder, Some(row.pid)));
        own.entry(row.pid).or_default().push(line.clone());
    }
    let is_living = |pid: Pid| {
        own.contains_key(&pid) && look.model.rows_of(pid).any(|row| row.presence == Presence::Living)
    };
    for fork in sample.processes.values().filter(|process| process.forked && is_living(process.parent)) {
        add(fork.pid, Some(fork.parent));
    }

    let mut children: BTreeMap<Option<Pid>, Vec<Pid>> = BTreeMap::new();
    order.iter().for_each(|pid| children.entry(parents[pid]).or_default().push(*pid));
    let mut lines = Vec::new();
    let roots = children.remove(&None).unwrap_or_default();
    let mut waiting: Vec<_> =
        roots.into_iter().rev().map(|pid| (pid, String::new(), String::new())).collect();
    while let Some((pid, mut branches, below)) = waiting.pop() {
        for line in own.remove(&pid).unwrap_or(vec![Line { pid, row: None, branches: String::new() }]) {
            lines.push(Line { branches: std::mem::replace(&mut branches, below.clone()), ..line });
        }
        for (from_last, child) in children.remove(&Some(pid)).into_iter().flatten().rev().enumerate() {
            let (here, under) = if from_last == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            waiting.push((child, format!("{below}{here}"), format!("{below}{under}")));
        }
    }
    lines
}
