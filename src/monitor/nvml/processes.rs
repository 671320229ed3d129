//! The driver's lists of a `Device`'s processes, merged into one, with those of its MIG instances.
//!
//! Drivers 535.43 to 535.86 write 32-byte records from the calls for which all others write 24 bytes.
//! The wrapper's buffer is too small for them, so the calls are made here, and the size of a record is
//! judged from what the driver wrote.

#![allow(unsafe_code)]

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper_sys::bindings::{nvmlProcessDetail_v1_t, nvmlProcessInfo_v2_t};

use super::device::{Device, Reading, is_fatal};
use crate::monitor::sample::Pid;
use crate::monitor::units::Bytes;

/// How often to fetch a list again when it has outgrown the buffer.
const ATTEMPTS: usize = 8;
/// The two sizes of a record, in words of eight bytes. The long one begins with the short one's fields.
const SHORT: usize = size_of::<nvmlProcessInfo_v2_t>() / 8;
const LONG: usize = size_of::<nvmlProcessDetail_v1_t>() / 8;
/// The buffer starts full of this, which is no PID, size or instance id.
const UNWRITTEN: u64 = 0xA5A5_A5A5_A5A5_A5A5;
/// Linux gives out no higher PID.
const MAX_PID: u32 = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum List {
    Compute,
    Graphics,
    #[strum(serialize = "MPS")]
    Mps,
}

pub struct Process {
    pub pid: Pid,
    pub used: Option<Bytes>,
    /// The lists that have it, in the order in which they were read.
    pub lists: Vec<List>,
    /// The place of its MIG instance among those given to `with_instances`.
    pub instance: Option<usize>,
    /// Its GPU instance and compute instance, as the list gave them.
    pub instance_ids: [Option<u32>; 2],
}

/// The processes that could be listed, and why there may be others.
#[derive(Default)]
pub struct Listed {
    pub processes: Vec<Process>,
    pub errors: Vec<(List, NvmlError)>,
    /// Whether a compute list has answered. Without one, the rest says little.
    pub has_compute: bool,
}

impl Listed {
    /// Adds these lists of the device.
    pub fn read(mut self, device: &Device, lists: &[List]) -> Self {
        for &list in lists {
            let fetched = device.logged(format_args!("{list} list"), list.fetch(&device.inner));
            let Ok(records) = fetched.map_err(|error| self.errors.push((list, error))) else { continue };
            self.has_compute |= list == List::Compute;
            let earlier = self.processes.len();
            records.into_iter().for_each(|record| self.add(list, record, earlier));
        }
        self
    }

    /// Only the `earlier` processes, which other lists gave, can be the same as this one.
    fn add(&mut self, list: List, record: ProcessInfo, earlier: usize) {
        let (pid, instance_ids) = (record.pid, [record.gpu_instance_id, record.compute_instance_id]);
        let used =
            if let UsedGpuMemory::Used(used) = record.used_gpu_memory { Some(Bytes(used)) } else { None };
        match self.processes[..earlier]
            .iter_mut()
            .find(|known| known.pid == pid && !known.lists.contains(&list))
        {
            Some(known) => {
                known.lists.push(list);
                // Each list gives the process's whole use, so the figures are not added.
                known.used = known.used.max(used);
            }
            None => {
                self.processes.push(Process { pid, used, lists: vec![list], instance: None, instance_ids })
            }
        }
    }

    /// Adds the processes of the GPU's MIG instances. Only a privileged caller sees them in the card's own
    /// lists, so those give way, and so do their errors.
    pub fn with_instances(mut self, instances: impl Iterator<Item = Self>) -> Self {
        for (place, inside) in instances.enumerate() {
            self.errors.retain(|(_, error)| place > 0 || is_fatal(error));
            self.errors.extend(inside.errors);
            self.has_compute |= inside.has_compute;
            for process in inside.processes {
                self.processes.retain(|other| other.pid != process.pid || other.instance.is_some());
                self.processes.push(Process { instance: Some(place), ..process });
            }
        }
        self
    }

    /// The first error that leaves processes unknown. A driver that has no graphics or MPS list has no
    /// such processes to tell of.
    pub fn error(&self) -> Option<&(List, NvmlError)> {
        self.errors.iter().find(|(list, error)| {
            *list == List::Compute || !matches!(error, NvmlError::NotSupported | NvmlError::FunctionNotFound)
        })
    }
}

impl List {
    /// Tries each version of the call in turn, as drivers 470 and 535.98 lack the newer one.
    fn fetch(self, device: &nvml_wrapper::Device) -> Reading<Vec<ProcessInfo>> {
        let nvml = device.nvml().lib();
        let versions = match self {
            Self::Compute => {
                [&nvml.nvmlDeviceGetComputeRunningProcesses_v3, &nvml.nvmlDeviceGetComputeRunningProcesses_v2]
            }
            Self::Graphics => [
                &nvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
                &nvml.nvmlDeviceGetGraphicsRunningProcesses_v2,
            ],
            Self::Mps => [
                &nvml.nvmlDeviceGetMPSComputeRunningProcesses_v3,
                &nvml.nvmlDeviceGetMPSComputeRunningProcesses_v2,
            ],
        };
        let mut outcome = Err(NvmlError::FunctionNotFound);
        for function in versions.into_iter().flatten() {
            let mut capacity = 64;
            for _ in 0..ATTEMPTS {
                let (mut count, mut words) = (capacity, vec![UNWRITTEN; capacity as usize * 2 * LONG]);
                // SAFETY: the handle is live, and the buffer is aligned for a record and has twice the
                // room that `count` of the longest known records need.
                let status = unsafe { function(device.handle(), &mut count, words.as_mut_ptr().cast()) };
                outcome = match nvml_try(status) {
                    Ok(()) if count > capacity => Err(NvmlError::InsufficientSize(None)),
                    status => status.and_then(|()| decode(&words, count as usize)),
                };
                match outcome {
                    Err(NvmlError::InsufficientSize(_)) => capacity = 2 * count.max(capacity).min(1 << 15),
                    Err(NvmlError::FunctionNotFound) => break,
                    _ => return outcome,
                }
            }
        }
        outcome
    }
}

/// Records are short if nothing was written beyond `count` short ones. A driver may also have used the
/// rest as scratch space, so otherwise the size is the one under which every record makes sense.
fn decode(words: &[u64], count: usize) -> Reading<Vec<ProcessInfo>> {
    let records = |size: usize| {
        words.chunks_exact(size).take(count).map(|record| {
            // SAFETY: the chunk is as long as the struct and as well aligned, and any bits are valid in it.
            ProcessInfo::from(unsafe { record.as_ptr().cast::<nvmlProcessInfo_v2_t>().read() })
        })
    };
    let makes_sense = |record: ProcessInfo, least_pid| {
        let instances = [record.gpu_instance_id, record.compute_instance_id];
        (least_pid..=MAX_PID).contains(&record.pid) && instances.into_iter().flatten().all(|id| id < 256)
    };
    // Where a second short record has its PID, a long one ends with a size that is nearly always 0.
    if words[count * SHORT..count * LONG].iter().all(|&word| word == UNWRITTEN)
        || records(SHORT).all(|record| makes_sense(record, 1))
        || count == 1
    {
        Ok(records(SHORT).collect())
    } else if records(LONG).all(|record| makes_sense(record, 0)) {
        Ok(records(LONG).collect())
    } else {
        Err(NvmlError::Unknown)
    }
}
