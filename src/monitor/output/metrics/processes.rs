//! The series about one process on one GPU.

use super::gpus;
use super::page::{Labels, Page, ratio};
use crate::monitor::model::{Model, Presence, Row};

/// Where a row's memory is and whose it is. A dead PID's is its holders'.
pub fn owner(model: &Model, row: &Row) -> Labels {
    let place =
        model.gpu(row.gpu).map(gpus::labels).unwrap_or_default().maybe("mig_uuid", row.mig_uuid.as_ref());
    let Some(process) = model.named_process(row) else { return place };
    let pod = process.pod.as_ref();
    place
        .with("user", process.user_name())
        .maybe("container", process.container.as_ref())
        .maybe("pod", pod.and_then(|pod| pod.name.as_ref()))
        .maybe("namespace", pod.and_then(|pod| pod.namespace.as_ref()))
        .maybe("pod_uid", pod.map(|pod| &pod.uid))
        .maybe("slurm_job", process.slurm_job.as_ref())
}

/// A dead PID never appears in a label. Its first holder stands for it, if one is known.
pub fn labels(model: &Model, row: &Row) -> Labels {
    let pid = if row.presence == Presence::Dead { row.held_by.first().copied() } else { Some(row.pid) };
    owner(model, row).maybe("pid", pid)
}

pub fn add(page: &mut Page, model: &Model) {
    for row in model.sound_rows().filter(|row| row.presence != Presence::Dead) {
        let labels = labels(model, row);
        page.add("process_memory_used_bytes", "What the driver charges the process.", &labels, row.used);
        let busy = ratio(row.sm);
        page.add("process_utilization_ratio", "The share of time in which its kernels ran.", &labels, busy);
        let Some(split) = row.fresh_split() else { continue };
        page.add("process_info", "Where its split comes from.", &labels.with("source", split.source), 1);
        let mut add = |name, help, size| page.add(name, help, &labels, size);
        let releasable = row.releasable();
        add("process_memory_live_bytes", "Held by tensors or buffers.", Some(split.live));
        add("process_memory_cached_bytes", "Kept by the allocator for reuse.", Some(split.cached));
        add("process_memory_releasable_bytes", "The part of cached that emptying would return.", releasable);
        add("process_memory_other_bytes", "Outside the allocator: context, kernels, NCCL.", row.other());
        let is_exact = row.releasable().map(|_| split.releasable_exact);
        page.add("process_memory_releasable_exact", "0 if releasable is an upper bound.", &labels, is_exact);
        let (retries, ooms) = split.failures().unzip();
        let help = "Allocations tried again after emptying the cache.";
        page.add("process_allocation_retries_total", help, &labels, retries);
        page.add("process_ooms_total", "Out-of-memory errors.", &labels, ooms);
    }
}
