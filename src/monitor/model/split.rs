//! Adds up one process's pools on one device, or says why there are none.
//!
//! The pools come from the job's channels, or from a peek. The reasons are written here once, with their
//! remedies, for every output.

use serde::{Deserialize, Serialize};

use super::breakdown::Withheld;
use super::role;
use crate::monitor::advice::{Advice, Program::*};
use crate::monitor::sample::{Channel, Floors, Peek, PeekFailure, PoolStats, Process, SplitSource};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

/// Writers publish four times a second, so one that has been silent this long has stopped reporting.
const SILENT_MS: u64 = 3_000;

#[derive(Clone, Debug, Default)]
pub struct Split {
    pub source: SplitSource,
    pub live: Bytes,
    pub cached: Bytes,
    pub releasable: Bytes,
    /// False when `releasable` is an upper bound.
    pub releasable_exact: bool,
    pub peak_live: Bytes,
    pub peak_held: Bytes,
    /// The age of the figures, when they are older than the driver's.
    pub stale_ms: Option<u64>,
    pub pools: Vec<PoolStats>,
    pub history: Vec<Floors>,
}

/// Why a split is unknown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unknown {
    NotAttached,
    /// It is a Python under `vramscope run` with no channel, so neither `run` nor `attach` is a remedy.
    SilentUnderRun,
    Forbidden,
    Dead,
    Hidden,
    Unresolved,
    Damaged(Text),
    Fault(Text),
    NoPool,
    /// Its native part has seen all its memory, and no caching allocator.
    NoAllocator,
    /// It has no allocator that reports, and its native part has seen only some of its memory.
    PartlyCounted {
        is_from_start: bool,
    },
    Uncounted(Withheld),
    /// It is not Python, and uses a framework's caching allocator.
    SilentPool,
    NotPeeked(PeekFailure),
    /// It is not attached, and cannot have the agent. If it was peeked at, this is why that failed.
    NotPython(Option<PeekFailure>),
    /// Its counters were peeked at, and cannot be matched to its GPUs.
    WhichGpu,
    /// Its counters were peeked at, and claim more than the driver charges.
    Contradicted {
        held: Bytes,
        used: Bytes,
    },
}

const COUNT_ALL: &str = "under `vramscope run -- COMMAND` all that it allocates is counted";

const RESTART: &str = "restart it with `vramscope run -- COMMAND`, which needs no root";

fn attach() -> Advice {
    advice!["attach it with ", Vramscope.run("attach PID", &[])]
}

/// The reason, and the remedy.
fn explain(failure: PeekFailure) -> (&'static str, Advice) {
    match failure {
        PeekFailure::Refused => (
            "the kernel refuses to let its memory be read (Yama's ptrace_scope)",
            advice![
                RESTART,
                "; or with root's rights, attach it now with ",
                SudoVramscope.run("attach PID", &[])
            ],
        ),
        PeekFailure::RefusedToAll => (
            "the kernel lets not even root read its memory, as in a container without SYS_PTRACE or at Yama's ptrace_scope 3",
            RESTART.into(),
        ),
        PeekFailure::Blocked => ("its memory map is locked", "look again in a moment".into()),
        PeekFailure::NoPytorch => {
            ("it has not loaded PyTorch", advice!["if it uses CuPy or JAX, ", attach()])
        }
        PeekFailure::AsyncBackend => ("it uses PyTorch's cudaMallocAsync backend", attach()),
        PeekFailure::OtherBackend => (
            "it has plugged another allocator into PyTorch",
            "only that allocator can report its figures".into(),
        ),
        PeekFailure::NothingYet => ("PyTorch has allocated nothing in it", "look again when it has".into()),
        PeekFailure::Ambiguous => ("its PyTorch's counters could be read in two ways", attach()),
        PeekFailure::Unrecognised => ("its PyTorch's counters are not recognised", attach()),
    }
}

impl Split {
    /// What the allocator has taken from the driver.
    pub fn held(&self) -> Bytes {
        self.live + self.cached
    }

    /// A lower bound where `releasable` is an upper one.
    pub fn stuck(&self) -> Bytes {
        self.cached - self.releasable
    }

    /// The most that the job lets its pools take, if each one in use has a limit.
    pub fn limit(&self) -> Option<Bytes> {
        let in_use = self.pools.iter().filter(|pool| pool.live + pool.cached > Bytes::ZERO);
        in_use.map(|pool| pool.limit).reduce(|sum, limit| Some(sum? + limit?)).flatten()
    }

    /// Whether `cache` is enough to matter, both in itself and as a share of what is held.
    pub fn is_much(&self, cache: Bytes) -> bool {
        cache >= Bytes::mib(1_024).max(Bytes(self.held().0 / 5))
    }

    /// Time since the last allocation, if every pool knows it and the job still reports.
    pub fn idle_ms(&self) -> Option<u64> {
        self.pools.iter().map(|pool| pool.idle_ms).min().flatten().filter(|_| !self.is_silent())
    }

    /// The job has stopped reporting, and is not merely late for this look.
    pub fn is_silent(&self) -> bool {
        self.stale_ms.is_some_and(|ms| ms >= SILENT_MS)
    }

    /// Allocation retries and out-of-memory errors.
    pub fn failures(&self) -> Option<(u64, u64)> {
        self.pools.iter().try_fold((0u64, 0u64), |(retries, ooms), pool| {
            Some((retries.saturating_add(pool.retries?), ooms.saturating_add(pool.ooms?)))
        })
    }

    /// A pool that was peeked at, checked against what the driver charges.
    pub(super) fn peeked(pool: Option<PoolStats>, used: Option<Bytes>) -> Result<Self, Unknown> {
        let mut split = Self { source: SplitSource::Peek, releasable_exact: true, ..Self::default() };
        split.add_pool(&pool.ok_or(Unknown::WhichGpu)?);
        match used {
            Some(used) if split.held() > used => Err(Unknown::Contradicted { held: split.held(), used }),
            _ => Ok(split),
        }
    }

    pub(super) fn allocations(&self) -> u64 {
        self.pools.iter().map(|pool| pool.allocations).fold(0, u64::wrapping_add)
    }
}

pub fn of(process: &Process, device: Option<&Text>) -> Result<Split, Unknown> {
    // Part of a sum would be a wrong figure, so one bad channel spoils them all.
    if let Some(damage) = process.channels.iter().find_map(|channel| channel.damage.clone()) {
        return Err(Unknown::Damaged(damage));
    }
    if let Some(fault) = process.channels.iter().find_map(|channel| channel.fault.clone()) {
        return Err(Unknown::Fault(fault));
    }
    if let Some(Peek::Failed(failure)) = process.peek {
        return Err(Unknown::NotPeeked(failure).suited_to(process));
    }
    if process.channels.is_empty() {
        return Err(if process.files.is_some() || process.is_leaving() {
            Unknown::NotAttached.suited_to(process)
        } else {
            Unknown::Forbidden
        });
    }
    let uuid = device
        .map(|uuid| uuid.trim_start_matches("GPU-").trim_start_matches("MIG-"))
        .ok_or(Unknown::NoPool)?;
    let mut split = Split { releasable_exact: true, ..Split::default() };
    for channel in &process.channels {
        split.add(channel, uuid);
    }
    if split.pools.is_empty() { Err(Unknown::NoPool) } else { Ok(split) }
}

impl Split {
    fn add_pool(&mut self, pool: &PoolStats) {
        self.live = self.live + pool.live;
        self.cached = self.cached + pool.cached;
        self.releasable = self.releasable + pool.releasable.min(pool.cached);
        self.releasable_exact &= pool.releasable_exact;
        self.peak_live = self.peak_live + pool.peak_live;
        self.peak_held = self.peak_held + pool.peak_held;
        self.pools.push(pool.clone());
    }

    fn add(&mut self, channel: &Channel, uuid: &str) {
        for pool in channel.pools.iter().filter(|pool| pool.device.eq_ignore_ascii_case(uuid)) {
            self.add_pool(pool);
            self.source = self.source.max(channel.source);
            let is_stale = channel.unanswered || channel.age_ms >= SILENT_MS;
            self.stale_ms = self.stale_ms.max(is_stale.then_some(channel.age_ms));
            self.releasable_exact &= !self.is_silent();
        }
        self.history.extend(
            channel.history.iter().filter(|floors| floors.device.eq_ignore_ascii_case(uuid)).cloned(),
        );
    }
}

impl Unknown {
    /// Whether this is also what a job with no caching allocator would show.
    pub(super) fn may_lack_allocator(&self) -> bool {
        use PeekFailure::{NoPytorch, NothingYet, Refused, RefusedToAll};
        matches!(
            self,
            Self::NotAttached
                | Self::SilentUnderRun
                | Self::NoPool
                | Self::NotPython(_)
                | Self::NotPeeked(NoPytorch | NothingYet | Refused | RefusedToAll)
        )
    }

    /// Only a Python can have the agent, so any other program needs other advice.
    pub(super) fn suited_to(self, process: &Process) -> Self {
        use PeekFailure::{Ambiguous, AsyncBackend, NoPytorch, Refused, RefusedToAll, Unrecognised};
        match self {
            _ if process.is_leaving() => self,
            Self::NotAttached | Self::NotPeeked(NoPytorch | Refused | RefusedToAll)
                if role::is_python(process) && process.is_under_run() =>
            {
                Self::SilentUnderRun
            }
            _ if role::is_python(process) => self,
            Self::NotAttached | Self::WhichGpu | Self::NotPeeked(NoPytorch) => Self::NotPython(None),
            Self::NotPeeked(failure @ (Refused | RefusedToAll | AsyncBackend | Ambiguous | Unrecognised)) => {
                Self::NotPython(Some(failure))
            }
            _ => self,
        }
    }

    /// The reason, and then the remedy.
    pub fn advice(&self) -> Advice {
        match self {
            Self::NotAttached => advice!["it is not attached; ", attach()],
            Self::SilentUnderRun => advice![
                "it was started with the agent, which reports nothing: it follows only PyTorch, CuPy and JAX; if the job uses \
                 one of those, restart it with VRAMSCOPE_LOG=FILE to see why"
            ],
            Self::NotPeeked(failure) => {
                let (reason, remedy) = explain(*failure);
                advice![format!("it is not attached, and {reason}; "), remedy]
            }
            Self::NotPython(None) => advice![
                "it is not attached; ",
                COUNT_ALL,
                ", and after ",
                Vramscope.run("attach PID", &[]),
                " what it allocates from then on"
            ],
            Self::NoAllocator => {
                "it has no allocator that reports, so all its buffers count as live, whatever they hold".into()
            }
            Self::PartlyCounted { is_from_start } => advice![
                if *is_from_start {
                    "the driver charges it more than it was seen to ask for; "
                } else {
                    "it held memory before it was attached; "
                },
                Vramscope.run("holders PID", &[]),
                " has what is known"
            ],
            Self::Uncounted(why) => why.to_string().into(),
            Self::SilentPool => "its framework's caching allocator does not report without Python".into(),
            Self::NotPython(Some(failure)) => {
                let sudo =
                    (*failure == PeekFailure::Refused).then_some("if it uses libtorch, use sudo; otherwise ");
                advice!["it is not attached, and ", explain(*failure).0, "; ", sudo.unwrap_or_default(), COUNT_ALL]
            }
            Self::WhichGpu => advice![
                "it is not attached, and which of its CUDA devices is this GPU is ambiguous; ",
                attach()
            ],
            Self::Contradicted { held, used } => advice![format!(
                "the job's counters say {held} and the driver says {used}, so they are not shown; look again when it is awake"
            )],
            Self::Forbidden => {
                "permission to inspect it is denied; run vramscope as its user, or as root outside any container".into()
            }
            Self::Dead => "the process has exited; its memory returns when its last fork does".into(),
            Self::Hidden => "it is hidden from this user by /proc's hidepid; run vramscope as root".into(),
            Self::Unresolved => "its PID is not one of this container's; run vramscope on the host".into(),
            Self::Damaged(damage) => {
                format!("{damage}; upgrade vramscope, or restart the job to attach it again").into()
            }
            Self::Fault(fault) => {
                format!("its agent failed ({fault}); the job is unaffected, and a restart tries again").into()
            }
            Self::NoPool => {
                "its allocator reports nothing for this GPU: it keeps no figures, or other code in the job is using it".into()
            }
        }
    }
}
