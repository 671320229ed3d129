//! Why an action is not taken, and the checks that several actions share.
//!
//! A refusal does not name its process, so the ranks of a job that are refused alike have equal refusals.

use serde::{Deserialize, Serialize};

use crate::monitor::advice::{Advice, Program::*};
use crate::monitor::agent::attach;
use crate::monitor::channel::mailbox;
use crate::monitor::model::orphans::{role, slurm};
use crate::monitor::model::unlisted::{self, Unlisted};
use crate::monitor::model::{Disagreement, Look, Presence, Unknown};
use crate::monitor::sample::{PeekFailure, Pid, Process};
use crate::monitor::source::local;
use crate::monitor::text::{Text, agree, list};

/// The refusal of a whole request, with the process that caused it if one did.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refused {
    pub pid: Option<Pid>,
    pub why: Refusal,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    ReadOnly,
    /// The token is not that of the latest proposal.
    Expired,
    OrphansChanged,
    /// With the one job whose answers the demo has.
    NotInDemo(Pid),
    Host {
        why: Text,
        is_outcome_unknown: bool,
    },
    NoSuchProcess,
    Exited,
    DiedOutOfMemory,
    HeldByForks(Vec<Pid>),
    NotOnGpu,
    /// It has started these ranks, and is not known to end them when it ends.
    NotTorchrun(Vec<Pid>),
    WouldOrphanRanks,
    /// The number is a Slurm job's, or that of its `srun`.
    SlurmJob,
    MaybeOnGpu(Unlisted),
    /// With the name of its owner.
    NotYours(Text),
    /// It runs under a user ID that podman has given its container.
    ContainersUser,
    Unknown(Unknown),
    Leftover,
    NotAttached,
    Stopped,
    Frozen,
    /// Unless it is frozen, a signal from its user would look the same.
    Suspended {
        job: Text,
        is_frozen: bool,
    },
    NoAgent,
    NoAllocator,
    /// It cannot share, for this reason.
    NotSharing(Text),
    Disagrees(Disagreement),
    /// With the reason and the remedy.
    KeepsItsPool(Text),
    /// A tidy dropped what it listed, and this is the job's reason for keeping its cache.
    NotEmptied(Text),
    NoEnvironment(Text),
    Mailbox(mailbox::Error),
    Attach(attach::Refusal),
}

impl From<Refusal> for Refused {
    fn from(why: Refusal) -> Self {
        Self { pid: None, why }
    }
}

impl From<mailbox::Error> for Refusal {
    fn from(error: mailbox::Error) -> Self {
        Self::Mailbox(error)
    }
}

impl Refusal {
    pub(super) fn of(self, pid: Pid) -> Refused {
        Refused { pid: Some(pid), why: self }
    }

    /// The reason, and then the remedy for these processes.
    pub fn advice(&self, pids: &[Pid]) -> Advice {
        let (run, table) = (|command| Vramscope.run(command, pids), Vramscope.run("--once", &[]));
        match self {
            Self::ReadOnly => "actions are off, as vramscope was started with --readonly".into(),
            Self::Expired => "the connection was made again after the question, so nothing was done".into(),
            Self::NotInDemo(pid) => format!("the demo is a recording, which has the holders and the peak of {pid} alone").into(),
            Self::OrphansChanged => "nothing was signalled, as the orphans have changed; run it again".into(),
            Self::Host { why, is_outcome_unknown: false } => why.clone().into(),
            Self::Host { why, .. } => format!(
                "{why}. The outcome is unknown, and the request will not be repeated; look at that host again"
            )
            .into(),
            Self::NoSuchProcess => advice!["there is no such process; ", table, " lists those on the GPUs"],
            Self::Exited => "it has exited already".into(),
            Self::DiedOutOfMemory => {
                advice!["it ran out of memory and has ended; ", run("oom"), " has its report"]
            }
            Self::HeldByForks(forks) => {
                let holders = format!("{} {}", list(forks), agree(forks.len(), "holds", "hold"));
                advice!["it has exited, and ", holders, " its memory; run ", Vramscope.run("kill", forks)]
            }
            Self::NotOnGpu => advice!["it is not a GPU process; ", table, " lists those"],
            Self::NotTorchrun(ranks) => {
                advice![
                    "it is not on a GPU, and may leave behind the GPU processes that it started; run ",
                    Vramscope.run("kill", ranks)
                ]
            }
            Self::WouldOrphanRanks => "it is a launcher, and KILL would orphan its ranks; send TERM".into(),
            Self::MaybeOnGpu(unlisted) => format!("it is not known to be a GPU process. {unlisted}").into(),
            Self::NotYours(owner) => format!(
                "it belongs to another user ({owner}), so permission is denied; ask them, or do this as root outside any container"
            )
            .into(),
            Self::Unknown(unknown) => unknown.advice(),
            Self::Leftover => advice!["it is a leftover with no allocator; run ", run("kill")],
            Self::NotAttached => {
                advice!["it is not attached, so it cannot be asked; run ", run("attach"), " first"]
            }
            Self::Stopped => {
                advice!["it is stopped and cannot answer; resume it with `fg` or ", Kill.run("-CONT", pids)]
            }
            Self::Frozen => "it is frozen, as by `docker pause`; ask again once it has been resumed".into(),
            Self::Suspended { job, is_frozen: true } => {
                format!("its Slurm job {job} is suspended; ask again once Slurm has resumed it").into()
            }
            Self::Suspended { job, .. } => advice![
                format!("it is stopped; ask again once Slurm has resumed its job {job}, or if `squeue` shows that running, "),
                "resume it with ",
                Kill.run("-CONT", pids)
            ],
            Self::SlurmJob => "it stands for a Slurm job; end that with `scancel`".into(),
            Self::ContainersUser => {
                "it runs as a podman container's own user, so permission is denied; if the container is yours, put \
                 `podman unshare` before this command"
                    .into()
            }
            Self::NoAgent => {
                "it has no Python agent, and its allocator does not know who owns a buffer".into()
            }
            Self::NoAllocator => {
                "it has no allocator that can be asked; a C, C++ or Rust program gains one by allocating through libvramscope".into()
            }
            Self::NotSharing(why) => format!("it is attached, but cannot share: {why}").into(),
            Self::Disagrees(how) => format!("{how}; try again when it is awake").into(),
            Self::KeepsItsPool(why) => why.clone().into(),
            Self::NotEmptied(why) => {
                format!("what was listed is dropped, but its cache stays, as {why}").into()
            }
            Self::NoEnvironment(error) => format!("{error}; another user's can be read only by root").into(),
            Self::Mailbox(error) => error.to_string().into(),
            Self::Attach(refusal) => refusal.advice(pids),
        }
    }
}

/// The GPU process, or holder of a dead one's memory, that has this PID.
pub(super) fn gpu_process(look: &Look, pid: Pid) -> Result<&Process, Refusal> {
    let model = &look.model;
    let is_holder = model.families.iter().any(|family| family.members.contains(&pid));
    let process = model.rows_of(pid).find_map(|row| model.process(row));
    if let Some(process) = process.or_else(|| model.sample.process(pid).filter(|_| is_holder)) {
        return Ok(process);
    }
    Err(match model.rows_of(pid).next() {
        Some(row) if row.presence == Presence::Dead && !row.held_by.is_empty() => {
            Refusal::HeldByForks(row.held_by.clone())
        }
        Some(row) => row.split.clone().err().map_or(Refusal::Exited, Refusal::Unknown),
        None if local::exists(&model.sample, pid) => unlisted::among(&model.sample.gpus)
            .into_iter()
            .next()
            .map_or(Refusal::NotOnGpu, Refusal::MaybeOnGpu),
        None if model.sample.ooms.iter().any(|oom| oom.pid == pid) => Refusal::DiedOutOfMemory,
        None => Refusal::NoSuchProcess,
    })
}

/// Subordinate IDs have no names.
pub(super) fn is_containers_user(process: &Process) -> bool {
    process.container.as_ref().is_some_and(|container| container.starts_with("podman:"))
        && process.user.is_none()
}

pub(super) fn not_yours(process: &Process) -> Refusal {
    if is_containers_user(process) { Refusal::ContainersUser } else { Refusal::NotYours(process.user_name()) }
}

/// A scheduler or a container's runtime has suspended it.
pub(super) fn held_by_another(look: &Look, process: &Process) -> Option<Refusal> {
    let by_slurm = slurm::suspended_job(&look.model.sample, process)
        .map(|job| Refusal::Suspended { job, is_frozen: process.is_frozen });
    by_slurm.or(process.is_frozen.then_some(Refusal::Frozen))
}

/// Whether a GPU process can be asked anything.
pub(super) fn check_askable(look: &Look, process: &Process) -> Result<(), Refusal> {
    let rows = || look.model.rows_of(process.pid);
    Err(match rows().find_map(|row| row.split.as_ref().err().filter(|&why| *why != Unknown::NoPool)) {
        Some(Unknown::Forbidden) if process.uid != look.model.sample.host.uid => not_yours(process),
        Some(
            why @ (Unknown::SilentUnderRun | Unknown::Forbidden | Unknown::Damaged(_) | Unknown::Fault(_)),
        ) => Refusal::Unknown(why.clone()),
        // Attaching needs the same right as reading does.
        Some(why @ Unknown::NotPeeked(PeekFailure::Refused | PeekFailure::RefusedToAll)) => {
            Refusal::Unknown(why.clone())
        }
        _ if rows().next().is_none() => Refusal::Leftover,
        _ if let Some(held) = held_by_another(look, process) => held,
        _ if process.channels.is_empty()
            && (!role::is_python(process) || rows().all(|row| row.own_buffers().is_some())) =>
        {
            Refusal::NoAllocator
        }
        _ if process.channels.is_empty() => Refusal::NotAttached,
        _ if process.is_stopped() => Refusal::Stopped,
        _ => return Ok(()),
    })
}

/// The descriptor of the channel through which a job's Python agent can be asked.
pub(super) fn agent_of(look: &Look, process: &Process) -> Result<i32, Refusal> {
    check_askable(look, process)?;
    Ok(process.agent().ok_or(Refusal::NoAgent)?.descriptor)
}
