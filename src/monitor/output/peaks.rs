//! Each process's peak and growth over a whole recording, also for one that has ended.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use super::grid::{Grid, Width};
use super::holders::signed;
use super::selection::Selection;
use crate::monitor::model::Look;
use crate::monitor::profile::diff::change;
use crate::monitor::sample::Pid;
use crate::monitor::text::{Text, clip};
use crate::monitor::units::{Bytes, span};

const COMMAND_WIDTH: usize = 48;
/// Growth compares the lowest of the first and of the last so many samples, since a step swings.
const FLOOR_SAMPLES: usize = 10;

/// Its names are a contract: add to them, and rename none.
#[derive(Default, Serialize)]
pub struct Life {
    pid: Pid,
    gpu: u32,
    command: Text,
    first_ms: u64,
    last_ms: u64,
    ended: bool,
    peak_used: Option<Bytes>,
    /// By the job's own counter, which also sees between samples and before the recording.
    peak_live: Option<Bytes>,
    /// Of live memory where that is known, and otherwise of used.
    grown: Option<i64>,
    #[serde(skip)]
    floors: [Floors; 2],
}

#[derive(Default)]
struct Floors {
    samples: usize,
    first: Vec<Bytes>,
    last: std::collections::VecDeque<Bytes>,
}

impl Floors {
    fn note(&mut self, size: Bytes) {
        self.samples += 1;
        self.first.extend((self.first.len() < FLOOR_SAMPLES).then_some(size));
        self.last.push_front(size);
        self.last.truncate(FLOOR_SAMPLES);
    }

    /// With few samples, the two halves are compared.
    fn grown(&self) -> Option<i64> {
        let count = self.samples / 2;
        Some(change(*self.first.iter().take(count).min()?, *self.last.iter().take(count).min()?))
    }
}

/// By PID, start and GPU.
#[derive(Default)]
pub struct Peaks(BTreeMap<(Pid, u64, u32), Life>);

impl Peaks {
    pub fn note(&mut self, look: &Look, selection: &Selection) {
        self.0.values_mut().for_each(|life| life.ended = true);
        let (model, now_ms) = (&look.model, look.model.sample.time_ms);
        for row in selection.rows(look) {
            let Some(process) = model.process(row) else { continue };
            let new = || Life { pid: row.pid, gpu: row.gpu, first_ms: now_ms, ..Life::default() };
            let life = self.0.entry((row.pid, process.start, row.gpu)).or_insert_with(new);
            let live = row.live();
            (life.command, life.last_ms, life.ended) = (process.title().clone(), now_ms, false);
            life.peak_used = life.peak_used.max(row.used);
            life.peak_live = life.peak_live.max(live).max(row.split().map(|split| split.peak_live));
            life.floors
                .iter_mut()
                .zip([live, row.used])
                .for_each(|(floors, size)| size.into_iter().for_each(|it| floors.note(it)));
            life.grown = life.floors.iter().find_map(Floors::grown);
        }
    }

    /// The highest first.
    pub fn lives(&self) -> Vec<&Life> {
        self.0.values().sorted_by_key(|life| Reverse(life.peak_used)).collect()
    }

    pub fn render(&self) -> String {
        let figure = (2, Width::Right(10));
        let columns = [
            (0, Width::Right(7)),
            (1, Width::Right(3)),
            figure,
            figure,
            figure,
            figure,
            (2, Width::Fit),
            (2, Width::Fit),
        ];
        let mut grid = Grid::new(
            columns,
            ["PID", "GPU", "PEAK USED", "PEAK LIVE", "GROWTH", "SEEN FOR", "ENDED", "COMMAND"],
        );
        for life in self.lives() {
            let [used, live] =
                [life.peak_used, life.peak_live].map(|size| size.map_or("-".into(), |it| it.to_string()));
            let (grown, seen) =
                (life.grown.map_or("-".into(), signed), span(life.last_ms.saturating_sub(life.first_ms)));
            let ended = if life.ended { "yes" } else { "no" };
            grid.add([
                &life.pid,
                &life.gpu,
                &used,
                &live,
                &grown,
                &seen,
                &ended,
                &clip(&life.command, COMMAND_WIDTH),
            ]);
        }
        grid.lines().join("\n") + "\n"
    }
}
