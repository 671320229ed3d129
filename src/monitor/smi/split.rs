//! The fields that nvidia-smi lacks: live, cached and releasable memory.
//!
//! They need the whole `monitor`, which therefore starts only when one of them is read, and looks once a round.

use std::time::Duration;

use super::gpu::Gpu;
use super::session::Session;
use super::value::{Cell, Gap, Value};
use crate::monitor::model::{Model, Row};
use crate::monitor::sample::{Pid, UNSEEN_PROCESS};
use crate::monitor::source::Scan;
use crate::monitor::source::local::Setup;
use crate::monitor::source::monitor::Monitor;
use crate::monitor::units::Bytes;

#[derive(Clone, Copy)]
pub enum Part {
    Live,
    Cached,
    Releasable,
}

fn model(session: &Session) -> Result<&Model, Gap> {
    let setup = Setup {
        start_timeout: Duration::from_secs(3),
        sensors: false,
        peeks: session.peeks,
        ..Setup::default()
    };
    let monitor =
        session.monitor.get_or_init(|| Monitor::start(setup).ok()).as_ref().ok_or(Gap::Unavailable)?;
    Ok(session.model.get_or_init(|| monitor.look(Scan::Routine).model))
}

pub fn of_gpu(gpu: &Gpu, part: Part) -> Cell {
    let model = model(gpu.session)?;
    let seen = model.gpu(gpu.device.index).filter(|seen| seen.has_sound_listings());
    if seen.ok_or(Gap::Unavailable)?.unattributed().is_some_and(|size| size >= UNSEEN_PROCESS) {
        return Err(Gap::Unavailable);
    }
    sum(model.rows_on(gpu.device.index), part).ok_or(Gap::Unavailable)
}

pub fn of_process(gpu: &Gpu, listed: Pid, part: Part) -> Cell {
    let model = model(gpu.session)?;
    // Some drivers list the thread that opened them.
    let pid = model.sample.pid_of(listed);
    let row = model.rows_on(gpu.device.index).iter().find(|row| row.pid == pid);
    row.and_then(|row| sum(std::slice::from_ref(row), part)).ok_or(Gap::Unavailable)
}

fn sum(rows: &[Row], part: Part) -> Option<Value> {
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
    Some(if is_exact || total == Bytes::ZERO { Value::Size(total) } else { Value::AtMost(total) })
}
