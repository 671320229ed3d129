//! A quick look at one GPU for a job that is waiting for room: its memory, and the same user's jobs that share it.
//!
//! The job itself is never rung, since it cannot answer, and no job that does not share is touched at all.

use std::collections::BTreeMap;

use rustix::fs::OFlags;

use super::processes::{Interest, Processes};
use crate::channel::unix_ms;
use crate::monitor::channel::ledger::Ledger;
use crate::monitor::nvml::{Device, Library, List, Listed};
use crate::monitor::proc::PROC;
use crate::monitor::sample::{Gpu, Host, HostId, Listing, Pid, Process, Sample};
use crate::monitor::text::Text;

pub struct Sharers {
    device: Device,
    gpu: Gpu,
    borrower: Process,
    processes: Processes,
    /// Whether each process that has been listed shares.
    known: BTreeMap<Pid, bool>,
}

/// A process as far as opening its ledger needs, and that ledger.
pub fn ledger_of(pid: Pid, access: OFlags) -> Option<(Process, Ledger)> {
    let (stat, status) = PROC.stat(pid).zip(PROC.status(pid))?;
    let (host, start, uid, inner_pid) = (HostId::Local, stat.start, status.uid, status.inner_pid);
    let process = Process { host, pid, start, uid, inner_pid, name: stat.name, ..Process::default() };
    let ledger = Ledger::among(&process, &PROC.descriptors(pid)?.ledgers, access)?;
    Some((process, ledger))
}

/// The job that has run this process through its go-between, and what it was started with.
pub fn caller(pid: Pid, access: OFlags) -> Option<(Process, Ledger)> {
    let go_between = PROC.stat(std::os::unix::process::parent_id())?;
    let (process, ledger) = ledger_of(pid, access).filter(|_| go_between.parent == pid)?;
    Some((Process { arguments: PROC.arguments(pid).map(Into::into), ..process }, ledger))
}

impl Sharers {
    /// `uuid` has no prefix. Without one, the machine must have a single GPU. The error is a clause.
    pub fn start(borrower: Process, uuid: Option<&Text>) -> Result<Self, String> {
        let unseen = |error| format!("its GPU could not be looked at ({error})");
        let library = Library::start().map_err(unseen)?;
        let device = match uuid {
            Some(uuid) => library.device_with(&format!("GPU-{uuid}")),
            None if library.count == 1 => library.device(0),
            None => return Err("the driver would not say which GPU the request was for".into()),
        };
        let device = device.map_err(unseen)?;
        if device.is_mig().unwrap_or(false) {
            return Err("jobs cannot share a MIG instance".into());
        }
        let gpu = Gpu {
            uuid: device.uuid().ok().map(Into::into),
            minor: device.minor_number().ok(),
            ..Gpu::default()
        };
        Ok(Self { device, gpu, borrower, processes: Processes::new(PROC), known: BTreeMap::new() })
    }

    /// Its one GPU lists the sharing neighbours alone.
    pub fn sample(&mut self) -> Sample {
        let list = || Listed::default().read(&self.device, &[List::Compute]).processes;
        let shares = |pid| {
            let found = ledger_of(pid, OFlags::RDONLY);
            found.is_some_and(|(process, ledger)| process.uid == self.borrower.uid && ledger.is_sharing())
        };
        let mut pids = Vec::from_iter(list().iter().map(|process| process.pid));
        pids.retain(|&pid| pid != self.borrower.pid && *self.known.entry(pid).or_insert_with(|| shares(pid)));
        self.processes.begin(0, false);
        self.processes.read_all(&Vec::from_iter(pids.iter().map(|&pid| (pid, Interest::Listed(1)))));
        let processes = self.processes.finish();
        // Last, since a job's answer may have taken a while.
        let listed = list().into_iter().filter(|it| pids.contains(&it.pid));
        let listings =
            listed.map(|it| Listing { pid: it.pid, used: it.used, compute: true, ..Listing::default() });
        let memory = self.device.memory().ok().map(|(memory, _)| memory);
        Sample {
            time_ms: unix_ms(),
            host: Host { id: HostId::Local, uid: self.borrower.uid, ..Host::default() },
            gpus: vec![Gpu { memory, listings: Some(listings.collect()), ..self.gpu.clone() }],
            processes,
            ..Sample::default()
        }
    }
}
