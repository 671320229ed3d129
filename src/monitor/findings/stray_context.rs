//! `stray_context`: a context on a GPU that its process does not work on.
//!
//! Size alone is weak evidence, so without allocator figures or sibling ranks this is only a note.
//! The remedy is always a change of code: a kill would end a working process.

use std::collections::{BTreeMap, BTreeSet};

use crate::monitor::model::orphans::role;
use crate::monitor::model::{Finding, Kind, MadeAt, Model, Row, Severity, Use};
use crate::monitor::sample::Place;
use crate::monitor::sample::ledger::{Location, What};
use crate::monitor::text::{agree, clip, count, list};
use crate::monitor::units::Bytes;

/// Reported contexts run from 270 to 1,100 MiB.
const LARGEST_CONTEXT: Bytes = Bytes::mib(1_200);
/// With NCCL's buffers on top, for when the allocator vouches that nothing else is there.
const LARGEST_OTHER: Bytes = Bytes::mib(2_048);
/// A model that is being sharded fills its GPUs from the first, so an empty first GPU soon counts.
const FIRST_GPU_GRACE_MS: u64 = 5_000;
const GRACE_MS: u64 = 60_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    /// The allocator has never been used there.
    Untouched,
    /// Tensors passed through and none is left.
    Loaded,
    /// It has no allocator, and no buffers there.
    NoBuffers,
    /// There are no allocator figures.
    Unknown,
}

struct Stray<'a> {
    row: &'a Row,
    works_on: Vec<u32>,
    age_ms: u64,
}

pub fn find(model: &Model) -> Vec<Finding> {
    let mut groups: BTreeMap<_, Vec<Stray>> = BTreeMap::new();
    for row in model.sound_rows().filter(|row| row.kind != Use::Graphics) {
        let Some(process) = model.process(row) else { continue };
        if let Some((cause, works_on)) = judge(model, row).filter(|_| !role::is_infrastructure(process)) {
            let stray = Stray { row, works_on, age_ms: process.age_ms };
            groups.entry((row.gpu, cause, process.uid)).or_default().push(stray);
        }
    }
    groups.into_iter().filter_map(|((_, cause, _), strays)| describe(model, cause, strays)).collect()
}

/// If the row looks like a stray: why, and the GPUs that its process does work on.
fn judge(model: &Model, row: &Row) -> Option<(Cause, Vec<u32>)> {
    let used = row.used.filter(|_| row.sm.unwrap_or(0) == 0)?;
    // Where the driver cannot say who computes, another library's work could hide in a large other.
    let is_quiet = row.sm.is_some() || model.gpu(row.gpu)?.utilization == Some(0);
    let largest_other = if is_quiet { LARGEST_OTHER } else { LARGEST_CONTEXT };
    let elsewhere = || model.rows_of(row.pid).filter(|other| other.gpu != row.gpu);
    let dwarfs_it =
        |other: &Row| other.used.is_some_and(|size| size > LARGEST_CONTEXT && size >= used + used);
    let (cause, works_on): (_, Vec<u32>) = match row.split() {
        Some(split) if split.live == Bytes::ZERO && row.other()? <= largest_other => {
            let has_tensors = |other: &&Row| other.split().is_some_and(|split| split.live > Bytes::ZERO);
            let cause = if split.peak_held + split.peak_live + split.cached == Bytes::ZERO {
                Cause::Untouched
            } else {
                Cause::Loaded
            };
            // A GPU that is still allocated on now and then is a place of work.
            let is_in_use = cause == Cause::Loaded
                && split.pools.iter().any(|pool| pool.idle_ms.is_some_and(|ms| ms < FIRST_GPU_GRACE_MS));
            (cause, elsewhere().filter(has_tensors).filter(|_| !is_in_use).map(|other| other.gpu).collect())
        }
        None if let Some(live) = row.own_buffers() => {
            let has_buffers = |other: &&Row| {
                live == Bytes::ZERO && used <= largest_other && other.live() > Some(Bytes::ZERO)
            };
            (Cause::NoBuffers, elsewhere().filter(has_buffers).map(|other| other.gpu).collect())
        }
        None if used <= LARGEST_CONTEXT => {
            (Cause::Unknown, elsewhere().filter(|other| dwarfs_it(other)).map(|other| other.gpu).collect())
        }
        _ => return None,
    };
    // With no figures, a small share of a sharded model looks just like a context.
    let is_sharded = cause == Cause::Unknown && works_on.len() > 1;
    (!works_on.is_empty() && !is_sharded).then_some((cause, works_on))
}

fn describe(model: &Model, cause: Cause, mut strays: Vec<Stray>) -> Option<Finding> {
    let places =
        |strays: &[Stray]| strays.iter().flat_map(|stray| stray.works_on.clone()).collect::<BTreeSet<u32>>();
    // Several processes, each at work on a GPU of its own, are the ranks of one job.
    let are_ranks =
        strays.len() > 1 && places(&strays).len() > 1 && strays.iter().all(|stray| stray.works_on.len() == 1);
    if !are_ranks {
        strays.retain(|stray| {
            let is_first = stray.works_on.iter().all(|&gpu| stray.row.gpu < gpu);
            stray.age_ms >= if is_first { FIRST_GPU_GRACE_MS } else { GRACE_MS }
        });
    }
    let gpu = strays.first()?.row.gpu;
    let severity = if are_ranks || cause != Cause::Unknown { Severity::Problem } else { Severity::Note };
    let rows: Vec<&Row> = strays.iter().map(|stray| stray.row).collect();
    let mut finding = Finding::about(Kind::StrayContext, severity, model, &rows);

    let (number, size) = (finding.pids.len(), finding.bytes.unwrap_or_default());
    let works_on = crate::monitor::text::gpus(&Vec::from_iter(places(&strays)));
    let subject = match &finding.pids[..] {
        [pid] => format!("{pid} works on {works_on} but holds"),
        pids => format!("{} ({}) work on {works_on} but hold", count(number, "process"), list(pids)),
    };
    let contexts = agree(number, "a bare context", "bare contexts");
    let proof = match cause {
        Cause::Untouched => "where no tensor was ever allocated",
        Cause::Loaded => "where tensors were allocated and none is live",
        Cause::NoBuffers => "where it has no buffers",
        Cause::Unknown => "going by size, as there are no allocator figures",
    };
    finding.evidence = format!("{subject} {size} in {contexts} on GPU {gpu}, {proof}.");
    finding.advice = match cause {
        Cause::Untouched => "Likely a barrier, pinned memory, a helper thread or a query before `torch.cuda.set_device`: \
                             call that first, or set CUDA_VISIBLE_DEVICES.",
        Cause::Loaded => "Likely `torch.load` without `map_location`: pass `map_location=\"cpu\"`.",
        Cause::NoBuffers => "Select the GPU that it works on before any other call, or set CUDA_VISIBLE_DEVICES.",
        Cause::Unknown => "Call `torch.cuda.set_device` first and give `torch.load` a `map_location`, or set CUDA_VISIBLE_DEVICES.",
    }
    .into();
    finding.made_at = rows.iter().filter_map(|row| made_at(model, row)).collect();
    name_the_lines(&mut finding, cause != Cause::NoBuffers);
    Some(finding)
}

fn made_at(model: &Model, row: &Row) -> Option<MadeAt> {
    let context = row.parts().into_iter().flatten().find(|part| part.what == What::Context);
    if let Some(Location { file, line, function, source, .. }) = context.and_then(|part| part.place.clone()) {
        let call = if line.is_some() { source } else { Some(function) };
        return Some(MadeAt {
            pid: row.pid,
            place: Place { file, line: line.unwrap_or(0), call, sure: true },
        });
    }
    let uuid = model.gpu(row.gpu)?.uuid.as_ref()?.to_ascii_lowercase();
    let mut contexts = model.process(row)?.channels.iter().flat_map(|channel| &channel.contexts);
    let context = contexts.find(|context| uuid.strip_prefix("gpu-") == Some(&context.device))?;
    Some(MadeAt { pid: row.pid, place: context.made_at.clone() })
}

/// Ranks run the same code, so most share one line.
fn name_the_lines(finding: &mut Finding, has_pytorch: bool) {
    let mut lines: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for MadeAt { pid, place } in &finding.made_at {
        lines.entry((!place.sure, &*place.file, place.line, place.call.as_deref())).or_default().push(*pid);
    }
    for ((is_unsure, file, line, call), pids) in &lines {
        let likely = if *is_unsure { "probably " } else { "" };
        let call = call.map(|call| format!(": `{}`", clip(call, 100))).unwrap_or_default();
        let subject = match pids.len() {
            1 if finding.pids.len() == 1 => "It was".into(),
            all if all == finding.pids.len() => "They were".into(),
            _ => format!("In {} it was", list(pids)),
        };
        let place = if *line > 0 { format!("at {file}:{line}") } else { format!("in {file}") };
        finding.evidence += &format!(" {subject} {likely}made {place}{call}.");
    }
    if !finding.made_at.is_empty() && finding.made_at.iter().all(|made| made.place.line == 0) {
        finding.advice = "Call `cudaSetDevice` on that thread first, with the GPU that it works on, or set CUDA_VISIBLE_DEVICES.".into();
    } else if has_pytorch
        && finding.made_at.iter().filter(|made| made.place.sure).count() == finding.pids.len()
    {
        finding.advice = "Call `torch.cuda.set_device` before that line, or name the device on it (for `torch.load`, with \
                          `map_location`), or set CUDA_VISIBLE_DEVICES."
            .into();
    }
}
