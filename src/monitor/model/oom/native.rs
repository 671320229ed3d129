//! The facts of an out-of-memory error in a job with no allocator of ours, from the request that its native part saw fail.

use std::cmp::Reverse;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::channel::secrets::mask_command;
use crate::monitor::model::breakdown::{self, Part};
use crate::monitor::model::split;
use crate::monitor::sample::ledger::Site;
use crate::monitor::sample::{Listing, Process, Sample};
use crate::monitor::units::Bytes;

pub const BACKEND: &str = "native";
const MOST_NEIGHBOURS: usize = 8;
const MOST_PARTS: usize = 16;
const LONGEST_COMMAND: usize = 1024;

/// A report as a job would store it. The job may have freed its memory since, and its neighbours are taken as they are now.
pub fn facts(sample: &Sample, job: &Process, fatal: bool) -> Option<Value> {
    let ledger = job.ledger.as_ref()?;
    let failure = ledger.failure.as_ref()?;
    let device = failure.request.device;
    let gpu = sample
        .gpus
        .iter()
        .find(|gpu| ledger.devices_of(gpu.uuid.as_ref(), sample.gpus.len() == 1).contains(&device))?;
    let on_device =
        |sites: &[Site]| Vec::from_iter(sites.iter().filter(|site| site.device == device).cloned());
    let total_of = |sites: &[Site]| sites.iter().map(|site| site.bytes).sum::<Bytes>();
    let (then, now) = (on_device(&failure.sites), total_of(&on_device(&ledger.sites)));

    let (own, mut others): (Vec<&Listing>, Vec<_>) =
        gpu.listings().iter().partition(|it| sample.pid_of(it.pid) == job.pid);
    let instance = own.first().and_then(|own| gpu.mig.iter().find(|instance| instance.uuid == own.mig_uuid));
    let memory = instance.map_or(gpu.memory, |instance| instance.memory)?;
    others.retain(|other| other.mig_uuid.as_ref() == instance.and_then(|it| it.uuid.as_ref()));
    others.sort_by_key(|listing| Reverse(listing.used));
    let unknown = own.iter().filter_map(|listing| listing.used).sum::<Bytes>() - now;
    let live = breakdown::own_buffers(&then);
    let mut parts = breakdown::parts_of(&then);
    parts.iter_mut().flat_map(|part| &mut part.place).for_each(|place| place.source = None);
    parts.truncate(MOST_PARTS);
    parts.extend((unknown > Bytes::ZERO).then(|| Part { bytes: unknown, ..Part::default() }));

    let command = |process: &Process| {
        let masked = mask_command(process.arguments.as_deref().unwrap_or(&process.name));
        masked.chars().take(LONGEST_COMMAND).collect::<String>()
    };
    let neighbour = |listing: &&Listing| {
        let process = sample.process(sample.pid_of(listing.pid));
        let (user, command) = process.map(|it| (it.user_name(), command(it))).unzip();
        // Only the same user's jobs lend.
        let split =
            process.filter(|it| it.uid == job.uid).and_then(|it| split::of(it, gpu.uuid.as_ref()).ok());
        let releasing = split.iter().flat_map(|split| &split.pools).filter(|pool| pool.can_release);
        let releasable: Option<Bytes> = releasing.map(|pool| pool.releasable).sum1();
        let used = listing.used.unwrap_or_default();
        json!({"pid": listing.pid, "used": used, "user": user, "command": command, "releasable": releasable})
    };
    let place = failure.request.place.as_ref();
    let place = place.map(|at| json!({"file": at.file, "line": at.line.unwrap_or(0), "function": at.function, "caller": at.caller}));
    let refusal = job
        .sharing()
        .and_then(|it| it.refusal.as_ref())
        .filter(|it| it.time_ms.abs_diff(failure.time_ms) < 2_000);
    Some(json!({
        "version": 1,
        "pid": job.pid,
        "start": job.start,
        "rank": job.rank(),
        "slurm_job": job.slurm_job,
        "host": sample.host.name,
        "time_ms": failure.time_ms,
        "command": command(job),
        "gpu_uuid": gpu.uuid,
        "ordinal": gpu.index,
        "backend": BACKEND,
        "fatal": fatal,
        "errors": failure.errors,
        "requested": failure.request.bytes,
        "memory": {
            "live": live,
            "cached": 0,
            "other": total_of(&then) + unknown - live,
            "free": memory.free + now - total_of(&then),
            "total": memory.used + memory.free,
        },
        "neighbours": Vec::from_iter(others.iter().take(MOST_NEIGHBOURS).map(neighbour)),
        "more_neighbours": others.iter().skip(MOST_NEIGHBOURS).filter_map(|listing| listing.used).sum::<Bytes>(),
        "stack": place.as_slice(),
        "place": place,
        "other": parts,
        "sharing": job.sharing().map(|_| refusal.map_or("", |refusal| &refusal.text)),
    }))
}
