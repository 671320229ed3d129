//! Turns a source's samples into looks. Every source takes this one path through the model and the findings.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::local::{Collector, NoDriver, Setup};
use super::{Scan, Source};
use crate::monitor::findings::diagnose;
use crate::monitor::model::orphans::{Doubt, Orphans};
use crate::monitor::model::{LASTING_MS, Look, Watch};

/// The time between looks while orphans are watched.
const PACE: Duration = Duration::from_millis(LASTING_MS + 100);

/// How far a watch over orphans has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub processes: usize,
    pub left: Duration,
    pub total: Duration,
}

/// A source, with what is remembered of its samples. The screen and an action can share one, and their
/// looks take turns. Actions take a monitor of this host, so no other source can be given to them.
pub struct Monitor<S = Collector>(Mutex<(S, Watch)>);

impl<S: Source> Monitor<S> {
    pub fn of(source: S) -> Self {
        Self(Mutex::new((source, Watch::default())))
    }

    pub fn next_look(&self, scan: Scan) -> Result<Look, S::End> {
        let (source, watch) = &mut *self.0.lock();
        Ok(diagnose(watch.observe(source.sample(scan)?)))
    }

    /// For commands that look once: looks again if, and only if, that could settle a verdict.
    pub fn next_settled_look(&self) -> Result<Look, S::End> {
        let first = self.next_look(Scan::Routine)?;
        if !first.is_unsettled() {
            return Ok(first);
        }
        std::thread::sleep(PACE);
        // An orphan's verdict must not rest on connections that were traced a while ago.
        self.next_look(if first.model.orphans.is_empty() { Scan::Routine } else { Scan::Thorough })
    }

    /// For a verdict on orphans: also watches those that are idle and `is_wanted`, until they are certain
    /// or do some work. If there are none, it takes no longer than a settled look.
    pub fn next_watched_look(
        &self,
        is_wanted: impl Fn(&Look, &Orphans) -> bool,
        mut show: impl FnMut(Progress),
    ) -> Result<Look, S::End> {
        let mut look = self.next_settled_look()?;
        let total = Duration::from_millis(look.model.sample.host.idle_time_ms);
        // An orphan that appears meanwhile does not prolong the watch.
        let deadline = Instant::now() + total + PACE;
        let progress = |look: &Look| {
            let waits = look.model.orphans.iter().filter_map(|orphans| match orphans.doubt {
                Some(Doubt::Unwatched { left_ms }) if is_wanted(look, orphans) => {
                    Some((orphans.pids.len(), Duration::from_millis(left_ms)))
                }
                _ => None,
            });
            let in_time =
                waits.filter(|&(_, left)| left <= deadline.saturating_duration_since(Instant::now()));
            let (processes, left) = in_time.reduce(|a, b| (a.0 + b.0, a.1.max(b.1)))?;
            Some(Progress { processes, left, total })
        };
        while let Some(now) = progress(&look) {
            show(now);
            std::thread::sleep(now.left.min(PACE));
            look = self.next_look(Scan::Routine)?;
            if progress(&look).is_none() {
                // What seemed to be work may have been a worker's exit, which leaves the others idle.
                std::thread::sleep(now.left.saturating_sub(PACE).min(PACE));
                look = self.next_look(Scan::Thorough)?;
            }
        }
        Ok(look)
    }
}

impl Monitor {
    pub fn start(setup: Setup) -> Result<Self, NoDriver> {
        Collector::start(setup).map(Self::of)
    }

    pub fn look(&self, scan: Scan) -> Look {
        self.next_look(scan).unwrap_or_else(|never| match never {})
    }

    pub fn settled_look(&self) -> Look {
        self.next_settled_look().unwrap_or_else(|never| match never {})
    }

    pub fn watched_look(
        &self,
        is_wanted: impl Fn(&Look, &Orphans) -> bool,
        show: impl FnMut(Progress),
    ) -> Look {
        self.next_watched_look(is_wanted, show).unwrap_or_else(|never| match never {})
    }
}
