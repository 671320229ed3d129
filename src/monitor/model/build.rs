//! Joins one sample's listings, processes and counters into rows, and finds who holds dead PIDs' memory.
//!
//! Whatever needs more than one sample is left to `watch`, which calls this first.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;

use super::breakdown::{self, Breakdown, Withheld};
use super::orphans::{family, role, slurm};
use super::{Model, Presence, Row, Split, Unknown, Use, ordinals, presence, split};
use crate::monitor::sample::{Gpu, Listing, Peek, Pid, Process, Sample};
use crate::monitor::text::Text;

/// `images` has the image of each listed PID when it was last alive.
pub fn model(mut sample: Sample, images: &HashMap<Pid, u32>) -> Model {
    inherit_jobs(&mut sample);
    let mut rows = Vec::new();
    let translates = presence::driver_translates(&sample);
    for gpu in &sample.gpus {
        let first = rows.len();
        for listing in merge_threads(&sample, gpu) {
            let presence = presence::of(&sample, gpu, listing.pid, translates);
            rows.push(Row::new(&sample, gpu, listing, presence));
        }
        let unlisted = unlisted_jobs(&sample, gpu, &rows[first..]);
        rows.extend(unlisted.into_iter().map(|listing| Row::new(&sample, gpu, listing, Presence::Living)));
    }
    rows.sort_by_key(|row| (row.gpu, row.pid));

    apply_peeks(&sample, &mut rows);
    break_down(&sample, &mut rows);

    let families = family::find(&sample, &rows, images);
    for row in rows.iter_mut().filter(|row| row.presence.may_be_dead()) {
        if let Some(family) = families.iter().find(|family| family.dead.contains(&row.pid)) {
            (row.presence, row.split) = (Presence::Dead, Err(Unknown::Dead));
            row.held_by = family.members.clone();
        }
    }
    Model { sample, rows, families, ..Model::default() }
}

/// A process that sets its title overwrites its environment, so its Slurm job and rank come from above.
fn inherit_jobs(sample: &mut Sample) {
    let inherit = |process: &Process| {
        let job = process.slurm_job.clone().or_else(|| slurm::inferred_job(sample, process));
        (job, sample.ancestors_of(process).find_map(Process::rank))
    };
    let inherited: Vec<_> = sample.processes.values().map(inherit).collect();
    for (process, (job, rank)) in sample.processes.values_mut().zip(inherited) {
        (process.slurm_job, process.inherited_rank) = (job, rank);
    }
}

/// Peeked counters are matched to GPUs with all of a process's rows in view.
fn apply_peeks(sample: &Sample, rows: &mut [Row]) {
    let is_computing = |row: &Row| row.presence == Presence::Living && row.kind != Use::Graphics;
    for (pid, places) in rows.iter().positions(is_computing).into_group_map_by(|&place| rows[place].pid) {
        let Some(process) = sample.process(pid) else { continue };
        let Some(Peek::Counters { pools, variables }) = &process.peek else { continue };
        let own: Vec<&Row> = places.iter().map(|&place| &rows[place]).collect();
        let pools = ordinals::pools_of(sample, process, pools, variables.as_ref(), &own);
        for (pool, place) in pools.into_iter().zip(places) {
            rows[place].split = Split::peeked(pool, rows[place].used).map_err(|why| why.suited_to(process));
        }
    }
}

/// A ledger can also show that a job has no allocator to report.
fn break_down(sample: &Sample, rows: &mut [Row]) {
    let gpu_counts = rows.iter().map(|row| row.pid).counts();
    for row in rows.iter_mut().filter(|row| row.presence == Presence::Living) {
        let Some((process, gpu)) = sample.process(row.pid).zip(sample.gpu(row.gpu)) else { continue };
        let Some(ledger) = process.ledger.as_ref().filter(|_| !process.is_leaving()) else { continue };
        let devices = ledger.devices_of(gpu.uuid.as_ref(), gpu_counts[&row.pid] == 1);
        let found = match row.split() {
            Some(_) if row.used.is_some() && row.other().is_none() => Err(Withheld::Unsettled),
            split => breakdown::of(ledger, &devices, row.used, split.map_or(&[], |split| &split.pools)),
        };
        let lacks_allocator = row.split.as_ref().is_err_and(Unknown::may_lack_allocator);
        match &found {
            _ if !lacks_allocator => {}
            Ok(Breakdown { live: Some(_), .. }) => row.split = Err(Unknown::NoAllocator),
            // Only its agent can tell whether a Python's framework has a pool.
            _ if role::is_python(process) && (!ledger.is_from_start || process.agent().is_some()) => {}
            Ok(Breakdown { has_silent_pool: true, .. }) if role::is_python(process) => {}
            Ok(Breakdown { has_silent_pool: true, .. }) => row.split = Err(Unknown::SilentPool),
            Ok(_) => row.split = Err(Unknown::PartlyCounted { is_from_start: ledger.is_from_start }),
            Err(why) => row.split = Err(Unknown::Uncounted(*why)),
        }
        row.breakdown = Some(found);
    }
}

/// Some drivers list the thread that opened them, and several threads may be one process.
fn merge_threads(sample: &Sample, gpu: &Gpu) -> Vec<Listing> {
    let mut merged: BTreeMap<(Pid, Option<Text>), Listing> = BTreeMap::new();
    for listing in gpu.listings() {
        let pid = presence::process_of_thread(sample, gpu, listing.pid).unwrap_or(listing.pid);
        (merged.entry((pid, listing.mig_uuid.clone())))
            .and_modify(|first| first.used = first.used.zip(listing.used).map(|(a, b)| a + b))
            .or_insert(Listing { pid, ..listing.clone() });
    }
    merged.into_values().collect()
}

/// Jobs that report memory on this GPU, although the driver lists them under no PID that we know.
fn unlisted_jobs(sample: &Sample, gpu: &Gpu, listed: &[Row]) -> Vec<Listing> {
    if gpu.listings.is_some() && listed.iter().all(|row| row.presence != Presence::Unresolved) {
        return Vec::new();
    }
    let listed: BTreeSet<Pid> = listed.iter().map(|row| row.pid).collect();
    let holds_memory =
        |process: &Process| split::of(process, gpu.uuid.as_ref()).is_ok_and(|split| split.held().0 > 0);
    let jobs =
        sample.processes.values().filter(|process| !listed.contains(&process.pid) && holds_memory(process));
    jobs.map(|process| Listing { pid: process.pid, compute: true, ..Listing::default() }).collect()
}
