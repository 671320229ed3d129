//! The page that Prometheus scrapes. Its names and labels are a contract: add to them, and rename none.
//!
//! A figure that is unknown or no longer fresh has no series. No command line or free text from a
//! finding goes on the page, since anyone who can reach the port may read it.

mod gpus;
mod page;
#[cfg(test)]
mod tests;

use strum::VariantArray;

use self::page::{Labels, Page, ratio};
use crate::monitor::findings::reclaim::reclaimable;
use crate::monitor::model::breakdown::{self, Part};
use crate::monitor::model::{Finding, Kind, Look, Model, Presence, Row, Severity};
use crate::monitor::sample::Process;
use crate::monitor::units::Bytes;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// `look` is `None` when there is no recent sample.
pub fn page(look: Option<&Look>) -> String {
    let (mut page, none) = (Page::default(), Labels::default());
    let version = none.with("version", env!("CARGO_PKG_VERSION"));
    page.add("build_info", "The exporter's version.", &version, 1);
    page.add("up", "1 if there is a recent sample.", &none, look.is_some());
    if let Some(look) = look {
        let sample = &look.model.sample;
        let time = sample.time_ms as f64 / 1e3;
        page.add("sample_timestamp_seconds", "When the sample was taken.", &none, time);
        let versions =
            none.maybe("driver", sample.host.driver.as_ref()).maybe("cuda", sample.host.cuda.as_ref());
        page.add("driver_info", "The driver's version, and the newest CUDA that it runs.", &versions, 1);
        gpus::add(&mut page, &look.model);
        add_processes(&mut page, &look.model);
        add_findings(&mut page, look);
    }
    page.text()
}

/// Where a row's memory is and whose it is. A dead PID's is its holders'.
fn owner_labels(model: &Model, row: &Row) -> Labels {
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
fn process_labels(model: &Model, row: &Row) -> Labels {
    let pid = if row.presence == Presence::Dead { row.held_by.first().copied() } else { Some(row.pid) };
    owner_labels(model, row).maybe("pid", pid)
}

/// The series about one process on one GPU.
fn add_processes(page: &mut Page, model: &Model) {
    for row in model.sound_rows().filter(|row| row.presence != Presence::Dead) {
        let labels = process_labels(model, row);
        page.add("process_memory_used_bytes", "What the driver charges the process.", &labels, row.used);
        let busy = ratio(row.sm);
        page.add("process_utilization_ratio", "The share of time in which its kernels ran.", &labels, busy);
        add_native_part(page, &labels, model, row);
        let split = row.fresh_split();
        let Some(source) = row.source().filter(|_| split.is_some() || row.split().is_none()) else {
            continue;
        };
        page.add("process_info", "Where its split comes from.", &labels.with("source", source), 1);
        let mut add = |name, help, size| page.add(name, help, &labels, size);
        let releasable = row.releasable();
        add("process_memory_live_bytes", "Held by tensors or buffers.", row.live());
        add(
            "process_memory_cached_bytes",
            "Kept by the allocator for reuse.",
            split.map(|split| split.cached),
        );
        add("process_memory_releasable_bytes", "The part of cached that emptying would return.", releasable);
        add("process_memory_other_bytes", "Outside the allocator: context, kernels, NCCL.", row.other());
        let Some(split) = split else { continue };
        let is_exact = row.releasable().map(|_| split.releasable_exact);
        page.add("process_memory_releasable_exact", "0 if releasable is an upper bound.", &labels, is_exact);
        let (retries, ooms) = split.failures().unzip();
        let help = "Allocations tried again after emptying the cache.";
        page.add("process_allocation_retries_total", help, &labels, retries);
        page.add("process_ooms_total", "Out-of-memory errors.", &labels, ooms);
    }
}

/// Other memory by library, and what sharing has done.
fn add_native_part(page: &mut Page, labels: &Labels, model: &Model, row: &Row) {
    let label = |part: &Part| breakdown::label(part.library.as_deref());
    for part in breakdown::merged(row.parts().unwrap_or_default().iter().cloned(), label) {
        let help = "Other memory by library, or all memory where no allocator reports.";
        page.add("process_memory_library_bytes", help, &labels.with("library", label(&part)), part.bytes);
    }
    // The counts are the whole process's, so they go with its first GPU alone.
    let is_first = model.rows_of(row.pid).next().is_some_and(|first| first.gpu == row.gpu);
    if let Some(sharing) = model.process(row).and_then(Process::sharing).filter(|_| is_first) {
        page.add("process_sharing", "1 if it lends its cache and borrows.", labels, 1);
        page.add(
            "process_rooms_made_total",
            "Requests served after room was made.",
            labels,
            sharing.rooms_made,
        );
        page.add(
            "process_rooms_refused_total",
            "Requests that no room could be made for.",
            labels,
            sharing.rooms_refused,
        );
        page.add(
            "process_room_wait_seconds_total",
            "Time spent waiting for room.",
            labels,
            sharing.waited_ms as f64 / 1e3,
        );
    }
}

/// The series about findings, and about the memory that could be reclaimed.
fn add_findings(page: &mut Page, look: &Look) {
    for &kind in Kind::VARIANTS {
        for &severity in Severity::VARIANTS {
            let found = look.findings.iter().filter(|each| (each.kind, each.severity) == (kind, severity));
            let labels = Labels::default().with("kind", kind).with("severity", severity);
            page.add("findings", "The number of findings.", &labels, found.count() as u64);
        }
    }
    for row in look.model.sound_rows() {
        for finding in look.findings_on(row) {
            add_share(page, &process_labels(&look.model, row), finding, row);
        }
        if let Some((reason, size, is_exact)) = reclaimable(look, row) {
            let labels = owner_labels(&look.model, row).with("reason", reason).with("exact", is_exact);
            page.add("reclaimable_bytes", "What could be had back. No byte is in two series.", &labels, size);
        }
    }
}

/// One row's share of a finding.
fn add_share(page: &mut Page, process: &Labels, finding: &Finding, row: &Row) {
    let labels = process
        .with("kind", finding.kind)
        .with("severity", finding.severity)
        .maybe("certain", finding.certain)
        .maybe("part", finding.growth.map(|growth| growth.part));
    if let Some(growth) = finding.growth {
        let part = process.with("part", growth.part);
        let rate = Bytes(growth.bytes_per_minute.0 / 60);
        page.add("process_memory_growth_bytes_per_second", "How fast a floor is rising.", &part, rate);
        let help = "At that rate, the time until the GPU is full or the job reaches its own limit.";
        page.add("process_memory_until_full_seconds", help, &part, growth.seconds_until_full);
    }
    let size = if matches!(finding.kind, Kind::IdleCache | Kind::Crowded) { finding.bytes } else { row.used };
    page.add("finding_bytes", "The memory that a finding is about, by process and GPU.", &labels, size);
}
