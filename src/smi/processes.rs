//! The driver's process lists, as nvidia-smi shows them.

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::UsedGpuMemory;

use super::failure::Failure;
use super::gpu::{Gap, Gpu, MIB, Reading, plain};
use super::raw;
use crate::collect::lists::List;
use crate::collect::nvml::logged;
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

/// The processes that could be listed, and why there may be others.
pub type Listed = (Vec<Process>, Option<Gap>);

pub fn why(gap: Gap) -> String {
    if gap == Gap::Unavailable { "Not Supported".into() } else { gap.to_string() }
}

/// For a report with no place to say that a list failed, so that its silence would read as "none".
pub fn or_fail(gpu: &Gpu, (processes, gap): Listed) -> Vec<Process> {
    if let Some(gap) = gap {
        gpu.session.trouble.borrow_mut().get_or_insert(Failure::unlisted(gpu.index, gap, &why(gap)));
    }
    processes
}

pub fn computing(gpu: &Gpu) -> Listed {
    gather(gpu, &[List::Mps, List::Compute])
}

pub fn all(gpu: &Gpu) -> Listed {
    let (mut processes, gap) = gather(gpu, &[List::Mps, List::Compute, List::Graphics]);
    processes.sort_by_key(|process| (process.gpu_instance, process.pid));
    (processes, gap)
}

fn gather(gpu: &Gpu, lists: &[List]) -> Listed {
    let (mut processes, card_gap) = merge(gpu.index, gpu.device, lists);
    // Only a privileged caller sees a MIG instance's processes in the card's list.
    let instances = gpu.instances();
    let mut gap = card_gap.filter(|_| instances.is_empty());
    let mut inside = Vec::new();
    for (_, instance) in instances {
        let ids = (raw::gpu_instance(&instance).ok(), raw::compute_instance(&instance).ok());
        let (found, own_gap) = merge(gpu.index, &instance, lists);
        gap = gap.or(own_gap);
        for process in found {
            processes.retain(|other| other.pid != process.pid);
            inside.push(Process { gpu_instance: ids.0, compute_instance: ids.1, ..process });
        }
    }
    processes.extend(inside);
    (processes, gap)
}

fn merge(gpu: u32, device: &Device<'static>, lists: &[List]) -> Listed {
    let (mut processes, mut gap) = (Vec::<Process>::new(), None);
    for list in lists {
        let letter = match list {
            List::Compute => "C",
            List::Graphics => "G",
            List::Mps => "M",
        };
        let found = logged(gpu, &format!("{list} list"), list.fetch(device)).unwrap_or_else(|error| {
            gap = gap.or(list.is_spoilt_by(&error).then(|| error.into()));
            Vec::new()
        });
        for info in found {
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
    (processes, gap)
}
