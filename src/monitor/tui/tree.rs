//! The table as a tree: each line under its launchers, with its forked workers beneath it.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::line::Line;
use crate::monitor::model::orphans::role;
use crate::monitor::model::{Look, Presence};
use crate::monitor::sample::{Pid, Process};

/// A tree starts below these, since they lead to everyone's processes.
const LOGINS: [&str; 9] = ["bash", "sh", "zsh", "fish", "dash", "sshd", "tmux", "screen", "sudo"];

#[derive(Default)]
struct Forest {
    parents: BTreeMap<Pid, Option<Pid>>,
    /// The order of first mention, which keeps the table's sorting among siblings.
    order: Vec<Pid>,
    /// The table's lines for each PID. Launchers and workers have none.
    lines: BTreeMap<Pid, Vec<Line>>,
}

pub fn of(look: &Look, lines: &[Line]) -> Vec<Line> {
    let (model, sample) = (&look.model, &look.model.sample);
    let mut forest = Forest::default();
    for line in lines {
        let Some(row) = line.subject(look).row else { continue };
        let ancestors = model.process(row).into_iter().flat_map(|process| sample.ancestors_of(process));
        let mut child = row.pid;
        for ancestor in ancestors.take_while(|ancestor| is_part_of_a_job(ancestor)) {
            forest.add(child, Some(ancestor.pid));
            child = ancestor.pid;
        }
        forest.add(child, None);
        for &holder in &row.held_by {
            forest.add(holder, Some(row.pid));
        }
        forest.lines.entry(row.pid).or_default().push(line.clone());
    }
    let is_living = |pid: Pid| model.rows_of(pid).any(|row| row.presence == Presence::Living);
    for fork in sample.processes.values().filter(|process| process.forked) {
        if forest.lines.contains_key(&fork.parent) && is_living(fork.parent) {
            forest.add(fork.pid, Some(fork.parent));
        }
    }
    forest.into_lines()
}

fn is_part_of_a_job(process: &Process) -> bool {
    let is_login = LOGINS.contains(&process.name.split([':', '-']).next().unwrap_or_default());
    role::is_python(process)
        || process.variable("TORCHELASTIC_RUN_ID").is_some()
        || !(is_login || role::is_adopter(process))
}

impl Forest {
    /// With no `parent`, a PID keeps the one that it has.
    fn add(&mut self, pid: Pid, parent: Option<Pid>) {
        let known = self.parents.entry(pid).or_insert_with(|| {
            self.order.push(pid);
            None
        });
        *known = parent.or(*known);
    }

    /// Depth first, with the branches drawn.
    fn into_lines(mut self) -> Vec<Line> {
        let mut children = self.order.into_iter().into_group_map_by(|pid| self.parents[pid]);
        let roots = children.remove(&None).unwrap_or_default();
        // Each PID with the branches for its first line, and those for whatever is below that.
        let mut waiting: Vec<_> =
            roots.into_iter().rev().map(|pid| (pid, String::new(), String::new())).collect();
        let mut lines = Vec::new();
        while let Some((pid, mut branches, below)) = waiting.pop() {
            for line in self.lines.remove(&pid).unwrap_or_else(|| vec![Line::new(pid, None)]) {
                lines.push(Line { branches: std::mem::replace(&mut branches, below.clone()), ..line });
            }
            for (from_last, child) in children.remove(&Some(pid)).into_iter().flatten().rev().enumerate() {
                let (here, under) = if from_last == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
                waiting.push((child, format!("{below}{here}"), format!("{below}{under}")));
            }
        }
        lines
    }
}
