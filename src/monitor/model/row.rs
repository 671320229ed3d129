//! One process on one GPU, and the figures that follow from its split.
//!
//! The driver's figure and the job's own are read at different moments. Where they disagree, whatever needs
//! both is unknown.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::breakdown::{Breakdown, Part, Withheld};
use super::{Presence, Split, Unknown, split};
use crate::monitor::advice::Advice;
use crate::monitor::sample::{Floors, Gpu, Listing, Pid, Sample, SplitSource};
use crate::monitor::text::Text;
use crate::monitor::units::{Bytes, span};

/// An anomaly is believed once it has been seen twice, this far apart.
pub const LASTING_MS: u64 = 400;

/// Which of the driver's lists a process is in. Each is written as nvidia-smi's letters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Use {
    #[strum(serialize = "C")]
    Compute,
    #[strum(serialize = "G")]
    Graphics,
    #[strum(serialize = "C+G")]
    Both,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub pid: Pid,
    pub gpu: u32,
    pub mig_uuid: Option<Text>,
    pub presence: Presence,
    pub used: Option<Bytes>,
    pub split: Result<Split, Unknown>,
    /// `None` if its process has no ledger.
    pub breakdown: Option<Result<Breakdown, Withheld>>,
    pub sm: Option<u32>,
    pub kind: Use,
    /// For a dead PID, the living forks that keep its memory.
    pub held_by: Vec<Pid>,
    /// How long the row has had an anomaly, if it has one: its PID is dead, or its counters contradict the driver.
    pub anomaly_ms: Option<u64>,
    pub activity: Activity,
}

/// What earlier samples say of one process on one GPU.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// How long it is known to have done nothing there. Zero when utilisation is unknown.
    pub idle_ms: u64,
    /// How long much of its cache has been seen to be stuck.
    pub stuck_ms: u64,
    /// The floors that the monitor saw, kept only where the job keeps none.
    pub live: Vec<Floors>,
    pub other: Vec<Floors>,
    /// Kept only while it has no split.
    pub used: Vec<Floors>,
    /// Some of its earlier breakdowns, each with its age, the oldest first.
    pub parts: Vec<(u64, Arc<[Part]>)>,
}

/// A job's counters claim more than the driver charges it, and not just for a moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error(
    "the job's counters say {held} and the driver says {used}; it may have unmapped memory behind its allocator's back, \
     as vLLM does asleep"
)]
pub struct Disagreement {
    held: Bytes,
    used: Bytes,
}

impl Row {
    pub(super) fn new(sample: &Sample, gpu: &Gpu, listing: Listing, presence: Presence) -> Self {
        let device = listing.mig_uuid.as_ref().or(gpu.uuid.as_ref());
        let split = match (presence, sample.processes.get(&listing.pid)) {
            (Presence::Living, Some(process)) => split::of(process, device),
            (Presence::Dead, _) => Err(Unknown::Dead),
            (Presence::Hidden, _) => Err(Unknown::Hidden),
            _ => Err(Unknown::Unresolved),
        };
        Self {
            pid: listing.pid,
            gpu: gpu.index,
            mig_uuid: listing.mig_uuid,
            presence,
            used: listing.used,
            split,
            breakdown: None,
            sm: listing.sm.filter(|_| !presence.may_be_dead()),
            kind: match (listing.compute, listing.graphics) {
                (true, true) => Use::Both,
                (false, true) => Use::Graphics,
                (_, false) => Use::Compute,
            },
            held_by: Vec::new(),
            anomaly_ms: None,
            activity: Activity::default(),
        }
    }

    pub fn split(&self) -> Option<&Split> {
        self.split.as_ref().ok()
    }

    /// Its split, if that is as new as the driver's figure.
    pub fn fresh_split(&self) -> Option<&Split> {
        self.split().filter(|split| split.stale_ms.is_none())
    }

    /// Its split, unless the job has stopped reporting. One late answer does not interrupt a trend.
    pub fn recent_split(&self) -> Option<&Split> {
        self.split().filter(|split| !split.is_silent())
    }

    /// The job's counters claim more than the driver charges it.
    pub fn disagrees(&self) -> bool {
        self.split().zip(self.used).is_some_and(|(split, used)| split.held() > used)
    }

    pub fn parts(&self) -> Option<&[Part]> {
        Some(&self.breakdown.as_ref()?.as_ref().ok()?.parts)
    }

    /// The buffers of a program that has no caching allocator.
    pub fn own_buffers(&self) -> Option<Bytes> {
        self.breakdown
            .as_ref()?
            .as_ref()
            .ok()?
            .live
            .filter(|_| matches!(self.split, Err(Unknown::NoAllocator)))
    }

    pub fn live(&self) -> Option<Bytes> {
        self.split().map(|split| split.live).or(self.own_buffers())
    }

    pub fn source(&self) -> Option<SplitSource> {
        self.split().map(|split| split.source).or(self.own_buffers().map(|_| SplitSource::Native))
    }

    pub fn other(&self) -> Option<Bytes> {
        if let Some(live) = self.own_buffers() {
            return Some(self.used? - live);
        }
        // The driver's figure is fresh, and whatever the job did since its own would land here.
        let split = self.fresh_split().filter(|_| !self.disagrees())?;
        Some(self.used? - split.held())
    }

    /// Nothing is promised while the job and the driver disagree.
    pub fn releasable(&self) -> Option<Bytes> {
        self.split().filter(|_| !self.disagrees()).map(|split| split.releasable)
    }

    pub fn has_lasting_anomaly(&self) -> bool {
        self.anomaly_ms.is_some_and(|ms| ms >= LASTING_MS)
    }

    /// The reason for each dash in the row's memory figures.
    pub fn why_unknown(&self) -> Option<Advice> {
        Some(match (&self.split, self.disagreement()) {
            (Err(unknown), _) => unknown.advice(),
            (Ok(Split { stale_ms: Some(ms), .. }), _) => advice![format!(
                "it has not reported for {}, being stopped, exiting or in one long C call; look again when it runs",
                span(*ms.max(&1_000))
            )],
            (_, Some(disagreement)) => disagreement.to_string().into(),
            _ if self.disagrees() => "its memory changed between two readings; look again".into(),
            _ if self.used.is_none() => {
                "the driver gives no figure for it, as under WSL or in some containers".into()
            }
            _ => return None,
        })
    }

    pub fn disagreement(&self) -> Option<Disagreement> {
        let (held, used) = (self.fresh_split()?.held(), self.used?);
        (self.disagrees() && self.has_lasting_anomaly()).then_some(Disagreement { held, used })
    }
}
