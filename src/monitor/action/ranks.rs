//! A whole job at once: the ranks that a launcher's PID stands for, and their answers with the repeats left out.

use std::collections::BTreeSet;

use crate::monitor::model::Look;
use crate::monitor::model::orphans::{lineage, role};
use crate::monitor::sample::{Pid, Process, Sample};
use crate::monitor::text::list;

/// Stands for the PID in an answer that is given to `once_each`. No process has it.
pub const ANY: Pid = Pid::MAX;

/// The processes that some PIDs stand for, each once and in the order given.
pub struct Targets {
    pub pids: Vec<Pid>,
    pub has_launcher: bool,
}

impl Targets {
    /// A GPU process stands only for itself, even if it has started others.
    pub fn of(look: &Look, given: &[Pid]) -> Self {
        let model = &look.model;
        let mut targets = Self { pids: Vec::new(), has_launcher: false };
        for &pid in given {
            let processes = model.rows.iter().filter_map(|row| model.process(row));
            let ranks = processes.filter(|rank| is_launched_by(&model.sample, rank, pid));
            let ranks: BTreeSet<_> = ranks.map(|rank| (rank.rank(), rank.pid)).collect();
            if ranks.is_empty() || model.rows_of(pid).next().is_some() {
                targets.pids.push(pid);
            } else {
                targets.has_launcher = true;
                targets.pids.extend(ranks.iter().map(|&(_, pid)| pid));
            }
        }
        let mut seen = BTreeSet::new();
        targets.pids.retain(|&pid| seen.insert(pid));
        targets
    }

    /// Takes each process's answer, written for `ANY`. If there are ranks, those that agree share one.
    pub fn once_each(&self, answers: impl IntoIterator<Item = (Pid, String)>) -> Vec<String> {
        let mut groups: Vec<(Vec<Pid>, String)> = Vec::new();
        for (pid, answer) in answers {
            // A remedy names the process in a command.
            let answer = answer.replace(&format!(" {pid}`"), &format!(" {ANY}`"));
            match groups.iter_mut().find(|(_, other)| self.has_launcher && *other == answer) {
                Some((pids, _)) => pids.push(pid),
                None => groups.push((vec![pid], answer)),
            }
        }
        let any = ANY.to_string();
        let named = |(pids, answer): (Vec<Pid>, String)| {
            let each = if answer.starts_with(&any) { "Each" } else { "each" };
            let subject = if pids.len() == 1 { list(&pids) } else { format!("{each} of {}", list(&pids)) };
            let arguments: Vec<String> = pids.iter().map(Pid::to_string).collect();
            answer.replacen(&any, &subject, 1).replace(&any, &arguments.join(" "))
        };
        groups.into_iter().map(named).collect()
    }
}

/// A shell or an init is above everyone's jobs, so being an ancestor is not enough.
fn is_launched_by(sample: &Sample, rank: &Process, pid: Pid) -> bool {
    let started_it = |parent: &Process| {
        let is_general = parent.name.ends_with("sh") || role::is_adopter(parent);
        parent.pid == pid && (role::is_python(parent) || role::has_rank_variables(rank) && !is_general)
    };
    lineage::launcher(sample, rank).is_some_and(|launcher| launcher.pid == pid)
        || sample.ancestors_of(rank).any(|above| above.pid == pid && role::is_named_launcher(above))
        || sample.parent_of(rank).is_some_and(started_it)
}

/// All at once, so that one job that does not answer costs the others nothing.
pub fn in_parallel<T: Sync, R: Send>(jobs: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    const AT_ONCE: usize = 64;
    let batch = |batch: &[T]| {
        std::thread::scope(|scope| {
            let threads: Vec<_> = batch.iter().map(|job| scope.spawn(|| work(job))).collect();
            let results = threads.into_iter().map(|thread| thread.join());
            results
                .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect::<Vec<R>>()
        })
    };
    jobs.chunks(AT_ONCE).flat_map(batch).collect()
}
