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
use super::sensors;
use super::traffic::Meter;
use crate::sample::{Gpu, Listing, Memory, MigInstance, Sensors};
use crate::text::Text;
use crate::units::Bytes;

const LIBRARY: &str = "libnvidia-ml.so.1";
/// The driver keeps about 5 MiB for each process.
const UNEXPLAINED: Bytes = Bytes::mib(64);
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
    let nvml = start().map_err(|error| explain(&error))?;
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
    has_only_compute: bool,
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
            has_only_compute: false,
            compute_mode: None,
            seldom_read: None,
        }
    }

    /// Work that no reading should wait for.
    pub fn between_readings(&mut self) {
        if let (Some(device), Some(meter)) = (&self.device, &mut self.meter) {
            meter.measure(device);
        }
    }

    pub fn read(&mut self) -> Gpu {
        self.try_read().unwrap_or_else(|error| {
            let error = match error {
                NvmlError::GpuLost => "the GPU is lost: it has fallen off the bus".into(),
                other => other.to_string().into(),
            };
            Gpu { error: Some(error), sensors: Sensors::default(), ..self.fixed.clone() }
        })
    }

    fn try_read(&mut self) -> Result<Gpu, NvmlError> {
        let device = match &self.device {
            Some(device) => device,
            None => {
                let device = self.nvml.device_by_index(self.fixed.index)?;
                self.fixed.uuid = answer(device.uuid())?.map(Into::into);
                self.fixed.name = answer(device.name())?.map(Into::into);
                self.fixed.minor = answer(device.minor_number())?;
                self.device.insert(device)
            }
        };
        let is_due = self.seldom_read.is_none_or(|then| then.elapsed() >= SELDOM);
        if is_due {
            self.seldom_read = Some(Instant::now());
            self.is_partitioned = answer(device.mig_mode())?.is_some_and(|mode| mode.current == 1);
            if self.meter.is_some() {
                self.compute_mode = answer(device.compute_mode())?;
                self.fixed.sensors = sensors::seldom(device);
                self.fixed.power_limit_mw = answer(device.enforced_power_limit())?;
            }
        }
        let reported = device.memory_info();
        let unified = match &reported {
            Ok(memory) => memory.total == 0,
            Err(error) => matches!(error, NvmlError::NotSupported),
        };
        let utilization = answer(device.utilization_rates())?.map(|rates| rates.gpu);
        let mut gpu = Gpu {
            memory: answer(reported)?.and_then(memory),
            utilization,
            temperature: answer(device.temperature(TemperatureSensor::Gpu))?,
            power_mw: answer(device.power_usage())?,
            sensors: sensors::read(device, &self.fixed.sensors, self.meter.as_ref()),
            ..self.fixed.clone()
        };
        // Most servers have only compute processes. While those explain the memory, the other lists can wait.
        let can_skip = self.has_only_compute && !is_due;
        gpu.listings = listings(device, !can_skip)?.map(|(found, has_others)| {
            self.has_only_compute = !has_others;
            found
        });
        if can_skip && gpu.unattributed().is_none_or(|size| size > UNEXPLAINED) {
            let all = listings(device, true)?;
            self.has_only_compute = false;
            gpu.listings = all.map(|(found, _)| found);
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
            Some(ComputeMode::ExclusiveProcess) => gpu.listings().iter().any(|listing| listing.compute),
            _ => false,
        };
        Ok(gpu)
    }
}

/// One failed query costs one field. Only an error that condemns the whole GPU is passed on.
fn answer<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired | NvmlError::IrqIssue)) => Err(error),
        other => Ok(other.ok()),
    }
}

fn memory(info: nvml_wrapper::struct_wrappers::device::MemoryInfo) -> Option<Memory> {
    (info.total > 0).then_some(Memory {
        total: Bytes(info.total),
        used: Bytes(info.used),
        free: Bytes(info.free),
    })
}

/// The compute list, with the MPS and graphics lists if `all`; and whether those two had anything.
fn listings(device: &Device<'static>, all: bool) -> Result<Option<(Vec<Listing>, bool)>, NvmlError> {
    let fetch = |list: List| answer(list.fetch(device));
    let Some(compute) = fetch(List::Compute)? else { return Ok(None) };
    let (mps, graphics) = if all { (fetch(List::Mps)?, fetch(List::Graphics)?) } else { (None, None) };
    let has_others = mps.iter().chain(&graphics).any(|list| !list.is_empty());

    let mut merged = std::collections::BTreeMap::new();
    let compute = compute.into_iter().chain(mps.into_iter().flatten()).map(|process| (process, true));
    for (process, is_compute) in compute.chain(graphics.into_iter().flatten().map(|process| (process, false)))
    {
        let listing: &mut Listing = merged.entry(process.pid).or_default();
        listing.pid = process.pid;
        listing.compute |= is_compute;
        listing.graphics |= !is_compute;
        // Each list gives the process's whole use, so the figures are not added.
        if let UsedGpuMemory::Used(used) = process.used_gpu_memory {
            listing.used = listing.used.max(Some(Bytes(used)));
        }
    }
    Ok(Some((merged.into_values().collect(), has_others)))
}

fn read_instances(device: &Device<'static>, gpu: &mut Gpu) -> Result<(), NvmlError> {
    for index in 0..answer(device.mig_device_count())?.unwrap_or(0).min(64) {
        let Some(instance) = answer(device.mig_device_by_index(index))? else { continue };
        let uuid = answer(instance.uuid())?.map(Text::from);
        for listing in listings(&instance, true)?.into_iter().flat_map(|(found, _)| found) {
            let all = gpu.listings.get_or_insert_default();
            // A privileged caller sees the process in the card's list as well.
            all.retain(|other| other.pid != listing.pid || other.mig_uuid.is_some());
            all.push(Listing { mig_uuid: uuid.clone(), ..listing });
        }
        let name = answer(instance.name())?.map(Into::into);
        gpu.mig.push(MigInstance {
            index,
            uuid,
            name,
            memory: answer(instance.memory_info())?.and_then(memory),
        });
    }
    Ok(())
}
