//! Searches every process on the host, for what the driver's lists leave out. This is costly, so
//! the collector asks for it only when something is unexplained.

use super::spread;
use crate::monitor::proc::Proc;
use crate::monitor::sample::Pid;

/// A thread is worth starting for this many processes.
pub const PER_THREAD: usize = 64;

/// Whose descriptors to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// Nobody's. Process names are enough to find Slurm's steps.
    Names,
    /// Those of forks, which is where a dead process's memory is held.
    Forks,
    Everything,
}

#[derive(Debug, Default)]
pub struct Found {
    /// Processes with a GPU's device file or a channel.
    pub holders: Vec<Pid>,
    pub unreadable_forks: bool,
    /// Slurm's `slurmstepd` processes, whose titles name their jobs.
    pub steps: Vec<Pid>,
    pub has_slurmd: bool,
}

#[derive(Default)]
struct Marks {
    is_holder: bool,
    is_unreadable_fork: bool,
    is_step: bool,
    is_slurmd: bool,
}

/// Slurm's processes may be left out unless it `wants_slurm`.
pub fn search(proc: Proc, depth: Depth, wants_slurm: bool) -> Found {
    let (own, mut pids) = (std::process::id(), proc.pids());
    pids.retain(|&pid| pid != own);
    let marks =
        spread::map(&pids, PER_THREAD, |&pid| marks(proc, pid, depth, wants_slurm).unwrap_or_default());
    let with = |has: fn(&Marks) -> bool| -> Vec<Pid> {
        pids.iter().zip(&marks).filter(|(_, marks)| has(marks)).map(|(&pid, _)| pid).collect()
    };
    Found {
        holders: with(|it| it.is_holder),
        unreadable_forks: marks.iter().any(|it| it.is_unreadable_fork),
        steps: with(|it| it.is_step),
        has_slurmd: marks.iter().any(|it| it.is_slurmd),
    }
}

fn marks(proc: Proc, pid: Pid, depth: Depth, wants_slurm: bool) -> Option<Marks> {
    // Where everyone's descriptors are read, they alone rule most processes out.
    let known = (depth == Depth::Everything).then(|| proc.holds_gpu(pid));
    if known == Some(Some(false)) && !wants_slurm {
        return None;
    }
    let stat = proc.stat(pid).filter(|stat| !stat.kernel_thread && stat.state != 'Z')?;
    let holds = known.or_else(|| (depth == Depth::Forks && stat.forked).then(|| proc.holds_gpu(pid)));
    Some(Marks {
        is_holder: holds == Some(Some(true)),
        is_unreadable_fork: holds == Some(None) && stat.forked,
        is_step: stat.name.starts_with("slurmstepd"),
        is_slurmd: &*stat.name == "slurmd",
    })
}
