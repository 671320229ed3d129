//! Searches every process on the host, for what the driver's lists leave out. This is costly, so
//! the collector asks for it only when something is unexplained.

use crate::monitor::parallel;
use crate::monitor::proc::Proc;
use crate::monitor::sample::Pid;

/// A thread is worth starting for this many processes.
const PER_THREAD: usize = 64;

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

/// Reads something of every process, on several cores. It is nearly all kernel time.
pub fn every_process<R: Send>(proc: Proc, read: impl Fn(Pid) -> R + Sync) -> Vec<R> {
    let pids = proc.pids();
    parallel::map_on(parallel::threads_for(pids.len(), PER_THREAD), &pids, |&pid| read(pid))
}

/// Slurm's processes may be left out unless it `wants_slurm`.
pub fn search(proc: Proc, depth: Depth, wants_slurm: bool) -> Found {
    let (own, mut found) = (std::process::id(), Found::default());
    let read = |pid: Pid| {
        // Where everyone's descriptors are read, they alone rule most processes out.
        let known = (depth == Depth::Everything).then(|| proc.holds_gpu(pid));
        if pid == own || (known == Some(Some(false)) && !wants_slurm) {
            return None;
        }
        let stat = proc.stat(pid).filter(|stat| !stat.kernel_thread && stat.state != 'Z')?;
        let holds_gpu = known.or_else(|| (depth == Depth::Forks && stat.forked).then(|| proc.holds_gpu(pid)));
        Some((pid, stat, holds_gpu))
    };
    for (pid, stat, holds_gpu) in every_process(proc, read).into_iter().flatten() {
        found.holders.extend((holds_gpu == Some(Some(true))).then_some(pid));
        found.unreadable_forks |= holds_gpu == Some(None) && stat.forked;
        found.steps.extend(stat.name.starts_with("slurmstepd").then_some(pid));
        found.has_slurmd |= &*stat.name == "slurmd";
    }
    found
}
