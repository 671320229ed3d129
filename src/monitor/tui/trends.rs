//! The recent past, for the graphs.

use std::collections::{BTreeMap, VecDeque};

use crate::monitor::model::{Model, Stack};
use crate::monitor::sample::Pid;
use crate::monitor::units::Bytes;

/// How many samples are kept.
pub const LENGTH: usize = 300;

#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub uptime_ms: u64,
    /// `None` leaves a gap: the driver did not answer.
    pub stack: Option<Stack>,
    pub utilization: Option<u32>,
}

/// Oldest first.
pub type Series = VecDeque<Point>;

#[derive(Debug, Default)]
pub struct Trends {
    pub gpus: BTreeMap<u32, Series>,
    /// By PID and GPU.
    pub rows: BTreeMap<(Pid, u32), Series>,
}

impl Trends {
    pub fn note(&mut self, model: &Model) {
        self.gpus.retain(|&index, _| model.gpu(index).is_some());
        let mut before = std::mem::take(&mut self.rows);
        for gpu in &model.sample.gpus {
            let is_fresh = gpu.error.is_none();
            let point = Point {
                uptime_ms: model.sample.uptime_ms,
                stack: is_fresh.then(|| model.stack(gpu)),
                utilization: gpu.utilization.filter(|_| is_fresh),
            };
            push(self.gpus.entry(gpu.index).or_default(), point);
            for row in model.rows_on(gpu.index) {
                let mut series = before.remove(&(row.pid, row.gpu)).unwrap_or_default();
                let stack = is_fresh.then(|| Stack::of_row(row));
                push(&mut series, Point { stack, utilization: row.sm, ..point });
                self.rows.insert((row.pid, row.gpu), series);
            }
        }
    }
}

/// The most that was seen in use.
pub fn peak(series: &Series) -> Option<Bytes> {
    series.iter().filter_map(|point| Some(point.stack?.total())).max()
}

fn push(series: &mut Series, point: Point) {
    if series.len() == LENGTH {
        series.pop_front();
    }
    // Left to double, the ring would come to fill 512 places, for each row of each host.
    if series.len() == series.capacity() {
        series.reserve_exact(series.len().clamp(1, LENGTH - series.len()));
    }
    series.push_back(point);
}
