//! The driver's process lists, as nvidia-smi shows them.

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::UsedGpuMemory;

use super::gpu::{Gap, Gpu, MIB, Reading, plain};
use super::raw;
use crate::collect::lists::List;
use crate::collect::procfs;
use crate::sample::Pid;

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
        Ok(procfs::program(self.pid).ok_or(Gap::NotFound)?.to_string())
    }

    pub fn used(&self) -> Reading {
        plain(self.used.ok_or(Gap::Unavailable)? / MIB)
    }
}

pub fn computing(gpu: &Gpu) -> Vec<Process> {
    gather(gpu, &[List::Mps, List::Compute])
}

pub fn all(gpu: &Gpu) -> Vec<Process> {
    let mut processes = gather(gpu, &[List::Mps, List::Compute, List::Graphics]);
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
    for list in lists {
        let letter = match list {
            List::Compute => "C",
            List::Graphics => "G",
            List::Mps => "M",
        };
        for info in list.fetch(device).unwrap_or_default() {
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
