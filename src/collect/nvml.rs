//! The NVML calls. Any of them can block for ever, so `driver` runs them on threads of their own.
//!
//! None creates a CUDA context or changes a setting.

use std::ffi::OsStr;
use std::time::{Duration, Instant};

use nvml_wrapper::enum_wrappers::device::{ComputeMode, TemperatureSensor};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::activity::Activity;
use super::lists::List;
use super::traffic::Meter;
use super::{fallbacks, sensors};
use crate::debug_log;
use crate::sample::{Gpu, ListError, Listing, Memory, MigInstance, Pid, Sensors};
use crate::text::Text;
use crate::units::Bytes;

const LIBRARY: &str = "libnvidia-ml.so.1";
/// The driver keeps about 5 MiB for each process.
const UNEXPLAINED: Bytes = Bytes::mib(64);
const ALL_LISTS: [List; 3] = [List::Compute, List::Mps, List::Graphics];
const SELDOM: Duration = Duration::from_secs(10);

pub struct Library {
    pub nvml: &'static Nvml,
    pub count: u32,
    pub driver: Option<Text>,
    pub cuda: Option<Text>,
}

/// It is never shut down: a thread that is stuck in a call may hold it until the process ends.
pub fn start() -> Result<&'static Nvml, NvmlError> {
    Ok(Box::leak(Box::new(Nvml::builder().lib_path(OsStr::new(LIBRARY)).init()?)))
}

/// `13.0`.
pub fn cuda_version(nvml: &Nvml) -> Option<String> {
    nvml.sys_cuda_driver_version().ok().map(|version| format!("{}.{}", version / 1000, version % 1000 / 10))
}

/// The error names the cause and the remedy.
pub fn load() -> Result<Library, String> {
    let nvml = start()
        .inspect_err(|error| log::debug!("the driver did not start: {error}"))
        .map_err(|error| explain(&error))?;
    Ok(Library {
        nvml,
        count: nvml.device_count().map_err(|error| explain(&error))?,
        driver: nvml.sys_driver_version().ok().map(Into::into),
        cuda: cuda_version(nvml).map(Into::into),
    })
}

fn explain(error: &NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => format!(
            "the NVIDIA driver's library, {LIBRARY}, cannot be loaded. Install the driver, start the \
             container with --gpus all, or add the library's directory to LD_LIBRARY_PATH"
        ),
        NvmlError::LibRmVersionMismatch => "the NVIDIA driver's library and kernel module have a version \
             mismatch, as they do after an upgrade. Reboot, or reload the nvidia module"
            .into(),
        NvmlError::DriverNotLoaded => {
            "the NVIDIA kernel module is not loaded. Run `sudo modprobe nvidia`, or reinstall the driver".into()
        }
        NvmlError::NoPermission => {
            "this user may not open the GPUs. Check the permissions of /dev/nvidiactl, or ask your scheduler for a GPU".into()
        }
        other => format!("the NVIDIA driver did not start ({other}). Look for NVRM in `dmesg`"),
    }
}

/// Reads one GPU, and remembers what does not change.
pub struct Reader {
    nvml: &'static Nvml,
    device: Option<Device<'static>>,
    fixed: Gpu,
    /// `None` when the lesser sensors are not wanted.
    meter: Option<Meter>,
    activity: Activity,
    is_partitioned: bool,
    /// The PIDs at the last reading of every list, if the compute list then had them all to itself.
    only_compute: Option<Vec<Pid>>,
    compute_mode: Option<ComputeMode>,
    /// When the sensors that seldom change were last read.
    seldom_read: Option<Instant>,
}

impl Reader {
    pub fn new(nvml: &'static Nvml, index: u32, sensors: bool) -> Self {
        Self {
            nvml,
            device: None,
            fixed: Gpu { index, ..Gpu::default() },
            meter: sensors.then(Meter::new),
            activity: Activity::default(),
            is_partitioned: false,
            only_compute: None,
            compute_mode: None,
            seldom_read: None,
        }
    }

    /// Work that no reading should wait for.
    pub fn between_readings(&mut self) {
        if let (Some(device), Some(meter)) = (&self.device, &mut self.meter) {
            meter.measure(self.fixed.index, device);
        }
    }

    pub fn read(&mut self) -> Gpu {
        self.try_read().unwrap_or_else(|error| {
            let is_forbidden = is_refusal(&error);
            let error = match error {
                NvmlError::GpuLost => "the GPU is lost: it has fallen off the bus".into(),
                _ if is_forbidden => "access is not permitted to this user".into(),
                other => other.to_string().into(),
            };
            Gpu { error: Some(error), is_forbidden, sensors: Sensors::default(), ..self.fixed.clone() }
        })
    }

    fn try_read(&mut self) -> Result<Gpu, NvmlError> {
        let index = self.fixed.index;
        let device = match &self.device {
            Some(device) => device,
            None => {
                let device = logged(index, "handle", self.nvml.device_by_index(index))?;
                self.fixed.uuid = answer(index, "uuid", device.uuid())?.map(Into::into);
                self.fixed.name = answer(index, "name", device.name())?.map(Into::into);
                self.fixed.minor = answer(index, "minor_number", device.minor_number())?;
                self.device.insert(device)
            }
        };
        let is_due = self.seldom_read.is_none_or(|then| then.elapsed() >= SELDOM);
        if is_due {
            self.seldom_read = Some(Instant::now());
            self.is_partitioned =
                answer(index, "mig_mode", device.mig_mode())?.is_some_and(|mode| mode.current == 1);
            self.fixed.sensors = sensors::seldom(index, device, self.meter.is_some());
            if self.meter.is_some() {
                self.compute_mode = answer(index, "compute_mode", device.compute_mode())?;
                self.fixed.power_limit_mw =
                    answer(index, "enforced_power_limit", device.enforced_power_limit())?;
            }
        }
        let reported = fallbacks::memory(device);
        let unified = match &reported {
            Ok((memory, _)) => memory.total == Bytes::ZERO,
            Err(error) => matches!(error, NvmlError::NotSupported),
        };
        let utilization = answer(index, "utilization_rates", device.utilization_rates())?;
        let mut gpu = Gpu {
            memory: answer(index, "memory", reported)?.and_then(memory),
            utilization: utilization.map(|rates| rates.gpu),
            temperature: answer(index, "temperature", device.temperature(TemperatureSensor::Gpu))?,
            power_mw: answer(index, "power_usage", device.power_usage())?,
            sensors: sensors::read(index, device, &self.fixed.sensors, self.meter.as_ref()),
            ..self.fixed.clone()
        };
        // Most servers have only compute processes. While the same ones explain the memory, the other
        // lists can wait. A new one may be a client of MPS, which only that list tells.
        let pids = |gpu: &Gpu| gpu.listings().iter().map(|listing| listing.pid).collect::<Vec<_>>();
        let mut can_skip = self.only_compute.is_some() && !is_due;
        if can_skip {
            (gpu.listings, gpu.list_error) = listings(index, device, &[List::Compute])?;
            can_skip = self.only_compute == Some(pids(&gpu))
                && gpu.unattributed().is_some_and(|size| size <= UNEXPLAINED);
        }
        if !can_skip {
            (gpu.listings, gpu.list_error) = listings(index, device, &ALL_LISTS)?;
            let has_others = gpu.listings().iter().any(|listing| listing.graphics || listing.mps);
            self.only_compute = (gpu.list_error.is_none() && !has_others).then(|| pids(&gpu));
        }
        if self.is_partitioned {
            read_instances(device, &mut gpu)?;
        } else {
            gpu.unified = unified;
            self.activity.fill(device, &mut gpu);
        }
        gpu.is_closed = match self.compute_mode {
            _ if self.is_partitioned => gpu.mig.is_empty(),
            Some(ComputeMode::Prohibited) => true,
            // With no list, only the memory tells whether the one place is taken.
            Some(ComputeMode::ExclusiveProcess) if gpu.listings.is_none() => {
                gpu.memory.is_none_or(|memory| memory.used > UNEXPLAINED)
            }
            Some(ComputeMode::ExclusiveProcess) => gpu.listings().iter().any(|listing| listing.compute),
            _ => false,
        };
        Ok(gpu)
    }
}

/// Notes a failed call in the debug log.
pub fn logged<T>(gpu: u32, call: &str, result: Result<T, NvmlError>) -> Result<T, NvmlError> {
    result.inspect_err(|error| debug_log::once(module_path!(), format_args!("GPU {gpu}: {call}: {error}")))
}

/// A device cgroup's refusal may come as either.
fn is_refusal(error: &NvmlError) -> bool {
    matches!(error, NvmlError::NoPermission | NvmlError::OperatingSystem)
}

fn condemns(error: &NvmlError) -> bool {
    matches!(error, NvmlError::GpuLost | NvmlError::ResetRequired | NvmlError::IrqIssue)
}

/// One failed query costs one field. Only an error that condemns the whole GPU is passed on.
fn answer<T>(gpu: u32, call: &str, result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match logged(gpu, call, result) {
        Err(error) if condemns(&error) => Err(error),
        other => Ok(other.ok()),
    }
}

fn memory((memory, _reserve): (Memory, Option<Bytes>)) -> Option<Memory> {
    (memory.total > Bytes::ZERO).then_some(memory)
}

fn list_error(list: List, error: &NvmlError) -> ListError {
    let (verdict, is_fault) = match error {
        _ if is_refusal(error) => ("is not permitted to this user".into(), false),
        NvmlError::NotSupported => ("is not supported here".into(), false),
        NvmlError::FunctionNotFound => ("needs driver 470 or later".into(), false),
        other => (format!("failed ({other})"), true),
    };
    ListError { reason: format!("the driver's {list} list {verdict}").into(), is_fault }
}

/// One entry for each process in these lists, or none without the compute list; and the first failure.
fn listings(
    gpu: u32,
    device: &Device<'static>,
    lists: &[List],
) -> Result<(Option<Vec<Listing>>, Option<ListError>), NvmlError> {
    let (mut merged, mut failure) = (std::collections::BTreeMap::<Pid, Listing>::new(), None);
    for &list in lists {
        let processes = match logged(gpu, &format!("{list} list"), list.fetch(device)) {
            Ok(processes) => processes,
            Err(error) if condemns(&error) => return Err(error),
            Err(error) if list == List::Compute => return Ok((None, Some(list_error(list, &error)))),
            Err(error) => {
                if list == List::Mps && !matches!(error, NvmlError::NotSupported) {
                    merged.values_mut().for_each(|listing| listing.mps = true);
                }
                failure = failure.or(list.is_spoilt_by(&error).then(|| list_error(list, &error)));
                continue;
            }
        };
        for process in processes {
            let listing = merged.entry(process.pid).or_default();
            listing.pid = process.pid;
            listing.compute |= list != List::Graphics;
            listing.graphics |= list == List::Graphics;
            listing.mps |= list == List::Mps;
            // Each list gives the process's whole use, so the figures are not added.
            if let UsedGpuMemory::Used(used) = process.used_gpu_memory {
                listing.used = listing.used.max(Some(Bytes(used)));
            }
        }
    }
    Ok((Some(merged.into_values().collect()), failure))
}

fn read_instances(device: &Device<'static>, gpu: &mut Gpu) -> Result<(), NvmlError> {
    // Every process is in an instance, and most users are refused the card's own list.
    let card_error = gpu.list_error.take();
    for index in 0..answer(gpu.index, "mig_device_count", device.mig_device_count())?.unwrap_or(0).min(64) {
        let Some(instance) = answer(gpu.index, "mig_device_by_index", device.mig_device_by_index(index))?
        else {
            continue;
        };
        let uuid = answer(gpu.index, "uuid", instance.uuid())?.map(Text::from);
        let (found, error) = listings(gpu.index, &instance, &ALL_LISTS)?;
        gpu.list_error = gpu.list_error.take().or(error);
        if let Some(found) = found {
            let all = gpu.listings.get_or_insert_default();
            // A privileged caller sees the process in the card's list as well.
            all.retain(|other| other.mig_uuid.is_some() || found.iter().all(|own| own.pid != other.pid));
            all.extend(found.into_iter().map(|listing| Listing { mig_uuid: uuid.clone(), ..listing }));
        }
        let name = answer(gpu.index, "name", instance.name())?.map(Into::into);
        let memory = answer(gpu.index, "memory", fallbacks::memory(&instance))?.and_then(memory);
        gpu.mig.push(MigInstance { index, uuid, name, memory });
    }
    if gpu.mig.is_empty() {
        gpu.list_error = card_error;
    }
    Ok(())
}
