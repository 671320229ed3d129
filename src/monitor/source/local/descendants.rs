//! Finds the descendants of suspected orphans, whose work counts as theirs.
//!
//! Not every kernel lists a process's children, so this goes by every process's parent. That is read once for
//! each process, and again only for those that are found.

use std::collections::{BTreeSet, HashMap};

use crate::monitor::proc::PROC;
use crate::monitor::sample::Pid;

#[derive(Default)]
pub struct Descendants {
    parents: HashMap<Pid, Pid>,
    /// The roots that were last given, and their descendants.
    found: BTreeSet<Pid>,
}

impl Descendants {
    pub fn update(&mut self, roots: BTreeSet<Pid>, afresh: bool) {
        let known = std::mem::take(&mut self.parents);
        if !roots.is_empty() {
            // A process changes parents when its own exits, and a subreaper among the roots may adopt it.
            let is_current = |pid: &Pid, parent: &Pid| {
                !afresh && !self.found.contains(pid) && !self.found.contains(parent)
            };
            let parent = |pid: Pid| {
                let remembered = known.get(&pid).copied().filter(|parent| is_current(&pid, parent));
                remembered.or_else(|| Some(PROC.stat(pid)?.parent))
            };
            self.parents = PROC.pids().into_iter().filter_map(|pid| Some((pid, parent(pid)?))).collect();
        }
        let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
        self.parents.iter().for_each(|(&pid, &parent)| children.entry(parent).or_default().push(pid));
        let mut waiting = Vec::from_iter(roots);
        self.found.clear();
        while let Some(pid) = waiting.pop() {
            self.found.insert(pid);
            waiting.extend(children.remove(&pid).unwrap_or_default());
        }
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.found.iter().copied()
    }
}
