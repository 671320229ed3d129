//! A GPU's figures in words, for the screen and the one-shot table.

use super::columns::UNKNOWN;
use super::selection::Selection;
use crate::monitor::model::{Kind, Look, Model, unlisted};
use crate::monitor::sample::{Gpu, Host, Memory, Traffic};
use crate::monitor::text::{self, list};
use crate::monitor::units::Bytes;

pub const NO_GPUS: &str = "The driver reports no GPUs.";

/// What stands in place of an empty table. It says "none" only of GPUs whose processes are known.
pub fn no_processes(look: &Look, selection: &Selection) -> String {
    let (known, unknown): (Vec<_>, Vec<_>) = selection.gpus(look).partition(|gpu| gpu.has_sound_listings());
    let indices: Vec<u32> = known.iter().map(|gpu| gpu.index).collect();
    match (known.len(), unknown.len()) {
        (_, 0) => selection.unmatched(look).unwrap_or("No GPU processes.".into()),
        (0, _) => "The processes are unknown.".into(),
        _ => format!("No processes on {}; the rest are unknown.", text::gpus(&indices)),
    }
}

/// A sentence for each reason that some of these GPUs' processes are unknown, unless a finding gives it.
pub fn unlisted_beside_findings<'a>(look: &Look, gpus: impl Iterator<Item = &'a Gpu>) -> Vec<String> {
    let errors = || look.findings.iter().filter(|finding| finding.kind == Kind::GpuError);
    let unexplained = gpus.filter(|gpu| errors().all(|finding| finding.gpus != [gpu.index]));
    unlisted::among(unexplained).iter().map(|unlisted| format!("{unlisted}.")).collect()
}

/// `node7  driver 580.178.04  CUDA 13.0`.
pub fn heading(host: &Host) -> String {
    let labelled = [("driver", &host.driver), ("CUDA", &host.cuda)];
    let versions =
        labelled.into_iter().filter_map(|(label, version)| Some(format!("  {label} {}", version.as_ref()?)));
    host.name.to_string() + &versions.collect::<String>()
}

pub fn name(gpu: &Gpu) -> &str {
    let name = gpu.name.as_deref().unwrap_or(UNKNOWN);
    name.trim_start_matches("NVIDIA ").trim_start_matches("GeForce ")
}

pub fn with_unit(value: Option<u32>, unit: &str) -> String {
    value.map_or(UNKNOWN.into(), |value| format!("{value}{unit}"))
}

pub fn watts(milliwatts: Option<u32>) -> String {
    with_unit(milliwatts.map(|milliwatts| milliwatts.saturating_add(500) / 1000), "W")
}

pub fn fullness(memory: Option<Memory>) -> String {
    memory
        .map_or(UNKNOWN.into(), |memory| format!("{:.1} / {:.1} GiB", memory.used.gib(), memory.total.gib()))
}

/// What a full bar stands for. With no figure it is zero, and the bar is scaled to its parts.
pub fn capacity(gpu: &Gpu) -> Bytes {
    Model::memory(gpu).unwrap_or_default().total
}

/// `52.8 / 79.6 GiB`.
pub fn usage(model: &Model, gpu: &Gpu) -> String {
    match model.used(gpu) {
        Some(used) if gpu.unified => format!("{:.1} GiB unified", used.gib()),
        _ => fullness(Model::memory(gpu)),
    }
}

/// `CPU 12%  RAM 40.2 / 503.0 GiB`, as far as it is known.
pub fn host_load(host: &Host) -> String {
    let cpu = host.cpu_percent.map(|percent| format!("CPU {percent}%  ")).unwrap_or_default();
    cpu + &host.memory.map(|memory| format!("RAM {}", fullness(Some(memory)))).unwrap_or_default()
}

/// What calls for attention, in words: throttling, and memory errors that were not corrected.
pub fn warnings(gpu: &Gpu) -> Vec<String> {
    let reasons = gpu.sensors.throttled_by.as_ref().filter(|reasons| !reasons.is_empty());
    let throttling = reasons.map(|reasons| format!("throttled by {}", list(reasons)));
    throttling.into_iter().chain(ecc(gpu)).collect()
}

/// `2 uncorrected ECC`, if there are any.
pub fn ecc(gpu: &Gpu) -> Option<String> {
    gpu.sensors.ecc_uncorrected.filter(|&errors| errors > 0).map(|errors| format!("{errors} uncorrected ECC"))
}

/// Each lesser reading with its label. `None` where the GPU does not give it.
pub fn sensors(gpu: &Gpu) -> [(&'static str, Option<String>); 10] {
    let sensors = &gpu.sensors;
    let known = |value: Option<u32>, unit: &str| value.map(|value| format!("{value}{unit}"));
    let traffic = |traffic: Option<Traffic>| {
        traffic.map(|each| format!("↓{}/s ↑{}/s", each.received.short(), each.sent.short()))
    };
    let ecc = sensors.ecc_enabled.map(|is_on| match sensors.ecc_corrected.filter(|&errors| errors > 0) {
        Some(errors) => format!("on, {errors} corrected"),
        None => if is_on { "on" } else { "off" }.into(),
    });
    [
        ("state", sensors.performance_state.map(|state| format!("P{state}"))),
        ("SM", known(sensors.sm_clock_mhz, " MHz")),
        ("memory", known(sensors.memory_clock_mhz, " MHz")),
        ("cap", gpu.power_limit_mw.map(|_| watts(gpu.power_limit_mw))),
        ("fan", known(sensors.fan_percent, "%")),
        ("ECC", ecc),
        ("enc", known(sensors.encoder_percent, "%")),
        ("dec", known(sensors.decoder_percent, "%")),
        ("PCIe", traffic(sensors.pcie)),
        ("NVLink", traffic(sensors.nvlink)),
    ]
}
