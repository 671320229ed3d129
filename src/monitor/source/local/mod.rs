//! This host as a source: makes a sample from the driver, `/proc`, the jobs' channels and their memory.
//!
//! It gathers and does not judge: `model` says which processes deserve a closer look. Whatever can block runs
//! on other threads with a deadline, and the whole host is searched only when something is unexplained.
//! Actions reach this host's processes through `signal`, `exists` and `environment`.

mod cgroup;
mod connections;
mod driver;
mod jobs;
mod peek;
mod peeker;
mod pod;
mod processes;
mod reader;
mod relations;
pub mod reports;
mod search;
mod sensors;
pub mod sharers;
pub mod signal;
mod slow;
mod sockets;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use sysinfo::{MINIMUM_CPU_UPDATE_INTERVAL, MemoryRefreshKind, System};

use self::connections::Tracer;
use self::driver::GpuPoller;
pub use self::driver::NoDriver;
use self::peeker::Peeker;
use self::processes::{Interest, Processes};
use self::reports::Reports;
use self::search::{Depth, Found};
use super::{Scan, Source};
use crate::channel::unix_ms;
use crate::monitor::model::orphans::slurm;
use crate::monitor::proc::{self, PROC};
use crate::monitor::sample::{
    Endpoint, FarEnd, Gpu, Host, HostId, IDLE_TIME_MS, Identity, ListError, Memory, Pid, Sample,
    UNSEEN_PROCESS,
};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

/// While a listed PID stays absent, the host is searched this often.
const SEARCH_AGAIN: Duration = Duration::from_secs(30);
/// The same while a GPU offers no list.
const SEARCH_FOR_JOBS: Duration = Duration::from_secs(3);

/// By this sample a command is one that stays up, and has done all that it does only once.
const SETTLED_SAMPLES: u64 = 3;

/// What the driver's lists fail to explain. A change in it calls for a new search.
#[derive(Debug, Default, PartialEq, Eq)]
struct Unexplained {
    /// Listed PIDs with no process that holds the GPU.
    absent: BTreeSet<Pid>,
    /// Unattributed memory, in steps of `UNSEEN_PROCESS`.
    memory: u64,
    /// GPU processes of Slurm jobs that are not under a step.
    without_step: BTreeSet<Pid>,
    /// A GPU offers no list of processes, so only a search finds the jobs that have a channel.
    has_no_list: bool,
}

pub struct Collector {
    is_wsl: bool,
    driver: GpuPoller,
    processes: Processes,
    peeker: Option<Peeker>,
    host: Host,
    load: Load,
    found: Found,
    last_search: Option<(Unexplained, Depth, Instant)>,
    without_step: BTreeSet<Pid>,
    tracer: Tracer,
    traces: bool,
    reports: Reports,
}

impl Source for Collector {
    type End = Infallible;

    fn sample(&mut self, scan: Scan) -> Result<Sample, Infallible> {
        self.reports.begin();
        if self.load.samples == SETTLED_SAMPLES {
            proc::own_pages::give_back();
        }
        let round = self.driver.ask();
        // A GPU's first sensor readings are slow, so its processes are read meanwhile.
        let early = self.driver.first_lists(round).map(|gpus| self.join(self.doubting(gpus), scan));
        let gpus = self.driver.answers(round);
        let gpus = self.doubting(gpus);
        let mut sample = match early {
            Some(early) if gpus.iter().all(|gpu| gpu.error.is_none()) => Sample { gpus, ..early },
            _ => self.join(gpus, scan),
        };
        // Whether a process is under a Slurm step shows only once its environment has been read.
        let without_step = slurm::without_step(&sample);
        let has_changed = std::mem::replace(&mut self.without_step, without_step) != self.without_step;
        if self.traces {
            self.tracer.update(&sample, scan == Scan::Thorough);
        }
        if has_changed || self.tracer.pids.iter().any(|pid| !sample.processes.contains_key(pid)) {
            sample = self.join(sample.gpus, scan);
        }
        self.tracer.fill(&mut sample);
        self.reports.fill(&mut sample);
        Ok(sample)
    }
}

/// Whether this PID is in use on the host of `sample`, which can be asked only of this host.
pub fn exists(sample: &Sample, pid: Pid) -> bool {
    sample.host.id == HostId::Local && proc::exists(pid)
}

/// The TCP ports at which a process of this host listens, if it has this name.
pub fn ports_of(sample: &Sample, pid: Pid, name: &str) -> Vec<u16> {
    let is_it = exists(sample, pid) && PROC.stat(pid).is_some_and(|stat| &*stat.name == name);
    let found = is_it.then(|| PROC.descriptors(pid).zip(sockets::read(pid).ok())).flatten();
    let Some((descriptors, sockets)) = found else { return Vec::new() };
    let own = descriptors.sockets.keys().filter_map(|inode| sockets.get(inode));
    let port = |socket: &sockets::Socket| match (&socket.endpoint, socket.far_end) {
        (&Endpoint::Tcp { port, .. }, FarEnd::Listening) => Some(port),
        _ => None,
    };
    own.filter_map(port).collect()
}

/// All the variables that a process of this host started with. `None` once it has exited.
pub fn environment(process: Identity) -> Option<std::io::Result<BTreeMap<Text, Text>>> {
    let variables = PROC.stat_of(process).map(|_| PROC.environment(process.pid, |_| true));
    PROC.stat_of(process).and(variables)
}

impl Collector {
    pub fn start(setup: Setup) -> Result<Self, NoDriver> {
        let driver = GpuPoller::start(setup)?;
        let host = Host {
            id: HostId::Local,
            name: sysinfo::System::host_name().unwrap_or_default().into(),
            driver: driver.version.clone(),
            cuda: driver.cuda.clone(),
            uid: rustix::process::geteuid().as_raw(),
            in_namespace: PROC.in_pid_namespace(),
            hides_forks: PROC.is_gvisor(),
            traces_connections: true,
            visible_devices: std::env::var_os("CUDA_VISIBLE_DEVICES").map(Text::from_os),
            device_order: std::env::var_os("CUDA_DEVICE_ORDER").map(Text::from_os),
            idle_time_ms: setup.idle_time.as_millis() as u64,
            ..Host::default()
        };
        Ok(Self {
            is_wsl: std::path::Path::new("/dev/dxg").exists(),
            driver,
            processes: Processes::new(PROC),
            load: Load::default(),
            peeker: setup.peeks.then(Peeker::default),
            host,
            found: Found::default(),
            last_search: None,
            without_step: BTreeSet::new(),
            tracer: Tracer::default(),
            traces: setup.traces,
            reports: Reports::default(),
        })
    }

    /// An empty list says nothing under WSL, whose driver may never list a process.
    fn doubting(&self, mut gpus: Vec<Gpu>) -> Vec<Gpu> {
        for gpu in
            gpus.iter_mut().filter(|gpu| self.is_wsl && gpu.listings.as_ref().is_some_and(Vec::is_empty))
        {
            let reason = "WSL's driver lists none, so only attached jobs are shown".into();
            (gpu.listings, gpu.list_error) = (None, Some(ListError { reason, is_fault: false }));
        }
        gpus
    }

    fn join(&mut self, gpus: Vec<Gpu>, scan: Scan) -> Sample {
        let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        let uptime_ms = Duration::try_from(uptime).map_or(0, |uptime| uptime.as_millis() as u64);
        let mut sample = Sample { time_ms: unix_ms(), uptime_ms, gpus, ..Sample::default() };
        self.processes.begin(uptime_ms, scan == Scan::Thorough);

        let absent = self.read_listed(&mut sample);
        if let Some(peeker) = &mut self.peeker {
            let processes = &self.processes;
            peeker.begin(&sample, |pid| processes.get(pid).filter(|job| !processes.may_have_channel(job)));
        }
        let memory =
            sample.gpus.iter().filter_map(Gpu::unattributed).map(|size| size.0 / UNSEEN_PROCESS.0).sum();
        let has_no_list =
            sample.gpus.iter().any(|gpu| gpu.list_error.as_ref().is_some_and(|error| !error.is_fault));
        self.search(
            Unexplained { absent, memory, without_step: self.without_step.clone(), has_no_list },
            scan,
        );
        self.found.holders.retain(|&pid| self.processes.read(pid, Interest::Holder).is_some());
        self.found.steps.retain(|&pid| self.processes.read(pid, Interest::Ancestor).is_some());
        for &pid in &self.tracer.pids {
            self.processes.read(pid, Interest::Ancestor);
        }
        self.processes.read_ancestors();
        sample.processes = self.processes.finish();
        if let Some(peeker) = &mut self.peeker {
            peeker.fill(&mut sample);
        }

        let steps = self.found.steps.iter().map(|&pid| sample.process(pid));
        // Seeing no step proves something only to a monitor that could see one.
        let sees_steps = self.found.has_slurmd || (!self.host.in_namespace && PROC.stat(1).is_some());
        sample.host = Host {
            unreadable_forks: self.found.unreadable_forks,
            slurm_jobs: slurm::jobs_of(steps).filter(|_| sees_steps && !self.without_step.is_empty()),
            ..self.host.clone()
        };
        self.load.fill(&mut sample.host);
        sample
    }

    /// Returns the listed PIDs behind which there is no process with a GPU.
    fn read_listed(&mut self, sample: &mut Sample) -> BTreeSet<Pid> {
        let mut listed: BTreeMap<Pid, u64> = BTreeMap::new();
        for gpu in &sample.gpus {
            for listing in gpu.listings() {
                *listed.entry(listing.pid).or_default() |= 1 << (gpu.index % 64);
            }
        }
        let mut absent = BTreeSet::new();
        let wanted: Vec<_> = listed.iter().map(|(&id, &gpus)| (id, Interest::Listed(gpus))).collect();
        for (&id, pid) in listed.keys().zip(self.processes.read_all(&wanted)) {
            let process = pid.and_then(|pid| self.processes.get(pid));
            // A thread of a process that is listed itself may only be reusing a dead PID.
            let is_there = process.is_some_and(|process| {
                !process.has_ended()
                    && process.holds(None) != Some(false)
                    && (process.pid == id || !listed.contains_key(&process.pid))
            });
            if process.is_none() && proc::exists(id) {
                sample.hidden.insert(id);
            } else if !is_there {
                absent.insert(id);
            }
            sample.threads.extend(pid.filter(|&pid| pid != id).map(|pid| (id, pid)));
        }
        absent
    }

    fn search(&mut self, unexplained: Unexplained, scan: Scan) {
        let has_absent = !unexplained.absent.is_empty();
        let is_unexplained = has_absent || unexplained.memory > 0;
        // In a container, any process here may be one that the driver lists under the host's PID.
        let depth = if unexplained.has_no_list || (is_unexplained && self.host.in_namespace) {
            Depth::Everything
        } else if is_unexplained || scan != Scan::Routine {
            Depth::Forks
        } else if !unexplained.without_step.is_empty() {
            Depth::Names
        } else {
            (self.found, self.last_search) = (Found::default(), None);
            return;
        };
        // Memory that stays unattributed, as another container's does, is no reason to look again.
        let may_have_changed =
            has_absent || !unexplained.without_step.is_empty() || scan == Scan::WithWorkers;
        let is_known = self.last_search.as_ref().is_some_and(|(before, reached, when)| {
            let is_less = unexplained.absent.is_subset(&before.absent) && unexplained.memory <= before.memory;
            is_less
                && depth <= *reached
                && unexplained.without_step == before.without_step
                && (!may_have_changed || when.elapsed() < SEARCH_AGAIN)
                && (!unexplained.has_no_list || when.elapsed() < SEARCH_FOR_JOBS)
        });
        if !is_known || scan == Scan::Thorough {
            self.found = search::search(PROC, depth, !unexplained.without_step.is_empty());
            self.last_search = Some((unexplained, depth, Instant::now()));
        }
    }
}

/// The host's own CPU and memory use.
#[derive(Default)]
struct Load {
    system: Option<System>,
    samples: u64,
    cpu_read: Option<Instant>,
    cpu: Option<u32>,
}

impl Load {
    fn fill(&mut self, host: &mut Host) {
        self.system = self.system.take().or_else(|| System::new().ok());
        let Some(system) = &mut self.system else { return };
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let (total, free) = (Bytes(system.total_memory()), Bytes(system.available_memory()));
        host.memory = (total > Bytes::ZERO).then_some(Memory { total, used: total - free, free });

        // CPU use is a rate, which a command that looks once has no time for.
        self.samples += 1;
        if self.samples > 1 && self.cpu_read.is_none_or(|then| then.elapsed() >= MINIMUM_CPU_UPDATE_INTERVAL)
        {
            system.refresh_cpu_usage();
            self.cpu =
                self.cpu_read.replace(Instant::now()).map(|_| system.global_cpu_usage().round() as u32);
        }
        host.cpu_percent = self.cpu;
    }
}

/// How long the collector waits, and which of its costlier readings a command wants.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// How long the driver may show no progress in starting.
    pub start_timeout: Duration,
    /// How long a sample waits for a GPU's reading.
    pub reading_timeout: Duration,
    /// Whether other processes' memory may be read.
    pub peeks: bool,
    /// Whether to read the lesser sensors, whose first reading costs several milliseconds.
    pub sensors: bool,
    /// Whether to trace the connections of suspected orphans, which only a verdict on them needs.
    pub traces: bool,
    /// How long an orphan must be seen idle before it is certain.
    pub idle_time: Duration,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            start_timeout: Duration::from_secs(4),
            reading_timeout: Duration::from_secs(1),
            peeks: true,
            sensors: true,
            traces: true,
            idle_time: Duration::from_millis(IDLE_TIME_MS),
        }
    }
}
