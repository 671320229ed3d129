//! Joins the layers: a sample is collected, modelled and diagnosed.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::monitor::findings::diagnose;
use crate::monitor::model::Look;
use crate::monitor::model::{LASTING_MS, Watch, orphans};
use crate::monitor::sample::Sample;
use crate::monitor::source::local::{Collector, NoDriver, Scan, Setup};

/// The live machine. The screen and an action can share one; their looks take turns.
pub struct Monitor(Mutex<(Collector, Watch)>);

impl Monitor {
    pub fn start(setup: Setup) -> Result<Self, NoDriver> {
        Ok(Self(Mutex::new((collector(setup)?, Watch::default()))))
    }

    pub fn look(&self, scan: Scan) -> Look {
        let (collector, watch) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        interpret(watch, collector.sample(scan))
    }

    /// For commands that look once: looks again if, and only if, that could settle a verdict.
    pub fn settled_look(&self) -> Look {
        let first = self.look(Scan::Routine);
        if !first.is_unsettled() {
            return first;
        }
        std::thread::sleep(Duration::from_millis(LASTING_MS + 100));
        // An orphan's verdict must not rest on connections that were traced a while ago.
        self.look(if first.model.orphans.is_empty() { Scan::Routine } else { Scan::Thorough })
    }
}

/// A collector that traces the connections of the processes that the model suspects.
pub fn collector(setup: Setup) -> Result<Collector, NoDriver> {
    Collector::start(setup, orphans::suspects)
}

/// The path that live samples and recorded ones share.
pub fn interpret(watch: &mut Watch, sample: Sample) -> Look {
    diagnose(watch.observe(sample))
}
