//! Whom a finding is about: the rows, processes and GPUs that every rule starts from.

use std::collections::{BTreeMap, BTreeSet};

use crate::monitor::advice::{Advice, command};
use crate::monitor::model::orphans::role;
use crate::monitor::model::{Finding, Kind, Model, Row, Severity};
use crate::monitor::sample::{Pid, Process};

impl Finding {
    /// A finding about `rows`: their living PIDs, their GPUs and their used bytes. It has no words yet.
    pub(super) fn about(kind: Kind, severity: Severity, model: &Model, rows: &[&Row]) -> Self {
        Self {
            kind,
            severity,
            pids: sorted(rows.iter().filter_map(|row| model.process(row)).map(|process| process.pid)),
            gpus: sorted(rows.iter().map(|row| row.gpu)),
            bytes: rows.iter().map(|row| row.used).sum(),
            evidence: String::new(),
            advice: Advice::default(),
            certain: None,
            growth: None,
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
    let mut rows: BTreeMap<Pid, Vec<&Row>> = BTreeMap::new();
    for (row, _) in model.jobs().filter(|(_, process)| is_wanted(process)) {
        rows.entry(row.pid).or_default().push(row);
    }
    rows
}

fn sorted(numbers: impl Iterator<Item = u32>) -> Vec<u32> {
    numbers.collect::<BTreeSet<_>>().into_iter().collect()
}

/// What to put before a command that needs the agent, if the row is a Python without one.
pub fn after_attaching(model: &Model, row: &Row) -> Option<Advice> {
    let process =
        model.process(row).filter(|process| process.channels.is_empty() && role::is_python(process))?;
    Some(advice!["after ", command("vramscope attach", &[process.pid]), ", "])
}
