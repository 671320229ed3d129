//! Searches every process on the host, for what the driver's lists leave out. This is costly, so
//! the collector asks for it only when something is unexplained.

use crate::monitor::proc::Proc;
use crate::monitor::sample::Pid;

/// How much of the host to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// Process names only, which is enough to find Slurm's steps.
    Names,
    /// Also the descriptors of forks, which is where a dead process's memory is held.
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

pub fn search(proc: Proc, depth: Depth) -> Found {
    let mut found = Found::default();
    for pid in proc.pids().into_iter().filter(|&pid| pid != std::process::id()) {
        let Some(stat) = proc.stat(pid).filter(|stat| !stat.kernel_thread && stat.state != 'Z') else {
            continue;
        };
        found.has_slurmd |= &*stat.name == "slurmd";
        if stat.name.starts_with("slurmstepd") {
            found.steps.push(pid);
        }
        if depth == Depth::Everything || (depth == Depth::Forks && stat.forked) {
            match proc.descriptors(pid) {
                Some(own) if own.devices.is_empty() && own.channels.is_empty() => {}
                Some(_) => found.holders.push(pid),
                None => found.unreadable_forks |= stat.forked,
            }
        }
    }
    found
}
