//! Turns a source's samples into looks. Every source takes this one path through the model and the findings.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::local::{Collector, NoDriver, Setup};
use super::{Scan, Source};
use crate::monitor::findings::diagnose;
use crate::monitor::model::{LASTING_MS, Look, Watch};

/// A source, with what is remembered of its samples. The screen and an action can share one, and their
/// looks take turns. Actions take a monitor of this host, so no other source can be given to them.
pub struct Monitor<S = Collector>(Mutex<(S, Watch)>);

impl<S: Source> Monitor<S> {
    pub fn of(source: S) -> Self {
        Self(Mutex::new((source, Watch::default())))
    }

    pub fn next_look(&self, scan: Scan) -> Result<Look, S::End> {
        let (source, watch) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(diagnose(watch.observe(source.sample(scan)?)))
    }

    /// For commands that look once: looks again if, and only if, that could settle a verdict.
    pub fn next_settled_look(&self) -> Result<Look, S::End> {
        let first = self.next_look(Scan::Routine)?;
        if !first.is_unsettled() {
            return Ok(first);
        }
        std::thread::sleep(Duration::from_millis(LASTING_MS + 100));
        // An orphan's verdict must not rest on connections that were traced a while ago.
        self.next_look(if first.model.orphans.is_empty() { Scan::Routine } else { Scan::Thorough })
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
}
