//! The driver's process lists, as nvidia-smi shows them.

use std::io::Read;

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;

use super::gpu::{Gap, Gpu, MIB, Reading, plain};
use super::raw;
use crate::sample::Pid;
use crate::text::Text;

type Fetch = fn(&Device<'static>) -> Result<Vec<ProcessInfo>, NvmlError>;
/// A list's letter, and the versions of its call, newest first.
type List = (&'static str, &'static [Fetch]);

const MPS: List = ("M", &[Device::mps_running_compute_processes]);
const COMPUTE: List = ("C", &[Device::running_compute_processes, Device::running_compute_processes_v2]);
const GRAPHICS: List = ("G", &[Device::running_graphics_processes, Device::running_graphics_processes_v2]);
/// How often to fetch a list again when it grew after it was counted.
const ATTEMPTS: usize = 8;
const LONGEST_NAME: u64 = 4_096;

pub struct Process {
    pub pid: Pid,
    /// `C`, `G`, `C+G` or `M+C`.
    pub kind: String,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
    used: Option<u64>,
}

impl Process {
    /// The first word of the command line. A dead process has none.
    pub fn name(&self) -> Reading {
        let mut line = Vec::new();
        let file = std::fs::File::open(format!("/proc/{}/cmdline", self.pid));
        file.and_then(|file| file.take(LONGEST_NAME).read_to_end(&mut line)).map_err(|_| Gap::NotFound)?;
        let first = line.split(|&byte| byte == 0).next().filter(|word| !word.is_empty());
        Ok(Text::from_bytes(first.ok_or(Gap::NotFound)?).to_string())
    }

    pub fn used(&self) -> Reading {
        plain(self.used.ok_or(Gap::Unavailable)? / MIB)
    }
}

pub fn computing(gpu: &Gpu) -> Vec<Process> {
    gather(gpu, &[MPS, COMPUTE])
}

pub fn all(gpu: &Gpu) -> Vec<Process> {
    let mut processes = gather(gpu, &[MPS, COMPUTE, GRAPHICS]);
    processes.sort_by_key(|process| (process.gpu_instance, process.pid));
    processes
}

fn gather(gpu: &Gpu, lists: &[List]) -> Vec<Process> {
    let mut processes = merge(gpu.device, lists);
    // Only a privileged caller sees a MIG instance's processes in the card's list.
    for (_, instance) in gpu.instances() {
        let ids = (raw::gpu_instance(&instance).ok(), raw::compute_instance(&instance).ok());
        for process in merge(&instance, lists) {
            processes.retain(|other| other.pid != process.pid);
            processes.push(Process { gpu_instance: ids.0, compute_instance: ids.1, ..process });
        }
    }
    processes
}

fn merge(device: &Device<'static>, lists: &[List]) -> Vec<Process> {
    let mut processes: Vec<Process> = Vec::new();
    for &(letter, versions) in lists {
        for info in fetch(device, versions) {
            let used = match info.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some(bytes),
                UsedGpuMemory::Unavailable => None,
            };
            match processes.iter_mut().find(|known| known.pid == info.pid && !known.kind.contains(letter)) {
                Some(known) => {
                    known.kind = format!("{}+{letter}", known.kind);
                    known.used = known.used.max(used);
                }
                None => processes.push(Process {
                    pid: info.pid,
                    kind: letter.into(),
                    gpu_instance: info.gpu_instance_id,
                    compute_instance: info.compute_instance_id,
                    used,
                }),
            }
        }
    }
    processes
}

fn fetch(device: &Device<'static>, versions: &[Fetch]) -> Vec<ProcessInfo> {
    for version in versions {
        for _ in 0..ATTEMPTS {
            match version(device) {
                Err(NvmlError::InsufficientSize(_)) => {}
                Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => break,
                result => return result.unwrap_or_default(),
            }
        }
    }
    Vec::new()
}
