//! Which Slurm job a process belongs to, and whether that job has ended.

use crate::monitor::sample::{Process, Sample};
use crate::monitor::text::Text;

/// The job of a process whose own environment and control group give no number. A process that sets
/// its title overwrites its environment, and from Slurm 26.05 the control group has only a SLUID.
pub fn inferred_job(sample: &Sample, process: &Process) -> Option<Text> {
    let by_sluid = || {
        let sluid = process.slurm_cgroup.as_ref()?;
        let mut same = sample.processes.values().filter(|other| other.slurm_cgroup.as_ref() == Some(sluid));
        same.find_map(|other| other.slurm_job.clone().or_else(|| other.job_of_step())).or(Some(sluid.clone()))
    };
    by_sluid().or_else(|| sample.ancestors_of(process).find_map(|above| above.slurm_job.clone()))
}

/// The Slurm job that a process has outlived.
pub fn ended_job(sample: &Sample, process: &Process) -> Option<Text> {
    let (job, running) = (process.slurm_job.as_ref()?, sample.host.slurm_jobs.as_ref()?);
    // A heterogeneous job has a number for each component, and `SLURM_JOB_ID` is always the first's.
    let is_in_a_running_job = |process: &Process| {
        let numbers = process.environment.iter().filter(|(name, _)| name.starts_with("SLURM_JOB_ID"));
        let mut names =
            numbers.map(|(_, number)| number).chain(&process.slurm_job).chain(&process.slurm_cgroup);
        names.any(|name| running.contains(name))
    };
    // A terminal multiplexer or an SSH login passes a stale job number on to work that is wanted.
    let attends = |above: &Process| {
        ["tmux", "screen", "SCREEN", "sshd", "salloc", "srun", "slurmstepd"]
            .iter()
            .any(|name| above.name.starts_with(name))
    };
    let is_wanted = is_in_a_running_job(process)
        || sample.ancestors_of(process).any(|above| attends(above) || is_in_a_running_job(above));
    (!is_wanted).then(|| job.clone())
}
