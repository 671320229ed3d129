//! Whom a finding is about: the rows, processes and GPUs that every rule starts from.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::monitor::advice::{Advice, Program::*};
use crate::monitor::model::orphans::role;
use crate::monitor::model::{Finding, Kind, Model, Row, Severity};
use crate::monitor::sample::{Pid, Process};

impl Finding {
    /// A finding about `rows`: their living PIDs, their GPUs and their used bytes. It has no words yet.
    pub(super) fn about(kind: Kind, severity: Severity, model: &Model, rows: &[&Row]) -> Self {
        Self {
            kind,
            severity,
            pids: rows.iter().filter_map(|row| Some(model.process(row)?.pid)).sorted().dedup().collect(),
            gpus: rows.iter().map(|row| row.gpu).sorted().dedup().collect(),
            bytes: rows.iter().map(|row| row.used).sum(),
            evidence: String::new(),
            advice: Advice::default(),
            certain: None,
            growth: None,
            grows_in: None,
            made_at: Vec::new(),
            departed: None,
            rows: rows.iter().map(|row| (row.pid, row.gpu)).collect(),
        }
    }

    /// `4.6 GiB on GPU 0`.
    pub(super) fn size_and_place(&self) -> String {
        let size = self.bytes.map_or("Memory".into(), |bytes| bytes.to_string());
        format!("{size} on {}", crate::monitor::text::gpus(&self.gpus))
    }
}

pub fn by_process(model: &Model, is_wanted: impl Fn(&Process) -> bool) -> BTreeMap<Pid, Vec<&Row>> {
    let jobs = model.jobs().filter(|(_, process)| is_wanted(process));
    BTreeMap::from_iter(jobs.map(|(row, _)| (row.pid, row)).into_group_map())
}

/// What to put before a command that needs the agent, if the row is a Python without one.
pub fn after_attaching(model: &Model, row: &Row) -> Option<Advice> {
    let process =
        model.process(row).filter(|process| process.channels.is_empty() && role::is_python(process))?;
    Some(advice!["after ", Vramscope.run("attach", &[process.pid]), ", "])
}
