//! The series about whole GPUs: their memory and their health.

use super::page::{Labels, Page, ratio};
use crate::monitor::model::{Model, Presence, Row, Stack};
use crate::monitor::sample::{Gpu, UNSEEN_PROCESS};
use crate::monitor::units::Bytes;

pub fn labels(gpu: &Gpu) -> Labels {
    Labels::default().with("gpu", gpu.index).maybe("uuid", gpu.uuid.as_ref())
}

pub fn add(page: &mut Page, model: &Model) {
    for gpu in &model.sample.gpus {
        let labels = labels(gpu);
        page.add("gpu_info", "The GPU's model.", &labels.maybe("model", gpu.name.as_ref()), 1);
        page.add("gpu_up", "1 if the GPU answered without error.", &labels, gpu.error.is_none());
        let is_permitted = (gpu.error.is_none() || gpu.is_forbidden).then_some(!gpu.is_forbidden);
        page.add("gpu_permitted", "0 if the exporter may not open the GPU.", &labels, is_permitted);
        // The rest would be as old as the driver's last answer.
        if gpu.error.is_none() {
            let is_listed = gpu.has_sound_listings();
            page.add("gpu_processes_known", "0 if the driver did not list them all.", &labels, is_listed);
            memory(page, model, gpu, &labels);
            split(page, model, gpu, &labels);
            health(page, gpu, &labels);
            errors(page, model, gpu, &labels);
        }
    }
}

/// These are there from the start, since Prometheus sees no increase in a series that has just appeared.
fn errors(page: &mut Page, model: &Model, gpu: &Gpu, labels: &Labels) {
    let (errors, deaths) = model.errors.totals.get(&gpu.index).copied().unwrap_or_default();
    page.add("gpu_ooms_total", "Out-of-memory errors that the exporter has learnt of.", labels, errors);
    page.add("gpu_oom_deaths_total", "Jobs that died of one.", labels, deaths);
}

fn memory(page: &mut Page, model: &Model, gpu: &Gpu, labels: &Labels) {
    let memory = Model::memory(gpu);
    for (name, help, size) in [
        ("gpu_memory_total_bytes", "The GPU's memory.", memory.map(|memory| memory.total)),
        ("gpu_memory_used_bytes", "Used, by the driver's count.", model.used(gpu)),
        ("gpu_memory_free_bytes", "Free, by the driver's count.", memory.map(|memory| memory.free)),
        ("gpu_memory_unattributed_bytes", "Used, and charged to no listed process.", gpu.unattributed()),
    ] {
        page.add(name, help, labels, size);
    }
    for instance in &gpu.mig {
        let (Some(uuid), Some(memory)) = (&instance.uuid, instance.memory) else { continue };
        let labels = labels.with("mig_uuid", uuid);
        page.add("mig_memory_total_bytes", "A MIG instance's memory.", &labels, memory.total);
        page.add("mig_memory_used_bytes", "Used in a MIG instance.", &labels, memory.used);
        page.add("mig_memory_free_bytes", "Free in a MIG instance.", &labels, memory.free);
    }
}

/// used = live + cached + other + orphaned + unknown.
fn split(page: &mut Page, model: &Model, gpu: &Gpu, labels: &Labels) {
    let rows = model.rows_on(gpu.index);
    // Here `other` stands for a split that is fresh and borne out by the driver.
    let is_known = |row: &&Row| row.other().is_some() && row.split().is_some();
    let is_dead = |row: &&Row| row.presence == Presence::Dead;
    let counted = rows.iter().filter(|row| is_known(row) || is_dead(row));
    let Some(stack) = model.used(gpu).map(|used| Stack::of(counted).filled_to(used)) else { return };
    page.add("gpu_memory_unknown_bytes", "Used, with no known split.", labels, stack.unknown);
    if !gpu.has_sound_listings() {
        return;
    }
    let orphaned: Option<Bytes> = rows.iter().filter(is_dead).map(|row| row.used).sum();
    page.add("gpu_memory_orphaned_bytes", "Still charged to processes that have exited.", labels, orphaned);
    // A sum over none of the jobs would show unknown as 0.
    let has_no_jobs = rows.iter().all(|row| is_dead(&row)) && stack.unknown < UNSEEN_PROCESS;
    if has_no_jobs || rows.iter().any(|row| is_known(&row)) {
        let mut add = |name, help, size: Bytes| page.add(name, help, labels, size);
        let Stack { live, releasable, stuck, other, .. } = stack;
        add("gpu_memory_live_bytes", "Live, in processes whose split is known.", live);
        add("gpu_memory_cached_bytes", "Cached, in processes whose split is known.", releasable + stuck);
        add("gpu_memory_releasable_bytes", "The part of cached that emptying would return.", releasable);
        add("gpu_memory_other_bytes", "Outside the allocator, in processes whose split is known.", other);
        page.add("gpu_memory_releasable_exact", "0 if releasable is an upper bound.", labels, !stack.bounded);
    }
}

fn health(page: &mut Page, gpu: &Gpu, labels: &Labels) {
    let sensors = &gpu.sensors;
    let watts = |milliwatts: Option<u32>| milliwatts.map(|milliwatts| f64::from(milliwatts) / 1e3);
    let hertz = |megahertz: Option<u32>| megahertz.map(|megahertz| f64::from(megahertz) * 1e6);
    for (name, help, value) in [
        ("gpu_utilization_ratio", "The share of time in which a kernel ran.", ratio(gpu.utilization)),
        ("gpu_encoder_utilization_ratio", "The video encoder's use.", ratio(sensors.encoder_percent)),
        ("gpu_decoder_utilization_ratio", "The video decoder's use.", ratio(sensors.decoder_percent)),
        ("gpu_fan_speed_ratio", "The fan's speed, of its most.", ratio(sensors.fan_percent)),
        ("gpu_temperature_celsius", "The GPU's temperature.", gpu.temperature.map(f64::from)),
        ("gpu_power_watts", "The power drawn.", watts(gpu.power_mw)),
        ("gpu_power_limit_watts", "The power limit in force.", watts(gpu.power_limit_mw)),
        ("gpu_sm_clock_hertz", "The multiprocessors' clock.", hertz(sensors.sm_clock_mhz)),
        ("gpu_memory_clock_hertz", "The memory's clock.", hertz(sensors.memory_clock_mhz)),
        ("gpu_performance_state", "From 0, the fastest, to 15.", sensors.performance_state.map(f64::from)),
    ] {
        page.add(name, help, labels, value);
    }
    let is_throttled = sensors.throttled_by.as_ref().map(|reasons| !reasons.is_empty());
    page.add("gpu_throttled", "1 if the clocks are held down.", labels, is_throttled);
    for reason in sensors.throttled_by.iter().flatten() {
        page.add("gpu_throttle_info", "Why the clocks are held down.", &labels.with("reason", reason), 1);
    }
    for (kind, errors) in [("corrected", sensors.ecc_corrected), ("uncorrected", sensors.ecc_uncorrected)] {
        let labels = labels.with("type", kind);
        page.add("gpu_ecc_errors_total", "Memory errors since the driver was loaded.", &labels, errors);
    }
    for (link, traffic) in [("pcie", sensors.pcie), ("nvlink", sensors.nvlink)] {
        let Some(traffic) = traffic else { continue };
        let labels = labels.with("link", link);
        page.add("gpu_receive_bytes_per_second", "Traffic into the GPU.", &labels, traffic.received);
        page.add("gpu_transmit_bytes_per_second", "Traffic out of the GPU.", &labels, traffic.sent);
    }
}
