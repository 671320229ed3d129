//! `gpu_error`: a GPU is lost, or its driver is not answering or fails to list its processes.

use crate::monitor::model::{Finding, Kind, Model, Row, Severity};
use crate::monitor::sample::Gpu;

pub fn find(model: &Model) -> Vec<Finding> {
    model.sample.gpus.iter().filter_map(|gpu| describe(model, gpu)).collect()
}

fn describe(model: &Model, gpu: &Gpu) -> Option<Finding> {
    // A scheduler hides other jobs' GPUs in this way, and nothing is wrong with them.
    if gpu.is_forbidden {
        return None;
    }
    if gpu.error.is_none() {
        let reason = &gpu.list_error.as_ref().filter(|error| error.is_fault)?.reason;
        return Some(Finding {
            gpus: vec![gpu.index],
            bytes: None,
            evidence: format!("The processes of GPU {} are unknown: {reason}.", gpu.index),
            advice: "Look again. If this lasts, look for NVRM and Xid lines in `dmesg`.".into(),
            ..Finding::about(Kind::GpuError, Severity::Problem, model, &[])
        });
    }
    let evidence =
        format!("GPU {} cannot be read: {}.", gpu.index, gpu.error.as_ref()?.trim_end_matches('.'));
    let advice = match gpu.stale_ms {
        Some(_) => "A busy driver recovers by itself. If this lasts, look for NVRM and Xid lines in `dmesg`.",
        None => "Look for NVRM and Xid lines in `dmesg`. The GPU may need a reset, or the machine a reboot.",
    };
    let rows: Vec<&Row> = model.rows_on(gpu.index).iter().collect();
    let finding = Finding::about(Kind::GpuError, Severity::Problem, model, &rows);
    // The rows are as old as the last answer, so they vouch for neither PIDs nor bytes.
    Some(Finding {
        pids: Vec::new(),
        gpus: vec![gpu.index],
        bytes: None,
        evidence,
        advice: advice.into(),
        ..finding
    })
}
