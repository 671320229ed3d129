//! One raw look at the machine, before any interpretation. A recording is a series of these.
//!
//! Field names are the recording format: add fields with defaults, and rename none. Where a default would
//! misread an older recording, `source::recording::upgrade` fills the field in.

mod connections;
pub mod ledger;
pub mod oom;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use self::connections::{Connection, Connections, Endpoint, FarEnd};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

pub type Pid = u32;

/// Unattributed memory of this size may be a process. The driver's own overhead stays far below it.
pub const UNSEEN_PROCESS: Bytes = Bytes::mib(256);

/// How long an orphan must be seen idle before it is certain, unless `--idle` gives another time.
pub const IDLE_TIME_MS: u64 = 10_000;

/// Each GPU costs a pass over the processes, so a line of nothing but GPUs could take hours.
const MOST_GPUS: usize = 256;

/// Where a process runs. It is never serialised, so nothing that was read from a file or a pipe is local.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HostId {
    #[default]
    Recorded,
    /// Only these PIDs may be looked up or signalled.
    Local,
    /// By its place in `--hosts`.
    Remote(usize),
}

/// One process for all time. A PID alone may come to mean another, and means another on each host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity {
    pub host: HostId,
    pub pid: Pid,
    pub start: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    /// Wall-clock time.
    pub time_ms: u64,
    /// Time since boot, for measuring spans: the wall clock can jump.
    pub uptime_ms: u64,
    pub host: Host,
    pub gpus: Vec<Gpu>,
    /// GPU processes, other holders of a GPU's device file, and their ancestors. Also the peers and
    /// descendants of suspected orphans.
    pub processes: BTreeMap<Pid, Process>,
    /// Listed ids that are threads, with the process of each.
    #[serde(default)]
    pub threads: BTreeMap<Pid, Pid>,
    /// Listed PIDs that exist although `/proc` does not show them.
    #[serde(default)]
    pub hidden: BTreeSet<Pid>,
    /// It begins a new series, as where recordings were joined, so nothing seen before it applies.
    #[serde(skip)]
    pub restarts: bool,
    /// The recent out-of-memory errors on these GPUs, newest first. Their processes may be gone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ooms: Vec<oom::Oom>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    #[serde(skip)]
    pub id: HostId,
    /// The name that `ssh` knows it by, if it is one of `--hosts`.
    #[serde(skip)]
    pub target: Option<Text>,
    /// From such a host, the path of its vramscope if a login would not find that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<Text>,
    pub name: Text,
    pub driver: Option<Text>,
    pub cuda: Option<Text>,
    /// The user that the monitor runs as.
    pub uid: u32,
    /// The monitor is in a PID namespace, as in a container, and sees only part of the host.
    pub in_namespace: bool,
    /// The last search of the host met forks whose descriptors it was not allowed to read.
    pub unreadable_forks: bool,
    /// Its kernel does not say which processes are forks, as gVisor does not.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hides_forks: bool,
    /// Always true, except in a recording of the first release. Only `source::recording::upgrade` reads it.
    pub traces_connections: bool,
    /// The value of `--idle`, which is never 0.
    pub idle_time_ms: u64,
    /// The monitor's own `CUDA_VISIBLE_DEVICES` and `CUDA_DEVICE_ORDER`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub visible_devices: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_order: Option<Text>,
    /// The Slurm jobs that have a step on this node, by number or SLUID, where that could be established.
    pub slurm_jobs: Option<BTreeSet<Text>>,
    pub cpu_percent: Option<u32>,
    pub memory: Option<Memory>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    pub index: u32,
    pub uuid: Option<Text>,
    pub name: Option<Text>,
    /// The N of `/dev/nvidiaN`.
    pub minor: Option<u32>,
    pub error: Option<Text>,
    /// The error is only that this user may not open the GPU, as with another job's under Slurm.
    pub is_forbidden: bool,
    /// Set when the driver did not answer, and the other fields are this old.
    pub stale_ms: Option<u64>,
    pub memory: Option<Memory>,
    /// The GPU has no memory of its own and shares the host's.
    pub unified: bool,
    /// No new process could use it: compute is prohibited, or exclusive and taken, or MIG has no instances.
    pub is_closed: bool,
    pub utilization: Option<u32>,
    pub temperature: Option<u32>,
    pub power_mw: Option<u32>,
    pub power_limit_mw: Option<u32>,
    #[serde(flatten)]
    pub sensors: Sensors,
    pub mig: Vec<MigInstance>,
    /// `None` when the driver would not list the processes.
    pub listings: Option<Vec<Listing>>,
    /// Why `listings` is missing, or may lack some processes.
    pub list_error: Option<ListError>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListError {
    pub reason: Text,
    /// False where the list is merely not offered, on this GPU or to this user.
    pub is_fault: bool,
}

/// A GPU's lesser readings. Their serialised form is also part of the JSON contract.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sensors {
    pub fan_percent: Option<u32>,
    pub sm_clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    /// From 0, the fastest, to 15.
    pub performance_state: Option<u32>,
    /// Why the clocks are held down, in words.
    pub throttled_by: Option<Vec<Text>>,
    pub ecc_enabled: Option<bool>,
    /// Since the driver was loaded.
    pub ecc_corrected: Option<u64>,
    pub ecc_uncorrected: Option<u64>,
    pub encoder_percent: Option<u32>,
    pub decoder_percent: Option<u32>,
    pub pcie: Option<Traffic>,
    pub nvlink: Option<Traffic>,
}

/// In each second.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traffic {
    pub received: Bytes,
    pub sent: Bytes,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Memory {
    pub total: Bytes,
    pub used: Bytes,
    pub free: Bytes,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MigInstance {
    pub index: u32,
    pub uuid: Option<Text>,
    pub name: Option<Text>,
    pub memory: Option<Memory>,
}

/// An entry in the driver's list of a GPU's processes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Listing {
    pub pid: Pid,
    pub used: Option<Bytes>,
    pub compute: bool,
    pub graphics: bool,
    /// It is a client of MPS, or may be one, so the driver may count its kernels as the MPS server's.
    pub mps: bool,
    /// Percent of the last second in which its kernels ran. `None` unless the driver's samples show it.
    pub sm: Option<u32>,
    pub mig_uuid: Option<Text>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    #[serde(skip)]
    pub host: HostId,
    pub pid: Pid,
    /// Clock ticks from boot to its start.
    pub start: u64,
    pub age_ms: u64,
    pub parent: Pid,
    pub group: Pid,
    pub session: Pid,
    /// Its PID in its own namespace.
    pub inner_pid: Pid,
    pub uid: u32,
    pub user: Option<Text>,
    /// The kernel's short name for it.
    pub name: Text,
    pub command: Option<Text>,
    /// The same with a zero between the arguments, which shows where a secret ends. It is not safe to print.
    #[serde(skip)]
    pub arguments: Option<std::sync::Arc<str>>,
    /// The file name of its executable, which a changed title does not hide.
    pub executable: Option<Text>,
    /// The few variables that say what job it is part of.
    pub environment: BTreeMap<Text, Text>,
    /// It started with the agent on its `PYTHONPATH`, as `run` arranges.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_agent_on_path: bool,
    /// The letter in `/proc/PID/stat`.
    pub state: char,
    /// Its control group is frozen, which `state` does not show.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_frozen: bool,
    /// The file that says so.
    #[serde(skip)]
    pub freezer: Option<String>,
    pub thread_count: u32,
    pub cpu_ms: u64,
    /// Of one core, since the sample before.
    pub cpu_percent: Option<u32>,
    /// The page faults of the children that it has waited for. Each child that ends adds to them.
    pub reaped_faults: u64,
    /// All that it has read and written. Known only for suspected orphans, their peers and descendants.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub io_bytes: Option<u64>,
    pub resident: Option<Bytes>,
    pub container: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
    /// By its control group, or failing that its environment.
    pub slurm_job: Option<Text>,
    /// What its control group calls its Slurm job: the number, or from Slurm 26.05 an opaque SLUID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm_cgroup: Option<Text>,
    /// The rank of its nearest ancestor that has one. The model fills this in.
    #[serde(skip)]
    pub inherited_rank: Option<u32>,
    /// It ignores SIGHUP, as under `nohup`.
    pub ignores_hangup: bool,
    /// It came from `fork` and has not called `exec`.
    pub forked: bool,
    pub exiting: bool,
    /// Equal in a fork and its creator, and different after an `exec`.
    pub image: Option<u32>,
    /// `None` when its descriptors cannot be read.
    pub files: Option<Files>,
    /// Traced only for suspected orphans, and for the processes that those are connected to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connections: Option<Connections>,
    /// Read only for processes whose role is in question.
    pub libraries: Option<Libraries>,
    pub channels: Vec<Channel>,
    /// What its native part has counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ledger: Option<Box<ledger::Ledger>>,
    /// `None` if it has a channel or no GPU, or peeking is off.
    pub peek: Option<Peek>,
}

/// What came of reading PyTorch's counters from outside.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Peek {
    Counters {
        /// One for each CUDA ordinal. Their `device` is empty.
        pools: Vec<PoolStats>,
        /// The variables that order its GPUs, as they are now. Read only if it is on several.
        variables: Option<BTreeMap<Text, Text>>,
    },
    Failed(PeekFailure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeekFailure {
    /// The kernel will not let this user read the process.
    Refused,
    /// Nor would it let root.
    RefusedToAll,
    /// The read has not returned.
    Blocked,
    NoPytorch,
    AsyncBackend,
    OtherBackend,
    /// PyTorch has not allocated, and counters that are all zero cannot be recognised.
    NothingYet,
    Ambiguous,
    #[serde(other)]
    Unrecognised,
}

/// What a process's descriptors show.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Files {
    /// The number of descriptors on each `/dev/nvidiaN`.
    pub devices: BTreeMap<u32, u32>,
    /// It holds WSL's `/dev/dxg`, which stands for every GPU.
    pub dxg: bool,
    /// Processes with the same number share one open device file, so one inherited it.
    pub device_family: Option<Pid>,
    /// Beyond standard input and output, it reads from one pipe and writes to another, as every
    /// child of `multiprocessing` does.
    pub outside_pipe: bool,
    /// Beyond standard input and output, it writes to a pipe that it may have been handed across `exec`.
    pub handed_pipe: bool,
    /// Beyond standard input and output, it has a socket.
    pub socket: bool,
    /// Beyond standard input and output, a pipe runs between it and its parent.
    pub parent_pipe: Option<bool>,
    /// The writers of channels that it inherited, by their own idea of their PID.
    pub inherited_from: Vec<Pid>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Libraries {
    pub cuda: bool,
    pub nvml: bool,
    pub torch: bool,
    /// CUDA's own threads run in it, so it initialised CUDA itself. A fork has none.
    pub cuda_threads: bool,
}

/// Where a split comes from, in rising order of precedence.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SplitSource {
    /// The native part, which knows of no cache.
    Native,
    Peek,
    #[default]
    Agent,
    Allocator,
}

/// A channel that a process owns.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Channel {
    pub descriptor: i32,
    pub source: SplitSource,
    /// Why it could not be read. The fields below are then empty.
    pub damage: Option<Text>,
    /// What its writer reported as going wrong.
    pub fault: Option<Text>,
    /// Time since its writer last wrote.
    pub age_ms: u64,
    /// Its writer has a doorbell and gave no new figures, so these are older than the driver's.
    pub unanswered: bool,
    pub rank: Option<u32>,
    pub pools: Vec<PoolStats>,
    pub history: Vec<Floors>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub contexts: Vec<Context>,
    /// Its latest out-of-memory error, until the collector moves it to the sample's.
    #[serde(skip)]
    pub oom: Option<oom::Oom>,
}

/// A context that an earlier release's agent saw being made.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Context {
    pub device: Text,
    pub made_at: Place,
}

/// A line of a job's code. Its serialised form is part of the JSON contract.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Place {
    pub file: Text,
    /// 0 for a native function, whose library or program `file` then is.
    pub line: u32,
    /// The text of the line, if it could be read, or the native function.
    pub call: Option<Text>,
    /// False when the job may have moved on before the line was noted.
    pub sure: bool,
}

/// One allocator on one device. `docs/channel.md` defines the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolStats {
    /// The device's UUID, without its `GPU-` or `MIG-` prefix.
    pub device: Text,
    pub backend: Text,
    pub live: Bytes,
    pub cached: Bytes,
    pub releasable: Bytes,
    pub releasable_exact: bool,
    pub can_release: bool,
    pub expandable: bool,
    /// Most of the stuck cache is known to be in the pools of CUDA graphs.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub mostly_graph_pools: bool,
    /// Most of it is known to be in private pools, such as a `torch.cuda.MemPool`, with no graph seen to own them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub mostly_private_pools: bool,
    pub peak_live: Bytes,
    pub peak_held: Bytes,
    pub retries: Option<u64>,
    pub ooms: Option<u64>,
    pub allocations: u64,
    pub idle_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_pause: Option<Pause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Bytes>,
}

/// A time without allocations, after which a job allocated again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pause {
    pub length_ms: u64,
    /// Since it ended.
    pub ago_ms: u64,
}

/// The lowest value in each of a run of equal periods, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Floors {
    pub device: Text,
    pub period_ms: u32,
    pub mib: Vec<u32>,
}

impl Sample {
    /// Only this many out-of-memory errors are kept.
    pub const MOST_OOMS: usize = 256;

    /// Why a sample that was read from elsewhere must not reach the model.
    pub fn flaw(&self) -> Option<String> {
        let mut indices = BTreeSet::new();
        match self.gpus.iter().find(|gpu| !indices.insert(gpu.index)) {
            Some(gpu) => Some(format!("GPU {} is there twice", gpu.index)),
            None => (indices.len() > MOST_GPUS).then(|| format!("more than {MOST_GPUS} GPUs")),
        }
    }

    pub fn gpu(&self, index: u32) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.index == index)
    }

    /// The GPU that has this UUID, or an instance that has.
    pub fn gpu_with(&self, uuid: &Text) -> Option<&Gpu> {
        let is_it = |own: &Option<Text>| own.as_ref().is_some_and(|own| own.get(4..) == uuid.get(4..));
        self.gpus.iter().find(|gpu| is_it(&gpu.uuid) || gpu.mig.iter().any(|instance| is_it(&instance.uuid)))
    }

    pub fn process(&self, pid: Pid) -> Option<&Process> {
        self.processes.get(&pid)
    }

    /// The PID of a listed id, which may be a thread's.
    pub fn pid_of(&self, listed: Pid) -> Pid {
        self.threads.get(&listed).copied().unwrap_or(listed)
    }

    pub fn parent_of(&self, process: &Process) -> Option<&Process> {
        // A "parent" that is younger took the PID after the child was read.
        self.processes.get(&process.parent).filter(|parent| parent.start <= process.start)
    }

    /// Nearest first. Bounded, because a recording may hold a cycle.
    pub fn ancestors_of<'a>(&'a self, process: &'a Process) -> impl Iterator<Item = &'a Process> {
        std::iter::successors(self.parent_of(process), |child| self.parent_of(child)).take(64)
    }

    /// The system's memory, for a GPU that shares it. What is available counts as free, page cache included.
    pub fn shared_memory(&self, gpu: &Gpu) -> Option<Memory> {
        self.host.memory.filter(|_| gpu.unified)
    }

    /// Whether one of `pids` is an ancestor of the process.
    pub fn descends_from(&self, process: &Process, pids: &BTreeSet<Pid>) -> bool {
        self.ancestors_of(process).any(|above| pids.contains(&above.pid))
    }
}

impl Memory {
    pub fn is_nearly_full(&self) -> bool {
        self.free.0 < self.total.0 / 10
    }
}

impl Gpu {
    pub fn listings(&self) -> &[Listing] {
        self.listings.as_deref().unwrap_or_default()
    }

    /// Whether its list of processes is there and fresh, so that a PID's absence from it means something.
    pub fn has_sound_listings(&self) -> bool {
        self.listings.is_some() && self.why_unlisted().is_none()
    }

    /// Why it may have processes other than its listings.
    pub fn why_unlisted(&self) -> Option<&str> {
        self.error.as_deref().or(self.list_error.as_ref().map(|error| &*error.reason))
    }

    /// Used memory that the driver charges to none of the processes that it lists.
    pub fn unattributed(&self) -> Option<Bytes> {
        let listed = self.listings.as_ref()?.iter().filter_map(|listing| listing.used).sum();
        Some(self.memory?.used - listed)
    }
}

impl Process {
    /// The channel of its Python agent.
    pub fn agent(&self) -> Option<&Channel> {
        self.channels.iter().find(|channel| channel.source == SplitSource::Agent)
    }

    pub fn sharing(&self) -> Option<&ledger::Sharing> {
        self.ledger.as_ref()?.sharing.as_ref()
    }

    /// It has a channel, or a ledger.
    pub fn is_attached(&self) -> bool {
        !self.channels.is_empty() || self.ledger.is_some()
    }

    pub fn identity(&self) -> Identity {
        Identity { host: self.host, pid: self.pid, start: self.start }
    }

    /// Only its exit status is left. A zombie with threads still running holds everything.
    pub fn has_ended(&self) -> bool {
        matches!(self.state, 'Z' | 'X') && self.thread_count <= 1
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self.state, 'T' | 't') || self.is_frozen
    }

    /// It is a job of `vramscope run`, and has none of the options that make Python ignore that.
    pub fn is_under_run(&self) -> bool {
        let mut options = self.title().split(' ').skip(1).take_while(|word| word.starts_with('-'));
        self.has_agent_on_path && !options.any(|option| option.contains(['I', 'E', 'S']))
    }

    pub fn variable(&self, name: &str) -> Option<&Text> {
        self.environment.iter().find_map(|(key, value)| (&**key == name).then_some(value))
    }

    pub fn rank(&self) -> Option<u32> {
        let published = self.channels.iter().find_map(|channel| channel.rank);
        let named =
            || ["RANK", "SLURM_PROCID"].into_iter().find_map(|name| self.variable(name)?.parse().ok());
        published.or_else(named).or(self.inherited_rank)
    }

    /// None, unless they were traced.
    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.connections.iter().flat_map(|traced| &traced.list)
    }

    pub fn is_slurm_step(&self) -> bool {
        self.name.starts_with("slurmstepd")
    }

    /// The job in the title of a Slurm step, such as `slurmstepd: [4242.batch]`.
    pub fn job_of_step(&self) -> Option<Text> {
        let (_, step) = self.command.as_ref()?.strip_prefix("slurmstepd")?.split_once('[')?;
        step.split(['.', ']']).next().map(Into::into)
    }

    /// Its command line, or failing that its name.
    pub fn title(&self) -> &Text {
        self.command.as_ref().unwrap_or(&self.name)
    }

    pub fn user_name(&self) -> Text {
        self.user.clone().unwrap_or_else(|| self.uid.to_string().into())
    }

    /// Whether it holds this GPU's device file, or any GPU's when `minor` is `None`.
    /// Unknown when its descriptors cannot be read.
    pub fn holds(&self, minor: Option<u32>) -> Option<bool> {
        let files = self.files.as_ref()?;
        Some(files.dxg || minor.map_or(!files.devices.is_empty(), |minor| files.devices.contains_key(&minor)))
    }

    /// It is on its way out, and its descriptors no longer say anything.
    pub fn is_leaving(&self) -> bool {
        self.exiting || self.state == 'Z'
    }
}

/// The Kubernetes pod that a process runs in. Its serialised form is also part of the JSON contract.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub uid: Text,
    /// These two are unknown where the kubelet's logs cannot be listed.
    pub namespace: Option<Text>,
    pub name: Option<Text>,
}

impl Pod {
    /// `pod research/train-0`, or the start of its UID.
    pub fn title(&self) -> String {
        match self.namespace.as_ref().zip(self.name.as_ref()) {
            Some((namespace, name)) => format!("pod {namespace}/{name}"),
            None => format!("pod {:.8}", self.uid),
        }
    }
}
