//! Fetches the driver's lists of a GPU's processes.
//!
//! Drivers 535.43 to 535.86 write 32-byte records from the calls for which all others write 24 bytes.
//! The wrapper's buffer is too small for them, so the calls are made here, and the size of a record is
//! judged from what the driver wrote.

#![allow(unsafe_code)]

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper_sys::bindings::{nvmlProcessDetail_v1_t, nvmlProcessInfo_v2_t};

/// How often to fetch a list again when it has outgrown the buffer.
const ATTEMPTS: usize = 8;
/// The two sizes of a record, in words of eight bytes. The long one begins with the short one's fields.
const SHORT: usize = size_of::<nvmlProcessInfo_v2_t>() / 8;
const LONG: usize = size_of::<nvmlProcessDetail_v1_t>() / 8;
/// The buffer starts full of this, which is no PID, size or instance id.
const UNWRITTEN: u64 = 0xA5A5_A5A5_A5A5_A5A5;
/// Linux gives out no higher PID.
const MAX_PID: u32 = 1 << 22;

type Fetched = Result<Vec<ProcessInfo>, NvmlError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum List {
    #[strum(serialize = "compute")]
    Compute,
    #[strum(serialize = "graphics")]
    Graphics,
    #[strum(serialize = "MPS")]
    Mps,
}

impl List {
    /// Tries each version of the call in turn, as drivers 470 and 535.98 lack the newer one.
    pub fn fetch(self, device: &Device<'static>) -> Fetched {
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

    /// Whether this error leaves processes unknown. A driver that has no graphics or MPS list has no
    /// such processes to tell of.
    pub fn is_spoilt_by(self, error: &NvmlError) -> bool {
        self == Self::Compute || !matches!(error, NvmlError::NotSupported | NvmlError::FunctionNotFound)
    }
}

/// Records are short if nothing was written beyond `count` short ones. A driver may also have used the
/// rest as scratch space, so otherwise the size is the one under which every record makes sense.
fn decode(words: &[u64], count: usize) -> Fetched {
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
