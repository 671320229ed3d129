//! The series about findings, and about the memory that could be reclaimed.

use strum::VariantArray;

use super::page::{Labels, Page};
use super::processes;
use crate::monitor::findings::reclaim::reclaimable;
use crate::monitor::model::{Finding, Kind, Look, Row, Severity};
use crate::monitor::units::Bytes;

pub fn add(page: &mut Page, look: &Look) {
    for &kind in Kind::VARIANTS {
        for &severity in Severity::VARIANTS {
            let found = look.findings.iter().filter(|each| (each.kind, each.severity) == (kind, severity));
            let labels = Labels::default().with("kind", kind).with("severity", severity);
            page.add("findings", "The number of findings.", &labels, found.count() as u64);
        }
    }
    for row in look.model.sound_rows() {
        for finding in look.findings_on(row) {
            add_share(page, &processes::labels(&look.model, row), finding, row);
        }
        if let Some((reason, size, is_exact)) = reclaimable(look, row) {
            let labels = processes::owner(&look.model, row).with("reason", reason).with("exact", is_exact);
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
        let help = "At that rate, the time until the GPU is full.";
        page.add("process_memory_until_full_seconds", help, &part, growth.seconds_until_full);
    }
    let size = if matches!(finding.kind, Kind::IdleCache | Kind::Crowded) { finding.bytes } else { row.used };
    page.add("finding_bytes", "The memory that a finding is about, by process and GPU.", &labels, size);
}
