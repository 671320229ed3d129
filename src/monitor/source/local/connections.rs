//! Traces the pipes and sockets of suspected orphans and their descendants to the processes at their other ends.
//!
//! The kernel does not say who holds the other end of a pipe, so this reads the descriptors of every
//! process on the host. That is costly: it is done only for the processes that the model suspects,
//! and less often the longer they stay the same. What the result means is for `model::orphans` to say.
//!
//! Descendants are found for every sample, since their work counts as the suspect's.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::search::every_process;
use super::sockets::{self, Sockets};
use crate::monitor::model::orphans;
use crate::monitor::proc::{self, Descriptors, PROC};
use crate::monitor::sample::{
    Connection, Connections, Endpoint, FarEnd, HostId, Identity, Pid, Process, Sample,
};

/// A suspect's peers are traced too, and theirs, to this depth. Any beyond count as living.
const DEPTH: usize = 4;
const LONGEST_REST: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Tracer {
    suspects: BTreeSet<Identity>,
    /// When the suspects last changed, and when to trace them again.
    schedule: Option<(Instant, Instant)>,
    /// The suspects and their peers.
    roots: BTreeSet<Pid>,
    /// The roots and their descendants.
    pub pids: BTreeSet<Pid>,
    connections: Traced,
    /// Every process's parent. Not every kernel lists a process's children.
    parents: HashMap<Pid, Pid>,
}

impl Tracer {
    /// Traces again if anything suggests a change, or if the result must be `fresh`.
    pub fn update(&mut self, sample: &Sample, fresh: bool) {
        let chosen = orphans::suspects(sample);
        if chosen.is_empty() {
            return *self = Self::default();
        }
        let suspects = chosen.iter().filter_map(|&pid| Some(sample.process(pid)?.identity())).collect();
        let are_same = std::mem::replace(&mut self.suspects, suspects) == self.suspects;
        let now = Instant::now();
        let (since, next) = self.schedule.filter(|_| are_same).unwrap_or((now, now));
        let one_has_ended = self.roots.iter().any(|&pid| sample.process(pid).is_none_or(Process::has_ended));
        let ends = (fresh || one_has_ended || now >= next).then(OpenEnds::read);
        self.read_parents(ends.is_some());
        let children = self.parents.iter().map(|(&pid, &parent)| (parent, pid)).into_group_map();
        if let Some(ends) = ends {
            (self.roots, self.connections) = ends.trace(chosen, &children);
            self.schedule = Some((since, now + (now - since).min(LONGEST_REST)));
        }
        self.pids = with_descendants(&self.roots, &children);
    }

    /// Unless `all` are wanted, it reads only new processes, those in `pids`, and their children.
    fn read_parents(&mut self, all: bool) {
        // A process changes parents when its own exits, and a subreaper among the roots may adopt it.
        let is_current =
            |pid: Pid, parent: &Pid| !all && !self.pids.contains(&pid) && !self.pids.contains(parent);
        let parent = |pid: Pid| {
            let remembered = self.parents.get(&pid).copied().filter(|parent| is_current(pid, parent));
            Some((pid, remembered.or_else(|| Some(PROC.stat(pid)?.parent))?))
        };
        self.parents = match all {
            true => every_process(PROC, parent).into_iter().flatten().collect(),
            false => PROC.pids().into_iter().filter_map(parent).collect(),
        };
    }

    pub fn fill(&self, sample: &mut Sample) {
        for process in sample.processes.values_mut() {
            process.connections = self.connections.get(&process.identity()).cloned();
            process.io_bytes = self.pids.get(&process.pid).and_then(|&pid| PROC.io_bytes(pid));
        }
    }
}

type Traced = BTreeMap<Identity, Connections>;
type Children = HashMap<Pid, Vec<Pid>>;

fn with_descendants(roots: &BTreeSet<Pid>, children: &Children) -> BTreeSet<Pid> {
    let (mut found, mut waiting) = (roots.clone(), Vec::from_iter(roots));
    while let Some(pid) = waiting.pop() {
        waiting.extend(children.get(pid).into_iter().flatten().filter(|&&child| found.insert(child)));
    }
    found
}

/// Every pipe and socket that a process on the host can be seen to hold.
#[derive(Default)]
struct OpenEnds {
    descriptors: HashMap<Pid, Descriptors>,
    /// By inode, the processes that have it other than as a standard stream.
    holders: HashMap<u64, Vec<Pid>>,
    /// The inodes that some process has as a standard stream.
    streams: BTreeSet<u64>,
    /// By inode, the processes that have it as their standard output or error.
    writers: HashMap<u64, BTreeSet<Pid>>,
    has_unreadable: bool,
}

impl OpenEnds {
    fn read() -> Self {
        let mut host = Self::default();
        for (pid, own) in every_process(PROC, |pid| (pid, PROC.descriptors(pid))) {
            let Some(own) = own else {
                host.has_unreadable |= proc::exists(pid);
                continue;
            };
            for &inode in own.pipes.keys().chain(own.sockets.keys()) {
                host.holders.entry(inode).or_default().push(pid);
            }
            for &inode in &own.outputs {
                host.writers.entry(inode).or_default().insert(pid);
            }
            host.streams.extend(&own.streams);
            host.descriptors.insert(pid, own);
        }
        host
    }

    /// Returns the suspects with their peers, and the connections of those and of their descendants.
    fn trace(&self, mut roots: BTreeSet<Pid>, children: &Children) -> (BTreeSet<Pid>, Traced) {
        let (mut traced, mut done, mut wanted) = (Traced::new(), BTreeSet::new(), BTreeSet::new());
        let mut tables: HashMap<Option<u64>, Option<Sockets>> = HashMap::new();
        for _ in 0..DEPTH {
            roots.append(&mut wanted);
            for pid in with_descendants(&roots, children).into_iter().filter(|&pid| done.insert(pid)) {
                let Some((own, stat)) = self.descriptors.get(&pid).zip(PROC.stat(pid)) else { continue };
                let table = tables.entry(PROC.network_namespace(pid)).or_insert_with(|| {
                    sockets::read(pid)
                        .inspect_err(|error| log::debug!("{pid}'s sockets are unknown: {error}"))
                        .ok()
                });
                let sockets = own
                    .sockets
                    .iter()
                    .filter_map(|(&inode, &number)| self.socket(pid, inode, number, table.as_ref()));
                let mut list: Vec<_> = self.pipes(pid, own).chain(sockets).collect();
                list.retain(|connection| !self.is_ambient(own, connection));
                log::debug!("{pid} has {list:?}");
                // A service such as D-Bus would lead on to every process on the host, and is another user's.
                let user = |pid: Pid| PROC.status(pid).map(|status| status.uid);
                let peers: BTreeSet<Pid> =
                    list.iter().flat_map(|each| each.peers.iter().chain(&each.writers)).copied().collect();
                wanted.extend(peers.into_iter().filter(|&peer| peer != 1 && user(peer) == user(pid)));
                let [threads, waits] = ["comm", "wchan"].map(|file| PROC.of_threads(pid, file).collect());
                traced.insert(
                    Identity { host: HostId::Local, pid, start: stat.start },
                    Connections { list, threads, waits },
                );
            }
        }
        (traced.keys().map(|identity| identity.pid).filter(|pid| roots.contains(pid)).collect(), traced)
    }

    /// Whether every process here has it, because whatever started the container left it open.
    fn is_ambient(&self, own: &Descriptors, connection: &Connection) -> bool {
        let Some(init) = self.descriptors.get(&1).filter(|_| connection.inheritable) else { return false };
        let pipe = |of: &Descriptors| of.pipes.get(&connection.inode).copied();
        let same_pipe =
            pipe(init).filter(|&ends| Some(ends) == pipe(own)).and_then(|ends| ends.read.or(ends.write));
        same_pipe
            .or(init.sockets.get(&connection.inode).copied())
            .is_some_and(|number| PROC.is_inheritable(1, number))
    }

    fn others(&self, pid: Pid, inode: u64) -> impl Iterator<Item = Pid> {
        self.holders.get(&inode).into_iter().flatten().copied().filter(move |&holder| holder != pid)
    }

    fn pipes(&self, pid: Pid, own: &Descriptors) -> impl Iterator<Item = Connection> {
        let mut found = Vec::new();
        for (&inode, ends) in &own.pipes {
            for (number, own_far_end, writes) in
                [(ends.read, ends.write, false), (ends.write, ends.read, true)]
            {
                let Some(number) = number else { continue };
                let has_far_end = |peer: &Pid| {
                    let theirs = self.descriptors[peer].pipes.get(&inode).copied().unwrap_or_default();
                    if writes { theirs.read.is_some() } else { theirs.write.is_some() }
                };
                let peers: Vec<Pid> = self.others(pid, inode).filter(has_far_end).collect();
                let far_end = if own_far_end.is_some() || !peers.is_empty() {
                    FarEnd::Held
                } else if PROC
                    .pipe_is_broken(pid, number, inode, writes)
                    .unwrap_or(!self.has_unreadable && !self.streams.contains(&inode))
                {
                    FarEnd::Closed
                } else if self.streams.contains(&inode) {
                    FarEnd::Held
                } else {
                    FarEnd::Unseen
                };
                let endpoint = if writes { Endpoint::PipeWriter } else { Endpoint::PipeReader };
                let writers = self.writers.get(&inode).filter(|_| !writes).into_iter().flatten();
                found.push(Connection {
                    inode,
                    descriptor: number,
                    endpoint,
                    inheritable: PROC.is_inheritable(pid, number),
                    far_end,
                    peers,
                    writers: writers.copied().filter(|&writer| writer != pid).collect(),
                });
            }
        }
        let named = own.files.iter().filter_map(move |&number| PROC.named_pipe(pid, number));
        found.into_iter().chain(named.map(|inode| Connection {
            inode,
            endpoint: Endpoint::NamedPipe,
            far_end: FarEnd::Listening,
            ..Connection::default()
        }))
    }

    fn socket(&self, pid: Pid, inode: u64, number: i32, table: Option<&Sockets>) -> Option<Connection> {
        let unknown =
            Connection { inode, inheritable: PROC.is_inheritable(pid, number), ..Connection::default() };
        let Some(table) = table else { return Some(unknown) };
        let Some(socket) = table.get(&inode) else {
            let endpoint =
                Endpoint::Tcp { port: 0, peer_port: 0, is_ephemeral: false, server_is_gone: false };
            return PROC.is_tcp(pid, number).then_some(Connection {
                endpoint,
                far_end: FarEnd::Closed,
                ..unknown
            });
        };
        let far_end = match socket.peer_inode.filter(|_| socket.far_end == FarEnd::Held) {
            Some(peer) if !self.holders.contains_key(&peer) && !self.streams.contains(&peer) => {
                FarEnd::Unseen
            }
            _ => socket.far_end,
        };
        let peers = socket.peer_inode.into_iter().flat_map(|peer| self.others(pid, peer)).collect();
        Some(Connection { endpoint: socket.endpoint.clone(), far_end, peers, ..unknown })
    }
}
