//! Whether the process that started a helper is still there.
//!
//! The kernel keeps no record of a first parent, and a subreaper cannot be told from any other
//! process. So this asks whether the present parent could have started such a helper, and gives
//! it the benefit of every doubt.

use crate::model::Model;
use crate::model::role::{self, Helper};
use crate::sample::{Process, Sample};

/// What a helper has lost.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    /// Completes "whose ... has exited".
    pub noun: &'static str,
    pub is_proven: bool,
}

pub fn loss(model: &Model, process: &Process, helper: Helper) -> Option<Loss> {
    let sample = &model.sample;
    let parent = sample.parent_of(process)?;
    let was_seen_to_change = model.past(process.pid).lost_parent.is_some();
    let has_plain_adopter = role::is_adopter(parent) && !role::is_python(parent);
    let (noun, is_lost, is_proven) = match helper {
        Helper::Worker if was_seen_to_change || worker_is_adopted(process, parent) => ("parent", true, true),
        // A fork server, or a worker with workers of its own, outlives the job along with them.
        Helper::Worker => {
            let helpers =
                sample.ancestors_of(process).take_while(|above| role::helper(above) == Some(Helper::Worker));
            let mut adopted = helpers.filter(|&above| {
                sample.parent_of(above).is_some_and(|parent| worker_is_adopted(above, parent))
            });
            ("job", adopted.next().is_some(), true)
        }
        Helper::Fork => ("parent", worker_is_adopted(process, parent), false),
        Helper::RayWorker => {
            let has_raylet = sample.ancestors_of(process).any(|ancestor| &*ancestor.name == "raylet");
            ("raylet", has_plain_adopter && !has_raylet, true)
        }
        // Any other parent may be a subreaper, or a supervisor that sets torchrun's variables itself.
        Helper::Rank => {
            let (outermost, parent) = rank_and_parent(sample, process)?;
            let is_proven = role::is_adopter(parent) || model.past(outermost.pid).lost_parent.is_some();
            ("launcher", rank_is_adopted(sample, process), is_proven)
        }
        Helper::Kernel => ("server", was_seen_to_change || has_plain_adopter, false),
    };
    is_lost.then_some(Loss { noun, is_proven })
}

fn worker_is_adopted(worker: &Process, parent: &Process) -> bool {
    // `multiprocessing` keeps a pipe between parent and child for as long as both live.
    let (outside_pipe, parent_pipe) =
        worker.files.as_ref().map_or((false, None), |f| (f.outside_pipe, f.parent_pipe));
    if parent_pipe == Some(true) {
        return false;
    }
    if let (true, Some(own), Some(parents)) = (worker.forked, worker.image, parent.image) {
        return own != parents;
    }
    if !role::is_python(parent) {
        // Without its executable, a parent with a title of its own may still be Python.
        return parent.executable.is_some() || role::is_adopter(parent);
    }
    let inherited_another_group =
        worker.group != parent.group && worker.group != worker.pid && worker.session != parent.session;
    let has_lost_its_pipe =
        outside_pipe && parent_pipe == Some(false) && worker.title().contains("--multiprocessing-fork");
    inherited_another_group || has_lost_its_pipe
}

/// The rank's outermost process, since a launcher may start it through a script, and that one's parent.
fn rank_and_parent<'a>(sample: &'a Sample, rank: &'a Process) -> Option<(&'a Process, &'a Process)> {
    let run = rank.variable("TORCHELASTIC_RUN_ID")?;
    let inside = sample
        .ancestors_of(rank)
        .take_while(|ancestor| ancestor.variable("TORCHELASTIC_RUN_ID") == Some(run));
    let outermost = inside.last().unwrap_or(rank);
    Some((outermost, sample.parent_of(outermost)?))
}

/// The living launcher of a rank.
pub fn launcher<'a>(sample: &'a Sample, rank: &'a Process) -> Option<&'a Process> {
    let (_, parent) = rank_and_parent(sample, rank)?;
    // Any Python with PyTorch loaded may be calling torchrun's code under a name of its own.
    let may_embed_one = role::is_python(parent) && parent.libraries.is_none_or(|found| found.torch);
    (role::is_named_launcher(parent) || may_embed_one).then_some(parent)
}

fn rank_is_adopted(sample: &Sample, rank: &Process) -> bool {
    if launcher(sample, rank).is_some() || sample.ancestors_of(rank).any(role::is_named_launcher) {
        return false;
    }
    // torchrun gives each rank a session. A script that merely sets its variables does not.
    rank_and_parent(sample, rank).is_some_and(|(outermost, parent)| {
        let is_container_entry = parent.inner_pid == 1 && outermost.session == parent.session;
        let has_own_session = outermost.session == outermost.pid && !parent.name.starts_with("slurmstepd");
        has_own_session || (role::is_adopter(parent) && !(is_container_entry && parent.name.ends_with("sh")))
    })
}

/// The Slurm job that a process has outlived.
pub fn ended_slurm_job<'a>(sample: &'a Sample, process: &'a Process) -> Option<&'a str> {
    let job = process.variable("SLURM_JOB_ID")?;
    let has_ended = !sample.host.slurm_jobs.as_ref()?.contains(job);
    // A terminal multiplexer or an SSH login passes a stale job number on to work that is wanted.
    let is_attended = sample.ancestors_of(process).any(|ancestor| {
        ["tmux", "screen", "SCREEN", "sshd", "salloc", "srun", "slurmstepd"]
            .iter()
            .any(|name| ancestor.name.starts_with(name))
    });
    (has_ended && !is_attended).then_some(job)
}
