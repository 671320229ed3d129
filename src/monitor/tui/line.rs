//! One line of the process table, which `table` sorts and `tree` nests.

use crate::monitor::model::Look;
use crate::monitor::output::columns::Subject;
use crate::monitor::sample::{Identity, Pid, Process};

#[derive(Clone, Debug)]
pub struct Line {
    pub pid: Pid,
    /// A place in the look's rows. In the tree, launchers and workers have none.
    pub row: Option<usize>,
    /// The tree's branches, drawn before the command.
    pub branches: String,
}

impl Line {
    pub fn new(pid: Pid, row: Option<usize>) -> Self {
        Self { pid, row, branches: String::new() }
    }

    pub fn subject<'a>(&self, look: &'a Look) -> Subject<'a> {
        match self.row.and_then(|place| look.model.rows.get(place)) {
            Some(row) => Subject::of(look, row),
            None => Subject { pid: self.pid, row: None, process: look.model.sample.processes.get(&self.pid) },
        }
    }

    pub fn tag(&self, look: &Look) -> (Pid, Option<Identity>) {
        (self.pid, self.subject(look).process.map(Process::identity))
    }

    pub fn key(&self, look: &Look) -> (Pid, Option<u32>) {
        (self.pid, self.subject(look).row.map(|row| row.gpu))
    }
}
