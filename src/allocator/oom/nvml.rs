//! Asks the driver who is on a GPU. The monitor's wrapper is not part of a build for jobs, so this loads
//! the four calls itself. The library counts its users, so a job's own use of it is left alone.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_uint, c_void};

use uuid::Uuid;

use crate::allocator::loader::symbol;

const NVML: &str = "libnvidia-ml.so.1";
const MOST_PROCESSES: usize = 1024;
/// In words of eight bytes. Drivers 535.43 to 535.86 write the longer record.
const RECORD_SIZES: [usize; 2] = [3, 4];
const MAX_PID: u32 = 1 << 22;

pub struct GpuProcesses {
    /// With its prefix, `GPU-` or `MIG-`.
    pub uuid: String,
    /// Each PID with what the driver charges it. `None` if it gives no list, or no figures in it.
    pub processes: Option<Vec<(u32, u64)>>,
}

pub fn list(device: Uuid) -> GpuProcesses {
    ask(device).unwrap_or_else(|| GpuProcesses { uuid: format!("GPU-{device}"), processes: None })
}

fn ask(device: Uuid) -> Option<GpuProcesses> {
    type Plain = unsafe extern "C" fn() -> c_int;
    type Find = unsafe extern "C" fn(*const c_char, *mut *mut c_void) -> c_int;
    type List = unsafe extern "C" fn(*mut c_void, *mut c_uint, *mut u64) -> c_int;
    // SAFETY: the types are those of `nvml.h`, the library is never closed, and the buffer has room for
    // `count` of the longer record.
    unsafe {
        let init: Plain = symbol(NVML, 0, c"nvmlInit_v2")?;
        let shutdown: Plain = symbol(NVML, 0, c"nvmlShutdown")?;
        let find: Find = symbol(NVML, 0, c"nvmlDeviceGetHandleByUUID")?;
        let list: List = symbol(NVML, 0, c"nvmlDeviceGetComputeRunningProcesses_v2")?;
        if init() != 0 {
            return None;
        }
        let mut handle = std::ptr::null_mut();
        let mut names = ["GPU", "MIG"].into_iter().map(|prefix| format!("{prefix}-{device}"));
        let uuid =
            names.find(|name| CString::new(&**name).is_ok_and(|name| find(name.as_ptr(), &mut handle) == 0));
        let (mut count, mut words) = (MOST_PROCESSES as c_uint, vec![0; MOST_PROCESSES * RECORD_SIZES[1]]);
        let is_listed = uuid.is_some() && list(handle, &mut count, words.as_mut_ptr()) == 0;
        shutdown();
        Some(GpuProcesses { uuid: uuid?, processes: records(&words, count as usize).filter(|_| is_listed) })
    }
}

fn records(words: &[u64], count: usize) -> Option<Vec<(u32, u64)>> {
    RECORD_SIZES.into_iter().find_map(|size| {
        let records = words.chunks_exact(size).take(count).map(|record| (record[0] as u32, record[1]));
        records
            .map(|(pid, used)| ((1..=MAX_PID).contains(&pid) && used != u64::MAX).then_some((pid, used)))
            .collect()
    })
}
