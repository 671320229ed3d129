//! What a sample means: whose each listing is, and what its bytes are made of. No I/O, no clock.
//!
//! `Watch` takes a series of samples and yields a `Model` for each, so a replay and a test get the same
//! answers as the live screen. `findings` then makes a `Look` of it. A figure that is not known is `None`.

pub mod breakdown;
mod build;
mod look;
pub mod oom;
mod ordinals;
pub mod orphans;
pub mod pick;
mod presence;
mod row;
pub mod sharing;
mod split;
mod stack;
pub mod unlisted;
mod watch;
mod work;

use std::collections::BTreeMap;

pub use self::look::{Departed, Finding, GrowingPart, Growth, Kind, Look, MadeAt, Severity};
use self::orphans::family::Family;
use self::orphans::{Orphans, role};
pub use self::presence::Presence;
pub use self::row::{Activity, Disagreement, LASTING_MS, Row, Use};
pub use self::split::{Split, Unknown};
pub use self::stack::Stack;
pub use self::watch::Watch;
use crate::monitor::advice::Ssh;
use crate::monitor::sample::{Gpu, Memory, Pid, Process, Sample};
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
    pub errors: oom::Errors,
    /// The time since the sample before. `None` for the first of a series.
    pub elapsed_ms: Option<u64>,
}

/// What earlier samples say of a process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Past {
    /// Its parent when first seen, if it has had another since.
    pub lost_parent: Option<Pid>,
    /// How long it has been seen to do no work. Zero at first sight.
    pub idle_ms: u64,
    /// It was seen to work, or to start.
    pub has_worked: bool,
    /// The longest pause that it was seen to come back from, while it was a suspected orphan.
    pub pause_ms: u64,
}

impl Model {
    /// The process behind a row, if it is known to be that process.
    pub fn process(&self, row: &Row) -> Option<&Process> {
        self.sample.processes.get(&row.pid).filter(|_| row.presence == Presence::Living)
    }

    /// The process to name in a row: its own, or for a dead PID the first that holds its memory.
    pub fn named_process(&self, row: &Row) -> Option<&Process> {
        self.process(row).or_else(|| self.sample.processes.get(row.held_by.first()?))
    }

    /// `None` for this host or a recording.
    pub fn ssh(&self) -> Option<Ssh> {
        Some(Ssh { target: self.sample.host.target.clone()?, program: self.sample.host.program.clone() })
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

    /// The memory that a row allocates from: its MIG instance's, its GPU's, or the system's.
    pub fn memory_for(&self, row: &Row) -> Option<Memory> {
        let gpu = self.gpu(row.gpu)?;
        match &row.mig_uuid {
            Some(uuid) => gpu.mig.iter().find(|instance| instance.uuid.as_ref() == Some(uuid))?.memory,
            None => self.memory_behind(gpu),
        }
    }

    /// The GPU's own memory, or the system's if it shares that.
    pub fn memory_behind(&self, gpu: &Gpu) -> Option<Memory> {
        Self::memory(gpu).or_else(|| self.sample.shared_memory(gpu))
    }

    pub fn is_unified(&self, gpu: u32) -> bool {
        self.gpu(gpu).is_some_and(|gpu| gpu.unified)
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
