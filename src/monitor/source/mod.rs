//! Where samples come from: this host, a recording, or another host.
//!
//! A `Source` only gathers. `monitor::Monitor` passes its samples through the model and the findings, and
//! `ticks` sets the pace for every command that keeps looking. A recording accepts no actions, and
//! another host carries out its own.

pub mod local;
pub mod monitor;
pub mod recording;
pub mod remote;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::monitor::sample::Sample;

/// How much a sample may rely on earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scan {
    Routine,
    /// For the tree: also search now and then for the forked workers of living jobs.
    WithWorkers,
    /// Before and after a kill: read everything again, and search for forks.
    Thorough,
}

pub trait Source {
    /// Why there are no more samples.
    type End;

    fn sample(&mut self, scan: Scan) -> Result<Sample, Self::End>;
}

/// Yields at once, and then once in each `interval`, counting the time that the caller takes between ticks.
/// `wait` sleeps for what is left, and returns whether to go on.
pub fn ticks(interval: Duration, mut wait: impl FnMut(Duration) -> bool) -> impl Iterator<Item = ()> {
    let mut last: Option<Instant> = None;
    std::iter::from_fn(move || {
        let goes_on = last.is_none_or(|last| wait(interval.saturating_sub(last.elapsed())));
        goes_on.then(|| last = Some(Instant::now()))
    })
}

/// The ticks that fall within `time` from now.
pub fn ticks_for(time: Duration, interval: Duration) -> impl Iterator<Item = ()> {
    let until = Instant::now() + time;
    let left = move || until.saturating_duration_since(Instant::now());
    ticks(interval, move |rest| sleep(rest.min(left()))).take_while(move |()| !left().is_zero())
}

/// A wait for `ticks` that nothing interrupts.
pub fn sleep(time: Duration) -> bool {
    std::thread::sleep(time);
    true
}
