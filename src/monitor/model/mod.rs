//! What a sample means: whose each listing is, and what its bytes are made of. No I/O, no clock.

mod activity;
mod look;
mod ordinals;
pub mod orphans;
mod presence;
mod row;
mod split;
mod stack;
mod watch;

use std::collections::{BTreeMap, BTreeSet};

pub use self::activity::Activity;
pub use self::look::{Finding, GrowingPart, Growth, Kind, Look, Severity};
use self::orphans::family::{self, Family};
use self::orphans::{Orphans, role, slurm};
pub use self::presence::Presence;
pub use self::row::{LASTING_MS, Row, Use};
pub use self::split::{Split, Unknown};
pub use self::stack::Stack;
pub use self::watch::Watch;
use crate::monitor::sample::{Gpu, Listing, Memory, Peek, Pid, Process, Sample};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

#[derive(Clone, Debug, Default)]
pub struct Model {
    pub sample: Sample,
    /// One for each process and GPU, ordered by GPU and then PID.
    pub rows: Vec<Row>,
    /// Forks that keep dead processes' memory allocated.
    pub families: Vec<Family>,
    pub orphans: Vec<Orphans>,
    pub past: BTreeMap<Pid, Past>,
}

/// What earlier samples say of a process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Past {
    /// Its parent when first seen, if it has had another since.
    pub lost_parent: Option<Pid>,
    /// How long it has been seen to use neither CPU nor GPU. Zero at first sight.
    pub still_ms: u64,
}

impl Model {
    fn new(mut sample: Sample, watch: &Watch) -> Self {
        inherit_jobs(&mut sample);
        let mut rows = Vec::new();
        let translates = presence::driver_translates(&sample);
        for gpu in &sample.gpus {
            let first = rows.len();
            for listing in merge_threads(&sample, gpu) {
                let presence = presence::of(&sample, gpu, listing.pid, translates);
                rows.push(Row::new(&sample, gpu, listing, presence));
            }
            let unlisted = unlisted_jobs(&sample, gpu, &rows[first..]);
            rows.extend(
                unlisted.into_iter().map(|listing| Row::new(&sample, gpu, listing, Presence::Living)),
            );
        }
        rows.sort_by_key(|row| (row.gpu, row.pid));

        apply_peeks(&sample, &mut rows);

        let families = family::find(&sample, &rows, watch);
        for row in rows.iter_mut().filter(|row| row.presence.may_be_dead()) {
            if let Some(family) = families.iter().find(|family| family.dead.contains(&row.pid)) {
                (row.presence, row.split) = (Presence::Dead, Err(Unknown::Dead));
                row.held_by = family.members.clone();
            }
        }
        Self { sample, rows, families, orphans: Vec::new(), past: BTreeMap::new() }
    }

    /// The process behind a row, if it is known to be that process.
    pub fn process(&self, row: &Row) -> Option<&Process> {
        self.sample.processes.get(&row.pid).filter(|_| row.presence == Presence::Living)
    }

    /// The process to name in a row: its own, or for a dead PID the first that holds its memory.
    pub fn named_process(&self, row: &Row) -> Option<&Process> {
        self.process(row).or_else(|| self.sample.processes.get(row.held_by.first()?))
    }

    pub fn gpu(&self, index: u32) -> Option<&Gpu> {
        self.sample.gpu(index)
    }

    pub fn rows_on(&self, gpu: u32) -> &[Row] {
        let start = self.rows.partition_point(|row| row.gpu < gpu);
        &self.rows[start..self.rows.partition_point(|row| row.gpu <= gpu)]
    }

    pub fn rows_of(&self, pid: Pid) -> impl Iterator<Item = &Row> {
        self.sample.gpus.iter().flat_map(move |gpu| {
            let rows = self.rows_on(gpu.index);
            rows[rows.partition_point(|row| row.pid < pid)..].iter().take_while(move |row| row.pid == pid)
        })
    }

    /// Rows that findings may rest on: those of GPUs whose reading is fresh and whole.
    pub fn sound_rows(&self) -> impl Iterator<Item = &Row> {
        self.sample.gpus.iter().filter(|gpu| gpu.error.is_none()).flat_map(|gpu| self.rows_on(gpu.index))
    }

    /// The sound rows of living processes, other than infrastructure and those on their way out.
    pub fn jobs(&self) -> impl Iterator<Item = (&Row, &Process)> {
        let living = self.sound_rows().filter_map(|row| Some((row, self.process(row)?)));
        living.filter(|(_, process)| !process.is_leaving() && !role::is_infrastructure(process))
    }

    pub fn past(&self, pid: Pid) -> Past {
        self.past.get(&pid).copied().unwrap_or_default()
    }

    /// A card in MIG mode may withhold its figures, and then its instances' sum stands in.
    pub fn memory(gpu: &Gpu) -> Option<Memory> {
        let instances = gpu.mig.iter().map(|instance| instance.memory).collect::<Option<Vec<_>>>();
        let add = |a: Memory, b: Memory| Memory {
            total: a.total + b.total,
            used: a.used + b.used,
            free: a.free + b.free,
        };
        gpu.memory.or_else(|| instances?.into_iter().reduce(add))
    }

    /// With unified memory the driver has no figure, and used is the processes' sum.
    pub fn used(&self, gpu: &Gpu) -> Option<Bytes> {
        let sum = || self.rows_on(gpu.index).iter().map(|row| row.used).sum();
        Self::memory(gpu)
            .map(|memory| memory.used)
            .or_else(|| (gpu.unified && gpu.listings.is_some()).then(sum)?)
    }

    pub fn stack(&self, gpu: &Gpu) -> Stack {
        Stack::of(self.rows_on(gpu.index)).filled_to(self.used(gpu).unwrap_or_default())
    }
}

/// A process that sets its title overwrites its environment, so its Slurm job and rank come from above.
fn inherit_jobs(sample: &mut Sample) {
    let inherit = |process: &Process| {
        let job = process.slurm_job.clone().or_else(|| slurm::inferred_job(sample, process));
        (job, sample.ancestors_of(process).find_map(Process::rank))
    };
    let inherited: Vec<_> = sample.processes.values().map(inherit).collect();
    for (process, (job, rank)) in sample.processes.values_mut().zip(inherited) {
        (process.slurm_job, process.inherited_rank) = (job, rank);
    }
}

/// Peeked counters are matched to GPUs with all of a process's rows in view.
fn apply_peeks(sample: &Sample, rows: &mut [Row]) {
    let mut places: BTreeMap<Pid, Vec<usize>> = BTreeMap::new();
    for (place, row) in rows
        .iter()
        .enumerate()
        .filter(|(_, row)| row.presence == Presence::Living && row.kind != Use::Graphics)
    {
        places.entry(row.pid).or_default().push(place);
    }
    for (process, places) in
        places.into_iter().filter_map(|(pid, places)| Some((sample.processes.get(&pid)?, places)))
    {
        let Some(Peek::Counters { pools, variables }) = &process.peek else { continue };
        let own: Vec<&Row> = places.iter().map(|&place| &rows[place]).collect();
        for (pool, place) in
            ordinals::pools_of(sample, process, pools, variables.as_ref(), &own).into_iter().zip(places)
        {
            rows[place].split = Split::peeked(pool, rows[place].used).map_err(|why| why.suited_to(process));
        }
    }
}

/// Some drivers list the thread that opened them, and several threads may be one process.
fn merge_threads(sample: &Sample, gpu: &Gpu) -> Vec<Listing> {
    let mut merged: BTreeMap<(Pid, Option<Text>), Listing> = BTreeMap::new();
    for listing in gpu.listings() {
        let pid = presence::process_of_thread(sample, gpu, listing.pid).unwrap_or(listing.pid);
        (merged.entry((pid, listing.mig_uuid.clone())))
            .and_modify(|first| first.used = first.used.zip(listing.used).map(|(a, b)| a + b))
            .or_insert(Listing { pid, ..listing.clone() });
    }
    merged.into_values().collect()
}

/// Jobs that report memory on this GPU, although the driver lists them under no PID that we know.
fn unlisted_jobs(sample: &Sample, gpu: &Gpu, listed: &[Row]) -> Vec<Listing> {
    if gpu.listings.is_some() && listed.iter().all(|row| row.presence != Presence::Unresolved) {
        return Vec::new();
    }
    let listed: BTreeSet<Pid> = listed.iter().map(|row| row.pid).collect();
    let holds_memory =
        |process: &Process| split::of(process, gpu.uuid.as_ref()).is_ok_and(|split| split.held().0 > 0);
    let jobs =
        sample.processes.values().filter(|process| !listed.contains(&process.pid) && holds_memory(process));
    jobs.map(|process| Listing { pid: process.pid, compute: true, ..Listing::default() }).collect()
}
