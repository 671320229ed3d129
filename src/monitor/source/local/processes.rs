//! Reads processes, and keeps what is costly to read from one sample to the next.
//!
//! `stat` is read for every sample, and the rest only when something suggests a change. Files that can
//! block on a process's memory lock are read on the threads of `slow`, and may arrive a sample late.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::jobs::{self, Job, Kept};
use super::slow::Lookups;
use super::{cgroup, pod, relations};
use crate::monitor::agent::bundle;
use crate::monitor::parallel;
use crate::monitor::proc::{CONTROL_GROUPS, Descriptors, Proc, Stat, StatFile, Status};
use crate::monitor::sample::{Files, HostId, Identity, Libraries, Pid, Process};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

/// How long a command line or a list of descriptors is believed when nothing suggests a change.
const REFRESH: Duration = Duration::from_secs(15);

const CPU_WINDOW_MS: u64 = 400;
/// A small part of the usual limit of 1,024 descriptors.
const MOST_STAT_FILES: usize = 48;

/// The only variables that are kept. Others may be secrets, and samples go into recordings.
const VARIABLES: [&str; 14] = [
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "LOCAL_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "RANK",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_JOB_ID",
    "SLURM_PROCID",
    "SLURM_SRUN_COMM_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_MAX_RESTARTS",
];

/// Why a process is read, which decides how closely.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Interest {
    /// The driver lists it on these GPUs, as a digest that changes when they do.
    Listed(u64),
    /// It holds a device file or a channel without being listed.
    Holder,
    #[default]
    Ancestor,
}

/// The fields of a process that can be slow to read. The others are left empty. This blocks.
fn read_details(proc: Proc, pid: Pid) -> Process {
    let is_kept = |name: &str| VARIABLES.contains(&name) || name.starts_with("SLURM_JOB_ID_HET_GROUP_");
    let unkept = ["PYTHONPATH", "VRAMSCOPE_ATTACH", "SLURM_NTASKS"];
    let mut environment =
        proc.environment(pid, |name| is_kept(name) || unkept.contains(&name)).unwrap_or_default();
    let [path, switch, tasks] = unkept.map(|name| environment.remove(&name.into()).unwrap_or_default());
    // Slurm numbers a job's only task too, and that is no rank.
    environment
        .retain(|name, value| (&**name, &**value) != ("SLURM_PROCID", "0") || !matches!(&*tasks, "" | "1"));
    let has_agent_on_path = &*switch != "0" && bundle::is_on(&path, &proc.path(pid, "root"));
    let cgroups = proc.cgroups(pid);
    let slurm_cgroup = cgroup::slurm_job(&cgroups);
    let arguments = proc.arguments(pid);
    Process {
        command: arguments.as_ref().map(|arguments| arguments.replace('\0', " ").into()),
        arguments: arguments.map(Into::into),
        executable: proc.executable(pid),
        container: cgroup::container(&cgroups),
        pod: pod::of(&cgroups, pod::LOGS),
        slurm_job: (slurm_cgroup.clone().filter(|job| job.parse::<u64>().is_ok()))
            .or_else(|| environment.get(&"SLURM_JOB_ID".into()).cloned()),
        freezer: cgroup::freezer(&cgroups, CONTROL_GROUPS),
        slurm_cgroup,
        environment,
        has_agent_on_path,
        ..Process::default()
    }
}

enum Lookup {
    Details(Identity, Box<Process>),
    Libraries(Identity, Option<Libraries>),
    User(u32, Option<Text>),
}

/// A process's name, image and parent, and our interest in it. A change in any has it read again.
type Signature = (Text, Option<u32>, Pid, Interest);

fn signature(stat: &Stat, interest: Interest) -> Signature {
    (stat.name.clone(), stat.image, stat.parent, interest)
}

/// The files of one process that never block. Any thread can read them.
struct QuickFiles {
    identity: Identity,
    stat: Stat,
    interest: Interest,
    /// `None` where what is remembered still holds.
    fresh: Option<StatusAndFds>,
}

#[derive(Default)]
struct StatusAndFds {
    status: Status,
    descriptors: Option<Descriptors>,
    descriptor_count: u64,
    has_handed_pipe: bool,
}

impl QuickFiles {
    /// If `id` is a thread's, this is of its process.
    fn take(proc: Proc, known: &Entries, open: &StatFiles, id: Pid, interest: Interest) -> Option<Self> {
        let stat = open.get(&id).and_then(|(_, file)| file.read()).or_else(|| proc.stat(id))?;
        let identity = Identity { host: HostId::Local, pid: id, start: stat.start };
        let still_holds = |entry: &Cached| {
            entry.signature == signature(&stat, interest)
                && entry.read.is_some_and(|read| read.elapsed() < REFRESH)
        };
        if known.get(&identity).is_some_and(still_holds) {
            return Some(Self { identity, stat, interest, fresh: None });
        }
        let status = proc.status(id)?;
        if status.process != id {
            return Self::take(proc, known, open, status.process, interest);
        }
        let (descriptor_count, descriptors) = (proc.descriptor_count(id), proc.descriptors(id));
        let pipes = descriptors.iter().flat_map(|found| found.pipes.values());
        let mut only_written = pipes.filter(|ends| ends.read.is_none()).filter_map(|ends| ends.write);
        let has_handed_pipe = only_written.any(|descriptor| proc.is_inheritable(id, descriptor));
        let fresh = Some(StatusAndFds { status, descriptors, descriptor_count, has_handed_pipe });
        Some(Self { identity, stat, interest, fresh })
    }
}

/// What is remembered of one process.
#[derive(Default)]
struct Cached {
    signature: Signature,
    /// `None` asks for it to be read again.
    read: Option<Instant>,
    files: StatusAndFds,
    kept: Kept,
    details: Box<Process>,
    libraries: Option<Libraries>,
    /// A look-up that has not come back is not started again.
    lookups_out: u32,
    libraries_asked: bool,
    cpu: CpuUse,
}

/// A rate over at least `CPU_WINDOW_MS`, since CPU time comes in coarse ticks.
#[derive(Clone, Copy, Default)]
struct CpuUse {
    /// The uptime and the CPU time at the start of the present window.
    since: Option<(u64, u64)>,
    percent: Option<u32>,
}

impl CpuUse {
    fn update(&mut self, now_ms: u64, cpu_ms: u64) -> Option<u32> {
        let (then, before) = *self.since.get_or_insert((now_ms, cpu_ms));
        if now_ms >= then + CPU_WINDOW_MS {
            self.percent = u32::try_from(cpu_ms.saturating_sub(before) * 100 / (now_ms - then)).ok();
            self.since = Some((now_ms, cpu_ms));
        }
        self.percent
    }
}

type Entries = HashMap<Identity, Cached>;
/// Each with the start of the process that it was opened for.
type StatFiles = BTreeMap<Pid, (u64, StatFile)>;

#[derive(Default)]
pub struct Processes {
    proc: Proc,
    entries: Entries,
    stat_files: StatFiles,
    users: HashMap<u32, Option<Text>>,
    lookups: Lookups<Lookup>,
    /// The sample in progress.
    current: BTreeMap<Pid, Process>,
    uptime_ms: u64,
    has_sampled: bool,
}

impl Processes {
    pub fn new(proc: Proc) -> Self {
        Self { proc, ..Self::default() }
    }

    /// Starts a sample. With `afresh`, nothing remembered is believed.
    pub fn begin(&mut self, uptime_ms: u64, afresh: bool) {
        self.uptime_ms = uptime_ms;
        if afresh {
            self.entries.values_mut().for_each(|entry| entry.read = None);
        }
    }

    pub fn get(&self, pid: Pid) -> Option<&Process> {
        self.current.get(&pid)
    }

    /// Adds a process to the sample. Returns its PID, which differs from `id` if that is a thread's.
    pub fn read(&mut self, id: Pid, interest: Interest) -> Option<Pid> {
        if self.current.contains_key(&id) {
            return Some(id);
        }
        self.add(QuickFiles::take(self.proc, &self.entries, &self.stat_files, id, interest)?)
    }

    /// The same for many at once.
    pub fn read_all(&mut self, wanted: &[(Pid, Interest)]) -> Vec<Option<Pid>> {
        let (proc, entries, open) = (self.proc, &self.entries, &self.stat_files);
        // A job's hundreds of descriptors are read when it is first met, and later mostly its `stat` alone.
        let threads = parallel::threads_for(wanted.len(), if entries.is_empty() { 2 } else { 128 });
        let readings = parallel::map_on(threads, wanted, |&(id, interest)| {
            QuickFiles::take(proc, entries, open, id, interest)
        });
        let threads = parallel::threads_for(wanted.len().saturating_sub(entries.len()), 32);
        let pids = readings.into_iter().map(|reading| self.add(reading?)).collect();
        self.lookups.start(threads);
        pids
    }

    fn add(&mut self, QuickFiles { identity, stat, interest, fresh }: QuickFiles) -> Option<Pid> {
        if self.current.contains_key(&identity.pid) {
            return Some(identity.pid);
        }
        match fresh {
            Some(fresh) => self.refresh(identity, signature(&stat, interest), fresh),
            None => {
                self.entries.get_mut(&identity)?.look_for_a_new_channel(self.proc, identity.pid, interest)
            }
        }
        let mut process = self.describe(identity, stat);
        process.cpu_percent = self.entries.get_mut(&identity)?.cpu.update(self.uptime_ms, process.cpu_ms);
        self.current.insert(identity.pid, process);
        Some(identity.pid)
    }

    /// Whether any of a process's descriptors reads like a channel.
    pub fn may_have_channel(&self, process: &Process) -> bool {
        let entry = self.entries.get(&process.identity());
        entry.and_then(Cached::descriptors).is_some_and(|found| !found.channels.is_empty())
    }

    pub fn read_ancestors(&mut self) {
        let mut parents: Vec<Pid> = self.current.values().map(|process| process.parent).collect();
        while let Some(pid) = parents.pop() {
            if pid != 0 && !self.current.contains_key(&pid) && self.read(pid, Interest::Ancestor).is_some() {
                parents.extend(self.get(pid).map(|process| process.parent));
            }
        }
    }

    /// Completes the sample, and forgets every process that is not in it.
    pub fn finish(&mut self) -> BTreeMap<Pid, Process> {
        let mut processes = std::mem::take(&mut self.current);
        self.entries
            .retain(|identity, _| processes.get(&identity.pid).is_some_and(|p| p.start == identity.start));
        self.keep_stat_files(&processes);
        let mut entries =
            BTreeMap::from_iter(self.entries.iter_mut().map(|(identity, entry)| (identity.pid, entry)));
        let jobs = processes.values_mut().filter_map(|process| {
            let entry =
                entries.remove(&process.pid).filter(|entry| entry.interest() != Interest::Ancestor)?;
            Some(Job { process, descriptors: entry.files.descriptors.as_ref()?, kept: &mut entry.kept })
        });
        self.lookups.start(1);
        jobs::read(&mut Vec::from_iter(jobs), std::mem::replace(&mut self.has_sampled, true));

        self.take_answers();
        self.ask_for_libraries(&processes);
        self.take_answers();
        let descriptors =
            self.entries.iter().filter_map(|(identity, entry)| Some((identity.pid, entry.descriptors()?)));
        let any_holder = self.entries.values().any(|entry| entry.interest() == Interest::Holder);
        relations::relate(&mut processes, &descriptors.collect(), any_holder);
        // Many processes share a group.
        let mut frozen = BTreeMap::new();
        for process in processes.values_mut() {
            let entry = &self.entries[&process.identity()];
            process.command = entry.details.command.clone();
            process.arguments = entry.details.arguments.clone();
            process.executable = entry.details.executable.clone();
            process.environment = entry.details.environment.clone();
            process.has_agent_on_path = entry.details.has_agent_on_path;
            process.container = entry.details.container.clone();
            process.pod = entry.details.pod.clone();
            process.slurm_job = entry.details.slurm_job.clone();
            process.slurm_cgroup = entry.details.slurm_cgroup.clone();
            process.is_frozen = entry.interest() != Interest::Ancestor
                && (entry.details.freezer.as_deref())
                    .is_some_and(|file| *frozen.entry(file).or_insert_with(|| cgroup::is_frozen(file)));
            process.libraries = entry.libraries;
            process.user = self.users.get(&process.uid).cloned().flatten();
        }
        processes
    }

    fn keep_stat_files(&mut self, processes: &BTreeMap<Pid, Process>) {
        let mut earlier = std::mem::take(&mut self.stat_files);
        let kept =
            processes.values().filter(|_| self.has_sampled).take(MOST_STAT_FILES).filter_map(|process| {
                let known = earlier.remove(&process.pid).filter(|&(start, _)| start == process.start);
                Some((
                    process.pid,
                    known.or_else(|| Some((process.start, self.proc.open_stat(process.pid)?)))?,
                ))
            });
        self.stat_files = kept.collect();
    }

    fn refresh(&mut self, identity: Identity, signature: Signature, fresh: StatusAndFds) {
        let (proc, pid, uid) = (self.proc, identity.pid, fresh.status.uid);
        let entry = self.entries.entry(identity).or_default();
        (entry.signature, entry.files, entry.kept) = (signature, fresh, Kept::default());
        (entry.read, entry.libraries_asked) = (Some(Instant::now()), false);
        if entry.lookups_out == 0 {
            entry.lookups_out += 1;
            self.lookups.add(move || Lookup::Details(identity, read_details(proc, pid).into()));
        }
        self.users.entry(uid).or_insert_with(|| {
            self.lookups.add(move || {
                Lookup::User(uid, uzers::get_user_by_uid(uid).map(|user| Text::from_os(user.name())))
            });
            None
        });
    }

    fn describe(&self, identity: Identity, stat: Stat) -> Process {
        let entry = &self.entries[&identity];
        let ms = |ticks: u64| ticks.saturating_mul(1000) / rustix::param::clock_ticks_per_second();
        let files = entry.descriptors().map(|found| {
            let mut devices = BTreeMap::new();
            found.devices.iter().for_each(|&(_, minor)| *devices.entry(minor).or_default() += 1);
            let pipes = || found.pipes.values();
            Files {
                devices,
                dxg: found.dxg,
                outside_pipe: pipes().any(|ends| ends.read.is_none())
                    && pipes().any(|ends| ends.write.is_none()),
                handed_pipe: entry.files.has_handed_pipe,
                socket: !found.sockets.is_empty(),
                ..Files::default()
            }
        });
        Process {
            host: identity.host,
            pid: identity.pid,
            start: stat.start,
            age_ms: self.uptime_ms.saturating_sub(ms(stat.start)),
            parent: stat.parent,
            group: stat.group,
            session: stat.session,
            inner_pid: entry.files.status.inner_pid,
            uid: entry.files.status.uid,
            ignores_hangup: entry.files.status.ignores_hangup,
            name: stat.name,
            state: stat.state,
            thread_count: stat.thread_count,
            cpu_ms: ms(stat.cpu_ticks),
            reaped_faults: stat.reaped_faults,
            resident: stat
                .resident_pages
                .map(|pages| Bytes(pages.saturating_mul(rustix::param::page_size() as u64))),
            forked: stat.forked,
            exiting: stat.exiting,
            image: stat.image,
            files,
            ..Process::default()
        }
    }

    /// Memory maps are long, so only two kinds of process have theirs read: forks that hold a GPU
    /// without being listed, and the parents of ranks, which may or may not be their launchers.
    fn ask_for_libraries(&mut self, processes: &BTreeMap<Pid, Process>) {
        let (proc, mut wanted) = (self.proc, Vec::new());
        for process in processes.values() {
            let entry = &self.entries[&process.identity()];
            if entry.interest() == Interest::Holder && process.forked {
                wanted.push(process);
            } else if entry.details.environment.keys().any(|name| &**name == "TORCHELASTIC_RUN_ID") {
                wanted.extend(processes.get(&process.parent));
            }
        }
        for identity in wanted.into_iter().map(Process::identity) {
            let Some(entry) = self.entries.get_mut(&identity) else { continue };
            if !entry.libraries_asked && entry.lookups_out == 0 {
                (entry.libraries_asked, entry.lookups_out) = (true, 1);
                self.lookups.add(move || Lookup::Libraries(identity, proc.libraries(identity.pid)));
            }
        }
    }

    fn take_answers(&mut self) {
        for answer in self.lookups.finish() {
            let identity = match answer {
                Lookup::Details(identity, _) | Lookup::Libraries(identity, _) => identity,
                Lookup::User(uid, name) => {
                    self.users.insert(uid, name);
                    continue;
                }
            };
            let Some(entry) = self.entries.get_mut(&identity) else { continue };
            entry.lookups_out = entry.lookups_out.saturating_sub(1);
            match answer {
                // An exiting process has no command line left, and the one it had still names it.
                Lookup::Details(_, details)
                    if details.command.is_some() || entry.details.command.is_none() =>
                {
                    entry.details = details;
                }
                Lookup::Libraries(_, libraries) => entry.libraries = libraries,
                _ => {}
            }
        }
    }
}

impl Cached {
    fn descriptors(&self) -> Option<&Descriptors> {
        self.files.descriptors.as_ref()
    }

    fn interest(&self) -> Interest {
        self.signature.3
    }

    /// A job may attach, or open its GPU, at any time.
    fn look_for_a_new_channel(&mut self, proc: Proc, pid: Pid, interest: Interest) {
        let lacks_one =
            self.descriptors().is_some_and(|found| found.channels.is_empty() || found.ledgers.is_empty());
        if lacks_one && interest != Interest::Ancestor {
            let count = proc.descriptor_count(pid);
            if std::mem::replace(&mut self.files.descriptor_count, count) != count {
                (self.files.descriptors, self.kept) = (proc.descriptors(pid), Kept::default());
            }
        }
    }
}
