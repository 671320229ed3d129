//! `pick`: the freest GPUs, as a value for `CUDA_VISIBLE_DEVICES`.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::args::{Options, Pick};
use super::{Done, Failure, print, print_json, sleep_while_read};
use crate::monitor::model::visible::{self, Unclear};
use crate::monitor::sample::{Gpu, Sample};
use crate::monitor::source::local::{Collector, Setup};
use crate::monitor::source::{Scan, Source, ticks};
use crate::monitor::text::{self, Text, agree, count};
use crate::monitor::units::Bytes;

/// A GPU or a MIG instance that a job could use. Its serialised form is part of the JSON contract.
#[derive(Serialize)]
struct Device {
    /// What stands for it in `CUDA_VISIBLE_DEVICES`.
    id: String,
    index: u32,
    uuid: Option<Text>,
    free: Option<Bytes>,
    utilization: Option<u32>,
}

impl Device {
    /// One that gives no figure will do only when no size is asked for.
    fn has_room(&self, least: Option<Bytes>) -> bool {
        least.is_none_or(|least| self.free.is_some_and(|free| free >= least))
    }
}

#[derive(Serialize)]
pub struct Choice {
    pub cuda_visible_devices: String,
    devices: Vec<Device>,
}

impl Choice {
    /// Greater is better: by what its fullest device has free, and then by how idle they are.
    pub fn room(&self) -> impl Ord + use<> {
        let busy = self.devices.iter().map(|device| device.utilization.unwrap_or(u32::MAX)).max();
        (self.devices.last().and_then(|device| device.free), Reverse(busy))
    }
}

pub struct Shortage {
    pub message: String,
    /// No wait can end it.
    pub is_hopeless: bool,
}

pub fn pick(options: &Options, request: &Pick) -> Done {
    let mut collector = Collector::start(Setup { peeks: false, traces: false, ..options.setup() })?;
    let deadline = request.wait.flatten().map(|limit| Instant::now() + limit);
    let left = || deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
    for () in ticks(options.pace(), |rest| sleep_while_read(rest.min(left()))) {
        let Ok(sample) = collector.sample(Scan::Routine);
        match choose(&sample, request) {
            Ok(choice) if options.json => return print_json(&choice),
            Ok(choice) => return print(&(choice.cuda_visible_devices + "\n")),
            Err(shortage) if request.wait.is_none() || shortage.is_hopeless || left().is_zero() => {
                return Err(Failure::Failed(shortage.message));
            }
            Err(_) => {}
        }
    }
    Err(Failure::PipeClosed)
}

pub fn choose(sample: &Sample, request: &Pick) -> Result<Choice, Shortage> {
    let variable = sample.host.visible_devices.as_ref().filter(|_| !request.all);
    let gpus = &match variable {
        Some(list) => visible::gpus(sample).map_err(|why| unclear(list, why))?,
        None => sample.gpus.clone(),
    };
    let wanted = usize::from(request.number.or(request.count).unwrap_or(1));
    let mut devices = freest_first(gpus, request.uuid || !indices_are_cudas(&sample.gpus));
    let roomy = devices.iter().take_while(|device| device.has_room(request.min_free)).count();
    if roomy >= wanted {
        devices.truncate(wanted);
        let ids: Vec<&str> = devices.iter().map(|device| device.id.as_str()).collect();
        return Ok(Choice { cuda_visible_devices: ids.join(","), devices });
    }
    let permitted = || gpus.iter().filter(|gpu| !gpu.is_forbidden);
    // No wait adds a GPU, although one in error may recover, and show its instances.
    let is_hopeless = count_devices(gpus) < wanted && permitted().all(|gpu| gpu.error.is_none());
    let mut message = shortage(request, wanted, gpus, &devices, roomy);
    if let Some(list) = variable.filter(|_| count_devices(gpus) < count_devices(&sample.gpus)) {
        message += &format!(". Only those of CUDA_VISIBLE_DEVICES={:?} count, unless you add --all", &**list);
    }
    Err(Shortage { message, is_hopeless })
}

/// The GPUs and MIG instances that this user may open.
fn count_devices(gpus: &[Gpu]) -> usize {
    gpus.iter().filter(|gpu| !gpu.is_forbidden).map(|gpu| gpu.mig.len().max(1)).sum()
}

fn unclear(list: &str, why: Unclear) -> Shortage {
    let (reason, remedy) = match why {
        Unclear::UnlikeGpus => {
            ("CUDA orders unlike GPUs by speed".into(), "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, list")
        }
        Unclear::GpuInError(index) => (format!("GPU {index} is in error, and CUDA may not count it"), "List"),
        Unclear::Mig => ("some are in MIG mode".into(), "List"),
    };
    let message = format!(
        "cannot tell which GPUs CUDA_VISIBLE_DEVICES={list:?} means: {reason}. {remedy} the UUIDs that \
         `vramscope -L` prints, or add --all"
    );
    Shortage { message, is_hopeless: !matches!(why, Unclear::GpuInError(_)) }
}

/// CUDA numbers the fastest GPU first and leaves out those that it cannot use. Only among equal,
/// sound GPUs does it follow the bus, as NVML does.
fn indices_are_cudas(gpus: &[Gpu]) -> bool {
    let kind = |gpu: &Gpu| (gpu.name.clone(), gpu.memory.map(|memory| memory.total));
    gpus.iter().all(|gpu| {
        gpu.error.is_none()
            && !gpu.is_closed
            && gpu.mig.is_empty()
            && gpu.name.is_some()
            && kind(gpu) == kind(&gpus[0])
    })
}

fn freest_first(gpus: &[Gpu], by_uuid: bool) -> Vec<Device> {
    let mut devices = Vec::new();
    for gpu in gpus.iter().filter(|gpu| gpu.error.is_none() && !gpu.is_closed) {
        let whole = gpu.mig.is_empty().then_some((&gpu.uuid, gpu.memory));
        for (uuid, memory) in gpu.mig.iter().map(|instance| (&instance.uuid, instance.memory)).chain(whole) {
            let id = if by_uuid { uuid.as_ref().map(Text::to_string) } else { Some(gpu.index.to_string()) };
            devices.extend(id.map(|id| Device {
                id,
                index: gpu.index,
                uuid: uuid.clone(),
                free: memory.map(|memory| memory.free),
                utilization: gpu.utilization,
            }));
        }
    }
    devices.sort_by_key(|device| (Reverse(device.free), device.utilization.unwrap_or(u32::MAX)));
    devices
}

fn shortage(request: &Pick, wanted: usize, gpus: &[Gpu], devices: &[Device], roomy: usize) -> String {
    let mut message = format!("cannot pick {}: ", count(wanted, "GPU"));
    message += &match request.min_free.filter(|_| devices.len() >= wanted) {
        Some(least) => {
            let next = devices[roomy].free.map_or("gives no figure".into(), |free| format!("has {free}"));
            format!("{roomy} {} {least} free, and the next {next}", agree(roomy, "has", "have"))
        }
        None => format!("{} {} usable", devices.len(), agree(devices.len(), "is", "are")),
    };
    for (is_forbidden, state) in [(false, "in error"), (true, "not permitted to this user")] {
        let unusable = gpus.iter().filter(|gpu| gpu.error.is_some() && gpu.is_forbidden == is_forbidden);
        let indices: Vec<u32> = unusable.map(|gpu| gpu.index).collect();
        if !indices.is_empty() {
            message += &format!("; {} {} {state}", text::gpus(&indices), agree(indices.len(), "is", "are"));
        }
    }
    let could_wait = request.wait.is_none() && devices.len() >= wanted;
    let remedy = if could_wait { "add --wait" } else { "see `vramscope doctor`" };
    format!("{message}. Ask for less, or {remedy}")
}
