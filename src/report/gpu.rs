//! A GPU's figures in words, for the screen and the one-shot table.

use super::columns::UNKNOWN;
use crate::model::Model;
use crate::sample::{Gpu, Host, Memory};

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

/// `52.8 / 79.6 GiB`.
pub fn usage(model: &Model, gpu: &Gpu) -> String {
    match model.used(gpu) {
        Some(used) if gpu.unified => format!("{:.1} GiB unified", used.gib()),
        _ => fullness(Model::memory(gpu)),
    }
}
