//! Chooses the freest GPUs among those that a CUDA program would get under the monitor's `CUDA_VISIBLE_DEVICES`.
//!
//! An index there is CUDA's, not NVML's: it counts only the GPUs that the process may open, and by default
//! puts the fastest first. The list ends at its first entry that names nothing.

use std::cmp::Reverse;

use itertools::Itertools;
use serde::Serialize;

use super::split;
use crate::monitor::sample::{Gpu, Process, Sample};
use crate::monitor::text::{self, Text, agree, count};
use crate::monitor::units::Bytes;

#[derive(Clone, Copy)]
pub struct Wanted {
    pub count: usize,
    pub min_free: Option<Bytes>,
    /// Name them by UUID even where indices would do.
    pub uuid: bool,
    /// Ignore `CUDA_VISIBLE_DEVICES`.
    pub all: bool,
    /// The caller will try again after a shortage.
    pub waits: bool,
}

/// A GPU or a MIG instance that a job could use. Its serialised form is part of the JSON contract.
#[derive(Serialize)]
struct Candidate {
    /// What stands for it in `CUDA_VISIBLE_DEVICES`.
    id: String,
    index: u32,
    uuid: Option<Text>,
    free: Option<Bytes>,
    /// `free` is the system memory that is available.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unified: bool,
    utilization: Option<u32>,
}

#[derive(Serialize)]
pub struct Choice {
    pub cuda_visible_devices: String,
    devices: Vec<Candidate>,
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

pub fn choose(sample: &Sample, wanted: Wanted) -> Result<Choice, Shortage> {
    let variable = sample.host.visible_devices.as_ref().filter(|_| !wanted.all);
    let gpus = &match variable {
        Some(list) => visible(sample, list).map_err(|why| unclear(list, why))?,
        None => sample.gpus.clone(),
    };
    // The job may have another CUDA_DEVICE_ORDER than ours, and may not count a GPU that is closed to it.
    let has_safe_indices = check_order(&Vec::from_iter(&sample.gpus), sample.gpus.len(), false).is_ok()
        && !sample.gpus.iter().any(|gpu| gpu.is_closed);
    let mut devices = freest_first(sample, gpus, wanted.uuid || !has_safe_indices);
    // `None` is less than any size, so a device that gives no figure will do only when no size is asked for.
    let roomy = devices.iter().take_while(|device| device.free >= wanted.min_free).count();
    if roomy >= wanted.count {
        devices.truncate(wanted.count);
        return Ok(Choice { cuda_visible_devices: devices.iter().map(|each| &each.id).join(","), devices });
    }
    let permitted = || gpus.iter().filter(|gpu| !gpu.is_forbidden);
    // No wait adds a GPU, although one in error may recover, and show its instances.
    let is_hopeless = count_devices(gpus) < wanted.count && permitted().all(|gpu| gpu.error.is_none());
    let mut message = shortage(wanted, gpus, &devices, roomy);
    if let Some(list) = variable.filter(|_| count_devices(gpus) < count_devices(&sample.gpus)) {
        message += &format!(". Only those of CUDA_VISIBLE_DEVICES={:?} count, unless you add --all", &**list);
    }
    let short = devices.iter().skip(roomy).take(wanted.count - roomy);
    message.extend(
        wanted
            .min_free
            .and_then(|least| short.filter_map(|it| cache_that_would_do(sample, it, least)).next()),
    );
    Err(Shortage { message, is_hopeless })
}

/// A sentence on the attached jobs' releasable cache, if the device would have enough with that.
fn cache_that_would_do(sample: &Sample, device: &Candidate, least: Bytes) -> Option<String> {
    let releasable = |process: &Process| {
        let split = split::of(process, device.uuid.as_ref()).ok().filter(|split| !split.is_silent())?;
        (split.releasable >= Bytes::mib(64)).then_some((
            process.pid,
            split.releasable,
            split.releasable_exact,
        ))
    };
    let (pids, sizes, are_exact): (Vec<_>, Vec<_>, Vec<_>) =
        sample.processes.values().filter_map(releasable).multiunzip();
    let (cache, bound) =
        (sizes.into_iter().sum::<Bytes>(), if are_exact.contains(&false) { "up to " } else { "" });
    (device.free? + cache >= least).then(|| {
        format!(
            ". On GPU {}, {bound}{cache} more is releasable cache of {}: `vramscope empty-cache {}` returns it, and jobs under \
             `vramscope run --share` borrow it from each other",
            device.index,
            text::list(&pids),
            pids.iter().join(" ")
        )
    })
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

fn freest_first(sample: &Sample, gpus: &[Gpu], by_uuid: bool) -> Vec<Candidate> {
    let mut devices = Vec::new();
    for gpu in gpus.iter().filter(|gpu| gpu.error.is_none() && !gpu.is_closed) {
        let whole = gpu.mig.is_empty().then_some((&gpu.uuid, gpu.memory.or(sample.shared_memory(gpu))));
        for (uuid, memory) in gpu.mig.iter().map(|instance| (&instance.uuid, instance.memory)).chain(whole) {
            let id = if by_uuid { uuid.as_ref().map(Text::to_string) } else { Some(gpu.index.to_string()) };
            devices.extend(id.map(|id| Candidate {
                id,
                index: gpu.index,
                uuid: uuid.clone(),
                free: memory.map(|memory| memory.free),
                unified: gpu.unified,
                utilization: gpu.utilization,
            }));
        }
    }
    devices.sort_by_key(|device| (Reverse(device.free), device.utilization.unwrap_or(u32::MAX)));
    devices
}

fn shortage(wanted: Wanted, gpus: &[Gpu], devices: &[Candidate], roomy: usize) -> String {
    let mut message = format!("cannot pick {}: ", count(wanted.count, "GPU"));
    message += &match wanted.min_free.filter(|_| devices.len() >= wanted.count) {
        Some(least) => {
            let whose = if devices[roomy].unified { " of system memory" } else { "" };
            let next =
                devices[roomy].free.map_or("gives no figure".into(), |free| format!("has {free}{whose}"));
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
    let could_wait = !wanted.waits && devices.len() >= wanted.count;
    let remedy = if could_wait { "add --wait" } else { "see `vramscope doctor`" };
    format!("{message}. Ask for less, or {remedy}")
}

/// Why the indices in the variable cannot be matched to GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Unclear {
    UnlikeGpus,
    /// CUDA may or may not count this GPU.
    GpuInError(u32),
    Mig,
}

enum Named<'a> {
    Index(usize),
    /// A GPU, or one MIG instance of it.
    Device(&'a Gpu, Option<&'a Text>),
}

/// The visible GPUs, each with only its visible MIG instances.
fn visible(sample: &Sample, list: &str) -> Result<Vec<Gpu>, Unclear> {
    let permitted: Vec<&Gpu> = sample.gpus.iter().filter(|gpu| !gpu.is_forbidden).collect();
    let mut indices = Vec::new();
    let mut devices = Vec::new();
    for text in list.split(',').map(str::trim) {
        match entry(&permitted, text)? {
            Some(Named::Index(index)) => indices.push(index),
            Some(Named::Device(gpu, instance)) => devices.push((gpu.index, instance)),
            None => break,
        }
    }
    indices = indices.into_iter().sorted().dedup().collect();
    // The order does not matter to a list that has them all.
    if let Some(&last) = indices.last().filter(|_| indices.len() < permitted.len()) {
        check_order(&permitted, last + 1, sample.host.device_order.as_deref() == Some("PCI_BUS_ID"))?;
    }
    devices.extend(indices.into_iter().map(|index| (permitted[index].index, None)));

    let narrowed = |gpu: &Gpu| {
        let is_named = |instance: Option<&Text>| devices.contains(&(gpu.index, instance));
        let mig = gpu.mig.iter().filter(|instance| is_named(None) || is_named(instance.uuid.as_ref()));
        let mig: Vec<_> = mig.cloned().collect();
        (is_named(None) || !mig.is_empty()).then(|| Gpu { mig, ..gpu.clone() })
    };
    Ok(permitted.into_iter().filter_map(narrowed).collect())
}

fn entry<'a>(permitted: &[&'a Gpu], text: &str) -> Result<Option<Named<'a>>, Unclear> {
    if text.starts_with("MIG-GPU-") {
        // The old form names an instance by numbers that a sample does not have.
        return Err(Unclear::Mig);
    }
    if !text.starts_with("GPU-") && !text.starts_with("MIG-") {
        // CUDA reads the digits, and ignores whatever follows them.
        let digits = text.trim_start_matches('+').split(|letter: char| !letter.is_ascii_digit()).next();
        let index = digits.and_then(|digits| digits.parse().ok());
        return Ok(index.filter(|&index| index < permitted.len()).map(Named::Index));
    }
    let is_named = |uuid: &Option<Text>| {
        uuid.as_ref()
            .and_then(|uuid| uuid.get(..text.len()))
            .is_some_and(|start| start.eq_ignore_ascii_case(text))
    };
    let mut named = permitted.iter().flat_map(|&gpu| {
        let instances = gpu.mig.iter().filter(|instance| is_named(&instance.uuid));
        let instances = instances.map(move |instance| Named::Device(gpu, instance.uuid.as_ref()));
        instances.chain(is_named(&gpu.uuid).then_some(Named::Device(gpu, None)))
    });
    // The start of a UUID will do, if only one begins so.
    Ok(named.next().filter(|_| named.next().is_none()))
}

/// Whether CUDA gives the first `count` of these GPUs the indices that NVML does. It numbers the fastest first and
/// leaves out those that it cannot use, so only among working GPUs of one model does it follow the bus.
fn check_order(gpus: &[&Gpu], count: usize, is_in_bus_order: bool) -> Result<(), Unclear> {
    let mut names = gpus.iter().filter(|gpu| gpu.error.is_none()).map(|gpu| &gpu.name);
    let first = names.next();
    if let Some(faulty) = gpus[..count].iter().find(|gpu| gpu.error.is_some()) {
        Err(Unclear::GpuInError(faulty.index))
    } else if gpus.iter().any(|gpu| !gpu.mig.is_empty()) {
        Err(Unclear::Mig)
    } else if is_in_bus_order || names.all(|name| name.is_some() && Some(name) == first) {
        Ok(())
    } else {
        Err(Unclear::UnlikeGpus)
    }
}
