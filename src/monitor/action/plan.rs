//! Decides whom a kill would signal and what should come of it, for a confirmation to show.
//!
//! Making a plan changes nothing. `kill` carries it out.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{gpu_process, not_yours};
use crate::monitor::model::orphans::{lineage, role};
use crate::monitor::model::{Finding, Kind, Look, Model, Row};
use crate::monitor::sample::{Pid, Process};
use crate::monitor::source::local::signal::Handle;
use crate::monitor::text::{agree, count, list};
use crate::monitor::units::{Bytes, span};

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub victims: Vec<Process>,
    pub warnings: Vec<String>,
    /// A living launcher of a victim, which is the better thing to end.
    pub launcher: Option<Process>,
    /// The rows whose memory is at stake.
    pub(super) rows: Vec<Row>,
    /// Victims that are launchers.
    pub(super) launchers: BTreeSet<Pid>,
    /// Victims' forks, which get no signal and keep the memory until they exit.
    pub(super) forks: BTreeSet<Pid>,
}

fn launcher_of<'a>(model: &'a Model, row: &Row) -> Option<&'a Process> {
    lineage::launcher(&model.sample, model.process(row)?)
}

/// Whether `clean` may end these processes: they are this user's own, or the user is root.
pub fn may_clean(look: &Look, pids: &[Pid]) -> bool {
    let sample = &look.model.sample;
    let is_own = |&pid: &Pid| sample.process(pid).is_some_and(|process| process.uid == sample.host.uid);
    sample.host.uid == 0 || pids.iter().all(is_own)
}

/// The certain orphans that this user may end.
pub fn certain_orphans(look: &Look) -> impl Iterator<Item = &Finding> {
    look.findings.iter().filter(|finding| finding.certain == Some(true) && may_clean(look, &finding.pids))
}

impl Plan {
    /// Plans to end the processes that had these PIDs in `look`. Refuses all if it must refuse one.
    pub fn new(look: &Look, pids: &[Pid]) -> Result<Self, String> {
        let pids = BTreeSet::from_iter(pids.iter().copied());
        let mut plan = Self::default();
        for &pid in &pids {
            let refuse = |why: String| format!("cannot end {pid}: {why}");
            let mut launchers = look.model.rows.iter().filter_map(|row| launcher_of(&look.model, row));
            let process = gpu_process(look, pid)
                .or_else(|why| launchers.find(|launcher| launcher.pid == pid).ok_or(why));
            let process = process.map_err(refuse)?;
            match Handle::open(process.identity()) {
                None => return Err(refuse("it has exited already".into())),
                Some(handle) if !handle.is_permitted() => return Err(refuse(not_yours(process))),
                Some(_) => plan.add_victim(&look.model, process, &pids),
            }
        }
        for row in &look.model.rows {
            plan.consider(look, row, &pids);
        }
        Ok(plan)
    }

    fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    fn add_victim(&mut self, model: &Model, victim: &Process, pids: &BTreeSet<Pid>) {
        let pid = victim.pid;
        self.victims.push(victim.clone());
        let children =
            model.sample.processes.values().filter(|child| child.parent == pid && !pids.contains(&child.pid));
        let forks: Vec<Pid> = children
            .filter(|child| child.forked && child.holds(None) == Some(true))
            .map(|fork| fork.pid)
            .collect();
        if !forks.is_empty() && model.rows_of(pid).next().is_some() {
            self.warn(format!(
                "{pid} has forks ({}) that get no signal, and keep its memory until they exit.",
                list(&forks)
            ));
            self.forks.extend(forks);
        }
        if role::is_infrastructure(victim) {
            self.warn(format!("{pid} ({}) serves the whole machine.", victim.name));
        }
        if let Some(launcher) =
            lineage::launcher(&model.sample, victim).filter(|launcher| !pids.contains(&launcher.pid))
        {
            let reaction = match victim.variable("TORCHELASTIC_MAX_RESTARTS").map(|restarts| &**restarts) {
                Some("0") => "will end the other ranks rather than restart it",
                _ => "would restart it",
            };
            self.warn(format!(
                "{pid} is a rank, and its launcher {} {reaction}. To stop the job, end the launcher.",
                launcher.pid
            ));
            self.launcher = Some(launcher.clone());
        }
    }

    /// Takes the row in if the victims have any hold on its memory.
    fn consider(&mut self, look: &Look, row: &Row, pids: &BTreeSet<Pid>) {
        let launcher =
            launcher_of(&look.model, row).map(|launcher| launcher.pid).filter(|pid| pids.contains(pid));
        let spared: Vec<Pid> = row.held_by.iter().copied().filter(|pid| !pids.contains(pid)).collect();
        let is_victim = look.model.process(row).is_some() && pids.contains(&row.pid);
        if !is_victim && launcher.is_none() && spared.len() == row.held_by.len() {
            return;
        }
        self.rows.push(row.clone());
        if !spared.is_empty() {
            let hold = agree(spared.len(), "holds", "hold");
            self.warn(format!(
                "{} also {hold} the memory of {}, so none of that will come back.",
                list(&spared),
                row.pid
            ));
        }
        if let Some(launcher) = launcher {
            self.launchers.insert(launcher);
            self.warn(format!(
                "{launcher} is a launcher. On TERM it ends its ranks itself; KILL would orphan them."
            ));
        }
        if look.findings_on(row).any(|finding| finding.kind == Kind::StrayContext) {
            self.warn(format!(
                "{} is at work on another GPU. A stray context is fixed in code, not by a kill.",
                row.pid
            ));
        }
        if look.findings_on(row).any(|finding| finding.certain == Some(false)) {
            self.warn("This is a probable orphan, not a certain one: it may be writing a checkpoint.".into());
        }
    }

    /// What should come back. `None` when the driver gives no figure.
    pub fn expected(&self) -> Option<Bytes> {
        let is_victim = |pid: &Pid| self.victims.iter().any(|victim| victim.pid == *pid);
        self.rows.iter().filter(|row| row.held_by.iter().all(is_victim)).map(|row| row.used).sum()
    }

    pub fn promise(&self) -> String {
        let size = self.expected().map_or("An unknown amount".into(), |bytes| bytes.to_string());
        format!(
            "{size} should come back{}.",
            if self.forks.is_empty() { "" } else { ", once the forks have exited" }
        )
    }

    pub fn question(&self, grace: Duration) -> String {
        let (who, grace) = (count(self.victims.len(), "process"), span(grace.as_millis() as u64));
        format!("End {who}? TERM first, KILL after {grace}. {}", self.promise())
    }

    /// One line for each process that will be signalled.
    pub fn victim_lines(&self) -> impl Iterator<Item = String> {
        self.victims
            .iter()
            .map(|victim| format!("{:>7}  {}  {}", victim.pid, victim.user_name(), victim.title()))
    }
}
