//! `pick`: prints the freest GPUs, as a value for `CUDA_VISIBLE_DEVICES`.

use std::time::{Duration, Instant};

use super::args::{Options, Pick};
use super::{Done, Failure, print, print_json, sleep_while_read};
use crate::monitor::model::pick::{Wanted, choose};
use crate::monitor::source::local::{Collector, Setup};
use crate::monitor::source::{Scan, Source, ticks};

pub fn pick(options: &Options, request: &Pick) -> Done {
    let mut collector = Collector::start(Setup { peeks: false, traces: false, ..options.setup() })?;
    for may_retry in attempts(options, request) {
        let Ok(sample) = collector.sample(Scan::Routine);
        match choose(&sample, wanted(request)) {
            Ok(choice) if options.json => return print_json(&choice),
            Ok(choice) => return print(&(choice.cuda_visible_devices + "\n")),
            Err(shortage) if shortage.is_hopeless || !may_retry() => {
                return Err(Failure::Failed(shortage.message));
            }
            Err(_) => {}
        }
    }
    Err(Failure::PipeClosed)
}

pub fn wanted(&Pick { number, count, min_free, wait, uuid, all }: &Pick) -> Wanted {
    Wanted { count: number.or(count).unwrap_or(1).into(), min_free, uuid, all, waits: wait.is_some() }
}

/// Paces the attempts. Each comes with a function that tells whether `--wait` allows another.
pub fn attempts(options: &Options, request: &Pick) -> impl Iterator<Item = impl Fn() -> bool> {
    let deadline = request.wait.unwrap_or(Some(Duration::ZERO)).map(|limit| Instant::now() + limit);
    let left = move || deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
    ticks(options.pace(), move |rest| sleep_while_read(rest.min(left())))
        .map(move |()| move || !left().is_zero())
}
