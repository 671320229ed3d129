//! The fields that nvidia-smi lacks. The monitor starts only when one of them is read.

use std::cell::OnceCell;
use std::time::Duration;

use super::gpu::{Gap, Gpu, Reading, mib};
use crate::collect::{Care, Setup};
use crate::model::{Model, Row};
use crate::monitor::Monitor;
use crate::sample::{Pid, UNSEEN_PROCESS};
use crate::units::Bytes;

#[derive(Clone, Copy)]
pub enum Part {
    Live,
    Cached,
    Releasable,
}

#[derive(Default)]
pub struct Splits {
    pub peeks: bool,
    monitor: OnceCell<Option<Monitor>>,
    model: OnceCell<Option<Model>>,
}

impl Splits {
    pub fn forget(&mut self) {
        self.model.take();
    }

    fn model(&self) -> Result<&Model, Gap> {
        let start = || {
            Monitor::start(Setup {
                patience: Duration::from_secs(3),
                sensors: false,
                peeks: self.peeks,
                ..Setup::default()
            })
            .ok()
        };
        let look = || Some(self.monitor.get_or_init(start).as_ref()?.look(Care::Routine).model);
        self.model.get_or_init(look).as_ref().ok_or(Gap::Unavailable)
    }
}

pub fn of_gpu(gpu: &Gpu, part: Part) -> Reading {
    let model = gpu.session.splits.model()?;
    let seen = model.gpu(gpu.index).filter(|seen| seen.has_sound_listings());
    if seen.ok_or(Gap::Unavailable)?.unattributed().is_some_and(|size| size >= UNSEEN_PROCESS) {
        return Err(Gap::Unavailable);
    }
    sum(model.rows_on(gpu.index), part).ok_or(Gap::Unavailable)
}

pub fn of_process(gpu: &Gpu, listed: Pid, part: Part) -> Reading {
    let model = gpu.session.splits.model()?;
    // Some drivers list the thread that opened them.
    let pid = model.sample.threads.get(&listed).copied().unwrap_or(listed);
    let row = model.rows_on(gpu.index).iter().find(|row| row.pid == pid);
    row.and_then(|row| sum(std::slice::from_ref(row), part)).ok_or(Gap::Unavailable)
}

fn sum(rows: &[Row], part: Part) -> Option<String> {
    let (mut total, mut is_exact) = (Bytes::ZERO, true);
    for row in rows {
        // A cell has no room for a figure's age.
        let split = row.fresh_split()?;
        let (size, exact) = match part {
            Part::Live => (split.live, true),
            Part::Cached => (split.cached, true),
            Part::Releasable => (row.releasable()?, split.releasable_exact),
        };
        (total, is_exact) = (total + size, is_exact && exact);
    }
    let bound = if is_exact || total == Bytes::ZERO { "" } else { "<=" };
    Some(format!("{bound}{}", mib(total.0)))
}
