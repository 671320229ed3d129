//! What a process is for, as far as its name, command and environment tell.

use crate::sample::Process;

/// Holders of GPU device files that are nobody's leftovers. The kernel cuts names at 15 bytes.
const INFRASTRUCTURE: [&str; 16] = [
    "nvidia-persiste",
    "nvidia-cuda-mps",
    "nvidia-smi",
    "nvidia-powerd",
    "nvidia-gridd",
    "nvidia-imex",
    "nv-fabricmanage",
    "nv-hostengine",
    "dcgm",
    "Xorg",
    "Xwayland",
    "nvtop",
    "nvitop",
    "gpustat",
    "vramscope",
    "slurm",
];
const WORKER_TITLES: [&str; 5] =
    ["pt_data_worker", "VLLM::EngineCor", "VLLM::Worker", "sglang::", "VLLM::DPCoord"];
const WORKER_ARGUMENTS: [&str; 4] = [
    "--multiprocessing-fork",
    "multiprocessing.forkserver",
    "loky.backend.popen_loky",
    "_inductor/compile_worker",
];
const LAUNCHERS: [&str; 6] = [
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "pt_elastic",
    "accelerate",
    "deepspeed",
];
/// Programs that adopt orphans and never start a Python worker themselves.
const ADOPTERS: [&str; 9] = [
    "systemd",
    "init",
    "tini",
    "docker-init",
    "dumb-init",
    "catatonit",
    "containerd-shim",
    "conmon",
    "s6-svscan",
];

/// A role in which a process has no purpose without the one that started it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Helper {
    /// Started by a Python parent, usually through `multiprocessing`.
    Worker,
    /// A fork with a pipe to someone, as `multiprocessing` makes. A daemon may look the same.
    Fork,
    RayWorker,
    /// Started by `torchrun`.
    Rank,
    /// A notebook kernel. Someone may still connect to it, so it is never a certain orphan.
    Kernel,
}

impl Helper {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Worker | Self::Fork | Self::RayWorker => "worker",
            Self::Rank => "rank",
            Self::Kernel => "notebook kernel",
        }
    }
}

pub fn helper(process: &Process) -> Option<Helper> {
    let titled = |title: &str| process.name.starts_with(title) || process.title().starts_with(title);
    if !is_python(process) || is_infrastructure(process) {
        None
    } else if WORKER_TITLES.into_iter().any(titled)
        || WORKER_ARGUMENTS.iter().any(|word| process.title().contains(word))
    {
        Some(Helper::Worker)
    } else if titled("ray::") {
        Some(Helper::RayWorker)
    } else if process.variable("TORCHELASTIC_RUN_ID").is_some() {
        Some(Helper::Rank)
    } else if process.title().contains("-m ipykernel") {
        Some(Helper::Kernel)
    } else if process.forked && process.files.as_ref().is_some_and(|files| files.outside_pipe) {
        Some(Helper::Fork)
    } else {
        None
    }
}

/// By its executable, since workers change their titles. Only where that is unreadable, by its title.
pub fn is_python(process: &Process) -> bool {
    let is_named = |name: &str| name.starts_with("python") || name.starts_with("pypy");
    match &process.executable {
        Some(executable) => is_named(executable),
        None => programs(process).take(1).chain([&*process.name]).any(is_named),
    }
}

pub fn is_infrastructure(process: &Process) -> bool {
    let is_listed = |name: &str| INFRASTRUCTURE.iter().any(|known| name.starts_with(known));
    // A Python monitor is the first argument of its interpreter.
    let is_python_monitor =
        || programs(process).take(3).any(|word| ["nvitop", "gpustat", "nvitop-exporter"].contains(&word));
    is_listed(&process.name) || process.executable.as_deref().is_some_and(is_listed) || is_python_monitor()
}

pub fn is_named_launcher(process: &Process) -> bool {
    programs(process)
        .take(4)
        .chain([&*process.name])
        .any(|word| LAUNCHERS.contains(&word.trim_end_matches(".py")))
}

pub fn is_adopter(process: &Process) -> bool {
    ADOPTERS.contains(&&*process.name) || process.inner_pid == 1
}

/// The words of its command, each without its directory.
fn programs(process: &Process) -> impl Iterator<Item = &str> {
    process.title().split(' ').filter_map(|word| word.rsplit('/').next())
}
