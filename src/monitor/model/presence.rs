//! Decides whether a PID in the driver's list is the process that has that PID here and now.
//!
//! The driver goes on listing a dead process while its forks hold its memory, and in a container an old
//! driver lists the host's PIDs. Without evidence either way, a PID stays unresolved.

use super::split;
use crate::monitor::sample::{Gpu, Pid, Sample};

/// From this release on, the driver lists processes, never threads, by their PIDs in the caller's namespace.
const MODERN_DRIVER: u32 = 580;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Living,
    /// The process has exited, whether or not another has its PID by now.
    Dead,
    /// It exists, but `/proc` does not show it to this user.
    Hidden,
    /// From inside a container, the PID may be the host's name for anything.
    Unresolved,
}

impl Presence {
    pub fn may_be_dead(self) -> bool {
        matches!(self, Self::Dead | Self::Unresolved)
    }

    pub fn alive(self) -> Option<bool> {
        (self != Self::Unresolved).then_some(self != Self::Dead)
    }
}

fn is_modern(sample: &Sample) -> bool {
    let release =
        sample.host.driver.as_ref().and_then(|version| version.split('.').next()?.parse::<u32>().ok());
    release >= Some(MODERN_DRIVER)
}

/// The process that a listed thread stands for, unless the thread only reuses a dead process's PID.
pub fn process_of_thread(sample: &Sample, gpu: &Gpu, id: Pid) -> Option<Pid> {
    let process = sample.processes.get(sample.threads.get(&id)?)?;
    let is_listed_itself =
        is_modern(sample) && gpu.listings().iter().any(|listing| listing.pid == process.pid);
    (process.holds(gpu.minor) != Some(false) && !is_listed_itself).then_some(process.pid)
}

/// Whether the driver's PIDs can be taken to be PIDs of the monitor's namespace.
pub fn driver_translates(sample: &Sample) -> bool {
    let is_borne_out = |gpu: &Gpu| {
        let mut listed = gpu.listings().iter().filter_map(|listing| sample.processes.get(&listing.pid));
        listed.any(|process| process.holds(gpu.minor) == Some(true))
    };
    !sample.host.in_namespace || is_modern(sample) || sample.gpus.iter().any(is_borne_out)
}

pub fn of(sample: &Sample, gpu: &Gpu, pid: Pid, translates: bool) -> Presence {
    // In a container, death needs corroboration: forks that might hold the memory. Those that can
    // be read are matched to their dead PID later.
    let provable = !sample.host.in_namespace || (translates && sample.host.unreadable_forks);
    let gone = if provable && pid != 0 { Presence::Dead } else { Presence::Unresolved };
    let trusted = |presence| if translates { presence } else { Presence::Unresolved };
    match sample.processes.get(&pid) {
        None if sample.hidden.contains(&pid) => trusted(Presence::Hidden),
        None => gone,
        Some(process) if process.has_ended() => gone,
        Some(process) if process.is_leaving() => trusted(Presence::Living),
        Some(process) => match process.holds(gpu.minor) {
            None => trusted(Presence::Living),
            Some(true) => Presence::Living,
            Some(false) if split::of(process, gpu.uuid.as_ref()).is_ok() => Presence::Living,
            Some(false) => gone,
        },
    }
}
