//! Whether a process with a CUDA context of its own has lost its supervisor.
//!
//! Two connections can prove that. `multiprocessing` and loky keep a pair of pipes, the sentinel,
//! between a parent and each child. A rank keeps a TCP connection to its job's store, which lives in
//! its launcher or in rank 0. Everything else here only raises a suspicion.
//!
//! A dead pipe or socket alone proves nothing, since a job that has run a subprocess or called a web
//! server has those too. So each rule looks for descriptors that only the helper's side can have.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::Loss;
use super::internal;
use super::lineage::{self, Adoption};
use super::role::{self, Role, Supervisor};
use crate::monitor::model::Model;
use crate::monitor::sample::{Connection, Endpoint, FarEnd, Pid, Process, Sample};

const SUSPECTED_FORK: Loss = Loss { role: Role::Fork, supervisor: Supervisor::Parent, is_proven: false };

pub struct Evidence<'a> {
    model: &'a Model,
    /// The forks of dead GPU processes. They keep those processes' pipes and sockets open, and answer on none.
    pub dead_jobs_forks: BTreeSet<Pid>,
}

/// A process, and then each parent that it is piped to as a worker is. A fork server, or a worker
/// with workers of its own, outlives the job along with them.
pub fn helper_chain<'a>(sample: &'a Sample, process: &'a Process) -> impl Iterator<Item = &'a Process> {
    let above = |child: &&Process| {
        let files = child.files.as_ref()?;
        let is_worker = (child.forked || files.handed_pipe) && role::is_python(child);
        sample.parent_of(child).filter(|_| is_worker && files.parent_pipe == Some(true))
    };
    std::iter::successors(Some(process), above).take(16)
}

/// Whether any rule here could find something in this process's connections. Healthy jobs seldom pass.
pub fn is_suspect(sample: &Sample, process: &Process) -> bool {
    let Some(files) = &process.files else { return false };
    let adoption = lineage::adoption(sample, process);
    (files.handed_pipe && files.parent_pipe != Some(true) && role::is_python(process))
        || (role::by_name(process).is_some() && lineage::has_unrelated_parent(sample, process))
        || (role::has_rank_variables(process) && lineage::rank_adoption(sample, process) > Adoption::No)
        || (adoption == Adoption::Yes && process.forked && files.outside_pipe)
        || lineage::may_be_under_a_subreaper(sample, process)
        || (adoption == Adoption::Yes && files.socket && !is_deliberately_detached(process))
}

/// It leads its own process group, as a shell's job or a service does, or runs under `nohup`.
fn is_deliberately_detached(process: &Process) -> bool {
    process.group == process.pid || process.ignores_hangup
}

/// Whether the peer has closed a socket that the process opened itself, and did not inherit.
pub fn has_closed_socket(process: &Process) -> bool {
    process.connections().any(|each| each.far_end == FarEnd::Closed && !each.is_pipe() && !each.inheritable)
}

/// Whether it holds the child's side of a dead sentinel, from `multiprocessing`'s fork method.
///
/// The child's writing end has a lower number than its reading end. The parent's side, which is what
/// a finished child or sibling leaves behind, has them the other way round.
pub fn has_dead_fork_sentinel(process: &Process) -> bool {
    let is_dead = |each: &&Connection| each.is_pipe() && !each.inheritable && each.far_end == FarEnd::Closed;
    let (mut readers, mut writers) = (0, 0);
    process.connections().filter(is_dead).sorted_by_key(|end| end.descriptor).any(|end| {
        let is_reader = end.endpoint == Endpoint::PipeReader;
        let completes_a_pair = is_reader && writers > readers;
        *if is_reader { &mut readers } else { &mut writers } += 1;
        completes_a_pair
    })
}

impl<'a> Evidence<'a> {
    pub fn new(model: &'a Model) -> Self {
        let linked = model.families.iter().filter(|family| family.is_linked());
        Self { model, dead_jobs_forks: linked.flat_map(|family| family.members.clone()).collect() }
    }

    /// The process's own loss, or that of the helper above it, whichever is proven.
    pub fn loss(&self, process: &Process) -> Option<Loss> {
        let above =
            helper_chain(&self.model.sample, process).skip(1).filter_map(|above| self.direct_loss(above));
        let inherited = above.map(|loss| Loss { role: Role::Worker, supervisor: Supervisor::Job, ..loss });
        self.direct_loss(process).into_iter().chain(inherited).min_by_key(|loss| !loss.is_proven)
    }

    fn direct_loss(&self, process: &Process) -> Option<Loss> {
        if role::is_infrastructure(process) {
            return None;
        }
        let losses = [Self::worker, Self::rank, Self::fork, Self::fork_under_subreaper, Self::named]
            .map(|rule| rule(self, process));
        losses.into_iter().flatten().min_by_key(|loss| !loss.is_proven)
    }

    fn is_dead(&self, connection: &Connection) -> bool {
        let Connection { peers, far_end, .. } = connection;
        *far_end == FarEnd::Closed
            || (!peers.is_empty() && peers.iter().all(|pid| self.dead_jobs_forks.contains(pid)))
    }

    /// Counts its pipe ends of one kind whose other end is closed, or is held only by a dead job's forks.
    fn count_dead(&self, process: &Process, endpoint: Endpoint, inheritable: bool) -> usize {
        let is_one_way = |end: &&Connection| {
            process.connections().all(|each| each.inode != end.inode || each.endpoint == endpoint)
        };
        let ends =
            process.connections().filter(|each| each.endpoint == endpoint && each.inheritable == inheritable);
        ends.filter(|end| end.far_end == FarEnd::Closed || (self.is_dead(end) && is_one_way(end))).count()
    }

    fn has_dead(&self, process: &Process, endpoint: Endpoint, inheritable: bool) -> bool {
        self.count_dead(process, endpoint, inheritable) > 0
    }

    fn was_seen_adopted(&self, process: &Process) -> bool {
        self.model.past(process.pid).lost_parent.is_some()
    }

    fn is_adopted(&self, process: &Process) -> bool {
        self.was_seen_adopted(process) || lineage::adoption(&self.model.sample, process) == Adoption::Yes
    }

    /// A child that `multiprocessing` or loky started by `exec`, or through a fork server.
    ///
    /// The child's side of the sentinel is told from the parent's by its writing end, which was handed
    /// across `exec`. The child reopens the reading end, so a program that it starts lacks that one.
    fn worker(&self, process: &Process) -> Option<Loss> {
        let sample = &self.model.sample;
        let parent = sample.parent_of(process);
        // A fork server keeps the writing end for its children.
        let server = helper_chain(sample, process).nth(1).filter(|_| process.forked);
        if !role::is_python(process) || !self.has_dead(server.unwrap_or(process), Endpoint::PipeWriter, true)
        {
            return None;
        }
        let handed = |endpoint: Endpoint| {
            process.connections().filter(move |each| each.inheritable && each.endpoint == endpoint)
        };
        // Every such child also writes to the resource tracker, which outlives the parent unless it is killed too.
        let readers = handed(Endpoint::PipeWriter).flat_map(|pipe| &pipe.peers);
        let trackers: Vec<&Process> = readers
            .filter_map(|&pid| sample.process(pid))
            .filter(|reader| internal::is_tracker(self.model, reader))
            .collect();
        let has_tracker = !trackers.is_empty()
            || handed(Endpoint::PipeWriter).filter(|pipe| self.is_dead(pipe)).count() > 1;
        // A parent that still writes to the tracker is the original one, and has only closed the sentinel.
        let shares_tracker_with_parent = server.is_none()
            && trackers
                .iter()
                .flat_map(|tracker| tracker.connections())
                .any(|pipe| pipe.peers.contains(&process.parent));

        // Loky's child keeps no reading end, so a program that it starts holds all that it does.
        let reads_queue = handed(Endpoint::PipeReader).next().is_some();
        // A finished child of its own leaves one closed reader and one closed writer, so only a surplus reader counts.
        let [reading, writing] =
            [Endpoint::PipeReader, Endpoint::PipeWriter].map(|end| self.count_dead(process, end, false));
        let has_sentinel = reading > writing || (reads_queue && role::runs_loky(process));
        // It, and not its whole job, was put under `nohup` or `setsid`.
        let was_detached = process.session == process.pid
            || (process.ignores_hangup && trackers.iter().any(|tracker| !tracker.ignores_hangup));
        let is_proven = has_sentinel && has_tracker && !shares_tracker_with_parent && !was_detached;
        let is_likely = (has_sentinel
            || self.has_dead(process, Endpoint::PipeReader, true)
            || (reads_queue && has_tracker))
            && (has_tracker || !is_deliberately_detached(process))
            && (parent.is_none() || self.is_adopted(server.unwrap_or(process)));
        let supervisor = if server.is_some() { Supervisor::Job } else { Supervisor::Parent };
        (is_proven || is_likely).then_some(Loss { role: Role::Worker, supervisor, is_proven })
    }

    fn rank(&self, process: &Process) -> Option<Loss> {
        let sample = &self.model.sample;
        let outermost = lineage::outermost_of_rank(sample, process);
        let adoption = if self.was_seen_adopted(outermost) {
            Adoption::Yes
        } else {
            lineage::rank_adoption(sample, process)
        };
        if adoption == Adoption::No || process.forked {
            return None;
        }
        // A socket without close-on-exec may have been inherited from the rank that started this program.
        let opened = || process.connections().filter(|each| !each.inheritable);
        let is_dead = |each: &Connection| self.is_dead(each);
        let to_port = |wanted: u16| {
            opened().filter(
                move |each| matches!(each.endpoint, Endpoint::Tcp { peer_port, .. } if peer_port == wanted),
            )
        };
        let store_port =
            process.variable("MASTER_PORT").and_then(|port| port.parse().ok()).filter(|&port| port != 0);
        let store: Vec<_> = store_port.into_iter().flat_map(to_port).collect();
        // NCCL's watchdog goes on writing to a dead store, and the reset that comes back erases the ports.
        let was_reset = internal::runs_collectives(process) && to_port(0).any(is_dead);
        let has_lost_store = if store.is_empty() { was_reset } else { store.iter().copied().all(is_dead) };

        let is_named = role::has_rank_variables(process);
        // A launcher of the user's own may keep its store anywhere, and pass its address as an argument.
        let is_to_launcher = |each: &Connection| match each.endpoint {
            Endpoint::Tcp { server_is_gone, .. } => server_is_gone,
            Endpoint::Unix { .. } => is_named && !internal::is_internal(process, each),
            _ => false,
        };
        let has_lost_launcher = (was_reset || opened().any(|each| is_dead(each) && is_to_launcher(each)))
            && adoption == Adoption::Yes
            && if is_named { !process.ignores_hangup } else { !is_deliberately_detached(process) };
        let is_likely = (is_named && has_lost_store)
            || (store.is_empty() && (has_lost_launcher || self.is_unjoined_rank(process, outermost)));
        let is_proven = is_named && store_port.is_some() && has_lost_store && adoption == Adoption::Yes;
        is_likely.then_some(Loss { role: Role::Rank, supervisor: Supervisor::Launcher, is_proven })
    }

    /// A rank of a dead torchrun that has not yet connected to its store. torchrun gives each rank a session, which `nohup` does not.
    fn is_unjoined_rank(&self, process: &Process, outermost: &Process) -> bool {
        let run = |process: &Process| {
            ["TORCHELASTIC_RUN_ID", "MASTER_PORT"].map(|name| process.variable(name).cloned())
        };
        let has_same_living_launcher = |other: &Process| {
            run(other) == run(process) && lineage::launcher(&self.model.sample, other).is_some()
        };
        process.variable("TORCHELASTIC_RUN_ID").is_some()
            && outermost.session == outermost.pid
            && !self.model.sample.processes.values().any(has_same_living_launcher)
    }

    /// A worker of a forking pool or a prefork server. A daemon is an adopted fork too, and can have
    /// all the same descriptors, so this is never proof. But a daemon has no siblings.
    fn fork(&self, process: &Process) -> Option<Loss> {
        let is_adopted_fork = |fork: &Process| {
            fork.forked && fork.session != fork.pid && !fork.has_ended() && self.is_adopted(fork)
        };
        if !is_adopted_fork(process) {
            return None;
        }
        let is_sibling = |other: &Process| {
            other.pid != process.pid
                && (other.image, other.group, other.parent) == (process.image, process.group, process.parent)
                && is_adopted_fork(other)
                && !self.dead_jobs_forks.contains(&other.pid)
        };
        let has_lost_sentinel = self.has_dead(process, Endpoint::PipeReader, false)
            && self.has_dead(process, Endpoint::PipeWriter, false);
        (has_lost_sentinel
            || self.was_seen_adopted(process)
            || self.model.sample.processes.values().any(is_sibling))
        .then_some(SUSPECTED_FORK)
    }

    /// A fork whose parent was itself forked by a subreaper, and has died. The subreaper has the same memory
    /// layout, so only what the dead parent left shows the adoption: its sentinel or its process group.
    fn fork_under_subreaper(&self, process: &Process) -> Option<Loss> {
        let sample = &self.model.sample;
        let parent =
            sample.parent_of(process).filter(|_| lineage::may_be_under_a_subreaper(sample, process))?;
        let has_own_title = lineage::has_own_title(process, parent);
        let has_lost_group = has_own_title
            && lineage::is_in_intermediate_group(process, parent)
            && sample.process(process.group).is_none_or(Process::has_ended);
        // Otherwise the dead pipes may be those to a program that it ran.
        let may_be_its_childs = !has_own_title && process.reaped_faults > 0;
        (has_lost_group || (has_dead_fork_sentinel(process) && !may_be_its_childs)).then_some(SUSPECTED_FORK)
    }

    /// Only its title, and the lack of a pipe to its parent, suggest that this fork has lost anything.
    pub fn has_only_title_evidence(&self, process: &Process) -> bool {
        lineage::may_be_under_a_subreaper(&self.model.sample, process)
            && !self.was_seen_adopted(process)
            && process.files.as_ref().is_some_and(|files| files.parent_pipe == Some(false))
    }

    /// A process whose name or command is a helper's, under a parent that cannot have started it.
    fn named(&self, process: &Process) -> Option<Loss> {
        let sample = &self.model.sample;
        let (role, supervisor) = role::by_name(process)?;
        let is_raylet = |ancestor: &Process| &*ancestor.name == "raylet";
        let is_lost = match supervisor {
            Supervisor::Parent => {
                lineage::has_unrelated_parent(sample, process) || self.has_only_title_evidence(process)
            }
            Supervisor::Raylet if sample.ancestors_of(process).any(is_raylet) => false,
            _ => lineage::adoption(sample, process) == Adoption::Yes,
        };
        (is_lost || self.was_seen_adopted(process)).then_some(Loss { role, supervisor, is_proven: false })
    }
}
