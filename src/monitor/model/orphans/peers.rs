//! Whether an orphan may still serve someone.
//!
//! Orphans are usually connected to each other, so this follows every connection from one to the next.
//! It stops with a doubt at anything that is not itself a proven leftover, and at any socket that
//! another process could connect to. A descendant's connections count as its ancestor's.

use std::collections::BTreeSet;

use super::Doubt;
use super::evidence::{self, Evidence};
use super::internal;
use super::lineage::{self, Adoption};
use super::role::{self, Role};
use crate::monitor::model::Model;
use crate::monitor::sample::{Connection, Endpoint, FarEnd, Pid, Process};

pub struct Peers<'a> {
    pub model: &'a Model,
    pub evidence: &'a Evidence<'a>,
}

impl Peers<'_> {
    /// These processes and all the leftovers that they or their descendants are connected to.
    /// The error is the first sign that one of them may serve someone.
    pub fn connected_to(&self, pids: &[Pid]) -> Result<BTreeSet<Pid>, Doubt> {
        let sample = &self.model.sample;
        let (mut reached, mut waiting) = (BTreeSet::from_iter(pids.iter().copied()), pids.to_vec());
        let mut descendants = BTreeSet::new();
        let next_descendant = |reached: &BTreeSet<Pid>, descendants: &mut BTreeSet<Pid>| {
            let is_next = |process: &&Process| {
                !(process.exiting || process.has_ended() || reached.contains(&process.pid))
                    && sample.descends_from(process, reached)
                    && descendants.insert(process.pid)
                    && !self.is_tracker(process.pid)
            };
            sample.processes.values().find(is_next).map(|process| process.pid)
        };
        while let Some(pid) = waiting.pop().or_else(|| next_descendant(&reached, &mut descendants)) {
            let process = sample
                .process(pid)
                .filter(|process| process.connections.is_some())
                .ok_or(Doubt::Untraced(pid))?;
            for connection in process.connections().filter(|each| self.may_reach_a_client(process, each)) {
                if reached.contains(&pid) || !self.is_inherited_across_exec(process, connection, &reached) {
                    let leftovers = self.leftovers_on(process, connection, &reached)?;
                    waiting.extend(leftovers.into_iter().filter(|&peer| reached.insert(peer)));
                }
            }
        }
        Ok(reached)
    }

    /// The leftovers at the far end of a connection, unless anyone else is there or could be.
    fn leftovers_on(
        &self,
        process: &Process,
        connection: &Connection,
        reached: &BTreeSet<Pid>,
    ) -> Result<Vec<Pid>, Doubt> {
        let pid = process.pid;
        match connection.far_end {
            FarEnd::Listening => return Err(Doubt::Listens { pid, on: connection.endpoint.clone() }),
            FarEnd::Unseen => return Err(Doubt::UnseenPeer(pid)),
            FarEnd::Held | FarEnd::Closed => {}
        }
        let peers =
            connection.peers.iter().copied().chain(self.outside_writers(process, connection, reached));
        let (leftovers, living): (Vec<Pid>, Vec<Pid>) = (peers.filter(|&peer| !self.is_tracker(peer)))
            .partition(|&peer| reached.contains(&peer) || self.is_leftover(peer, process));
        // A program that a rank starts inherits the rank's sockets to the others, and never uses them.
        let is_between_ranks = connection.inheritable
            && !connection.is_pipe()
            && !leftovers.is_empty()
            && internal::runs_collectives(process);
        match living.first() {
            Some(&peer) if !is_between_ranks => Err(Doubt::LivingPeer { pid, peer }),
            _ => Ok(leftovers),
        }
    }

    /// The processes whose output this one reads, apart from descendants, which are judged anyway.
    fn outside_writers(&self, process: &Process, pipe: &Connection, reached: &BTreeSet<Pid>) -> Vec<Pid> {
        let sample = &self.model.sample;
        // It was the dead job that read this pipe, if several of its forks hold it and this one waits elsewhere.
        let shares_it = |sibling: &Process| {
            sibling.pid != process.pid && sibling.parent == process.parent && holds(sibling, pipe)
        };
        let mut forks = self.evidence.dead_jobs_forks.iter().filter_map(|&pid| sample.process(pid));
        if pipe.writers.is_empty() || (internal::is_dormant_fork(process) && forks.any(shares_it)) {
            return Vec::new();
        }
        let is_descendant = |writer: &Process| sample.descends_from(writer, reached);
        pipe.writers.iter().copied().filter(|&pid| !sample.process(pid).is_some_and(is_descendant)).collect()
    }

    /// A program inherits what `exec` leaves open, such as a rank's sockets. Those are judged as the leftover's.
    fn is_inherited_across_exec(
        &self,
        descendant: &Process,
        connection: &Connection,
        reached: &BTreeSet<Pid>,
    ) -> bool {
        let mut ancestors = self.model.sample.ancestors_of(descendant);
        connection.inheritable
            && ancestors.any(|above| reached.contains(&above.pid) && holds(above, connection))
    }

    /// Whether an unproven suspect is connected to a process that it may well be working for.
    pub fn may_serve_a_peer(&self, process: &Process, role: Role) -> bool {
        let sample = &self.model.sample;
        let is_independent = |peer: &Process| {
            let is_descendant = sample.ancestors_of(peer).any(|above| above.pid == process.pid);
            !is_descendant && !self.is_tracker(peer.pid) && self.evidence.loss(peer).is_none()
        };
        let connections = || process.connections().filter(|each| self.may_reach_a_client(process, each));
        let mut peers = connections().flat_map(|each| &each.peers).map(|&pid| sample.process(pid));
        if role == Role::Fork {
            // The workers of a dead master still have clients. Only the program that forked them counts.
            // A subreaper still holds its side of the pipes that it made for the dead parent.
            let is_subreaper = |peer: &Process| {
                peer.pid == process.parent
                    && lineage::may_be_under_a_subreaper(sample, process)
                    && evidence::has_dead_fork_sentinel(process)
            };
            let is_its_program = |peer: &Process| peer.image == process.image && !is_subreaper(peer);
            return peers.flatten().any(|peer| is_its_program(peer) && is_independent(peer));
        }
        !process.connections().any(|each| each.far_end == FarEnd::Closed && !each.is_pipe())
            && (peers.any(|peer| peer.is_none_or(is_independent))
                || connections().any(|each| each.far_end == FarEnd::Unseen))
    }

    fn is_tracker(&self, pid: Pid) -> bool {
        let process =
            self.model.sample.process(pid).filter(|_| !self.evidence.dead_jobs_forks.contains(&pid));
        process.is_some_and(|process| internal::is_tracker(self.model, process))
    }

    /// Whether this peer of a leftover is one too.
    fn is_leftover(&self, pid: Pid, of: &Process) -> bool {
        let sample = &self.model.sample;
        let Some(peer) = sample.process(pid) else { return false };
        let is_proven = |process: &Process| {
            self.evidence.dead_jobs_forks.contains(&process.pid)
                || self.evidence.loss(process).is_some_and(|loss| loss.is_proven)
        };
        // The dead job made this fork before it opened the GPU.
        let is_earlier_fork = || {
            of.forked
                && peer.forked
                && (peer.image, peer.session) == (of.image, of.session)
                && peer.image.is_some()
                && lineage::adoption(sample, peer) == Adoption::Yes
        };
        let has_no_gpu = self.model.rows_of(pid).next().is_none();
        is_proven(peer) || (has_no_gpu && (sample.ancestors_of(peer).any(is_proven) || is_earlier_fork()))
    }

    /// Whether a connection could lead to someone whom the process serves.
    fn may_reach_a_client(&self, process: &Process, connection: &Connection) -> bool {
        let is_unused =
            || internal::is_dormant_fork(process) && self.is_inherited_from_dead_job(process, connection);
        // A rank's DataLoader workers hold copies of its sockets, and have none of the threads that explain them.
        let parent = self.model.sample.parent_of(process).filter(|_| process.forked);
        let original =
            parent.filter(|parent| parent.connections().any(|each| each.inode == connection.inode));
        !internal::is_internal(original.unwrap_or(process), connection)
            && !self.is_output(process, connection)
            && !is_unused()
    }

    /// A further output stream that a script or a CI runner left open for its job, as `exec 3>&1` does.
    fn is_output(&self, process: &Process, connection: &Connection) -> bool {
        let may_be_a_job = |&pid: &Pid| {
            self.model.rows_of(pid).next().is_some()
                || self.model.sample.process(pid).is_some_and(role::is_python)
        };
        (connection.inheritable && connection.endpoint == Endpoint::PipeWriter)
            && role::is_python(process)
            && !connection.peers.iter().any(may_be_a_job)
    }

    /// A fork inherits all that its job had open, such as the socket of a metrics server.
    fn is_inherited_from_dead_job(&self, fork: &Process, connection: &Connection) -> bool {
        let sample = &self.model.sample;
        let Some(family) = self.model.families.iter().find(|family| family.members.contains(&fork.pid))
        else {
            return false;
        };
        if connection.is_pipe() {
            // A sweep that forked the job, and has now adopted its forks, still holds its side of the job's pipes.
            let is_sweep = |pid: &Pid| *pid == fork.parent && !family.members.contains(pid);
            return fork.image.is_some()
                && sample.parent_of(fork).is_some_and(|parent| parent.image == fork.image)
                && connection.peers.iter().any(is_sweep);
        }
        // Two siblings can share a socket only if it was open before they were forked.
        let shares_it = |sibling: &Process| {
            sibling.pid != fork.pid
                && sibling.parent == fork.parent
                && sibling.connections().any(|each| each.inode == connection.inode)
        };
        let is_tcp = matches!(connection.endpoint, Endpoint::Tcp { .. });
        (is_tcp || connection.far_end == FarEnd::Unseen)
            && connection.far_end != FarEnd::Held
            && family.members.iter().filter_map(|&pid| sample.process(pid)).any(shares_it)
    }
}

/// Whether it holds the same end of the same pipe or socket.
fn holds(process: &Process, end: &Connection) -> bool {
    process.connections().any(|each| each.inode == end.inode && each.endpoint == end.endpoint)
}
