//! The JSON document. Its names are a contract: add to them, and rename none.
//!
//! `docs/json.md` describes it. Sizes are bytes, and what is unknown is `null`.

use serde::Serialize;

use super::selection::Selection;
use crate::monitor::model::{Finding, Look, Model, Row};
use crate::monitor::sample::ledger::Sharing;
use crate::monitor::sample::{Gpu, MigInstance, Pid, Pod, Process, Sensors, SplitSource};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

#[derive(Serialize)]
pub struct Document<'a> {
    schema: u32,
    time_ms: u64,
    host: &'a Text,
    driver: &'a Option<Text>,
    cuda: &'a Option<Text>,
    gpus: Vec<GpuEntry<'a>>,
    processes: Vec<ProcessEntry<'a>>,
    findings: Vec<&'a Finding>,
}

#[derive(Serialize)]
struct GpuEntry<'a> {
    index: u32,
    uuid: &'a Option<Text>,
    name: &'a Option<Text>,
    error: &'a Option<Text>,
    permitted: bool,
    processes_unknown_reason: Option<&'a str>,
    stale_ms: Option<u64>,
    unified: bool,
    mig: &'a [MigInstance],
    memory: GpuMemory,
    utilization: Option<u32>,
    temperature: Option<u32>,
    power_mw: Option<u32>,
    power_limit_mw: Option<u32>,
    #[serde(flatten)]
    sensors: &'a Sensors,
}

#[derive(Serialize)]
struct GpuMemory {
    total: Option<Bytes>,
    used: Option<Bytes>,
    free: Option<Bytes>,
    unattributed: Option<Bytes>,
}

#[derive(Serialize)]
struct ProcessEntry<'a> {
    pid: Pid,
    gpu: u32,
    user: Option<Text>,
    command: Option<&'a Text>,
    alive: Option<bool>,
    held_by: &'a [Pid],
    mig_uuid: &'a Option<Text>,
    source: Option<SplitSource>,
    attached: bool,
    sharing: Option<&'a Sharing>,
    unknown_reason: Option<String>,
    stale_ms: Option<u64>,
    sm: Option<u32>,
    r#type: &'static str,
    cpu_percent: Option<u32>,
    ram: Option<Bytes>,
    age_ms: Option<u64>,
    container: Option<&'a Text>,
    pod: Option<&'a Pod>,
    slurm_job: Option<&'a Text>,
    rank: Option<u32>,
    memory: ProcessMemory,
}

#[derive(Serialize)]
struct ProcessMemory {
    used: Option<Bytes>,
    live: Option<Bytes>,
    cached: Option<Bytes>,
    releasable: Option<Bytes>,
    releasable_exact: Option<bool>,
    other: Option<Bytes>,
    peak_live: Option<Bytes>,
    peak_held: Option<Bytes>,
}

pub fn document<'a>(look: &'a Look, selection: &'a Selection) -> Document<'a> {
    let (model, sample) = (&look.model, &look.model.sample);
    Document {
        schema: 1,
        time_ms: sample.time_ms,
        host: &sample.host.name,
        driver: &sample.host.driver,
        cuda: &sample.host.cuda,
        gpus: selection.gpus(look).map(|gpu| gpu_entry(model, gpu)).collect(),
        processes: selection.rows(look).map(|row| process_entry(model, row)).collect(),
        findings: selection.findings(look).collect(),
    }
}

fn gpu_entry<'a>(model: &Model, gpu: &'a Gpu) -> GpuEntry<'a> {
    let memory = Model::memory(gpu);
    GpuEntry {
        index: gpu.index,
        uuid: &gpu.uuid,
        name: &gpu.name,
        error: &gpu.error,
        permitted: !gpu.is_forbidden,
        processes_unknown_reason: gpu.why_unlisted(),
        stale_ms: gpu.stale_ms,
        unified: gpu.unified,
        mig: &gpu.mig,
        memory: GpuMemory {
            total: memory.map(|memory| memory.total),
            used: model.used(gpu),
            free: memory.map(|memory| memory.free),
            unattributed: gpu.unattributed(),
        },
        utilization: gpu.utilization,
        temperature: gpu.temperature,
        power_mw: gpu.power_mw,
        power_limit_mw: gpu.power_limit_mw,
        sensors: &gpu.sensors,
    }
}

fn process_entry<'a>(model: &'a Model, row: &'a Row) -> ProcessEntry<'a> {
    let named_process = model.named_process(row);
    let (process, split) = (model.process(row), row.split());
    ProcessEntry {
        pid: row.pid,
        gpu: row.gpu,
        user: named_process.map(|process| process.user_name()),
        command: named_process.map(|process| process.title()),
        alive: row.presence.alive(),
        held_by: &row.held_by,
        mig_uuid: &row.mig_uuid,
        source: row.source(),
        attached: process.is_some_and(Process::is_attached),
        sharing: process.and_then(Process::sharing),
        unknown_reason: row.why_unknown().map(|why| why.to_string()),
        stale_ms: split.and_then(|split| split.stale_ms),
        sm: row.sm,
        r#type: row.kind.into(),
        cpu_percent: process.and_then(|process| process.cpu_percent),
        ram: process.and_then(|process| process.resident),
        age_ms: process.map(|process| process.age_ms),
        container: named_process.and_then(|process| process.container.as_ref()),
        pod: named_process.and_then(|process| process.pod.as_ref()),
        slurm_job: named_process.and_then(|process| process.slurm_job.as_ref()),
        rank: named_process.and_then(|process| process.rank()),
        memory: ProcessMemory {
            used: row.used,
            live: row.live(),
            cached: split.map(|split| split.cached),
            releasable: row.releasable(),
            releasable_exact: row.releasable().and(split).map(|split| split.releasable_exact),
            other: row.other(),
            peak_live: split.map(|split| split.peak_live),
            peak_held: split.map(|split| split.peak_held),
        },
    }
}
