//! Turns one GPU's readings from `nvml` into a sample's `Gpu`, and spares the driver those that seldom change.
//!
//! Any reading can block for ever, so `driver` runs each `GpuReader` on a thread of its own. The lesser readings
//! are left to `sensors`.

use std::collections::BTreeMap;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use super::sensors::{self, Meter, SmShares};
use crate::monitor::nvml::{self, ComputeMode, Device, Library, List, Listed, NvmlError, Reading, optional};
use crate::monitor::sample::{Gpu, ListError, Listing, MigInstance, Pid, Sensors};
use crate::monitor::units::Bytes;

/// The driver keeps about 5 MiB for each process.
const UNEXPLAINED: Bytes = Bytes::mib(64);
const SELDOM: Duration = Duration::from_secs(10);

/// Reads one GPU, and remembers what does not change.
pub struct GpuReader {
    library: Library,
    device: Option<Device>,
    fixed: Gpu,
    /// `None` when the lesser sensors are not wanted.
    meter: Option<Meter>,
    shares: SmShares,
    is_partitioned: bool,
    /// The PIDs at the last reading of every list, if the compute list then had them all to itself.
    only_compute: Option<Vec<Pid>>,
    compute_mode: Option<ComputeMode>,
    /// When the sensors that seldom change were last read.
    seldom_read: Option<Instant>,
    /// Takes the first reading as soon as it has its memory and processes.
    first_lists: Option<Sender<Gpu>>,
}

impl GpuReader {
    pub fn new(library: Library, index: u32, sensors: bool, first_lists: Sender<Gpu>) -> Self {
        Self {
            library,
            device: None,
            fixed: Gpu { index, ..Gpu::default() },
            meter: sensors.then(Meter::default),
            shares: SmShares::default(),
            is_partitioned: false,
            only_compute: None,
            compute_mode: None,
            seldom_read: None,
            first_lists: Some(first_lists),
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
            let is_forbidden = nvml::is_refusal(&error);
            let error = match error {
                NvmlError::GpuLost => "the GPU is lost: it has fallen off the bus".into(),
                _ if is_forbidden => "access is not permitted to this user".into(),
                other => other.to_string().into(),
            };
            Gpu { error: Some(error), is_forbidden, sensors: Sensors::default(), ..self.fixed.clone() }
        })
    }

    fn try_read(&mut self) -> Reading<Gpu> {
        let first_lists = self.first_lists.take();
        let device = match &self.device {
            Some(device) => device,
            None => {
                let device = self.library.device(self.fixed.index)?;
                self.fixed.uuid = optional(device.uuid())?.map(Into::into);
                self.fixed.name = optional(device.name())?.map(Into::into);
                self.fixed.minor = optional(device.minor_number())?;
                self.device.insert(device)
            }
        };
        let is_due = self.seldom_read.is_none_or(|then| then.elapsed() >= SELDOM);
        if is_due {
            self.is_partitioned = optional(device.is_mig())? == Some(true);
        }
        let reported = device.memory();
        let unified = matches!(reported, Err(NvmlError::NotSupported));
        let mut gpu = Gpu { memory: optional(reported)?.map(|(memory, _)| memory), ..self.fixed.clone() };
        // Most servers have only compute processes. While the same ones explain the memory, the other
        // lists can wait. A new one may be a client of MPS, which only that list tells.
        let pids = |gpu: &Gpu| gpu.listings().iter().map(|listing| listing.pid).collect::<Vec<_>>();
        let mut listed = Listed::default().read(device, &[List::Compute]);
        fill(&mut gpu, &listed);
        let is_explained = gpu.unattributed().is_some_and(|size| size <= UNEXPLAINED);
        if is_due || !is_explained || self.only_compute != Some(pids(&gpu)) {
            listed = with_other_lists(listed, device);
            fill(&mut gpu, &listed);
            let has_others = gpu.listings().iter().any(|listing| listing.graphics || listing.mps);
            self.only_compute = (gpu.list_error.is_none() && !has_others).then(|| pids(&gpu));
        }
        if self.is_partitioned {
            listed = read_instances(device, listed, &mut gpu)?;
        }
        if let Some((_, error)) = listed.errors.into_iter().find(|(_, error)| nvml::is_fatal(error)) {
            return Err(error);
        }
        gpu.unified = unified && !self.is_partitioned;
        if let Some(first_lists) = first_lists {
            // Nobody may be waiting any more.
            let _ = first_lists.send(gpu.clone());
        }

        // The first readings cost least in this order.
        gpu.power_mw = optional(device.power_usage())?;
        gpu.temperature = optional(device.temperature(nvml::TemperatureSensor::Gpu))?;
        gpu.utilization = optional(device.utilization_rates())?.map(|rates| rates.gpu);
        if is_due {
            self.seldom_read = Some(Instant::now());
            self.fixed.sensors = sensors::seldom(device, self.meter.is_some());
            if self.meter.is_some() {
                self.compute_mode = optional(device.compute_mode())?;
                self.fixed.power_limit_mw = optional(device.enforced_power_limit())?;
            }
        }
        gpu.power_limit_mw = self.fixed.power_limit_mw;
        gpu.sensors = sensors::read(device, &self.fixed.sensors, self.meter.as_ref());
        if !self.is_partitioned {
            self.shares.fill(device, &mut gpu);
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

fn with_other_lists(listed: Listed, device: &Device) -> Listed {
    if listed.has_compute { listed.read(device, &[List::Mps, List::Graphics]) } else { listed }
}

fn read_instances(device: &Device, card: Listed, gpu: &mut Gpu) -> Reading<Listed> {
    let mut inside = Vec::new();
    for (index, instance) in device.instances()? {
        let [uuid, name] =
            [optional(instance.uuid())?, optional(instance.name())?].map(|text| text.map(Into::into));
        let memory = optional(instance.memory())?.map(|(memory, _)| memory);
        gpu.mig.push(MigInstance { index, uuid, name, memory });
        inside.push(with_other_lists(Listed::default().read(&instance, &[List::Compute]), &instance));
    }
    let listed = card.with_instances(inside.into_iter());
    fill(gpu, &listed);
    Ok(listed)
}

/// Sets the GPU's listings, one for each process and MIG instance, and why there may be more.
fn fill(gpu: &mut Gpu, listed: &Listed) {
    let hides_clients = |(list, error): &_| *list == List::Mps && !matches!(error, NvmlError::NotSupported);
    let mut merged = BTreeMap::<_, Listing>::new();
    for process in &listed.processes {
        let is_in = |list| process.lists.contains(&list);
        let listing = merged.entry((process.instance, process.pid)).or_default();
        (listing.pid, listing.used) = (process.pid, listing.used.max(process.used));
        listing.compute |= is_in(List::Compute) || is_in(List::Mps);
        listing.graphics |= is_in(List::Graphics);
        listing.mps |= is_in(List::Mps) || (listing.compute && listed.errors.iter().any(hides_clients));
        listing.mig_uuid = process.instance.and_then(|place| gpu.mig[place].uuid.clone());
    }
    gpu.listings = listed.has_compute.then(|| merged.into_values().collect());
    gpu.list_error = listed.error().map(|(list, error)| {
        let (verdict, is_fault) = match error {
            _ if nvml::is_refusal(error) => ("is not permitted to this user".into(), false),
            NvmlError::NotSupported => ("is not supported here".into(), false),
            NvmlError::FunctionNotFound => ("needs driver 470 or later".into(), false),
            other => (format!("failed ({other})"), true),
        };
        ListError { reason: format!("the driver's {list} list {verdict}").into(), is_fault }
    });
}
